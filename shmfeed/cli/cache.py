"""`shmfeed cache`: what the disk cache holds, and clearing it."""

from typing import Annotated

import typer
from humanfriendly import format_size
from humanfriendly.text import pluralize

from shmfeed.errors import printable
from shmfeed.storage import cache


def command(
    clear: Annotated[bool, typer.Option("--clear", help="Delete every entry that is not in use.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete the entries whose source has changed or gone.")
    ] = False,
) -> None:
    """List the disk cache, or clear it.

    It holds copies of data that has no random access, such as CSV and compressed .npz or .mat files. Each is
    made again when it is next needed. One that a running program uses is kept. SHMFEED_CACHE sets the folder.
    """

    def total(entries: list[cache.Entry]) -> str:
        return f"{pluralize(len(entries), 'entry', 'entries')}, {format_size(sum(entry.size for entry in entries))}"

    entries = [entry for entry in cache.entries() if entry.stale or clear or not prune]
    if clear or prune:
        removed = cache.remove(entries)
        print(printable(f"Deleted {total(removed)}, from {cache.root()}."))
        if kept := [entry for entry in entries if entry not in removed]:
            print(f"Kept {total(kept)}, in use. End the programs that use them, and run this again.")
        return
    for entry in sorted(entries, key=lambda entry: -entry.size):
        print(printable(f"{format_size(entry.size):>10}  {entry.label}{'  (stale)' if entry.stale else ''}"))
    print(printable(f"{total(entries)}, in {cache.root()}."))
