"""Recognises an iterator that can never end, from its type or from the loop in which a generator is suspended."""

import dis
import gc
import itertools
import operator
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

# Each of these ends only when an iterator inside it does.
_WRAPPERS = (map, zip, enumerate, filter, itertools.starmap)


def never_ends(iterator: object) -> bool:
    """False where it may end. The iterator must have given an item already."""
    if isinstance(iterator, itertools.count | itertools.cycle):
        return True
    if isinstance(iterator, itertools.repeat):
        return operator.length_hint(iterator, -1) < 0
    if isinstance(iterator, _WRAPPERS):
        inner = _iterators_in(iterator)
        return bool(inner) and all(map(never_ends, inner))
    return isinstance(iterator, GeneratorType) and iterator.gi_frame is not None and _never_returns(iterator)


def _iterators_in(holder: object) -> list[object]:
    parts = gc.get_referents(holder)
    if isinstance(holder, map | zip):
        parts = next((list(part) for part in parts if type(part) is tuple and _all_iterators(part)), [])
    return [part for part in parts if isinstance(part, Iterator)]


def _all_iterators(parts: tuple[object, ...]) -> bool:
    return all(isinstance(part, Iterator) for part in parts)


def _never_returns(generator: "GeneratorType[Any, Any, Any]") -> bool:
    code = list(dis.get_instructions(generator.gi_code))
    returns = [step for step in code if step.opname in ("RETURN_VALUE", "RETURN_CONST")]
    if not returns:
        # The compiler leaves out all that follows a `while True` with no `break`.
        return True
    if "suppress" in generator.gi_code.co_names or any(step.opname == "CHECK_EXC_MATCH" for step in code):
        # An exception may be its way out, as with `except EOFError: return`.
        return False
    if never_ends(generator.gi_yieldfrom):
        return True
    # The iterators of the `for` loops around its `yield` are the last things that it holds, outermost first.
    assert generator.gi_frame is not None
    loops = [
        step for step in code if step.opname == "FOR_ITER" and step.offset < generator.gi_frame.f_lasti < step.argval
    ]
    iterators = _iterators_in(generator)[: -1 if generator.gi_yieldfrom else None]
    if not loops or len(iterators) < len(loops):
        return False
    outermost = loops[0]
    body = [step for step in code if outermost.offset < step.offset < outermost.argval]
    leaves = any(step in returns or (step.opcode in dis.hasjrel and step.argval >= outermost.argval) for step in body)
    return not leaves and never_ends(iterators[-len(loops)])
