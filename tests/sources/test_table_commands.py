"""`inspect` and `peek` show a table with a doubtful column, and give advice that can be followed."""

import subprocess
import sys
import zipfile

import pytest


@pytest.fixture
def run(tmp_path):
    (tmp_path / "t.csv").write_text('time,count,v\n0930,"1,234",1.5\n1000,987,2.5\n')

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "shmfeed", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        return " ".join((done.stdout + done.stderr).split())

    return run


def test_inspect_shows_each_doubt_beside_the_other_columns(run):
    shown = run("inspect", "t.csv")
    assert "time in doubt: it has '0930'. It may be a code. Pass numbers=['time']" in shown
    assert "count in doubt: it has '1,234'. Pass decimal=" in shown
    assert "v float64" in shown and "--option" in shown
    assert "shmfeed.table('t.csv', ['v'])" in shown
    shown = run("inspect", "t.csv", "--option", "numbers=['time']", "--option", "decimal=.")
    assert "shmfeed.table('t.csv', ['time', 'count', 'v'], numbers=['time'], decimal='.')" in shown


def test_peek_takes_the_options_that_its_error_names(run):
    error = run("peek", "t.csv", status=1)
    assert "numbers=['time']" in error and "--option" in error
    shown = run("peek", "t.csv", "--option", "numbers=['time']", "--option", 'decimal="."')
    assert "930" in shown and "1234" in shown
    assert "no option 'decimals'" in run("peek", "t.csv", "--option", "decimals=.", status=1)


@pytest.mark.parametrize("command", ["inspect", "peek"])
@pytest.mark.parametrize(("member", "advice"), [("t.csv", "Unzip it"), ("[Content_Types].xml", "sheet as CSV")])
def test_a_zip_archive_without_arrays_gets_the_advice_for_tables(run, tmp_path, command, member, advice):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr(member, "a,b\n1,2\n")
    assert advice in run(command, "t.zip", status=1)
