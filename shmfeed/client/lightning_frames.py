"""All that is read from a Lightning Trainer, which is found on the stack: it tells a loader of ours nothing."""

import sys
from typing import Any, NamedTuple

PACKAGES = ("lightning", "pytorch_lightning")
TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class Call(NamedTuple):
    trainer: Any
    #: Whether Lightning itself called us, and not one of the user's hooks.
    direct: bool

    @property
    def adds_samplers(self) -> bool:
        return bool(self.trainer._accelerator_connector.use_distributed_sampler)

    @property
    def batches_ahead(self) -> int:
        """Those that it has taken and not yet trained on. Where a length is unknown, it keeps one in hand."""
        return len(getattr(self.trainer.fit_loop._data_fetcher, "batches", ()))

    def unrestored_state(self, feed: object) -> dict[str, Any] | None:
        """The feed's state in the checkpoint, where Lightning has not passed it on.

        It does not for a checkpoint from the end of an epoch, nor once `estimated_stepping_batches` has been read.
        """
        loop = self.trainer.fit_loop
        if not loop._combined_loader_states_to_load or loop._combined_loader is None:
            return None
        stateful = [loader for loader in loop._combined_loader.flattened if hasattr(loader, "load_state_dict")]
        pairs = zip(stateful, loop._combined_loader_states_to_load, strict=False)
        return next((saved for loader, saved in pairs if getattr(loader, "_feed", loader) is feed), None)


def calling() -> Call | None:
    """The Trainer that is running on this thread."""
    if not any(name in sys.modules for name in TRAINER_MODULES):
        return None
    frame, caller = sys._getframe().f_back, None
    while frame:
        module = frame.f_globals.get("__name__", "")
        if caller is None and not module.startswith("shmfeed."):
            caller = module.partition(".")[0]
        if module in TRAINER_MODULES and "self" in frame.f_locals:
            return Call(frame.f_locals["self"], direct=caller in PACKAGES)
        frame = frame.f_back
    return None
