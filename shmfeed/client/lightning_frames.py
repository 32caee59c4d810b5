"""Finds a running Lightning Trainer on the stack: it tells a loader of ours nothing."""

import sys
from typing import Any, NamedTuple

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class Call(NamedTuple):
    trainer: Any
    #: Whether Lightning itself called us, and not one of the user's hooks.
    direct: bool

    @property
    def adds_samplers(self) -> bool:
        return bool(self.trainer._accelerator_connector.use_distributed_sampler)


def reading() -> Any:
    """The Trainer whose own loop is calling, or None."""
    call = calling()
    return call.trainer if call and call.direct else None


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
