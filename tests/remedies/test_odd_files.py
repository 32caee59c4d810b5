"""The remedies for files that are damaged, or in a form that is not read. Each case writes its own."""

from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
from PIL import Image
from remedies.following import each, follow, plus, read, reading

from shmfeed import arrays, files, images, rows, samples, table
from shmfeed.formats import chunk_table, npy, virtual
from shmfeed.formats.tables import convert, process

GRID = np.arange(24).reshape(12, 2)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "run", convert.convert)


def whole(source, **options):
    return read(source, 3000, **options)[0]


def of_text(content, column, **options):
    Path(name := f"{len(content)}.csv").write_text(content)
    return whole(table(name, column, **options))


def scaled(factor, make=lambda path: arrays(path, "x")):
    with netCDF4.Dataset(path := f"{factor!r}.nc", "w") as file:
        file.createDimension("time", 2)
        file.createVariable("x", "i2", ("time",))[:] = [2, 4]
        file["x"].scale_factor = factor
    return whole(make(path))


def scaled_by_hand(path):
    with h5py.File(path) as file:
        return file["x"][:] * float(file["x"].attrs["scale_factor"])


def matlab(variables, make=arrays):
    scipy.io.savemat(path := f"{min(variables)}.mat", variables)
    return whole(make(path))


def pages_of_text(path):
    return np.ravel(scipy.io.loadmat(path)["pages"])


def chunked(path="chunked.h5", *, is_corrupt=False):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=GRID, chunks=(1, 2), compression="gzip")
        if is_corrupt:
            file["x"].id.write_direct_chunk((0, 0), b"no zlib stream")
    return path


def mapped(name):
    with open(name, "w+b") as file:
        values = np.memmap(file, GRID.dtype, "w+", shape=GRID.shape)
    values[:] = GRID
    if name == "removed":
        Path(name).unlink()
    return whole(values)


def pictures(*names, pattern=None):
    """Each has its place among the names as its grey."""
    for grey, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), grey).save(name, "PNG" if name.endswith(".heic") else None)
    return images(pattern or Path(names[0]).parent, size=(1, 1), mode="grey", classes=False)


def greys(*names, **options):
    return np.ravel(whole(pictures(*names, **options)))


def pairs(*orders):
    """The greys of two folders of pictures, whose classes are read in those orders."""
    sides = []
    for side, classes in zip(("left", "right"), orders, strict=True):
        pictures(f"{side}/cat/1.png", f"{side}/dog/2.png")
        sides.append(images(side, size=(1, 1), mode="grey", classes=classes))
    return [np.ravel(side[0]) for side in whole(rows(tuple(sides)))]


def arrow_stream():
    content = pa.table({"a": [1, 2]})
    with pa.ipc.new_stream("stream.arrows", content.schema) as writer:
        writer.write(content)
    return table("stream.arrows")


def stream_as_parquet():
    pa.parquet.write_table(pa.ipc.open_stream("stream.arrows").read_all(), "saved.parquet")
    return whole(table("saved.parquet", "a"))


def binary():
    np.int32([1, 2]).tofile("values.bin")
    return table("values.bin")


def binary_as_parquet():
    pd.DataFrame({"a": np.fromfile("values.bin", "i4")}).to_parquet("saved.parquet")
    return whole(table("saved.parquet", "a"))


def interleaved():
    count = virtual.MAX_LIBRARY_SOURCES + 1
    layout = h5py.VirtualLayout((2 * count,), "i8")
    for number in range(count):
        with h5py.File(f"part{number}.h5", "w") as file:
            file["x"] = [2 * number, 2 * number + 1]
            layout[number::count] = h5py.VirtualSource(file["x"])
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return whole(arrays("virtual.h5", "x"))


VECTORS = {"a": [[1, 2]], "b": [[3, 4, 5]], "c": [[6, 7]]}
PAGES = {"pages": np.array([["ab", "cd"]])}
MALFORMED = "a,b\n" + "1,2\n" * 1200 + "3\n" * 1001
TITLED = "x,y,z\n1,2\n3,4\n5,6\n"
CASES = {
    "a scale in text": [
        partial(scaled, "0.5"),
        ("Correct the attribute", partial(scaled, 0.5), [1, 2]),
        ("shmfeed.files and a loader", partial(scaled, "0.5", lambda path: files(path, scaled_by_hand)), [1, 2]),
    ],
    "pages of MATLAB text": [
        partial(matlab, PAGES),
        ("Save its contents as arrays", partial(matlab, {"lines": np.array(["ab", "cd"])}), ["ab", "cd"]),
        ("shmfeed.files and a loader", partial(matlab, PAGES, lambda path: files(path, pages_of_text)), ["ab", "cd"]),
    ],
    "MATLAB vectors of unequal lengths": [
        partial(matlab, VECTORS, lambda path: arrays(path, ("a", "b"))),
        ("Check keys", lambda: np.squeeze(whole(arrays("a.mat", ("a", "c")))), [[1, 2], [6, 7]]),
        ("give axis", lambda: whole(arrays("a.mat", ("a", "b"), axis=0)), [VECTORS["a"], VECTORS["b"]]),
    ],
    "a corrupt chunk": [
        lambda: whole(arrays(chunked(is_corrupt=True))),
        ("give the Pipeline … to train", plus(lambda **more: whole(arrays("chunked.h5"), **more)), GRID[1:]),
        ("write the file again", lambda: whole(arrays(chunked())), GRID),
    ],
    "a virtual dataset of many files": [
        interleaved,
        ("Give them as shards", lambda: whole(arrays("part*.h5", "x")), np.arange(130)),
    ],
    "a memmap with no file": [partial(mapped, "removed"), ("a named file, and keep it", partial(mapped, "kept"), GRID)],
    "an image that cannot be read": [
        partial(greys, "photos/a.heic", "photos/b.jpg"),
        ("such as ….\n", lambda glob: greys(pattern=glob.replace("FOLDER", "photos")), [1]),
        ("Convert it to JPEG, PNG or TIFF", partial(greys, "new/a.jpg", "new/b.png", "new/c.tiff"), [0, 1, 2]),
    ],
    "pairs that sort in two ways": [
        partial(pairs, ["cat", "dog"], ["dog", "cat"]),
        ("Sort both alike", partial(pairs, ["dog", "cat"], ["dog", "cat"]), [[1, 0], [1, 0]]),
    ],
    "a pattern of URLs": [
        lambda: files("memory://data/*", len),
        ("a list of URLs", lambda: whole(files(["memory://data/7"], lambda url: [url])), ["memory://data/7"]),
    ],
    "an Arrow stream": [arrow_stream, ("pyarrow.ipc.open_stream, and save it as Parquet", stream_as_parquet, [1, 2])],
    "binary data as a table": [
        binary,
        ("Convert it to one of those", binary_as_parquet, [1, 2]),
        ("with shmfeed.files", lambda: whole(files("values.bin", partial(np.fromfile, dtype="i4"))), [1, 2]),
    ],
    "many malformed rows": [
        partial(of_text, MALFORMED, 0),
        ("Mend the file", partial(of_text, MALFORMED.replace("3\n", "3,4\n"), 0), [1] * 1200 + [3] * 1001),
        ("pass sep=", partial(of_text, MALFORMED, 0, sep=";", header=True, text=[0]), ["1,2"] * 1200 + ["3"] * 1001),
    ],
    "a first line of another width": [
        partial(of_text, TITLED, 0, header=False),
        ("Mend it", partial(of_text, TITLED.replace("x,y,z", "7,8"), 0, header=False), [7, 1, 3, 5]),
        ("pass sep=", partial(of_text, TITLED, 0, header=False, sep=";", text=[0]), TITLED.split()),
        ("leave it out with … (and …, unless", plus(partial(of_text, TITLED, 0)), [1, 3, 5]),
    ],
    "a percentage among numbers": [
        partial(of_text, "a,b\n1,0\n2,0\n10%,0\n", "a"),
        ("Write it as a plain number", partial(of_text, "a,b\n1,0\n2,0\n10,0\n", "a"), [1, 2, 10]),
        ("or pass … to keep", plus(partial(of_text, "a,b\n1,0\n2,0\n10%,0\n", "a")), ["1", "2", "10%"]),
    ],
}


@each(CASES)
def test_each_remedy_leads_to_the_values_in_the_file(case):
    follow(*case)


def test_another_reader_takes_over_where_ours_is_wrong(monkeypatch):
    """No known file is misread, so our readers are broken here."""
    list_chunks, flat_variable = chunk_table._list_chunks, npy.flat_variable
    monkeypatch.setattr(chunk_table, "MAX_LISTED", 10)
    monkeypatch.setattr(chunk_table, "_list_chunks", lambda *arguments: list_chunks(*arguments)[::-1].copy())
    follow(
        lambda: whole(arrays(chunked())),
        ("with h5py in shmfeed.samples", lambda: whole(samples(h5py.File("chunked.h5")["x"])), GRID),
    )
    monkeypatch.setattr(npy, "flat_variable", lambda packing, label, at, *rest: flat_variable(packing, label, 8, *rest))
    np.save("grid.npy", GRID)
    follow(lambda: arrays("grid.npy"), ("shmfeed.files(paths, np.load)", reading(files(["grid.npy"], np.load)), [GRID]))
