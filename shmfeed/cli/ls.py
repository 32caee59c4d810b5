"""`shmfeed ls`: the servers that are running."""

from contextlib import closing

from humanfriendly import format_timespan

from shmfeed import runtime
from shmfeed.cli import text
from shmfeed.client.feed import dial
from shmfeed.errors import ServerError, printable


def command() -> None:
    """List the running servers.

    SHMFEED_RUNTIME_DIR sets the folder in which they are found.
    """
    with runtime.Folder() as folder:
        names = folder.servers()
    if not names:
        print(printable(f"No server is running in {folder.path}."))
        return
    print(text.columns([("name", "pid", "workers", "clients", "budget", "served", "state"), *map(_row, names)]))


def _row(name: str) -> tuple[object, ...]:
    try:
        with closing(dial(name, 0, observer=True)) as connection:
            stats = connection.stats()
    except ServerError as error:
        return name, *"-----", str(error).partition(". ")[0]
    state = f"up {format_timespan(round(stats.uptime_seconds), max_units=2)}"
    workers, clients = len(stats.worker_pids), len(stats.clients)
    return name, stats.pid, workers, clients, text.size(stats.budget_bytes), stats.batches_served, state
