"""`shmfeed peek`."""

import os

import numpy as np
import pytest
from commands import refused, run, script
from PIL import Image

PICTURES = np.random.default_rng(0).integers(0, 256, (5, 6, 7, 3), np.uint8)


def test_peek_shows_each_field_after_the_maps():
    script(
        "fields.py",
        """
        print("chatter")
        def fields(x):
            return {"x": np.where(x == 1, np.nan, x / 2), "\\x1b[2J": x.astype(str), "id": x + 2**60, "n": 7}
        train = shmfeed.Pipeline(np.arange(10), 4, shuffle=False, map_batch=fields)
        """,
    )
    lines = [" ".join(line.split()) for line in run("peek", "fields:train").stdout.splitlines()]
    assert lines[0] == "The first of 3 batches an epoch:"
    assert lines[3] == "batch['x'] (4,) float64 0 to 1.5, mean 0.8333, 1 NaN or infinite"
    assert lines[4].startswith("batch['\\x1b[2J'] (4,)") and lines[4].endswith("such as '0'")
    assert f"{2**60} to {2**60 + 3}" in lines[5]
    assert lines[6] == "batch['n'] () int64 7 to 7, mean 7"


@pytest.mark.parametrize("stored", [PICTURES, np.moveaxis(PICTURES, 3, 1) / 127.5 - 1], ids=["uint8", "chw"])
def test_the_grid_holds_each_image_in_order(stored):
    np.save("x.npy", stored)
    run("peek", "x.npy", "--no-shuffle", "--output", "grid.png")
    grid = np.asarray(Image.open("grid.png"))
    for index, picture in enumerate(PICTURES):
        np.testing.assert_array_equal(grid[index // 3 * 8 :, index % 3 * 9 :][:6, :7], picture)


def test_a_mask_is_made_visible_beside_its_image():
    masks = PICTURES[..., 0] % 2
    np.savez("d.npz", x=PICTURES, mask=masks)
    run("peek", "d.npz", "-k", "x", "-k", "mask", "--no-shuffle", "-o", "grid.png")
    np.testing.assert_array_equal(np.asarray(Image.open("grid.png"))[:6, 27:34, 0], masks[0] * 255)


def test_peek_overwrites_nothing_and_saves_only_images():
    np.save("x.npy", PICTURES)
    assert "File exists" in run("peek", "x.npy", "-o", "x.npy", code=1).stderr
    np.testing.assert_array_equal(np.load("x.npy"), PICTURES)
    assert "nothing to save" in run("peek", "data:train", "-o", "grid.png", code=1).stderr
    assert not os.path.exists("grid.png")


def test_peek_reports_a_map_that_fails():
    script("bad.py", "train = shmfeed.Pipeline(np.arange(8), 4, shuffle=False, map_batch=lambda x: x.absent)")
    assert "has no attribute 'absent'" in refused("peek", "bad:train")
