"""A MATLAB 7.3 file with one 4-D image array, trained in batches of 40 by a hand-written loop.

The file is read where it is, so memory is the same for 12 GB as for the 1 MB made here.
"""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np

import shmfeed


def make_data(path):
    """What MATLAB's `save -v7.3` writes for a 16x16x3x1210 array and a 1210x1 vector."""
    rng = np.random.default_rng(0)
    images, labels = rng.integers(128, size=(16, 16, 3, 1210), dtype="u1"), rng.integers(3, size=1210)
    images[:, :, labels, np.arange(1210)] += 60
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in {"images": images, "labels": labels[:, None].astype("u1")}.items():
            stored = file.create_dataset(name, data=values.T, compression="gzip")
            stored.attrs["MATLAB_class"] = np.bytes_("uint8")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def scale(images, labels):
    return images / np.float32(255), labels


model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

with tempfile.TemporaryDirectory() as folder:
    make_data(Path(folder, "train.mat"))
    # The sample axis is the one whose length the images share with the labels.
    rows = shmfeed.arrays(Path(folder, "train.mat"), ("images", "labels"))
    with shmfeed.start(shmfeed.Pipeline(rows, 40, shuffle=True, map_batch=scale)) as feed:
        for epoch in range(3):
            seen = 0
            for images, labels in feed:
                model.train_on_batch(images, labels)
                seen += len(images)
            scores = model.evaluate(feed.keras(), verbose=0, return_dict=True)
            print(f"Epoch {epoch + 1}: trained on {seen} images, accuracy {scores['accuracy']:.2f}.")
