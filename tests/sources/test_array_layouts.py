"""Random layouts, written by each format's own library, read as that library reads them.

SHMFEED_LAYOUT_CASES lengthens the run, and SHMFEED_LAYOUT_SEED is the seed of its first case.
"""

import io
import math
import os
import random
import shutil
import zipfile
import zlib

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from array_checks import array_of, assert_reads, leave_edges_unfiltered, needs_h5py, read

import shmfeed
from shmfeed.formats import chunk_table, derived, library, unpack
from shmfeed.storage import files as stored

CASES = int(os.environ.get("SHMFEED_LAYOUT_CASES", "60"))
FIRST_SEED = int(os.environ.get("SHMFEED_LAYOUT_SEED", "0"))

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
NUMBERS = [order + code for order in "<>" for code in [*INTEGERS, "f2", "f4", "f8", "c8", "c16"]]
COMPOUNDS = [
    np.dtype([("a", ">i2"), ("b", "<f4")]),
    np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", "S2")], align=True),
    np.dtype({"names": ["a", "b"], "formats": ["<u2", ">i4"], "offsets": [8, 1], "itemsize": 13}),
    np.dtype([("a", [("p", "?"), ("q", ">u4")]), ("b", "f2")], align=True),
]


class Chance(random.Random):
    def flip(self, probability=0.5):
        return self.random() < probability

    def shape(self, fewest=1, most=4):
        return tuple(self.randint(1, 7) for _ in range(self.randint(fewest, most)))

    def box(self, shape):
        ends = [sorted(self.sample(range(size + 1), 2)) for size in shape]
        return tuple(slice(*pair) for pair in ends)

    def values(self, shape, dtype):
        """Every byte varies, so that no wrong order or offset passes by luck."""
        dtype = np.dtype(dtype)
        shape, dtype = (*shape, *dtype.shape), dtype.base
        rng, out = np.random.default_rng(self.getrandbits(32)), np.zeros(shape, dtype)
        if dtype.names:
            for name in dtype.names:
                out[name] = self.values(shape, dtype[name])
        elif dtype.kind in "iu":
            out[...] = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.newbyteorder("="), True)
        elif dtype.kind in "fc":
            out[...] = rng.normal(size=shape) * 99 + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
        else:
            out[...] = rng.integers(2 if dtype.kind == "b" else 999, size=shape).astype(dtype)
        return out


def check(chance, path, key, expected, *, fast=None):
    """`fast` says that h5py must have no part in it, so that the comparison at run time hides no fault."""
    array = assert_reads(path, key, expected, chance.randrange(-1, expected.ndim))
    if fast:
        assert not needs_h5py(array)


# HDF5

PLAIN_TYPES = [*NUMBERS, *COMPOUNDS, "?", "S3", "V3", np.longdouble, h5py.enum_dtype({"a": 0, "b": 1}, ">i2")]
FAST_FILTERS = [[], ["gzip"], ["shuffle", "gzip"]]
OTHER_FILTERS = [["shuffle"], ["gzip", "shuffle"], ["gzip", "gzip"], ["lzf"], ["gzip", "fletcher32"], ["zstd"]]


def converted_type(chance):
    """A type that is not bit for bit one of NumPy's."""
    kind = chance.choice(["bits", "bfloat16", "bias", "text"])
    if kind == "bits":
        made = chance.choice([h5py.h5t.STD_I16LE, h5py.h5t.STD_U16BE]).copy()
        made.set_precision(12)
        made.set_offset(chance.randint(0, 4))
    elif kind == "text":
        made = h5py.h5t.C_S1.copy()
        made.set_size(4)
        made.set_strpad(chance.choice([h5py.h5t.STR_SPACEPAD, h5py.h5t.STR_NULLTERM]))
    else:
        made = h5py.h5t.IEEE_F32LE.copy()
        if kind == "bias":
            made.set_ebias(120)
        else:
            made.set_fields(15, 7, 8, 0, 7)
            made.set_precision(16)
            made.set_size(2)
    return made


def add_filter(plist, name):
    if name == "gzip":
        plist.set_deflate(4)
    elif name in ("lzf", "zstd"):
        plist.set_filter(h5py.h5z.FILTER_LZF if name == "lzf" else hdf5plugin.ZSTD_ID, h5py.h5z.FLAG_OPTIONAL)
    else:
        getattr(plist, f"set_{name}")()


def hdf5_dataset(chance, file, name, shape, dtype=None, *, to_resize=False):
    """A dataset of any layout, and whether a fast reader should take it."""
    if dtype is None and chance.flip(0.1):
        kind, fast = converted_type(chance), False
    else:
        nested = dtype is None and chance.flip(0.08)
        dtype = (chance.choice(NUMBERS), chance.shape(1, 2)) if nested else dtype or chance.choice(PLAIN_TYPES)
        kind, fast = h5py.h5t.py_create(np.dtype(dtype), logical=True), not nested
    dtype, plist, limits, filters = kind.dtype, h5py.h5p.create(h5py.h5p.DATASET_CREATE), shape, []
    storage = chance.choices(["chunked", "contiguous", "compact", "external"], [14, 4, 1, 1])[0]
    written_whole = chance.flip(0.6)
    if storage == "chunked":
        growing = chance.choice([[], [chance.randrange(len(shape))], chance.choices(range(len(shape)), k=2)])
        limits = tuple(
            h5py.h5s.UNLIMITED if axis in growing else size + chance.choice([0, 0, 1, 9])
            for axis, size in enumerate(shape)
        )
        chunks = [min(chance.randint(1, 5), limit) for limit in limits]
        plist.set_chunk(tuple(chance.choice([chunks, chunks, [chunks[0], *shape[1:]], shape])))
        filters = chance.choice(FAST_FILTERS if chance.flip(0.8) else OTHER_FILTERS)
        for each in filters:
            add_filter(plist, each)
        if filters and file.libver[0] != "earliest" and file.libver[0] != "v108" and chance.flip(0.3):
            leave_edges_unfiltered(plist)
            # libhdf5 fails to resize such a dataset unless all its chunks exist.
            written_whole |= to_resize
        fast = fast and filters in FAST_FILTERS
    elif storage == "compact" and math.prod(shape) * kind.get_size() < 60_000:
        plist.set_layout(h5py.h5d.COMPACT)
        fast = False
    elif storage == "external":
        raw = f"{file.filename}.{name}.raw"
        with open(raw, "wb") as stream:
            stream.write(bytes(5 + math.prod(shape) * dtype.itemsize))
        plist.set_external(raw.encode(), 5, h5py.h5f.UNLIMITED)
        fast = False
    if storage in ("chunked", "contiguous"):
        plist.set_alloc_time(chance.choice([h5py.h5d.ALLOC_TIME_DEFAULT] * 3 + [h5py.h5d.ALLOC_TIME_EARLY]))
        plist.set_fill_time(chance.choice([h5py.h5d.FILL_TIME_IFSET] * 3 + [h5py.h5d.FILL_TIME_ALLOC]))
        if chance.flip(0.1):
            plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        if (dtype.kind in "iufc" or dtype.names) and chance.flip():
            plist.set_fill_value(chance.values((), dtype))
    space = h5py.h5s.create_simple(shape, limits)
    dataset = h5py.Dataset(h5py.h5d.create(file.id, name.encode(), kind, space, plist))
    whole = tuple(slice(0, size) for size in shape)
    boxes = [whole] if written_whole else [chance.box(shape) for _ in range(chance.randint(0, 3))]
    for box in boxes:
        dataset[box] = chance.values([side.stop - side.start for side in box], dtype)
    return dataset, fast and (storage == "chunked" or bool(boxes))


def skip_filters(chance, dataset):
    """Write the first chunk with a mask, as libhdf5 does where a filter fails."""
    if not dataset.compression:
        return
    corner, values = (0,) * dataset.ndim, chance.values(dataset.chunks, dataset.dtype)
    raw, mask = values.tobytes(), 3 if dataset.shuffle else 1
    # Only a whole chunk is sure to pass through the filters, and libhdf5 keeps the old mask with the old size.
    whole = all(step <= size for step, size in zip(dataset.chunks, dataset.shape, strict=True))
    if whole and dataset.shuffle and chance.flip():
        planes = np.frombuffer(raw, "u1").reshape(-1, values.itemsize).T.tobytes()
        raw, mask = chance.choice([(zlib.compress(raw), 1), (planes, 2)])
    sizes = []
    dataset.id.chunk_iter(lambda chunk: sizes.append(chunk.size))
    if len(raw) not in sizes:
        dataset.id.write_direct_chunk(corner, raw, mask)


def hdf5_case(chance, folder):
    path, libver = folder / "a.h5", chance.choice(["earliest", "v108", "v110", "latest", "latest"])
    options = {"userblock_size": chance.choice([0, 0, 512, 2048])}
    if chance.flip(0.1):
        options = {"fs_strategy": "page", "fs_page_size": 512}
    with h5py.File(path, "w", libver=libver, **options) as file:
        to_resize = chance.flip(0.3)
        dataset, fast = hdf5_dataset(chance, file, "x", chance.shape(), to_resize=to_resize)
        if dataset.chunks and to_resize:
            if libver in ("v110", "latest") and chance.flip():
                file.swmr_mode = True
            dataset.resize([chance.randint(1, limit or 9) for limit in dataset.maxshape])
            box = chance.box(dataset.shape)
            dataset[box] = chance.values([side.stop - side.start for side in box], dataset.dtype)
    if fast and chance.flip(0.2):
        with h5py.File(path, "r+") as file:
            skip_filters(chance, file["x"])
    if options.get("userblock_size") == 0 and chance.flip(0.1):
        # As h5jam does, which changes nothing within the file.
        path.write_bytes(bytes(1024) + path.read_bytes())
    with h5py.File(path) as file:
        expected = file["x"][()]
    check(chance, path, "x", expected, fast=fast)
    if expected.dtype.names:
        library.close_all()
        assert_reads(path, "x/b", expected["b"])


def virtual_case(chance, folder):
    shape, dtype = (chance.randint(2, 9), *chance.shape(1, 2)), chance.choice(NUMBERS)
    how = chance.choice(["joined", "joined", "stacked", "anyhow"])
    if how == "joined":
        cuts = sorted(chance.sample(range(1, shape[0]), chance.randint(0, min(3, shape[0] - 1))))
        targets = [slice(low, high) for low, high in zip([0, *cuts], [*cuts, shape[0]], strict=True)]
    elif how == "stacked":
        targets = list(range(shape[0]))
    else:
        targets = [(slice(first, None, 2), *chance.box(shape[1:])) for first in range(2)]
    chance.shuffle(targets)
    layout, all_fast = h5py.VirtualLayout(shape, dtype), how != "anyhow"
    for index, target in enumerate(targets):
        length, *rest = np.empty(shape)[target].shape
        before, after = (chance.choice([0, 0, 2]) * (how != "stacked") for _ in range(2))
        with h5py.File(folder / f"{index}.h5", "w", libver=chance.choice(["earliest", "latest"])) as file:
            source, fast = hdf5_dataset(chance, file, "x", (before + length + after, *rest), dtype)
            layout[target] = h5py.VirtualSource(source)[before : before + length]
            all_fast &= fast
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=np.array(7, dtype))
    with h5py.File(folder / "all.h5") as file:
        expected = file["x"][()]
    check(chance, folder / "all.h5", "x", expected)
    if all_fast:
        assert not needs_h5py(array_of(folder / "all.h5"))


# NetCDF


def netcdf_attributes(chance, values):
    """Any mix of the attributes that change values, of the variable's own type or of another."""
    own, attributes = values.dtype, {}

    def mark(count, exact=False):
        picked = np.sort(np.array(chance.choices(values.ravel(), k=count), own))
        how = chance.choice(["own", "own", "own", "double", "fraction", "wide"])
        if how == "own" or exact:
            return picked
        return picked.astype("f8") + {"double": 0, "fraction": 0.3, "wide": 1e20}[how]

    for name, typical in (("scale_factor", 0.37), ("add_offset", 273.15)):
        if chance.flip(0.3):
            attributes[name] = chance.choice([np.float32, np.float64])(typical)
    if chance.flip(0.3):
        # A rounded mark counts among floats, unlike in netCDF4.
        attributes["missing_value"] = mark(chance.randint(1, 2), exact=own.kind == "f")
    for name, count in (("valid_range", 2), ("valid_min", 1), ("valid_max", 1)):
        if chance.flip(0.2):
            attributes[name] = mark(count)
            # On packed integers, a whole number in floating point may be in either units.
            is_packed = own.kind != "f" and {"scale_factor", "add_offset"} & set(attributes)
            if is_packed and (np.abs(attributes[name]) < 1e19).all() and (attributes[name] % 1 == 0).all():
                attributes[name] = attributes[name].astype(own)
    if own.kind == "i" and chance.flip(0.25):
        attributes["_Unsigned"] = chance.choice(["true", "True", "false"])
    return attributes


def netcdf_values(chance, shape, dtype):
    values = chance.values(shape, dtype)
    # Larger integers are refused where they would be rounded.
    return values // 2**12 % 2**52 if dtype in ("i8", "u8") else values


def netcdf_read(variable):
    """The NetCDF library misplaces a box that overhangs a variable along an inner axis, so that goes by lines."""
    if not any(dimension.isunlimited() for dimension in variable.get_dims()[1:]):
        return variable[:]
    return np.ma.stack([variable[index] for index in np.ndindex(variable.shape[:-1])]).reshape(variable.shape)


def has_unmarked_padding(path, name, variable):
    attributes, dtype = set(variable.ncattrs()) - {"_Unsigned"}, np.dtype(variable.dtype)
    if dtype.kind not in "iu" or "_FillValue" in attributes or (attributes and dtype.itemsize > 1):
        return False
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(io.BytesIO(path.read_bytes())) as file:
        group, slash, last = name.rpartition("/")
        return file.get(f"{group}{slash}_nc4_non_coord_{last}", file.get(name)).shape != variable.shape


def check_netcdf(chance, path):
    with netCDF4.Dataset(path) as file:
        variables = dict(file.variables)
        for group in file.groups.values():
            variables |= {f"{group.name}/{name}": variable for name, variable in group.variables.items()}
        loaded = {name: (netcdf_read(each), each.ncattrs()) for name, each in variables.items() if each.size}
        unmarked_padding = [name for name in loaded if has_unmarked_padding(path, name, variables[name])]
    for name, (masked, attributes) in loaded.items():
        if name in unmarked_padding:
            with pytest.raises(shmfeed.DataError, match="no _FillValue"):
                read(array_of(path, name))
        elif masked.dtype == object:
            if masked.ndim == 1:
                check(chance, path, name, masked)
        elif masked.dtype.kind == "f" or (masked.dtype.kind != "S" and set(attributes) - {"_Unsigned"}):
            check(chance, path, name, masked.astype(np.result_type(masked, "f4")).filled(np.nan), fast=True)
        else:
            check(chance, path, name, masked.data, fast=masked.dtype.kind != "S")


def netcdf_case(chance, folder):
    kind = chance.choice(["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC"])
    kind = "NETCDF4" if chance.flip(0.4) else kind
    types = ["i1", "i2", "i4", "f4", "f8", "S1"] + INTEGERS * (kind in ("NETCDF4", "NETCDF3_64BIT_DATA"))
    lengths = {name: chance.randint(1, 7) for name in "txyz"}
    unlimited = chance.choice(["", "t", "t", "t", "ty" if kind == "NETCDF4" else "t"])
    with netCDF4.Dataset(folder / "a.nc", "w", format=kind) as file:
        for name, length in lengths.items():
            file.createDimension(name, None if name in unlimited else length)
        for index in range(chance.randint(1, 4)):
            dimensions = chance.sample("txyz", chance.randint(1, 3))
            if kind != "NETCDF4" or chance.flip():
                dimensions = ["t"] * chance.flip(0.8) + [each for each in dimensions if each != "t"] or ["t"]
            group = file.createGroup("g") if kind == "NETCDF4" and chance.flip(0.2) else file
            name = dimensions[0] if chance.flip(0.15) and dimensions[0] not in group.variables else f"v{index}"
            shape = [chance.randint(1, lengths[d]) if d in unlimited else lengths[d] for d in dimensions]
            if kind == "NETCDF4" and chance.flip(0.1):
                variable = group.createVariable(f"text{index}", str, dimensions[:1])
                variable[: shape[0]] = np.array([f"é{row}" for row in range(shape[0])], object)
                continue
            values, options = netcdf_values(chance, shape, dtype := chance.choice(types)), {}
            if dtype != "S1" and chance.flip(0.3):
                options["fill_value"] = chance.choice(values.ravel())
            if kind.startswith("NETCDF4") and chance.flip():
                options |= {"zlib": True, "shuffle": chance.flip()}
                options["chunksizes"] = [chance.randint(1, lengths[each]) for each in dimensions]
            if kind.startswith("NETCDF4") and values.itemsize > 1 and chance.flip(0.2):
                dtype, options["endian"] = ">" + dtype, "big"
            variable = group.createVariable(name, dtype, dimensions, **options)
            variable.set_auto_maskandscale(False)
            if dtype != "S1":
                variable.setncatts(netcdf_attributes(chance, values))
            box = chance.box(shape) if chance.flip(0.3) else tuple(map(slice, shape))
            variable[box] = values[box]
    check_netcdf(chance, folder / "a.nc")


def scipy_netcdf_case(chance, folder):
    lengths = {name: chance.randint(1, 7) for name in "txy"}
    with scipy.io.netcdf_file(folder / "a.nc", "w", version=chance.choice([1, 2])) as file:
        file.history = "odd"[: chance.randint(1, 3)]
        for name, length in lengths.items():
            file.createDimension(name, None if name == "t" else length)
        for index in range(chance.randint(1, 4)):
            dimensions = ["t"] * chance.flip(0.7) + chance.sample("xy", chance.randint(0, 2)) or ["x"]
            dtype = chance.choice(["i1", "i1", "i2", "i2", "i4", "f4", "f8"])
            values = chance.values([lengths[each] for each in dimensions], dtype)
            variable = file.createVariable(f"v{index}", values.dtype, dimensions)
            variable[:] = values
            for name, value in netcdf_attributes(chance, values).items():
                setattr(variable, name, value)
    check_netcdf(chance, folder / "a.nc")


# MATLAB


def sparse_matrix(chance, dtype):
    """With unsorted rows, repeats and stored zeros, all of which SciPy writes as they are."""
    height, width = chance.shape(2, 2)
    starts = np.cumsum([0] + [chance.randint(0, 3) for _ in range(width)])
    rows = np.array(chance.choices(range(height), k=starts[-1]), "i4")
    values = np.array(chance.choices([0, 1, 2.5, -3], k=starts[-1])) * (1 + 2j if dtype == "c16" else 1)
    return scipy.sparse.csc_array((values.astype(dtype), rows, starts), (height, width))


def matlab_case(chance, folder):
    path, version = folder / "a.mat", chance.choice("455")
    types = ["f8", "f4", "i4", "i2", "u2", "u1", "c16"] + [*INTEGERS, "?", "c8", ">f8"] * (version == "5")
    variables = {}
    for index in range(chance.randint(1, 3)):
        if chance.flip(0.2):
            value = sparse_matrix(chance, chance.choice(["f8", "c16"] + ["?"] * (version == "5")))
        elif chance.flip(0.1):
            value = np.array(["".join(chance.choices("ab é", k=3)) for _ in range(chance.randint(1, 4))])
        else:
            value = chance.values(chance.shape(1, 2 if version == "4" else 4), chance.choice(types))
        variables["v" * chance.randint(1, 9) + str(index)] = value
    nested = version == "5" and chance.flip(0.3)
    options = {"do_compression": chance.flip(), "oned_as": chance.choice(["row", "column"])}
    scipy.io.savemat(path, {"s": variables} if nested else variables, format=version, **options)
    loaded = scipy.io.loadmat(path)
    for name, written in variables.items():
        expected = loaded["s"][name].item() if nested else loaded[name]
        expected = expected.toarray() if scipy.sparse.issparse(expected) else expected
        # MATLAB has a logical class where SciPy has bytes, and version 4 has no class but double.
        if written.dtype == bool:
            expected = expected.astype(bool)
        elif version == "4" and expected.dtype.kind != "U":
            expected = expected.astype(np.result_type(expected, "f8"))
        check(chance, path, f"s/{name}" if nested else name, expected)


def matlab_73_case(chance, folder):
    classes = {"double": "f8", "single": ">f4", "int16": "i2", "uint8": "u1", "int64": "i8"}
    path, name = folder / "a.mat", chance.choice(list(classes))
    with h5py.File(path, "w", userblock_size=512, libver=chance.choice(["earliest", "latest"])) as file:
        dataset, fast = hdf5_dataset(chance, file, "x", chance.shape(2, 4), classes[name])
        dataset.attrs["MATLAB_class"] = np.bytes_(name)
    with open(path, "r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    with h5py.File(path) as file:
        expected = file["x"][()].T
    check(chance, path, "x", expected, fast=fast)


# NumPy

NUMPY_TYPES = [*NUMBERS, *COMPOUNDS[:2], COMPOUNDS[3], "?", "S3", "<U3", ">U2", ">M8[s]", "m8[ms]", np.longdouble]


def numpy_case(chance, folder):
    def write(stream):
        values = chance.values(chance.shape(), chance.choice(NUMPY_TYPES))
        version = chance.choice([None, (1, 0), (2, 0), (3, 0)])
        np.lib.format.write_array(stream, np.asarray(values, order=chance.choice("CF")), version)

    if chance.flip():
        with open(folder / "a.npy", "wb") as stream:
            write(stream)
        check(chance, folder / "a.npy", None, np.load(folder / "a.npy"))
        return
    methods = [zipfile.ZIP_STORED] * 3 + [zipfile.ZIP_DEFLATED] * 2 + [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    with zipfile.ZipFile(folder / "a.npz", "w") as archive:
        for name in chance.sample(["x", "arr_0", "größe", "in/folder"], chance.randint(1, 3)):
            archive.compression = chance.choice(methods)
            with archive.open(f"{name}.npy", "w", force_zip64=chance.flip()) as stream:
                write(stream)
    with np.load(folder / "a.npz") as archive:
        for name in archive:
            check(chance, folder / "a.npz", name, archive[name])


@pytest.mark.timeout(max(240, CASES))
# netCDF4 warns of each attribute that it passes over.
@pytest.mark.filterwarnings("ignore:WARNING", "ignore:invalid value encountered in cast")
@pytest.mark.parametrize(
    "case", [hdf5_case, virtual_case, netcdf_case, scipy_netcdf_case, matlab_case, matlab_73_case, numpy_case]
)
def test_any_layout_reads_as_its_library_reads_it(case, tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_CACHE", str(tmp_path / "case" / "cache"))
    # Waiting for the disk after each cache entry would take most of the time.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    count = {hdf5_case: 4 * CASES, virtual_case: CASES // 2, matlab_73_case: CASES // 2}.get(case, CASES)
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        chance, folder = Chance(seed), tmp_path / "case"
        folder.mkdir()
        # Small steps make small arrays take the paths of large ones.
        for module, name in ((unpack, "PIECE_BYTES"), (library, "STEP_BYTES"), (derived, "STEP_BYTES")):
            monkeypatch.setattr(module, name, chance.choice([64, 500, 1 << 20]))
        monkeypatch.setattr(chunk_table, "MAX_LISTED", 0 if chance.flip(0.1) else 1 << 15)
        try:
            case(chance, folder)
        except Exception as error:
            error.add_note(f"To run this case first, set SHMFEED_LAYOUT_SEED={seed}.")
            raise
        finally:
            library.close_all()
            stored.close_all()
        shutil.rmtree(folder)
