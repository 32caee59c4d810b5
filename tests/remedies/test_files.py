"""The remedies for files, arrays and the choice of rows. Those for a table's doubts are in test_table_guesses.py."""

import gzip
from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image
from remedies.following import each, follow, plus, read, reading, written

from shmfeed import arrays, files, images, rows, samples, table
from shmfeed.formats.tables import convert, process

GRID = np.arange(6).reshape(3, 2)
SQUARE = np.arange(4).reshape(2, 2)
TEXTS = {
    "ab.csv": "a,b\n1,2\n",
    "ba.csv": "b,a\n4,3\n",
    "ac.csv": "a,c\n5,6\n",
    "aa.csv": "a,a\n1,2\n",
    "words.csv": "a,b\n1,x\n2,y\n",
    "short.csv": "a,b\n1,2\n3\n5,6\n7,8\n",
    "unnamed.csv": "a,b,\n" + "1,2,\n" * 1500 + "1,2,3\n",
    "either.csv": "a,b;c\n1,2;3\n",
    "doubt.csv": "x,?\ny,1\nz,2\n",
    "unit.csv": "a,b\n1,0\n2,0\n3,0\n4,0\nnone given,0\n",
    "titled.csv": "x,y,z\n1,2\n3,4\n5,6\n",
    "lines.jsonl": '{"a": 1}\n{"a": 2}\n',
}
GREYS = {"pets/cat/0.png": 10, "pets/dog/1.png": 20, "pets/loose.png": 30, "left/a.png": 1, "left/b.png": 2}
GREYS |= {"right/a.png": 3, "numbered/2.png": 2, "numbered/10.png": 10, "broken/a.png": 7}


def write_netcdf():
    with netCDF4.Dataset("odd.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("ids", "i8", ("time",), fill_value=-1)[:2] = [2**53 + 1, 5]
        file.createVariable("plain_ids", "i8", ("time",))[:2] = [2**53 + 1, 5]
        file.createVariable("counts", "i2", ("time",))[:1] = 5
        file.createVariable("marked_counts", "i2", ("time",), fill_value=-1)[:1] = 5
        for name, limit in {"unclear": 100.0, "clear": np.int16(100)}.items():
            variable = file.createVariable(name, "i2", ("time",))
            variable[:2] = [100, 102]
            variable.setncatts({"scale_factor": 0.5, "valid_max": limit})
        ragged = file.createVariable("packed", file.createVLType("i2", "list"), ("time",))
        ragged[0], ragged[1] = np.int16([2]), np.int16([4])
        ragged.scale_factor = 0.5


def with_netcdf4(key):
    def load(path):
        with netCDF4.Dataset(path) as file:
            return np.ma.filled(np.ma.hstack([file[key][row] for row in range(2)]), 0)

    return lambda: read(files("odd.nc", load))[0]


def zero_where_missing(key):
    return lambda: np.nan_to_num(rows_of(arrays, "odd.nc", key)())


@pytest.fixture(scope="module", autouse=True)
def _files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("remedies"))
        # A process for each table would take most of the time.
        patch.setattr(process, "run", convert.convert)
        for name, text in TEXTS.items():
            Path(name).write_text(text)
        for name in "zipped.csv", "zipped.csv.gz":
            Path(name).write_bytes(gzip.compress(b"a,b\n1,2\n"))
        Path("latin.csv").write_text("a,b\ncafé,1\n", "cp1252")
        Path("wide.csv").write_text("a,b\n1,2\n", "utf-16-le")
        pd.DataFrame({"a": [1, 2], "lists": [[1], [2, 3]], "records": [{"x": 1}] * 2}).to_parquet("odd.parquet")
        for name, grey in GREYS.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), grey).save(name)
        Path("broken/b.png").write_bytes(Path("broken/a.png").read_bytes()[:45])
        for name, values in {"grid": GRID, "s1": [1], "s[1]": [2], "objects": np.array([{"a": [1, 2]}])}.items():
            np.save(name, values)
        scipy.io.savemat("square.mat", {"x": SQUARE})
        scipy.io.savemat("cells.mat", {"grid": GRID.astype(object), "column": GRID[:, :1].astype(object)})
        with h5py.File("data.h5", "w") as file:
            file.update(x=GRID, y=[7, 8, 9], longer=[1, 2, 3, 4], scalar=1)
            records = file.create_dataset("records", (1,), [("id", "i4"), ("tokens", h5py.vlen_dtype("i4"))])
            records[0] = (5, np.int32([1, 2]))
            file.create_dataset("twos", (1, 2), h5py.vlen_dtype("i4"))[0] = [np.int32([1]), np.int32([2, 3])]
            file["references"] = np.array([file["y"].ref], h5py.ref_dtype)
            file["points"] = np.array([([1, 2],), ([3, 4],)], [("xy", "i4", 2)])
        write_netcdf()
        yield


def rows_of(make, *arguments, **options):
    """A call that makes the source, and gives all its rows as one batch."""
    return lambda **more: read(make(*arguments, **options | more), 2000)[0]


def greys(folder, **options):
    return images(folder, size=(1, 1), mode="grey", **options)


def flat(make, *arguments, **options):
    """As `rows_of`, with a single number for each row of each field."""
    return lambda **more: np.squeeze([np.ravel(field) for field in rows_of(make, *arguments, **options)(**more)])


def saved_as_parquet(frame):
    frame.to_parquet("saved.parquet")
    return rows_of(table, "saved.parquet", "a")()


def changed_memmap():
    mapped = np.load("grid.npy", mmap_mode="c")
    mapped += 1
    return mapped


CASES = {
    "several arrays": [rows_of(arrays, "data.h5"), ("keys must say which", rows_of(arrays, "data.h5", "x"), GRID)],
    "a key for a .npy file": [rows_of(arrays, "grid.npy", "x"), ("Leave keys out", rows_of(arrays, "grid.npy"), GRID)],
    "a scalar": [rows_of(arrays, "data.h5", "scalar"), ("with a sample axis", rows_of(arrays, "data.h5", "x"), GRID)],
    "an absent axis": [
        rows_of(arrays, "grid.npy", axis=2),
        ("Choose another", rows_of(arrays, "grid.npy", axis=1), GRID.T),
    ],
    "MATLAB's axes": [
        rows_of(arrays, "square.mat"),
        ("Give … if samples are rows", plus(rows_of(arrays, "square.mat")), SQUARE),
        ("rows, … if they are along the last", plus(rows_of(arrays, "square.mat")), SQUARE.T),
        ("one axis for each key", rows_of(arrays, "square.mat", ("x", "x"), axis=(0, 1)), [SQUARE, SQUARE.T]),
    ],
    "fields of unequal lengths": [
        rows_of(arrays, "data.h5", ("y", "longer")),
        (
            "slice the longer",
            lambda: read((arrays("data.h5", "y"), arrays("data.h5", "longer")[:3]), 3),
            [[[7, 8, 9], [1, 2, 3]]],
        ),
    ],
    "records of variable length": [
        rows_of(arrays, "data.h5", "records"),
        (
            "adding to its key: …, ….\n",
            lambda *fields: rows_of(arrays, "data.h5", tuple(f"records{field}" for field in fields))(),
            [[5], [[1, 2]]],
        ),
    ],
    "several sequences in a row": [
        rows_of(arrays, "data.h5", "twos"),
        ("with shmfeed.samples", lambda: read(samples(h5py.File("data.h5")["twos"]), 1), [[[[1]], [[2, 3]]]]),
    ],
    "references": [
        rows_of(arrays, "data.h5", "references"),
        ("those datasets", rows_of(arrays, "data.h5", "y"), [7, 8, 9]),
    ],
    "an axis inside a field": [
        rows_of(arrays, "data.h5", "points/xy", axis=1),
        ("Use an axis of", rows_of(arrays, "data.h5", "points/xy", axis=0), [[1, 2], [3, 4]]),
    ],
    "a grid of cells": [
        rows_of(arrays, "cells.mat", "grid", axis=0),
        ("each column as a variable of its own", flat(arrays, "cells.mat", "column"), [0, 2, 4]),
    ],
    "large ids with a fill value": [
        rows_of(arrays, "odd.nc", "ids"),
        ("without _FillValue", rows_of(arrays, "odd.nc", "plain_ids"), [2**53 + 1, 5]),
        ("or use shmfeed.files", with_netcdf4("ids"), [2**53 + 1, 5]),
    ],
    "rows that were never written": [
        rows_of(arrays, "odd.nc", "counts"),
        ("Slice the source", rows_of(lambda: arrays("odd.nc", "counts")[:1]), [5]),
        ("add a _FillValue", zero_where_missing("marked_counts"), [5, 0]),
    ],
    "a range in either units": [
        rows_of(arrays, "odd.nc", "unclear"),
        ("the variable's own type", zero_where_missing("clear"), [50, 0]),
        ("with shmfeed.files", with_netcdf4("unclear"), [50, 0]),
    ],
    "packed rows of variable length": [
        rows_of(arrays, "odd.nc", "packed"),
        ("with shmfeed.files and netCDF4", with_netcdf4("packed"), [1, 2]),
    ],
    "pickled objects": [
        rows_of(arrays, "objects.npy"),
        ("load calls ….\n", lambda code: read(files("objects.npy", eval(f"lambda path: {code}[0]"))), [{"a": [1, 2]}]),
    ],
    "a table as arrays": [rows_of(arrays, "ab.csv"), ("shmfeed.table", rows_of(table, "ab.csv"), {"a": [1], "b": [2]})],
    "arrays as a table": [rows_of(table, "grid.npy"), ("with shmfeed.arrays", rows_of(arrays, "grid.npy"), GRID)],
    "an image as a table": [rows_of(table, "left/b.png"), ("with shmfeed.images", flat(greys, "left/b.png"), 2)],
    "JSON Lines as a table": [
        rows_of(table, "lines.jsonl"),
        (
            "Load it with …, and save it with to_parquet()",
            written(saved_as_parquet, pandas=pd, path="lines.jsonl"),
            [1, 2],
        ),
    ],
    "an h5py dataset": [
        lambda: rows(h5py.File("data.h5")["x"]),
        ("key: ….\n", written(partial(read, batch_size=3), path="data.h5", key="x"), [GRID]),
    ],
    "a DataFrame": [reading(pd.DataFrame(GRID), 3), ("to_numpy()", reading(pd.DataFrame(GRID).to_numpy(), 3), [GRID])],
    "a list of labels": [
        reading((GRID, [7, 8, 9]), 3),
        ("np.asarray for a list", reading((GRID, np.asarray([7, 8, 9])), 3), [[GRID, [7, 8, 9]]]),
    ],
    "a masked array": [
        reading(np.ma.masked_equal([1, 2], 2), 2),
        ("filled(VALUE)", reading(np.ma.masked_equal([1, 2], 2).filled(0), 2), [[1, 0]]),
    ],
    "a changed memmap": [
        lambda: read(changed_memmap(), 3),
        ("in map_batch", lambda: read(np.load("grid.npy", mmap_mode="c"), 3, map_batch=lambda x: x + 1), [GRID + 1]),
    ],
    "brackets in a pattern": [rows_of(arrays, "s[1]*.npy"), ("a list of paths", rows_of(arrays, ["s[1].npy"]), [2])],
    "keys that are no paths": [
        lambda: files([1, 2], abs),
        ("shmfeed.samples(keys) with map_sample", reading(samples([1, 2]), 2, map_sample=lambda key: -key), [[-1, -2]]),
    ],
    "indices as floats": [
        lambda: rows(GRID)[np.ones(1)],
        ("Use ….\n", lambda code: read(rows(GRID)[eval(f"np.ones(1){code}")], 1), [GRID[1:2]]),
    ],
    "indices as a column": [
        lambda: rows(GRID)[np.c_[[2, 0]]],
        ("use .ravel()", reading(rows(GRID)[np.c_[[2, 0]].ravel()], 2), [GRID[[2, 0]]]),
    ],
    "split after sliding": [
        lambda: rows(np.arange(5)).sliding(2).split(0.5),
        (
            "slide each part: …(...) and …(...)",
            lambda *parts: [read(eval(f"{part}(2)", {"source": rows(np.arange(5)), "cut": 3}), 9)[0] for part in parts],
            [[[0, 1], [1, 2]], [[3, 4]]],
        ),
    ],
    "sliding over two files": [
        lambda: arrays(["s1.npy", "s[1].npy"]).sliding(2),
        ("unless …. Use", plus(rows_of(lambda **more: arrays(["s1.npy", "s[1].npy"]).sliding(2, **more))), [[1, 2]]),
    ],
    "shards with other columns": [
        rows_of(table, ["ab.csv", "ac.csv"]),
        ("that they share in columns=", rows_of(table, ["ab.csv", "ac.csv"], columns="a"), [1, 5]),
    ],
    "shards in another order": [
        rows_of(table, ["ab.csv", "ba.csv"], 0),
        ("Give its name", rows_of(table, ["ab.csv", "ba.csv"], "a"), [1, 3]),
    ],
    "two columns of one name": [
        rows_of(table, "aa.csv", "a"),
        ("by position: these are ….\n", written(lambda places: rows_of(table, "aa.csv", places)()), [[1], [2]]),
    ],
    "text in a matrix": [
        rows_of(table, "words.csv", ["a", "b"]),
        ("separately, in a tuple", rows_of(table, "words.csv", (["a"], "b")), [[[1], [2]], ["x", "y"]]),
    ],
    "another encoding": [
        rows_of(table, "latin.csv", "a"),
        ('encoding=, such as "…"', lambda name: rows_of(table, "latin.csv", "a", encoding=name)(), ["café"]),
    ],
    "UTF-16 with no mark": [rows_of(table, "wide.csv"), ("pass ….\n", plus(rows_of(table, "wide.csv", "b")), [2])],
    "a short row": [
        rows_of(table, "short.csv"),
        ("give the Pipeline ….\n", plus(lambda **more: read(table("short.csv", "a"), 4, **more)), [[1, 5, 7]]),
    ],
    "a column with no name": [
        rows_of(table, "unnamed.csv"),
        ("Pass columns=", rows_of(table, "unnamed.csv", columns="b"), [2] * 1501),
    ],
    "two separators": [
        rows_of(table, "either.csv"),
        ("sep=','", rows_of(table, "either.csv", "a", sep=","), [1]),
        ("sep=';'", rows_of(table, "either.csv", "c", sep=";"), [3]),
    ],
    "a compressed table with a plain name": [
        rows_of(table, "zipped.csv"),
        ("end its name with ….\n", lambda end: rows_of(table, f"zipped.csv{end}", "b")(), [2]),
    ],
    "a title above the table": [
        rows_of(table, "titled.csv"),
        ("With either, … leaves out", plus(rows_of(table, "titled.csv", 0, header=False)), [1, 3, 5]),
        ("names the columns, pass …. If", plus(rows_of(table, "titled.csv", 0)), [3, 5]),
    ],
    "a header or data": [
        rows_of(table, "doubt.csv"),
        ("names the columns, pass …. If", plus(rows_of(table, "doubt.csv", 0)), ["y", "z"]),
        ("is data, pass …. With", plus(rows_of(table, "doubt.csv", 0)), ["x", "y", "z"]),
    ],
    "a word among numbers": [
        rows_of(table, "unit.csv", "a"),
        (
            "Pass … only if",
            lambda option: np.nan_to_num(plus(rows_of(table, "unit.csv", "a"))(option)),
            [1, 2, 3, 4, 0],
        ),
        ("no value, or … to keep", plus(rows_of(table, "unit.csv", "a")), [*"1234", "none given"]),
    ],
    "lists of unequal lengths": [
        rows_of(table, "odd.parquet", ("a", "lists")),
        ("leave the column out", rows_of(table, "odd.parquet", "a"), [1, 2]),
    ],
    "a column of records": [
        rows_of(table, "odd.parquet", ("a", "records")),
        ("Name the other columns in columns=", rows_of(table, "odd.parquet", columns="a"), [1, 2]),
    ],
    "an image outside the classes": [
        flat(greys, "pets"),
        ("name the classes to read", flat(greys, "pets", classes=["cat", "dog"]), [[10, 20], [0, 1]]),
        ("or pass … for all images", plus(flat(greys, "pets")), [10, 20, 30]),
    ],
    "a folder that is no class": [
        flat(greys, ["pets/cat/0.png", "pets/dog/1.png"], classes=["cat"]),
        ("Add it", flat(greys, ["pets/cat/0.png", "pets/dog/1.png"], classes=["dog", "cat"]), [[10, 20], [1, 0]]),
        ("leave it out", flat(greys, ["pets/cat/0.png"], classes=["cat"]), [10, 0]),
    ],
    "a damaged image": [
        flat(greys, "broken"),
        ("give the Pipeline ….\n", lambda option: np.ravel(plus(reading(greys("broken"), 2))(option)), [7]),
    ],
    "an image with no partner": [
        lambda: rows((greys("left"), greys("right"))),
        ("lists of the pairs there are", flat(lambda: (greys(["left/a.png"]), greys(["right/a.png"]))), [1, 3]),
    ],
    "files that sort in two ways": [
        lambda: rows((greys("numbered"), np.arange(2))),
        (
            "Pass a list of paths",
            flat(lambda: (greys(["numbered/10.png", "numbered/2.png"]), np.arange(2))),
            [[10, 2], [0, 1]],
        ),
    ],
}


@each(CASES)
def test_each_remedy_leads_to_the_values_in_the_file(case):
    follow(*case)
