import os
import tempfile
from pathlib import Path

import pytest

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"


@pytest.fixture(scope="session", autouse=True)
def private_folders():
    """Tests never meet the user's own servers or cache."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHMFEED_CACHE", os.path.join(folder, "cache"))
        patch.setenv("SHMFEED_RUNTIME_DIR", os.path.join(folder, "run"))
        yield


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the corpus of real files is not beside this checkout")
    return CORPUS


@pytest.fixture(autouse=True)
def _short_search_for_generators(request, monkeypatch):
    """Each start looks for random generators in the globals of the code that it is given.

    These names lead to all of pytest and to every other case, which would take most of each test's time.
    """
    is_table_of_remedies = request.path.parent.name == "remedies"
    for name in "__loader__", "__spec__", *["CASES"] * is_table_of_remedies:
        monkeypatch.delitem(vars(request.module), name, raising=False)
