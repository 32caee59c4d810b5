"""What limits a feed, from two readings of its statistics.

If no client waits for batches, the model does. Otherwise it is whatever the workers spend most time on,
unless they are idle too, which leaves the way between them.
"""

from typing import NamedTuple

from shmfeed.protocol import ClientStats, Stats

# Taking a batch that is ready is timed as a wait too, so the share is never quite 0.
STARVED_SHARE = 0.1
# No model takes a step this quickly. Such a client spends its time on receiving.
LEAST_STEP_SECONDS = 300e-6
# In workers. One generator can keep only one busy, however many there are.
LEAST_BUSY = 0.4
SPARE_WORKERS_SHARE = 0.6

#: For each bottleneck: its name in a sentence, what workers are then doing, and the advice.
CAUSES = {
    "disk": (
        "the disk",
        "waiting for storage",
        "Copy the data to a local SSD, or leave RAM for the page cache. On network storage, add workers.",
    ),
    "decoding": (
        "decoding",
        "decompressing or decoding",
        "Add workers if cores are free. Or run `shmfeed repack` on arrays, and store images smaller.",
    ),
    "user": (
        "your code",
        "in your map, dataset or generator",
        "Add workers if cores are free. Or vectorise it in map_batch, or move it into the model.",
    ),
    "transport": (
        "the transport",
        "moving bytes",
        "Use larger batches if they are small. If they are large, send uint8 and convert it in the model.",
    ),
}


class Verdict(NamedTuple):
    #: "disk", "decoding", "user", "transport", "model", or "none" where nothing has been asked for.
    bottleneck: str
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.finding}\n{self.advice}"


class Pace(NamedTuple):
    """One client, between two readings."""

    batches: int
    seconds: float
    waiting_seconds: float

    @property
    def waiting_share(self) -> float:
        # A wait is reported as it ends, so it may have begun before the first reading.
        return min(self.waiting_seconds / self.seconds, 1.0) if self.seconds else 0.0


def pace(client: ClientStats, before: Stats, after: Stats) -> Pace:
    # Clients are told apart by the time of their first batch, since several may have one pid, or none.
    began = after.uptime_seconds - client.seconds
    for old in before.clients:
        if old.seconds and abs(before.uptime_seconds - old.seconds - began) < 1e-7:
            return Pace(
                client.batches_served - old.batches_served,
                client.seconds - old.seconds,
                client.waiting_seconds - old.waiting_seconds,
            )
    return Pace(client.batches_served, client.seconds, client.waiting_seconds)


def worker_seconds(before: Stats | None, after: Stats) -> dict[str, float]:
    names = {"disk": "disk", "decoding": "decode", "user": "user", "transport": "transport"}
    return {
        cause: max(getattr(after, f"{name}_seconds") - getattr(before, f"{name}_seconds", 0.0), 0.0)
        for cause, name in names.items()
    }


def judge(before: Stats, after: Stats, *, has_model: bool = True) -> Verdict:
    paces = [each for client in after.clients if (each := pace(client, before, after)).batches]
    if not paces and not after.batches_ready and not any(client.batches_served for client in after.clients):
        return Verdict("none", "No verdict: no client has taken a batch.", "Look again while training runs.")
    # A wait that spans the whole interval is not yet reported. It shows as a ring with nothing ready.
    waiting = max((each.waiting_share for each in paces), default=0.0 if after.batches_ready else 1.0)
    stepping = all(each.seconds - each.waiting_seconds > LEAST_STEP_SECONDS * each.batches for each in paces)
    if has_model and stepping and waiting < STARVED_SHARE:
        finding = f"The bottleneck is the model: it waits for data {waiting:.0%} of the time."
        return Verdict("model", finding, "Loading keeps up, so a faster loader would gain nothing.")
    spent = worker_seconds(before, after)
    busy: float | None = sum(spent.values()) / (after.uptime_seconds - before.uptime_seconds)
    if not paces or not busy:
        # One task outlasts the interval, so only the totals since the start tell anything.
        spent, busy = worker_seconds(None, after), None
    if waiting < STARVED_SHARE or not any(spent.values()) or (busy and busy < LEAST_BUSY):
        finding = "The bottleneck is the transport: the workers keep up, and the time goes on hand-overs."
        return Verdict("transport", finding, CAUSES["transport"][2])
    cause, workers = max(spent, key=spent.__getitem__), len(after.worker_pids)
    name, doing, advice = CAUSES[cause]
    if busy and cause != "transport" and workers > 1 and busy < SPARE_WORKERS_SHARE * workers:
        advice += (
            f" Only {busy:.1f} of {workers} workers are busy, though: before adding any, "
            "give more memory, or give a generator shards."
        )
    share = spent[cause] / sum(spent.values())
    return Verdict(cause, f"The bottleneck is {name}: workers spend {share:.0%} of their busy time {doing}.", advice)
