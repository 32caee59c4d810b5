"""What `serve`, `peek` and `bench` work on: `module:attribute`, or data files and flags."""

import ast
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import typer

from shmfeed.errors import DataError, UsageError, printable
from shmfeed.formats.signatures import reader_of
from shmfeed.pipeline import Pipeline
from shmfeed.sources.arrays import arrays
from shmfeed.sources.images import images
from shmfeed.sources.rows import Rows
from shmfeed.sources.table import table
from shmfeed.storage.paths import Paths, expand

BATCH_SIZE = 64

Workers = Annotated[int | None, typer.Option(help="Worker processes. Default: the usable cores.")]
Memory = Annotated[str | None, typer.Option(help="The budget of the server, its workers and the arena, such as 2GiB.")]
Timeout = Annotated[float, typer.Option(help="The seconds that one task may take.")]


def _flag(name: str, text: str) -> Any:
    return typer.Option(*name.split(), help=text, show_default=False)


TableOptions = Annotated[
    list[str] | None,
    _flag("--option", "Tables: an option of shmfeed.table, such as header=False or decimal=,. Repeat for several."),
]


def parse_options(given: list[str] | None) -> dict[str, Any]:
    """Each value is a Python literal, as an error message spells it, or else plain text."""
    options = {}
    for option in given or ():
        name, equals, value = option.partition("=")
        if not equals:
            raise UsageError(f"--option takes NAME=VALUE, such as header=False, not {option!r:.60}.")
        try:
            options[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError):
            options[name] = value
    return options


@dataclass(frozen=True)
class Target:
    source: Annotated[
        list[str],
        typer.Argument(help="module:attribute, file.py:attribute, data files, or a folder of images."),
    ]
    key: Annotated[
        list[str] | None,
        _flag("--key -k", "Data files: an array, or a table's column (a,b,c for a matrix). Repeat for a tuple."),
    ] = None
    axis: Annotated[int | None, _flag("--axis", "Array files: the sample axis.")] = None
    option: TableOptions = None
    size: Annotated[tuple[int, int] | None, _flag("--size", "Images: the height and width.")] = None
    mode: Annotated[Literal["rgb", "grey", "mask"] | None, _flag("--mode", "Images: default rgb.")] = None
    batch_size: Annotated[
        int | None, _flag("--batch-size -b", f"Data files: rows in a batch. Default: {BATCH_SIZE}.")
    ] = None
    shuffle: Annotated[bool | None, _flag("--shuffle", "Data files: a new order each epoch.")] = None
    no_shuffle: Annotated[bool | None, _flag("--no-shuffle", "Data files: the stored order.")] = None
    seed: Annotated[int | None, _flag("--seed", "Data files: sets the order. Default: 0.")] = None
    drop_last: Annotated[bool | None, _flag("--drop-last", "Data files: leave out a short last batch.")] = None
    pad: Annotated[int | None, _flag("--pad", "Data files: the value that pads ragged rows.")] = None

    def pipeline(self, *, must_choose_order: bool = False) -> Pipeline | str:
        """A Pipeline, or the text that the server imports one by."""
        if self._names_code():
            self._refuse("a pipeline that is defined in Python", *(field.name for field in fields(self)[1:]))
            return self.source[0]
        if self.shuffle == self.no_shuffle and (self.shuffle or must_choose_order):
            raise UsageError("Give exactly one of --shuffle (to train) and --no-shuffle (to evaluate).")
        return Pipeline(
            self._rows(),
            BATCH_SIZE if self.batch_size is None else self.batch_size,
            shuffle=not self.no_shuffle,
            seed=self.seed or 0,
            drop_last=bool(self.drop_last),
            pad=self.pad,
        )

    def _names_code(self) -> bool:
        first, *others = self.source
        if first.endswith(".py"):
            raise UsageError(f"Say which pipeline of {first} to use, as in {first}:pipeline.")
        match = re.fullmatch(r"(.+\.py|[\w.]+):([\w.]+)", first)
        if others or not match or os.path.exists(first):
            return False
        home, attribute = match.groups()
        if home.endswith(".py") and not os.path.isfile(home):
            raise UsageError(f"There is no file {home}. Check the path, and the folder {os.getcwd()}.")
        if "." in home and not home.endswith(".py") and os.path.isfile(home):
            raise UsageError(f"{home} is a data file. Choose from it with: {home} --key {attribute}")
        return True

    def _refuse(self, kind: str, *names: str) -> None:
        if given := [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None]:
            raise UsageError(f"{', '.join(given)} cannot be used with {kind}. Leave that out.")

    def _rows(self) -> Rows:
        paths = self.source[0] if len(self.source) == 1 else self.source
        first, keys = expand(paths).paths[0], self.key or []
        match reader_of(first):
            case "images":
                self._refuse("images", "key", "axis", "option")
                if self.size is None:
                    raise UsageError(f"{first} is read as images, which need a size. Give one: --size 224 224")
                return images(paths, size=self.size, mode=self.mode or "rgb")
            case "arrays":
                self._refuse("arrays", "size", "mode", "option")
                return arrays(paths, _one_or_tuple(keys), axis=self.axis)
            case "table":
                self._refuse("a table", "size", "mode", "axis")
                columns = _one_or_tuple([key.split(",") if "," in key else key for key in keys])
                return read_table(paths, columns, parse_options(self.option))


def read_table(paths: Paths, columns: Any, options: dict[str, Any]) -> Rows:
    """`table`, with errors whose remedies can be followed on the command line."""
    known = list(inspect.signature(table).parameters)[2:]
    if unknown := options.keys() - known:
        raise UsageError(f"A table has no option {min(unknown)!r}. It has: {', '.join(known)}.")
    try:
        return table(paths, columns, **options)
    except (DataError, UsageError) as error:
        message = f"{expand(paths).paths[0]} is no array file, and as a table: {error}"
        if any(f" {name}=" in str(error) for name in known):
            message += ' Here, give each option as --option "NAME=VALUE".'
        if " columns=" in str(error):
            message += " Choose columns with --key, in peek, serve or bench."
        error.args = (printable(message),)
        raise


def _one_or_tuple(keys: list[Any]) -> Any:
    return keys[0] if len(keys) == 1 else tuple(keys) or None


def takes_target(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of a Target in place of the command's first parameter."""
    shared = inspect.signature(Target).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        command(Target(**{name: given.pop(name) for name in shared}), **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in parameters}
    return gather
