"""Reads the tables of docs/migrating.md, so that a test runs the code that they show."""

import re
from pathlib import Path

GUIDE = Path(__file__).resolve().parents[2] / "docs" / "migrating.md"


def table(heading):
    """For the first cell of each row, the pieces of code in its second."""
    lines = GUIDE.read_text().partition(f"| {heading} | shmfeed |\n")[2].partition("\n\n")[0].splitlines()[1:]
    cells = [line.strip("| ").split(" | ") for line in lines]
    return {old.replace("`", ""): re.findall("`(.+?)`", new) for old, new in cells}


class Rows:
    """One check for each row of a table. It gets that row's pieces of code."""

    def __init__(self, heading):
        self.code, self.checks = table(heading), {}

    def __call__(self, row):
        return lambda check: self.checks.setdefault(row, check)

    def check(self, row):
        self.checks[row](*self.code[row])
