"""A contestant's own process: calling into it, pausing it, and measuring its memory from outside."""

import ctypes
import multiprocessing
import os
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

PR_SET_CHILD_SUBREAPER = 36
PATIENCE = 90


class Failed(Exception):
    """The contestant raised, crashed or hung."""


def memory(processes: Sequence[psutil.Process], *, shared: bool = True) -> int:
    """Anonymous PSS, shared memory and page tables, in bytes. Cached pages of files are left out."""
    private, mapped, segments = 0, 0, {}
    for process in processes:
        folder = Path(f"/proc/{process.pid}")
        with suppress(OSError, KeyError):
            text = (folder / "smaps_rollup").read_text() + (folder / "status").read_text()
            sizes = {name: int(size) << 10 for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
            private += sizes["Pss_Anon"] + sizes["VmPTE"]
            mapped += sizes["Pss_Shmem"]
            for link in (folder / "fd").iterdir():
                if os.readlink(link).startswith(("/memfd:", "/dev/shm/")):
                    status = link.stat()
                    segments[status.st_dev, status.st_ino] = status.st_blocks * 512
    # PSS misses pages that are allocated and not mapped, and descriptors miss those that are only mapped.
    return private + shared * max(mapped, sum(segments.values()))


def alive(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return alive([process, *process.children(recursive=True)])


def serve(connection: Connection) -> None:
    """Runs the functions that arrive. One that is kept gives the state, which `use` passes to later ones."""
    state = None
    while True:
        try:
            kind, function = cloudpickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            if kind == "keep":
                state, value = function(), None
            else:
                value = function(state)
            connection.send((True, value))
        except Exception as error:
            traceback.print_exc()
            connection.send((False, f"{type(error).__name__}: {' '.join(str(error).split())}"))


class Player:
    """A fresh interpreter, or with `fork` a copy of this one, with all the processes that it starts."""

    def __init__(self, imports: Sequence[str] = (), *, backend: str = "jax", fork: bool = False) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        if fork:
            child: Any = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
            child.start()
        else:
            # Frameworks import these if they can, which doubles the time that they take to start.
            unused = {"jax", "keras", "matplotlib", "pandas", "sklearn"}
            unused -= {*imports, backend} if "keras" in imports else set(imports)
            with open(os.environ["BENCHMARK_LOG"], "a") as log:
                child = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(theirs.fileno()), *imports],
                    pass_fds=[theirs.fileno()],
                    cwd=Path(__file__).parent.parent,
                    env={**os.environ, "KERAS_BACKEND": backend, "BENCHMARK_UNUSED": " ".join(unused)},
                    stdout=log,
                    stderr=log,
                )
        theirs.close()
        self._child, self.process = child, psutil.Process(child.pid)
        self._known, self.baseline, self.peak = [self.process], 0, 0

    def __enter__(self) -> "Player":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, function: Callable[..., Any], kind: str = "use") -> None:
        with suppress(ConnectionError):  # `receive` reports the crash.
            self._connection.send_bytes(cloudpickle.dumps((kind, function)))

    def receive(self, patience: float = PATIENCE, *, watch: bool = False) -> Any:
        """The answer. Memory is sampled meanwhile only with `watch`, which no timed run sets."""
        deadline = time.monotonic() + patience
        while not self._connection.poll(0.1 if watch else 1):
            if not alive([self.process]):
                raise Failed("crashed")
            if time.monotonic() > deadline:
                raise Failed(f"hung (nothing in {patience:g} s)")
            if watch:
                self.memory()
        try:
            succeeded, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Failed("crashed") from None
        if not succeeded:
            raise Failed(f"raised {value[:160]}")
        return value

    def use(self, function: Callable[[Any], Any], patience: float = PATIENCE, *, watch: bool = False) -> Any:
        self.send(function)
        return self.receive(patience, watch=watch)

    def keep(self, function: Callable[[], Any]) -> None:
        # The interpreter and its framework are the trainer's, whichever loader it uses.
        self.use(lambda _: None)
        self.baseline = memory([self.process])
        self.send(function, "keep")
        self.receive()

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self._known += [each for each in family(self.process.pid) if each not in self._known]
        self._known = alive(self._known)
        return self._known

    def memory(self) -> int:
        now = memory(self.processes()) - self.baseline
        self.peak = max(self.peak, now)
        return now

    def pause(self) -> None:
        # Those already known are stopped before the slower search, so that they get no time to read ahead.
        _each(self._known, psutil.Process.suspend)
        _each(self.processes(), psutil.Process.suspend)

    def resume(self) -> None:
        _each(self._known, psutil.Process.resume)

    def close(self) -> None:
        self.pause()
        # A peer that is killed just after making a segment would leave it behind.
        _each(self._known, _unlink_segments)
        # Python's resource tracker outlives the rest, to unlink the shared memory that they leave.
        _each(self._known, lambda p: p.resume() if "resource_tracker" in "".join(p.cmdline()) else p.kill())
        self._connection.close()
        self.process.wait()


def _unlink_segments(process: psutil.Process) -> None:
    for file in process.open_files():
        if file.path.startswith(("/dev/shm/torch_", "/dev/shm/psm_")):
            Path(file.path).unlink(missing_ok=True)


def _each(processes: Sequence[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


# Workers that a peer spawns run this module under the second name.
if __name__ in ("__main__", "__mp_main__"):
    sys.modules.update(dict.fromkeys(os.environ["BENCHMARK_UNUSED"].split()))
if __name__ == "__main__":
    # Orphans come to this process, so that they are still counted, paused and ended.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    for module in ["numpy", *sys.argv[2:]]:
        import_module(module)
    serve(Connection(int(sys.argv[1])))
