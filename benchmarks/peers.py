"""Each loader, written once for any workload: as its tutorial would have it, and as an expert would tune it.

A tutorial fetches samples and lets the loader collate them. A tuned peer fetches whole batches, in one
endless epoch, so that it never restarts its workers or pays for a new permutation.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import shmfeed
from benchmarks.race import Contestant, Trial, endless, streaming

WORKERS = 2
FOREVER = 10**9
Batch = tuple[Any, ...]


@dataclass
class Workload:
    rows: int
    batch_size: int
    #: The sample of that index, read the obvious way, and the batch of that step, read the fastest way.
    sample: Callable[[int], Batch]
    batch: Callable[[int], Batch]
    pipeline: Callable[[], Any]


@dataclass
class Indexed:
    fetch: Callable[[int], Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.fetch(index)


def collate(samples: list[Batch]) -> Batch:
    return tuple(np.stack(field) for field in zip(*samples, strict=True))


def shuffled(work: Workload) -> Iterator[int]:
    while True:
        yield from map(int, np.random.permutation(work.rows))


def plain_tutorial(work: Workload, workers: int) -> Iterator[Any]:
    order = shuffled(work)
    while True:
        yield collate([work.sample(next(order)) for _ in range(work.batch_size)])


def plain_tuned(work: Workload, workers: int) -> Iterator[Any]:
    return map(work.batch, itertools.count())


def torch_tutorial(work: Workload, workers: int) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    dataset = Indexed(work.sample, work.rows)
    return endless(DataLoader(dataset, work.batch_size, shuffle=True, num_workers=workers))


def torch_tuned(work: Workload, workers: int) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    dataset = Indexed(work.batch, FOREVER)
    return iter(DataLoader(dataset, None, num_workers=workers, persistent_workers=True, prefetch_factor=4))


def py_dataset(fetch: Callable[[int], Any], length: int | None, workers: int, processes: bool = True) -> Any:
    import keras

    class Dataset(keras.utils.PyDataset):
        num_batches = length

        def __getitem__(self, index: int) -> Any:
            return fetch(index)

    return Dataset(workers=workers, use_multiprocessing=processes)


def as_fit_reads(dataset: Any) -> Iterator[Any]:
    """Keras starts a PyDataset's workers only inside `fit`. This is the adapter that does it."""
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    adapter = PyDatasetAdapter(dataset, shuffle=dataset.num_batches is not None)
    while True:
        adapter.on_epoch_begin()
        yield from adapter.get_numpy_iterator()
        adapter.on_epoch_end()


def keras_tutorial(work: Workload, workers: int) -> Iterator[Any]:
    order, size = np.random.permutation(work.rows), work.batch_size

    def fetch(step: int) -> Batch:
        return collate([work.sample(int(row)) for row in order[step * size : (step + 1) * size]])

    return as_fit_reads(py_dataset(fetch, work.rows // size, workers))


def keras_tuned(work: Workload, workers: int, processes: bool = True) -> Iterator[Any]:
    return as_fit_reads(py_dataset(work.batch, None, workers, processes))


def _grain_processes(dataset: Any, workers: int, **options: int) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    return iter(dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, **options)))


def grain_tutorial(work: Workload, workers: int) -> Iterator[Any]:
    import grain

    samples = grain.MapDataset.source(Indexed(work.sample, work.rows)).shuffle(seed=0).repeat()
    return _grain_processes(samples.to_iter_dataset().batch(work.batch_size), workers)


def grain_tuned(work: Workload, workers: int, processes: bool = True) -> Iterator[Any]:
    import grain

    batches = grain.MapDataset.source(Indexed(work.batch, FOREVER))
    if processes:
        inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        return _grain_processes(batches.to_iter_dataset(inline), workers, per_worker_buffer_size=4)
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=workers, prefetch_buffer_size=8)))


def tf_tutorial(work: Workload, workers: int) -> Iterator[Any]:
    import tensorflow as tf

    spec = tuple(tf.TensorSpec(np.shape(field), np.asarray(field).dtype) for field in work.sample(0))
    samples = tf.data.Dataset.from_generator(lambda: map(work.sample, shuffled(work)), output_signature=spec)
    return samples.batch(work.batch_size).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def tf_dataset(work: Workload, workers: int) -> Any:
    import tensorflow as tf

    first = work.batch(0)

    def fetch(step: Any) -> Batch:
        fields = tf.numpy_function(lambda step: work.batch(int(step)), [step], [each.dtype for each in first])
        return tuple(tf.ensure_shape(field, like.shape) for field, like in zip(fields, first, strict=True))

    steps = tf.data.Dataset.range(FOREVER)
    return steps.map(fetch, num_parallel_calls=workers, deterministic=False).prefetch(4)


def tf_tuned(work: Workload, workers: int) -> Iterator[Any]:
    return tf_dataset(work, workers).as_numpy_iterator()


def _spdl(builder: Any, workers: int, **options: bool) -> Iterator[Any]:
    pipeline = builder.add_sink(8).build(num_threads=workers, **options)
    with pipeline.auto_stop():
        yield from pipeline


def spdl_tutorial(work: Workload, workers: int) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    samples = PipelineBuilder().add_source(shuffled(work)).pipe(work.sample, concurrency=workers)
    return _spdl(samples.aggregate(work.batch_size).pipe(collate), workers)


def spdl_tuned(work: Workload, workers: int) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    batches = PipelineBuilder().add_source(range(FOREVER)).pipe(work.batch, concurrency=workers)
    return _spdl(batches, workers, use_thread_output_queue=True)


PEERS = {
    "DataLoader, tuned": (torch_tuned, "torch", "processes"),
    "Keras processes, tuned": (keras_tuned, "keras", "processes"),
    "Keras threads, tuned": (partial(keras_tuned, processes=False), "keras", "threads"),
    "Grain processes, tuned": (grain_tuned, "grain", "processes"),
    "Grain threads, tuned": (partial(grain_tuned, processes=False), "grain", "threads"),
    "tf.data, tuned": (tf_tuned, "tensorflow", "threads"),
    "SPDL, tuned": (spdl_tuned, "spdl.pipeline", "threads"),
    "plain loop, tuned": (plain_tuned, "numpy", "loop"),
    "DataLoader, tutorial": (torch_tutorial, "torch", "processes"),
    "Keras processes, tutorial": (keras_tutorial, "keras", "processes"),
    "Grain processes, tutorial": (grain_tutorial, "grain", "processes"),
    "tf.data, tutorial": (tf_tutorial, "tensorflow", "threads"),
    "SPDL, tutorial": (spdl_tutorial, "spdl.pipeline", "threads"),
    "plain loop, tutorial": (plain_tutorial, "numpy", "loop"),
}


def peer(name: str, work: Workload, workers: int = WORKERS) -> Contestant:
    load, module, kind = PEERS[name]

    def start() -> Trial:
        # Forked workers then share the permutation and the mapping.
        if "tuned" in name:
            work.batch(0)
        return streaming(load(work, workers))

    return Contestant(name, start, [module], kind)


def ours(pipeline: Callable[[], Any], name: str = "shmfeed", workers: int = WORKERS, **settings: Any) -> Contestant:
    return Contestant(name, lambda: streaming(endless(shmfeed.start(pipeline(), workers=workers, **settings))))


def everyone(work: Workload) -> list[Contestant]:
    return [ours(work.pipeline), *(peer(name, work) for name in PEERS)]


def tuned(work: Workload) -> list[Contestant]:
    return [ours(work.pipeline), *(peer(name, work) for name in PEERS if "tuned" in name)]
