"""The scheduler under any order of events, with simulated workers that write labels into a model of the arena."""

from array import array
from collections import deque
from itertools import pairwise

import msgspec
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from shmfeed import protocol
from shmfeed.plan.blocks import BlockRoute
from shmfeed.plan.budget import Budget, Demand
from shmfeed.plan.generating import GeneratorRoute
from shmfeed.plan.items import ItemRoute
from shmfeed.plan.planner import Route
from shmfeed.plan.summary import Plan
from shmfeed.plan.tasks import (
    CloseRun,
    DecodeBlock,
    Done,
    Generate,
    ItemFacts,
    JoinParts,
    LoadItem,
    MakeBatches,
    MakePart,
    Usage,
)
from shmfeed.server.dispatcher import Spawn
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
        may_grow=st.booleans(),
    )
    def begin(self, route, shared, hooked, slow, workers, may_grow):
        common = {"seed": 0, "batch_size": UNIT, "drop_last": False, "input_bytes": 256, "keeps_inputs": slow}
        hooked = hooked and route in ("direct", "items")
        self.route = route = {
            "direct": Route(total=TOTAL, **common),
            "blocks": BlockRoute(total=TOTAL, width=3, block_rows=array("q", [ROWS] * BLOCKS).tobytes(), **common),
            "items": ItemRoute(total=None, width=3, items=BLOCKS, **common),
            "generator": GeneratorRoute(total=None, shards=2, **common),
        }[route]
        info = protocol.Info({}, UNIT, True, route.total is None, None, False, False, hooked, False, {})
        plan = Plan(
            info=info, route=route, workers_have_epochs=hooked, divisible=slow,
            batch_bytes=64, row_bytes=64, batch_seconds=float(slow),
        )  # fmt: skip
        demand, window = Demand(plan, workers, shared, cores=2, limit=1 << 40), min(route.least_window(64), 256 * 8)
        self.budget = Budget(demand, 1 << 30, workers, workers + 3 * may_grow, window, LARGEST)
        self.scheduler = Scheduler(self.budget, timeout=300, now=0.0)
        self.dispatcher, self.shared, self.slow = self.scheduler.dispatcher, shared, slow
        self.clients = [self.scheduler.join(0) for _ in range(3 if shared else 1)]
        self.readers, self.leases, self.numbers, self.starting = [], {}, 0, []
        #: By slot, the task under way and those behind it.
        self.tasks = {}
        self.memory = [None] * (self.budget.arena // 64)
        #: The items that generators have handed over, unless that was lost with a worker.
        self.generated, self.may_replay = set(), shared
        self.settle()

    def cells(self, offset, size):
        return range(offset // 64, (offset + size) // 64)

    def settle(self):
        self.scheduler.advance(0.0)
        for command in self.dispatcher.take_commands():
            if isinstance(command, Spawn):
                self.starting.append(command.slot)
            elif not isinstance(command.message, CloseRun):
                self.tasks.setdefault(command.slot, deque()).append(command.message)
        for notice in [notice for client in self.clients for notice in client.take_notices()]:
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

    def request(self, client, request):
        (self.scheduler.took if isinstance(request, protocol.Took) else self.scheduler.request)(client, request, 1.0)
        self.settle()

    def release(self, client, region):
        if self.leases.pop(region, None):
            self.request(client, protocol.Release([region]))

    @rule(client=st.integers(0, 2), epoch=st.integers(0, 1), step=st.sampled_from([0, 0, 1, 9]))
    def open(self, client, epoch, step):
        if len(self.readers) < 4:
            self.numbers += 1
            self.may_replay |= bool(self.readers)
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
        task = self.tasks[slot][0]
        work, ended = task.work, False
        for tag, stored in task.inputs.items():
            assert self.memory[stored.offset // 64] in (("block", tag), ("items",))
        if isinstance(work, MakePart):
            results = [(("part",), 64)]
        elif isinstance(work, MakeBatches | JoinParts):
            span = work.span if isinstance(work, MakeBatches) else work.whole.span
            starts = [span.start + index * span.stride for index in range(span.count)]
            results = [((span.epoch, start), size_of(start)) for start in starts]
            assert all(self.memory[part.offset // 64] == ("part",) for part in getattr(work, "parts", ()))
        elif isinstance(work, Generate):
            results = [(("items",), 256)] * min(work.count, BLOCKS // 2 - work.start)
            ended = len(results) < work.count
        else:
            results = [(("block", work.index), 256 if isinstance(work, DecodeBlock) else 64 * (1 + work.index % 4))]
        if results and results[0][1] > task.size:
            offset = self.dispatcher.need_room(slot, results[0][1]).offset
            task = msgspec.structs.replace(task, offset=offset or 0, size=0 if offset is None else results[0][1])
            self.tasks[slot][0] = task
            self.no_region_has_two_writers_or_changes_while_leased()
        used = count = 0
        for label, size in results:
            if used + size > task.size:
                ended = False
                break
            self.memory[(task.offset + used) // 64 : (task.offset + used + size) // 64] = [label] * (size // 64)
            used, count = used + size, count + 1
        if isinstance(work, Generate):
            items = {(work.run, work.shard, work.start + index) for index in range(count)}
            assert self.may_replay or not items & self.generated, "a generator was replayed"
            self.generated |= items
        largest = max((size for _, size in results[: count + 1]), default=0)
        items = ItemFacts([ROWS] * count, ended) if isinstance(work, LoadItem | Generate) else None
        self.tasks[slot].popleft()
        if not self.tasks[slot]:
            del self.tasks[slot]
        usage = Usage(float(self.slow), asleep_seconds=float(self.slow))
        self.dispatcher.done(slot, Done(count, used, largest, usage=usage, items=items))
        return self.settle()

    @precondition(lambda self: self.tasks)
    @rule(which=st.integers(0, 9))
    def kill_a_worker(self, which):
        slot = list(self.tasks)[which % len(self.tasks)]
        task, self.may_replay = self.tasks.pop(slot)[0], True
        for cell in self.cells(task.offset, task.size):
            self.memory[cell] = "torn"
        self.dispatcher.lost(slot, (0, 0, 0), "died")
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
            assert not parcel.ends_epoch or reader.step + parcel.count == TOTAL // UNIT
            reader.epoch, reader.step = (
                (reader.epoch + 1, 0) if parcel.ends_epoch else (reader.epoch, reader.step + parcel.count)
            )
            untaken = {parcel.region for other in self.readers for parcel in other.inbox}
            held = sum(
                p.size
                for region, (client, p, _) in self.leases.items()
                if client is reader.client and region not in untaken
            )
            keep = hold and not parcel.reserved and held <= parcel.share
            released = [parcel.region] if not keep and self.leases.pop(parcel.region, None) else []
            self.request(reader.client, protocol.Took(reader.number, released, float(order % 2)))
        return None

    def check(self, reader, parcel):
        labels = list(dict.fromkeys(self.leases[parcel.region][2]))[: parcel.count]
        assert labels == [(parcel.epoch, (parcel.step + index) * UNIT) for index in range(parcel.count)]

    @invariant()
    def no_region_has_two_writers_or_changes_while_leased(self):
        tasks = [task for queued in self.tasks.values() for task in queued]
        writing = [(task.offset, task.offset + task.size) for task in tasks if task.size]
        reading = {(parcel.offset, parcel.offset + parcel.size) for _, parcel, _ in self.leases.values()}
        reading |= {(stored.offset, stored.offset + stored.size) for task in tasks for stored in task.inputs.values()}
        spans = sorted([*writing, *reading])
        assert all(one[1] <= other[0] for one, other in pairwise(spans))
        assert all(low >= 0 and high <= self.budget.arena for low, high in spans)
        for _, parcel, labels in self.leases.values():
            assert [self.memory[cell] for cell in self.cells(parcel.offset, parcel.size)] == labels

    def teardown(self):
        if hasattr(self, "scheduler"):
            for client in self.clients:
                self.scheduler.leave(client)
            self.leases.clear()
            while self.tasks:
                self.work(0)
            for regions in (self.dispatcher.context.batches, self.dispatcher.context.inputs):
                assert not any(job.wanted or job.readers or job.makers for job in regions.jobs.values())
                assert regions.space.used == sum(job.size for job in regions.jobs.values())


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(
    max_examples=400, stateful_step_count=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
