"""The workloads on other loaders, each with the fastest of the settings tried. None records statistics.

On `table`, `parquet` and `arrays` each does its own reading, shuffling and batching. Where one lacks a reader
or a parser, it is given code that handles one element at a time: code for whole batches is the yardstick.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import inputs, ours
from benchmarks.records import Records, parse_one
from benchmarks.workloads import FLOATS, INTS, PARTS, SIDE, Pipeline, Workload, decode, even, triple
from benchmarks.yardsticks import batched

WORKERS = 2
CANNOT_RUN = {("parquet", "tf.data"): "it has no Parquet reader"}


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
        dataset = tf.data.TFRecordDataset(inputs.files(workload)).map(decode_with_ops, WORKERS)
        dataset = dataset.batch(workload.batch)
    elif workload.name == "arrays":
        dataset = tf.data.Dataset.from_tensor_slices(inputs.arrays(workload))
        dataset = dataset.shuffle(workload.size).batch(workload.batch)
    else:
        dataset = tf.data.TFRecordDataset(inputs.files(workload)).batch(workload.batch)
        dataset = dataset.map(lambda records: tf.io.parse_example(records, features), WORKERS)
    options = tf.data.Options()
    options.autotune.enabled = workload.name != "tiny"  # there it runs the map in parallel, at a loss
    dataset = dataset.prefetch(2).with_options(options)
    return lambda: dataset


def ray_data(workload: Workload) -> Pipeline:
    """On `image` a task for each file, since `read_tfrecords` takes only Examples."""
    data = quiet_ray_data()

    def images(files: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
        for records in batched(iter(Records(list(files["item"]))), workload):
            yield {"id": np.stack([*map(decode, records)])}

    shuffling = {}
    if workload.name == "tiny":
        dataset = data.range(workload.size, override_num_blocks=4 * WORKERS)
        dataset = dataset.map(lambda row: {"id": triple(row["id"])}).filter(lambda row: even(row["id"]))
    elif workload.name == "image":
        dataset = data.from_items(inputs.files(workload), override_num_blocks=PARTS)
        dataset = dataset.map_batches(images, batch_size=1)
    elif workload.name == "table":
        dataset = data.read_tfrecords(inputs.files(workload))
    elif workload.name == "parquet":
        dataset = data.read_parquet(inputs.files(workload))
    else:
        dataset = data.range(1).map_batches(lambda _: inputs.arrays(workload), batch_size=None).materialize()
        shuffling = {"local_shuffle_buffer_size": workload.size}
    batches = dataset.iter_batches(batch_size=workload.batch, **shuffling)
    return lambda: (batch["id"] for batch in batches) if workload.name in ("tiny", "image") else batches


def grain(workload: Workload) -> Pipeline:
    """Threads on `image` only. Its worker processes start anew for each pass, and so lose."""
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    if workload.name == "tiny":
        numbers = grain.MapDataset.range(workload.size).map(triple).filter(even).to_iter_dataset(options)
        return lambda: numbers.batch(workload.batch, batch_fn=np.array)
    if workload.name == "arrays":
        rows = grain.MapDataset.source(_Rows(inputs.arrays(workload)))
        return lambda: rows.shuffle(seed=0).batch(workload.batch).to_iter_dataset(options)
    paths = inputs.files(workload)
    if workload.name == "parquet":
        return lambda: grain.experimental.ParquetIterDataset(paths[0]).batch(workload.batch)
    if workload.name == "table":
        files = [grain.experimental.TFRecordIterDataset(path) for path in paths]
        records = grain.experimental.InterleaveIterDataset(files, cycle_length=1)
        return lambda: records.map(parse_one).batch(workload.batch)
    images = grain.MapDataset.source(Records(paths)).map(decode)
    options = grain.ReadOptions(num_threads=WORKERS, prefetch_buffer_size=2 * WORKERS)
    return lambda: images.batch(workload.batch).to_iter_dataset(options)


def data_loader(workload: Workload, workers: int = WORKERS) -> Pipeline:
    """Persistent workers. On `tiny` and `parquet` each makes half of the batches, in no common order."""
    from torch.utils import data

    paths = [] if workload.name in ("tiny", "arrays") else inputs.files(workload)

    class Stream(data.IterableDataset[Any]):
        def __iter__(self) -> Iterator[Any]:
            index, count = (worker.id, workers) if (worker := data.get_worker_info()) else (0, 1)
            if workload.name == "parquet":
                return _parquet_rows(paths[0], index, count)
            numbers = range(workload.size * index // count, workload.size * (index + 1) // count)
            return filter(even, map(triple, numbers))

    source: Any = Stream()
    if workload.name == "arrays":
        source = _Rows(inputs.arrays(workload))
    elif workload.name in ("image", "table"):
        source = _Mapped(paths, decode if workload.name == "image" else parse_one)
    collate: Any = np.array if workload.name == "tiny" else None
    pool: Any = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = data.DataLoader(
        source, workload.batch, workload.name == "arrays", num_workers=workers, collate_fn=collate, **pool
    )
    return lambda: loader


class _Mapped(Records):
    def __init__(self, paths: list[str], function: Callable[[bytes], Any]) -> None:
        super().__init__(paths)
        self._function = function

    def __getitem__(self, index: int) -> Any:
        return self._function(super().__getitem__(index))


class _Rows:
    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._features, self._labels = arrays["features"], arrays["label"]

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"features": self._features[index], "label": self._labels[index]}


def _parquet_rows(path: str, worker: int, workers: int) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(1024, range(worker, file.num_row_groups, workers)):
            yield from batch.to_pylist()


@cache
def quiet_ray_data() -> Any:
    """`ray.data` on a Ray started as ours is, without its progress bars and logs."""
    import ray.data

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # its TFRecord reader imports TensorFlow
    ours.start_ray()
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.use_datasource_v2 = False  # that Parquet reader starts eight actors in every pass
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Use 'expr' instead")
    return ray.data


PEERS: dict[str, Callable[[Workload], Pipeline]] = {
    "ray-data": ray_data,
    "dataloader-0": partial(data_loader, workers=0),
    "tf.data": tf_data,
    "dataloader": data_loader,
    "grain": grain,
}
