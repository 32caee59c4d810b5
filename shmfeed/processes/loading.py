"""Loads the pipeline in a process that is no fork of the caller."""

import os
import runpy
import sys
import traceback
from collections.abc import Hashable
from functools import reduce
from importlib import import_module
from typing import Any

from shmfeed.batching import snapshots
from shmfeed.batching.seeding import Seeder
from shmfeed.batching.user_code import UserCode
from shmfeed.errors import ShmfeedError, UsageError, UserCodeError
from shmfeed.plan.recipe import Recipe
from shmfeed.processes import shipping


def load(source: int | str) -> Recipe:
    """From the descriptor of a pickle, or from `module:attribute`."""
    try:
        recipe, *callers_settings = shipping.unpack(source) if isinstance(source, int) else [_import(source)]
    except ShmfeedError:
        raise
    except (Exception, SystemExit) as error:
        what = "The pipeline failed to load in the server" if isinstance(source, int) else f"{source} failed to import"
        raise UserCodeError(f"{what}: {type(error).__name__}: {error}\n\n{traceback.format_exc()}") from None
    if not isinstance(recipe, Recipe):
        raise UsageError(
            f"{source} is a {type(recipe).__name__}. Name a shmfeed.Pipeline, or a function that returns one."
        )
    recipe.mark_imported(isinstance(source, str))
    for expected in callers_settings:
        _require_same_settings(recipe, expected)
    return recipe


def _require_same_settings(recipe: Recipe, expected: dict[str, Hashable]) -> None:
    for path, value in snapshots.settings(snapshots.take(UserCode(recipe).roots, snapshots.THOROUGH)).items():
        if expected.get(path, value) != value:
            raise UsageError(
                f"{path} is {expected[path]!s:.60} in your process, but {value!s:.60} when its module is imported "
                "afresh. Each worker does that, since your code needs threads that a fork does not carry (as "
                "TensorFlow, JAX and polars do). Keep the value in the object, or use workers=0."
            )


def _import(spec: str) -> Any:
    # An object that shuffles itself when it is made then does so alike on every host, and after a restart.
    Seeder(()).seed(0)
    home, _, attribute = spec.rpartition(":")
    sys.path.insert(0, os.path.dirname(os.path.abspath(home)) if home.endswith(".py") else os.getcwd())
    names = runpy.run_path(home, run_name="__shmfeed__") if home.endswith(".py") else vars(import_module(home))
    first, *rest = attribute.split(".")
    if first not in names:
        found = ", ".join(name for name, value in names.items() if isinstance(value, Recipe)) or "none"
        raise UsageError(f"{home} has no attribute {first!r}. Its pipelines: {found}.")
    value = reduce(getattr, rest, names[first])
    return value() if callable(value) else value
