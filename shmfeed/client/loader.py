"""What a Feed and `feed.torch()` have in common: either may be given to a loop of the user's, or to a trainer.

A loader that gives tensors passes for a torch DataLoader without being one, since libraries make a DataLoader again
from its attributes, and that would bypass the feed. Lightning's Trainer, which takes any iterable as it is, is shown
no DataLoader. accelerate is told that this one is prepared, and its `skip_first_batches` is shown parts that lead back
to the feed. A DataLoader that anyone else makes from the sampler or the `collate_fn` raises.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NoReturn

from shmfeed.client import accelerate_passes, accelerate_skip, lightning_frames
from shmfeed.client.callers import Caller, caller
from shmfeed.client.core import Convert, FeedCore
from shmfeed.client.lightning_passes import LightningPasses
from shmfeed.errors import UsageError


def _refuse_rebuilding(*_: object) -> NoReturn:
    raise UsageError(
        "A DataLoader was made around a feed, or from its attributes. Use feed.torch() in place of that DataLoader. "
        "For transformers' Trainer, return it from get_train_dataloader, get_eval_dataloader or get_test_dataloader."
    )


def _is_skipping() -> bool:
    return caller().is_function("accelerate", "skip_first_batches")


class Loader:
    # A DataLoader's settings that mean nothing here, and those of one that accelerate has prepared.
    num_workers = timeout = 0
    pin_memory = persistent_workers = _non_blocking = False
    prefetch_factor = worker_init_fn = multiprocessing_context = None
    rng_types = synchronized_generator = torch_device_mesh = None
    iteration = accelerate_skip.NO_EPOCH
    # With these, accelerate cuts no rows from what it gathers, and puts the position in its checkpoints.
    _drop_last = use_stateful_dataloader = True

    __getitems__ = _refuse_rebuilding

    def __init__(self, core: FeedCore, lightning: LightningPasses) -> None:
        self._core, self._lightning = core, lightning
        self._gives_tensors = core.info.keeps_types
        #: Where its tensors go. None leaves them on the CPU.
        self.device: Any = None
        self._accelerator: Any = None
        #: The epochs by which a resumed transformers' Trainer counts too few.
        self._uncounted_epochs = 0

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's steps in a whole epoch. Until accelerate prepares it, those of all ranks, as in a DataLoader."""
        return accelerate_passes.told_length(self._core, gives_tensors=self._gives_tensors)

    # ---- Passes

    def _next_pass(self, convert: Convert) -> Iterator[Any]:
        if lightning := lightning_frames.reading():
            return self._lightning.next_pass(lightning, convert)
        trainer = self._transformers_trainer()
        if accelerator := trainer.accelerator if trainer else self._accelerator:
            return accelerate_passes.next_pass(self._core, self._as_tensors(), accelerator, trainer)
        return self._core.told_lengths.unprepared_pass(self._core.next_pass(convert))

    def _as_tensors(self) -> Convert:
        # A plain Feed must not import torch.
        import torch

        from shmfeed.client.torch_tensors import tensors

        return partial(tensors, device=self.device or torch.device("cpu"), info=self._core.info)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. A position that was loaded within it still holds."""
        if self._transformers_trainer():
            self._uncounted_epochs = self._uncounted_epochs if epoch else 0
            epoch += self._uncounted_epochs
        self._core.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as small JSON data."""
        if trainer := lightning_frames.reading():
            return self._lightning.state(trainer)
        if caller().is_function("accelerate", "save_accelerator_state"):
            return accelerate_passes.save(self._core)
        return self._core.share.save(self._core.bookmark.handed_out)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Make the next pass, or the next `fit`, go on from a saved position. The world size may differ."""
        if caller().is_function("accelerate", "load_accelerator_state") and not self._accelerator_keeps_steps():
            accelerate_passes.load_epoch(self._core, saved)
        else:
            self._core.load(saved)

    # ---- A DataLoader's attributes

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this where the type itself does not match."""
        asking = caller()
        if asking.is_function("accelerate", "prepare"):
            self._require_tensors(asking)
        if self._gives_tensors and asking.module.startswith("keras.src.trainers.data_adapters"):
            # It would take this for a DataLoader, and start every fit at epoch 0.
            raise UsageError("Keras was given a feed in place of a DataLoader. Give it feed.keras() instead.")
        if not self._passes_for_dataloader():
            return type(self)
        if _is_skipping():
            # The loader that it then makes has `set_epoch`.
            return import_module("accelerate.data_loader").DataLoaderShard  # type: ignore[no-any-return]
        return import_module("torch.utils.data").DataLoader  # type: ignore[no-any-return]

    def __reduce__(self) -> Any:
        return self._core.__reduce__()

    def _passes_for_dataloader(self) -> bool:
        return self._gives_tensors and not lightning_frames.reading()

    @property
    def batch_size(self) -> int | None:
        return self._core.info.identity["batch_size"]  # type: ignore[no-any-return]

    @property
    def drop_last(self) -> bool:
        return bool(self._core.info.identity["drop_last"])

    @property
    def dataset(self) -> Any:
        """The user's own. Where that is not in this process, a stand-in, which has a length only if that is known."""
        dataset, info = self._core.dataset, self._core.info
        if dataset is None:
            rows_each = info.unit if info.replays else 1
            dataset = SimpleNamespace() if info.counts else range(info.identity["length"] * rows_each)
        if _is_skipping():
            self._require_tensors(caller())
            return accelerate_skip.StepDataset(dataset, self._pass_from, self.set_epoch)
        return dataset

    @property
    def batch_sampler(self) -> Any:
        if not self._passes_for_dataloader():
            raise AttributeError("Only feed.torch() has a sampler and a batch_sampler.")
        if _is_skipping():
            return accelerate_skip.StepSampler(self._core.length)
        from shmfeed.client.torch_samplers import FeedBatchSampler

        return FeedBatchSampler(self._core)

    @property
    def sampler(self) -> Any:
        return None if _is_skipping() else self.batch_sampler.sampler

    @property
    def collate_fn(self) -> Any:
        return accelerate_skip.unchanged if _is_skipping() else _refuse_rebuilding

    @property
    def generator(self) -> Any:
        # With none, a DataLoader draws from torch's own, and a resumed run would get other dropout masks.
        return import_module("torch").Generator() if _is_skipping() else None

    # ---- accelerate, and transformers' Trainer

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this first, and returns as it is a loader that says yes."""
        asking = caller()
        if accelerator := asking.instance_of("accelerate.accelerator", "Accelerator"):
            self._require_tensors(asking)
            accelerate_passes.attach(self._core, accelerator)
            self._accelerator = accelerator
            is_placed = asking.frame and asking.frame.f_locals.get("device_placement")
            if accelerator.device_placement if is_placed is None else is_placed:
                self.device = accelerator.device
        return self._accelerator is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` marks all that it returns."""

    @property
    def total_batch_size(self) -> int | None:
        return self.batch_size and self.batch_size * self._core.share_now(for_trainer=True).view.world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def _accelerator_keeps_steps(self) -> bool:
        return bool(self._accelerator and self._accelerator.use_stateful_dataloader)

    def _require_tensors(self, asking: Caller) -> None:
        if not self._gives_tensors:
            raise UsageError(
                f"{asking.module} was given a Feed, whose batches are NumPy arrays. Give it feed.torch() instead."
            )

    def _transformers_trainer(self) -> Any:
        """The Trainer that is reading, by itself or through the loader that `skip_first_batches` made."""
        asking = caller("accelerate.", "torch.utils.data.")
        if asking.module == "transformers.trainer":
            self._require_tensors(asking)
        if self._gives_tensors and (trainer := asking.instance_of("transformers.trainer", "Trainer")):
            accelerate_passes.attach(self._core, trainer.accelerator, trainer)
            return trainer
        return None

    def _pass_from(self, step: int) -> Iterator[Any]:
        trainer = self._transformers_trainer()
        if trainer and not self._core.has_length:
            at = accelerate_passes.find_step(self._core, step, trainer.args.gradient_accumulation_steps)
            self._core.bookmark.set_epoch(at.epoch)
            self._uncounted_epochs, step = at.epoch, at.step
        if self._accelerator and not trainer:
            self._core.told_lengths.check_schedulers(self._accelerator)
        batches = accelerate_passes.pass_from(self._core, self._as_tensors(), step)
        return batches if trainer or self._accelerator else self._core.told_lengths.unprepared_pass(batches)
