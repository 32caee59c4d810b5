"""A Keras Sequence over pickled .npy files, one for each batch, which reshuffles itself after each epoch.

The class is unchanged. Only the last lines differ from `model.fit(BatchFiles(paths))`.
"""

import random
import tempfile
from pathlib import Path

import keras
import numpy as np

import shmfeed


class BatchFiles(keras.utils.Sequence):
    def __init__(self, paths):
        super().__init__()
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        images, labels = np.load(self.paths[index], allow_pickle=True)
        return images / np.float32(255), labels

    def on_epoch_end(self):
        random.shuffle(self.paths)


def make_data(folder):
    rng = np.random.default_rng(0)
    for number in range(40):
        images, labels = rng.integers(128, size=(32, 16, 16, 3), dtype="u1"), rng.integers(3, size=32)
        images[np.arange(32), :, :, labels] += 60
        np.save(folder / f"batch{number}.npy", np.fromiter([images, labels], object))
    return sorted(folder.glob("*.npy"))


model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

with tempfile.TemporaryDirectory() as folder:
    sequence = BatchFiles(make_data(Path(folder)))
    with shmfeed.start(shmfeed.Pipeline(shmfeed.batches(sequence), shuffle=False), workers=5) as feed:
        history = model.fit(feed.keras(), epochs=3, verbose=2).history

print(f"Accuracy {history['accuracy'][-1]:.2f} over {len(sequence)} files, read by 5 workers.")
