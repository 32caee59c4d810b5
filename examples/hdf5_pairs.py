"""An endless generator over pairs of small HDF5 files, for a model with 33 inputs.

First the generator runs unchanged, in one worker. Then `files` runs its loop body in all of them.
"""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np

import shmfeed


def load_pair(path):
    with h5py.File(path) as inputs, h5py.File(path.replace("_input.h5", "_output.h5")) as outputs:
        x, y = inputs["data"][:], outputs["data"][:]
    return [x[:, index] for index in range(33)], y


def generate(paths):
    while True:
        for path in paths:
            yield load_pair(path)


def make_data(folder):
    rng = np.random.default_rng(0)
    for number in range(100):
        x = rng.standard_normal((16, 33, 4), "f4")
        with h5py.File(folder / f"{number}_input.h5", "w") as file:
            file["data"] = x
        with h5py.File(folder / f"{number}_output.h5", "w") as file:
            file["data"] = x[:, 0, :1] - x[:, 32, :1]
    return [str(path) for path in sorted(folder.glob("*_input.h5"))]


def train(pipeline):
    inputs = [keras.Input((4,)) for _ in range(33)]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate(inputs)))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    with shmfeed.start(pipeline) as feed:
        return model.fit(feed.keras(), epochs=3, verbose=2).history


with tempfile.TemporaryDirectory() as folder:
    paths = make_data(Path(folder))
    unchanged = train(shmfeed.Pipeline(shmfeed.generator(lambda: generate(paths), steps=100), shuffle=False))
    parallel = train(shmfeed.Pipeline(shmfeed.files(paths, load_pair), shuffle=True))

print(f"Squared error {unchanged['loss'][-1]:.4f} unchanged, and {parallel['loss'][-1]:.4f} through files.")
