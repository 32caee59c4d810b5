"""A feed's passes under accelerate, and under transformers' Trainer, which is built on it."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from shmfeed.client import accelerate_gather, state
from shmfeed.client.core import Convert, FeedCore
from shmfeed.client.position import Position
from shmfeed.client.share import Steps
from shmfeed.errors import UsageError
from shmfeed.protocol import View


@dataclass(eq=False)
class Progress:
    """What accelerate reads of the loader that is under way, and what `accelerate_gather` does."""

    batch_size: int | None
    feed_batch: Any = None
    end_of_dataloader: bool = False
    #: accelerate would cut the last gathered batch to so many rows.
    remainder: int = 0


def attach(core: FeedCore, accelerator: Any, trainer: Any = None) -> None:
    """Raise unless the feed gives this process what accelerate would, and make its batches fit to be gathered."""
    processes = accelerator.num_processes
    for option in ("split_batches", "dispatch_batches"):
        if processes > 1 and getattr(accelerator, option):
            raise UsageError(
                f"accelerate's {option}=True cannot be honoured: each process reads its own batches from its feed. "
                'Leave it out, pass rank="auto" to the feed, and give the batch_size of one process.'
            )
    together = _processes_with_the_same_batch(accelerator, trainer)
    due = View(accelerator.process_index // together, processes // together)
    view = core.share_now(for_trainer=True).view
    if view != due and (together > 1 or not core.request.is_given):
        raise UsageError(
            f"Under accelerate this process takes share {due.rank} of {due.world_size}, but its feed has share "
            f"{view.rank} of {view.world_size}. Pass rank=accelerator.process_index // {together}, "
            f"world_size={due.world_size} to the feed."
        )
    accelerate_gather.allow_uneven_batches(accelerator)
    core.told_lengths.is_prepared = True


def told_length(core: FeedCore, *, gives_tensors: bool) -> int:
    """For `len`. A feed whose share the script has set itself never gives the undivided length."""
    steps, is_set = core.length(), core.request.is_given or core.came_divided
    if core.told_lengths.tells_undivided(can_be_undivided=gives_tensors and not is_set):
        return core.length(undivided=True)
    return steps


def _processes_with_the_same_batch(accelerator: Any, trainer: Any) -> int:
    """Tensor and context parallelism spread one batch over several."""
    config = accelerator.parallelism_config
    tensor, context = (config.tp_size, config.cp_size) if config else (1, 1)
    return int((trainer.get_tp_size() if trainer else tensor) * context)


def next_pass(core: FeedCore, convert: Convert, accelerator: Any, trainer: Any = None) -> Iterator[Any]:
    """During which accelerate knows the last batch, to end an accumulation of gradients there."""
    progress, gradients = Progress(core.info.identity["batch_size"]), accelerator.gradient_state
    if trainer:
        # It repeats each loss by its own setting, whatever the batch's size. It drops this after each evaluation.
        trainer.gather_function = _gather_for_trainer(trainer)
    else:
        core.told_lengths.check_schedulers(accelerator)
    gradients._add_dataloader(progress)
    try:
        yield from core.next_pass(lambda steps: _telling_the_last(convert(steps), progress))
    finally:
        gradients._remove_dataloader(progress)


def _gather_for_trainer(trainer: Any) -> Any:
    gather, size = trainer.gather_function, trainer.args.eval_batch_size
    wanted = (trainer.accelerator, size)
    if getattr(gather, "func", None) is accelerate_gather.gather_each_row and gather.args[1:] == wanted:
        return gather
    return partial(accelerate_gather.gather_each_row, gather, *wanted)


def _telling_the_last(steps: Iterator[tuple[Any, Position]], progress: Progress) -> Steps:
    """It reads one ahead, since an epoch's length may be unknown, and its last steps may fail whole."""
    current = next(steps, None)
    while current:
        following = next(steps, None)
        batch, after = current
        progress.feed_batch, progress.end_of_dataloader = batch, following is None
        yield batch, after.next_epoch if following is None and after.is_mid_epoch else after
        current = following


def pass_from(core: FeedCore, convert: Convert, step: int) -> Generator[Any, None, None]:
    """For the loader that `skip_first_batches` makes. It takes a batch ahead, and itself tells accelerate the last."""

    def one_behind(steps: Steps) -> Steps:
        received = core.bookmark.handed_out
        for batch, after in convert(steps):
            yield batch, received
            received = after

    return core.next_pass(one_behind, from_step=step)


def save(core: FeedCore) -> dict[str, Any]:
    """For `save_state`."""
    is_broken_off = core.bookmark.is_broken_off and core.share.view.world_size == 1
    return core.share.save(core.bookmark.handed_out) | {"broken_off": is_broken_off}


def load_epoch(core: FeedCore, saved: dict[str, Any]) -> None:
    """For `load_state`. A script passes over a DataLoader's trained batches itself, so the step is left to it."""
    # An epoch's number has a meaning in any pipeline.
    loaded, is_broken_off = state.load(saved, identity={}), bool(saved.get("broken_off"))
    # With no length to compare them to, any steps that are skipped at an epoch's edge are those of the one before.
    is_at_unknown_edge = not (loaded.position or core.info.known_length)
    epoch = loaded.epoch + 1 if is_broken_off else loaded.epoch
    core.bookmark.load(Position(epoch), follows_break=is_broken_off or is_at_unknown_edge)


def find_step(core: FeedCore, batches: int, accumulated: int) -> Position:
    """Where a Trainer was that asks to skip so many batches of a source of unknown length.

    It counts them from the start of epoch 0, as `accumulated` for each update, though an epoch's last may have fewer.
    """
    share, epoch = core.share_now(for_trainer=True), 0
    while share.is_end(Position(epoch, batches)):
        with closing(share.read(Position(epoch), may_skip=True)) as steps:
            updates = math.ceil(sum(1 for _ in steps) / accumulated)
        if not updates:
            break
        epoch, batches = epoch + 1, max(batches - updates * accumulated, 0)
    return Position(epoch, batches)
