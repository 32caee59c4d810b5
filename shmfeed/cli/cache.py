"""`shmfeed cache`: what the disk cache holds, and clearing it."""

from typing import Annotated

import typer

from shmfeed.errors import printable


def command(
    clear: Annotated[bool, typer.Option("--clear", help="Delete every entry.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete the entries whose source has changed or gone.")
    ] = False,
) -> None:
    """List the disk cache, or clear it.

    It holds copies of data that has no random access, such as CSV and compressed .npz or .mat files. Each is
    made again when it is next needed, but clearing one that is in use may stop that run. SHMFEED_CACHE sets
    the folder.
    """
    from humanfriendly import format_size
    from humanfriendly.text import pluralize

    from shmfeed.sources import cache

    entries = [entry for entry in cache.entries() if entry.stale or clear or not prune]
    total = f"{pluralize(len(entries), 'entry', 'entries')}, {format_size(sum(e.size for e in entries))}"
    if clear or prune:
        cache.remove(entries)
        print(printable(f"Deleted {total}, from {cache.root()}."))
        return
    for entry in sorted(entries, key=lambda entry: -entry.size):
        print(printable(f"{format_size(entry.size):>10}  {entry.label}{'  (stale)' * entry.stale}"))
    print(printable(f"{total}, in {cache.root()}."))
