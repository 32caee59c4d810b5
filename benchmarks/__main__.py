"""Races shmfeed against other loaders, and prints the results as Markdown."""

import argparse
import compileall
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import shmfeed
from benchmarks.suite import BENCHMARKS, Table, options

MODULES = ["contiguous", "user_code", "forks", "dataloaders", "formats", "sharing", "faults", "interfaces", "matrix"]
ONLY_BY_NAME = ["soak", "dataloader-images"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all but {ONLY_BY_NAME})")
    add("--quick", action="store_true", help="tiny data and runs: checks the suite, and measures nothing")
    add("--runs", type=int, help="timed runs of each contestant (default: 3, or 1 with --quick)")
    add("--only", action="append", default=[], metavar="CONTESTANT", help="part of a name; may be repeated")
    add(
        "--data",
        type=Path,
        default=Path(tempfile.gettempdir(), "shmfeed-benchmarks"),
        metavar="DIR",
        help="keeps the generated files (about 15 GB), the results and the log (default: %(default)s)",
    )
    add(
        "--charts",
        type=Path,
        metavar="DIR",
        help="draw memory.png and speed.png there, from the saved results",
    )
    add("--saved", action="store_true", help="run nothing, and print the saved results")
    add("--minutes", type=float, default=30, help="the length of the soak (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}. There are: {', '.join(BENCHMARKS)}")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


def run(name: str, path: Path) -> bool:
    start, tables = time.monotonic(), []
    try:
        for table in BENCHMARKS[name]():
            print(table.markdown(), flush=True)
            tables.append(asdict(table))
            # A run of some contestants must not replace a whole one.
            if not options.only:
                path.write_text(json.dumps(tables, indent=1))
    except Exception:
        traceback.print_exc()
        return False
    finally:
        print(f"[{name}: {time.monotonic() - start:.0f} s]", file=sys.stderr)
    return True


def main() -> int:
    for module in MODULES:
        import_module(f"benchmarks.{module}")
    arguments = parse()
    options.data, options.quick, options.only = arguments.data.resolve(), arguments.quick, arguments.only
    options.runs, options.minutes = arguments.runs or options.pick(3, 1), arguments.minutes
    results = options.data / options.pick("results", "quick-results")
    results.mkdir(parents=True, exist_ok=True)
    # Paused contestants cannot notice that this process has gone, so it must unwind and end them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # An installed package has its bytecode, as the peers do. A checkout may not, and would start more slowly.
    compileall.compile_dir(Path(shmfeed.__file__).parent, quiet=1)
    succeeded = True
    with tempfile.TemporaryDirectory() as runtime:
        os.environ["SHMFEED_RUNTIME_DIR"] = runtime
        os.environ["SHMFEED_CACHE"] = str(options.data / "cache")
        os.environ["BENCHMARK_LOG"] = str(options.data / "contestants.log")
        for name in arguments.names or [name for name in BENCHMARKS if name not in ONLY_BY_NAME]:
            path = results / f"{name}.json"
            if not arguments.saved:
                succeeded &= run(name, path)
            elif path.exists():
                print(*(Table(**table).markdown() for table in json.loads(path.read_text())), sep="\n")
    if arguments.charts:
        import_module("benchmarks.charts").draw(results, arguments.charts)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
