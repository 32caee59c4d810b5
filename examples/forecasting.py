"""Forecast six hours ahead from the last 24, with the last period held out.

The statistics for normalisation come from the training rows alone.
"""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np

import shmfeed

PAST, AHEAD = 24, 6


def make_data(path):
    hours = np.arange(5000)[:, None]
    readings = [15, 1000] + [8, 20] * np.sin(2 * np.pi * hours / [24, 170])
    with h5py.File(path, "w") as file:
        file["readings"] = (readings + np.random.default_rng(0).normal(0, 0.5, readings.shape)).astype("f4")


def statistics(rows):
    with shmfeed.start(shmfeed.Pipeline(rows, 1024, shuffle=False)) as feed:
        sums = sum(np.stack([x.sum(0, "f8"), np.square(x, dtype="f8").sum(0)]) for x in feed)
    mean, mean_square = sums / len(rows)
    return mean.astype("f4"), np.sqrt(mean_square - mean**2).astype("f4")


def past_and_future(samples):
    samples = (samples - mean) / deviation
    return samples[:, :-1], samples[:, -1]


def pipeline(rows, shuffle):
    samples = rows.sliding([*range(PAST), PAST - 1 + AHEAD])
    return shmfeed.Pipeline(samples, 64, shuffle=shuffle, map_batch=past_and_future)


model = keras.Sequential([keras.Input((PAST, 2)), keras.layers.Flatten(), keras.layers.Dense(2)])
model.compile(keras.optimizers.Adam(0.01), "mse")

with tempfile.TemporaryDirectory() as folder:
    make_data(Path(folder, "weather.h5"))
    rows = shmfeed.arrays(Path(folder, "weather.h5"))
    # Cutting before sliding keeps every sample on one side of the cut.
    earlier, later = rows[:4000], rows[4000:]
    mean, deviation = statistics(earlier)
    with shmfeed.start(pipeline(earlier, True)) as train, shmfeed.start(pipeline(later, False)) as validation:
        history = model.fit(train.keras(), validation_data=validation.keras(), epochs=4, verbose=2).history
        persistence = np.concatenate([(past[:, -1] - future) ** 2 for past, future in validation]).mean()

print(f"Held-out squared error {history['val_loss'][-1]:.3f}. Repeating the last hour gives {persistence:.3f}.")
