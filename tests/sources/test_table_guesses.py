"""A table gives the values that were written, or an error that names the option which settles a doubt."""

import csv
import datetime
import decimal
import gzip
import json
import pickle
import random
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from numpy.testing import assert_equal
from PIL import Image

from shmfeed import nest
from shmfeed.errors import DataError, UsageError
from shmfeed.formats.tables import convert, delimited, process
from shmfeed.sources.table import table
from shmfeed.storage import cache
from shmfeed.storage.files import StoredFile

NAN = np.nan


@pytest.fixture(autouse=True)
def _convert_in_this_process(monkeypatch):
    """A process for each of these hundreds of tables would take minutes."""
    monkeypatch.setattr(process, "run", convert.convert)


@pytest.fixture(params=[1 << 20, 1], ids=["one batch", "tiny batches"])
def _any_batches(request, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", request.param)


@pytest.fixture
def write(tmp_path):
    def write(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def parquet(tmp_path):
    def parquet(name="t", **columns):
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
        return tmp_path / f"{name}.parquet"

    return parquet


def lists(source):
    columns = [column.read(np.arange(len(source))).tolist() for column in source.columns]
    return nest.unflatten(source.structure, columns)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a,tags\n1.250,"1,2"\n12.375,"3,7"\n7.500,4\n', [1.25, 12.375, 7.5]),
        ("a\tb\n1.250\t1\n12.375\t2\n", [1.25, 12.375]),
        ("a;version\n1,25;1.2\n1,250;3.4\n", [1.25, 1.25]),
        ("a;b\n1.250;1,5\n0.500;2,5\n", [1.25, 0.5]),
        ("a;b\n1.234,5;1\n2.000;2\n", [1234.5, 2000]),
        ('a,b\n"1,234.5",1\n"2,000",2\n', [1234.5, 2000]),
        ("a;b\n1 234,5;1\n2 000;2\n", [1234.5, 2000]),
        ("a;b\n1'234;1\n2\u00a0000;2\n", [1234, 2000]),
        ("a;b\n1,5E+03;1\n", [1500]),
        ("a,b\n01,1\n00,2\n12,3\n", [1, 0, 12]),
        ("a,b\n0.5e1,1\n0,2\n", [5, 0]),
        ("a,b\n1e20,1\n9007199254740994.0,2\ninf,3\n", [1e20, 2**53 + 2, np.inf]),
        ("a,b\nNA,1\nNone,2\nnan,3\n,4\nDE,5\n", ["NA", "None", "nan", "", "DE"]),
        ("a,b\n007,1\nB12,2\nC3,3\n", ["007", "B12", "C3"]),
        ("a,b\n01/02/2024,1\n03.04.2024,2\n", ["01/02/2024", "03.04.2024"]),
        ("a;b\n10.100.200.1;0,5\n", ["10.100.200.1"]),
        ('a,b\r\n"one\r\ntwo",1\r\n', ["one\r\ntwo"]),
        ("a,b\r1,2\r3,4", [1, 3]),
        ("# made by a tool\n# in 2024\na,b\n1,2\n", [1]),
        ("Sales, by city\na,b\n1,2\n", [1]),
        ("a,n\nAlien,0\nHeat,1\nTotal Recall,1\n", ["Alien", "Heat", "Total Recall"]),
        ("a,n\nTotal,1\npart,2\nTotal,3\n", ["Total", "part", "Total"]),
        ("a,b\n05.3,1\n012.5,2\n", [5.3, 12.5]),
        ('a,b\n1.250,"3,50"\n', [1.25]),
        ("a\tb\n1.250\t1\n0.5\t3,50E-03\n", [1.25, 0.5]),
        ("a\n1.5\n2.5\n\n \n", [1.5, 2.5]),
        ("a\n\n1.5\n\n2.5\n\n", [1.5, 2.5]),
        ("a\none\n\ntwo\nthree\n", ["one", "two", "three"]),
        ('n,a\n1,"Dear all,\nhello"\n2,"Hi\nthere, you"\n', ["Dear all,\nhello", "Hi\nthere, you"]),
        ('n,a\n1,a 6" nail\n2,say "hi"\n', ['a 6" nail', 'say "hi"']),
        ('a\n1.5\n""\n3.5\n""\n', [1.5, NAN, 3.5, NAN]),
        ('a\n""\nx\n\n', ["", "x"]),
        ("a\na\nb\n", ["a", "b"]),
        ('n, a\n1, x\n2,"y, z"\n', ["x", "y, z"]),
        ("n,a\n1, x\n2, y\n", [" x", " y"]),
    ],
)
def test_a_column_is_read_as_its_own_cells_prove(write, content, expected):
    assert_equal(lists(table(write(content), "a")), expected)


@pytest.mark.parametrize(
    ("content", "cause", "options", "expected"),
    [
        ("a;tags\n1.250;1,2\n", "line 2 .*'1.250'.*decimal=", {"decimal": ","}, [1250]),
        ("a;version\n1.250;1.2\n", "line 2 .*'1.250'.*decimal=", {"decimal": "."}, [1.25]),
        ("a\ttags\n7\t4\n1.250\t1,2\n", "line 3 .*'1.250'.*decimal=", {"decimal": "."}, [7, 1.25]),
        ('a,version\n"1,250",1.2\n', "line 2 .*'1,250'.*decimal=", {"decimal": "."}, [1250]),
        ('a,b\n"1,2",1\n4,2\n', r"'1,2'.*text=\['a'\]", {"text": "a"}, ["1,2", "4"]),
        ('a,b\n"1,2",1\n4,2\n', "'1,2'.*decimal=", {"decimal": ","}, [1.2, 4]),
        ('a,b\n"255,128,100",0.5\n', "'255,128,100'.*text=", {"text": "a"}, ["255,128,100"]),
        ("a,b\n101 202,1\n", "'101 202'.*decimal=", {"decimal": "."}, [101202]),
        ("a;b\n2,5;1\n1.250;2\n", "line 3 .*'1.250'.*decimal=", {"decimal": ","}, [2.5, 1250]),
        (
            "a\tb\n" + "1.250\t1\n" * 1500 + "2,5\t2\n",
            "line (2|1502) .*decimal=",
            {"decimal": ","},
            [1250] * 1500 + [2.5],
        ),
        ("a,b\n10001,1\n00501,2\n", r"line 3 .*'00501'.*text=\['a'\]", {"text": "a"}, ["10001", "00501"]),
        ("a,b\n,1\n007,2\n", r"line 3 .*'007'.*numbers=\['a'\]", {"numbers": "a"}, [NAN, 7]),
        ("a,b\n,1\n9007199254740993.0,2\n", "rounded.*text=", {"text": "a"}, ["", "9007199254740993.0"]),
        ("a;b\n9.007.199.254.740.993,0;1\n", "rounded", {"text": "a"}, ["9.007.199.254.740.993,0"]),
        ("a,b\n-1,1\n18446744073709551615,2\n", "rounded", {"text": "a"}, ["-1", "18446744073709551615"]),
        ("a,n\nx,5\ny,4\nTotal,9\n\n", "Line 4 .*keep_total=True", {"keep_total": True}, ["x", "y", "Total"]),
        ('a,n\nx,"1,000"\nGrand Total,0.2\n', "Line 3 .*keep_total", {"keep_total": True}, ["x", "Grand Total"]),
        ("k,a,n\n1,x,1.5E+03\n,Total:,1.5E+03\n", "Line 3 .*keep_total", {"keep_total": True}, ["x", "Total:"]),
        ('a,p\n1.234,"2,25"\n987,"1.234,50"\n', "line 2 .*'1.234'.*decimal=", {"decimal": ","}, [1234, 987]),
        ('a,p\n1.234,"3,50E-03"\n', "line 2 .*'1.234'.*decimal=", {"decimal": ","}, [1234]),
        ("a\tp\n1.234\t3,50 €\n", "line 2 .*'1.234'.*decimal=", {"decimal": ","}, [1234]),
        ("a\tp\n" + "1.234\t3\n" * 1100 + "1\t2,5\n", "line 2 .*decimal=", {"decimal": ","}, [1234] * 1100 + [1]),
        ("a;p\n1.234;1\n.;2\n", "decimal=", {"decimal": ",", "missing": "."}, [1234, NAN]),
        ("a\n1.5\n\n3.5\n4\n", "empty line 3 .*keep_empty=True", {"keep_empty": True}, [1.5, NAN, 3.5, 4]),
        ("a\n\n1\n2\n", "empty line 2 .*keep_empty=False", {"keep_empty": False}, [1, 2]),
        ('a\tn\n"Hi" she said\t1\n', "Line 2 .*quotes=False", {"quotes": False}, ['"Hi" she said']),
        ('n,a\n1,"say \\"hi\\" ok"\n', "Line 2 .*quotes=False.*Spark", {"quotes": False}, ['"say \\"hi\\" ok"']),
        ('a\tb\n"I\tx\nsaw\ty\nit"\tz\n', "Line 2 .*rows.*quotes=False", {"quotes": False}, ['"I', "saw", 'it"']),
        ('n,a\n1,"x\n2,y"\n', "Line 2 .*rows.*quotes=True", {"quotes": True}, ["x\n2,y"]),
        ("a;n\nx;0,5\ny;1,25\nSumme;1,75\n", "Line 4 .*keep_total", {"keep_total": True}, ["x", "y", "Summe"]),
    ],
    ids=lambda value: f"{value!r:.30}",
)
@pytest.mark.usefixtures("_any_batches")
def test_a_doubt_names_its_line_its_value_and_the_option_that_settles_it(write, content, cause, options, expected):
    with pytest.raises(DataError, match=cause):
        lists(table(write(content), "a"))
    assert_equal(lists(table(write(content), "a", **options)), expected)


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        ("animal,n\ndog,1\ncat,2\nfox,3\n", "cat", "no column 'cat'"),
        ("x,?\ny,1\nz,2\n", None, "Line 1 .*header="),
        ("x,inf\ny,1\nz,2\n", None, "Line 1 .*header="),
        ("1,2\n3,4\na,b,c\n5,6,7\n8,9,10\n", None, "Line 3 .*header=2"),
        ("a,\tb\n1,\t2\n", None, "sep="),
        ("a,b\nx,1\na,b\ny,2\n", "a", "Line 3 .*repeats the header"),
        ("a,b\n1,2\n# a remark\n3,4\n", "a", "Line 3 .*1 field"),
        ("a,b,\n" + "1,2,\n" * 1500 + "1,2,3\n", None, "Column 2 has no name.*line 1502"),
    ],
    ids=lambda value: f"{value!r:.30}",
)
def test_no_row_or_column_is_lost_or_added_on_a_guess(write, content, columns, cause):
    with pytest.raises((DataError, UsageError), match=cause):
        lists(table(write(content), columns))


def test_a_list_of_columns_is_numbers_whatever_their_padding(write):
    assert lists(table(write("day,b\n001,1\n365,2\n"), ["day", "b"])) == [[1, 1], [365, 2]]


def test_an_empty_first_value_keeps_its_row_without_a_header(write):
    assert_equal(lists(table(write('""\n1\n'), 0, header=False)), [NAN, 1])


def test_a_number_that_stands_for_missing_matches_in_any_spelling(write, parquet):
    assert_equal(lists(table(write("a\n-999.0\n1.5\n-999\n"), "a", missing=[-999])), [NAN, 1.5, NAN])
    path = parquet(a=pa.array([-999, 1], pa.int16()), b=pa.array([-99.9, 1], pa.float32()), c=pa.array([1, 2], "uint8"))
    assert_equal(lists(table(path, missing=[-999, -99.9])), {"a": [NAN, 1], "b": [NAN, 1], "c": [1, 2]})


@pytest.mark.usefixtures("_any_batches")
def test_sliding_never_spans_a_dropped_empty_row(write):
    paths = [write("a,b\n\n1,1\n2,2\n,\n3,3\n4,4\n  \n\n5,5\n\n", "1.csv"), write("a\n6\n7\n\n8\n9\n", "2.csv")]
    source = table(paths, "a", keep_empty=False)
    assert lists(source) == list(range(1, 10))
    assert lists(source.sliding(2)) == [[1, 2], [3, 4], [6, 7], [8, 9]]
    assert lists(source.sliding(2, across_files=True)) == [[1, 2], [3, 4], [5, 6], [6, 7], [8, 9]]
    assert lists(source[1:7].sliding(2)) == [[3, 4], [6, 7]]
    assert lists(source[[1, 2, 3, 6, 7, 8]].sliding(2, across_files=True)) == [[3, 4], [8, 9]]
    with pytest.raises(UsageError, match="empty row"):
        source.sliding(3)


@pytest.mark.usefixtures("_any_batches")
def test_gaps_and_malformed_rows_keep_their_places_among_each_other(write):
    source = table(write("a,b\n0,0\nbroken\n\n2,2\n3,3\n,\nbroken\n5,5\n6,6\nbroken\n"), "a")
    assert source.columns[0].read(np.array([0, 2, 3, 5, 6])).tolist() == [0, 2, 3, 5, 6]
    assert source.sliding(2).columns[0].locate(np.arange(5)).tolist() == [0, 2, 4, 5, 6]
    for row, line in {1: 3, 4: 8, 7: 11}.items():
        with pytest.raises(DataError, match=f"Line {line} of"):
            lists(source[[row]])


def test_empty_rows_can_be_kept_and_double_spacing_makes_no_gaps(write):
    assert_equal(lists(table(write("a,b\n1,1\n,\n\n4,4\n"), "a", keep_empty=True)), [1, NAN, NAN, 4])
    assert_equal(lists(table(write("a\n1\n\n3\n"), "a", keep_empty=True)), [1, NAN, 3])
    assert lists(table(write("a,b\r\r\n1,1\r\r\n2,2\r\r\n"), "a").sliding(2)) == [[1, 2]]


@pytest.mark.usefixtures("_any_batches")
def test_a_double_spaced_file_reads_like_a_single_spaced_one(write):
    path = write("a,b\r\r\n1,2\r\r\n,\r\r\n3,4\r\r\n4,4\r\r\n")
    assert_equal(lists(table(path, "a", keep_empty=True)), [1, NAN, 3, 4])
    assert lists(table(path, "a").sliding(2)) == [[3, 4]]
    source = table(write("a,b\n\n1,2\n\nbroken\n\n3,4\n\n5,6\n\n"), "a")
    assert lists(source[[0, 2, 3]]) == [1, 3, 5]
    with pytest.raises(DataError, match="Line 5 of"):
        lists(source)


@pytest.mark.usefixtures("_any_batches")
@pytest.mark.parametrize(("end", "start"), [(",\n", ""), ('"",""\r\n\r\n', ""), (",", ""), ("", ",\n")])
def test_an_empty_row_at_the_edge_of_a_shard_is_a_gap(write, end, start):
    paths = [write(f"a,b\n1,1\n2,2\n{end}", "1.csv"), write(f"a,b\n{start}4,4\n5,5\n", "2.csv")]
    assert lists(table(paths, "a").sliding(2, across_files=True)) == [[1, 2], [4, 5]]


def test_decimal_commas_in_one_shard_put_the_points_of_the_others_in_doubt(write):
    commas, points = write("a\tb\n1\t2,5\n", "1.tsv"), write("a\tb\n1.234\t1\n", "2.tsv")
    for paths in ([commas, points], [points, commas]):
        with pytest.raises(DataError, match=r"line 2 of .*2\.tsv has '1\.234'.*decimal="):
            table(paths, "a")
        assert sorted(lists(table(paths, "a", decimal=","))) == [1, 1234]


@pytest.mark.parametrize("values", [[1, 0, 0, 1], [True, False, True]])
def test_rows_may_equal_a_header_of_numbers_or_truths(tmp_path, values):
    frame = pd.get_dummies(values, dtype=type(values[0]))
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert lists(table(tmp_path / "t.csv", [0, 1], header=True)) == frame.to_numpy().tolist()


def test_one_column_of_decimal_commas_is_not_split(write):
    assert lists(table(write("1,5\n2,75\n3\n"), header=False, decimal=",")) == {"0": [1.5, 2.75, 3]}
    assert lists(table(write("Wert\n1,5\n2,75\n"), decimal=",")) == {"Wert": [1.5, 2.75]}
    assert lists(table(write("a,b\n1,5\n2,75\n"), decimal=",")) == {"a": [1, 2], "b": [5, 75]}


@pytest.mark.parametrize("first", ["[1, 2]", '{"k": 1}', "<html> hi"])
def test_a_first_cell_that_looks_like_another_format_is_text(write, first):
    assert lists(table(write(f"{first}\t0\n{first}\t1\n", "t.tsv"), header=False)) == {"0": [first] * 2, "1": [0, 1]}


@pytest.mark.parametrize("above", ["# scope\n", "t,v,w\n"])
@pytest.mark.parametrize("header", [None, False])
def test_the_advice_for_lines_above_headerless_data_loses_no_row(write, above, header):
    path = write(above + "1.5,2\n2.5,3\n3.5,4\n")
    with pytest.raises(DataError, match=r"header=False.*skip_lines=1|skip_lines=1.*header=False"):
        table(path, 0, header=header)
    assert lists(table(path, 0, header=False, skip_lines=1)) == [1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    ("cell", "options", "advice", "false_advice"),
    [
        ("(12.00)", {}, "plain number", "missing="),
        ("10%", {}, "plain number", "missing="),
        ("1,23,456.50", {"decimal": "."}, "plain number", "decimal="),
        ("#DIV/0!", {}, r"missing=\['#DIV/0!'\]", "decimal="),
        ("m/s", {}, "row of units, remove the row.*only if that stands for no value", "decimal="),
    ],
)
def test_an_odd_cell_gets_only_advice_that_holds(write, cell, options, advice, false_advice):
    with pytest.raises(DataError, match=advice) as caught:
        table(write(f'a,b\n"{cell}",1\n1.5,2\n2.5,3\n'), "a", **options)
    assert false_advice not in str(caught.value)


def test_parquet_is_known_by_its_content_whatever_its_name(tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet.gz", compression="gzip")
    assert lists(table(tmp_path / "t.parquet.gz", "a")) == [1, 2]


@pytest.mark.parametrize(("year", "unit"), [(2024, "ns"), (9999, "us"), (1, "us")])
def test_sparks_times_never_overflow(tmp_path, year, unit):
    times = pa.array([datetime.datetime(2020, 1, 1), None, datetime.datetime(year, 1, 1)])
    pq.write_table(pa.table({"a": times}), tmp_path / "t.parquet", flavor="spark", store_schema=False)
    read = table(tmp_path / "t.parquet", "a").columns[0].read(np.arange(3))
    assert_equal(read, np.array(["2020", "NaT", f"{year:04}"], f"M8[{unit}]"), strict=True)


def test_shards_are_never_mixed_up_or_read_by_each_others_spelling(write):
    paths = [write("a,b\n1,2\n", "1.csv"), write("b,a\n4,3\n", "2.csv")]
    assert lists(table(paths, ["a", "b"])) == [[1, 2], [3, 4]]
    with pytest.raises(DataError, match="order column 0 differently"):
        table(paths, 0)
    with pytest.raises(DataError, match=r"line 2 of .*2\.csv has '1\.250'.*decimal="):
        table([write("a;b\n1.234,5;2\n", "1.csv"), write("a;b\n1.250;2\n", "2.csv")], "a")
    assert lists(table([write("a,b\nNA,1\n", "1.csv"), write("a,b\nDE,1\n", "2.csv")], "a")) == ["NA", "DE"]


def test_large_integers_in_parquet_are_exact_or_refused(parquet):
    big = 2**53 + 1
    assert lists(table(parquet(a=pa.array([2**64 - 1], "uint64")), "a")) == [2**64 - 1]
    assert lists(table(parquet(a=[decimal.Decimal(big)]), "a")) == [big]
    assert lists(table(parquet(a=[big, None]), "a", text="a")) == [str(big), ""]
    for values in ([big, None], [[1, big], [None, 2]], [decimal.Decimal(f"{big}.00")], [decimal.Decimal(2**70 + 1)]):
        with pytest.raises(DataError, match="rounded"):
            table(parquet(a=values), "a")
    with pytest.raises(DataError, match="rounded"):
        table(parquet(a=[big], b=pa.array([1], "uint64")), ["a", "b"])
    with pytest.raises(DataError, match="rounded"):
        table([parquet("one", a=[big]), parquet("other", a=[0.5])], "a")


def test_times_of_other_units_join_exactly_or_are_refused(parquet):
    def shard(name, year, unit, zone=None):
        return parquet(name, a=pa.array([datetime.datetime(year, 1, 1), None], pa.timestamp(unit, zone)))

    fine = shard("fine", 2024, "ns")
    joined = table([shard("coarse", 2020, "ms"), fine], "a").columns[0].read(np.arange(4))
    assert_equal(joined, np.array(["2020", "NaT", "2024", "NaT"], "M8[ns]"))
    for odd in (shard("far", 9999, "ms"), shard("zoned", 2024, "ns", "Asia/Tokyo")):
        for paths in ([odd, fine], [fine, odd]):
            with pytest.raises(DataError, match="Shards must agree"):
                table(paths, "a")


def test_a_conversion_by_the_first_rules_is_not_reused(write):
    path = write('a,tags\n1.250,"1,2"\n')
    options = "header=None, sep=None, decimal=None, text=[], missing=[], encoding='utf-8-sig'"
    tag = f"table 1 Request(paths={[str(path)]}, fields=['a'], {options})"

    def fill(folder):
        np.array([1250]).tofile(folder / "0")
        shards = [{"rows": 1, "malformed": [], "gaps": []}]
        contents = {"fields": ["a"], "dtypes": ["<i8"], "row_shapes": [[]], "shards": shards}
        (folder / "contents.json").write_text(json.dumps(contents))

    cache.cached([StoredFile.at(str(path))], tag, str(path), 8, fill)
    assert lists(table(path, "a")) == [1.25]


def write_zip(path, member):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, "a,b\n1,2\n")


def write_tar(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(__file__, "t.csv")


def write_hdf5(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["a"] = [1]


def write_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("create table t (a)")


def write_stream(path):
    with pa.ipc.new_stream(str(path), pa.schema([("a", pa.int64())])) as stream:
        stream.write(pa.table({"a": [1]}))


FRAME = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
OTHER_FORMATS = {
    "t.csv.zip": (lambda path: write_zip(path, "t.csv"), "a zip archive.*Unzip"),
    "t.xlsx": (lambda path: write_zip(path, "[Content_Types].xml"), "Excel.*as CSV"),
    "t.tar.gz": (write_tar, "a tar archive.*Unpack"),
    "gzip.csv": (lambda path: path.write_bytes(gzip.compress(b"a\n1\n")), r"gzip.*\.gz"),
    "t.h5": (write_hdf5, "HDF5.*shmfeed.arrays"),
    "t.mat": (lambda path: scipy.io.savemat(path, {"a": [1]}), "MATLAB.*shmfeed.arrays"),
    "t.png": (Image.new("L", (1, 1)).save, "an image.*shmfeed.images"),
    "t.tif": (Image.new("L", (1, 1)).save, "an image.*shmfeed.images"),
    "t.npy": (lambda path: np.save(path, [1]), "NumPy.*shmfeed.arrays"),
    "t.npz": (lambda path: np.savez(path, a=[1]), "NumPy.*shmfeed.arrays"),
    "t.feather": (FRAME.to_feather, "Arrow.*to_parquet"),
    "feather.parquet": (FRAME.to_feather, "Arrow.*to_parquet"),
    "t.arrow": (write_stream, "Arrow stream.*Parquet"),
    "t.pkl": (lambda path: path.write_bytes(pickle.dumps(FRAME)), "pickle.*to_parquet"),
    "t.db": (write_sqlite, "SQLite.*read_sql"),
    "t.jsonl": (lambda path: FRAME.to_json(path, orient="records", lines=True), "JSON Lines.*lines=True"),
    "t.jsonl.gz": (lambda path: FRAME.to_json(path, orient="records", lines=True), "JSON Lines.*lines=True"),
    "t.json": (FRAME.to_json, "JSON.*read_json"),
    "records.json": (lambda path: FRAME.to_json(path, orient="records", indent=2), "JSON.*read_json"),
    "t.html": (FRAME.to_html, "HTML"),
    "t.bin": (np.arange(100).tofile, "binary data"),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
@pytest.mark.parametrize("options", [{}, {"header": True, "encoding": "latin-1"}], ids=["plain", "with options"])
def test_a_file_of_another_format_is_named_with_what_to_do(tmp_path, name, options):
    save, advice = OTHER_FORMATS[name]
    save(tmp_path / name)
    with pytest.raises(DataError, match=f"{name} is .*{advice}") as caught:
        table(tmp_path / name, **options)
    assert "encoding" not in str(caught.value)


@pytest.mark.parametrize(
    "name", ["P1 2 3 x", "GIF89a", "PAR1", "PK", "BZh", "ORC", "FEA1", "CDF", "[m]", "{x}", "<id>", "<table_id>"]
)
def test_a_header_that_begins_like_another_format_is_read(write, name):
    assert lists(table(write(f"{name},b\n1,2\n", "t.txt"))) == {name: [1], "b": [2]}


WORDS = [
    "Oslo",
    "a, b",
    "x;y",
    'say "hi"',
    "two\nlines",
    "t\tab",
    "p|q",
    "Köln",
    "NA",
    "None",
    "",
    "Total Recall",
    "# no",
]
#: Cells of text columns that pass for numbers in one spelling or another.
LOOKALIKES = ["1,2", "3,75", "1.250", "12,375", "1.2", "007", "101 202", "255,128,100", "4"]


def ordinary_column(rng, rows):
    """Its first value shows what it is, as some value of a real column does."""
    first, draw = rng.choice(
        [
            (7, lambda: rng.randint(-5000, 5000)),
            (2**62 + 1, lambda: rng.randrange(2**63)),
            (0.5, lambda: round(rng.uniform(-2000, 2000), rng.randint(0, 4))),
            (0.25, lambda: rng.choice([NAN, rng.random() * 10 ** rng.randint(-9, 20)])),
            (True, lambda: rng.random() < 0.5),
            ("Oslo", lambda: rng.choice(WORDS)),
            ("01/02/2024", lambda: f"{rng.randint(1, 12):02}/{rng.randint(1, 12):02}/2024"),
        ]
    )
    return [first, *(draw() for _ in range(rows - 1))]


def save_table(rng, path, columns, sep, mark):
    ending = rng.choice(["\n", "\r\n"])
    with open(path, "w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        file.write(rng.choice(["", "", f"A report{ending}{ending}"]) if len(columns) > 1 else "")
        options = {"lineterminator": ending, "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
        if mark == "," or rng.random() < 0.5:
            pd.DataFrame(columns).to_csv(file, sep=sep, decimal=mark, index=False, **options)
        else:
            csv.writer(file, delimiter=sep, **options).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.mark.usefixtures("_any_batches")
def test_ordinary_dialects_give_the_written_values(tmp_path):
    for seed in range(80):
        rng, path = random.Random(seed), tmp_path / f"{seed}.csv"
        rows = rng.randint(1, 12)
        columns = {f"c{place}": ordinary_column(rng, rows) for place in range(rng.randint(0, 4))}
        columns["n"] = list(range(rows))
        sep, mark = rng.choice([",.", ";.", ";,", "\t.", "\t,", "|."])
        save_table(rng, path, columns, sep, mark)
        assert_equal(lists(table(path)), columns, err_msg=f"seed {seed}")


@pytest.mark.usefixtures("_any_batches")
def test_numbers_beside_lookalikes_are_the_written_ones_or_an_error(tmp_path):
    refused = 0
    for seed in range(100):
        rng, path = random.Random(seed), tmp_path / f"{seed}.csv"
        sep, mark = rng.choice([",.", ";.", ";,", "\t.", "\t,", ",,"])
        digits, rows = rng.choice([0, 2, 3]), rng.randint(1, 5)
        # Only semicolons tell that 1.234 may be a whole number.
        thousands = rng.choice(["", " ", "," if mark == "." else "." * (sep == ";")])
        values = [round(rng.uniform(1, 10 ** rng.randint(1, 7)), digits) for _ in range(rows)]
        cells = [f"{value:,.{digits}f}".translate({ord(","): thousands, ord("."): mark}) for value in values]
        save_table(rng, path, {"a": cells, "other": rng.choices(LOOKALIKES, k=rows)}, sep, ".")
        try:
            assert lists(table(path, "a")) == values, f"seed {seed}"
        except DataError as error:
            assert "decimal=" in str(error), f"seed {seed}"
            assert lists(table(path, "a", decimal=mark)) == values, f"seed {seed}"
            refused += 1
    assert 10 < refused < 75
