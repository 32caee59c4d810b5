"""What users stored with a released version opens, and means the same rows. Commit 8d979c8 wrote `stored/`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_pipelines import KERAS_FIT, PIPELINES, repack_input, rows_of
from support import run

import shmfeed

STORED = Path(__file__).parent / "stored"
POSITIONS = json.loads((STORED / "positions.json").read_text())


@pytest.mark.parametrize("name", PIPELINES)
def test_a_saved_position_gives_the_rows_that_followed_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with shmfeed.start(PIPELINES[name](), workers=2) as feed:
        feed.load_state_dict(POSITIONS[name]["state"])
        assert rows_of(feed) == POSITIONS[name]["rest"]
        assert rows_of(feed) == POSITIONS[name]["next"]


def test_a_repacked_file_opens_whole():
    expected = repack_input()
    source = shmfeed.arrays(STORED / "repacked.h5", {name: name for name in expected})
    with shmfeed.start(shmfeed.Pipeline(source, 64, shuffle=False)) as feed:
        (batch,) = feed
    np.testing.assert_equal(batch, expected)


@pytest.mark.heavy
@pytest.mark.parametrize(("iterations", "trained"), [(0, 13), (11, 11)], ids=["a new model", "restored weights"])
def test_a_keras_callback_file_resumes_after_the_last_batch_trained_on(tmp_path, iterations, trained):
    path = shutil.copy(STORED / "keras_position.json", tmp_path)
    every_step = json.loads((STORED / "keras_steps.json").read_text())
    resumed = json.loads(run(KERAS_FIT, path, -1, iterations, env=os.environ | {"KERAS_BACKEND": "torch"}))
    assert resumed[: len(every_step) - trained] == every_step[trained:]
