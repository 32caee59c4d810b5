"""Two charts, drawn from saved results."""

import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.suite import MB, number

OURS, PEER = "#d1495b", "#8d99a6"
PANELS = {
    "rows": "Shuffled 48 KB rows of HDF5",
    "gzip": "Shuffled 48 KB rows of gzip HDF5",
    "jpeg": "A JPEG folder",
    "big-batches": "19 MB batches from user code",
}


def _first_table(path: Path) -> Any:
    tables = json.loads(path.read_text()) if path.exists() else []
    return tables[0] if tables and tables[0]["figures"] else None


def memory(table: Any, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    colours = iter(["#00798c", "#66a182", "#edae49", PEER])
    for name, points in table["figures"].items():
        workers, sizes = zip(*points, strict=True)
        colour, style = (
            OURS if name.startswith("shmfeed") else next(colours),
            "--" if "sparse" in name else "-",
        )
        axes.plot(workers, [size / MB for size in sizes], style, marker="o", color=colour, label=name)
    axes.set(title=table["title"], xlabel="workers", ylabel="peak memory, MB", xlim=0, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def speed(tables: dict[str, Any], path: Path) -> None:
    """Each library is shown at its best, whichever way of using it that was."""
    columns = min(len(tables), 2)
    lines = -(-len(tables) // columns)
    figure = plt.figure(figsize=(5 * columns, 2.6 * lines), layout="constrained")
    for place, (title, table) in enumerate(tables.items(), 1):
        ranked = sorted((statistics.median(each["rates"]), name) for name, each in table["figures"].items())
        best = {name.split(",")[0].removesuffix(" threads").removesuffix(" processes"): rate for rate, name in ranked}
        names = sorted(best, key=best.__getitem__)
        axes = figure.add_subplot(lines, columns, place)
        bars = axes.barh(names, [best[n] for n in names], color=[OURS if n == "shmfeed" else PEER for n in names])
        axes.bar_label(bars, [number(best[name]) for name in names], padding=3)
        axes.set(title=title, xlabel=table["header"][1].split(":")[0], xticks=[])
        axes.margins(x=0.18)
    figure.savefig(path, dpi=130)


def draw(results: Path, folder: Path) -> None:
    plt.switch_backend("agg")
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    folder.mkdir(parents=True, exist_ok=True)
    if table := _first_table(results / "memory.json"):
        memory(table, folder / "memory.png")
    if tables := {title: t for name, title in PANELS.items() if (t := _first_table(results / f"{name}.json"))}:
        speed(tables, folder / "speed.png")
