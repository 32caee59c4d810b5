import netCDF4
import numpy as np
import pytest
from array_checks import array_of, assert_reads, names_in, read

from shmfeed.sources.contiguous import Contiguous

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


def test_groups_strings_and_variables_named_like_a_dimension_are_found(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2)
        file.createDimension("m", 3)
        file.createVariable("m", "i4", ("n",))[:] = [5, 6]
        file.createGroup("g").createVariable("names", str, ("n",))[:] = np.array(["é", "b"], object)
    assert sorted(names_in(tmp_path / "a.nc")) == ["g/names", "m"]
    assert read(array_of(tmp_path / "a.nc", "g/names")).tolist() == ["é", "b"]
    assert read(array_of(tmp_path / "a.nc", "m")).tolist() == [5, 6]
