"""The workloads on other systems, each with the fastest of the settings tried. None records statistics."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.workloads import FLOATS, INTS, SIDE, Pipeline, Records, Workload, decode, even, parse, triple

WORKERS = 2


def plain(workload: Workload) -> Pipeline:
    """One thread and no library."""
    if workload.name == "tiny":
        return lambda: map(np.array, _batched(filter(even, map(triple, range(workload.size))), workload))
    records = Records(workload.files())
    if workload.name == "image":
        return lambda: map(np.stack, _batched(map(decode, records), workload))
    return lambda: map(parse, _batched(iter(records), workload))


def tf_data(workload: Workload) -> Pipeline:
    """Its own ops throughout: on `tiny` it traces the two functions rather than calling them."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    def decode_with_ops(jpeg: Any) -> Any:
        return tf.cast(tf.image.resize(tf.io.decode_jpeg(jpeg, channels=3), (SIDE, SIDE)), tf.uint8)

    features = {name: tf.io.FixedLenFeature([], tf.float32) for name in FLOATS}
    features |= {name: tf.io.FixedLenFeature([], tf.int64) for name in INTS}
    if workload.name == "tiny":
        dataset = tf.data.Dataset.range(workload.size).map(triple).filter(even).batch(workload.batch)
    elif workload.name == "image":
        dataset = tf.data.TFRecordDataset(workload.files()).map(decode_with_ops, WORKERS)
        dataset = dataset.batch(workload.batch)
    else:
        dataset = tf.data.TFRecordDataset(workload.files()).batch(workload.batch)
        dataset = dataset.map(lambda records: tf.io.parse_example(records, features), WORKERS)
    options = tf.data.Options()
    options.autotune.enabled = workload.name != "tiny"  # there it runs the map in parallel, at a loss
    dataset = dataset.prefetch(2).with_options(options)
    return lambda: dataset


def ray_data(workload: Workload) -> Pipeline:
    """A task for each file, with the shared reader and parser in place of `read_tfrecords`."""
    data = quiet_ray_data()

    def read(files: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
        for records in _batched(iter(Records(list(files["item"]))), workload):
            yield parse(records) if workload.name == "table" else {"id": np.stack([*map(decode, records)])}

    if workload.name == "tiny":
        dataset = data.range(workload.size, override_num_blocks=4 * WORKERS)
        dataset = dataset.map(lambda row: {"id": triple(row["id"])}).filter(lambda row: even(row["id"]))
    else:
        dataset = data.from_items(workload.files(), override_num_blocks=len(workload.files()))
        dataset = dataset.map_batches(read, batch_size=1)
    batches = dataset.iter_batches(batch_size=workload.batch)
    return lambda: batches if workload.name == "table" else (batch["id"] for batch in batches)


def grain(workload: Workload) -> Pipeline:
    """Threads on `image` only. Its worker processes start anew for each pass, and so lose on all three."""
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    if workload.name == "tiny":
        numbers = grain.MapDataset.range(workload.size).map(triple).filter(even).to_iter_dataset(options)
        return lambda: numbers.batch(workload.batch, batch_fn=np.array)
    records = grain.MapDataset.source(Records(workload.files()))
    if workload.name == "table":
        return lambda: records.batch(workload.batch, batch_fn=parse).to_iter_dataset(options)
    options = grain.ReadOptions(num_threads=WORKERS, prefetch_buffer_size=2 * WORKERS)
    return lambda: records.map(decode).batch(workload.batch).to_iter_dataset(options)


def data_loader(workload: Workload, workers: int = WORKERS) -> Pipeline:
    """Persistent workers. On `tiny` each makes half of the batches, in no common order."""
    from torch.utils import data

    class Numbers(data.IterableDataset[int]):
        def __iter__(self) -> Iterator[int]:
            index, count = (worker.id, workers) if (worker := data.get_worker_info()) else (0, 1)
            numbers = range(workload.size * index // count, workload.size * (index + 1) // count)
            return filter(even, map(triple, numbers))

    source: Any = Numbers()
    if workload.name != "tiny":
        source = (_Images if workload.name == "image" else Records)(workload.files())
    collate: Any = {"tiny": np.array, "table": parse}.get(workload.name)
    pool: Any = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = data.DataLoader(source, workload.batch, num_workers=workers, collate_fn=collate, **pool)
    return lambda: loader


class _Images(Records):
    def __getitem__(self, index: int) -> Any:
        return decode(super().__getitem__(index))


def quiet_ray_data() -> Any:
    """`ray.data` on a Ray started as ours is, without its progress bars and logs."""
    import ray.data

    from raydata_stats.actors.start import ensure_ray

    ensure_ray()
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Use 'expr' instead")
    return ray.data


def _batched(items: Iterator[Any], workload: Workload) -> Iterator[list[Any]]:
    while batch := list(islice(items, workload.batch)):
        yield batch


PEERS: dict[str, Callable[[Workload], Pipeline]] = {
    "tf.data": tf_data,
    "ray-data": ray_data,
    "grain": grain,
    "dataloader": data_loader,
    "dataloader-0": partial(data_loader, workers=0),
}
