"""Random pipelines for the model-based test, each with what plain NumPy says its epochs hold.

Every field of a row follows from the row's id, so any batch shows by itself whether its fields belong together.
A new kind of source joins the test with one function here.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice, pairwise, zip_longest
from types import ModuleType
from typing import NamedTuple

import cloudpickle
import h5py
import numpy as np
import pandas as pd

import shmfeed
from shmfeed.sources.iterated import as_a_dataloader_batches

# A server that is no fork of this process cannot import this file.
cloudpickle.register_pickle_by_value(__import__(__name__))

SOURCES = []
HUGE = 2**63 + 1
# No other interpreter could import it.
settings = sys.modules.setdefault("model_settings", ModuleType("model_settings"))


def pixels(ids, width):
    return (np.asarray(ids)[..., None] * 7 + np.arange(width)).astype("i4")


def fields_of(ids, width):
    return {"id": np.asarray(ids), "x": pixels(ids, width)}


def rich_fields_of(ids, width):
    """With text of equal length, and with its keys in an order that varies."""
    fields = fields_of(ids, width) | {"text": np.array([f"{each:06}" for each in ids], object)}
    return dict(reversed(fields.items())) if ids[0] % 2 else fields


@dataclass
class Source:
    source: object
    #: For an epoch, the ids of each of the source's items: a row, or one of the user's batches.
    items: Callable[[int], list[list[int]]]
    whole: bool = False
    selectable: bool = False
    #: Whether the order within an item is left to chance.
    mixes_itself: bool = False
    generated: bool = False
    known_length: bool = True
    #: Whether whole batches that do not make a round are cut among the ranks.
    cuts_batches: bool = False
    hooked: bool = False
    endless: bool = False
    options: dict = field(default_factory=dict)
    close: Callable[[], None] = lambda: None


def source(make):
    SOURCES.append(make)
    return make


def rows_of(made, rows, **others):
    return Source(made, lambda epoch: [[row] for row in range(rows)], selectable=True, **others)


def pieces(chance, rows):
    edges = sorted({0, rows, *(chance.randrange(rows) for _ in range(chance.randint(1, 14)))})
    return [list(range(low, high)) for low, high in pairwise(edges)]


@source
def in_memory(chance, rows, width):
    return rows_of(shmfeed.rows(fields_of(range(rows), width)), rows)


@source
def numpy_shards(chance, rows, width):
    save = chance.choice([np.savez, np.savez_compressed])
    for number, ids in enumerate(pieces(chance, rows)):
        save(f"{number:02}.npz", **fields_of(ids, width))
    return rows_of(shmfeed.arrays("*.npz", {"id": "id", "x": "x"}), rows)


@source
def hdf5(chance, rows, width):
    layout = chance.choice([{}, {"chunks": (chance.randint(1, min(rows, 9)), width), "compression": "gzip"}])
    with h5py.File("rows.h5", "w") as file:
        file["id"] = np.arange(rows)
        file.create_dataset("x", data=pixels(range(rows), width), **layout)
    window = {"shuffle_window": chance.choice([None, 2, 5])}
    return rows_of(shmfeed.arrays("rows.h5", {"id": "id", "x": "x"}), rows, options=window)


@source
def table(chance, rows, width):
    with open("rows.csv", "w") as file:
        file.write("id,tags,price\n" + "".join(f'{row},"1,{row}",{row % 9 + 1}.250\n' for row in range(rows)))
    columns = {"id": shmfeed.table("rows.csv", "id"), "price": shmfeed.table("rows.csv", "price")}
    return rows_of(shmfeed.rows(columns | {"x": pixels(range(rows), width)}), rows)


@source
def series(chance, rows, width):
    labelled = pd.Series(range(rows), index=chance.sample(range(rows), rows))
    return rows_of(shmfeed.rows({"id": shmfeed.samples(labelled), "x": pixels(range(rows), width)}), rows)


@source
def dataset(chance, rows, width):
    class Dataset:
        def __init__(self):
            self.stored = pixels(range(rows), width)
            self.for_images, self.for_masks = np.random.default_rng(3), np.random.default_rng(3)

        def __len__(self):
            return rows

        def __getitem__(self, row):
            sample = {"id": row, "x": self.stored[row], "text": f"{row:06}", "huge": HUGE + row if row % 3 else row}
            sample["twins"] = [self.for_images.random(), self.for_masks.random()]
            return dict(reversed(sample.items())) if row % 2 else sample

    return rows_of(shmfeed.samples(Dataset()), rows)


@source
def dataset_that_is_told_its_epoch(chance, rows, width):
    class Curriculum:
        epoch, sum_so_far = 0, 0

        def __len__(self):
            return rows

        def __getitem__(self, row):
            return fields_of(row, width) | {"told": self.epoch, "sum_of_told": self.sum_so_far}

        def set_epoch(self, epoch):
            self.epoch = epoch
            self.sum_so_far += epoch

    return rows_of(shmfeed.samples(Curriculum()), rows)


@source
def dataset_that_only_a_fork_carries(chance, rows, width):
    settings.header_bytes = chance.randrange(1, 100)
    file = tempfile.TemporaryFile(buffering=chance.choice([0, -1]))  # noqa: SIM115
    file.write(bytes(settings.header_bytes) + pixels(range(rows), width).tobytes())
    file.flush()

    class Records:
        def __len__(self):
            return rows

        def __getitem__(self, row):
            file.seek(settings.header_bytes + 4 * width * row)
            return {"id": row, "x": np.frombuffer(file.read(4 * width), "i4")}

    return rows_of(shmfeed.samples(Records()), rows, close=file.close)


@source
def dataset_with_a_cache(chance, rows, width):
    capacity = chance.choice([3, rows])

    class Caching:
        def __init__(self):
            self.cache, self.misses = {}, 0

        def __len__(self):
            return rows

        def __getitem__(self, row):
            if row not in self.cache:
                if len(self.cache) == capacity:
                    self.cache.clear()
                self.cache[row] = fields_of(row, width)
                self.misses += 1
            return self.cache[row]

    return rows_of(shmfeed.samples(Caching()), rows)


@source
def sequence(chance, rows, width):
    size, mixes = chance.randint(2, 20), chance.random() < 0.6
    items = [list(range(low, min(low + size, rows))) for low in range(0, rows, size)]

    class Sequence:
        def __len__(self):
            return len(items)

        def __getitem__(self, index):
            return rich_fields_of(np.random.permutation(items[index]) if mixes else items[index], width)

    window = {"shuffle_window": chance.choice([None, 2, 5])}
    return Source(shmfeed.batches(Sequence()), lambda epoch: items, whole=True, mixes_itself=mixes, options=window)


@source
def sequence_with_a_hook(chance, rows, width):
    items = pieces(chance, rows)

    class Turning:
        turns = 0

        def __len__(self):
            return len(items)

        def __getitem__(self, index):
            return rich_fields_of(items[(index + self.turns) % len(items)], width)

        def on_epoch_end(self):
            self.turns += 1

    def turned(epoch):
        return items[epoch % len(items) :] + items[: epoch % len(items)]

    return Source(shmfeed.batches(Turning()), turned, whole=True, hooked=True)


@source
def files(chance, rows, width):
    items = pieces(chance, rows)
    os.mkdir("set [1]")
    for number, ids in enumerate(items):
        np.save(f"set [1]/{number}.npy", ids)
    made = shmfeed.files("set [1]/*.npy", lambda path: rich_fields_of(np.load(path), width))
    return Source(made, lambda epoch: items, whole=True)


@source
def generator(chance, rows, width):
    items, shards = pieces(chance, rows), chance.randint(1, 4)
    made = shmfeed.generator(
        lambda shard: (rich_fields_of(ids, width) for ids in items[shard::shards]), shards=range(shards)
    )
    in_turn = [ids for turn in zip_longest(*(items[shard::shards] for shard in range(shards))) for ids in turn if ids]
    return Source(made, lambda epoch: in_turn, whole=True, generated=True, known_length=False, cuts_batches=True)


@source
def iterable(chance, rows, width):
    class Turning:
        def __init__(self):
            self.for_images, self.for_masks = np.random.default_rng(3), np.random.default_rng(3)

        def set_epoch(self, epoch):
            self.told = epoch

        def __iter__(self):
            buffer = np.empty(width, "i4")
            for row in np.roll(range(rows), self.told).tolist():
                buffer[:] = pixels(row, width)
                twins = [self.for_images.random(), self.for_masks.random()]
                yield {"id": row, "x": buffer, "text": f"{row:06}", "told": self.told, "twins": twins}

    class Sized(Turning):
        def __len__(self):
            return rows

    def items(epoch):
        return np.roll(range(rows), epoch)[:, None].tolist()

    sized = chance.random() < 0.5
    return Source(shmfeed.samples(Sized() if sized else Turning()), items, generated=True, known_length=sized)


@source
def iterable_of_a_loader(chance, rows, width):
    size, sized = chance.randint(2, 20), chance.random() < 0.5
    samples = [fields_of(row, width) for row in range(rows)]
    made = as_a_dataloader_batches(samples if sized else lambda: samples, size, workers=0, drop_last=False)
    items = [list(range(low, min(low + size, rows))) for low in range(0, rows, size)]
    options = {"batch_size": None}
    return Source(made, lambda epoch: items, generated=True, known_length=sized, cuts_batches=True, options=options)


@source
def endless_generator(chance, rows, width):
    steps, shards = 6 * chance.randint(1, 3), chance.choice([1, 3, 35])

    def ids_of(item):
        return [2 * item, 2 * item + 1]

    def generate(shard):
        for item in count(shard, shards):
            yield rich_fields_of(ids_of(item), width)

    def items(epoch):
        return list(map(ids_of, islice(count(epoch * steps), steps)))

    made = shmfeed.generator(generate, shards=range(shards), steps=steps)
    return Source(made, items, whole=True, generated=True, endless=True, options={"batch_size": None})


class Sentence(NamedTuple):
    fields: dict
    tokens: np.ndarray
    labels: np.ndarray


PADS = {"tokens": 1, "labels": -100}


def tokens_of(ids):
    """Their number follows from the id."""
    first = int(np.ravel(ids)[0])
    return np.arange(first % 4 + 1) + first + 2


def with_tokens(form, before, fields):
    fields = before(fields) if before else fields
    ragged = {"tokens": tokens_of(fields["id"]), "labels": -tokens_of(fields["id"])}
    return Sentence(fields, **ragged) if form is Sentence else fields | ragged


def on_fields(function, fields, tokens, labels):
    return Sentence(function(fields), tokens, labels)


def collate(samples):
    """Its list has an array for each sample. It then spoils the samples, which no later batch may show."""
    types = {"text": object, "huge": "u8"}
    batch = {key: np.array([each[key] for each in samples], types.get(key)) for key in sorted(samples[0])}
    for sample in samples:
        sample["x"][...] = -1
    return batch | {"listed": [tokens_of(ids) for ids in batch["id"]]}


def choose_form(chance, maps):
    """The type of a batch, and the maps with the options that make it."""
    form, before, after = chance.choice([dict, Sentence]), maps.get("map_sample"), maps.get("map_batch")
    match chance.choice(["stacked", "stacked", "padded", "padded", "collated"]):
        case "padded":
            pad = chance.choice([PADS, Sentence(0, **PADS)]) if form is Sentence else PADS
            after = partial(on_fields, after) if after and form is Sentence else after
            return form, {"map_sample": partial(with_tokens, form, before), "map_batch": after, "pad": pad}
        case "collated":
            return dict, maps | {"collate": collate}
    return dict, maps


@dataclass
class Case:
    pipeline: shmfeed.Pipeline
    made: Source
    width: int
    #: For an epoch, the ids at each position: of one row, or of one whole batch.
    positions: Callable[[int], list[list[int]]]
    #: Whether they come in just that order.
    ordered: bool
    #: What the maps add to `x`.
    added: int
    #: For an epoch, the ids at each index of the pipeline's source. None where a batch's rows have no index.
    indexed: Callable[[int], list[list[int]]] | None
    form: type

    @property
    def cuts_batches(self):
        return self.made.cuts_batches or self.pipeline.lists_batches

    def opened(self, batch):
        """Its arrays, in one dict."""
        assert type(batch) is self.form
        if self.form is Sentence:
            return batch.fields | {"tokens": batch.tokens, "labels": batch.labels}
        if self.pipeline.collate:
            assert type(batch["listed"]) is list
            return dict(enumerate(batch.pop("listed"))) | batch
        return batch

    def check_tokens(self, batch):
        tokens = [tokens_of(ids).tolist() for ids in batch["id"]]
        if self.pipeline.collate:
            assert [values.tolist() for key, values in batch.items() if isinstance(key, int)] == tokens
        if self.pipeline.pad:
            width = max(map(len, tokens))
            for key, sign in {"tokens": 1, "labels": -1}.items():
                expected = [[sign * token for token in row] + [PADS[key]] * (width - len(row)) for row in tokens]
                assert batch[key].tolist() == expected

    def check_fields(self, batch, epoch):
        self.check_tokens(batch)
        ids = batch["id"]
        for key, expected in {"epoch": epoch, "told": epoch, "sum_of_told": sum(range(epoch + 1))}.items():
            assert key not in batch or (batch[key] == expected).all(), key
        np.testing.assert_array_equal(batch["x"], pixels(ids, self.width) + self.added)
        if "text" in batch:
            assert [int(text) for text in batch["text"]] == ids.tolist()
        if "huge" in batch:
            assert batch["huge"].tolist() == [HUGE + row if row % 3 else row for row in ids.tolist()]
        if "twins" in batch:
            np.testing.assert_array_equal(*batch["twins"].T)
        if "price" in batch:
            np.testing.assert_array_equal(batch["price"], ids % 9 + 1.25)
        if ids.ndim == 2:
            assert (np.diff(ids) == 1).all()


def choose_rows(chance, made, rows):
    """The source after a random selection, and the first id of each of its samples."""
    everything, source = np.arange(rows), made.source
    match chance.choice(["all", "all", "slice", "mask", "indices", "sliding"]):
        case "slice":
            chosen = slice(chance.randrange(3), None, chance.randint(1, 2))
        case "mask":
            chosen = np.array([chance.random() < 0.7 for _ in everything]) | (everything < 6)
        case "indices":
            chosen = chance.choices(range(rows), k=rows)
        case "sliding" if source.kind in ("arrays", "table+arrays"):
            return source.sliding(3, 2, across_files=True), everything[:-2:2]
        case _:
            return source, everything
    return source[chosen], everything[chosen]


def choose_order(chance, rows):
    """The options of an `order` that repeats rows, and lists either those or batches of uneven sizes."""

    def of_rows(epoch, rng):
        return (np.arange(rows + 3) * 5 + epoch) % rows

    def of_batches(epoch, rng):
        return [of_rows(epoch, rng)[places].tolist() for places in batches]

    batches = pieces(chance, rows + 3)
    orders = [{"order": of_rows}, {"order": of_batches, "batch_size": None}, {"order": of_batches, "batch_size": None}]
    return {"shuffle": None} | chance.choice(orders)


def add_one(fields):
    fields["x"] += 1
    return fields


def draw_noise(fields):
    return fields | {"noise": np.random.random() + shmfeed.rng().random()}


def note_epoch(fields):
    return fields | {"epoch": np.full_like(fields["id"], shmfeed.epoch())}


def random_case(chance):
    """It writes its files to the working folder."""
    rows, width = chance.choice([17, 40, 96, 250]), chance.choice([1, 5, 700, 9000])
    made = chance.choice(SOURCES)(chance, rows, width)
    batch_size = None if made.whole and chance.random() < 0.4 else chance.choice([1, 3, 8, 16])
    options = {"batch_size": batch_size, "seed": chance.randrange(3), "drop_last": chance.random() < 0.25}
    options |= made.options | {"shuffle": not made.generated and chance.random() < 0.65}
    source, items = made.source, made.items
    if made.selectable:
        source, ids = choose_rows(chance, made, rows)
        listed = chance.random() < 0.4
        if listed:
            options |= choose_order(chance, len(ids))

        def items(epoch):
            chosen = options["order"](epoch, None) if listed else range(len(ids))
            return [np.ravel(ids[entry]).tolist() for entry in chosen]

    if not options["shuffle"]:
        options["shuffle_window"] = None
    choices = [{}, {}, {"map_batch": add_one}, {"map_sample": add_one}, {"map_sample": draw_noise}]
    choices += [{"map_batch": note_epoch}, {"map_batch" if made.endless else "map_sample": note_epoch}]
    maps = chance.choice(choices)

    def indexed(epoch):
        return ids[:, None].tolist() if made.selectable else items(epoch)

    def positions(epoch):
        return items(epoch) if options["batch_size"] is None else [[row] for ids in items(epoch) for row in ids]

    options["drop_last"] &= len(positions(0)) >= (options["batch_size"] or 1)
    ordered = not options["shuffle"] and not (made.mixes_itself and options["batch_size"])
    form, batching = choose_form(chance, maps)
    pipeline = shmfeed.Pipeline(source, **options, **batching)
    has_indices = made.selectable or (options["batch_size"] is None and not made.generated)
    added = int(add_one in maps.values())
    return Case(pipeline, made, width, positions, ordered, added, indexed if has_indices else None, form)
