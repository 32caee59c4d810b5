PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-heavy lint bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not heavy"

test-heavy: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m heavy

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: EXTRA := tensorflow
.venv/.dev: EXTRA := dev
.venv/.bench: EXTRA := bench
.venv/.demo .venv/.dev .venv/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$(EXTRA)]"
	touch $@
