"""Promise 7: the user's code finds its settings, imports and open handles in the workers as it left them."""

import fcntl
import multiprocessing
import os
import socket
import sqlite3
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import ModuleType

import h5py
import numpy as np
import psutil
import pytest
from support import numbered, run, script
from user_checks import Indexed, batches_of, epochs_of, feed_of, joined

import shmfeed


def test_a_setting_made_in_a_module_reaches_the_workers(tmp_path):
    (tmp_path / "config.py").write_text("WIDTH = 2")
    (tmp_path / "rows.py").write_text("import config\ndef widen(row): return [row] * config.WIDTH")
    source = """
        import config, rows, numpy as np, shmfeed
        config.WIDTH = 5
        with shmfeed.start(shmfeed.Pipeline(np.arange(6), 3, shuffle=False, map_sample=rows.widen)) as feed:
            print([batch.shape for batch in feed])
    """
    assert run(source, cwd=tmp_path) == "[(3, 5), (3, 5)]\n"


def test_a_flag_set_in_a_library_reaches_the_workers(tmp_path, monkeypatch):
    from PIL import Image, ImageFile

    path = tmp_path / "cut.jpg"
    Image.effect_noise((48, 48), 80).save(path)
    path.write_bytes(path.read_bytes()[:-50])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)

    def load(path):
        with Image.open(path) as image:
            return np.array(image)

    assert joined(batches_of(shmfeed.samples([path] * 3), 3, map_sample=load)) == [load(path).tolist()] * 3


def test_numpys_error_setting_reaches_a_map():
    with np.errstate(divide="raise"), pytest.raises(shmfeed.UserCodeError, match="FloatingPointError"):
        batches_of(np.arange(4.0), 4, map_batch=lambda rows: 1 / rows)


def test_nothing_is_pickled_or_imported_again(monkeypatch):
    monkeypatch.setitem(sys.modules, "made_up", ModuleType("made_up"))
    sys.modules["made_up"].OFFSET = 10

    class Unpicklable(Indexed):
        def __reduce_ex__(self, protocol):
            raise AssertionError("pickled")

    source = shmfeed.samples(Unpicklable(4, lambda i: i + __import__("made_up").OFFSET))
    assert joined(batches_of(source, 2)) == [10, 11, 12, 13]


def test_only_code_that_may_need_the_caller_is_served_by_a_fork_of_it():
    source = """
        import numpy as np, psutil, shmfeed

        def forks(source, **maps):
            with shmfeed.start(shmfeed.Pipeline(source, 4, shuffle=True, **maps), workers=1) as feed:
                assert len(list(feed)) == 2
                origin = feed.stats().origin_pid
                return origin != 0 and psutil.Process(origin).parent() == psutil.Process()

        rows = np.arange(8)
        print(forks(rows), forks(rows, map_batch=lambda x: np.float32(x) / 255))
        print(forks(shmfeed.samples(range(8))), forks(rows, map_batch=lambda x: x + psutil.cpu_count()))
    """
    assert run(source).splitlines() == ["False False", "True True"]


def test_an_open_text_file_gives_each_line_from_its_byte_offset(tmp_path):
    lines = [f"{number} Zürich → 東京" for number in range(60)]
    (tmp_path / "lines.txt").write_text("\n".join(lines), "utf-8")
    offsets = np.cumsum([0, *(len(line.encode()) + 1 for line in lines)]).tolist()

    def line(index):
        file.seek(offsets[index])
        return file.readline().rstrip()

    with open(tmp_path / "lines.txt", encoding="utf-8") as file:
        assert line(7) == lines[7]
        assert joined(batches_of(shmfeed.samples(Indexed(60, line)), 4, workers=3)) == lines
        assert file.readline().rstrip() == lines[8]


@pytest.mark.parametrize("mode", ["rb", "r+b"])
@pytest.mark.parametrize("opened", ["before the start", "on first use"])
def test_each_worker_has_its_own_offset_in_a_file(tmp_path, mode, opened):
    np.arange(200).tofile(tmp_path / "records")

    class Records:
        file = None

        def __len__(self):
            return 200

        def __getitem__(self, index):
            self.file = self.file or open(tmp_path / "records", mode, buffering=0)  # noqa: SIM115
            self.file.seek(8 * index)
            time.sleep(0.001)
            return int.from_bytes(self.file.read(8), sys.byteorder)

    records = Records()
    with open(tmp_path / "records", mode, buffering=0) as file:
        records.file = file if opened == "before the start" else None
        assert joined(batches_of(shmfeed.samples(records), 4, workers=4)) == list(range(200))
        assert file.tell() == 0


def test_open_archives_and_databases_can_be_read_in_the_workers(tmp_path):
    np.savez(tmp_path / "rows.npz", **{f"row{number}": np.full(3000, number) for number in range(40)})
    with ExitStack() as stack:
        arrays = stack.enter_context(np.load(tmp_path / "rows.npz"))
        archive = stack.enter_context(zipfile.ZipFile(tmp_path / "rows.npz"))
        database = stack.enter_context(closing(sqlite3.connect(tmp_path / "rows.db")))
        database.execute("create table rows (id, value)")
        database.executemany("insert into rows values (?, ?)", [(number, number) for number in range(40)])
        database.commit()

        def read(index):
            (value,) = database.execute("select value from rows where id = ?", [index]).fetchone()
            return [arrays[f"row{index}"][-1], archive.read(f"row{index}.npy")[-8], value]

        assert joined(batches_of(shmfeed.samples(Indexed(40, read)), 2, workers=3)) == [[i] * 3 for i in range(40)]


def test_lmdb_may_be_opened_on_first_use(tmp_path):
    import lmdb

    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as transaction:
        for number in range(600):
            transaction.put(str(number).encode(), str(3 * number).encode())

    class Stored:
        database = None

        def __len__(self):
            return 600

        def __getitem__(self, index):
            self.database = self.database or lmdb.open(str(tmp_path), readonly=True)
            with self.database.begin() as transaction:
                return int(transaction.get(str(index).encode()))

    assert joined(batches_of(shmfeed.samples(Stored()), 16, workers=3)) == list(range(0, 1800, 3))


def test_an_hdf5_file_may_be_open_in_a_swmr_writer(tmp_path):
    source = """
        import sys, h5py
        with h5py.File(sys.argv[1], "w", libver="latest") as file:
            file.create_dataset("log", data=[5, 6, 7, 8], maxshape=[None])
            file.swmr_mode = True
            print("writing", flush=True)
            input()
    """
    with script(source, tmp_path / "log.h5") as writer:
        assert writer.stdout.readline() == "writing\n"
        with h5py.File(tmp_path / "log.h5", swmr=True) as file:
            assert joined(batches_of(shmfeed.samples(file["log"]), 2)) == [5, 6, 7, 8]


@pytest.mark.parametrize("through", ["arrays", "samples"])
def test_an_hdf5_file_that_the_caller_wrote_and_left_open_is_read_whole(tmp_path, through):
    with h5py.File(tmp_path / "new.h5", "w") as file:
        file["x"] = np.arange(10)
        source = shmfeed.arrays(tmp_path / "new.h5", "x") if through == "arrays" else shmfeed.samples(file["x"])
        assert joined(batches_of(source, 4)) == list(range(10))


@pytest.mark.parametrize("kind", ["socket", "pipe"])
def test_an_inherited_connection_fails_in_workers_and_stays_the_callers(kind):
    ours, theirs = socket.socketpair() if kind == "socket" else multiprocessing.Pipe(duplex=False)
    with ours, theirs:
        os.write(theirs.fileno(), bytes(range(64)))
        source = shmfeed.samples(Indexed(8, lambda i: os.read(ours.fileno(), 1)[0]))
        with pytest.raises(shmfeed.UserCodeError):
            batches_of(source, 4)
        assert os.read(ours.fileno(), 64) == bytes(range(64))


def test_a_feed_does_not_keep_the_callers_pipe_open():
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, feed_of(shmfeed.samples(Indexed(4, int)), 2) as feed:
        writer.close()
        assert reader.poll(10) and os.read(reader.fileno(), 1) == b""
        assert joined(feed) == [0, 1, 2, 3]


def test_a_thread_pool_that_has_threads_works_in_the_workers():
    with ThreadPoolExecutor(2) as pool:
        squares = Indexed(6, lambda i: np.array(list(pool.map(np.square, [i, i + 6]))))
        expected = [squares[i].tolist() for i in range(6)]
        assert [batch.tolist() for batch in batches_of(shmfeed.batches(squares), timeout=10)] == expected


def test_a_hook_may_use_the_thread_pool_that_the_object_makes_on_first_use():
    class Pooled:
        pool, rows = None, range(6)

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.in_pool(np.array, [self.rows[index]])

        def on_epoch_end(self):
            self.rows = self.in_pool(np.add, self.rows, 10)

        def in_pool(self, *call):
            self.pool = self.pool or ThreadPoolExecutor(1)
            return self.pool.submit(*call).result()

    epochs = epochs_of(shmfeed.batches(Pooled()), epochs=3, timeout=10)
    assert list(map(joined, epochs)) == [list(range(first, first + 6)) for first in (0, 10, 20)]


def test_a_write_to_a_memmap_is_an_error_and_never_reaches_its_file(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((8, 2000)))
    mapped = np.load(tmp_path / "x.npy", "r+")

    def clip(index):
        return np.minimum(mapped[index], 0.5, out=mapped[index])

    with pytest.raises(shmfeed.UserCodeError, match="read-only"):
        batches_of(shmfeed.samples(Indexed(8, clip)), 4)
    assert (mapped == 1).all() and (np.load(tmp_path / "x.npy") == 1).all()


def test_what_the_caller_has_buffered_or_will_clean_up_is_left_to_it(tmp_path):
    source = """
        import atexit, os, tempfile, shmfeed
        folder, log = tempfile.TemporaryDirectory(), open("log", "w")
        atexit.register(print, "exit")
        print("begun", end=" ")
        log.write("once")
        with shmfeed.start(shmfeed.Pipeline(shmfeed.samples(range(8)), 4, shuffle=True), workers=2) as feed:
            print(len(list(feed)), end=" ")
        print(os.path.isdir(folder.name), end=" ")
        log.close()
    """
    assert run(source, cwd=tmp_path) == "begun 2 True exit\n"
    assert (tmp_path / "log").read_text() == "once"


@pytest.mark.parametrize("change", ["os.close(1); sys.stdout = None", "sys.stdout = Silent()", "pass"])
def test_stdout_may_be_closed_or_lack_a_flush(change):
    source = f"""
        import os, sys, numpy as np, shmfeed

        class Silent:
            write = len

        def quietly(rows):
            sys.stdout = Silent()
            print(rows)
            return rows

        {change}
        for maps in ({{}}, {{"map_batch": quietly}}):
            with shmfeed.start(shmfeed.Pipeline(np.arange(40), 8, shuffle=True, **maps), timeout=10) as feed:
                assert sum(map(sum, feed)) == 780
        sys.stdout = None
    """
    assert run(source) == ""


def test_a_thousand_ragged_fields_with_long_names_arrive():
    names = [f"{number}_".ljust(76, "x") for number in range(1000)]
    (batch,) = batches_of(np.arange(2), 2, pad=-1, map_sample=lambda row: dict.fromkeys(names, [row] * (row + 1)))
    assert {name: values.tolist() for name, values in batch.items()} == {name: [[0, -1], [1, 1]] for name in names}


POLARS = """
    import numpy as np, polars as pl, config, shmfeed

    class Sums:
        def __init__(self):
            self.frame = pl.DataFrame({"value": np.arange(300_000)}).sort("value", descending=True)

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return config.SCALE * self.frame.filter(pl.col("value") % 6 == index).sort("value")["value"].sum()

    sums = Sums()
    config.SCALE = int(__import__("sys").argv[1])
    expected = [sums[index] for index in range(6)]
    try:
        with shmfeed.start(shmfeed.Pipeline(shmfeed.samples(sums), 3, shuffle=False), workers=2) as feed:
            print(np.concatenate(list(feed)).tolist() == expected)
    except shmfeed.UsageError as error:
        print(error)
"""


@pytest.mark.parametrize(("scale", "printed"), [(1, "True"), (2, "is 2 in your process, but 1")])
def test_code_that_needs_its_threads_is_loaded_afresh_and_never_loses_a_setting_silently(tmp_path, scale, printed):
    (tmp_path / "config.py").write_text("SCALE = 1")
    assert printed in run(POLARS, scale, cwd=tmp_path)


def test_a_feed_leaves_no_child_behind_even_as_a_zombie():
    before = psutil.Process().children()
    with shmfeed.start(numbered(16, map_batch=lambda rows: rows + os.getpid() * 0)) as feed:
        assert feed.stats().origin_pid and len(list(feed)) == 2
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.heavy
def test_keras_image_iterators_give_every_image_once_an_epoch(tmp_path):
    source = """
        import os, numpy as np, shmfeed
        from PIL import Image
        from tensorflow.keras.preprocessing.image import ImageDataGenerator

        # Red tells the images apart, and green shows a flip.
        images = np.zeros((18, 4, 4, 3), "u1")
        images[..., 0], images[:, :, 0, 1] = np.arange(18)[:, None, None], 255
        for number, image in enumerate(images):
            os.makedirs(f"class{number % 3}", exist_ok=True)
            Image.fromarray(image).save(f"class{number % 3}/{number}.png")

        flipping = ImageDataGenerator(horizontal_flip=True)
        for seed in (None, 7):
            options = {"batch_size": 4, "seed": seed}
            for flow in (
                flipping.flow_from_directory(".", (4, 4), class_mode="sparse", **options),
                flipping.flow(images, np.arange(18) % 3, **options),
            ):
                with shmfeed.start(shmfeed.Pipeline(shmfeed.batches(flow), shuffle=False), workers=2) as feed:
                    epochs = [[np.concatenate(field) for field in zip(*feed)] for _ in range(2)]
                for x, y in epochs:
                    assert sorted(x[:, 0, 0, 0]) == list(range(18)) and (x[:, 0, 0, 0] % 3 == y).all()
                    assert set(x[:, 0, 0, 1]) == {0, 255}
                print("reshuffled", (epochs[0][0][:, 0, 0, 0] != epochs[1][0][:, 0, 0, 0]).any())
    """
    assert run(source, cwd=tmp_path).count("reshuffled True") == 4


def test_a_pipe_that_a_hook_opens_is_an_error_and_never_shared():
    class Echoing(Indexed):
        def set_epoch(self, epoch):
            self.reader, self.writer = os.pipe()

        def __getitem__(self, index):
            os.write(self.writer, bytes([index]))
            return os.read(self.reader, 1)[0]

    with pytest.raises(shmfeed.UserCodeError, match="Open it on first use"):
        batches_of(shmfeed.samples(Echoing(200, None)), 4)


def test_workers_cannot_write_over_each_other_in_a_file_that_they_inherit(tmp_path):
    with open(tmp_path / "spill", "w+b", buffering=0) as spill:
        with pytest.raises(shmfeed.UserCodeError, match="nor write to a readable file"):
            batches_of(shmfeed.samples(Indexed(8, lambda index: spill.write(b"x"))), 4)
        assert spill.write(b"ours") and (tmp_path / "spill").read_bytes() == b"ours"


def test_an_object_with_a_thread_of_its_own_is_refused():
    class Prefetching(Indexed):
        def fetch(self):
            stop.wait()

    stop, data = threading.Event(), Prefetching(8, int)
    threading.Thread(target=data.fetch).start()
    try:
        with pytest.raises(shmfeed.UsageError, match="has a thread running"):
            batches_of(shmfeed.samples(data), 4)
    finally:
        stop.set()


def test_a_feed_leaves_the_callers_locks_free(tmp_path):
    lock = multiprocessing.Lock()

    def locked(index):
        with lock:
            time.sleep(0.01)
        return index

    with ExitStack() as stack:
        with open(tmp_path / "held", "w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            feed = stack.enter_context(feed_of(shmfeed.samples(Indexed(40, locked)), 4))
        with open(tmp_path / "held", "w") as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert joined(feed) == list(range(40))
    assert lock.acquire(block=False)


def test_a_scripts_generators_get_the_seeds_that_they_get_after_a_pickle():
    source = """
        import cloudpickle, numpy as np, shmfeed, sys
        if sys.argv[1:]:
            pipeline = cloudpickle.loads(bytes.fromhex(sys.argv[1]))
        else:
            unused, first, second = (np.random.default_rng(seed) for seed in range(3))
            class Drawing:
                def zoom(self): return first.random()
                def __len__(self): return 4
                def __getitem__(self, index): return self.zoom(), second.random()
            pipeline = shmfeed.Pipeline(shmfeed.samples(Drawing()), 4, shuffle=False)
        print(cloudpickle.dumps(pipeline).hex(), np.array(pipeline.batch(0, 0)).tobytes().hex())
    """
    pickled, drawn = run(source).split()
    assert run(source, pickled).split()[1] == drawn
