"""Each example trains end to end, sees every row, and learns.

They share one process, on JAX unless SHMFEED_TEST_BACKEND names another Keras backend.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

# Gives every model a metric that counts its rows, and saves the plain values that each script leaves.
RUNNER = """
import contextlib, io, json, runpy, sys, traceback
import keras, numpy as np

class Rows(keras.metrics.Sum):
    def update_state(self, y, predicted, sample_weight=None):
        super().update_state(keras.ops.ones(keras.ops.shape(y)[:1]))

    def result(self):
        # A copy: on torch, validation would overwrite the count in the training logs.
        return self.total + 0

def compile(*args, metrics=(), original=keras.Model.compile):
    original(*args, metrics=[*metrics, Rows(name="rows")])

keras.Model.compile = compile

def plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else getattr(value, "mebibytes", None)

results = {}
for path in sys.argv[2:]:
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            names = runpy.run_path(path, run_name="__main__")
        results[path] = {name: value for name, value in names.items() if name[0] != "_"}
        results[path]["printed"] = printed.getvalue()
    except Exception:
        results[path] = {"failure": traceback.format_exc()}
with open(sys.argv[1], "w") as file:
    json.dump(results, file, default=plain)
"""

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, "results.json", *sorted(EXAMPLES.glob("*.py"))],
        cwd=folder,
        env=os.environ | {"KERAS_BACKEND": os.environ.get("SHMFEED_TEST_BACKEND", "jax")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert os.listdir(folder) == ["results.json"]
    return {Path(path).stem: names for path, names in json.loads((folder / "results.json").read_text()).items()}


def check_keras_sequence(history, **_):
    assert history["rows"] == [40 * 32] * 3
    assert history["accuracy"][-1] > 0.95


def check_matlab_file(seen, scores, **_):
    assert seen == scores["rows"] == 1210
    assert scores["accuracy"] > 0.95


def check_hdf5_pairs(unchanged, parallel, **_):
    for history in unchanged, parallel:
        assert history["rows"] == [100 * 16] * 3
        assert history["loss"][-1] < 0.02


def check_array_regression(history, **_):
    assert (history["rows"], history["val_rows"]) == ([1350] * 3, [150] * 3)
    assert history["val_loss"][-1] < 0.1


def check_captioning(history, sizes, captions, **_):
    words = sum(len(caption) for five in captions for caption in five)
    assert sizes == [64] * (words // 64) + [words % 64]
    assert history["rows"] == [words] * 2
    assert history["accuracy"][-1] > 0.9


def check_forecasting(history, persistence, mean, deviation, **_):
    assert (history["rows"], history["val_rows"]) == ([4000 - 29] * 4, [1000 - 29] * 4)
    assert mean == pytest.approx([15, 1000], abs=0.5)
    assert deviation == pytest.approx([8 / 2**0.5, 20 / 2**0.5], rel=0.02)
    assert history["val_loss"][-1] < persistence / 10


def check_next_token(history, **_):
    assert (history["rows"], history["val_rows"]) == ([89_999 // 32] * 2, [9_999 // 32] * 2)
    assert history["val_accuracy"][-1] > 0.88


def check_imbalanced(scores, share, patients, held_out, **_):
    sides = set(zip(patients, held_out, strict=True))
    assert len(sides) == len(set(patients))
    assert scores["rows"] == sum(held_out)
    assert share == pytest.approx(0.5, abs=0.03)
    assert min(scores["recall"], scores["accuracy"]) > 0.85


def check_segmentation(history, **_):
    assert history["rows"] == [160] * 4
    # A flip of the image alone would cap this near 0.8.
    assert history["accuracy"][-1] > 0.95


def check_demo(history, scores, peak, printed, **_):
    assert (history["rows"], scores["rows"]) == ([54_000] * 2, 6000)
    assert scores["accuracy"] > 0.8
    assert 10 < peak < 128
    assert all(words in printed for words in ("Accuracy", "samples a second", "Peak memory"))


@pytest.mark.heavy
def test_every_example_sees_all_its_rows_and_learns(ran):
    assert not {name: names["failure"] for name, names in ran.items() if "failure" in names}
    assert {f"check_{name}" for name in ran} == {name for name in globals() if name.startswith("check_")}
    for name, names in ran.items():
        globals()[f"check_{name}"](**names)
