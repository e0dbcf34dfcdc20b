"""The workloads on raydata_stats."""

from functools import cache

import numpy as np

import raydata_stats as rs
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
        dataset = rs.TFRecordDataset(workload.files())
        dataset = dataset.map(decode, num_parallel_calls=2, workers=WORKERS["image"][placement])
        dataset = dataset.batch(workload.batch)
    else:
        features = {name: rs.FixedLenFeature([], np.float32) for name in FLOATS}
        features |= {name: rs.FixedLenFeature([], np.int64) for name in INTS}
        dataset = rs.TFRecordDataset(workload.files()).batch(workload.batch)
        dataset = dataset.apply(rs.parse_example_dataset(features, 2, workers=WORKERS["table"][placement]))
    dataset = finished(dataset, placement, statistics)
    return lambda: dataset


def finished(dataset: rs.Dataset, placement: str, statistics: bool = True) -> rs.Dataset:
    """With a final `prefetch(2)`, an aggregator, and a latency probe on every edge."""
    options = rs.Options()
    options.placement = placement
    if statistics:
        options.experimental_stats.aggregator = _aggregator()
        options.experimental_stats.latency_all_edges = True
    return dataset.prefetch(2).with_options(options)


@cache
def _aggregator() -> rs.StatsAggregator:
    return rs.StatsAggregator()
