"""The torch and JAX clients on a real GPU, whose copies and kernels run behind the Python that started them."""

import os
import shutil

import pytest
from support import run

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")]

#: Each row of x is filled with its y. The arena is small, so a region that was let go too early is soon overwritten.
FEED = """
        import numpy as np, shmfeed
        fill = lambda y: (y[:, None].repeat(1 << 16, 1).astype("f4"), y.astype("f4"))
        pipeline = shmfeed.Pipeline(np.arange(2003), 8, shuffle=True, map_batch=fill)
        feed = shmfeed.start(pipeline, workers=4, memory="80MiB")
"""


def test_torch_gets_every_row_while_the_device_lags_behind():
    code = """
        import torch
        from shmfeed.client.torch_tensors import Copier
        last = torch.device("cuda", torch.cuda.device_count() - 1)
        assert Copier(last).thread.submit(torch.cuda.current_device).result() == last.index
        loader, weights = feed.torch(last), torch.rand(4096, 4096, device=last)
        next(iter(loader))[0].zero_()
        for epoch in range(2):
            wrong, seen = torch.zeros((), device=last), []
            for x, y in loader:
                weights @ weights
                wrong += (x != y[:, None]).sum()
                seen.append(y)
            print(x.device.type, int(wrong), sorted(torch.cat(seen).tolist()) == list(range(2003)))
        print([torch._C._cuda_hasPrimaryContext(index) for index in range(last.index)].count(True))
    """
    assert run(FEED + code) == "cuda 0 True\ncuda 0 True\n0\n"


def test_jax_gets_every_row_though_it_copies_them_later():
    code = """
        import jax
        wrong, seen = 0, []
        for batch in feed:
            x, y = jax.device_put(batch)
            del batch
            wrong += (x != y[:, None]).sum()
            seen.append(y)
        print(x.device.platform, int(wrong), sorted(np.concatenate(seen).tolist()) == list(range(2003)))
    """
    assert run(FEED + code, env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) == "gpu 0 True\n"


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_trains_on_every_row_once_an_epoch_and_resumes(backend, tmp_path):
    code = """
        import keras, numpy as np, shmfeed

        class Interrupt(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if batch == 6 and not interrupted:
                    interrupted.append(True)
                    raise KeyboardInterrupt

        class Negated(keras.losses.Loss):
            def call(self, wanted, got):
                return -got[:, 0]

        interrupted, rows = [], (np.eye(50, dtype="f4"), np.ones((50, 1), "f4"))
        for attempt in range(2):
            # Each weight counts the times that its row was trained on.
            model = keras.Sequential([keras.Input((50,)), keras.layers.Dense(1, None, False, "zeros")])
            model.compile(keras.optimizers.SGD(1.0), Negated(reduction="sum"))
            with shmfeed.start(shmfeed.Pipeline(rows, 4, shuffle=True)) as feed:
                backup = keras.callbacks.BackupAndRestore("backup", save_freq=3)
                callbacks = [backup, feed.keras_callback("position.json"), Interrupt()]
                try:
                    model.fit(feed.keras(), epochs=3, verbose=0, callbacks=callbacks)
                except KeyboardInterrupt:
                    continue
        print("cuda" in str(model.weights[0].value.device).lower(), np.unique(model.get_weights()[0]).tolist())
    """
    environment = os.environ | {"KERAS_BACKEND": backend, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert run(code, cwd=tmp_path, env=environment) == "True [3.0]\n"
