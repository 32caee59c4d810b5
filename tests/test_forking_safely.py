"""A server that is forked from its trainer: whatever the trainer's threads are doing, and whichever process dies."""

import os
import signal

import numpy as np
import pytest
from support import alive, as_bytes, pids, run_with_helpers, until
from user_checks import Indexed, feed_of, joined

import shmfeed

# The full run is SHMFEED_FORKS=200.
FORKS = int(os.environ.get("SHMFEED_FORKS", 5))

STEPS = {
    "numpy": "step = lambda: np.sort(np.random.rand(100_000))",
    "blas": "step = lambda: np.linalg.inv(np.random.rand(150, 150))",
    "tensorflow": "import tensorflow as tf; step = tf.function(lambda: tf.linalg.inv(tf.random.normal((150, 150))))",
    "jax": "import jax; square = jax.jit(lambda x: x @ x); step = lambda: float(square(np.ones((300, 300))).sum())",
    "torch": "import torch; step = lambda: (torch.rand(300, 300, requires_grad=True) ** 2).sum().backward()",
}
TRAINER = """
    import logging, os, random, sys, tempfile, threading, warnings, numpy as np, psutil, shmfeed
    from support import pids
    from user_checks import Indexed, feed_of, joined
    exec(sys.argv[1])
    step()
    logging.basicConfig(filename=os.devnull, level=logging.INFO)

    def train():
        while not done.is_set():
            step()
            logging.info("a step")

    def load(index):
        logging.info("a sample")
        noise = random.random() + np.random.rand() + (torch.rand(1).item() if "torch" in globals() else 0)
        return index, noise

    # A warning in a handler of the fork cannot raise, but is printed.
    warnings.simplefilter("error")
    done, stderr, printed = threading.Event(), os.dup(2), tempfile.TemporaryFile()
    threads = [threading.Thread(target=train) for _ in range(2)]
    os.dup2(printed.fileno(), 2)
    try:
        for thread in threads:
            thread.start()
        everyone, noises = [], set()
        for _ in range(int(sys.argv[2])):
            with feed_of(shmfeed.samples(Indexed(16, load)), 4) as feed:
                batches = list(feed)
                everyone += map(psutil.Process, pids(feed))
            assert joined(batches, 0) == list(range(16))
            noises.add(tuple(joined(batches, 1)))
            assert psutil.Process().children(recursive=True) == []
        assert all(thread.is_alive() for thread in threads) and len(noises) == 1
        assert [process for process in everyone if process.is_running()] == []
    finally:
        done.set()
        for thread in threads:
            thread.join()
        os.dup2(stderr, 2)
    with printed:
        printed.seek(0)
        print(printed.read().decode(), end="")
"""


@pytest.mark.timeout(60 + 3 * FORKS)
@pytest.mark.parametrize(
    "library", [name if name in ("numpy", "blas") else pytest.param(name, marks=pytest.mark.heavy) for name in STEPS]
)
def test_starts_beside_training_threads_never_hang_warn_or_leave_a_process(library):
    assert run_with_helpers(TRAINER, STEPS[library], FORKS, seconds=40 + 3 * FORKS) == ""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "double",
    [
        "import tensorflow as tf; double = lambda x: tf.multiply(x, 2).numpy()",
        "import jax; double = lambda x: np.array(jax.jit(lambda x: 2 * x)(np.full(1 << 18, x))[0])",
    ],
    ids=["tensorflow", "jax"],
)
def test_a_map_may_use_the_framework_that_the_trainer_is_running(double):
    source = f"""
        import numpy as np
        from user_checks import batches_of, joined
        {double}
        double(1)
        print(joined(batches_of(np.arange(4), 2, workers=1, map_sample=double)))
    """
    assert run_with_helpers(source) == "[0, 2, 4, 6]\n"


def kill(*victims):
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(alive, victims)))


class Shifting(Indexed):
    def on_epoch_end(self):
        self.make = lambda index, before=self.make: before(index) + np.random.random()


@pytest.mark.parametrize("kind", [Indexed, Shifting])
@pytest.mark.parametrize("victim", ["templates", "origin"])
def test_the_stream_outlives_its_templates_or_its_origin(victim, kind):
    source = shmfeed.samples(kind(60, lambda index: np.full(20_000, index + np.random.random())))
    with feed_of(source, 2, workers=0) as calm:
        expected = [as_bytes(calm) for _ in range(3)]
    with feed_of(source, 2, memory="70MiB") as feed:
        batches = iter(feed)
        first, stats = next(batches), feed.stats()
        kill(*(stats.template_pids if victim == "templates" else [stats.origin_pid]), *stats.worker_pids)
        assert [as_bytes([first, *batches]), as_bytes(feed), as_bytes(feed)] == expected
        everyone = pids(feed)
    until(lambda: not any(map(alive, everyone)))


def test_a_new_template_has_the_objects_as_they_were_at_the_start():
    values = np.zeros((200, 20_000))
    with feed_of(shmfeed.samples(Indexed(200, values.__getitem__)), 2, memory="70MiB") as feed:
        batches = iter(feed)
        next(batches)
        values += 1
        kill(*feed.stats().template_pids, *feed.stats().worker_pids)
        assert [batch.max() for batch in batches] == [0] * 99


def test_the_loss_of_both_origin_and_template_is_an_error():
    with feed_of(shmfeed.samples(Indexed(10**6, int)), 1) as feed:
        assert joined([next(iter(feed))]) == [0]
        everyone = pids(feed)
        kill(*everyone[1:])
        with pytest.raises(shmfeed.ServerError, match=r"Start again|is gone"):
            list(feed)
    assert not any(map(alive, everyone))
