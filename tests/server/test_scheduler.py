"""The scheduler under any order of events, with simulated workers that write labels into a model of the arena."""

from array import array
from collections import deque
from itertools import pairwise

import msgspec
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from shmfeed.pipeline.work import Block, Cut, Done, Grant, Item, Plan, Pull
from shmfeed.server.budget import Budget, least_window

from shmfeed import protocol
from shmfeed.server.dispatcher import Respawn
from shmfeed.server.scheduler import Scheduler

UNIT, BLOCKS, ROWS, LARGEST = 4, 12, 5, 1024
TOTAL = BLOCKS * ROWS


def size_of(position):
    return (64, 64, 128, 320, LARGEST, 64, 640)[position // UNIT % 7]


class Reader:
    def __init__(self, client, number, epoch, step):
        self.client, self.number, self.epoch, self.step = client, number, epoch, step
        self.inbox, self.starved, self.evacuated = deque(), False, set()


class Machine(RuleBasedStateMachine):
    @initialize(
        route=st.sampled_from(["direct", "blocks", "items", "generator"]),
        shared=st.booleans(),
        hooked=st.booleans(),
        slow=st.booleans(),
        workers=st.integers(1, 4),
    )
    def begin(self, route, shared, hooked, slow, workers):
        total, hooked = TOTAL if route in ("direct", "blocks") else None, hooked and route in ("direct", "items")
        info = protocol.Info({}, UNIT, route != "generator", total is None, None, False, False, hooked, False, {})
        plan = Plan(
            info, route, 0, False, False, total, blocks=2 if route == "generator" else BLOCKS,
            window=3 * (route in ("blocks", "items")),
            block_rows=array("q", [ROWS] * BLOCKS * (route == "blocks")).tobytes(),
            block_bytes=256, keep_blocks=slow, divisible=slow, batch_bytes=64, row_bytes=64, batch_seconds=float(slow),
        )  # fmt: skip
        self.budget = Budget(0, workers, 0, 0 if route == "direct" else min(least_window(plan), 256 * 8), LARGEST)
        self.scheduler = Scheduler(plan, self.budget, shared=shared, timeout=300)
        self.dispatcher, self.shared, self.slow = self.scheduler.dispatcher, shared, slow
        self.clients = [self.scheduler.join(0) for _ in range(3 if shared else 1)]
        self.readers, self.tasks, self.leases, self.numbers = [], {}, {}, 0
        self.starting = list(range(workers))
        self.memory = [None] * (self.budget.arena // 64)

    def cells(self, offset, size):
        return range(offset // 64, (offset + size) // 64)

    def settle(self):
        self.scheduler.advance(0.0)
        for command in self.dispatcher.commands:
            if isinstance(command, Respawn):
                self.starting.append(command.slot)
            elif isinstance(command.message, Grant):
                task, size = self.tasks[command.slot]
                offset = command.message.offset
                self.tasks[command.slot] = (
                    msgspec.structs.replace(task, offset=offset or 0, size=size * (offset is not None)),
                    None,
                )
            else:
                self.tasks[command.slot] = command.message, 0
        for _, notice in self.scheduler.notices:
            (reader,) = (reader for reader in self.readers if reader.number == notice.stream)
            if isinstance(notice, protocol.Starved):
                reader.starved = True
            else:
                reader.inbox.append(notice)
                if notice.region:
                    self.leases[notice.region] = (
                        reader.client,
                        notice,
                        [self.memory[c] for c in self.cells(notice.offset, notice.size)],
                    )
        self.dispatcher.commands.clear()
        self.scheduler.notices.clear()

    def request(self, client, request):
        self.scheduler.request(client, request, 1.0)
        self.settle()

    def release(self, client, region):
        if self.leases.pop(region, None):
            self.request(client, protocol.Release([region]))

    @rule(client=st.integers(0, 2), epoch=st.integers(0, 1), step=st.sampled_from([0, 0, 1, 9]))
    def open(self, client, epoch, step):
        if len(self.readers) < 4:
            self.numbers += 1
            self.readers.append(Reader(self.clients[client % len(self.clients)], self.numbers, epoch, step))
            self.request(self.readers[-1].client, protocol.Open(self.numbers, protocol.View(), epoch, step, False))

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 9))
    def close(self, which):
        reader = self.readers.pop(which % len(self.readers))
        for parcel in reader.inbox:
            self.leases.pop(parcel.region, None)
        self.request(reader.client, protocol.Close(reader.number))

    @precondition(lambda self: self.tasks or self.starting)
    @rule(which=st.integers(0, 9))
    def work(self, which):
        slots = [*self.tasks, *self.starting]
        slot = slots[which % len(slots)]
        if slot in self.starting:
            self.starting.remove(slot)
            self.dispatcher.ready(slot)
            return self.settle()
        task, asked = self.tasks[slot]
        work, extra = task.work, {}
        for block, offset in [*task.offsets.items(), *((block, held.offset) for block, held in task.held.items())]:
            assert self.memory[offset // 64] in (("block", block), ("pull",))
        if isinstance(work, Cut):
            starts = [work.start + index * work.stride for index in range(work.count)]
            results = [(("part",), 64)] if task.part else [((work.epoch, start), size_of(start)) for start in starts]
            assert all(self.memory[held.offset // 64] == ("part",) for held in task.parts) or asked is None
        elif isinstance(work, Pull):
            results = [(("pull",), 256)] * min(work.count, BLOCKS // 2 - work.start)
            extra["ended"] = len(results) < work.count
        else:
            results = [(("block", work.index), 256 if isinstance(work, Block) else 64 * (1 + work.index % 4))]
        if results and results[0][1] > task.size and asked is not None:
            self.tasks[slot] = task, results[0][1]
            self.dispatcher.need(slot, results[0][1])
            return self.settle()
        used = count = 0
        for label, size in results:
            if used + size > task.size:
                extra["ended"] = False
                break
            self.memory[(task.offset + used) // 64 : (task.offset + used + size) // 64] = [label] * (size // 64)
            used, count = used + size, count + 1
        largest = max((size for _, size in results[: count + 1]), default=0)
        extra["rows"] = [ROWS] * count * isinstance(work, Item | Pull)
        del self.tasks[slot]
        self.dispatcher.done(slot, Done(count, used, largest, seconds=(float(self.slow), 0, 0, 0), **extra))
        return self.settle()

    @precondition(lambda self: self.tasks)
    @rule(which=st.integers(0, 9))
    def kill_a_worker(self, which):
        slot = list(self.tasks)[which % len(self.tasks)]
        task, _ = self.tasks.pop(slot)
        for cell in self.cells(task.offset, task.size):
            self.memory[cell] = "torn"
        self.dispatcher.lost(slot, (0, 0, 0), "died")
        self.starting.append(slot)
        self.settle()

    @precondition(lambda self: self.leases)
    @rule(which=st.integers(0, 9))
    def drop_a_batch(self, which):
        untaken = {parcel.region for reader in self.readers for parcel in reader.inbox}
        if held := [region for region in self.leases if region not in untaken]:
            self.release(self.leases[held[which % len(held)]][0], held[which % len(held)])

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 9), times=st.integers(1, 12), hold=st.booleans(), order=st.integers(0, 9))
    def the_next_batch_always_comes(self, which, times, hold, order):
        """Whatever the other clients hold, and though none of them does anything meanwhile."""
        reader = self.readers[which % len(self.readers)]
        for _ in range(times):
            for turn in range(1000):
                if reader.inbox:
                    break
                for other in self.readers:
                    for parcel in list(other.inbox) if other.client is reader.client else ():
                        if parcel.reserved and parcel.region in self.leases:
                            self.check(other, parcel)
                            self.release(other.client, parcel.region)
                if reader.starved:
                    reader.starved = False
                    self.request(reader.client, protocol.Waiting(reader.number))
                elif self.tasks or self.starting:
                    self.work(order * turn)
                else:
                    assert reader.inbox, "deadlock"
            assert reader.inbox, "livelock"
            parcel = reader.inbox.popleft()
            if parcel.failure:
                assert "each need a shuffle window" in parcel.failure.message
                return self.close(which)
            assert (parcel.epoch, parcel.step) == (reader.epoch, reader.step)
            if parcel.region in self.leases:
                self.check(reader, parcel)
            assert not parcel.last or reader.step + parcel.count == TOTAL // UNIT
            reader.epoch, reader.step = (
                (reader.epoch + 1, 0) if parcel.last else (reader.epoch, reader.step + parcel.count)
            )
            untaken = {parcel.region for other in self.readers for parcel in other.inbox}
            held = sum(
                p.size
                for region, (client, p, _) in self.leases.items()
                if client is reader.client and region not in untaken
            )
            keep = hold and not parcel.reserved and held <= parcel.share
            released = [parcel.region] if not keep and self.leases.pop(parcel.region, None) else []
            self.request(reader.client, protocol.Took(reader.number, released, 0.0))
        return None

    def check(self, reader, parcel):
        labels = list(dict.fromkeys(self.leases[parcel.region][2]))[: parcel.count]
        assert labels == [(parcel.epoch, (parcel.step + index) * UNIT) for index in range(parcel.count)]

    @invariant()
    def no_region_has_two_writers_or_changes_while_leased(self):
        writing = [(task.offset, task.offset + task.size) for task, _ in self.tasks.values() if task.size]
        reading = {(parcel.offset, parcel.offset + parcel.size) for _, parcel, _ in self.leases.values()}
        reading |= {(offset, offset + 256) for task, _ in self.tasks.values() for offset in task.offsets.values()}
        spans = sorted([*writing, *reading])
        assert all(one[1] <= other[0] for one, other in pairwise(spans))
        assert all(low >= 0 and high <= self.budget.arena for low, high in spans)
        for _, parcel, labels in self.leases.values():
            assert [self.memory[cell] for cell in self.cells(parcel.offset, parcel.size)] == labels

    def teardown(self):
        if hasattr(self, "scheduler"):
            for client in self.clients:
                self.scheduler.leave(client)
            while self.tasks:
                self.work(0)
            for store in (self.scheduler.commons.batches, self.scheduler.commons.blocks):
                assert not any(job.wanted or job.pins or job.running for job in store.jobs.values())
                assert store.space.used == sum(job.extent for job in store.jobs.values())


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(
    max_examples=400, stateful_step_count=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
