PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-heavy test-old-keras test-vision bytecode lint bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py

# Tests start thousands of interpreters. Where Python is told to keep no bytecode, each would compile the package again.
bytecode:
	$(PYTHON) -m compileall -q shmfeed

test: .venv/.dev bytecode
	$(BIN)/pytest -n 2 --dist loadfile -m "not heavy"

test-heavy: .venv/.dev bytecode
	$(BIN)/pytest -n 2 --dist loadfile -m heavy

test-old-keras: .venv/old-keras/.installed bytecode
	.ci/old-keras

test-vision: .venv/vision/.installed bytecode
	.venv/vision/bin/pytest tests/vision

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench .venv/vision/.installed
	$(BIN)/python -m benchmarks
	.venv/vision/bin/python -m benchmarks dataloader-images

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: EXTRA := tensorflow
.venv/.dev: EXTRA := dev
.venv/.bench: EXTRA := bench
.venv/.demo .venv/.dev .venv/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$(EXTRA)]"
	touch $@

# Environments of their own, for versions that cannot be installed beside those of .venv.
.venv/old-keras/.installed: PACKAGES := --editable ".[tensorflow]" keras==3.8.0 tensorflow==2.18.0 tf-keras==2.18.0 jax==0.4.33
.venv/vision/.installed: PACKAGES := --editable ".[images]" torch==2.14.1 torchvision==0.29.1
.venv/old-keras/.installed .venv/vision/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(PACKAGES) psutil pytest pytest-timeout
	touch $@
