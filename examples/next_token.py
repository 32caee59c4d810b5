"""Next-token prediction from a headerless file of uint16 tokens."""

import tempfile
from pathlib import Path

import keras
import numpy as np

import shmfeed

VOCABULARY, CONTEXT = 50, 32


def make_data(path):
    """Nine times in ten, a token is the one before it plus 7."""
    steps = np.random.default_rng(0).choice([7, 3], 100_000, p=[0.9, 0.1])
    (steps.cumsum() % VOCABULARY).astype("u2").tofile(path)


def shift(tokens):
    return tokens[:, :-1].astype("i4"), tokens[:, 1:].astype("i4")


def pipeline(tokens, shuffle):
    # A stride of CONTEXT makes each token a target once an epoch. A stride of 1 takes every offset.
    return shmfeed.Pipeline(tokens.sliding(CONTEXT + 1, CONTEXT), 32, shuffle=shuffle, map_batch=shift)


layers = [keras.layers.Embedding(VOCABULARY, 32), keras.layers.Dense(VOCABULARY, "softmax")]
model = keras.Sequential([keras.Input((CONTEXT,), dtype="int32"), *layers])
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])

with tempfile.TemporaryDirectory() as folder:
    make_data(Path(folder, "tokens.bin"))
    tokens = shmfeed.rows(np.memmap(Path(folder, "tokens.bin"), np.uint16, "r"))
    with (
        shmfeed.start(pipeline(tokens[:90_000], True)) as train,
        shmfeed.start(pipeline(tokens[90_000:], False)) as validation,
    ):
        history = model.fit(train.keras(), validation_data=validation.keras(), epochs=2, verbose=2).history

print(f"Held-out accuracy {history['val_accuracy'][-1]:.2f}, where 0.90 is the most that can be expected.")
