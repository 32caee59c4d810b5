"""`shmfeed peek`."""

import os
from pathlib import Path

import numpy as np
import pytest
from commands import refused, run, script
from PIL import Image, ImageDraw

import shmfeed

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


def places(grid, pixels):
    """Where in the grid these pixels are, as (top, left)."""
    corners = np.argwhere((grid == pixels[0, 0]).all(2))
    height, width = pixels.shape[:2]
    return [(y, x) for y, x in corners if np.array_equal(grid[y : y + height, x : x + width], pixels)]


def assert_shows(pictures, captions):
    """grid.png has each picture once and in order, and under it just that caption."""
    grid, found = np.asarray(Image.open("grid.png")), []
    expected = Image.new("RGB", grid.shape[1::-1], "white")
    for picture, caption in zip(pictures, captions, strict=True):
        [(y, x)] = places(grid, picture)
        found.append((y, x))
        expected.paste(Image.fromarray(picture), (x, y))
        ImageDraw.Draw(expected).text((x, y + len(picture)), caption, "black")
    assert found == sorted(found)
    np.testing.assert_array_equal(grid, expected)


@pytest.mark.parametrize("stored", [PICTURES, np.moveaxis(PICTURES, 3, 1) / 127.5 - 1], ids=["uint8", "chw"])
def test_the_grid_holds_each_image_in_order(stored):
    np.save("x.npy", stored)
    run("peek", "x.npy", "--no-shuffle", "--output", "grid.png")
    assert_shows(PICTURES, [f"row {row}" for row in range(5)])


def test_a_mask_is_made_visible_beside_its_image():
    masks = PICTURES[..., 0] % 2
    np.savez("d.npz", x=PICTURES, mask=masks)
    run("peek", "d.npz", "-k", "x", "-k", "mask", "--no-shuffle", "-o", "grid.png")
    grid = np.asarray(Image.open("grid.png"))
    [(top, left)] = places(grid, np.dstack([masks[0] * 255] * 3))
    assert (top, left) == (0, (grid.shape[1] + 2) // 2)


LABELS = ["0 cat", "0 cat", "0 cat", "1 dog", "1 dog"]


@pytest.fixture
def pets():
    for row, picture in enumerate(PICTURES):
        os.makedirs(folder := f"pets/{LABELS[row][2:]}", exist_ok=True)
        Image.fromarray(picture).save(f"{folder}/{row}.png")


@pytest.mark.parametrize("limit", [[], ["--timeout", 60]], ids=["in this process", "on a server"])
def test_each_shuffled_image_has_its_class_and_its_row(pets, limit):
    run("peek", "pets", "--size", 6, 7, "-b", 4, "--seed", 3, "-o", "grid.png", *limit)
    rows = shmfeed.Pipeline(shmfeed.images("pets", size=(6, 7)), 4, shuffle=True, seed=3).indices(0, 0)
    assert rows.tolist() != [0, 1, 2, 3]
    assert_shows(PICTURES[rows], [f"{LABELS[row]}\nrow {row}" for row in rows])


@pytest.mark.parametrize(
    ("returned", "rows", "captions"),
    [
        ("x, np.eye(2)[y]", [2, 3], ["0 cat\nrow 2", "1 dog\nrow 3"]),
        ("x, y + 7, y, y / 3", [2, 3], ["7, 0, 0\nrow 2", "8, 1, 0.3333\nrow 3"]),
        ("x[1:], y[1:]", [3], ["1 dog"]),
    ],
    ids=["one-hot", "several fields", "shortened"],
)
def test_labels_are_those_that_the_model_gets(pets, returned, rows, captions):
    source = "shmfeed.images('pets', size=(6, 7))"
    script(
        "p.py", f"train = shmfeed.Pipeline({source}, 2, order=lambda *_: [2, 3], map_batch=lambda x, y: ({returned}))"
    )
    run("peek", "p:train", "-o", "grid.png")
    assert_shows(PICTURES[rows], captions)


@pytest.mark.parametrize(
    ("broken", "batch_size", "captions"),
    [
        (0, 3, {1: "0 cat", 2: "0 cat"}),
        (0, 1, {1: "0 cat"}),
        (2, 2, {0: "0 cat\nrow 0", 1: "0 cat\nrow 1"}),
    ],
    ids=["shortened", "skipped whole", "intact"],
)
def test_a_skipped_sample_never_gives_an_image_the_wrong_row(pets, broken, batch_size, captions):
    Path(f"pets/cat/{broken}.png").write_text("no image")
    source = "shmfeed.images('pets', size=(6, 7))"
    script("p.py", f"train = shmfeed.Pipeline({source}, {batch_size}, shuffle=False, on_error='skip')")
    run("peek", "p:train", "-o", "grid.png")
    assert_shows(PICTURES[list(captions)], captions.values())


def test_a_generators_images_have_labels_and_no_rows():
    np.save("x.npy", PICTURES[:2])
    batches = "lambda: iter([(np.load('x.npy'), np.array(['a', 'b']))])"
    script("p.py", f"train = shmfeed.Pipeline(shmfeed.generator({batches}), shuffle=False)")
    run("peek", "p:train", "-o", "grid.png")
    assert_shows(PICTURES[:2], ["a", "b"])


def test_a_timeout_ends_a_map_that_hangs():
    script("p.py", "train = shmfeed.Pipeline(np.arange(8), 4, shuffle=False, map_batch=lambda x: time.sleep(600))")
    assert "timeout" in refused("peek", "p:train", "--timeout", 0.5)


def test_peek_overwrites_nothing_and_saves_only_images():
    np.save("x.npy", PICTURES)
    assert "File exists" in run("peek", "x.npy", "-o", "x.npy", code=1).stderr
    np.testing.assert_array_equal(np.load("x.npy"), PICTURES)
    assert "nothing to save" in run("peek", "data:train", "-o", "grid.png", code=1).stderr
    assert not os.path.exists("grid.png")


def test_peek_reports_a_map_that_fails():
    script("bad.py", "train = shmfeed.Pipeline(np.arange(8), 4, shuffle=False, map_batch=lambda x: x.absent)")
    assert "has no attribute 'absent'" in refused("peek", "bad:train")
