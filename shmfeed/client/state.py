"""A saved position. Users store these, so every version that was ever released must go on loading."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from xxhash import xxh3_64

from shmfeed.errors import UsageError
from shmfeed.values.sealed import sealed

VERSION = 1


class Witness(msgspec.Struct):
    """The digest of the batch at a position of the epoch: the next one, unless the server was gone."""

    position: Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]
    digest: str


class State(msgspec.Struct):
    version: int
    epoch: Annotated[int, msgspec.Meta(ge=0, lt=1 << 36)]
    #: The positions of that epoch's order that all ranks together have had, so that any world size can go on.
    position: Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]
    pipeline: dict[str, Any]
    #: Where the source has epoch hooks, and may reorder itself.
    witness: Witness | None = None


def digest(batch: Any) -> str:
    state = xxh3_64()
    for leaf in sealed(batch).leaves:
        state.update(repr(leaf.tolist()).encode() if leaf.dtype == object else leaf.tobytes())
    return state.hexdigest()


def dump(state: State) -> dict[str, Any]:
    """As it would come back from a JSON file."""
    return msgspec.json.decode(msgspec.json.encode(state), type=dict)


def check_version(saved: object, latest: int, name: str) -> None:
    """Asked before anything else is read, since a later format may have other fields."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > latest:
        raise UsageError(f"{name} has format version {version}, from a later shmfeed. Upgrade shmfeed.")


def load(saved: object, identity: dict[str, Any]) -> State:
    check_version(saved, VERSION, "This position")
    try:
        state = msgspec.convert(saved, State)
    except (msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"This is not a saved position ({error}). Pass what feed.state_dict() returned.") from None
    differences = [
        f"{key} was {state.pipeline.get(key)!r:.200} and is {value!r}"
        for key, value in identity.items()
        if state.pipeline.get(key) != value
    ]
    if differences:
        raise UsageError(
            f"This position was saved from another pipeline: {'; '.join(differences)}. Rows would be lost or "
            "repeated. Use the same source and settings, or start without it."
        )
    return state
