"""Random pipelines through real feeds, read by an unruly consumer, against a model in plain NumPy.

The consumer peeks, abandons passes, runs two iterators, forks, resumes under other ranks, keeps batches, and writes
to every batch that it gets. Each batch is first compared with that of `workers=0`, byte for byte.
`SHMFEED_CASES=2000` runs more cases, and a case's number is its seed.
"""

import json
import os
import random
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import count, islice, zip_longest
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from model_sources import random_case

import shmfeed
from shmfeed.local import LocalSupplier


def shares(total, base, unit, world_size, drop_last):
    """For each step from position `base`, the positions of each rank. None where they cannot be divided."""
    left = np.arange(base, total)
    rounds, tail = divmod(len(left), unit * world_size)
    if not drop_last and 0 < tail < world_size:
        rounds -= 1
    if rounds < 0:
        return None
    whole = rounds * unit * world_size
    steps = left[:whole].reshape(rounds, world_size, unit).tolist()
    if tail and not drop_last:
        steps.append([part.tolist() for part in np.array_split(left[whole:], world_size)])
    return steps or None


class Piece(NamedTuple):
    """One rank's part of the batches that end an epoch."""

    start: int
    rank: int
    world_size: int


def pieces(batches, start, world_size):
    """The batches from `start` on, cut into one piece for each rank. None where they have too few rows."""
    cut = [[ids] for ids in batches[start:]]
    while sum(map(len, cut)) < world_size:
        largest = max(cut, key=lambda parts: sum(map(len, parts)) / len(parts))
        largest[:] = np.array_split(np.concatenate(largest), len(largest) + 1)
    found = [list(ids) for parts in cut for ids in parts]
    return found if all(found) else None


def contents(batch):
    return [
        (key, values.shape, values.dtype.str, values.tolist() if values.dtype.hasobject else values.tobytes())
        for key, values in batch.items()
    ]


def first_ids(batch):
    return batch["id"] if batch["id"].ndim == 1 else batch["id"][:, 0]


class Compared:
    """A feed, and one with `workers=0` that is asked for the same things and must give the same answers."""

    def __init__(self, feed, oracle, case):
        self.feed, self.oracle, self.opened = feed, oracle, case.opened

    def _alike(self, batches, expected):
        for batch, other in zip_longest(map(self.opened, batches), map(self.opened, expected), fillvalue={}):
            assert contents(batch) == contents(other)
            yield batch

    def __iter__(self):
        return self._alike(iter(self.feed), iter(self.oracle))

    def epoch(self, epoch, start):
        return self._alike(self.feed.epoch(epoch, start), self.oracle.epoch(epoch, start))

    def __len__(self):
        assert len(self.feed) == len(self.oracle)
        return len(self.feed)

    def state_dict(self):
        assert self.feed.state_dict() == self.oracle.state_dict()
        return self.feed.state_dict()

    def load_state_dict(self, state):
        self.feed.load_state_dict(state)
        self.oracle.load_state_dict(state)


class Model:
    """What each position of each epoch holds. A shuffle's order is learnt as it shows, and may then never change."""

    def __init__(self, case):
        self.case, self.unit = case, case.pipeline.batch_size or 1
        self.total = len(case.positions(0))
        self.seen = defaultdict(dict)

    def steps(self, base, world_size):
        case, pipeline = self.case, self.case.pipeline
        tail = (self.total - base) % world_size
        if pipeline.batch_size is not None or pipeline.drop_last or not tail:
            return shares(self.total, base, self.unit, world_size, pipeline.drop_last)
        if not case.cuts_batches or not pieces(case.positions(0), self.total - tail, world_size):
            return None
        last = [Piece(self.total - tail, rank, world_size) for rank in range(world_size)]
        return [*(shares(self.total - tail, base, 1, world_size, False) or []), last]

    def check(self, batch, epoch, positions):
        self.case.check_fields(batch, epoch)
        ids = first_ids(batch)
        drawn = [batch[key].reshape(len(ids), -1)[:, 0] for key in ("noise", "twins") if key in batch]
        rows = list(zip(ids.tolist(), *(values.tolist() for values in drawn), strict=True))
        if isinstance(positions, Piece):
            start, rank, world_size = positions
            assert ids.tolist() == pieces(self.case.positions(epoch), start, world_size)[rank]
            return
        contents = [rows] if self.case.pipeline.batch_size is None else [[row] for row in rows]
        for position, content in zip(positions, contents, strict=True):
            assert self.seen[epoch].setdefault(position, content) == content, f"position {position} of epoch {epoch}"

    def check_epochs(self):
        for epoch, seen in self.seen.items():
            expected = self.case.positions(epoch)
            arrange = sorted if self.case.made.mixes_itself else list
            got = {position: arrange(row[0] for row in content) for position, content in seen.items()}
            if self.case.ordered:
                assert got == {position: expected[position] for position in got}
            assert Counter(map(tuple, got.values())) <= Counter(map(tuple, expected))
        draws = [row[1] for seen in self.seen.values() for content in seen.values() for row in content if row[1:]]
        assert len(set(draws)) == len(draws)


class Consumer:
    def __init__(self, chance, model):
        self.chance, self.model = chance, model
        self.kept, self.scribbles = [], count(1)
        self.keenness = chance.choice([0, 0.1, 1])
        #: Where the next pass starts, and whether the one before it was a peek.
        self.epoch, self.base, self.peeked = 0, 0, False

    def attach(self, feeds, world_size):
        """`feeds` has some or all of the ranks, by their numbers."""
        self.feeds, self.world_size = feeds, world_size

    def receive(self, batch, epoch, positions):
        self.model.check(batch, epoch, positions)
        for values in batch.values():
            scribble = np.array(next(self.scribbles) % 1000 + 10**5).astype(values.dtype)
            values[...] = scribble
            if self.chance.random() < self.keenness:
                self.kept.append((values[self.chance.randrange(len(values)) :], scribble))

    def kept_are_intact(self):
        return all((values == scribble).all() for values, scribble in self.kept)

    def take(self, iterators, epoch, steps):
        for step in steps:
            for rank, batches in iterators.items():
                self.receive(next(batches), epoch, step[rank])

    def begin_pass(self, length):
        steps = self.model.steps(self.base, self.world_size)
        iterators = {rank: iter(feed) for rank, feed in self.feeds.items()}
        self.take(iterators, self.epoch, steps[:length])
        return iterators

    def next_epoch(self):
        self.epoch, self.base, self.peeked = self.epoch + 1, 0, False

    # ---- What it may do

    def whole_pass(self):
        for batches in self.begin_pass(None).values():
            assert next(batches, None) is None
        self.next_epoch()

    def peek(self):
        if not self.peeked:
            self.begin_pass(1)
            self.peeked = True

    def abandon_a_pass(self):
        steps = len(self.model.steps(self.base, self.world_size))
        if self.world_size == 1 and steps > 1:
            self.begin_pass(self.chance.randint(2, steps))
            self.next_epoch()

    def two_iterators(self):
        """Both read one epoch, at a small distance, and each now and then overtakes the other."""
        rank, feed = self.chance.choice(list(self.feeds.items()))
        epoch, steps = self.chance.randint(0, self.epoch + 1), self.model.steps(0, self.world_size)
        first = self.chance.randrange(len(steps))
        starts = first, max(first - self.chance.randrange(3), 0)
        readers = [zip(feed.epoch(epoch, start), steps[start:], strict=True) for start in starts]
        for _ in range(self.chance.randint(1, 2 * len(steps))):
            for batch, step in islice(self.chance.choice(readers), self.chance.randint(1, 2)):
                self.receive(batch, epoch, step[rank])

    def look(self):
        """At one batch and its rows, through the pipeline itself."""
        case, steps = self.model.case, self.model.steps(0, self.world_size)
        rank, feed = self.chance.choice(list(self.feeds.items()))
        epoch, step = self.chance.randint(0, self.epoch + 2), self.chance.randrange(len(steps))
        share = {"rank": rank, "world_size": self.world_size}
        batch = case.opened(case.pipeline.batch(epoch, step, **share))
        assert contents(batch) == contents(next(feed.epoch(epoch, step)))
        if case.indexed is None:
            with pytest.raises(shmfeed.UsageError, match="have no index"):
                case.pipeline.indices(epoch, step, **share)
        else:
            items = case.indexed(epoch)
            named = [row for index in case.pipeline.indices(epoch, step, **share) for row in items[index]]
            arrange = sorted if case.made.mixes_itself else list
            assert arrange(first_ids(batch)) == named
        self.receive(batch, epoch, steps[step][rank])

    def fork(self):
        """Parent and child each write to what is kept, and neither sees it of the other."""
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            intact = False
            try:
                os.read(reader, 1)
                intact = self.kept_are_intact()
                for values, _ in self.kept:
                    values[...] = 0
            finally:
                os._exit(0 if intact else 1)
        try:
            dropped, self.kept = self.kept[::2], self.kept[1::2]
            for values, _ in dropped:
                values[...] = 1
        finally:
            os.write(writer, b".")
            status = os.waitpid(child, 0)[1]
            os.close(reader)
            os.close(writer)
        assert status == 0

    def stop(self):
        """The position that every rank saves, in mid-epoch or after a whole pass."""
        taken = self.chance.randrange(len(self.model.steps(self.base, self.world_size)))
        if taken:
            self.begin_pass(taken)
        else:
            self.whole_pass()
        self.base += taken * self.model.unit * self.world_size
        self.peeked = False
        saved = {json.dumps(feed.state_dict()) for feed in self.feeds.values()}
        assert len(saved) == 1
        return json.loads(saved.pop())

    def carry_on(self):
        actions = [self.whole_pass, self.peek, self.abandon_a_pass, self.two_iterators, self.look, self.fork]
        for action in self.chance.choices(actions, [3, 3, 2, 3, 2, 1], k=self.chance.randint(2, 7)):
            action()
            assert self.kept_are_intact()


def open_tested_feeds(chance, case, world_size, stack):
    """One rank on a private server or on none, or every rank on a named one."""
    options = {"workers": chance.choice([1, 2, 4]), "memory": chance.choice([None, "160MiB"]), "timeout": 60}
    if chance.random() < 0.3 or (case.made.hooked and world_size > 1):
        name = f"model-{os.getpid()}"
        stack.enter_context(shmfeed.start(case.pipeline, name=name, **options))
        ranks = range(world_size)
        return {rank: stack.enter_context(shmfeed.connect(name, rank=rank, world_size=world_size)) for rank in ranks}
    rank = chance.randrange(world_size)
    options |= {"workers": 0} if chance.random() < 0.25 else {}
    return {rank: stack.enter_context(shmfeed.start(case.pipeline, rank=rank, world_size=world_size, **options))}


def open_feeds(chance, case, world_size, stack):
    feeds = open_tested_feeds(chance, case, world_size, stack)
    if case.made.hooked and world_size > 1:
        # Ranks may share hooks only through a named server, in case they are random. These are not.
        stack.enter_context(patch.object(LocalSupplier, "shared", True))
    for rank, feed in feeds.items():
        oracle = stack.enter_context(shmfeed.start(case.pipeline, workers=0, rank=rank, world_size=world_size))
        feeds[rank] = Compared(feed, oracle, case)
    return feeds


QUICK_CASES = 10
SEEDS = range(int(os.environ.get("SHMFEED_CASES", 60)))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.heavy] * (seed >= QUICK_CASES)) for seed in SEEDS]
)
def test_a_feed_gives_what_the_model_says_whatever_its_consumer_does(seed, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    chance = random.Random(seed)
    case = random_case(chance)
    request.addfinalizer(case.made.close)
    model, saved = Model(case), None
    consumer = Consumer(chance, model)
    for _ in range(chance.choice([1, 1, 2])):
        sizes = [size for size in (1, 1, 2, 3) if model.steps(0, size) and model.steps(consumer.base, size)]
        world_size = chance.choice(sizes)
        with ExitStack() as stack:
            consumer.attach(open_feeds(chance, case, world_size, stack), world_size)
            for feed in consumer.feeds.values():
                if saved:
                    feed.load_state_dict(saved)
                if case.made.known_length and chance.random() < 0.5:
                    assert len(feed) == len(model.steps(0, world_size))
            consumer.carry_on()
            saved = consumer.stop()
        assert consumer.kept_are_intact()
    model.check_epochs()
