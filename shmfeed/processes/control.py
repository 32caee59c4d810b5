"""How a server is configured, and what it says to its processes apart from tasks."""

import mmap
import sys

import msgspec

from shmfeed.plan.summary import Plan
from shmfeed.plan.tasks import CloseRun, Done, Grant, NeedRoom, Task
from shmfeed.protocol import Failure, Message

# Each process has a black box, a memfd that outlives it. It holds the call under way, and then any stack dump.
BOX_SIZE = max(16384, mmap.ALLOCATIONGRANULARITY)
DUMP_OFFSET = 64

#: For every process that runs the pipeline. A fork of the caller sets the libraries that it has loaded, where it can.
ENVIRONMENT = {
    # Workers are the parallelism, and a native thread pool would not survive a fork.
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "BLOSC")},
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # The accelerators belong to the trainer.
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # TensorFlow would report in each process, as an error, that it finds none.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # Workers only read, and the trainer may have the same file open for writing.
    "HDF5_USE_FILE_LOCKING": "FALSE",
    # The order of a set of strings is then the same in a replaced template.
    "PYTHONHASHSEED": "0",
    # A copy of 4 MiB or more, as of a batch into the arena, then bypasses the cache that the user's code works in.
    "GLIBC_TUNABLES": "glibc.cpu.x86_non_temporal_threshold=0x400000",
    # Workers leave without flushing.
    "PYTHONUNBUFFERED": "1",
}


def loaded_frameworks() -> tuple[str, ...]:
    return tuple(name for name in ("tensorflow", "jax", "torch", "keras") if name in sys.modules)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    workers: int | None
    memory: int | None
    timeout: float
    name: str | None
    folder: str
    #: The descriptor of the pickled pipeline, or the `module:attribute` that the template imports.
    pipeline: int | str | None = None
    #: Or else a socket to the origin, which has the pipeline already.
    origin: int | None = None
    #: Whether each worker loads the pipeline itself, since its code needs threads that a fork does not carry.
    pickled: bool = False
    #: Those that the template then imports for all of them.
    frameworks: tuple[str, ...] = ()
    #: A connected socket that is told when the server is ready, and whether the server ends when it closes.
    owner: int | None = None
    owned: bool = False

    def descriptors(self) -> list[int]:
        return [each for each in (self.pipeline, self.origin, self.owner) if isinstance(each, int)]


class Fork(Message, frozen=True):
    """Fork a worker or a template of that epoch. It comes with a socket, a black box, and the arena or the tether."""

    is_worker: bool
    epoch: int
    slot: int = 0


class Examine(Message, frozen=True):
    """Answer with Stuck if that process is deadlocked, which only an ancestor can see."""

    pid: int


class Born(Message, frozen=True):
    pid: int


class Ready(Message, frozen=True):
    plan: Plan | None = None
    #: Of the state of the objects that have hooks.
    digest: int = 0
    failure: Failure | None = None


class Stuck(Message, frozen=True):
    """The user's code needs threads that its process lacks."""


class Reaped(Message, frozen=True):
    pid: int
    #: As `os.waitstatus_to_exitcode` gives it.
    code: int


TO_SERVER = msgspec.msgpack.Decoder(Born | Ready | Stuck | Reaped | NeedRoom | Done)
TO_CHILD = msgspec.msgpack.Decoder(Fork | Examine | Task | Grant | CloseRun)
