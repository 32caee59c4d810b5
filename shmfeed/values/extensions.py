"""msgpack's extension types for a batch's layout: paths among text, and the classes in a structure."""

import os
from pathlib import Path, PurePath
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from shmfeed import nest
from shmfeed.values.classes import ClassName

PATH, CLASS, NOTHING = range(3)


def _encode_path(path: PurePath) -> Ext:
    return Ext(PATH, os.fsencode(path))


def marked(structure: nest.Structure) -> Any:
    """msgpack would take the structure of a class for that of a tuple or dict."""
    if structure is None:
        return None
    if isinstance(structure, nest.Nothing):
        return Ext(NOTHING, b"")
    children: Any
    if isinstance(structure, dict):
        children = {key: marked(child) for key, child in structure.items()}
    else:
        children = [marked(child) for child in structure]
    has_owner = isinstance(structure, nest.Named | nest.Attributes)
    return Ext(CLASS, encode((children, structure.owner))) if has_owner else children  # type: ignore[union-attr]


def revive(code: int, data: memoryview) -> Any:
    if code == PATH:
        return Path(os.fsdecode(bytes(data)))
    if code == NOTHING:
        return nest.Nothing()
    children, owner = msgspec.msgpack.decode(data, type=tuple[Any, ClassName], ext_hook=revive)
    return nest.Attributes(children, owner) if isinstance(children, dict) else nest.Named(children, owner)


encode = msgspec.msgpack.Encoder(enc_hook=_encode_path).encode
decode = msgspec.msgpack.Decoder(ext_hook=revive).decode
