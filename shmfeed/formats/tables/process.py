"""Runs the conversion in a process of its own, since Arrow's threads and heap would stay in the trainer."""

import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

from shmfeed import interpreter
from shmfeed.errors import DataError, ShmfeedError, import_extra
from shmfeed.formats.tables.request import Request


def run(request: Request, folder: Path, label: str) -> None:
    environment = interpreter.environment() | {"OPENBLAS_NUM_THREADS": "1"}
    command, pipe = interpreter.command(__name__), subprocess.PIPE
    # In a session of its own, Ctrl-C reaches it only as the end of its input, and prints no second traceback.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True) as child:
        assert child.stdin and child.stdout
        child.stdin.write(pickle.dumps((request, folder, label)))
        child.stdin.flush()
        answer = child.stdout.read()
    if not answer:
        raise DataError(
            f"The process that was converting {label} ended with status {child.returncode}. "
            "See its output above, and check the file and the machine's free memory."
        )
    if error := pickle.loads(answer):
        raise error


class _NoPandas:
    """Arrow loads pandas wherever it is installed, which costs more than converting a small file."""

    # The usual way to hide a module, None in `sys.modules`, makes Arrow fail.
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _leave_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_the_parent, daemon=True).start()
    sys.meta_path.insert(0, _NoPandas())
    answer = None
    try:
        import_extra("pyarrow", "tables", "shmfeed.table")
        from shmfeed.formats.tables.convert import convert

        convert(*arguments)
    except (ShmfeedError, OSError) as error:
        answer = error
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    sys.stdout.buffer.write(pickle.dumps(answer))
    sys.stdout.flush()
    # Arrow's read-ahead thread may be inside Python code, where an orderly exit would wait for ever.
    os._exit(0)


if __name__ == "__main__":
    main()
