"""`shmfeed inspect`, `repack` and `cache`."""

import h5py
import numpy as np
import pytest
import scipy.io
import typer
from array_checks import array_of, assert_reads, read
from typer.testing import CliRunner

import shmfeed
from shmfeed.cli import cache, inspect, repack
from shmfeed.formats import unpack
from shmfeed.formats.contiguous import Contiguous

DATA = np.random.default_rng(0).normal(size=(9, 4, 30)).astype("f4")


def run(module, *arguments):
    app = typer.Typer()
    app.command()(module.command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def pasted(output):
    names = {}
    exec(output[output.index("\nimport shmfeed\n") :], names)
    return names["pipeline"].source


def test_the_pipeline_that_inspect_suggests_works_for_every_file_of_the_corpus(corpus):
    paths = [path for path in sorted(corpus.glob("*/*")) if path.parent.name != "images"]
    for path in [*paths, corpus / "images"]:
        output = run(inspect, path)
        if path.name == "jhdf_userblock.hdf5":
            assert "Nothing here has rows" in output
        else:
            for column in pasted(output).columns:
                assert len(column.read(np.array([0]))) == 1


def test_inspect_shows_shapes_chunks_and_how_each_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=DATA, chunks=(3, 4, 30), compression="lzf")
        file["y\x1b[2J\nz"], file["scalar"] = np.arange(9), 1
    output = run(inspect, tmp_path / "a.h5")
    assert "(9, 4, 30)  float32  chunks (3, 4, 30), lzf  axis 0: chunks of 3 rows, mixed in a window" in output
    assert "it is a scalar" in output
    assert "\x1b" not in output and "\nz" not in output
    assert [column.row_shape for column in pasted(output).columns] == [(4, 30), ()]


def test_inspect_finds_a_mat_files_axis_or_says_that_it_guessed(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": DATA, "y": np.ones((1, 9))})
    assert "('x', 'y'), axis=(0, 1))\n" in run(inspect, tmp_path / "a.mat")
    scipy.io.savemat(tmp_path / "a.mat", {"x": DATA})
    assert "Check the axis" in run(inspect, tmp_path / "a.mat")


def test_repack_joins_shards_into_a_contiguous_copy_with_samples_first(tmp_path, monkeypatch):
    monkeypatch.setattr(unpack, "PIECE_BYTES", 1000)
    for index, part in enumerate(np.split(DATA, 3, axis=2)):
        variables = {"x": part, "s": {"y": part[0, :1] > 0}, "note": "text"}
        scipy.io.savemat(tmp_path / f"{index}.mat", variables, do_compression=True)
    assert "Left out" in run(repack, tmp_path / "*.mat", "-o", tmp_path / "fast.h5")
    assert isinstance(assert_reads(tmp_path / "fast.h5", "x", np.moveaxis(DATA, 2, 0)), Contiguous)
    with h5py.File(tmp_path / "fast.h5") as file:
        assert file.attrs["shmfeed_format"] == 1
        np.testing.assert_array_equal(file["s/y"], DATA[0, :1].T > 0, strict=True)


def test_repack_copies_every_kind_of_fixed_size_row(corpus, tmp_path):
    for name in ("jhdf_compound.hdf5", "jhdf_compact.hdf5", "pyfive_datatypes.hdf5", "pytables_enum.h5"):
        run(repack, corpus / "hdf5" / name, "-o", tmp_path / name)
        with h5py.File(tmp_path / name) as copy, h5py.File(corpus / "hdf5" / name) as original:
            keys = []
            copy.visit(keys.append)
            datasets = [key for key in keys if isinstance(copy[key], h5py.Dataset)]
            assert datasets
            for key in datasets:
                np.testing.assert_array_equal(copy[key][()], original[key][()])


def test_repack_overwrites_nothing(tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    (tmp_path / "link").symlink_to("a.npy")
    for output in ("a.npy", "link"):
        with pytest.raises(shmfeed.UsageError, match="overwrites nothing"):
            run(repack, tmp_path / "a.npy", "-o", tmp_path / output)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), DATA)


@pytest.mark.parametrize("fault", [np.flipud, np.fliplr, np.negative])
def test_a_copy_that_differs_is_never_kept(tmp_path, monkeypatch, fault):
    np.save(tmp_path / "a.npy", DATA)
    put = unpack._put
    monkeypatch.setattr(unpack, "_put", lambda file, at, values, dtype: put(file, at, fault(values), dtype))
    with pytest.raises(shmfeed.DataError, match="differs"):
        run(repack, tmp_path / "a.npy", "-o", tmp_path / "fast.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npy"]


def test_cache_lists_prunes_and_clears(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_CACHE", str(tmp_path / "cache"))
    for name in ("kept", "gone"):
        np.savez_compressed(tmp_path / name, x=DATA)
        read(array_of(tmp_path / f"{name}.npz"), [0])
    (tmp_path / "gone.npz").unlink()
    listed = run(cache)
    assert "gone.npz['x']  (stale)\n" in listed and "kept.npz['x']\n" in listed
    assert "Deleted 1 entry" in run(cache, "--prune")
    assert "kept.npz" in run(cache)
    run(cache, "--clear")
    assert run(cache).startswith("0 entries")
