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
