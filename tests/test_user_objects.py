"""What the user's objects bring with them: hooks, randomness, open files, frameworks and memory."""

import os
import random
import subprocess
import sys
import textwrap
import time

import h5py
import numpy as np
import pytest
from support import run_with_helpers
from user_checks import batches_of, epochs_of, feed_of, joined

import shmfeed


def reshuffling(shuffle):
    class Reshuffling:
        def __init__(self):
            self.order, self.begun, self.ended = list(range(40)), 0, 0

        def __len__(self):
            return 20

        def __getitem__(self, i):
            return np.array(self.order[2 * i : 2 * i + 2]), np.array([[self.begun, self.ended]] * 2)

        def on_epoch_begin(self):
            self.begun += 1

        def on_epoch_end(self):
            self.ended += 1
            shuffle(self.order)

    return shmfeed.batches(Reshuffling())


@pytest.mark.parametrize(("batch_size", "shuffle"), [(None, False), (None, True), (3, False), (3, True)])
def test_hooks_run_once_between_epochs_and_no_batch_is_stale(batch_size, shuffle):
    source = reshuffling(lambda order: np.random.shuffle(order))
    epochs = epochs_of(source, batch_size, epochs=4, workers=3, shuffle=shuffle)
    for number, batches in enumerate(epochs):
        assert sorted(joined(batches, 0)) == list(range(40))
        assert joined(batches, 1) == [[number + 1, number]] * 40
    assert len({tuple(joined(batches, 0)) for batches in epochs}) == 4


def test_workers_agree_on_a_hook_with_randomness_of_its_own():
    source = reshuffling(lambda order: random.SystemRandom().shuffle(order))
    orders = [joined(batches, 0) for batches in epochs_of(source, epochs=5, workers=4)]
    assert [sorted(order) for order in orders] == [list(range(40))] * 5
    assert len(set(map(tuple, orders))) == 5


def test_a_hooked_object_goes_back_to_an_earlier_epoch_at_any_worker_count():
    source = reshuffling(lambda order: random.shuffle(order))
    expected = [(joined(e, 0), joined(e, 1)) for e in epochs_of(source, epochs=4, workers=1)]
    with feed_of(source, workers=3) as feed:
        for epoch in (3, 1, 0, 2, 2):
            batches = list(feed.epoch(epoch))
            assert (joined(batches, 0), joined(batches, 1)) == expected[epoch]


def test_each_generator_that_user_code_holds_is_seeded():
    class Noisy:
        def __init__(self):
            self.rng, self.legacy, self.plain = (
                np.random.default_rng(),
                np.random.RandomState(),
                random.Random(),
            )

        def __len__(self):
            return 60

        def __getitem__(self, i):
            held = self.rng, self.legacy, self.plain, random, np.random, shmfeed.rng()
            return np.array([generator.random() for generator in held])

    def draws(**options):
        return [joined(e) for e in epochs_of(shmfeed.samples(Noisy()), 4, epochs=2, **options)]

    first = draws(workers=1)
    assert first == draws(workers=4)
    assert len(np.unique([first, draws(seed=1)])) == 2 * 2 * 60 * 6


@pytest.mark.parametrize("stage", ["map_sample", "map_batch"])
@pytest.mark.parametrize("kind", ["samples", "batches", "rebatched", "generator"])
def test_a_map_that_writes_in_place_leaves_the_objects_arrays_alone(kind, stage):
    def double(x, extra):
        x *= 2
        extra["y"] *= 2
        return x + extra["y"]

    items = [(x, {"y": y}) for x, y in np.ones((3, 2, 4, 2))]
    source, batch_size = {
        "samples": (shmfeed.samples(items), 2),
        "batches": (shmfeed.batches(items), None),
        "rebatched": (shmfeed.batches(items), 2),
        "generator": (shmfeed.generator(lambda: iter(items)), None),
    }[kind]
    epochs = epochs_of(source, batch_size, epochs=3, workers=1, **{stage: double})
    assert np.unique([joined(batches) for batches in epochs]).tolist() == [4]


def test_a_file_that_is_opened_on_first_use_has_its_own_position_in_each_worker(tmp_path):
    np.arange(400).tofile(tmp_path / "x.bin")

    class Reader:
        file = None

        def __len__(self):
            return 400

        def __getitem__(self, i):
            self.file = self.file or open(tmp_path / "x.bin", "rb", buffering=0)  # noqa: SIM115
            self.file.seek(8 * i)
            time.sleep(0.001)
            return np.frombuffer(self.file.read(8), int)[0]

    assert joined(batches_of(shmfeed.samples(Reader()), 8, workers=4)) == list(range(400))


def test_open_hdf5_objects_and_memmaps_are_never_copied(tmp_path):
    shape = (4096, 1 << 18)
    mapped = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "u1", shape)
    mapped[:30, 0] = range(30)
    with h5py.File(tmp_path / "big.h5", "w") as file:
        file.create_dataset("x", shape, "u1", chunks=(1, 1024))[:30, 0] = range(30)
        file["group/y"] = np.arange(30)

    source = """
        import sys, h5py, numpy as np, shmfeed
        from user_checks import feed_of, joined, megabytes_with_trainer

        class Holder:
            def __init__(self, file, mapped):
                self.file, self.x, self.group, self.view = file, file["x"], file["group"], mapped[1:]

            def __len__(self):
                return 29

            def __getitem__(self, i):
                return np.array([self.file["x"][i, 0], self.x[i, 0], self.group["y"][i], self.view[i, 0] - 1])

        holder = Holder(h5py.File(sys.argv[1]), np.load(sys.argv[2], "r+"))
        with feed_of(shmfeed.samples(holder), 4) as feed:
            assert joined(feed) == [[i] * 4 for i in range(29)]
            print(megabytes_with_trainer(feed))
    """
    assert float(run_with_helpers(source, tmp_path / "big.h5", tmp_path / "big.npy")) < 250


@pytest.mark.parametrize("loading", ["eager", "lazy"])
def test_arrays_are_held_once_however_many_workers_run(loading):
    source = """
        import os, sys, time, numpy as np, shmfeed
        from user_checks import feed_of, joined, megabytes_with_trainer

        class Holder:
            values = None

            def __len__(self):
                return 200

            def load(self):
                self.values = np.ones((200, 1 << 20), "u1")

            def __getitem__(self, i):
                if self.values is None:
                    self.load()
                time.sleep(0.001)
                return self.values[i].sum(), os.getpid()

        holder = Holder()
        if "eager" in sys.argv:
            holder.load()
        with feed_of(shmfeed.samples(holder), 4, workers=6) as feed:
            batches = list(feed) + list(feed)
            assert joined(batches, 0) == [1 << 20] * 400
            assert len(set(joined(batches, 1))) > 2
            print(megabytes_with_trainer(feed))
    """
    assert 200 < float(run_with_helpers(source, loading)) < 340


def test_a_worker_costs_little_beside_a_large_trainer():
    source = """
        import numpy as np, shmfeed
        from user_checks import Indexed, feed_of, megabytes_with_trainer

        weights, records = np.ones(200 << 20, "u1"), [{"id": number} for number in range(400_000)]
        for workers in (2, 10):
            with feed_of(shmfeed.samples(Indexed(4000, lambda i: np.full(100, i))), 8, workers=workers) as feed:
                assert len(list(feed)) == 500
                print(megabytes_with_trainer(feed))
    """
    few, many = map(float, run_with_helpers(source).split())
    assert (many - few) / 8 < 4


def test_many_epochs_with_validation_leave_memory_descriptors_and_processes_level():
    source = """
        import os, numpy as np, shmfeed
        from support import pids
        from user_checks import Indexed, feed_of, megabytes, megabytes_with_trainer

        source = shmfeed.batches(Indexed(5, lambda i: np.ones((8, 1000))))
        with feed_of(source, shuffle=True) as train, feed_of(source) as validation:
            for epoch in range(200):
                assert len(list(train)) == len(list(validation.epoch(0))) == 5
                if epoch in (20, 199):
                    everyone = pids(train) + pids(validation)
                    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in everyone)
                    print(len(everyone), descriptors, megabytes_with_trainer(train) + megabytes(validation, "Pss_Anon"))
    """
    early, late = np.loadtxt(run_with_helpers(source).splitlines())
    assert (late - early)[:2].tolist() == [0, 0]
    assert (late - early)[2] < 5


def run_script(text, folder, **environment):
    (folder / "script.py").write_text(textwrap.dedent(text))
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_classes_in_main_need_no_guard_and_may_use_modules_beside_them(tmp_path):
    (tmp_path / "helpers.py").write_text("def double(i): return 2 * i")
    script = """
        import os, helpers, shmfeed
        print("top level")
        OFFSET = 100

        class Data:
            def __len__(self): return 4
            def __getitem__(self, i): return helpers.double(i) + OFFSET, os.environ["CUDA_VISIBLE_DEVICES"]

        with shmfeed.start(shmfeed.Pipeline(shmfeed.samples(Data()), 4, shuffle=False), workers=2) as feed:
            for values, devices in feed:
                print(values.tolist(), set(devices.tolist()) <= {"", "-1"})
    """
    assert run_script(script, tmp_path, CUDA_VISIBLE_DEVICES="0") == [
        "top level",
        "[100, 102, 104, 106] True",
    ]


@pytest.mark.heavy
def test_a_torch_dataset_gives_arrays_is_seeded_and_imports_torch_once():
    source = """
        import numpy as np, psutil, torch, shmfeed
        from user_checks import feed_of, joined, megabytes_with_trainer

        class Noisy(torch.utils.data.Dataset):
            def __init__(self):
                self.values, self.generator = torch.arange(40.0), torch.Generator()

            def __len__(self):
                return 40

            def __getitem__(self, i):
                return self.values[i], torch.cat([torch.rand(1), torch.rand(1, generator=self.generator)])

        runs, alone = [], psutil.Process().memory_info()
        print((alone.rss - alone.shared) >> 20)
        for workers in (1, 9):
            with feed_of(shmfeed.samples(Noisy()), 4, workers=workers) as feed:
                runs.append(list(feed))
                print(megabytes_with_trainer(feed))
        assert {(type(field), field.dtype.name) for field in runs[0][0]} == {(np.ndarray, "float32")}
        assert joined(runs[0], 0) == list(range(40))
        assert joined(runs[0], 1) == joined(runs[1], 1)
        assert len(np.unique(joined(runs[0], 1))) == 80
    """
    alone, with_one, with_nine = map(float, run_with_helpers(source).split())
    assert with_one < 1.75 * alone
    assert (with_nine - with_one) / 8 < 10


@pytest.mark.heavy
def test_keras_trains_on_every_row_of_a_generator_of_unknown_length(tmp_path):
    script = """
        import keras, numpy as np, shmfeed

        def generate():
            for rows in (5, 9, 2, 7):
                yield np.ones((rows, 2), "f4"), np.ones((rows, 1), "f4")

        class Rows(keras.metrics.Sum):
            def update_state(self, y, predicted, sample_weight=None):
                super().update_state(y)

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=[Rows(name="rows")])
        pipeline = shmfeed.Pipeline(shmfeed.generator(generate), 4, shuffle=False)
        with shmfeed.start(pipeline, workers=1) as feed:
            print(model.fit(feed.keras(), epochs=3, verbose=0).history["rows"])
            print(sum(len(y) for _, y in feed))

        def endless():
            while True:
                yield from generate()

        pipeline = shmfeed.Pipeline(shmfeed.generator(endless), 4, shuffle=False)
        with shmfeed.start(pipeline, workers=1, timeout=2) as feed:
            print(model.fit(feed.keras(), epochs=2, steps_per_epoch=3, verbose=0).history["rows"])
            try:
                model.fit(feed.keras(), verbose=0)
            except shmfeed.ShmfeedError as error:
                print("steps" in str(error))
    """
    assert run_script(script, tmp_path, KERAS_BACKEND="jax") == [
        "[23.0, 23.0, 23.0]",
        "23",
        "[12.0, 12.0]",
        "True",
    ]


def test_a_generator_that_is_made_on_first_use_is_seeded_too():
    class Lazy:
        rng = None

        def __len__(self):
            return 40

        def __getitem__(self, i):
            self.rng = self.rng or np.random.default_rng(0)
            return self.rng.random()

    assert len(set(joined(batches_of(shmfeed.samples(Lazy()), 2, workers=4)))) == 40
