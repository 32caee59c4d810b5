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
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_NEVER_FALL_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RERAISE", "RAISE_VARARGS")


def never_ends(iterator: object) -> bool:
    """False where it may end. The iterator must have given an item already."""
    if isinstance(iterator, itertools.count | itertools.cycle):
        return True
    if isinstance(iterator, itertools.repeat):
        return operator.length_hint(iterator, -1) < 0
    if isinstance(iterator, itertools.chain):
        return any(map(never_ends, _iterators_in(iterator)))
    if isinstance(iterator, _WRAPPERS):
        inner = _iterators_in(iterator)
        return bool(inner) and all(map(never_ends, inner))
    return isinstance(iterator, GeneratorType) and not _may_return(iterator)


def _iterators_in(holder: object) -> list[object]:
    parts = gc.get_referents(holder)
    if isinstance(holder, map | zip):
        parts = next((list(part) for part in parts if type(part) is tuple and _all_iterators(part)), [])
    return [part for part in parts if isinstance(part, Iterator)]


def _all_iterators(parts: tuple[object, ...]) -> bool:
    return all(isinstance(part, Iterator) for part in parts)


def _may_return(generator: "GeneratorType[Any, Any, Any]") -> bool:
    """Whether any path through its bytecode leads from where it is suspended to a `return`."""
    if generator.gi_frame is None:
        return True
    if never_ends(generator.gi_yieldfrom):
        return False
    bytecode: Any = dis.Bytecode(generator.gi_code)
    steps = {step.offset: step for step in bytecode}
    following, suspended = dict(itertools.pairwise(steps)), generator.gi_frame.f_lasti

    # The iterators of the `for` loops around its `yield` are the last things that it holds, outermost first.
    loops = [step for step in steps.values() if step.opname == "FOR_ITER" and step.offset < suspended < step.argval]
    iterators = _iterators_in(generator)[: -1 if generator.gi_yieldfrom else None]
    innermost_first = zip(reversed(loops), reversed(iterators), strict=False)
    endless = {loop.offset for loop, iterator in innermost_first if never_ends(iterator)}

    def may_catch(handler: int) -> bool:
        is_with_block = handler in following and steps[following[handler]].opname == "WITH_EXCEPT_START"
        return not is_with_block or "suppress" in generator.gi_code.co_names

    handlers = [entry for entry in bytecode.exception_entries if may_catch(entry.target)]
    reached = [suspended]
    for offset in reached:
        step = steps.get(offset)
        if step is None or step.opname in _RETURNS:
            return True
        onward = {entry.target for entry in handlers if entry.start <= offset < entry.end}
        if step.opcode in dis.hasjrel and offset not in endless:
            onward.add(step.argval)
        if step.opname not in _NEVER_FALL_THROUGH and offset in following:
            onward.add(following[offset])
        reached += onward.difference(reached)
    return False
