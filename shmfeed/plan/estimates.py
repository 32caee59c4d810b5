"""What recent results say about the size and cost of the next, and so how many go in one task."""

from collections import deque

# A task costs the server and the client about 100 microseconds, so it should take many times that.
TASK_SECONDS = 0.003
# Between calls into torch or transformers, each wakes with cold caches, and a task costs several times that.
COLLATING_TASK_SECONDS = 0.018
MAX_GROUP = 1024
# Larger groups push each other out of the processor's cache, which costs more than they save.
MAX_GROUP_BYTES = 16 << 20


class Estimate:
    def __init__(self, size: int, seconds: float = 0.0, room: int = 0, task_seconds: float = TASK_SECONDS) -> None:
        """`room` is the bytes that one task's results may take."""
        self._sizes, self._room = deque([size], maxlen=32), min(room, MAX_GROUP_BYTES)
        self._task_seconds = task_seconds
        #: The largest recent result, the largest of all, and the seconds that one takes.
        self.size, self.largest, self.seconds = size, size, seconds
        self._noted_bytes = self._noted = 0
        #: How many results to ask of one task. It starts at 1, so that the first comes quickly.
        self.group = 1

    @property
    def mean(self) -> int:
        return self._noted_bytes // self._noted if self._noted else self.size

    def note_size(self, size: int) -> None:
        self._sizes.append(size)
        if size != self.size:
            self.size, self.largest = max(self._sizes), max(self.largest, size)

    def note(self, size: int, seconds: float, count: int) -> None:
        self.note_size(size)
        self._noted_bytes, self._noted = self._noted_bytes + size, self._noted + 1
        self.seconds += (seconds / count - self.seconds) / 4
        if 2 * self.seconds > self._task_seconds:
            self.group = 1
        else:
            in_time, in_room = self._task_seconds / max(self.seconds, 1e-9), self._room / max(self.size, 1)
            most = int(min(in_time, in_room, MAX_GROUP, 4 * self.group))
            # A power of two, so that streams which start apart fall into step and share their groups.
            self.group = 1 << max(most.bit_length() - 1, 0)
