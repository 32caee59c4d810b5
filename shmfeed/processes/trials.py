"""What the first template finds out about the user's code, on copies, before any worker runs it."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

from shmfeed.batching import snapshots
from shmfeed.batching.maker import Maker, Sizes
from shmfeed.batching.makers import make_plan
from shmfeed.batching.probing import OnCopy, refuse_cursors, trial_seconds
from shmfeed.batching.samplers import SamplerOrder
from shmfeed.errors import BudgetError, NeedsThreads
from shmfeed.linux import descriptors
from shmfeed.plan.budget import Demand
from shmfeed.plan.summary import Plan
from shmfeed.processes.control import Settings

# Before a budget is refused, so that the figure which is given holds for more than the first items.
THOROUGH_SECONDS = 3.0
EPOCHS_TRIED = 3


class Findings(NamedTuple):
    sizes: Sizes
    #: The parts of the user's objects that changed.
    changed: list[str]
    #: Whether workers can share what it set up: it left no thread running and nothing open.
    can_be_shared: bool
    answers_hold: bool
    epoch_effects: dict[str, list[str]]


def _examine(seconds: float, maker: Maker) -> Findings:
    maker.close_files()
    maker.guard.keep_errors()
    handles, generators = descriptors.count_handles(), len(maker.guard.seeder)
    sizes, changed = maker.try_out(seconds)
    if "CUDA" in str(maker.guard.last_error):
        # The caller's use of a GPU makes it unusable in a fork, but a fresh interpreter can do without it.
        raise NeedsThreads
    answers_hold = all(watch.first_answer_holds() for watch in maker.batcher.watches.values())
    maker.close_files()
    # Code that makes a generator on first use may make another in each process, as transformers' collators do.
    is_for_each_process = maker.sets_up_each_worker or len(maker.guard.seeder) > generators
    can_be_shared = descriptors.count_handles() == handles and not is_for_each_process
    return Findings(sizes, changed, can_be_shared, answers_hold, _epoch_effects(maker))


def _epoch_effects(maker: Maker) -> dict[str, list[str]]:
    """What `set_epoch` changes, with its values in the first epochs, so that the caller's own calls are recognised."""
    states, sampler = [], maker.recipe.order if isinstance(maker.recipe.order, SamplerOrder) else None
    for epoch in range(EPOCHS_TRIED) if maker.code.sets_epochs or (sampler and sampler.told) else ():
        if sampler:
            sampler.set_epoch(epoch)
        states.append(maker.code.state_in_epoch(epoch, maker.guard))
    changed = {path for before, after in pairwise(states) for path in snapshots.changes(before, after)}
    return {path: [str(state[path].content) if path in state else "" for state in states] for path in changed}


def plan(maker: Maker, on_copy: OnCopy, settings: Settings, page_table_bytes: int) -> tuple[Plan, bool]:
    """The plan, and whether the template itself may run the user's code."""
    summary = partial(make_plan, maker, page_table_bytes=page_table_bytes)
    if not maker.can_be_tried:
        effects = on_copy(_epoch_effects) if maker.code.sets_epochs else None
        return summary(maker.measure(0), epoch_effects=effects or {}), False
    findings: Findings | None = on_copy(partial(_examine, trial_seconds(maker, settings.memory)))
    if findings is None:
        return summary(Sizes()), False
    if findings.changed or not findings.answers_hold:
        refuse_cursors(maker, on_copy)
    maker.note_trial(findings.changed)
    summary = partial(summary, volatile=findings.changed, epoch_effects=findings.epoch_effects)
    result = summary(findings.sizes)
    try:
        Demand.here(result, settings.workers, shared=settings.name is not None).budget(settings.memory)
    except BudgetError:
        thorough: Findings = on_copy(partial(_examine, THOROUGH_SECONDS)) or findings
        result = summary(thorough.sizes)
    return result, findings.can_be_shared
