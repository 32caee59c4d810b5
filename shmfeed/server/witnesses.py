"""Notices an `order` or an epoch hook that gives another result when its epoch is made again."""


class Witnesses:
    def __init__(self) -> None:
        self._digests: dict[tuple[str, int], int] = {}
        #: The epochs of which batches were made, and those of which a client has taken one.
        self._made: set[int] = set()
        self._taken: set[int] = set()

    def agrees(self, what: str, epoch: int, digest: int) -> bool:
        """False if batches of that epoch rest on another result."""
        before = self._digests.get((what, epoch), digest)
        self._digests[what, epoch] = digest
        return before == digest or epoch not in self._made

    def note_made(self, epoch: int) -> None:
        self._made.add(epoch)

    def note_taken(self, epoch: int) -> None:
        self._taken.add(epoch)

    def forget_untaken(self) -> None:
        """An epoch that was only read ahead, and whose batches are gone, may come out differently next time."""
        self._made &= self._taken
