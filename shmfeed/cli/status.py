"""`shmfeed status`: what a server is doing, and what limits it."""

import json
import re
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from shmfeed import runtime
from shmfeed.cli import text, verdict
from shmfeed.client.feed import dial
from shmfeed.errors import ServerError
from shmfeed.linux import sockets
from shmfeed.protocol import Stats

CLEAR_SCREEN = "\x1b[H\x1b[J"


def command(
    name: Annotated[str | None, typer.Argument(help="The server. Default: the only one running.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Report again after each interval.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each report as one line of JSON.")] = False,
    interval: Annotated[float, typer.Option(min=0.05, max=86400, help="The seconds to measure for.")] = 1,
) -> None:
    """Show a server's rates, memory and clients, and say what the bottleneck is."""
    name = _only_server() if name is None else name
    with closing(dial(name, 0, observer=True)) as connection:
        after = connection.stats()
        while True:
            time.sleep(interval)
            before, after = after, connection.stats()
            report = _report(name, before, after, visible=sockets.peer_of(connection.socket)[0] == after.pid)
            shown = json.dumps(report) if as_json else _describe(report)
            if watch and not as_json:
                shown = f"{CLEAR_SCREEN if sys.stdout.isatty() else ''}{shown}\n"
            print(shown, flush=True)
            if not watch:
                return


def _only_server() -> str:
    with runtime.Folder() as folder:
        names = folder.servers()
    if not names:
        raise ServerError(f"No server is running in {folder.path}. Start one with `shmfeed serve`.")
    if len(names) > 1:
        raise ServerError(f"Several servers are running: {', '.join(names)}. Name one.")
    return names[0]


def _memory(stats: Stats) -> int | None:
    """As the budget counts it: anonymous PSS, page tables, and the part of the arena that has been used."""
    try:
        accounts = "".join(
            Path(f"/proc/{pid}/{file}").read_text()
            for pid in (stats.pid, *stats.template_pids, *stats.worker_pids)
            for file in ("smaps_rollup", "status")
        )
    except OSError:
        return None
    kilobytes = re.findall(r"^(?:Pss_Anon|VmPTE):\s*(\d+)", accounts, re.MULTILINE)
    return stats.arena_touched_bytes + 1024 * sum(map(int, kilobytes))


def _report(name: str, before: Stats, after: Stats, *, visible: bool) -> dict[str, Any]:
    seconds = after.uptime_seconds - before.uptime_seconds
    capacity = seconds * max(len(after.worker_pids), 1)
    clients = []
    for client in after.clients:
        pace = verdict.pace(client, before, after)
        clients.append(
            asdict(client) | {"batches_per_second": pace.batches / seconds, "waiting_share": pace.waiting_share}
        )
    return {
        "name": name,
        **asdict(after),
        "clients": clients,
        "memory_bytes": _memory(after) if visible else None,
        **{
            f"{count}_per_second": (getattr(after, count) - getattr(before, count)) / seconds
            for count in ("batches_made", "batches_served", "bytes_served")
        },
        "worker_shares": {
            cause: min(spent / capacity, 1.0) for cause, spent in verdict.worker_seconds(before, after).items()
        },
        "verdict": verdict.judge(before, after)._asdict(),
    }


def _describe(report: dict[str, Any]) -> str:
    def size(key: str) -> str:
        return "unknown" if report[key] is None else text.size(report[key])

    shares = ", ".join(f"{cause} {share:.0%}" for cause, share in report["worker_shares"].items())
    made, served = (text.rate(report[f"batches_{which}_per_second"]) for which in ("made", "served"))
    summary = [
        ("server", f"{report['name']}, pid {report['pid']}, up {report['uptime_seconds']:,.0f} s"),
        ("memory", f"{size('memory_bytes')} of {size('budget_bytes')}"),
        ("ring", f"{size('arena_used_bytes')} of {size('arena_bytes')}, {report['batches_ready']} batches ready"),
        ("made", f"{made} batches/s"),
        ("served", f"{served} batches/s, {size('bytes_served_per_second')}/s"),
        ("workers", f"{len(report['worker_pids'])}: {shares}"),
        ("faults", f"{report['skipped']} samples skipped, {report['workers_replaced']} workers replaced"),
    ]
    clients = [
        (
            client["pid"] or "-",
            f"{client['rank']} of {client['world_size']}",
            client["epoch"],
            client["step"],
            text.rate(client["batches_per_second"]),
            f"{client['waiting_share']:.0%}",
            text.size(client["leased_bytes"]),
        )
        for client in report["clients"]
    ]
    heading = ("client", "rank", "epoch", "step", "batches/s", "waiting", "holds")
    listing = text.columns([heading, *clients]) if clients else "No client is connected."
    return f"{text.columns(summary)}\n\n{listing}\n\n{verdict.Verdict(**report['verdict'])}"
