"""How a server is configured, and what it says to its templates and workers apart from tasks."""

import mmap

import msgspec

from shmfeed import interpreter
from shmfeed.pipeline.work import Done, Grant, Need, Plan, Task
from shmfeed.protocol import Failure, Message

# Each worker has this much of the black box, a memfd that outlives it: its spot, and then any stack dump.
# It is mapped, so it starts on a page.
BOX_SIZE = max(16384, mmap.ALLOCATIONGRANULARITY)
DUMP_OFFSET = 64


class Settings(msgspec.Struct, frozen=True):
    #: The descriptor of the pickled pipeline, or the `module:attribute` that the template imports.
    pipeline: int | str
    workers: int | None
    memory: int | None
    timeout: float
    name: str | None
    folder: str
    #: A connected socket that is told when the server is ready, and whether the server ends when it closes.
    owner: int | None = None
    owned: bool = False


class Boot(msgspec.Struct, frozen=True):
    """The first template's argument."""

    pipeline: int | str
    workers: int
    timeout: float
    channel: int
    #: A pipe whose other end only the server holds.
    tether: int
    box: int
    #: Where a template starts anew with its pipeline shelved: its epoch, and the frameworks to import.
    shelved: tuple[int, list[str]] | None = None

    def command(self) -> list[str]:
        return interpreter.command("shmfeed.server.template", msgspec.json.encode(self).decode())

    def descriptors(self) -> list[int]:
        return [each for each in (self.pipeline, self.channel, self.tether, self.box) if isinstance(each, int)]


class Fork(Message, frozen=True):
    """Fork a worker for `slot`, or with None, a template of a later epoch. It comes with a channel and the arena."""

    slot: int | None
    version: int


class Born(Message, frozen=True):
    pid: int


class Ready(Message, frozen=True):
    plan: Plan | None = None
    #: Of the state of objects with hooks.
    fingerprint: int = 0
    failure: Failure | None = None


class Reaped(Message, frozen=True):
    pid: int
    #: As `os.waitstatus_to_exitcode` gives it.
    code: int


TO_SERVER = msgspec.msgpack.Decoder(Born | Ready | Reaped | Need | Done)
TO_CHILD = msgspec.msgpack.Decoder(Fork | Task | Grant)
