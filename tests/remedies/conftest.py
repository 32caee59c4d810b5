import pytest


@pytest.fixture(autouse=True)
def _short_search_for_generators(request, monkeypatch):
    """Each start looks for random generators in the globals of the code that it is given.

    These names lead to all of pytest and to every other case, which would take most of each test's time.
    """
    for name in "__loader__", "__spec__", "CASES":
        monkeypatch.delitem(vars(request.module), name, raising=False)
