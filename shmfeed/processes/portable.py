"""Recognises a pipeline that provably needs nothing of the caller beyond what pickles with it.

A fresh interpreter then serves it, since each fork of the caller costs 2 MB for each GB of its heap.
"""

import builtins
import random
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from shmfeed.batching import objects
from shmfeed.batching.user_code import UserCode
from shmfeed.plan.recipe import Recipe

# These have no setting that changes a result, and any process can import them.
_LIBRARIES = {"numpy", "math", "operator", "_operator", "itertools", "functools", "random", "time", "shmfeed"}
# These reach files or other code by name, or depend on the process, as the order of a set or the text of an array does.
_BUILTINS_THAT_REACH_OUT = {
    *("open", "input", "eval", "exec", "compile", "__import__", "breakpoint"),
    *("globals", "vars", "getattr", "id", "hash", "set", "frozenset", "str", "repr", "format"),
}
_ACTIONS_THAT_REACH_OUT = {"IMPORT_NAME", "STORE_GLOBAL", "BUILD_SET"}
_USUAL_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
# Larger values are better shared by a fork than copied.
MAX_OBJECTS, MAX_ARRAY_BYTES = 1000, 64 << 20


def is_portable(recipe: Recipe) -> bool:
    code = UserCode(recipe)
    if not code.roots:
        return True
    if (
        code.is_source
        or recipe.is_imported
        or np.geterr() != _USUAL_ERRORS
        or any(column.dtype.hasobject for column in recipe.source.columns)
    ):
        return False
    found = list(objects.walk(code.roots, MAX_OBJECTS))
    return len(found) < MAX_OBJECTS and all(map(_stands_alone, found))


def _stands_alone(found: Any) -> bool:
    """Apart from its parts."""
    kind = type(found)
    if kind in (list, tuple, dict):
        # Of a longer one, only some entries are seen.
        return len(found) < objects.SAMPLED_ENTRIES
    if kind is np.ndarray:
        return not found.dtype.hasobject and found.nbytes <= MAX_ARRAY_BYTES
    if kind is FunctionType and objects.is_users_file(found.__code__.co_filename):
        steps = objects.instructions(found.__code__)
        used = {name for action, name in steps if action == "LOAD_GLOBAL"}
        reaches_out = used & _BUILTINS_THAT_REACH_OUT or _ACTIONS_THAT_REACH_OUT & {action for action, _ in steps}
        are_real_builtins = all(_is_builtin(name) for name in used - found.__globals__.keys())
        # A script may add a name that NumPy has dropped, such as np.Inf.
        added = {name for _, name in steps if isinstance(name, str) and name in vars(np)} - {*np.__all__}
        return (
            not added and objects.travels_by_value(found) and not reaches_out and are_real_builtins and not vars(found)
        )
    if kind in (partial, np.ufunc, np.random.Generator, np.random.RandomState, random.Random):
        return True
    home = found.__name__ if kind is ModuleType else getattr(found, "__module__", None) if callable(found) else None
    return str(home).partition(".")[0] in _LIBRARIES


def _is_builtin(name: str) -> bool:
    return getattr(getattr(builtins, name, None), "__module__", None) == "builtins"
