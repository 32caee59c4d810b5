"""`collate`, `pad` for each field, listed batches, and the kinds of value that a batch may hold."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import os
import pickle
import threading
import time
import types
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
from PIL import Image
from same import assert_same
from support import run

import shmfeed
from shmfeed import UsageError, UserCodeError

Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    image: np.ndarray
    label: int

    def __post_init__(self):
        assert np.ndim(self.label) == 0


class Side(enum.Enum):
    LEFT = "left"


class Holder:
    def __init__(self, values):
        self.values, self.count = values, len(values)


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def epoch(source, batch_size=4, workers=2, **options):
    options.setdefault("shuffle", None if "order" in options else False)
    source = shmfeed.samples(source) if isinstance(source, list) else source
    with shmfeed.start(shmfeed.Pipeline(source, batch_size, **options), workers=workers) as feed:
        return list(feed)


def in_arena(arrays):
    maps = [each.addr for each in psutil.Process().memory_maps(grouped=False) if "shmfeed-arena" in each.path]
    spans = [range(*(int(end, 16) for end in addresses.split("-"))) for addresses in maps]
    assert spans
    return [any(array.ctypes.data in span for span in spans) for array in arrays]


def boxes(count):
    return np.arange(4 * count, dtype="f4").reshape(count, 4)


# ---- collate


def test_collate_gets_samples_as_they_were_returned_and_its_fields_may_differ_in_length():
    def collate(samples):
        assert type(samples) is list and all(type(sample) is Pair and type(sample.label) is list for sample in samples)
        return np.concatenate([sample.image for sample in samples]), [sample.label for sample in samples]

    got = epoch([Pair(boxes(i % 3), [i] * i) for i in range(6)], collate=collate)
    assert [(len(rows), labels) for rows, labels in got] == [(3, [[], [1], [2, 2], [3] * 3]), (3, [[4] * 4, [5] * 5])]


def test_every_kind_of_value_arrives_as_it_was():
    palette = Image.fromarray(np.arange(48, dtype="u1").reshape(4, 4, 3)).quantize(4)
    frame = pd.DataFrame({"a": [1, 2**60 + 1], "b": ["x", None], "c": pd.array([1, None], "Int64")}, index=["p", "q"])
    values = [
        *(None, True, 3, 2**70, -1.5, 2j, "é", "\udc80", b"\0a\0", bytearray(b"b"), [], (), {}, [1, "a", None]),
        *(np.float32(2), np.str_("s"), np.array(1), np.zeros((0, 4)), np.array(["a", "bc"]), np.arange(9)[::-2]),
        *(np.array([1, "a"], object), np.array([(1, 2.0)], "i2,f8"), np.arange(3).astype(">u2"), np.datetime64("2020")),
        *({1: [boxes(1)], (2, 3): None}, collections.OrderedDict(b=1, a=boxes(2)), collections.Counter("aab")),
        *(collections.defaultdict(list, a=[1]), collections.UserDict(a=boxes(1)), Dotted(a=boxes(1)), {1, 2}),
        *(Pair(boxes(1), 2), Holder([boxes(1), boxes(3)]), Side.LEFT, types.SimpleNamespace(a=1), range(1, 9, 2)),
        *(Path("a/b.png"), datetime.datetime(2020, 1, 2, 3), decimal.Decimal("1.10"), uuid.UUID(int=5), slice(1, 2)),
        *(palette, Image.new("I;16", (2, 3), 300), frame, frame.iloc[0], frame["c"], pd.Timestamp("2020-01-02")),
    ]
    (got,) = epoch(np.arange(2), collate=lambda _: values)
    assert_same(got, values)
    dotted = next(value for value in got if type(value) is Dotted)
    assert dotted.a is dotted["a"]


def test_objects_of_libraries_and_frozen_dataclasses_keep_their_methods():
    matrix, masked = scipy.sparse.csr_array(np.eye(3)), np.ma.array([1, 2], mask=[0, 1])
    ((got_matrix, got_masked, example),) = epoch(np.arange(2), collate=lambda _: (matrix, masked, Example(boxes(1), 2)))
    assert (got_matrix @ np.arange(3)).tolist() == [0, 1, 2]
    assert got_masked.tolist() == [1, None]
    assert (type(example), example.label) == (Example, 2)


@pytest.mark.parametrize("kind", ["arrays", "samples", "batches", "generator"])
def test_collate_list_delivers_the_samples_of_any_source(kind):
    whole = [(np.arange(5) + start, np.arange(5) - start) for start in (0, 5)]
    source = {
        "arrays": tuple(map(np.concatenate, zip(*whole, strict=True))),
        "samples": shmfeed.samples([row for batch in whole for row in zip(*batch, strict=True)]),
        "batches": shmfeed.batches(whole),
        "generator": shmfeed.generator(lambda: iter(whole)),
    }[kind]
    got = epoch(source, collate=list, map_sample=lambda x, y: {"x": int(x), "y": [int(y)]})
    expected = [{"x": x, "y": [x if x < 5 else x - 10]} for x in range(10)]
    assert got == [expected[:4], expected[4:8], expected[8:]]


def test_long_lists_of_arrays_lie_in_the_arena_and_nothing_is_unpickled(monkeypatch):
    pipeline = shmfeed.Pipeline(np.arange(2), 1, shuffle=False, collate=lambda _: [boxes(n % 50) for n in range(6000)])
    with shmfeed.start(pipeline, workers=1) as feed:
        for name in ("loads", "load", "Unpickler"):
            monkeypatch.delattr(pickle, name)
        batch = next(iter(feed))
        monkeypatch.undo()
        assert [len(array) for array in batch] == [n % 50 for n in range(6000)]
        assert all(in_arena([array for array in batch if array.size]))


def test_keeping_the_labels_of_collated_batches_keeps_no_images():
    def collate(rows):
        return [np.zeros((4, 1 << 18), "u1"), np.array(rows)]

    with shmfeed.start(shmfeed.Pipeline(np.arange(80), 4, shuffle=False, collate=collate), workers=1) as feed:
        labels = [batch[1] for batch in feed]
        assert not any(in_arena(labels))
    assert np.concatenate(labels).tolist() == list(range(80))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_that_writes_to_its_samples_changes_no_later_epoch(workers):
    def collate(samples):
        for sample in samples:
            sample["ids"] += [0]
            sample["image"] *= 2
        return [sample.pop("label") for sample in samples], samples

    data = [{"ids": [i], "image": np.ones(2), "label": i} for i in range(4)]
    with shmfeed.start(
        shmfeed.Pipeline(shmfeed.samples(data), 4, shuffle=False, collate=collate), workers=workers
    ) as feed:
        first, second = list(feed), list(feed)
    assert_same(second, first)
    assert_same(first[0], ([0, 1, 2, 3], [{"ids": [i, 0], "image": np.full(2, 2.0)} for i in range(4)]))


def test_collate_is_seeded_and_comes_before_map_batch():
    def make(workers):
        options = {
            "collate": lambda rows: (rows, np.random.random()),
            "map_batch": lambda rows, draw: [sum(rows), draw],
        }
        return epoch(np.arange(8), workers=workers, **options)

    got = make(2)
    assert got == make(0) and [total for total, _ in got] == [6, 22] and got[0][1] != got[1][1]


def test_a_batch_is_loaded_by_getitems_where_there_is_a_collate():
    class Table:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return index

        def __getitems__(self, indices):
            return {"column": indices}

    assert epoch(shmfeed.samples(Table())[1::2], 3, collate=dict) == [{"column": [1, 3, 5]}, {"column": [7]}]


def fail_late(rows):
    return rows[9] if 5 in rows else rows


@pytest.mark.parametrize(
    ("collate", "words"),
    [
        (fail_late, "IndexError"),
        (lambda rows: {"meta": [0, threading.Lock() if 5 in rows else 1]}, r"field \['meta'\]\[1\] is a lock"),
        (lambda rows: (rows, (lambda: 0) if 5 in rows else 1), r"field \[1\] is a function"),
        (lambda rows: None if 5 in rows else rows, "returned None"),
    ],
)
def test_a_bad_collate_names_the_rows_and_the_field(collate, words):
    with pytest.raises(UserCodeError, match=rf"collate failed on .*rows 4, 5, 6, 7 of the source.*{words}"):
        epoch(np.arange(8), collate=collate)
    assert len(epoch(np.arange(8), collate=collate, on_error="skip")) == 1


def test_a_value_that_holds_itself_is_refused():
    def collate(rows):
        rows.append(rows)
        return rows

    with pytest.raises(UserCodeError, match="refers to itself"):
        epoch(np.arange(8), collate=collate)


# ---- Values in stacked batches


@pytest.mark.parametrize("options", [{}, {"map_batch": lambda *batch: batch[0] if len(batch) == 1 else Pair(*batch)}])
@pytest.mark.parametrize("kind", [Pair, Example])
def test_namedtuples_and_dataclasses_arrive_as_their_own_class(kind, options):
    (batch,) = epoch([kind(np.zeros(2), i) for i in range(4)], **options)
    assert (type(batch), batch.image.shape, batch.label.tolist()) == (kind, (4, 2), [0, 1, 2, 3])


def test_classes_of_one_name_are_told_apart():
    for kind in [dataclasses.make_dataclass("Same", ["a"]) for _ in range(2)]:
        assert type(epoch([kind(1)])[0]) is kind


def test_a_client_without_the_class_gets_the_same_fields():
    data = [(Pair(1, 2), Example(np.zeros(1), 3))]
    with shmfeed.start(shmfeed.Pipeline(shmfeed.samples(data), 1, shuffle=False), workers=1, name="classes"):
        printed = run("""
            import shmfeed
            pair, example = next(iter(shmfeed.connect("classes")))
            print(type(pair).__name__, pair.label, type(example).__name__, example.label)
        """)
    assert printed == "Pair [2] Example [3]\n"


def test_none_and_paths_are_values():
    data = [{"path": Path(f"{i}.png"), "note": "n" if i else None, "age": i or None, "gap": None} for i in range(3)]
    (batch,) = epoch(data)
    assert {key: field.tolist() for key, field in batch.items()} == {key: [row[key] for row in data] for key in data[0]}
    x, y, weights = epoch(shmfeed.batches([(np.arange(3), np.arange(3), None)] * 2))[0]
    assert (x.tolist(), y.tolist(), weights) == ([0, 1, 2, 0], [0, 1, 2, 0], None)


def test_a_pandas_row_of_text_and_numbers_becomes_a_dict():
    frame = pd.DataFrame(
        {"name": ["a", "b"], "id": [2**60 + 1, 2], "day": pd.to_datetime(["2020-01-01", "2021-01-01"])}
    )
    (batch,) = epoch(shmfeed.samples(frame))
    assert {key: field.tolist() for key, field in batch.items() if key != "day"} == {
        "name": ["a", "b"],
        "id": [2**60 + 1, 2],
    }
    assert (batch["day"] == frame["day"].to_numpy()).all()


def test_text_keeps_its_value_as_an_enum_and_beside_a_gap():
    Animal = enum.Enum("Animal", {"CAT": "cat", "DOG": "dog"}, type=str)
    assert epoch(list(Animal), workers=0)[0].tolist() == ["cat", "dog"]
    assert str(epoch(["cat", float("nan")], workers=0)[0].tolist()) == "['cat', nan]"


def test_a_generator_that_each_process_makes_anew_is_seeded():
    class Masking:
        process = None

        def __call__(self, rows):
            if self.process != os.getpid():
                self.process, self.rng = os.getpid(), np.random.default_rng(3)
            time.sleep(0.005)
            return self.rng.random()

    draws = epoch(np.arange(40), 2, collate=Masking())
    assert len(set(draws)) == 20 and draws == epoch(np.arange(40), 2, workers=0, collate=Masking())


def test_images_and_empty_targets_are_stacked():
    picture = Image.new("RGB", (3, 2), (1, 2, 3))
    data = [(picture, {"boxes": [[1, 2, 3, 4]] * count, "labels": np.array([7] * count)}, {}) for count in (0, 2, 0)]
    ((images, target, nothing),) = epoch(data, pad=-1)
    assert (images.shape, nothing, target["boxes"].shape) == ((3, 2, 3, 3), {}, (3, 2, 4))
    assert_same(target["labels"], np.array([[-1, -1], [7, 7], [-1, -1]]))


# ---- pad

TOKENS = [{"ids": [7] * n, "more": (np.ones(n), [5] * n), "index": n} for n in (1, 2)]


@pytest.mark.parametrize(("more", "filled"), [((0.5, -100), [0.5, -100]), (3, [3, 3])])
@pytest.mark.parametrize("kind", ["samples", "recut", "map_batch"])
def test_each_field_has_its_own_pad(kind, more, filled):
    def lists(rows):
        return {"ids": [[7] * n for n in rows], "more": ([[1.0] * n for n in rows], [[5] * n for n in rows])}

    source, options = {
        "samples": (TOKENS, {}),
        "recut": (shmfeed.batches([lists([1]), lists([2])]), {}),
        "map_batch": (np.array([1, 2]), {"map_batch": lists}),
    }[kind]
    (batch,) = epoch(source, pad={"ids": 1, "more": more}, **options)
    assert [batch["ids"][0, 1], *(field[0, 1] for field in batch["more"])] == [1, *filled]


def test_a_namedtuple_takes_its_pad_by_place_or_by_name():
    for pad in ((0, 9), {"image": 0, "label": 9}, Pair(0, 9)):
        assert epoch([Pair([1] * n, [2] * n) for n in (1, 2)], workers=0, pad=pad)[0].label.tolist() == [[2, 9], [2, 2]]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("source", "pad", "error", "words"),
    [
        (TOKENS, {"ids": 1}, UserCodeError, r"field \['more'\]\[0\] is ragged.*Give pad an entry"),
        (TOKENS, {"ids": 1, "more": 0, "lables": 0}, UsageError, r"pad\['lables'\] names no field.*'ids'"),
        (TOKENS, {"ids": 1, "more": (0, 0, 0)}, UsageError, r"pad\['more'\]\[2\] names no field"),
        (np.arange(4), {"ids": 0}, UsageError, r"pad\['ids'\] names no field"),
        (TOKENS, {}, UsageError, "pad is the value"),
        (TOKENS, {"ids": np.zeros(2)}, UsageError, "pad is the value"),
    ],
)
def test_a_pad_that_does_not_fit_the_samples_is_an_error(source, pad, error, words, on_error):
    with pytest.raises(error, match=words):
        epoch(source, workers=0, pad=pad, on_error=on_error)


def test_pad_beside_collate_is_refused():
    with pytest.raises(UsageError, match="pad would have no effect"):
        shmfeed.Pipeline(np.arange(4), 2, shuffle=False, pad=0, collate=list)


# ---- Listed batches


def uneven(epoch, rng):
    return np.split(rng.permutation(40), [3, 10, 12 + epoch, 25])


@pytest.mark.parametrize("options", [{}, {"collate": np.array}, {"map_sample": lambda row: row}])
def test_order_lists_the_batches_and_resumes_among_them(options):
    pipeline = shmfeed.Pipeline(np.arange(40), order=uneven, **options)
    with shmfeed.start(pipeline, workers=2) as feed:
        assert len(feed) == 5
        for number in range(3):
            got = [batch.tolist() for batch in feed]
            assert list(map(len, got)) == [3, 7, 2 + number, 13 - number, 15]
            assert got == [pipeline.indices(number, step).tolist() for step in range(5)]
            assert sorted(row for batch in got for row in batch) == list(range(40))
        batches = iter(feed)
        next(batches), next(batches)
        saved, rest = json.dumps(feed.state_dict()), list(batches)
    with shmfeed.start(pipeline, workers=0) as feed:
        feed.load_state_dict(json.loads(saved))
        assert_same(list(feed), rest)


@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_listed_batches_give_ranks_equal_steps_and_every_row_once(world_size):
    pipeline, shares = shmfeed.Pipeline(np.arange(40), order=uneven), []
    for rank in range(world_size):
        with shmfeed.start(pipeline, workers=0, rank=rank, world_size=world_size) as feed:
            shares.append(list(feed.epoch(1)))
        assert_same(shares[-1][-1], pipeline.indices(1, len(shares[-1]) - 1, rank=rank, world_size=world_size))
    assert {len(share) for share in shares} == {-(-5 // world_size)}
    assert sorted(np.concatenate([batch for share in shares for batch in share])) == list(range(40))


def test_a_batch_sampler_may_fill_one_list_again_and_again():
    def order(epoch, rng):
        batch = []
        for start in (0, 2):
            batch[:] = start, start + 1
            yield batch

    assert [batch.tolist() for batch in epoch(np.arange(4), None, order=order)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("batch_size", "order", "words"),
    [
        (None, lambda epoch, rng: [0, 1], "a list of indices for each batch"),
        (None, lambda epoch, rng: [[0], []], "batch 1 has no rows"),
        (None, lambda epoch, rng: [[0], [4]], "out of range"),
        (None, lambda epoch, rng: np.ones((1, 4), bool), "not by a mask"),
        (None, lambda epoch, rng: [[0]] * (epoch + 1), "1 batches in epoch 0, but 2 in epoch 1"),
        (2, lambda epoch, rng: [[0], [1]], "leave batch_size out"),
    ],
)
def test_bad_lists_of_batches_are_refused(batch_size, order, words):
    pipeline = shmfeed.Pipeline(np.arange(4), batch_size, order=order)
    with pytest.raises(UserCodeError, match=words), shmfeed.start(pipeline, workers=0) as feed:
        list(feed), list(feed)
