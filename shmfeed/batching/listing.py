"""The orders that the user's function lists: of rows, or of whole batches."""

from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from shmfeed.batching.guard import Guard, Unlocated
from shmfeed.batching.inputs import Inputs
from shmfeed.batching.orders import ComputedOrder
from shmfeed.batching.samplers import SamplerEpochs, SamplerOrder, own_copy
from shmfeed.errors import SelectionError, UserCodeError
from shmfeed.formats.array import AnyArray, Indices
from shmfeed.plan.keys import Stage, derive
from shmfeed.plan.planner import ListedRoute, Route
from shmfeed.plan.reading import Reading
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.shares import piece_of
from shmfeed.plan.tasks import Span
from shmfeed.sources.selection import to_indices


class ListedOrder(ComputedOrder):
    """Rows that are cheap to read alone, in the order that is listed."""

    #: What its positions are.
    unit = "rows"

    def __init__(self, recipe: Recipe, reading: Reading, guard: Guard, inputs: Inputs) -> None:
        super().__init__(recipe, reading, guard, inputs)
        self._epochs = SamplerEpochs(recipe.order) if isinstance(recipe.order, SamplerOrder) else None

    def __len__(self) -> int:
        return self._length(self._first())

    def _length(self, order: AnyArray) -> int:
        return len(order)

    def _to_array(self, listed: Any) -> AnyArray:
        if isinstance(listed, list) and listed and isinstance(listed[0], list):
            raise SelectionError("it lists batches, so leave batch_size out.")
        return to_indices(listed, len(self.rows))

    def _call(self, epoch: int) -> Any:
        function = self._epochs or self.recipe.order
        assert function is not None
        # Not the key that shmfeed.rng() has in this call, or the two would give the same numbers.
        rng = np.random.default_rng(derive(self.recipe.seed, Stage.ORDER, epoch, 1))

        def call() -> Any:
            result = function(epoch, rng)
            if hasattr(result, "__array__") or not hasattr(result, "__iter__"):
                return result
            return list(map(own_copy, result) if self.recipe.lists_batches else result)

        self.guard.seeder.set_epoch(epoch)
        return self.guard.call((Stage.ORDER, 0, epoch), epoch, 0, call)

    def listed(self, epoch: int) -> AnyArray:
        try:
            while self._epochs and (earlier := self._epochs.due_before(epoch)) is not None:
                self._call(earlier)
            order = self._to_array(self._call(epoch))
        except (Unlocated, SelectionError) as error:
            raise Unlocated(error).at("order", f"epoch {epoch}") from None
        if not (length := self._length(order)):
            raise UserCodeError(f"order returned no {self.unit} for epoch {epoch}. List at least one.")
        if epoch and length != len(self):
            raise UserCodeError(
                f"The length of order changed: {len(self)} {self.unit} in epoch 0, but {length} in epoch {epoch}. "
                f"Return as many in every epoch, repeating {self.unit} if need be."
            )
        return order

    def _first(self) -> AnyArray:
        if self.inputs.first_order is None:
            self.inputs.first_order = self.listed(0)
        return self.inputs.first_order

    def _of_epoch(self, epoch: int) -> AnyArray:
        if epoch in self.inputs.stored:
            return self.inputs.batches(epoch)[0].leaves[0]
        return self.listed(epoch) if epoch else self._first()

    def samples(self, epoch: int, start: int, end: int) -> Indices:
        return self._of_epoch(epoch)[start:end].astype(np.int64)

    def route(self, **common: Any) -> Route:
        return ListedRoute(total=len(self), input_bytes=self._first().nbytes, keeps_inputs=True, **common)

    def identity(self) -> dict[str, Any]:
        return {"order": f"{len(self)} {self.unit}, {xxh3_64_hexdigest(self._first().data)}"}

    @property
    def held_bytes(self) -> int:
        return self.reading.held_bytes + self._first().nbytes


class ListedBatches(ListedOrder):
    """An epoch is one array: the place in it at which each batch starts, then its end, and then all their rows."""

    unit = "batches"

    def _length(self, order: AnyArray) -> int:
        return int(order[0]) - 1

    def _to_array(self, listed: Any) -> AnyArray:
        try:
            batches = list(map(own_copy, listed))
            sizes = [len(batch) for batch in batches]
        except TypeError:
            raise SelectionError(
                "with no batch_size, it must return a list of indices for each batch. Return those, or give the "
                "Pipeline a batch_size."
            ) from None
        if 0 in sizes:
            raise SelectionError(f"batch {sizes.index(0)} has no rows. Leave it out.")
        indices = list(chain.from_iterable(batches))
        if indices and isinstance(indices[0], bool):
            raise SelectionError("a batch is listed by its indices, not by a mask. Use np.flatnonzero(mask).")
        rows = to_indices(indices, len(self.rows))
        return np.concatenate([np.cumsum([len(sizes) + 1, *sizes]), rows])

    @property
    def largest_batch(self) -> int:
        return int(np.diff(self._first()[: len(self) + 1]).max())

    def positions(self, span: Span, index: int) -> tuple[int, int]:
        edges, (first, last) = self._of_epoch(span.epoch), span.bounds(index)
        if span.piece is None:
            return int(edges[first]), int(edges[last])
        batch, rows = piece_of(np.diff(edges[first : last + 1]).tolist(), *span.piece)
        return int(edges[first + batch] + rows.start), int(edges[first + batch] + rows.stop)

    def route(self, **common: Any) -> Route:
        # A later epoch may list more rows.
        input_bytes = 2 * self._first().nbytes
        return ListedRoute(total=len(self), input_bytes=input_bytes, keeps_inputs=True, cuts_batches=True, **common)
