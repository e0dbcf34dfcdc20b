"""The workloads written by hand, a batch at a time, in one process and with no loader."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from benchmarks import inputs
from benchmarks.records import Records, parse_batch
from benchmarks.workloads import Pipeline, Workload, decode, even, triple


def plain(workload: Workload) -> Pipeline:
    if workload.name == "tiny":
        return lambda: map(np.array, batched(filter(even, map(triple, range(workload.size))), workload))
    if workload.name == "arrays":
        return lambda: _numpy_indexing(inputs.arrays(workload), workload)
    paths = inputs.files(workload)
    if workload.name == "parquet":
        return lambda: _pyarrow_alone(paths[0], workload)
    records = Records(paths)
    if workload.name == "image":
        return lambda: map(np.stack, batched(map(decode, records), workload))
    return lambda: map(parse_batch, batched(iter(records), workload))


def batched(items: Iterator[Any], workload: Workload) -> Iterator[list[Any]]:
    while batch := list(islice(items, workload.batch)):
        yield batch


def _numpy_indexing(arrays: dict[str, np.ndarray], workload: Workload) -> Iterator[dict[str, np.ndarray]]:
    order = np.random.default_rng().permutation(workload.size)
    for start in range(0, workload.size, workload.batch):
        rows = order[start : start + workload.batch]
        yield {name: array[rows] for name, array in arrays.items()}


def _pyarrow_alone(path: str, workload: Workload) -> Iterator[dict[str, np.ndarray]]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        for batch in file.iter_batches(workload.batch):
            yield {name: column.to_numpy() for name, column in zip(names, batch.columns, strict=True)}
