"""The results in the arena that a task reads, and which of their rows each position stands for."""

from collections.abc import Iterator

import numpy as np

from shmfeed.arena import layout
from shmfeed.batching.collate import Batch
from shmfeed.formats.array import AnyArray, Indices
from shmfeed.plan.keys import Stage, derive
from shmfeed.plan.permutation import Permutation
from shmfeed.plan.phases import Phase, phases_over
from shmfeed.plan.tasks import Stored


class Inputs:
    """Those of the task that is under way."""

    def __init__(self) -> None:
        self.arena: AnyArray = np.empty(0, np.uint8)
        self.stored: dict[int, Stored] = {}
        self.phases: list[Phase] = []
        #: What the user's `order` listed for epoch 0. The template holds it for all its workers.
        self.first_order: AnyArray | None = None
        # Text is decoded out of the arena, so an entry is good for one result only, wherever the next one lies.
        self._opened: dict[int, tuple[int, list[Batch]]] = {}

    def attach(self, arena: memoryview) -> None:
        self.arena, self._opened = np.frombuffer(arena, np.uint8), {}

    def begin_task(self, stored: dict[int, Stored], phases: list[Phase]) -> None:
        self.stored, self.phases = stored, phases
        if stored and len(self._opened) > 2 * len(stored):
            self._opened = {tag: opened for tag, opened in self._opened.items() if tag in stored}

    def batches(self, tag: int) -> list[Batch]:
        """Views, which must not be written to."""
        stored = self.stored[tag]
        if tag not in self._opened or self._opened[tag][0] != stored.serial:
            self._opened[tag] = stored.serial, self.read(stored)
        return self._opened[tag][1]

    def read(self, stored: Stored) -> list[Batch]:
        runs = layout.read(stored.layout, self.arena[stored.offset : stored.offset + stored.size].data)
        return [Batch(run.structure, list(leaves)) for run, columns in runs for leaves in zip(*columns, strict=True)]


class Mixer:
    def __init__(self, seed: int, *, shuffle: bool) -> None:
        self._seed, self._shuffle = seed, shuffle
        self._entered: object = None

    def spans(self, phases: list[Phase], epoch: int, start: int, end: int) -> Iterator[tuple[Phase, Indices, Indices]]:
        """For each phase in the range: the place in `phase.blocks`, and the row in that block, of each position."""
        for phase in phases_over(phases, start, end):
            low, high = max(start, phase.start) - phase.start, min(end, phase.end) - phase.start
            if not self._shuffle:
                yield phase, np.zeros(high - low, np.int64), np.arange(low, high)
            else:
                self._enter(epoch, phase)
                places = self._permutation.between(low, high)
                owners = self._owners.take(places).astype(np.int64)
                yield phase, owners, self._firsts.take(owners) + places * self._moduli.take(owners)

    def _enter(self, epoch: int, phase: Phase) -> None:
        if self._entered != (epoch, phase):
            self._entered, self._moduli, residues = (epoch, phase), np.array(phase.moduli), np.array(phase.residues)
            counts = (np.array(phase.rows) - residues + self._moduli - 1) // self._moduli
            self._owners = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
            self._firsts = residues - (counts.cumsum() - counts) * self._moduli
            self._permutation = Permutation(len(self._owners), derive(self._seed, Stage.MIX, epoch, phase.number))
