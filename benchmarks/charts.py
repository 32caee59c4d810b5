"""Two charts, drawn from saved results."""

import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from benchmarks.suite import MB, number

OURS, PROCESSES, IN_PROCESS = "#d1495b", "#30638e", "#aab3bd"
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
    colours = iter(["#00798c", "#66a182", "#edae49", PROCESSES])
    for name, points in table["figures"].items():
        workers, sizes = zip(*points, strict=True)
        colour, style = (
            OURS if name.startswith("shmfeed") else next(colours),
            "--" if "sparse" in name else "-",
        )
        axes.plot(workers, [size / MB for size in sizes], style, marker="o", color=colour, label=name)
    axes.axhline(512 * 2**20 / MB, color=OURS, linestyle=":", linewidth=1, label="shmfeed's budget, 512 MiB")
    axes.set(title=table["title"], xlabel="workers", ylabel="peak memory, MB", xlim=0, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def _colour(name: str) -> str:
    return OURS if name == "shmfeed" else PROCESSES if name.endswith(("processes", "DataLoader")) else IN_PROCESS


def speed(tables: dict[str, Any], path: Path) -> None:
    """Each peer is shown at its best, whether that was tuned or as in its tutorial."""
    columns = min(len(tables), 2)
    lines = -(-len(tables) // columns)
    figure = plt.figure(figsize=(5 * columns, 3.1 * lines), layout="constrained")
    for place, (title, table) in enumerate(tables.items(), 1):
        ranked = sorted((statistics.median(each["rates"]), name) for name, each in table["figures"].items())
        best = {name.split(",")[0]: rate for rate, name in ranked}
        names = sorted(best, key=best.__getitem__)
        axes = figure.add_subplot(lines, columns, place)
        bars = axes.barh(names, [best[n] for n in names], color=list(map(_colour, names)))
        axes.bar_label(bars, [number(best[name]) for name in names], padding=3)
        axes.set(title=title, xlabel=table["header"][1].split(":")[0], xticks=[])
        axes.margins(x=0.18)
    kinds = {"shmfeed": OURS, "worker processes": PROCESSES, "inside the trainer's process": IN_PROCESS}
    handles = [Patch(color=colour, label=label) for label, colour in kinds.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def draw(results: Path, folder: Path) -> None:
    plt.switch_backend("agg")
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    folder.mkdir(parents=True, exist_ok=True)
    if table := _first_table(results / "memory.json"):
        memory(table, folder / "memory.png")
    if tables := {title: t for name, title in PANELS.items() if (t := _first_table(results / f"{name}.json"))}:
        speed(tables, folder / "speed.png")
