"""The file systems that this process sees."""

import os
import re
from pathlib import Path
from typing import NamedTuple

TABLE = Path("/proc/self/mountinfo")


class Mount(NamedTuple):
    #: The `st_dev` of its files.
    device: int
    #: The folder of the file system that appears at `point`.
    root: str
    point: str
    kind: str
    options: list[str]


def mounts() -> list[Mount]:
    try:
        lines = TABLE.read_bytes().splitlines()
    except OSError:
        return []
    found = []
    for line in lines:
        # A space in a name is written as \040, and a varying number of fields comes before the dash.
        fields = [os.fsdecode(re.sub(rb"\\([0-7]{3})", _unescaped, field)) for field in line.split(b" ")]
        major, minor = map(int, fields[2].split(":"))
        kind = fields[fields.index("-") + 1]
        found.append(Mount(os.makedev(major, minor), fields[3], fields[4], kind, fields[-1].split(",")))
    return found


def _unescaped(octal: re.Match[bytes]) -> bytes:
    return bytes([int(octal[1], 8)])
