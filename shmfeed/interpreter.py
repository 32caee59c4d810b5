"""The command for a fresh interpreter that finds modules wherever this process does."""

import os
import sys

# PYTHONPATH cannot carry a folder with a colon in its name, so the whole list travels in a variable of our own.
_PATH, _SEPARATOR = "SHMFEED_PYTHON_PATH", "\x1f"
_RUN = (
    f"import os, runpy, sys; sys.path[:] = os.environ[{_PATH!r}].split({_SEPARATOR!r}); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def command(module: str, *arguments: str) -> list[str]:
    """As `python -m module`. It needs `environment()`, or to inherit that."""
    return [sys.executable, "-P", "-c", _RUN, module, *arguments]


def environment() -> dict[str, str]:
    folders = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
    # For `sitecustomize`, and for interpreters that the user's code starts.
    plain = os.pathsep.join(folder for folder in folders if os.pathsep not in folder)
    return {**os.environ, _PATH: _SEPARATOR.join(folders), "PYTHONPATH": plain}
