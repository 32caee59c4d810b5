"""The scheduler: events in, commands out, and no I/O. It alone owns regions, so no lock crosses processes.

Each stream plans a few groups of steps ahead, and each group wants one job. Streams that want the same input share it,
and on a named server the same batch. The Dispatcher gives jobs their workers, and the Placer their regions; this class
admits clients, and sends them what is done.

A region goes to a client as a parcel, and is not reused until the client releases it, closes its stream without
having taken it, or dies.
"""

from dataclasses import dataclass, field
from itertools import count

from shmfeed import protocol
from shmfeed.errors import ShmfeedError, UsageError, UserCodeError
from shmfeed.plan.budget import Budget
from shmfeed.plan.planner import Start, Steps
from shmfeed.plan.regions import Job
from shmfeed.protocol import Answer, ClientStats, Failure, Notice, Parcel, Starved, Stats, View
from shmfeed.server.dispatcher import Dispatcher
from shmfeed.server.stream import Limits, Stream
from shmfeed.server.witnesses import Witnesses

MAX_STREAMS = 256
# Work this slow is worth an extra copy, so it may fill the whole arena to keep the workers busy.
SLOW_BYTES_A_SECOND = 500e6
# A job that is this few seconds of work behind another is favoured, so that they come to share their batches.
CATCH_UP_SECONDS = 3.0
# Taking a batch that is ready takes less than this.
WAIT_SECONDS = 0.0003
LEAST_AHEAD_BYTES = 4 << 20
MANY_TASKS, MAX_SPARE_SECONDS = 12, 0.002
# With no worker but the caller, nothing is made before it is asked for.
ON_DEMAND = Limits(1, 0, 0, 0, crowded=False, fills_reserve=False, reads_ahead=False)


@dataclass(eq=False)
class Client:
    pid: int
    streams: dict[int, Stream] = field(default_factory=dict)
    #: Streams that only count an epoch's steps, and when they began.
    counting: dict[Stream, float] = field(default_factory=dict)
    #: The regions that it may be reading, by their numbers.
    held: dict[int, Job] = field(default_factory=dict)
    #: What it is to be told.
    notices: list[Notice] = field(default_factory=list)
    view: View = field(default_factory=View)
    position: tuple[int, int] = (0, 0)
    served: int = 0
    since: float | None = None
    waited: float = 0.0

    def take_notices(self) -> list[Notice]:
        notices, self.notices = self.notices, []
        return notices


class Scheduler:
    def __init__(self, budget: Budget, *, timeout: float, now: float, on_demand: bool = False) -> None:
        self.budget, self.plan, self.shared = budget, budget.demand.plan, budget.demand.shared
        self.clients: list[Client] = []
        self.streams: list[Stream] = []
        self._witnesses = Witnesses()
        self.dispatcher = Dispatcher(budget, self.streams, self._witnesses)
        self._context, self._placer = self.dispatcher.context, self.dispatcher.placer
        self._planners = self.plan.route.planners(self._context)
        self._timeout, self._began, self._on_demand = timeout, now, on_demand
        self._served = self._bytes_served = self._skipped = 0
        self._region_numbers = count(1)
        #: How far each stream is to be ahead of its client. It grows whenever a client has had to wait.
        self._ahead_bytes = LEAST_AHEAD_BYTES

    # ---- Events from clients. Those from workers go to the dispatcher.

    def join(self, pid: int) -> Client:
        self.clients.append(Client(pid))
        return self.clients[-1]

    def leave(self, client: Client) -> None:
        for stream in list(client.streams.values()):
            self._close(client, stream)
        self._release(client, list(client.held))
        self.clients.remove(client)

    def request(self, client: Client, request: protocol.Request, now: float) -> None:
        """Any but Took. Raises Misuse for what no client of ours would send."""
        match request:
            case protocol.Release(released):
                self._release(client, released)
            case protocol.Open(number, view, epoch, step, repeat):
                self._open(client, number, Start(view, epoch, step, repeat))
                client.view = view
            case protocol.Measure(number, view):
                if stream := self._open(client, number, Start(view, 0, 0, repeat=True)):
                    client.counting[stream] = now
                    stream.note_waiting()
            case protocol.Waiting(number) if number in client.streams:
                client.streams[number].note_waiting()
            case protocol.Close(number) if number in client.streams:
                self._close(client, client.streams[number])

    def took(self, client: Client, took: protocol.Took, now: float) -> bool:
        """False if that stream had nothing to take."""
        self._release(client, took.released)
        stream = client.streams.get(took.stream)
        if stream is None or not stream.sent:
            return False
        parcel = stream.note_taken()
        self._witnesses.note_taken(parcel.epoch)
        client.position = parcel.epoch, parcel.step + parcel.count
        client.served += parcel.count
        if client.since is None:
            client.since = now
        else:
            client.waited += took.waited
            # The first batches of an epoch may have been late however far ahead they were asked for.
            if took.waited > WAIT_SECONDS and parcel.step > len(self.dispatcher.roster.workers):
                self._ahead_bytes = min(self._ahead_bytes * 9 // 8 + parcel.size // 2, self.budget.arena)
        self._served += parcel.count
        self._bytes_served += parcel.size
        for samples, _ in parcel.skipped:
            self._skipped += samples
        return True

    def _open(self, client: Client, number: int, start: Start) -> Stream | None:
        if (
            number in client.streams
            or start.view.rank >= start.view.world_size
            or max(start.epoch, start.step) > protocol.MAX_STEPS
        ):
            raise protocol.Misuse
        if len(client.streams) >= MAX_STREAMS:
            error = UsageError(f"{MAX_STREAMS} iterators of this feed are open at once. Let go of the old ones.")
            client.notices.append(Parcel(number, start.epoch, start.step, failure=Failure.of(error)))
            return None
        stream = client.streams[number] = Stream(number, start, self._planners, self._context)
        self.streams.append(stream)
        return stream

    def _close(self, client: Client, stream: Stream) -> None:
        del client.streams[stream.number]
        client.counting.pop(stream, None)
        self.streams.remove(stream)
        stream.close()
        self._release(client, [parcel.region for parcel in stream.sent])
        if not (self.streams or self.shared):
            self._witnesses.forget_untaken()

    def _release(self, client: Client, regions: list[int]) -> None:
        for region in regions:
            if job := client.held.pop(region, None):
                job.regions.end_reading(job)

    def accepts_hooks(self, epoch: int, digest: int) -> bool:
        """The hooks before that epoch have run. If they gave another result before, the streams in it are ended."""
        if self._witnesses.agrees("hooks", epoch, digest):
            return True
        error = UserCodeError(
            f"To reach epoch {epoch} again (its template died, or a client is epochs behind), the epoch hooks were "
            "run again, and gave another result. Draw their randomness from random, np.random or shmfeed.rng(), "
            "which are seeded."
        )
        self.dispatcher.abort([stream for stream in self.streams if stream.covers(epoch)], error)
        return False

    # ---- After each round of events

    def advance(self, now: float) -> None:
        """Send what is done, plan further, and start what can be started."""
        limits = ON_DEMAND if self._on_demand else self._limits()
        while True:
            for client in self.clients:
                for stream in list(client.streams.values()):
                    if stream in client.counting:
                        self._count(client, stream, now)
                    else:
                        stream.plan_ahead(limits)
                        self._deliver(client, stream)
            favoured = self._stragglers() if self.shared and len(self.streams) > 1 else []
            if not self.dispatcher.dispatch(self.streams, favoured, limits):
                break
        if len(self.streams) > 1:
            self.streams.append(self.streams.pop(0))
        for stream in self.dispatcher.starved:
            if stream.should_ask():
                client = next(client for client in self.clients if client.streams.get(stream.number) is stream)
                client.notices.append(Starved(stream.number))

    def spare_seconds(self) -> float:
        """How long events can be left to gather, since many workers are busy and each has its next task too."""
        roster, estimate = self.dispatcher.roster, self._placer.batch_estimate
        if roster.tasks < max(MANY_TASKS, 3 * len(roster.workers) // 2):
            return 0.0
        return min(estimate.seconds * estimate.group / 2, MAX_SPARE_SECONDS)

    def _limits(self) -> Limits:
        budget, estimate, workers = self.budget, self._placer.batch_estimate, self.dispatcher.roster.useful
        is_slow = estimate.seconds * SLOW_BYTES_A_SECOND > estimate.size
        # Otherwise each further group would wake another worker, which gains nothing and unshares more pages.
        uses_all = workers == len(self.dispatcher.roster.workers)
        if self.shared:
            # Whoever stops in mid-stream must leave room for those who come later.
            room = budget.largest_batch // max(len(self.streams), 2)
        else:
            room = budget.arena - budget.window if is_slow else budget.largest_batch
        # A model that is the bottleneck needs no more than a batch from each worker, and one at hand.
        size = max(estimate.size, 1)
        wanted = max(self._ahead_bytes // size, workers + 1)
        return Limits(
            group=min(estimate.group, 1 << max((wanted // (workers + 1)).bit_length() - 1, 0)),
            least_groups=1 if self.shared else 2,
            # For each worker, one that it is making, one that comes next, and where work is slow one that is made.
            most_groups=3 * workers + 2 if is_slow and uses_all else 2 * workers + (2 if uses_all else 0),
            most_batches=min(room // size, wanted),
            crowded=room < 2 * workers * estimate.size,
            fills_reserve=is_slow and not self.shared,
        )

    def _deliver(self, client: Client, stream: Stream) -> None:
        while stream.queue and ((job := stream.queue[0].job) is None or job.done):
            if self.shared and job and self._placer.is_in_reserve(job) and not stream.is_waiting:
                # It was made there for another client. This one might keep it from everyone for ever.
                stream.make_first_again()
                continue
            parcel = self._parcel(client, stream.number, stream.queue[0])
            stream.note_sent(parcel)
            client.notices.append(parcel)

    def _parcel(self, client: Client, stream: int, steps: Steps) -> Parcel:
        job, skipped = steps.job, list(steps.skipped)
        if job is None or job.done is None or steps.work is None:
            return Parcel(
                stream, steps.epoch, steps.step, ends_epoch=steps.ends_epoch, skipped=skipped, failure=steps.failure
            )
        done, wanted = job.done, steps.work.span.count
        if not done.count:
            return Parcel(stream, steps.epoch, steps.step, skipped=skipped, failure=done.failure)
        assert job.offset is not None
        region = next(self._region_numbers)
        client.held[region] = job
        job.regions.begin_reading(job)
        return Parcel(
            stream,
            steps.epoch,
            steps.step,
            count=min(done.count, wanted),
            ends_epoch=steps.ends_epoch and done.count >= wanted,
            region=region,
            offset=job.offset,
            size=job.size,
            layout=done.layout,
            reserved=self._placer.is_in_reserve(job),
            share=self.budget.largest_batch // (max(len(self.clients), 2) if self.shared else 1),
            skipped=skipped + done.skipped if done.count <= wanted else skipped,
            failure=done.failure if done.count < wanted else None,
        )

    def _count(self, client: Client, stream: Stream, now: float) -> None:
        """Answer a Measure, after a pass over the source if its length is not yet known."""
        try:
            if stream.queue and (failure := stream.queue[0].failure):
                raise failure.error()
            if (steps := stream.planner.count_steps()) is None:
                if not self.plan.info.known_length and now > client.counting[stream] + self._timeout:
                    raise UsageError(
                        f"The generator has not ended after {self._timeout:g} s, so it may be endless. Give "
                        "steps=N to shmfeed.generator or shmfeed.samples, or steps_per_epoch to fit, or a longer "
                        "timeout."
                    )
                return
            client.notices.append(Answer(stream.number, steps))
        except ShmfeedError as error:
            client.notices.append(Parcel(stream.number, 0, 0, failure=Failure.of(error)))
        self._close(client, stream)

    def _stragglers(self) -> list[Stream]:
        """The streams that are a little behind another of the same rank."""
        by_view: dict[View, list[tuple[float, Stream]]] = {}
        for stream in self.streams:
            start = stream.planner.start
            steps = (self.plan.route.total or 0) / self.plan.info.unit / start.view.world_size
            by_view.setdefault(start.view, []).append((start.epoch * steps + stream.planner.step, stream))
        gap = CATCH_UP_SECONDS * len(self.dispatcher.roster.workers) / max(self._placer.batch_estimate.seconds, 1e-6)
        rivals = (places for places in by_view.values() if len(places) > 1)
        return [
            stream for places in rivals for at, stream in places if any(0 < other - at < gap for other, _ in places)
        ]

    # ---- Looking at it

    def held_regions(self) -> list[tuple[int, int]]:
        """Where each region that a client may be reading starts and ends."""
        jobs = (job for client in self.clients for job in client.held.values())
        return [(job.offset, job.offset + job.size) for job in jobs if job.offset is not None]

    def stats(
        self, now: float, *, pid: int, template_pids: list[int], worker_pids: list[int], origin_pid: int
    ) -> Stats:
        totals, spaces = self.dispatcher.totals, (self._context.batches.space, self._context.inputs.space)
        return Stats(
            pid=pid,
            origin_pid=origin_pid,
            template_pids=template_pids,
            worker_pids=worker_pids,
            uptime_seconds=now - self._began,
            batches_made=totals.batches,
            batches_served=self._served,
            bytes_served=self._bytes_served,
            blocks_decoded=totals.inputs,
            skipped=self._skipped,
            workers_replaced=totals.lost_workers,
            budget_bytes=self.budget.memory,
            arena_bytes=self.budget.arena,
            arena_touched_bytes=sum(space.touched for space in spaces),
            arena_used_bytes=sum(space.used for space in spaces),
            batches_ready=sum(parcel.count for stream in self.streams for parcel in stream.sent),
            disk_seconds=totals.disk_seconds,
            decode_seconds=totals.decode_seconds,
            user_seconds=totals.user_seconds,
            transport_seconds=max(
                totals.seconds - totals.disk_seconds - totals.decode_seconds - totals.user_seconds, 0
            ),
            clients=[_client_stats(client, now) for client in self.clients],
        )


def _client_stats(client: Client, now: float) -> ClientStats:
    return ClientStats(
        pid=client.pid,
        rank=client.view.rank,
        world_size=client.view.world_size,
        epoch=client.position[0],
        step=client.position[1],
        batches_served=client.served,
        leased_bytes=sum(job.size for job in client.held.values()),
        seconds=now - (client.since or now),
        waiting_seconds=client.waited,
    )
