"""Who is calling. Libraries tell a loader nothing of themselves, so it looks up the stack."""

import sys
from types import FrameType
from typing import Any, NamedTuple


class Caller(NamedTuple):
    module: str
    function: str
    frame: FrameType | None

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def is_function(self, package: str, function: str) -> bool:
        return (self.package, self.function) == (package, function)

    def instance_of(self, module: str, class_name: str) -> Any:
        """The caller's `self`, if that is of this class. A module that is not loaded has no instances."""
        wanted = getattr(sys.modules.get(module), class_name, None)
        if wanted is None or self.frame is None or "self" not in self.frame.f_code.co_varnames:
            return None
        instance = self.frame.f_locals.get("self")
        return instance if isinstance(instance, wanted) else None


def caller(*passed_over: str) -> Caller:
    """The innermost call from outside shmfeed, and outside the modules whose names start as given."""
    frame = sys._getframe().f_back
    while frame:
        module = frame.f_globals.get("__name__", "")
        # Up to Python 3.11, a comprehension has a frame of its own.
        if not module.startswith(("shmfeed.", *passed_over)) and not frame.f_code.co_name.endswith("comp>"):
            return Caller(module, frame.f_code.co_name, frame)
        frame = frame.f_back
    return Caller("", "", None)
