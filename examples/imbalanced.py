"""A classifier for a condition in 3% of scans: whole patients are held out, and each epoch is balanced."""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np

import shmfeed


def make_data(path):
    rng = np.random.default_rng(0)
    labels = (rng.random(6000) < 0.03).astype("i4")
    with h5py.File(path, "w") as file:
        file["scans"] = rng.standard_normal((6000, 16), "f4") + labels[:, None].astype("f4")
        file["labels"], file["patients"] = labels, rng.integers(100, size=6000)


def balanced(labels):
    weights = 1 / np.bincount(labels)[labels]
    return lambda epoch, rng: rng.choice(len(labels), len(labels), p=weights / weights.sum())


model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy", keras.metrics.Recall()])

with tempfile.TemporaryDirectory() as folder:
    make_data(Path(folder, "scans.h5"))
    with h5py.File(Path(folder, "scans.h5")) as file:
        labels, patients = file["labels"][:], file["patients"][:]
    held_out = np.isin(patients, np.random.default_rng(0).choice(np.unique(patients), 25, replace=False))

    rows = shmfeed.arrays(Path(folder, "scans.h5"), ("scans", "labels"))
    with (
        # An order numbers the rows of its own source, so the labels get the same selection.
        shmfeed.start(shmfeed.Pipeline(rows[~held_out], 64, order=balanced(labels[~held_out]))) as train,
        shmfeed.start(shmfeed.Pipeline(rows[held_out], 64, shuffle=False)) as validation,
    ):
        model.fit(train.keras(), epochs=4, verbose=2)
        scores = model.evaluate(validation.keras(), verbose=0, return_dict=True)
        share = np.concatenate([y for _, y in train]).mean()

print(f"The condition is in {labels.mean():.0%} of the file, and {share:.0%} of an epoch.")
print(f"On held-out patients: accuracy {scores['accuracy']:.2f}, recall {scores['recall']:.2f}.")
