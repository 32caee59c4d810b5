"""The examples on images train end to end, see every picture once an epoch, and learn."""

import runpy
from pathlib import Path

import torch
from same import assert_same

import shmfeed

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "pytorch"


def test_classification_with_mixup():
    history = runpy.run_path(EXAMPLES / "classification.py", run_name="__main__")["history"]
    assert [epoch["images of each class"] for epoch in history] == [[50, 50, 50]] * 4
    assert max(epoch["accuracy"] for epoch in history) > 0.85


def test_detection_with_lists_of_boxes():
    history = runpy.run_path(EXAMPLES / "detection.py", run_name="__main__")["history"]
    assert [epoch["boxes"] for epoch in history] == [72] * 4
    assert history[-1]["loss"] < 0.7 * history[0]["loss"]


def test_boxes_keep_their_class_and_canvas(tmp_path):
    example = runpy.run_path(EXAMPLES / "detection.py")
    example["make_data"](tmp_path, 6)
    scenes = example["Scenes"](tmp_path)
    scenes.transform.transforms[1].p = 1
    loader = torch.utils.data.DataLoader(scenes, 4, collate_fn=example["collate"])
    with shmfeed.start(shmfeed.from_dataloader(loader), workers=2) as feed:
        assert_same(list(feed), list(loader))
