"""Segmentation from a folder of images and a folder of masks, with the same random flip on both."""

import tempfile
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import shmfeed

SIZE = (32, 32)


def make_data(folder):
    """A red square (class 1) and a green one (class 2) on noise."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    for number in range(160):
        image, mask = rng.integers(100, size=(48, 48, 3), dtype="u1"), np.zeros((48, 48), "u1")
        for label in (1, 2):
            top, left = rng.integers(28, size=2)
            mask[top : top + 20, left : left + 20] = label
        image[mask == 1, 0] = image[mask == 2, 1] = 255
        Image.fromarray(image).save(folder / f"images/{number}.jpg", quality=95)
        Image.fromarray(mask).save(folder / f"masks/{number}.png")


def augment(image, mask):
    if shmfeed.rng().random() < 0.5:
        image, mask = image[:, ::-1], mask[:, ::-1]
    return image / np.float32(255), mask


model = keras.Sequential([keras.Input((*SIZE, 3)), keras.layers.Conv2D(3, 3, padding="same", activation="softmax")])
model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])

with tempfile.TemporaryDirectory() as folder:
    make_data(Path(folder))
    images = shmfeed.images(f"{folder}/images", size=SIZE)
    masks = shmfeed.images(f"{folder}/masks", size=SIZE, mode="mask")
    with shmfeed.start(shmfeed.Pipeline((images, masks), 8, shuffle=True, map_sample=augment)) as feed:
        history = model.fit(feed.keras(), epochs=4, verbose=2).history

print(f"Pixel accuracy {history['accuracy'][-1]:.2f} on {len(images)} randomly flipped pairs.")
