"""Divides the memory budget among processes, the window and batches, or says what budget would work."""

from dataclasses import dataclass

from msgspec.structs import replace

from shmfeed.arena.space import ALIGNMENT, aligned
from shmfeed.errors import BudgetError
from shmfeed.linux import cgroups
from shmfeed.plan.summary import Plan

MIB = 1 << 20
DEFAULT = 512 * MIB
# The server and the template, with their interpreters and libraries.
FIXED = 48 * MIB
WORKER = 3 * MIB
# Each process that touches the arena pays 8 bytes of page table for every 4 KiB.
PAGE_TABLE_SHARE = 512
# Room for one batch that is held, one that is being made, and one in reserve.
BATCHES = 3
# Where the size of a batch cannot be known beforehand.
LEAST_BATCH = 64 << 10
# With `workers=None`, tasks that sleep may get this many workers, paid for by this part of the spare memory.
SLEEPING_WORKERS = 32
GROWTH_SHARE = 1 / 3


def in_mib(size: int) -> str:
    return f"{-(-size // MIB)}MiB"


@dataclass(frozen=True)
class Budget:
    demand: "Demand"
    memory: int
    #: The workers at the start, and those that it pays for.
    workers: int
    most_workers: int
    #: The arena holds the window, and then three times the largest batch that the budget allows.
    window: int
    largest_batch: int

    @property
    def arena(self) -> int:
        return self.window + BATCHES * self.largest_batch

    def enough_for(self, *, batch_bytes: int = 0, input_bytes: int = 0, window: int = 0) -> str:
        """A larger budget, under which results of those sizes fit, and the window is at least that large."""
        route = self.demand.plan.route
        window = max(window, replace(route, input_bytes=max(input_bytes, route.input_bytes)).least_window(batch_bytes))
        # A route may have no use for a window that large, at any budget.
        window = min(window, self.demand.within(1 << 50).window)
        budget = self
        while budget is self or budget.window < window or budget.largest_batch < batch_bytes:
            budget = self.demand.within(budget.memory * 21 // 20)
        return in_mib(budget.memory)


@dataclass(frozen=True)
class Demand:
    """What a pipeline asks of a machine."""

    plan: Plan
    #: As the user gave it.
    workers: int | None
    shared: bool
    cores: int
    #: The memory that the machine or container allows.
    limit: int

    @classmethod
    def here(cls, plan: Plan, workers: int | None, *, shared: bool) -> "Demand":
        return cls(plan, workers, shared, cgroups.usable_cores(), cgroups.memory_limit())

    @property
    def _batch(self) -> int:
        return aligned(max(self.plan.batch_bytes, LEAST_BATCH))

    @property
    def _window(self) -> int:
        return aligned(self.plan.route.least_window(self.plan.batch_bytes))

    def _overhead(self, workers: int) -> int:
        """What the processes take apart from the arena."""
        plan = self.plan
        # The origin and a template, and with epoch hooks those of two more epochs.
        others = 4 if plan.workers_have_epochs else 2
        each = WORKER + plan.scratch_bytes + plan.page_table_bytes
        return FIXED + plan.held_bytes + others * plan.page_table_bytes + workers * each

    def _cost(self, workers: int, arena: int) -> int:
        return self._overhead(workers) + arena + -(-arena * workers // PAGE_TABLE_SHARE)

    def _least(self, workers: int) -> int:
        return self._cost(workers, self._window + BATCHES * self._batch)

    def budget(self, memory: int | None) -> Budget:
        limit = self.limit
        if memory is None:
            memory = min(DEFAULT, limit // 2)
            if self._least(self.workers or 1) > memory:
                # Room for the work to flow, and not merely to fit.
                arena = self._window * 9 // 8 + 2 * BATCHES * self._batch
                memory = min(self._cost(self.workers or min(self.cores, 8), arena), limit * 3 // 4)
        elif memory > limit:
            # Past the limit, the kernel would kill a process instead of refusing a page.
            raise BudgetError(
                f"memory={in_mib(memory)} is more than this machine or container allows, which is {in_mib(limit)}. "
                f"Give less, such as {in_mib(min(DEFAULT, limit // 2))}."
            )
        count = self.workers or 1
        if self._least(count) > memory and not self.plan.batch_bytes:
            usual = min(self._least(count) + DEFAULT - FIXED, limit)
            raise BudgetError(
                f"memory={in_mib(memory)} leaves no room for batches, whose size is not known yet: the processes take "
                f"{in_mib(self._overhead(count))}. Give memory={in_mib(usual)}, or less if the batches are small."
            )
        if self._least(count) > memory:
            window = f", a window of {self._window / 1e6:.1f} MB" if self._window > MIB else ""
            workers = "1 worker" if count == 1 else f"{count} workers"
            raise BudgetError(
                f"memory={in_mib(memory)} cannot hold {BATCHES} batches of {self._batch / 1e6:.3g} MB{window} and "
                f"{workers}. Give at least {in_mib(self._least(count))}, or a smaller batch_size."
            )
        return self.within(memory)

    def within(self, memory: int) -> Budget:
        first = most = self.workers or next((n for n in range(self.cores, 1, -1) if self._least(n) <= memory), 1)
        if self.workers is None:
            arena = self._arena(memory, first) - int((memory - self._least(first)) * GROWTH_SHARE)
            counts = range(max(SLEEPING_WORKERS, 2 * self.cores), first, -1)
            most = next((count for count in counts if self._cost(count, arena) <= memory), first)
        arena, batch, least = self._arena(memory, most), self._batch, self._window
        spare = arena - least - BATCHES * batch
        # Batches get room for every worker to be busy, but leave half of what is spare.
        left = arena - BATCHES * batch - min(BATCHES * max((most + 2) * batch, 16 * MIB), spare // 2)
        useful = self.plan.route.useful_window(least, arena, first, shared=self.shared)
        window = max(least, min(useful, left)) // ALIGNMENT * ALIGNMENT
        largest = max((arena - window) // BATCHES // ALIGNMENT * ALIGNMENT, batch)
        return Budget(self, memory, first, most, window, largest)

    def _arena(self, memory: int, workers: int) -> int:
        return (memory - self._overhead(workers)) * PAGE_TABLE_SHARE // (PAGE_TABLE_SHARE + workers)
