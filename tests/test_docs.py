"""The Python blocks of the README and of docs/ run as written.

A page's blocks run in order, in one namespace that starts with `np`, `shmfeed`, `keras` and a compiled
`model` for train.h5, in a fresh copy of the folder that `make_files` fills. Add there any file that a page
names. A server named "train" serves train.h5. A block that needs a GPU follows the line `<!-- not run -->`,
and is only compiled.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^( *)```python\n(.*?)^\2```", re.DOTALL | re.MULTILINE)

# One process runs every page, since importing a framework takes longer than most of them.
RUNNER = """
import json, os, sys, traceback
import keras, numpy as np, shmfeed

def run(page, blocks):
    layers = keras.Input((32, 32, 3)), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    names = {"__name__": "__main__", "np": np, "shmfeed": shmfeed, "keras": keras, "model": model}
    try:
        for block in blocks:
            before = list(names.values())
            exec(compile(block, page, "exec"), names)
            # A pipeline that a block only builds must deliver too.
            for value in names.values() if "shmfeed.start(" not in block else ():
                if isinstance(value, shmfeed.Pipeline) and not any(value is old for old in before):
                    with shmfeed.start(value, workers=1) as feed:
                        next(iter(feed))
    except BaseException:
        return traceback.format_exc()
    finally:
        for value in names.values():
            if isinstance(value, shmfeed.Feed):
                value.close()

failures, jobs = {}, json.load(sys.stdin)
train = shmfeed.arrays(f"{jobs[0][1]}/train.h5", ("images", "labels"))
with shmfeed.start(shmfeed.Pipeline(train, 64, shuffle=True), workers=1, name="train"):
    for page, folder, blocks in jobs:
        os.chdir(folder)
        failures[page] = run(page, blocks)
with open(sys.argv[1], "w") as file:
    json.dump(failures, file)
"""

pytestmark = pytest.mark.timeout(600)


def make_files(folder):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(256, size=(256, 32, 32, 3), dtype="u1"), np.arange(256) % 10

    def at(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    for name in "train.h5", "val.h5", "test.h5":
        with h5py.File(at(name), "w") as file:
            file["images"], file["labels"] = images, labels
    for number in range(2):
        np.savez(at(f"shards/{number}.npz"), x=images[:40], d=images[:40, ..., 0], y=labels[:40])
        pd.DataFrame({"day": range(9), "total": 1.5}).to_parquet(at(f"sales/{number}.parquet"))
    train = {"images": images.reshape(256, -1)[:, :784], "labels": labels[:, None]}
    scipy.io.savemat(at("emnist.mat"), {"dataset": {"train": train}})
    with netCDF4.Dataset(at("era5.nc"), "w") as file:
        sizes = {"time": 200, "latitude": 3, "longitude": 4}
        axes = [file.createDimension(*size) for size in sizes.items()]
        file.createVariable("t2m", "f4", axes)[:] = rng.normal(280, 5, list(sizes.values()))
    rng.integers(1000, size=5000, dtype="u2").tofile(at("tokens.bin"))
    wine = pd.DataFrame(rng.random((50, 3)), columns=["alcohol", "pH", "density"])
    wine.assign(quality=labels[:50]).to_csv(at("wine.csv"), index=False)
    for number in range(4):
        for name in "pets/train/cat", "pets/train/dog", "pets/val/cat", "pets/val/dog", "scans":
            Image.fromarray(images[number]).save(at(f"{name}/{number}.jpg"))
        Image.fromarray(images[number, ..., 0] // 128).save(at(f"masks/{number}.png"))


def blocks_of(page):
    """Each block, and whether to run it. Blank lines before it give a traceback the page's line numbers."""
    text = page.read_text()
    for match in BLOCK.finditer(text):
        code = re.sub(rf"(?m)^{match[2]}", "", match[3])
        yield "\n" * text.count("\n", 0, match.start(3)) + code, not match[1]


def test_every_python_block_is_valid_python():
    compiled = [compile(code, page, "exec") for page in PAGES for code, _ in blocks_of(page)]
    assert len(compiled) == sum(page.read_text().count("```python") for page in PAGES)


@pytest.mark.heavy
def test_every_page_runs(tmp_path):
    make_files(tmp_path / "files")
    jobs = [
        (str(page), str(shutil.copytree(tmp_path / "files", tmp_path / page.name)), blocks)
        for page in PAGES
        if (blocks := [code for code, runs in blocks_of(page) if runs])
    ]
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, tmp_path / "failures.json"],
        input=json.dumps(jobs),
        env=os.environ | {"KERAS_BACKEND": "tensorflow"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    failures = json.loads((tmp_path / "failures.json").read_text())
    assert len(failures) == len(jobs) > 0
    if any(failures.values()):
        pytest.fail("\n".join(filter(None, failures.values())), pytrace=False)
