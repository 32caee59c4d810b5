"""Which worker does what, and how many there should be. No I/O."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from shmfeed.plan.budget import Budget
from shmfeed.plan.regions import Job
from shmfeed.plan.tasks import Usage, Work

# After this many tasks with no sleep, workers are taken never to sleep.
AWAKE_TASKS = 32
# Sleep is weighed over about this many tasks, and less of it than this may be chance.
REMEMBERED_TASKS = 16
LEAST_SLEEP_SECONDS = 0.005


class Assignment(NamedTuple):
    job: Job
    inputs: list[Job] | tuple[()]
    #: How far into its stretch of the arena the result may lie.
    within: int
    #: Which part of a divided batch it is.
    part: int | None


@dataclass(eq=False, slots=True)
class Worker:
    slot: int
    #: The epoch up to which its template has run the hooks.
    epoch: int = 0
    ready: bool = False
    #: What it is doing, and perhaps what it will do next.
    assignments: deque[Assignment] = field(default_factory=deque)
    #: How many of a generator's shards run in it.
    homes: int = 0


class Roster:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._by_epoch = budget, budget.demand.plan.workers_have_epochs
        self.workers = [Worker(slot) for slot in range(budget.workers)]
        #: The last is used first: it is warm, and the rest stay small.
        self.idle: list[Worker] = []
        #: Those that are on a short task with none to follow, longest first.
        self.finishing: dict[Worker, None] = {}
        self.tasks = self._busy = 0
        #: The worker of each shard that is open, by run and shard. A shard goes back to the same one in each epoch.
        self._homes: dict[tuple[int, int], Worker] = {}
        self._by_shard: dict[int, Worker] = {}
        self._awake_tasks = AWAKE_TASKS
        self._asleep_seconds = self._cpu_seconds = 0.0
        self._has_like_tasks = budget.demand.plan.route.has_like_tasks
        self._heap_bytes = 1
        #: How many more workers would be of use, and are paid for.
        self.vacancies = 0

    @property
    def useful(self) -> int:
        """Workers that never sleep gain nothing by outnumbering the cores, and each holds a batch's temporaries."""
        count, cores = len(self.workers), self._budget.demand.cores
        if not self._has_like_tasks:
            return count if self._awake_tasks < AWAKE_TASKS else min(count, 2 * cores)
        # Twice what the sleep so far calls for, since it comes unevenly.
        return min(count, round(cores * (1 + 2 * self._sleep_ratio)))

    @property
    def _sleep_ratio(self) -> float:
        return self._asleep_seconds / max(self._cpu_seconds, 1e-6)

    # ---- Choosing

    def choose(self, work: Work, *, may_queue: bool) -> Worker | None:
        """An idle worker for it, or with `may_queue` one that soon will be."""
        if work.home and not self._by_epoch:
            return self._home_for(work.home)
        idle = self.idle if work.home or not self.is_saturated else []
        if self._by_epoch:
            # Only a block, which is made for epoch 0, serves any epoch, and no source with hooks has blocks.
            others = self.finishing if may_queue else ()
            return next((worker for worker in (*reversed(idle), *others) if worker.epoch == work.epoch), None)
        if idle:
            return min(reversed(idle), key=lambda worker: worker.homes) if self._homes else idle[-1]
        return next(iter(self.finishing), None) if may_queue else None

    @property
    def is_saturated(self) -> bool:
        """Whether idle workers are better left so."""
        return self._has_like_tasks and bool(self.idle) and self._busy >= self.useful

    def _home_for(self, home: tuple[int, int]) -> Worker | None:
        if worker := self._by_shard.get(home[1]):
            return worker if worker.ready and not worker.assignments else None
        # A shard cannot move without being replayed, so it waits for a worker that has the fewest.
        fewest = 0 if self.vacancies else min(worker.homes for worker in self.workers)
        return next((worker for worker in reversed(self.idle) if worker.homes == fewest), None)

    def has_home(self, work: Work) -> bool:
        return work.home is not None and work.home[1] in self._by_shard

    def provide_for(self, epochs: list[int]) -> list[Worker]:
        """The workers to start, so that jobs of those epochs have one each. They replace idle ones, or are added."""
        starting = [worker.epoch for worker in self.workers if not worker.ready]
        started = []
        for epoch in epochs:
            if epoch in starting:
                starting.remove(epoch)
            elif worker := next((worker for worker in self.idle if worker.epoch != epoch), None):
                self.idle.remove(worker)
                worker.epoch, worker.ready = epoch, False
                started.append(worker)
            elif self.vacancies:
                self.vacancies -= 1
                self.workers.append(Worker(len(self.workers), epoch))
                started.append(self.workers[-1])
        return started

    # ---- Events

    def note_ready(self, worker: Worker) -> None:
        worker.ready = True
        self.idle.append(worker)

    def assign(self, worker: Worker, assignment: Assignment, *, is_short: bool) -> None:
        if worker.assignments:
            del self.finishing[worker]
        else:
            self.idle.remove(worker)
            self._busy += 1
            if is_short:
                self.finishing[worker] = None
        worker.assignments.append(assignment)
        self.tasks += 1
        home = assignment.job.work.home
        if home and home not in self._homes and not self._by_epoch:
            self._homes[home] = self._by_shard[home[1]] = worker
            worker.homes += 1

    def note_done(self, worker: Worker, usage: Usage) -> Assignment:
        assignment = worker.assignments.popleft()
        self.tasks -= 1
        if worker.assignments:
            self.finishing[worker] = None
        else:
            self.finishing.pop(worker, None)
            self.idle.append(worker)
            self._busy -= 1
        self._awake_tasks = 0 if usage.asleep_seconds else self._awake_tasks + 1
        self._weigh_sleep(usage)
        return assignment

    def _weigh_sleep(self, usage: Usage) -> None:
        kept = 1 - 1 / REMEMBERED_TASKS
        self._asleep_seconds = self._asleep_seconds * kept + usage.asleep_seconds
        self._cpu_seconds = self._cpu_seconds * kept + usage.cpu_seconds
        self._heap_bytes = max(self._heap_bytes, usage.heap_bytes)
        budget, self.vacancies = self._budget, 0
        if self._asleep_seconds > max(LEAST_SLEEP_SECONDS, self._cpu_seconds / 2):
            keeping_cores_busy = budget.demand.cores * (1 + self._sleep_ratio)
            # The user's temporaries are outside the budget, but workers that nobody asked for must not multiply them.
            wanted = min(int(keeping_cores_busy), budget.most_workers, budget.memory // self._heap_bytes)
            self.vacancies = max(wanted - len(self.workers), 0)

    def note_lost(self, worker: Worker) -> list[Assignment]:
        assignments, worker.ready = list(worker.assignments), False
        worker.assignments.clear()
        self.tasks -= len(assignments)
        self._busy -= bool(assignments)
        self.finishing.pop(worker, None)
        if worker in self.idle:
            self.idle.remove(worker)
        return assignments

    def close_home(self, home: tuple[int, int] | None) -> None:
        if home and (worker := self._homes.pop(home, None)):
            worker.homes -= 1

    def close_run(self, run: int) -> set[Worker]:
        """The workers that still have shards of it."""
        homes = {home: worker for home, worker in self._homes.items() if home[0] == run}
        for home in homes:
            self.close_home(home)
        return {worker for worker in homes.values() if worker.ready}
