"""Every generator that user code draws from differs between samples, is the same in every run, and keeps its twin."""

import copy
import ctypes
import os
import random
import time

import numpy as np
import pytest
from support import run
from user_checks import Indexed, batches_of, epochs_of, joined

import shmfeed

KINDS = {
    "default_rng": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "Philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "random": random.Random,
}


def assert_fresh_and_repeatable(draw, samples=200):
    first, second = (
        [joined(epoch) for epoch in epochs_of(shmfeed.samples(Indexed(samples, draw)), 10, epochs=2, workers=workers)]
        for workers in (1, 3)
    )
    assert first == second
    assert len(np.unique(np.reshape(first, (2 * samples, -1)), axis=0)) == 2 * samples


@pytest.mark.parametrize("kind", KINDS)
def test_generators_seeded_alike_stay_in_step_and_others_apart(kind):
    one = KINDS[kind](42)
    generators = one, KINDS[kind](43), KINDS[kind](42), copy.deepcopy(one)
    (draws,) = batches_of(shmfeed.samples(Indexed(50, lambda _: [each.random() for each in generators])), 50)
    assert (draws[:, 0] == draws[:, 2]).all() and (draws[:, 0] == draws[:, 3]).all()
    assert len(np.unique(draws[:, :2])) == 100


def test_twins_in_two_objects_stay_in_step_through_hooks_that_use_only_one():
    class Flipping:
        def __init__(self, draws_in_hook):
            self.rng, self.draws_in_hook = np.random.default_rng(1), draws_in_hook

        def __len__(self):
            return 30

        def __getitem__(self, index):
            return self.rng.random()

        def on_epoch_end(self):
            self.rng.random(self.draws_in_hook)

    for ((images, masks),) in epochs_of((shmfeed.samples(Flipping(0)), shmfeed.samples(Flipping(5))), 30, epochs=3):
        assert (images == masks).all() and len(set(images)) == 30


@pytest.mark.parametrize("where", ["hook", "generator"])
def test_generators_that_are_seeded_alike_later_stay_in_step(where):
    class Pairs:
        def __init__(self):
            self.images, self.masks = random.Random(1), random.Random(2)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return [self.images.random()], [self.masks.random()]

        def on_epoch_begin(self):
            self.images.seed(7)
            self.masks.seed(7)

        def generate(self):
            self.on_epoch_begin()
            yield from map(self.__getitem__, range(20))

    source = shmfeed.batches(Pairs()) if where == "hook" else shmfeed.generator(Pairs().generate)
    for epoch in epochs_of(source, epochs=2):
        assert joined(epoch, 0) == joined(epoch, 1) and len(set(joined(epoch, 0))) == 20


@pytest.mark.parametrize("module", [random, np.random])
def test_a_function_imported_from_a_random_module_follows_its_seed(module):
    draw = module.random

    def pair(index):
        module.seed(index)
        image = draw()
        module.seed(index)
        return image, draw()

    ((images, masks),) = batches_of(shmfeed.samples(Indexed(20, pair)), 20)
    assert (images == masks).all()


def test_a_generator_that_a_map_makes_on_first_use_is_seeded_on_a_generators_items():
    class Noise:
        rng = None

        def __call__(self, x):
            self.rng = self.rng or np.random.default_rng(0)
            return self.rng.random(len(x))

    source = shmfeed.generator(lambda: (np.zeros(2) for _ in range(100)))
    one, three = (joined(batches_of(source, map_batch=Noise(), workers=workers)) for workers in (1, 3))
    assert one == three and len(set(one)) == 200


def test_opencvs_generator_is_seeded():
    import cv2

    assert_fresh_and_repeatable(lambda _: cv2.randn(np.zeros(4, np.float32), 0, 1))


def test_workers_do_not_repeat_each_others_draws_from_the_c_library():
    def draw(_):
        time.sleep(0.002)
        return ctypes.CDLL(None).rand()

    assert len(set(joined(batches_of(np.arange(200), 5, map_sample=draw, workers=3)))) == 200


def test_generators_that_an_installed_package_keeps_to_itself_are_seeded(tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "augmenting"
    package.mkdir(parents=True)
    (package / "state.py").write_text("import numpy\nrng = numpy.random.default_rng(0)\n")
    (package / "__init__.py").write_text(
        "import numpy\nfrom . import state\n"
        "class Base:\n    R = numpy.random.RandomState()\n"
        "class Noise(Base):\n    def __call__(self, index): return self.R.random(), state.rng.random()\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    noise = __import__("augmenting").Noise()
    for which in (0, 1):
        assert_fresh_and_repeatable(lambda index, which=which: noise(index)[which], 40)


@pytest.mark.heavy
def test_torchs_twins_stay_in_step_and_keras_draws_anew():
    code = """
        import keras, numpy as np, shmfeed, torch
        a, b = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
        draw = lambda i: (torch.rand((), generator=a), torch.rand((), generator=b), keras.random.normal((2,)))
        runs, pipeline = [], shmfeed.Pipeline(np.arange(60), 5, shuffle=False, map_sample=draw)
        for workers in (1, 2):
            with shmfeed.start(pipeline, workers=workers) as f:
                runs.append([np.concatenate(field) for field in zip(*f)])
        np.testing.assert_equal(*runs)
        images, masks, noise = runs[0]
        print((images == masks).all(), len(set(images)), len(np.unique(noise, axis=0)))
    """
    assert run(code, env=os.environ | {"KERAS_BACKEND": "torch"}) == "True 60 60\n"


@pytest.mark.heavy
def test_workers_do_not_repeat_each_other_under_a_global_seed_of_tensorflow(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import time, tensorflow as tf\ntf.random.set_seed(0)\nheld = tf.random.Generator.from_seed(1)\n"
        "traced = tf.function(lambda: tf.random.uniform((2,)))\n"
        "def draw(i):\n    time.sleep(0.01)\n    return tf.random.uniform((2,)), traced(), held.uniform((2,))\n"
    )
    code = """
        import noisy, numpy as np, shmfeed
        with shmfeed.start(shmfeed.Pipeline(np.arange(60), 5, shuffle=False, map_sample=noisy.draw), workers=2) as f:
            print(*(len(np.unique(np.concatenate(field), axis=0)) for field in zip(*f)))
    """
    assert run(code, cwd=tmp_path) == "60 60 60\n"
