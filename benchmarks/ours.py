"""The workloads on raydata_stats."""

from functools import cache

import numpy as np

import raydata_stats as rs
from benchmarks import inputs
from benchmarks.workloads import FLOATS, INTS, Pipeline, Workload, decode, even, triple

PLACEMENTS = ("actors", "fused", "local")
WORKERS = {
    "image": {"actors": "threads", "fused": "threads", "local": "threads"},
    "table": {"actors": "actors", "fused": "actors", "local": "threads"},
}
"""Where a workload's two parallel calls run under each placement: on "threads" or on "actors"."""


def pipeline(workload: Workload, placement: str, statistics: bool = True) -> Pipeline:
    if workload.name == "tiny":
        dataset = rs.Dataset.range(workload.size).map(triple).filter(even).batch(workload.batch)
    elif workload.name == "image":
        dataset = rs.TFRecordDataset(inputs.files(workload))
        dataset = dataset.map(decode, num_parallel_calls=2, workers=WORKERS["image"][placement])
        dataset = dataset.batch(workload.batch)
    elif workload.name == "parquet":
        dataset = rs.ParquetDataset(inputs.files(workload)).batch(workload.batch)
    elif workload.name == "arrays":
        dataset = rs.Dataset.from_tensor_slices(inputs.arrays(workload))
        dataset = dataset.shuffle(workload.size).batch(workload.batch)
    else:
        features = {name: rs.FixedLenFeature([], np.float32) for name in FLOATS}
        features |= {name: rs.FixedLenFeature([], np.int64) for name in INTS}
        dataset = rs.TFRecordDataset(inputs.files(workload)).batch(workload.batch)
        dataset = dataset.apply(rs.parse_example_dataset(features, 2, workers=WORKERS["table"][placement]))
    dataset = finished(dataset, placement, statistics)
    return lambda: dataset


def finished(dataset: rs.Dataset, placement: str, statistics: bool = True) -> rs.Dataset:
    """With a final `prefetch(2)`, an aggregator, and a latency probe on every edge."""
    options = rs.Options()
    options.placement = placement
    if statistics:
        options.experimental_stats.aggregator = aggregator()
        options.experimental_stats.latency_all_edges = True
    return dataset.prefetch(2).with_options(options)


def start_ray() -> None:
    """Starts Ray as a pipeline would, and leaves no actor running."""
    rs.StatsAggregator().delete()


@cache
def aggregator() -> rs.StatsAggregator:
    return rs.StatsAggregator()
