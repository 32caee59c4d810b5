"""Divides the memory budget among processes, the window and batches, or says what budget would work."""

from dataclasses import dataclass, field

from shmfeed.arena.space import ALIGNMENT, aligned
from shmfeed.errors import BudgetError
from shmfeed.linux.cgroups import memory_limit as memory_limit
from shmfeed.linux.cgroups import usable_cores as usable_cores
from shmfeed.pipeline.window import LIFE
from shmfeed.pipeline.work import Plan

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


def in_mib(size: int) -> str:
    return f"{-(-size // MIB)}MiB"


@dataclass(frozen=True)
class Budget:
    memory: int
    workers: int
    #: What the processes take apart from the arena.
    overhead: int
    #: The arena holds the window, and then three times the largest batch that the budget allows.
    window: int
    largest_batch: int
    cores: int = field(default_factory=usable_cores)

    @property
    def arena(self) -> int:
        return self.window + BATCHES * self.largest_batch

    def enough_for(self, arena: int) -> str:
        """The budget that gives an arena of that size."""
        return in_mib(_cost(self.overhead, self.workers, arena))

    def scaled_by(self, factor: float) -> str:
        return self.enough_for(int(self.arena * factor * 1.02))


def _cost(overhead: int, workers: int, arena: int) -> int:
    return overhead + arena + -(-arena * workers // PAGE_TABLE_SHARE)


def least_window(plan: Plan) -> int:
    """The blocks that one batch can need at once."""
    block = aligned(plan.block_bytes)
    if plan.route == "blocks":
        assert plan.total is not None
        turnover = -(-3 * plan.info.unit * plan.blocks // plan.total)
        return block * min(plan.window + -(-plan.window // LIFE) + turnover + 2, plan.blocks)
    if plan.route == "items":
        # Items vary in size, and leave gaps.
        return max(block * 3 * min(plan.window + 2, plan.blocks) // 2 + 2 * plan.batch_bytes, MIB)
    return {"direct": 0, "listed": 2 * block, "generator": MIB}[plan.route]


def divide(plan: Plan, memory: int | None, workers: int | None, *, shared: bool, limit: int) -> Budget:
    batch, window = aligned(max(plan.batch_bytes, LEAST_BATCH)), aligned(least_window(plan))
    least = window + BATCHES * batch

    def overhead(count: int) -> int:
        return FIXED + plan.held_bytes + 2 * len(plan.block_rows) + count * (WORKER + plan.scratch_bytes)

    if memory is None:
        memory, count = min(DEFAULT, limit // 2), workers or 1
        if _cost(overhead(count), count, least) > memory:
            # Room for the work to flow, and not merely to fit.
            count = workers or min(usable_cores(), 8)
            memory = min(_cost(overhead(count), count, window * 9 // 8 + 2 * BATCHES * batch), limit * 3 // 4)
    elif memory > limit:
        # Past the limit, the kernel would kill a process instead of refusing a page.
        raise BudgetError(
            f"memory={in_mib(memory)} is more than this machine or container allows, which is {in_mib(limit)}. "
            f"Give less, such as {in_mib(min(DEFAULT, limit // 2))}."
        )
    count = workers or next((n for n in range(usable_cores(), 1, -1) if _cost(overhead(n), n, least) <= memory), 1)
    if (needed := _cost(overhead(count), count, least)) > memory:
        blocks = f", a window of {window / 1e6:.1f} MB" if window > MIB else ""
        raise BudgetError(
            f"memory={in_mib(memory)} cannot hold {BATCHES} batches of {batch / 1e6:.3g} MB{blocks} and {count} "
            f"worker{'s' * (count > 1)}. Give at least {in_mib(needed)}, or a smaller batch_size."
        )
    arena = (memory - overhead(count)) * PAGE_TABLE_SHARE // (PAGE_TABLE_SHARE + count)
    window = max(window, _useful_window(plan, arena, batch, count, shared=shared)) // ALIGNMENT * ALIGNMENT
    largest = max((arena - window) // BATCHES // ALIGNMENT * ALIGNMENT, batch)
    return Budget(memory, count, overhead(count), window, largest)


def _useful_window(plan: Plan, arena: int, batch: int, workers: int, *, shared: bool) -> int:
    least, block = least_window(plan), aligned(plan.block_bytes)
    spare = arena - least - BATCHES * batch
    # Batches get room for every worker to be busy, but leave half of what is spare.
    most = arena - BATCHES * batch - min(BATCHES * max((workers + 2) * batch, 16 * MIB), spare // 2)
    if plan.route == "blocks":
        # Twice the least lets the next epoch's window fill while this one drains.
        return min(
            most,
            plan.blocks * block,
            arena if plan.keep_blocks or shared else 2 * least + 2 * workers * block,
        )
    if plan.route == "listed":
        return min(most, block * (8 if shared else 4))
    return 0 if plan.route == "direct" else min(most, max(arena * 2 // 5, 2 * least))
