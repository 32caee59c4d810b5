"""The pipelines behind the files in `stored/`. Those files are never made again, so these must not change.

Run as a script, it writes a release's files into the folder that it is given.
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

import h5py
import numpy as np

import shmfeed
from shmfeed import Pipeline


def compressed(rows, chunk_rows, width):
    with h5py.File("compressed.h5", "w") as file:
        values = np.arange(rows, dtype="i4")[:, None].repeat(width, 1)
        file.create_dataset("x", data=values, chunks=(chunk_rows, width), compression="gzip")
    return shmfeed.arrays("compressed.h5", "x")


def shards(files, rows):
    for number in range(files):
        np.save(f"shard{number}.npy", np.arange(number * rows, (number + 1) * rows))
    return "shard*.npy"


def table():
    Path("rows.csv").write_text("id,price\n" + "".join(f"{row},{row}.5\n" for row in range(90)))
    return shmfeed.table("rows.csv", "id")


def pictures():
    from PIL import Image

    for number in range(30):
        os.makedirs(f"pictures/class{number % 3}", exist_ok=True)
        Image.new("L", (4, 4), number).save(f"pictures/class{number % 3}/{number}.png")
    return shmfeed.images("pictures", size=(2, 2))


def first_value(x, *_):
    return x.reshape(len(x), -1)[:, 0]


def local_code():
    """Defined in a function, so that it travels by value and needs no import."""

    class Reshuffled:
        def __init__(self):
            self.order, self.chance = np.arange(60), np.random.default_rng(7)

        def __len__(self):
            return 12

        def __getitem__(self, index):
            ids = self.order[index * 5 : index * 5 + 5]
            return {"id": ids, "half": ids / 2}

        def on_epoch_end(self):
            self.chance.shuffle(self.order)

    class Drawn:
        def __init__(self):
            self.first, self.second = np.random.default_rng(1), np.random.RandomState(2)

        def __len__(self):
            return 40

        def __getitem__(self, index):
            draws = self.first.integers(10), self.second.randint(10), np.random.randint(10), shmfeed.rng().integers(10)
            return index * 10000 + int("".join(map(str, draws)))

    def finite(shard):
        for item in range(3 + shard % 4):
            yield np.arange(3) + 10 * item + 1000 * shard

    def endless(shard):
        for item in count():
            yield np.arange(2) + 10 * item + 10000 * shard

    return Reshuffled, Drawn, finite, endless


Reshuffled, Drawn, finite, endless = local_code()
uneven = [np.arange(100 * item, 100 * item + 3 + item % 5) for item in range(20)]

PIPELINES = {
    "rows in order": lambda: Pipeline(np.arange(103), 8, shuffle=False),
    "shuffled rows": lambda: Pipeline(np.arange(103), 8, shuffle=True, seed=5),
    "drop_last": lambda: Pipeline(np.arange(103), 8, shuffle=True, drop_last=True),
    "split": lambda: Pipeline(shmfeed.rows(np.arange(150)).split(0.2)[0], 8, shuffle=True),
    "selection": lambda: Pipeline(shmfeed.rows(np.arange(300))[np.arange(300) % 3 == 1], 8, shuffle=True),
    "sliding": lambda: Pipeline(shmfeed.rows(np.arange(99)).sliding(4), 8, shuffle=True, map_batch=first_value),
    "listed order": lambda: Pipeline(np.arange(70), 8, order=lambda epoch, rng: rng.integers(70, size=90)),
    "blocks": lambda: Pipeline(compressed(1200, 4, 16384), 100, shuffle=True, map_batch=first_value),
    "narrow window": lambda: Pipeline(
        compressed(160, 4, 16384), 16, shuffle=True, shuffle_window=6, map_batch=first_value
    ),
    "unpacked": lambda: Pipeline(compressed(90, 30, 8).sliding(2), 8, shuffle=True, map_batch=first_value),
    "tiny rows in shards": lambda: Pipeline(shmfeed.arrays(shards(40, 5)), 16, shuffle=True),
    "table": lambda: Pipeline(table(), 8, shuffle=True),
    "images": lambda: Pipeline(pictures(), 3, shuffle=True, map_batch=first_value),
    "samples that draw": lambda: Pipeline(shmfeed.samples(Drawn()), 4, shuffle=True),
    "whole batches": lambda: Pipeline(shmfeed.batches(uneven), shuffle=True),
    "batches cut anew": lambda: Pipeline(shmfeed.batches(uneven), 8, shuffle=True, shuffle_window=4),
    "files cut anew": lambda: Pipeline(shmfeed.files(shards(12, 7), np.load), 8, shuffle=True),
    "epoch hooks": lambda: Pipeline(shmfeed.batches(Reshuffled()), shuffle=False),
    "generator": lambda: Pipeline(shmfeed.generator(lambda: finite(7)), shuffle=False),
    "generator cut anew": lambda: Pipeline(shmfeed.generator(finite, shards=range(5)), 4, shuffle=False),
    "many finite shards": lambda: Pipeline(shmfeed.generator(finite, shards=range(45)), shuffle=False),
    "endless shards": lambda: Pipeline(shmfeed.generator(endless, shards=range(3), steps=10), shuffle=False),
    "many endless shards": lambda: Pipeline(shmfeed.generator(endless, shards=range(40), steps=50), shuffle=False),
}
EPOCH, STEPS = 1, 3


def rows_of(batches):
    return [(batch["id"] if isinstance(batch, dict) else batch).tolist() for batch in batches]


def saved_position(name):
    """A position in mid-epoch, the rest of that epoch, and the epoch after."""
    with shmfeed.start(PIPELINES[name](), workers=2) as feed:
        for _ in range(EPOCH):
            list(feed)
        batches = iter(feed)
        list(islice(batches, STEPS))
        return {"state": feed.state_dict(), "rest": rows_of(batches), "next": rows_of(feed)}


def repack_input():
    return {"images": np.arange(6 * 4 * 3, dtype="u1").reshape(6, 4, 3), "labels": np.arange(6, dtype="i8") * 3}


#: Trains on row numbers, is interrupted after so many steps, and prints the rows of each step.
KERAS_FIT = """
    import json, sys
    import keras, numpy as np, shmfeed

    path, interrupt_at, iterations = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    seen = []

    class Noting(keras.Model):
        def train_step(self, data):
            seen.append(data[0][:, 0].int().tolist())
            return super().train_step(data)

    class Interrupt(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if len(seen) == interrupt_at:
                raise KeyboardInterrupt

    inputs = keras.Input((1,))
    model = Noting(inputs, keras.layers.Dense(1)(inputs))
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    model.optimizer._iterations.assign(iterations)
    ids = np.arange(40, dtype="f4")[:, None]
    with shmfeed.start(shmfeed.Pipeline((ids, ids), 4, shuffle=True), workers=1) as feed:
        try:
            model.fit(feed.keras(), epochs=2, verbose=0, callbacks=[feed.keras_callback(path), Interrupt()])
        except KeyboardInterrupt:
            pass
    print(json.dumps(seen))
"""


def main(folder):
    from support import run

    positions = {}
    for name in PIPELINES:
        os.chdir(tempfile.mkdtemp())
        positions[name] = saved_position(name)
    lines = (f"{json.dumps(name)}: {json.dumps(saved, separators=(',', ':'))}" for name, saved in positions.items())
    (folder / "positions.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    np.savez_compressed("input.npz", **repack_input())
    subprocess.run([sys.executable, "-m", "shmfeed", "repack", "input.npz", "-o", folder / "repacked.h5"], check=True)

    on_torch = os.environ | {"KERAS_BACKEND": "torch"}
    run(KERAS_FIT, folder / "keras_position.json", 13, 0, env=on_torch)
    (folder / "keras_steps.json").write_text(run(KERAS_FIT, "unused.json", -1, 0, env=on_torch))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
