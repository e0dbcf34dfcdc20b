"""tf.data-style input pipelines on Ray that tell you where their time goes.

The names below are the public API. Every submodule but `errors` is private.
"""

from raydata_stats import errors
from raydata_stats.aggregator import StatsAggregator, list_aggregators
from raydata_stats.dataset import Dataset
from raydata_stats.engine.recording import add_scalar, add_to_histogram, increment_counter
from raydata_stats.iterator import Iterator
from raydata_stats.options import AUTOTUNE, INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Options
from raydata_stats.readers import (
    CsvDataset,
    JsonLinesDataset,
    ParquetDataset,
    TextLineDataset,
    TFRecordDataset,
    make_batched_features_dataset,
)
from raydata_stats.sources.example import encode_example, parse_single_example
from raydata_stats.sources.features import FixedLenFeature, VarLenFeature
from raydata_stats.sources.tfrecord import TFRecordWriter
from raydata_stats.tensors import SparseTensor, TensorSpec
from raydata_stats.transformations import (
    assert_next,
    bytes_produced_stats,
    latency_stats,
    map_and_batch,
    optimize,
    parse_example_dataset,
    set_stats_aggregator,
)

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "CsvDataset",
    "Dataset",
    "FixedLenFeature",
    "Iterator",
    "JsonLinesDataset",
    "Options",
    "ParquetDataset",
    "SparseTensor",
    "StatsAggregator",
    "TFRecordDataset",
    "TFRecordWriter",
    "TensorSpec",
    "TextLineDataset",
    "VarLenFeature",
    "add_scalar",
    "add_to_histogram",
    "assert_next",
    "bytes_produced_stats",
    "encode_example",
    "errors",
    "increment_counter",
    "latency_stats",
    "list_aggregators",
    "make_batched_features_dataset",
    "map_and_batch",
    "optimize",
    "parse_example_dataset",
    "parse_single_example",
    "set_stats_aggregator",
]
