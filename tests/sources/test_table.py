import datetime
import decimal
import gzip
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import shmfeed
from shmfeed import nest
from shmfeed.errors import DataError, UsageError
from shmfeed.sources.table import table


def read(source):
    source = pickle.loads(pickle.dumps(source))
    return nest.unflatten(source.structure, [column.read(np.arange(len(source))) for column in source.columns])


def lists(source):
    return nest.map_leaves(np.ndarray.tolist, read(source))


@pytest.fixture
def write(tmp_path):
    def write(content, name="t.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_corpus_tables_equal_what_pandas_reads(corpus):
    paths = sorted((corpus / "csv").iterdir())
    assert len(paths) >= 2
    for path in paths:
        frame = pd.read_csv(path, sep=None, engine="python")
        written = pd.read_csv(path, sep=None, engine="python", dtype=str, keep_default_na=False)
        ours = read(table(path))
        assert list(ours) == list(frame)
        for name, values in ours.items():
            if pd.api.types.is_numeric_dtype(frame[name]):
                assert values.dtype == frame[name].dtype
                np.testing.assert_allclose(values, frame[name], rtol=1e-15)
            else:
                assert values.tolist() == written[name].tolist()


CLEAN = "id,city,price\n1,Köln,1234.5\n2,Oslo,-0.25\n3,Lyon,7\n"
EXPECTED = {"id": [1, 2, 3], "city": ["Köln", "Oslo", "Lyon"], "price": [1234.5, -0.25, 7]}
SPELLINGS = {
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "excel.csv": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "thousands.csv": "id;city;price\n1;Köln;1.234,5\n2;Oslo;\u22120,25\n+3;Lyon;7",
    "quoted.csv": '"id","city","price"\n"1","Köln","1,234.5"\n"2","Oslo","-0.25"\n"3","Lyon","7"\n',
    "spaced.csv": CLEAN.replace(",", ", "),
    "title.csv": "Sales, by city\n\n" + CLEAN,
    "padded_title.csv": "Sales,,\n,,\n" + CLEAN,
    "empty_rows.csv": CLEAN.replace("\n2", "\n\n,,\n  \n2") + ",,\n\n",
    "trailing.csv": CLEAN.replace("\n", ",,\n"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


def test_other_spellings_read_like_the_clean_file(write):
    paths = [write(content, name) for name, content in SPELLINGS.items()]
    ours = read(table(paths))
    assert [values.dtype for values in ours.values()] == [np.int64, object, np.float64]
    assert {name: values.tolist() for name, values in ours.items()} == {
        name: values * len(paths) for name, values in EXPECTED.items()
    }
    assert lists(table(paths, "price")) == EXPECTED["price"] * len(paths)


def test_columns_give_vectors_matrices_and_structures(write):
    ours = read(table(write(CLEAN), ({"x": ["price", "id"], "one": [0]}, "city", -1)))
    assert_array_equal(ours[0]["x"], np.array([[1234.5, 1], [-0.25, 2], [7, 3]]), strict=True)
    assert_array_equal(ours[0]["one"], np.array([[1], [2], [3]]), strict=True)
    assert (ours[1].tolist(), ours[2].tolist()) == (EXPECTED["city"], EXPECTED["price"])


def test_values_keep_their_types(write):
    path = write(
        "big,huge,gap,flag,zip,code,marked\n"
        "9007199254740993,18446744073709551615,1,true,007,0xff,-999\n"
        "-1,1,NA,FALSE,010,0x1,2\n"
    )
    ours = read(table(path, text="zip", missing=[-999]))
    assert_array_equal(ours["big"], np.array([2**53 + 1, -1]), strict=True)
    assert_array_equal(ours["huge"], np.array([2**64 - 1, 1], np.uint64), strict=True)
    assert_array_equal(ours["gap"], np.array([1, np.nan]), strict=True)
    assert_array_equal(ours["flag"], np.array([True, False]), strict=True)
    assert_array_equal(ours["marked"], np.array([np.nan, 2]), strict=True)
    assert (ours["zip"].tolist(), ours["code"].tolist()) == (["007", "010"], ["0xff", "0x1"])


@pytest.mark.parametrize(
    ("content", "cause", "options", "expected"),
    [
        ("1,2\n3,4\n", "Line 1.*header=False", {"header": False}, {"0": [1, 3], "1": [2, 4]}),
        ("a,b\nc,d\n", "header=True", {"columns": ("b",)}, (["d"],)),
        ("Title\nland,2020\nx,1\n", "Line 2.*header=1", {"header": 1}, {"land": ["x"], "2020": [1]}),
        ("x\n1,5\n2,25\n", "header=", {"header": True}, {"x": [1.5, 2.25]}),
        ("a,m;b\n1,5;2\n", "sep=';' or sep=','", {"sep": ";"}, {"a,m": [1.5], "b": [2]}),
        ("a;b\n1,234;2\n", "'1,234'.*decimal=", {"decimal": "."}, {"a": [1234], "b": [2]}),
        ("a;b\n1.234;2\n", "'1.234'.*decimal=", {"decimal": ","}, {"a": [1234], "b": [2]}),
        ("a\n1\n2\n?\n", r"line 4.*missing=\['\?'\]", {"text": ["a"]}, {"a": ["1", "2", "?"]}),
        ("a,a\n1,2\n", "2 columns named 'a'.*0, 1", {"columns": 1}, [2]),
        (CLEAN.encode("cp1252"), "encoding=", {"encoding": "cp1252"}, EXPECTED),
        (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}, EXPECTED),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(write, content, cause, options, expected):
    path = write(content)
    with pytest.raises(DataError, match=cause) as caught:
        table(path)
    assert str(path) in str(caught.value)
    assert lists(table(path, **options)) == expected


def test_a_type_that_changes_after_a_million_rows_is_read_right_or_named(write):
    rows = "a,b,c\n" + "1,,2\n" * 1_000_000
    ours = read(table(write(rows + "0.5,late,3\n")))
    assert (ours["a"].dtype, ours["a"].sum()) == (np.float64, 1_000_000.5)
    assert ours["b"][[0, -1]].tolist() == ["", "late"]
    assert (ours["c"].dtype, ours["c"].sum()) == (np.int64, 2_000_003)
    with pytest.raises(DataError, match=r"'c'.*line 1000002 .*'oops'"):
        table(write(rows + "1,,oops\n"), "c")


def test_one_long_text_costs_only_its_own_length(write):
    long = "é" * 1_300_000
    source = table(write(f'n,text\n0,"a ""b"",\nc"\n1,{long}\n' + "2,short\n" * 10_000), "text")
    assert source.columns[0].read(np.array([10_001, 1, 0])).tolist() == ["short", long, 'a "b",\nc']
    folder = os.path.dirname(source.columns[0].shards[0].records.path)
    assert sum(entry.stat().st_size for entry in os.scandir(folder)) < 3_000_000


@pytest.mark.parametrize(
    ("content", "columns", "error", "cause"),
    [
        ("", None, DataError, "is empty"),
        ("a,b\n", None, DataError, "no rows"),
        (b"PK\x03\x04\0\0", None, DataError, "zip archive"),
        (CLEAN, "prize", UsageError, "no column 'prize'.*'city'.*Did you mean 'price'"),
        (CLEAN, ["id", "city"], UsageError, "'city'.*line 2.*Köln"),
        ("a,b\n9007199254740993,1\n,2\n", "a", DataError, "line 2 .*9007199254740993.*rounded"),
        ("a,b\n9007199254740993,0.5\n", ["a", "b"], DataError, "rounded.*out of any list"),
        ("a\n1\n99999999999999999999999\n", "a", DataError, "line 3.*rounded"),
        ("a,b\n1,$5\n2,$6\n", None, DataError, r"'b' looks like numbers.*\$5"),
        ('a,b\n1,x\n2,"open\n3,y\n4,z\n', "a", DataError, "Line 3.*quote"),
        ('a,b\n1,"x\n2,y\n3,"z\n4,w\n', "a", DataError, "Line 2.*quote"),
        ("a,b\n" + "1,2,3\n" * 5, "a", DataError, "2 fields.*line 2 has 3"),
        ("a,b\n" + "1,2\n" * 2000 + "1\n" * 2000, "a", DataError, "More than 1,000.*line 2002"),
        ("a,b\n1,x\n2," + "y" * 9_000_000 + "\n", "a", DataError, "limit of 4 MiB"),
        ('a,b\n1,x\n2,"' + "long line\n" * 2_000_000 + '"\n', "a", DataError, "limit of 4 MiB"),
    ],
    ids=lambda value: f"{value!s:.20}".encode("ascii", "ignore").decode().replace("\0", ""),
)
def test_a_bad_table_is_refused_with_its_place_and_cause(write, content, columns, error, cause):
    path = write(content)
    with pytest.raises(error, match=cause) as caught:
        table(path, columns)
    assert str(path) in str(caught.value)


def test_malformed_rows_keep_their_places_and_name_their_lines(write):
    count, bad = 150_000, {0: "0", 7: "7,x,y", 8: "8", 120_000: "1,2,3", 149_998: "?", 149_999: "Total,5"}
    rows = [bad.get(row, f"{row},padding") for row in range(count)]
    rows[3] = '3,"two\nlines"\n'
    source = table(write("n,text\n" + "\n".join(rows) + "\n"), "n")
    good = np.setdiff1d(np.arange(count), list(bad))
    assert len(source) == count
    assert_array_equal(source.columns[0].read(good), good)
    for row in bad:
        with pytest.raises(DataError, match=f"Line {row + 2 + 2 * (row > 3)} of .*t.csv"):
            source.columns[0].read(np.array([1, row]))


def test_a_feed_delivers_each_sound_row_once_and_skips_the_malformed(write):
    rows = [f"{row},{row / 2},name {row}" if row % 40 else "broken" for row in range(1, 201)]
    source = table(write("n,half,name\n" + "\n".join(rows)), (["n", "half"], "name"))
    with shmfeed.start(shmfeed.Pipeline(source, 32, shuffle=True, on_error="skip"), workers=2) as feed:
        x, names = map(np.concatenate, zip(*feed, strict=True))
    assert sorted(x[:, 0]) == [row for row in range(1, 201) if row % 40]
    assert_array_equal(x[:, 1], x[:, 0] / 2)
    assert names.tolist() == [f"name {row:.0f}" for row in x[:, 0]]
    with (
        pytest.raises(DataError, match="Line 41 of"),
        shmfeed.start(shmfeed.Pipeline(source, 32, shuffle=False), workers=1) as feed,
    ):
        list(feed)


def test_shards_join_by_column_name_and_sliding_respects_their_ends(write, tmp_path):
    write("a,b\n1,x\n2,y\n", "part2.csv")
    write("a,b\n", "part3.csv")
    write("b;a\nz;3,5\nw;4\n", "part10.csv")
    source = table(tmp_path / "part*.csv")
    assert lists(source) == {"a": [1, 2, 3.5, 4], "b": ["x", "y", "z", "w"]}
    assert lists(source.sliding(2)) == {"a": [[1, 2], [3.5, 4]], "b": [["x", "y"], ["z", "w"]]}
    write("a,c\n1,2\n", "part11.csv")
    with pytest.raises(DataError, match=r"part11.csv has the column 'b'"):
        table(tmp_path / "part*.csv")


def test_parquet_columns_keep_their_types(tmp_path):
    day = datetime.datetime(2024, 1, 2, 3)
    columns = {
        "small": pa.array([1, 2, 3], pa.int8()),
        "big": [2**62 + 1, 0, -1],
        "single": pa.array([0.5, None, 1], pa.float32()),
        "late_gap": [1, 2, None],
        "flag": [True, False, True],
        "word": pa.array(["a", None, "12"]).dictionary_encode(),
        "money": [decimal.Decimal("19.99")] * 3,
        "when": pa.array([day] * 3, pa.timestamp("ms")),
        "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32())),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
    expected = {
        "small": np.array([1, 2, 3], np.int8),
        "big": np.array([2**62 + 1, 0, -1]),
        "single": np.array([0.5, np.nan, 1], np.float32),
        "late_gap": np.array([1, 2, np.nan]),
        "flag": np.array([True, False, True]),
        "word": np.array(["a", "", "12"], object),
        "money": np.full(3, 19.99),
        "when": np.array([day] * 3, "M8[ms]"),
        "vector": np.array([[1, 2], [3, 4], [5, 6]], np.float32),
    }
    ours = read(table(tmp_path / "t.parquet"))
    assert list(ours) == list(expected)
    for name, values in expected.items():
        assert_array_equal(ours[name], values, strict=True)


def test_unusable_parquet_is_refused(tmp_path):
    path = tmp_path / "t.parquet"
    columns = {"ragged": [[1], [2, 3]], "record": [{"a": 1}] * 2, "n": [0x1122334455, 2]}
    pq.write_table(pa.table(columns), path, compression=None, write_page_checksum=True)
    with pytest.raises(DataError, match=r"'ragged' differ in length.*row 1 of"):
        table(path, "ragged")
    with pytest.raises(DataError, match="'record' holds struct"):
        table(path, "record")
    sound = path.read_bytes()
    for damaged in sound[:-20], sound.replace(b"\x55\x44\x33", b"\x55\x44\x00", 1):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=r"t\.parquet.*damaged"):
            table(path, "n")


def test_odd_names_stay_text(write):
    name = "x'); DROP TABLE t; --"
    path = write(f"{name},../b\n1,2\n", os.fsdecode(b"it's [1] $(x) \xff.csv"))
    assert lists(table(path)) == {name: [1], "../b": [2]}


@pytest.mark.parametrize(
    "wrong",
    [
        {"columns": []},
        {"columns": [["id"]]},
        {"columns": {"id", "city"}},
        {"columns": ("id", None)},
        {"header": "yes"},
        {"sep": "\\s+"},
        {"decimal": ";"},
        {"skip_lines": -1},
        {"quotes": "none"},
        {"keep_empty": "yes"},
        {"encoding": "rot13"},
    ],
)
def test_a_wrong_argument_is_named(write, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong)).removesuffix("s")):
        table(write(CLEAN), **wrong)


def test_the_cache_is_reused_until_the_file_changes(write, monkeypatch):
    path = write("a\n1\n")
    assert lists(table(path, "a")) == [1]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/no/converter")
        assert lists(table(path, "a")) == [1]
    assert lists(table(write("a\n2\n"), "a")) == [2]


def run(script, *arguments):
    command = [sys.executable, "-c", "import resource, sys, shmfeed\n" + script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_large_table_is_converted_in_bounded_memory_outside_the_caller(tmp_path):
    with gzip.open(path := tmp_path / "large.csv.gz", "wb", 1) as file:
        file.write(b"n,text\n")
        for _ in range(300):
            file.write((b"1," + b"x" * 997 + b"\n") * 1000)
    script = (
        "print(len(shmfeed.table(sys.argv[1], 'n')), int('pyarrow' in sys.modules),"
        " resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    rows, loaded, kib = map(int, run(script, path).stdout.split())
    assert (rows, loaded) == (300_000, 0)
    assert kib < 220 * 1024


def test_a_missing_extra_names_the_install_command(write, monkeypatch, tmp_path):
    write("raise ImportError('absent')", "pyarrow.py")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r'pip install "\.\[tables\]"'):
        table(write(CLEAN))
