import os

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
from array_checks import array_of, assert_reads, names_in, read

import shmfeed
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.unpack import unpacked
from shmfeed.plan.reading import arrange

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]
RAW = np.arange(-20, 43).reshape(7, 3, 3)
VARIABLES = {
    "plain": ("i2", {}),
    "bytes": ("i1", {}),
    "floats": ("f4", {}),
    "packed": ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3), "_FillValue": -7}),
    "wide": ("i4", {"scale_factor": 0.25}),
    "unsigned": ("i1", {"_Unsigned": "true", "_FillValue": -1}),
    "marked": ("f8", {"missing_value": np.array([1.0, 2.0])}),
    "bounded": ("i2", {"valid_range": np.array([0, 30], "i2")}),
}


def write(path, kind, variables, records=True):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.title = "odd"
        for name, length in (("time", None if records else 7), ("y", 3), ("x", 3)):
            file.createDimension(name, length)
        for name, (dtype, attributes) in variables.items():
            fill = attributes.get("_FillValue")
            variable = file.createVariable(name, dtype, ("time", "y", "x"), zlib=True, fill_value=fill)
            variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
            variable.set_auto_maskandscale(False)
            # The first row of floats is never written, so it holds the default fill value.
            variable[dtype == "f4" :] = RAW[dtype == "f4" :]
    return path


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("kind", FORMATS)
def test_values_are_scaled_and_missing_ones_are_nan(tmp_path, kind, records):
    path = write(tmp_path / "a.nc", kind, VARIABLES, records)
    assert set(names_in(path)) == set(VARIABLES)
    with netCDF4.Dataset(path) as file:
        loaded = {name: file[name][:] for name in VARIABLES}
    for name, masked in loaded.items():
        expected = masked.data
        if masked.mask.any():
            expected = masked.astype(np.result_type(masked, "f4")).filled(np.nan)
        for axis in range(3):
            assert_reads(path, name, expected, axis)


def test_a_lone_record_variable_has_no_padding_and_is_read_in_place(tmp_path):
    path = write(tmp_path / "a.nc", "NETCDF3_CLASSIC", {"x3": ("i1", {})})
    assert isinstance(assert_reads(path, None, RAW.astype("i1")), Contiguous)


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_floats_are_mapped_and_slide_with_one_read_a_sample(tmp_path, monkeypatch, version):
    values = np.arange(200, dtype="f4").reshape(100, 2)
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=version) as file:
        dimensions = file.createDimension("time", 100), file.createDimension("x", 2)
        file.createVariable("v", "f4", dimensions, fill_value=7)[:] = values
    values[values == 7] = np.nan
    source, samples = shmfeed.arrays(tmp_path / "a.nc").sliding(10), np.array([50, 0, 90])
    mapped = arrange(shmfeed.Pipeline(source, 3, shuffle=True), 2).rows
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or preadv(*arguments))
    for rows, count in (mapped, 0), (source, 3):
        np.testing.assert_array_equal(rows.columns[0].read(samples), values[samples[:, None] + np.arange(10)])
        assert len(reads) == count


def test_groups_strings_and_variables_named_like_a_dimension_are_found(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2)
        file.createDimension("m", 3)
        file.createVariable("m", "i4", ("n",))[:] = [5, 6]
        file.createGroup("g").createVariable("names", str, ("n",))[:] = np.array(["é", "b"], object)
    assert sorted(names_in(tmp_path / "a.nc")) == ["g/names", "m"]
    assert read(array_of(tmp_path / "a.nc", "g/names")).tolist() == ["é", "b"]
    assert read(array_of(tmp_path / "a.nc", "m")).tolist() == [5, 6]


def write_vector(path, values, kind="NETCDF4", **attributes):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.createDimension("n", len(values))
        variable = file.createVariable("x", values.dtype, ("n",), fill_value=attributes.pop("_FillValue", None))
        variable[:] = values
        variable.setncatts(attributes)
    return path


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    "bounds",
    [
        {"valid_range": np.float32([185.16, 331.16])},
        {"valid_range": np.float32([150, 350])},
        {"valid_min": 185.16},
        {"valid_min": 150.0, "valid_max": 350.0},
    ],
)
def test_a_range_in_unpacked_units_does_not_blank_packed_values(tmp_path, kind, bounds):
    packing = {"scale_factor": np.float32(0.01), "add_offset": np.float32(512.81), "missing_value": np.int16(32766)}
    path = write_vector(tmp_path / "a.nc", np.int16([-26281, 32766, -21281]), kind, **packing, **bounds)
    np.testing.assert_allclose(read(array_of(path)), [250, np.nan, 300], atol=0.001)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset", "bounds", "unusual", "valid", "invalid"),
    [
        ("u1", 0.1, 0, [0, 100], 254, 100, 254),
        ("i2", 0.0001, 0, [-100, 16000], 20000, 16000, 16001),
        ("i2", 0.01, 0, [-5, 40], 10, 4000, 4001),
        ("i2", 0.002, 260, [0, 400], 10, -30000, -32767),
    ],
)
def test_the_units_of_a_float_range_are_the_same_in_every_shard(
    tmp_path, dtype, scale, offset, bounds, unusual, valid, invalid
):
    attributes = {"scale_factor": scale, "add_offset": float(offset), "valid_range": np.float32(bounds)}
    for first in (valid, unusual):
        path = write_vector(tmp_path / f"{first}.nc", np.array([first] * 2000 + [valid, invalid], dtype), **attributes)
        np.testing.assert_allclose(read(array_of(path))[-2:], [valid * scale + offset, np.nan])


@pytest.mark.parametrize(
    ("dtype", "scale", "bounds"),
    [
        ("u1", 0.5, {"valid_range": [0.0, 100.0]}),
        ("i2", 0.5, {"valid_range": [0.0, 100.0]}),
        ("i2", 0.01, {"valid_range": [0.0, 100.0]}),
        ("i2", 0.001, {"valid_max": 100.0}),
    ],
)
def test_a_range_that_may_be_in_either_units_is_refused_where_that_matters(tmp_path, dtype, scale, bounds):
    path = write_vector(
        tmp_path / "a.nc", np.array([0, 100, 99, 102], dtype), _FillValue=99, scale_factor=scale, **bounds
    )
    np.testing.assert_allclose(read(array_of(path), [0, 1, 2]), [0, 100 * scale, np.nan])
    with pytest.raises(shmfeed.DataError, match=r"a\.nc\['x'\] may be in stored or in unpacked units.* 102 "):
        read(array_of(path))


def test_large_integers_are_never_rounded(tmp_path):
    exact = write_vector(tmp_path / "a.nc", np.int64([2**60, -1, 2**53]), _FillValue=-1)
    assert_reads(exact, "x", np.array([2.0**60, np.nan, 2.0**53]))
    assert_reads(write_vector(tmp_path / "b.nc", np.int64([2**53 + 1])), "x", np.int64([2**53 + 1]))
    with pytest.raises(shmfeed.DataError, match=r"c\.nc\['x'\].*would round"):
        read(array_of(write_vector(tmp_path / "c.nc", np.int64([2**53 + 1]), _FillValue=-1)))


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize("scale", ["0.5", [0.5, 2.0]])
def test_a_scale_that_is_not_one_number_is_refused(tmp_path, kind, scale):
    with pytest.raises(shmfeed.DataError, match=r"a\.nc\['x'\] has the scale_factor .* not one number"):
        shmfeed.arrays(write_vector(tmp_path / "a.nc", np.int16([1, 2]), kind, scale_factor=scale))


@pytest.mark.parametrize("dropped", [[], ["_Netcdf4Coordinates"], ["_Netcdf4Coordinates", "_Netcdf4Dimid"]])
def test_a_variable_is_as_long_as_its_unlimited_dimension(tmp_path, dropped):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("other", None)
        file.createVariable("time", "f8", ("time",))[:3] = [1, 2, 3]
        file.createGroup("g").createVariable("longest", "i2", ("time",))[:4] = 1
        file.createVariable("unrelated", "i2", ("other",))[:9] = 1
        file.createVariable("counts", "i2", ("time",))[:1] = 5
        file.createVariable("unwritten", "i2", ("time",), fill_value=-1)
        file.createVariable("ragged", file.createVLType("i4", "list"), ("time",))[0] = np.int32([1, 2])
    # Older versions of the library did not write these.
    with h5py.File(path, "r+") as file:
        for node in [*file.values(), file["g/longest"]]:
            for name in set(dropped) & set(node.attrs):
                del node.attrs[name]
    assert_reads(path, "time", np.array([1, 2, 3, np.nan]))
    for counts in (array_of(path, "counts"), unpacked(array_of(path, "counts"))):
        assert read(counts, [0]).tolist() == [5]
        with pytest.raises(shmfeed.DataError, match=r"counts.*only \(1,\) was written.*no _FillValue"):
            read(counts, [1])
    assert_reads(path, "unwritten", np.full(4, np.nan, "f4"))
    assert_reads(path, "ragged", np.fromiter([np.int32([1, 2]), *[np.int32([])] * 3], object))
    assert len(shmfeed.arrays(path, ("time", "g/longest"))) == 4


def test_strings_are_decoded_as_their_variable_says(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 1)
        variable = file.createVariable("x", str, ("n",))
        variable._Encoding = "latin-1"
        variable[0] = "é"
    assert read(array_of(tmp_path / "a.nc")).tolist() == ["é"]


def test_packed_rows_of_variable_length_are_not_delivered_packed(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 1)
        file.createVariable("x", file.createVLType("i2", "list"), ("n",)).scale_factor = 0.5
    with pytest.raises(shmfeed.DataError, match="packed rows of variable length"):
        shmfeed.arrays(tmp_path / "a.nc")


def test_the_records_of_a_streamed_file_are_counted_by_its_size(tmp_path):
    path = write(tmp_path / "a.nc", "NETCDF3_CLASSIC", {"a": ("i1", {}), "b": ("i2", {})})
    raw = path.read_bytes()
    path.write_bytes(raw[:4] + b"\xff" * 4 + raw[8:])
    assert_reads(path, "b", RAW.astype("i2"))


def test_a_missing_value_in_double_precision_marks_single_precision_values(tmp_path):
    path = write_vector(tmp_path / "a.nc", np.float32([1e20, 3]), missing_value=np.float64(1e20))
    assert_reads(path, "x", np.float32([np.nan, 3]))


@pytest.mark.parametrize("fill", [1e20, -999.9])
def test_a_fill_value_in_double_precision_marks_single_precision_values(tmp_path, fill):
    with scipy.io.netcdf_file(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2)
        variable = file.createVariable("x", "f4", ("n",))
        variable[:], variable._FillValue = [fill, 3], np.float64(fill)
    assert_reads(tmp_path / "a.nc", "x", np.float32([np.nan, 3]))
