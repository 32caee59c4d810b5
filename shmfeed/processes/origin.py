"""The origin: a fork of the caller, as it was at `start`. Templates are forked from it, and it runs no user code.

Settings, `__main__`, open files and imports so reach the workers, and nothing is pickled or imported twice.
"""

import ctypes
import gc
import io
import mmap
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import threadpoolctl
from numpy.lib.array_utils import byte_bounds

from shmfeed.batching import objects
from shmfeed.batching.held_generators import global_generator, module_names
from shmfeed.batching.user_code import UserCode
from shmfeed.errors import NeedsThreads, UsageError
from shmfeed.linux import memory, processes
from shmfeed.plan.recipe import Recipe
from shmfeed.processes import forking, template
from shmfeed.processes.control import ENVIRONMENT, Settings

# Shared memory up to this size is taken for a setting, such as the epoch, and anything larger for data.
MAX_SETTING_BYTES = 1 << 20
MAX_CALL_SECONDS, EXIT_SECONDS = 5, 2
#: The caller's objects that were replaced. Freeing one might flush or close something of the caller's.
_retired: list[object] = []


def fork_origin(recipe: Recipe, settings: Settings, descriptor: int) -> int:
    """Returns its pid. `descriptor` is its socket to the server."""
    reachable = list(objects.walk(UserCode(recipe).roots))
    _refuse_own_threads(reachable)
    _flush(reachable)
    module_names(len(sys.modules))
    if torch := sys.modules.get("torch"):
        # This waits for a thread that is drawing numbers, whose lock would stay taken in the fork.
        torch.default_generator.get_state()
    was_collecting, mask = gc.isenabled(), signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # A collection in the fork would finalize the caller's garbage, such as a temporary folder.
    gc.disable()
    try:
        # JAX and Python warn of any fork beside threads. If this one needs them, that is found out.
        with warnings.catch_warnings(action="ignore"), _no_threaded_blas(os.getpid()):
            pid = forking.fork(lambda: forking.inherited(descriptor, with_kernel_objects=True).make_own())
        if not pid:
            forking.run_and_exit(lambda: _serve(recipe, settings, descriptor))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if was_collecting:
            gc.enable()
    return pid


@contextmanager
def _no_threaded_blas(pid: int) -> Iterator[None]:
    """OpenBLAS ends its threads at any fork, and a call that another thread is in would wait for them for ever."""
    others = [each for each in threading.enumerate() if each is not threading.current_thread() and each.native_id]
    limiter = threadpoolctl.threadpool_limits(1, "blas") if others else None
    deadline = time.monotonic() + MAX_CALL_SECONDS
    for thread in others:
        frame = sys._current_frames().get(thread.ident or 0)
        instruction = frame and frame.f_lasti
        # Such a call spins, so a thread that sleeps or has moved on is in none that began before the limit.
        while frame and frame.f_lasti == instruction and processes.status(thread.native_id or 0)[:1] == ["R"]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.0002)
    try:
        yield
    finally:
        if limiter and os.getpid() == pid:
            limiter.restore_original_limits()


def _refuse_own_threads(reachable: list[object]) -> None:
    """Code that waits for such a thread only so long would go on without it, and deliver something else."""
    held = set(map(id, reachable))
    for thread in threading.enumerate():
        target = vars(thread).get("_target") or type(thread).run
        owners = [thread, getattr(target, "__self__", thread)]
        is_users = objects.is_users_file(getattr(getattr(target, "__code__", None), "co_filename", None))
        if is_users and thread is not threading.current_thread() and held.intersection(map(id, owners)):
            raise UsageError(
                f"Your object has a thread running ({thread.name}), which workers would not have. Start it on first "
                "use, inside __getitem__ or the map, or leave it out: workers read ahead by themselves."
            )


def _flush(reachable: list[Any]) -> None:
    """What is still buffered would be written again by each worker."""
    for stream in (sys.stdout, sys.stderr, *(each for each in reachable if issubclass(type(each), io.IOBase))):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if h5py := sys.modules.get("h5py"):
        for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
            if file.get_intent() & h5py.h5f.ACC_RDWR:
                h5py.h5f.flush(file)


def _serve(recipe: Recipe, settings: Settings, descriptor: int) -> None:
    gc.freeze()
    _leave_the_caller()
    processes.adopt_orphans()
    try:
        child = forking.fork_on_request(forking.connect(descriptor))
    except (EOFError, ConnectionError):
        # The server has ended, and the kernel is killing all the rest.
        return processes.wait_for_children(EXIT_SECONDS)
    forking.die_with(child.descriptor)
    _limit_libraries()
    _detach_shared_memory(UserCode(recipe))
    return template.serve_first(child.line, settings, recipe)


def _leave_the_caller() -> None:
    # In a session of its own, Ctrl-C reaches only the script, which then closes its feed.
    os.setsid()
    # These two are set only by the main thread, which after a fork is this one.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            _retired.append(signal.signal(number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A notebook's streams need its threads, and any stream's lock may have been held by one.
    _retired.extend([sys.stdout, sys.stderr])
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), errors="backslashreplace", write_through=True)
        for number in (1, 2)
    )
    os.environ.update(ENVIRONMENT)
    warnings.filterwarnings("ignore", ".*fork")
    # Another thread may have been drawing from it.
    numpy_generator: Any = global_generator("numpy.random")
    numpy_generator._bit_generator.lock._at_fork_reinit()


def _limit_libraries() -> None:
    """Those that are loaded have read the environment already."""
    threadpoolctl.threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
    eager: Any = sys.modules.get("tensorflow.python.eager.context")
    if eager and eager.context_safe():
        # Some operations would run, but every worker's random ones would draw the same numbers.
        _retired.append(eager._context)
        eager._context, eager._create_context = None, _refuse_tensorflow


def _refuse_tensorflow() -> NoReturn:
    raise NeedsThreads


def _detach_shared_memory(code: UserCode) -> None:
    """A worker's writes must not reach the user's files, nor a hook of one epoch reach the workers of another."""
    found: Any
    for found in objects.walk(code.roots):
        mapped = objects.memmap_under(found)
        if mapped is not None and mapped.mode in ("r+", "w+") and mapped.filename and os.path.exists(mapped.filename):
            skipped = mapped.offset % mmap.ALLOCATIONGRANULARITY
            address, size = mapped.ctypes.data - skipped, mapped.nbytes + skipped
            memory.map_privately(os.fspath(mapped.filename), mapped.offset - skipped, address, size)
            # Or a cache in it would be marked as filled, by a flag that all workers see, with only one having the rows.
            found.flags.writeable = False
    spans = filter(None, map(_shared_span, objects.walk(code.told)))
    memory.replace_pages(memory.read_pages((low, high) for low, high in spans if high - low <= MAX_SETTING_BYTES))


def _shared_span(found: Any) -> memory.Stretch | None:
    """Where a shared tensor, or an array or value of `multiprocessing`, lies."""
    if objects.is_dense_tensor_on_cpu(found) and found.is_shared():
        return found.data_ptr(), found.data_ptr() + found.nbytes
    if isinstance(found, np.ndarray) and objects.memmap_under(found) is None and not found.flags.owndata:
        base = found.base
        while isinstance(base, np.ndarray | memoryview):
            base = base.base if isinstance(base, np.ndarray) else base.obj
        return byte_bounds(found) if isinstance(base, mmap.mmap) or (base is not None and _shared_span(base)) else None
    if isinstance(found, ctypes.Array | ctypes._SimpleCData) and "_wrapper" in objects.attributes(found):
        return ctypes.addressof(found), ctypes.addressof(found) + ctypes.sizeof(found)
    return None
