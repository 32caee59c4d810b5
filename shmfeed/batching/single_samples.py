"""Recognises a generator that yields single samples, whose first axis would be taken for rows and cut up."""

from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from shmfeed import nest
from shmfeed.batching import objects
from shmfeed.batching.collate import Batch
from shmfeed.plan.recipe import Recipe

REMEDY = (
    "If it yields single samples, use shmfeed.samples in place of shmfeed.generator: it takes the dataset itself, or "
    "a function with no arguments. If it yields batches, say so with shmfeed.generator(fn, batched=True)."
)
CHANNELS, LEAST_SIDE = (1, 3, 4), 8


def cuts_items(recipe: Recipe) -> bool:
    return bool(recipe.batch_size or recipe.map_sample or recipe.collate)


def resemblance(batch: Batch) -> str | None:
    """How it looks like one sample. A batch of scalars, or of short sequences, may look just the same."""
    shapes = [leaf.shape for leaf in batch.leaves]
    if all(len(shape) == 1 for shape in shapes):
        return f"has only one axis, of length {shapes[0][0]}"
    image = next(filter(_is_image, shapes), None)
    if image and all(_is_image(shape) or shape == image[:2] for shape in shapes):
        return f"looks like one image, of shape {image}"
    return None


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and any(
        channels in CHANNELS and min(sides) >= LEAST_SIDE for channels, *sides in (shape, shape[::-1])
    )


def evidence(item: Any, batch: Batch, *, from_dataset: bool) -> str | None:
    """Why an item, which `batch` was made from, is all but sure to be one sample."""
    fields = zip(nest.paths(batch.structure), batch.leaves, strict=False)
    if any(path.endswith("['input_ids']") and leaf.ndim == 1 for path, leaf in fields):
        return "has input_ids with only one axis"
    if any(type(leaf).__module__.startswith("PIL.") for leaf in nest.flatten(item)[1]):
        return "holds a PIL image"
    if from_dataset and (looks := resemblance(batch)):
        return f"comes from an IterableDataset and {looks}"
    return None


def iterates_a_dataset(function: object, iterator: Iterator[Any]) -> bool:
    """Whether the iterator that the function gave passes on the items of an IterableDataset, just as they are."""
    if not isinstance(iterator, GeneratorType):
        return any(map(_is_dataset, [iterator, *(part for _, part in objects.parts(function))]))
    if iterator.gi_yieldfrom is not None and iterates_a_dataset(function, iterator.gi_yieldfrom):
        return True
    owner = iterator.gi_frame.f_locals.get("self") if iterator.gi_frame else None
    # Another method, such as `iter(batch_size)` of datasets, may well yield batches.
    return iterator.gi_code.co_name == "__iter__" and _is_dataset(owner)


def _is_dataset(found: object) -> bool:
    return any(base.__name__ == "IterableDataset" for base in type(found).__mro__)
