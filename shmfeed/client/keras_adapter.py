"""A feed as a Keras PyDataset.

Each `fit`, `evaluate`, `predict` and validation gets a `Run` of its own, in which an index always means the same
batch. Whatever Keras peeks at, prefetches or abandons then makes no difference to what it trains on.
"""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from importlib import import_module
from itertools import count
from typing import Any

import keras

from shmfeed import nest
from shmfeed.client import groups, keras_frames, keras_mesh, shapes
from shmfeed.client.cursor import Position
from shmfeed.client.feed import Feed
from shmfeed.client.keras_frames import Call
from shmfeed.errors import UsageError


class Reader:
    """Random access to the steps from `origin` on, which is quick where they are asked for in order."""

    def __init__(self, feed: Feed, origin: Position, *, joined: bool, repeat: bool = False) -> None:
        self._feed, self.origin, self._joined, self._repeat = feed, origin, joined, repeat
        # TensorFlow asks from its own threads.
        self._lock = threading.RLock()
        self._batches: Generator[Any, None, Position] | None = None
        self._next = 0
        #: For each epoch that has been reached: the index at which it starts, and that position.
        self._starts = [(0, origin)]

    def locate(self, index: int) -> Position:
        """The position of a step, or of the end of an epoch where the epoch is not known to end there."""
        feed = self._feed
        if self._joined and feed.info.known_length:
            past = self.origin.step + index - feed.count(self.origin.base)
            if past >= 0:
                return Position(self.origin.epoch + 1 + past // feed.count(), past % feed.count())
        first, at = next(start for start in reversed(self._starts) if start[0] <= index)
        return at._replace(step=at.step + index - first)

    def get(self, index: int) -> Any:
        """Raises StopIteration past the end of the epoch, unless epochs are joined."""
        with self._lock:
            unknown = self._joined and not self._feed.info.known_length
            if self._batches is None or index < self._next or (index > self._next and not unknown):
                self.close()
                # Where lengths are unknown, the only way to a step is through those before it.
                self._next = max(first for first, _ in self._starts if first <= index) if unknown else index
                self._batches = self._feed.read(self.locate(self._next), repeat=self._repeat)
            while True:
                try:
                    batch = next(self._batches)
                except StopIteration as stop:
                    if not self._joined:
                        self.close()
                        raise
                    following = Position(stop.value.epoch + 1)
                    if following > self._starts[-1][1] and unknown:
                        self._starts.append((self._next, following))
                    self._batches = self._feed.read(following)
                    continue
                except BaseException:
                    self._batches = None
                    raise
                self._next += 1
                if self._next > index:
                    return batch

    def close(self) -> None:
        with self._lock:
            if self._batches:
                self._batches.close()
            self._batches = None


class Run:
    """What Keras's adapter reads in place of the dataset, in one call."""

    use_multiprocessing = False

    def __init__(self, feed: Feed, call: Call) -> None:
        self.feed, self._training = feed, call.kind == "fit"
        feed.follow_group(for_trainer=True)
        if call.kind == "predict" and feed.info.reorders:
            raise UsageError(
                f"This feed {feed.info.reorders}, so predictions would not line up with the rows. Give predict a "
                'feed with shuffle=False, drop_last=False and on_error="raise".'
            )
        length = feed.count() if feed.info.known_length or not call.steps else None if self._training else call.steps
        #: Keras's steps in an epoch, where ours are joined end to end.
        self.joined = None
        if self._training and (not feed.info.known_length or call.steps not in (None, length)):
            together = call.model.steps_per_execution
            self.joined = -(-(call.steps or length or 0) // together) * together
        # Keras starts an iterator anew each epoch if it has a length, and goes on with the same one if not.
        self._endless = bool(self.joined and call.steps)
        self.num_batches = None if self._endless else length
        self._per_epoch: int = (self.joined if self._endless else length) or 0
        self._offset = self._first_epoch = self._steps_before = 0
        self._began: int | None = None
        #: The steps of the first joined epoch that were trained before a resume, and those of the current one.
        self._resumed = self._missing = 0
        self._fields: dict[str, shapes.Field] | None = None
        self._model = call.model
        self._mesh = keras_mesh.prepare(call.model.steps_per_execution)
        self._reader = self._place(call) if self._training else Reader(feed, Position(0), joined=False, repeat=True)

    def _place(self, call: Call) -> Reader:
        """Where a fit starts: at its `initial_epoch`, or where the feed has trained to if that is later."""
        feed, trained = self.feed, self.feed.trained
        if not self.joined:
            # An epoch that an earlier fit broke off is left behind. One that was loaded is finished.
            broken_off = trained != Position(trained.epoch) and not feed.loaded
            return Reader(
                feed,
                max(Position(call.initial_epoch), Position(trained.epoch + 1) if broken_off else trained),
                joined=False,
            )
        skipped = call.initial_epoch * self._per_epoch
        self._steps_before = skipped
        if feed.loaded and trained != Position(0):
            if feed.steps_left:
                done = max(self._per_epoch - feed.steps_left, 0)
                self._resumed = done - done % call.model.steps_per_execution if self._endless else done
                self._steps_before += self._resumed
            return Reader(feed, trained, joined=True)
        if feed.info.known_length:
            return Reader(feed, max(Reader(feed, Position(0), joined=True).locate(skipped), trained), joined=True)
        self._steps_before = max(skipped, feed.trained_steps)
        with closing(Reader(feed, trained, joined=True)) as onward:
            if further := self._steps_before - feed.trained_steps:
                onward.get(further)
            return Reader(feed, onward.locate(further), joined=True)

    def on_epoch_begin(self) -> None:
        call = keras_frames.calling()
        if not self._training or call is None or call.kind != "fit" or call.epoch is None:
            return
        if self._began is None:
            # Callbacks may have restored the epoch, or the position, since the peek.
            self._reader.close()
            self._reader, self._first_epoch = self._place(call), call.epoch
            self._check_ranks_agree()
            call.callbacks.callbacks.append(_AtEnd(self))
        elif not self.joined:
            self._reader.close()
            self._reader = Reader(self.feed, Position(self._reader.origin.epoch + 1), joined=False)
        self._missing = self._resumed if call.epoch == self._first_epoch else 0
        whole_epochs = (call.epoch - self._first_epoch) * self._per_epoch
        self._began = max(whole_epochs - self._resumed, 0) if self.joined else 0
        keras_frames.set_steps_in_epoch(call, self.steps_in_epoch() or self._per_epoch)
        self._offset = 0 if self._endless else self._began
        self.feed.fitting = self
        self.note_progress(None)

    def _check_ranks_agree(self) -> None:
        group, origin = groups.current(), self._reader.origin
        if group is None or group.name != "keras.distribution" or group.share != self.feed.view:
            return
        places = groups.from_each_keras_process([origin.epoch, self.feed.steps.rows_before(origin)])
        if any(place != places[0] for place in places):
            raise UsageError(
                f"The processes would go on from different places in the data: {places}, as epoch and position. "
                "Restore the same weights in each, and give each one's keras_callback the file of the process that "
                "saved them, or a copy of it."
            )

    def steps_in_epoch(self) -> int:
        origin = self._reader.origin
        return self._per_epoch - self._missing if self.joined else self.feed.count(origin.base) - origin.step

    def _within_epoch(self, steps: int | None) -> int:
        return self.steps_in_epoch() if steps is None else min(steps, self.steps_in_epoch())

    def position(self, steps: int | None) -> Position:
        """After so many steps of the current Keras epoch, or after all."""
        steps = self._within_epoch(steps)
        if not self.joined and steps == self.steps_in_epoch():
            return Position(self._reader.origin.epoch + 1)
        return self._reader.locate((self._began or 0) + steps)

    def note_progress(self, steps: int | None) -> None:
        self.feed.go_to(self.position(steps), loaded=False)
        self.feed.trained_steps = self._steps_before + (self._began or 0) + self._within_epoch(steps)

    def finish(self, steps: int | None) -> None:
        self.note_progress(steps)
        self.feed.fitting = None
        self._reader.close()

    def on_epoch_end(self) -> None:
        pass

    def batches(self) -> Iterator[Any]:
        """One of Keras's iterators. It takes its place at its first batch, since Keras makes some ahead of time."""
        if self._mesh:
            return self._mesh.evened(self._batches(), self._may_differ)
        return self._batches()

    def _may_differ(self, first: int, steps: int) -> bool:
        """Whether the ranks' batches may differ in shape, in any of these steps of an iterator."""
        if not self.feed.info.fixed_shapes:
            return True
        places = (self._reader.locate(self._offset + index) for index in range(first, first + steps))
        return any(at.step + 1 >= self.feed.count(at.base) for at in places)

    def _batches(self) -> Iterator[Any]:
        reader, offset = self._reader, self._offset
        for index in count() if self.num_batches is None else range(self.num_batches - self._missing):
            try:
                batch = reader.get(offset + index)
            except StopIteration:
                return
            if self._fields and not self.feed.info.fixed_shapes:
                shapes.check(batch, self._fields, "Declare the axes that vary as None in the model's keras.Input.")
            yield batch

    def __getitem__(self, index: int) -> Any:
        """Asked only for TensorFlow's signature. These examples differ in each axis that may vary, which frees it."""
        if self._fields is None:
            with closing(self.feed.read(self._reader.origin, repeat=not self._training)) as batches:
                self._structure, self._fields = shapes.infer(batches, self.feed.info)
            if not self._fields:
                with closing(self.feed.read(Position(0))) as batches:
                    self._structure, self._fields = shapes.infer(batches, self.feed.info)
            if not self.feed.info.fixed_shapes:
                self._fields = _loosened(self._structure, self._fields, self._model)
        example = import_module("shmfeed.client.keras_tf").example
        arrays = (
            example([1 + index if size is None else size for size in shape], dtype)
            for shape, dtype in self._fields.values()
        )
        return nest.unflatten([None] if self._structure is None else self._structure, arrays)


def _loosened(structure: nest.Structure, fields: dict[str, shapes.Field], model: Any) -> dict[str, shapes.Field]:
    """The fields, with None too where the model's own inputs and outputs have it."""
    parts = structure if isinstance(structure, list) else [structure]
    for place, (part, name) in enumerate(zip(parts, ("inputs", "outputs"), strict=False)):
        paths = nest.paths(part, f"[{place}]" if parts is structure else "")
        tensors = getattr(model, name, None) or ()
        for path, tensor in zip(sorted(paths) if isinstance(part, dict) else paths, tensors, strict=False):
            declared = dict(enumerate(tensor.shape))
            shape = tuple(
                size if declared.get(axis, 0) is not None else None for axis, size in enumerate(fields[path].shape)
            )
            fields[path] = fields[path]._replace(shape=shape)
    return fields


class _AtEnd(keras.callbacks.Callback):  # type: ignore[misc]
    """Notes where a fit stopped, which may be in mid-epoch."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run: Run | None = run

    def on_train_end(self, logs: object = None) -> None:
        call, run, self._run = keras_frames.calling(), self._run, None
        if run:
            run.finish(call.trained if call and call.model.stop_training else None)


class FeedDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Read by hand, and not by Keras, it gives one epoch after another, each once the one before is finished."""

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self._feed, self._view = feed, feed.view
        self._reader, self._finished = Reader(feed, Position(0), joined=False), False

    def __len__(self) -> int:
        return self._feed.share(for_trainer=True).count()

    @property
    def num_batches(self) -> int:
        # Keras asks only to decide whether to warn. Its adapter asks the Run, which may not need to count.
        return 1 if keras_frames.calling() and self._feed.info.counts else len(self)

    @property
    def workers(self) -> int:
        adapter, call = keras_frames.adapter_being_made(self), keras_frames.calling(new_adapter=True)
        if adapter and call:
            keras_frames.take_over(adapter, Run(self._feed, call))
        return 1

    @workers.setter
    def workers(self, _: int) -> None:
        raise UsageError("The feed has workers of its own. Set them with shmfeed.start(pipeline, workers=N).")

    def __getitem__(self, index: int) -> Any:
        self._feed.follow_group()
        length = self._feed.count()
        if not 0 <= index < length:
            raise IndexError(index)
        if self._view != self._feed.view:
            self._reader.close()
            self._view = self._feed.view
        if self._finished and index == 0:
            self._reader.close()
            self._reader = Reader(self._feed, Position(self._reader.origin.epoch + 1), joined=False)
        self._finished = index == length - 1
        return self._reader.get(index)
