"""Train a Keras model from an HDF5 file through a shmfeed server, and report accuracy, speed and memory."""

import tempfile
import time
from pathlib import Path

import h5py
import keras
import numpy as np

import shmfeed

CLASSES, EACH, EPOCHS, BUDGET_MIB = 10, 6000, 2, 128


def make_data(path):
    """Each class is a faint pattern under noise. Rows are sorted by class, so only a real shuffle learns."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        images = file.create_dataset("images", (CLASSES * EACH, 32, 32, 3), "u1")
        file["labels"] = np.arange(CLASSES).repeat(EACH)
        for label in range(CLASSES):
            pattern = rng.integers(24, size=(8, 8, 3), dtype="u1").repeat(4, 0).repeat(4, 1)
            images[label * EACH : (label + 1) * EACH] = rng.integers(230, size=(EACH, 32, 32, 3), dtype="u1") + pattern


def kibibytes(pid, file, field):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


class PeakMemory(keras.callbacks.Callback):
    """Samples the anonymous PSS, shared memory and page tables of a server and its workers."""

    def __init__(self, feed):
        super().__init__()
        stats = feed.stats()
        self.pids, self.mebibytes = {stats.pid, *stats.template_pids, *stats.worker_pids}, 0

    def on_train_batch_end(self, batch, logs=None):
        if batch % 50 == 0:
            private = sum(
                kibibytes(pid, "smaps_rollup", "Pss_Anon") + kibibytes(pid, "status", "VmPTE") for pid in self.pids
            )
            # The kernel charges part of the arena to this process, which maps it too.
            shared = sum(kibibytes(pid, "smaps_rollup", "Pss_Shmem") for pid in [*self.pids, "self"])
            self.mebibytes = max(self.mebibytes, (private + shared) / 1024)


model = keras.Sequential(
    [
        keras.Input((32, 32, 3)),
        keras.layers.Rescaling(1 / 64, -2),
        keras.layers.Conv2D(16, 4, strides=4, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(CLASSES, "softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "train.h5")
    make_data(path)
    print(f"Made {path.stat().st_size >> 20} MiB of images. Keras runs on {keras.backend.backend()}.")
    train_rows, test_rows = shmfeed.arrays(path, ("images", "labels")).split(0.1)

    with shmfeed.start(shmfeed.Pipeline(train_rows, 128, shuffle=True), memory=f"{BUDGET_MIB}MiB") as feed:
        peak, began = PeakMemory(feed), time.perf_counter()
        history = model.fit(feed.keras(), epochs=EPOCHS, callbacks=[peak], verbose=2).history
        trained = EPOCHS * len(train_rows) / (time.perf_counter() - began)
        began = time.perf_counter()
        delivered = sum(len(labels) for _, labels in feed) / (time.perf_counter() - began)
        workers = len(feed.stats().worker_pids)

    with shmfeed.start(shmfeed.Pipeline(test_rows, 128, shuffle=False)) as feed:
        scores = model.evaluate(feed.keras(), verbose=0, return_dict=True)

print(f"Accuracy: {scores['accuracy']:.1%} on {len(test_rows):,} held-out images")
print(f"Speed: {trained:,.0f} samples a second in training, {delivered:,.0f} from the feed alone")
print(f"Peak memory: {peak.mebibytes:.0f} of {BUDGET_MIB} MiB allowed, for the server and {workers} workers")
print("  (anonymous PSS + shared memory + page tables)")
