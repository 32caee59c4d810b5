"""User code that holds a Keras model, whose framework has threads that a fork would not carry."""

import os

import pytest
from support import run

SCRIPT = """
    import os, random, signal, keras, numpy as np, shmfeed

    class Features(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
            self.noise, self.order = keras.layers.GaussianNoise(1.0), list(range(12))

        def __len__(self):
            return 12

        def __getitem__(self, i):
            row = np.full((1, 1), self.order[i], "float32")
            return self.model.predict_on_batch(row), self.noise(np.zeros((1, 1), "float32"), training=True)

        def on_epoch_end(self):
            random.SystemRandom().shuffle(self.order)

    with shmfeed.start(shmfeed.Pipeline(shmfeed.batches(Features()), shuffle=False), workers=2, timeout=60) as feed:
        os.kill(feed.stats().worker_pids[0], signal.SIGKILL)
        first = np.array(list(feed))[:, :, 0, 0]
        second = np.array(list(feed))[:, :, 0, 0]
    assert first[:, 0].tolist() == sorted(second[:, 0]) == list(range(12)) != second[:, 0].tolist()
    print(len({*first[:, 1], *second[:, 1]}))
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
@pytest.mark.heavy
def test_a_sequence_that_holds_a_model_runs_it_in_every_worker(backend):
    assert run(SCRIPT, env=os.environ | {"KERAS_BACKEND": backend}) == "24\n"


@pytest.mark.heavy
def test_a_hook_may_be_the_first_to_start_the_framework():
    source = """
        import jax, numpy as np, shmfeed

        class Later:
            offset = 0
            def __len__(self): return 4
            def __getitem__(self, i): return np.array(jax.jit(lambda x: x + i)(np.full(1 << 18, self.offset))[:1])
            def on_epoch_end(self): self.offset = int(jax.numpy.add(self.offset, 10))

        with shmfeed.start(shmfeed.Pipeline(shmfeed.batches(Later()), shuffle=False), workers=2, timeout=60) as feed:
            print([np.concatenate(list(feed)).tolist() for _ in range(3)])
    """
    assert run(source) == "[[0, 1, 2, 3], [10, 11, 12, 13], [20, 21, 22, 23]]\n"
