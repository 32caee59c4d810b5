"""The options of a run, the list of benchmarks, and the tables that they report."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
MB = 1e6


@dataclass
class Options:
    data: Path = Path()
    quick: bool = False
    runs: int = 3
    only: Sequence[str] = ()
    minutes: float = 30

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def wants(self, contestant: str) -> bool:
        return not self.only or any(part.lower() in contestant.lower() for part in self.only)


#: Set by the command, and valid only in its process: contestants get their values through closures.
options = Options()


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The figures unrounded, for the charts.
    figures: dict[str, Any] = field(default_factory=dict)

    def markdown(self) -> str:
        lines = ["| " + " | ".join(row) + " |" for row in [self.header, *self.rows]]
        lines.insert(1, "|---" * len(self.header) + "|")
        notes = "".join(f"- {note}\n" for note in self.notes)
        return f"### {self.title}\n\n" + "\n".join(lines) + f"\n\n{notes}"


Benchmark = Callable[[], Iterator[Table]]
BENCHMARKS: dict[str, Benchmark] = {}


def benchmark(function: Benchmark) -> Benchmark:
    BENCHMARKS[function.__name__.replace("_", "-")] = function
    return function


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"
