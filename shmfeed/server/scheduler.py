"""The scheduler: events in, commands out, and no I/O. It alone owns regions, so no lock crosses processes.

Each stream plans a few entries ahead, and each entry wants one job. Streams that want the same block share it, and on
a named server the same batch. The Dispatcher gives jobs their workers, and the Placer their regions; this class
admits clients, and sends them what is done.

A region goes to a client as a parcel, and stays pinned until the client releases it, closes its stream without
having taken it, or dies.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from shmfeed import protocol
from shmfeed.errors import ShmfeedError, UsageError
from shmfeed.pipeline.shares import UNKNOWN, Share
from shmfeed.pipeline.work import Plan
from shmfeed.protocol import Answer, ClientStats, Failure, Notice, Parcel, Starved, View
from shmfeed.server.budget import Budget
from shmfeed.server.dispatcher import Dispatcher
from shmfeed.server.store import Job
from shmfeed.server.stream import Commons, Entry, Stream

MAX_STREAMS = 256
# Work this slow is worth an extra copy, so it may fill the whole arena to keep the workers busy.
SLOW_BYTES_A_SECOND = 500e6
# A job that is this few seconds of work behind another is favoured, so that they come to share their batches.
CATCH_UP_SECONDS = 3.0


class Sent(NamedTuple):
    parcel: Parcel
    weight: int


@dataclass(eq=False)
class Client:
    pid: int
    streams: dict[int, Stream] = field(default_factory=dict)
    sent: dict[int, deque[Sent]] = field(default_factory=dict)
    #: Streams that only count an epoch's length, and when they began.
    counting: dict[int, float] = field(default_factory=dict)
    held: dict[int, Job] = field(default_factory=dict)
    view: View = field(default_factory=View)
    position: tuple[int, int] = (0, 0)
    served: int = 0
    since: float | None = None
    waited: float = 0.0


class Scheduler:
    def __init__(self, plan: Plan, budget: Budget, *, shared: bool, timeout: float) -> None:
        self.commons = Commons(plan, budget, shared=shared)
        self.dispatcher = Dispatcher(self.commons)
        self.clients: list[Client] = []
        #: For the caller to send, and clear.
        self.notices: list[tuple[Client, Notice]] = []
        self.served = self.bytes_served = self.skipped = 0
        self._timeout, self._regions = timeout, count(1)

    # ---- Events from clients. Those from workers go to the dispatcher.

    def join(self, pid: int) -> Client:
        self.clients.append(Client(pid))
        return self.clients[-1]

    def leave(self, client: Client) -> None:
        for number in list(client.streams):
            self._close(client, number)
        self._release(client, list(client.held))
        self.clients.remove(client)

    def request(self, client: Client, request: protocol.Request, now: float) -> None:
        """Raises Misuse for what no client of ours would send."""
        match request:
            case protocol.Took(number, released, waited):
                self._release(client, released)
                if client.sent.get(number):
                    self._took(client, number, waited, now)
            case protocol.Release(released):
                self._release(client, released)
            case protocol.Open(number, view, epoch, step, repeat):
                self._open(client, number, view, epoch, step, repeat)
                client.view = view
            case protocol.Measure(number, view):
                if self._open(client, number, view, 0, 0, True):
                    client.counting[number] = now
                    client.streams[number].waiting = True
            case protocol.Waiting(number) if number in client.streams:
                # It may have crossed with the parcel that ends the wait.
                client.streams[number].waiting = not client.sent[number]
                client.streams[number].told = False
            case protocol.Close(number) if number in client.streams:
                self._close(client, number)

    def _open(self, client: Client, number: int, view: View, epoch: int, step: int, repeat: bool) -> bool:
        if number in client.streams or view.rank >= view.world_size or max(epoch, step) > 1 << 36:
            raise protocol.Misuse
        if len(client.streams) >= MAX_STREAMS:
            error = UsageError(f"{MAX_STREAMS} iterators of this feed are open at once. Let go of the old ones.")
            self.notices.append((client, Parcel(number, epoch, step, 0, False, failure=Failure.of(error))))
            return False
        client.streams[number], client.sent[number] = (
            Stream(self.commons, view, epoch, step, repeat=repeat),
            deque(),
        )
        self.dispatcher.streams.append(client.streams[number])
        return True

    def _close(self, client: Client, number: int) -> None:
        stream = client.streams.pop(number)
        self.dispatcher.streams.remove(stream)
        stream.stop()
        client.counting.pop(number, None)
        self._release(client, [sent.parcel.region for sent in client.sent.pop(number)])

    def _release(self, client: Client, regions: list[int]) -> None:
        for region in regions:
            if job := client.held.pop(region, None):
                job.store.unpin(job)

    def _took(self, client: Client, number: int, waited: float, now: float) -> None:
        (parcel, weight), stream = client.sent[number].popleft(), client.streams[number]
        stream.weight -= weight
        stream.turns -= parcel.last
        stream.taken_epoch = parcel.epoch
        if self.commons.plan.info.hooked or self.commons.plan.route == "listed":
            self.commons.delivered.add(parcel.epoch)
        client.position = parcel.epoch, parcel.step + parcel.count
        client.served += parcel.count
        client.waited += waited * (client.since is not None)
        client.since = client.since or now
        self.served += parcel.count
        self.bytes_served += parcel.size
        self.skipped += sum(samples for samples, _ in parcel.skipped)

    # ---- After each round of events

    def advance(self, now: float) -> None:
        """Send what is done, plan further, and start what can be started."""
        while True:
            for client in self.clients:
                for number, stream in list(client.streams.items()):
                    if number in client.counting:
                        self._count(client, number, stream, now)
                    else:
                        self._fill(stream, len(client.sent[number]))
                        self._deliver(client, number, stream)
            if self.commons.shared and len(self.dispatcher.streams) > 1:
                self._favour_stragglers()
            if not self.dispatcher.dispatch():
                break
        for client in self.clients:
            for number, stream in client.streams.items():
                if stream.starved and not (stream.told or stream.waiting or client.sent[number]):
                    stream.told = True
                    self.notices.append((client, Starved(number)))

    def _fill(self, stream: Stream, sent: int) -> None:
        commons, budget = self.commons, self.commons.budget
        if commons.shared:
            # Whoever stops in mid-stream must leave room for those who come later.
            room = budget.largest_batch // max(len(self.dispatcher.streams), 2)
        else:
            room = budget.arena - budget.window if self._is_slow() else budget.largest_batch
        stream.may_fill_reserve = not commons.shared and self._is_slow()
        while (ahead := len(stream.queue) + sent) < 2 * commons.useful_workers + 2:
            fits = stream.weight + commons.batch.size * commons.batch.group <= room
            if not ((fits or ahead < 2 - commons.shared) and stream.plan()):
                break
        stream.crowded = room < 2 * commons.useful_workers * commons.batch.size

    def _is_slow(self) -> bool:
        return self.commons.batch.seconds * SLOW_BYTES_A_SECOND > self.commons.batch.size

    def _deliver(self, client: Client, number: int, stream: Stream) -> None:
        commons = self.commons
        while stream.queue and ((entry := stream.queue[0]).job is None or entry.job.done):
            parcel, weight = Parcel(number, entry.epoch, entry.step, 0, entry.last, failure=entry.failure), 0
            if entry.job and commons.shared and commons.is_reserved(entry.job) and not stream.waiting:
                # It was made there for another client. This one might keep it from everyone for ever.
                commons.batches.forget(entry.job)
                commons.batches.drop(entry.job)
                entry.job, stream.started = stream.want(entry.cut), 0
                continue
            stream.queue.popleft()
            stream.started = max(stream.started - 1, 0)
            if entry.job:
                parcel, weight = self._parcel(client, number, stream, entry), entry.job.extent
            if entry.skipped:
                parcel = replace(parcel, skipped=entry.skipped + parcel.skipped)
            stream.weight += weight - entry.weight
            stream.discard(entry)
            stream.waiting = stream.told = stream.starved = False
            stream.thefts *= not parcel.last
            client.sent[number].append(Sent(parcel, weight))
            self.notices.append((client, parcel))
            if parcel.failure:
                stream.stop()

    def _parcel(self, client: Client, number: int, stream: Stream, entry: Entry) -> Parcel:
        job, cut, commons = entry.job, entry.cut, self.commons
        assert job is not None and job.done is not None
        done, made = job.done, min(job.done.count, cut.count)
        failure = done.failure if made < cut.count else None
        if made < cut.count and not failure:
            rest = replace(cut, start=cut.start + made * cut.stride, count=cut.count - made)
            stream.queue.appendleft(
                Entry(
                    entry.epoch,
                    entry.step + made,
                    entry.last,
                    rest,
                    stream.want(rest),
                    entry.phases,
                    entry.needs,
                )
            )
            entry.needs, stream.started = [], 0
        if not made:
            return Parcel(number, entry.epoch, entry.step, 0, False, failure=failure)
        assert job.offset is not None
        region = next(self._regions)
        client.held[region] = job
        job.pins += 1
        share = commons.budget.largest_batch // (max(len(self.clients), 2) if commons.shared else 1)
        return Parcel(
            number,
            entry.epoch,
            entry.step,
            made,
            entry.last and made == cut.count,
            region,
            job.offset,
            job.extent,
            done.layout,
            commons.is_reserved(job),
            share,
            done.skipped if made == done.count else [],
            failure,
        )

    def _count(self, client: Client, number: int, stream: Stream, now: float) -> None:
        """Answer a Measure, after a pass over the source if its length is not yet known."""
        commons, total = self.commons, self.commons.total
        try:
            if stream.queue:
                assert stream.queue[0].failure is not None
                raise stream.queue[0].failure.error()
            if total is None and (timeline := stream.timeline):
                timeline.cover(UNKNOWN, UNKNOWN)
                if timeline.failure:
                    raise timeline.failure.error()
                if not timeline.ended:
                    if commons.plan.route == "generator" and now > client.counting[number] + self._timeout:
                        raise UsageError(
                            f"The generator has not ended after {self._timeout:g} s, so it may be endless. Give "
                            "shmfeed.generator(fn, steps=N), or steps_per_epoch to fit, or a longer timeout."
                        )
                    return
                total = stream.learn_total(timeline)
            notice: Notice = Answer(number, Share(commons.plan, total, stream.view).steps)
        except ShmfeedError as error:
            notice = Parcel(number, 0, 0, 0, False, failure=Failure.of(error))
        self.notices.append((client, notice))
        self._close(client, number)

    def _favour_stragglers(self) -> None:
        commons, streams = self.commons, self.dispatcher.streams
        if commons.total:
            steps = commons.total / commons.plan.info.unit
            places = {stream: stream.epoch * steps / stream.view.world_size + stream.step for stream in streams}
            gap = CATCH_UP_SECONDS * commons.budget.workers / max(commons.batch.seconds, 1e-6)
            for stream, place in places.items():
                stream.favoured = any(
                    other.view == stream.view and 0 < at - place < gap for other, at in places.items()
                )

    def client_stats(self, now: float) -> list[ClientStats]:
        return [
            ClientStats(
                client.pid,
                client.view.rank,
                client.view.world_size,
                *client.position,
                client.served,
                sum(job.extent for job in client.held.values()),
                now - (client.since or now),
                client.waited,
            )
            for client in self.clients
        ]

    def held_regions(self) -> list[tuple[int, int]]:
        """Where each region that a client may be reading starts and ends."""
        jobs = (job for client in self.clients for job in client.held.values())
        return [(job.offset, job.offset + job.extent) for job in jobs if job.offset is not None]

    def batches_ready(self) -> int:
        return sum(sent.parcel.count for client in self.clients for queue in client.sent.values() for sent in queue)
