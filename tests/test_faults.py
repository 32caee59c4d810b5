"""Promises 5 and 6: any process may die or misbehave, and the stream goes on or the client is told why not."""

import ctypes
import os
import random
import signal
import socket
import struct
import threading
import time
from contextlib import suppress

import h5py
import numpy as np
import psutil
import pytest
from support import alive, as_bytes, joined, numbered, pids, script, until

import shmfeed
from shmfeed import protocol, runtime

# The full runs are SHMFEED_FAULTS=1000 and SHMFEED_STARTS=200.
FAULTS = int(os.environ.get("SHMFEED_FAULTS", 180))
STARTS = int(os.environ.get("SHMFEED_STARTS", 8))
KINDS = ["contiguous", "chunked", "order", "samples", "hooks", "files", "generator", "endless", "images", "table"]


def pipeline_of(kind, folder):
    def noisy(x):
        time.sleep(0.002)
        return x, np.random.rand(len(x))

    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.001)
            return np.full(3, list.__getitem__(self, index)) + random.random()

    class Hooked(Slow):
        def on_epoch_end(self):
            random.shuffle(self)

    def generate(shard):
        for _ in range(10**9 if kind == "endless" else 20):
            yield np.random.rand(np.random.randint(1, 9)) + shard

    options, rows = {"shuffle": True, "map_batch": noisy}, np.arange(300 * 4096).reshape(300, -1)
    if kind in ("contiguous", "chunked", "order"):
        with h5py.File(folder / "rows.h5", "w") as file:
            file.create_dataset(
                "x", data=rows, **({"chunks": (5, 4096), "compression": 1} if kind == "chunked" else {})
            )
        source = shmfeed.arrays(folder / "rows.h5")
        options |= {"shuffle": None, "order": lambda epoch, rng: rng.integers(0, 300, 200)} if kind == "order" else {}
        options |= {"shuffle_window": 4} if kind == "chunked" else {}
    elif kind in ("samples", "hooks"):
        source = shmfeed.samples((Hooked if kind == "hooks" else Slow)(range(100)))
    elif kind == "files":
        for number in range(40):
            np.save(folder / f"{number}.npy", rows[number : number + 1 + number % 7])
        source, options["shuffle_window"] = shmfeed.files(folder / "*.npy", np.load), 6
    elif kind == "images":
        from PIL import Image

        for number in range(60):
            Image.new("RGB", (40, 30), (number, 0, 0)).save(folder / f"{number}.png")
        source = shmfeed.images(folder, size=(16, 16))
    elif kind == "table":
        np.savetxt(folder / "rows.csv", rows[:, :2], "%d", ",", header="a,b", comments="")
        source = shmfeed.table(folder / "rows.csv", ["a", "b"])
    else:
        source = shmfeed.generator(generate, shards=range(3), steps=25 if kind == "endless" else None)
        options["shuffle"] = False
    return shmfeed.Pipeline(source, 8, **options)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", KINDS)
def test_chaos_leaves_the_stream_unchanged(tmp_path, kind):
    pipeline, chance, done = pipeline_of(kind, tmp_path), random.Random(kind), threading.Event()
    with shmfeed.start(pipeline, workers=1) as calm:
        expected = [as_bytes(calm.epoch(epoch)) for epoch in range(3)]
    rival = "import shmfeed\nfeed = shmfeed.connect('chaos')\nwhile True: [list(feed.epoch(e)) for e in range(3)]"
    with shmfeed.start(pipeline, workers=3, name="chaos") as feed:
        rivals = [script(rival)]

        def torment():
            for _ in range(FAULTS // len(KINDS)):
                time.sleep(chance.uniform(0.02, 0.1))
                stats, roll = feed.stats(), chance.random()
                victims = stats.worker_pids if roll < 0.8 else stats.template_pids if roll < 0.9 else [rivals[-1].pid]
                with suppress(ProcessLookupError, IndexError):
                    os.kill(chance.choice(victims), signal.SIGSTOP if chance.random() < 0.15 else signal.SIGKILL)
                if roll >= 0.9:
                    rivals.append(script(rival))
                # A server that is never given the time to start a process is right to give up.
                until(lambda: done.is_set() or len(feed.stats().worker_pids) > 1, 60)
            done.set()

        tormentor = threading.Thread(target=torment)
        tormentor.start()
        try:
            while tormentor.is_alive():
                assert [as_bytes(feed.epoch(epoch)) for epoch in range(3)] == expected
            assert done.is_set() and feed.stats().workers_replaced > 0
        finally:
            done.set()
            tormentor.join()
            for process in rivals:
                with process:
                    process.kill()
        everyone = psutil.Process(feed.stats().pid).children(recursive=True)
    assert not any(alive(process.pid) for process in everyone)


def cursed(how):
    def load(index):
        if index == 13:
            {"crash": lambda: ctypes.string_at(0), "exit": lambda: os._exit(7), "hang": lambda: time.sleep(99)}[how]()
        return index

    return load


@pytest.mark.parametrize(
    ("how", "message"),
    [("crash", "SIGSEGV.*in load"), ("exit", "exited with status 7"), ("hang", "timeout of 0.5 s.*in load")],
)
def test_a_sample_that_always_kills_its_worker_is_named_or_skipped(how, message):
    source = shmfeed.samples(list(range(30)))
    with shmfeed.start(shmfeed.Pipeline(source, 4, shuffle=False, map_sample=cursed(how)), timeout=0.5) as feed:
        got = []
        with pytest.raises(shmfeed.UserCodeError, match=f"(?s)index 13 of list.*{message}"):
            got.extend(feed)
        assert joined(got) == list(range(12))
    skipping = shmfeed.Pipeline(source, 4, shuffle=True, map_sample=cursed(how), on_error="skip")
    with shmfeed.start(skipping, timeout=0.5) as feed:
        assert sorted(joined(feed)) == [row for row in range(30) if row != 13]
        assert feed.stats().skipped == 1


def test_a_source_in_which_everything_fails_is_an_error_even_with_skip():
    with (
        shmfeed.start(numbered(30, map_sample=lambda row: 1 / 0, on_error="skip")) as feed,
        pytest.raises(shmfeed.DataError, match=r"Every sample.*ZeroDivisionError"),
    ):
        list(feed)


def test_a_generator_that_cannot_be_replayed_is_an_error_and_not_another_stream():
    source = shmfeed.generator(lambda: (np.frombuffer(os.urandom(8), "u1") for _ in iter(int, 1)), steps=10**6)
    with shmfeed.start(shmfeed.Pipeline(source, shuffle=False), workers=1) as feed:
        batches = iter(feed)
        next(batches)
        os.kill(feed.stats().worker_pids[0], signal.SIGKILL)
        with pytest.raises(shmfeed.UserCodeError, match="yielded other batches"):
            list(batches)


def test_a_hook_that_cannot_be_replayed_is_an_error_and_not_another_stream():
    class Unseeded(list):
        def on_epoch_begin(self):
            random.SystemRandom().shuffle(self)

    pipeline = shmfeed.Pipeline(shmfeed.samples(Unseeded(range(20_000))), 1, shuffle=False)
    with shmfeed.start(pipeline, workers=1) as feed:
        batches = iter(feed)
        next(batches)
        stats = feed.stats()
        for pid in (*stats.template_pids, *stats.worker_pids):
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(shmfeed.UserCodeError, match="another result"):
            list(batches)


def test_a_dead_server_is_an_error_and_takes_its_processes_with_it():
    with shmfeed.start(
        numbered(80, map_batch=lambda rows: time.sleep(99 * (40 in rows)) or rows, shuffle=False)
    ) as feed:
        server, *others = pids(feed)
        batches = iter(feed)
        first = next(batches)
        os.kill(others[-1], signal.SIGSTOP)
        os.kill(server, signal.SIGKILL)
        with pytest.raises(shmfeed.ServerError, match="is gone"):
            list(batches)
        until(lambda: not any(map(alive, others)))
        assert first.tolist() == list(range(8)) and feed.state_dict()["position"] >= 8


TRAINER = """
    import os, sys, time, numpy as np, shmfeed
    print(flush=True)
    seconds = float(sys.argv[1])
    slow = lambda x: time.sleep(seconds) or x
    feed = shmfeed.start(shmfeed.Pipeline(np.arange(10**6), 4, shuffle=True, map_batch=slow), workers=2)
    if "fork" in sys.argv and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    list(feed)
"""


def tagged(tag):
    """Living processes that descend from a script started with this tag, wherever they have been adopted."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process.pid] if process.environ().get("TEST_TAG") == tag and alive(process.pid) else []
    return found


@pytest.mark.timeout(900)
def test_a_kill_at_any_moment_leaves_nothing(tmp_path):
    chance, tag = random.Random(0), str(tmp_path)
    for _ in range(STARTS):
        with script(TRAINER, 0.01, env=os.environ | {"TEST_TAG": tag, "SHMFEED_RUNTIME_DIR": tag}) as trainer:
            trainer.stdout.readline()
            time.sleep(chance.uniform(0, 0.7))
            trainer.kill()
        until(lambda: not tagged(tag))
    assert os.listdir(tmp_path) == []


def test_a_forked_child_does_not_keep_its_parents_server_alive(tmp_path):
    with script(TRAINER, 0.01, "fork", env=os.environ | {"TEST_TAG": str(tmp_path)}) as trainer:
        trainer.stdout.readline(), trainer.stdout.readline()
        trainer.kill()
        until(lambda: len(tagged(str(tmp_path))) == 1)


def test_ctrl_c_ends_a_script_with_one_traceback(tmp_path):
    with script(TRAINER, 0.2, env=os.environ | {"TEST_TAG": str(tmp_path)}, start_new_session=True) as trainer:
        trainer.stdout.readline(), trainer.stdout.readline()
        os.killpg(trainer.pid, signal.SIGINT)
        errors = trainer.communicate(timeout=20)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert not tagged(str(tmp_path))


def test_an_interrupt_leaves_the_feed_usable():
    chance = random.Random(0)
    with shmfeed.start(numbered(400, map_batch=lambda rows: time.sleep(0.001) or rows)) as feed:
        expected = joined(feed.epoch(0))
        for _ in range(10):
            with suppress(KeyboardInterrupt):
                threading.Timer(chance.uniform(0.01, 0.04), os.kill, (os.getpid(), signal.SIGINT)).start()
                for _ in range(100):
                    list(feed.epoch(1))
            assert joined(feed.epoch(0)) == expected


def hang_up(sock):
    sock.settimeout(20)
    with suppress(ConnectionError):
        while sock.recv(65536):
            pass


@pytest.mark.parametrize(
    "junk",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("<I", 3) + b"\xc1\xc1\xc1",
        struct.pack("<I", 1 << 30),
        protocol.frame(protocol.Open(1, protocol.View(), 0, 0, False)),
        protocol.frame(protocol.Listening(False)) + protocol.frame(["Open", 1, [5, 2, 0], 0, 0, False]),
        protocol.frame(protocol.Listening(False)) + protocol.frame(["Open", 1, [0, 0, 0], -1, 0, False]),
        protocol.frame(protocol.Listening(False)) + protocol.frame(protocol.Release([1])) * 200_000,
    ],
    ids=["text", "undecodable", "oversized", "unannounced", "rank", "negative", "flood"],
)
def test_a_misbehaving_client_is_dropped_and_the_others_go_on(junk):
    with shmfeed.start(numbered(800), name="guarded") as feed, runtime.Folder() as folder:
        batches = iter(feed)
        got = [next(batches)]
        with folder.dial("guarded") as sock:
            with suppress(ConnectionError):
                sock.sendall(junk)
            hang_up(sock)
        assert sorted(joined([*got, *batches])) == list(range(800))
        assert len(feed.stats().clients) == 1


def test_a_server_is_private():
    with shmfeed.start(numbered(8), name="private") as feed:
        assert os.stat(os.environ["SHMFEED_RUNTIME_DIR"]).st_mode & 0o777 == 0o700
        families = {link.family for pid in pids(feed) for link in psutil.Process(pid).net_connections("all")}
        assert families == {socket.AF_UNIX}


@pytest.mark.parametrize("plant", ["open", "link", "owner"])
def test_a_planted_runtime_folder_is_refused(tmp_path, monkeypatch, plant):
    folder = tmp_path / "run"
    folder.symlink_to(tmp_path) if plant == "link" else folder.mkdir(0o700)
    if plant == "open":
        folder.chmod(0o777)
    if plant == "owner":
        os.chown(folder, 12345, 12345) if os.geteuid() == 0 else pytest.skip("needs root")
    monkeypatch.setenv("SHMFEED_RUNTIME_DIR", str(folder))
    with pytest.raises(shmfeed.ServerError, match="SHMFEED_RUNTIME_DIR"):
        shmfeed.start(numbered(8))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user_can_neither_connect_nor_read_the_arena():
    stranger = """
        import os, sys, shmfeed.client.feed, shmfeed
        os.setgid(12345), os.setuid(12345)
        for attempt in (lambda: shmfeed.connect("mine", wait=0), lambda: os.listdir(f"/proc/{sys.argv[1]}/fd")):
            try:
                attempt()
            except (shmfeed.ShmfeedError, PermissionError):
                print("refused")
    """
    with shmfeed.start(numbered(8), name="mine") as feed, script(stranger, feed.stats().pid) as process:
        assert process.communicate()[0].split() == ["refused"] * 2


def test_a_client_of_another_version_is_told_so(monkeypatch):
    with shmfeed.start(numbered(8), name="older"):
        monkeypatch.setattr(protocol, "VERSION", 99)
        with pytest.raises(shmfeed.ServerError, match="protocol version 2, and this client version 99"):
            shmfeed.connect("older")
