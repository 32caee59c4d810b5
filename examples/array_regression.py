"""Regression where the target is an array as big as the input. Neither file is ever loaded whole."""

import tempfile
from pathlib import Path

import keras
import numpy as np

import shmfeed


def make_data(folder):
    x = np.random.default_rng(0).standard_normal((1500, 24, 24, 1), "f4")
    np.save(folder / "inputs.npy", x)
    np.save(folder / "targets.npy", np.roll(x, 1, axis=1) - x)


model = keras.Sequential([keras.Input((24, 24, 1)), keras.layers.Conv2D(1, 3, padding="same")])
model.compile(keras.optimizers.SGD(0.05), "mse")

with tempfile.TemporaryDirectory() as folder:
    make_data(Path(folder))
    rows = shmfeed.rows((shmfeed.arrays(f"{folder}/inputs.npy"), shmfeed.arrays(f"{folder}/targets.npy")))
    train_rows, validation_rows = rows.split(0.1)
    with (
        shmfeed.start(shmfeed.Pipeline(train_rows, 50, shuffle=True), memory="128MiB") as train,
        shmfeed.start(shmfeed.Pipeline(validation_rows, 50, shuffle=False), memory="128MiB") as validation,
    ):
        history = model.fit(train.keras(), validation_data=validation.keras(), epochs=3, verbose=2).history

print(f"Squared error {history['val_loss'][-1]:.3f} on held-out rows, whose variance is 2.")
