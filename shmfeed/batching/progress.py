"""The record in which a process says what it is doing, so that another can name the call that killed or hung it."""

import struct
from typing import Any

from shmfeed.plan.tasks import Call

#: How many calls have begun, and the one that is under way.
RECORD = struct.Struct("<4q")


def call_in(record: Any) -> Call:
    _, stage, first, second = RECORD.unpack_from(record)
    return stage, first, second
