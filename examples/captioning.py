"""A captioning generator in which one photo becomes about 250 rows.

`batch_size=64` cuts its rows anew: every batch but the last has 64, and none is lost.
"""

import keras
import numpy as np

import shmfeed

WORDS, CONTEXT, SUBJECTS = 30, 8, 3


def generate(photos, captions):
    """For each photo, a row for every word of its captions: the photo and the words before, then the word."""
    for photo, its_captions in zip(photos, captions, strict=True):
        images, sequences, words = [], [], []
        for caption in its_captions:
            padded = [0] * CONTEXT + caption
            for position, word in enumerate(caption):
                images.append(photo)
                sequences.append(padded[position : position + CONTEXT])
                words.append(word)
        yield [[np.array(images), np.array(sequences)], np.array(words)]


def make_data():
    """Photo features, and five captions each, which count up from a word that the subject sets."""
    rng = np.random.default_rng(0)
    subjects = np.arange(24) % SUBJECTS
    photos = np.eye(SUBJECTS, dtype="f4")[subjects] + 0.1 * rng.standard_normal((24, SUBJECTS), "f4")
    return photos, [
        [[(10 * subject + i) % WORDS for i in range(rng.integers(40, 60))] for _ in range(5)]
        for subject in subjects.tolist()
    ]


image, sequence = keras.Input((SUBJECTS,)), keras.Input((CONTEXT,), dtype="int32")
text = keras.layers.Flatten()(keras.layers.Embedding(WORDS, 8)(sequence))
word = keras.layers.Dense(WORDS, "softmax")(keras.layers.concatenate([image, text]))
model = keras.Model([image, sequence], word)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])

photos, captions = make_data()
source = shmfeed.generator(lambda: generate(photos, captions))
with shmfeed.start(shmfeed.Pipeline(source, batch_size=64, shuffle=False)) as feed:
    history = model.fit(feed.keras(), epochs=2, verbose=2).history
    sizes = [len(words) for _, words in feed]

print(f"{len(photos)} photos, {sum(sizes)} rows: {sizes.count(64)} batches of 64 and one of {sizes[-1]}.")
print(f"Next-word accuracy {history['accuracy'][-1]:.2f}.")
