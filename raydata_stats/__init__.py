"""tf.data-style input pipelines on Ray that tell you where their time goes.

The names below are the public API. Every submodule but `errors` is private.

Each name is imported when it is first used, so that an actor loads only the modules that it runs.
"""

import importlib as _importlib
import os as _os
import sys as _sys
import typing as _typing

from raydata_stats import errors

if _typing.TYPE_CHECKING:
    from raydata_stats.api.aggregator import StatsAggregator, list_aggregators
    from raydata_stats.api.dataset import Dataset
    from raydata_stats.api.iterator import Iterator
    from raydata_stats.api.readers import (
        CsvDataset,
        FileDataset,
        JsonLinesDataset,
        ParquetDataset,
        TarDataset,
        TextLineDataset,
        TFRecordDataset,
        make_batched_features_dataset,
    )
    from raydata_stats.api.transformations import (
        assert_next,
        bytes_produced_stats,
        latency_stats,
        map_and_batch,
        optimize,
        parse_example_dataset,
        set_stats_aggregator,
    )
    from raydata_stats.engine.recording import add_scalar, add_to_histogram, increment_counter
    from raydata_stats.formats.example.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
    from raydata_stats.formats.example.parsing import encode_example, parse_single_example
    from raydata_stats.formats.example.sequences import (
        encode_sequence_example,
        parse_sequence_example,
        parse_single_sequence_example,
    )
    from raydata_stats.formats.tfrecord import TFRecordWriter
    from raydata_stats.options import AUTOTUNE, INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Options
    from raydata_stats.tensors import SparseTensor, TensorSpec

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "CsvDataset",
    "Dataset",
    "FileDataset",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "Iterator",
    "JsonLinesDataset",
    "Options",
    "ParquetDataset",
    "SparseTensor",
    "StatsAggregator",
    "TFRecordDataset",
    "TFRecordWriter",
    "TarDataset",
    "TensorSpec",
    "TextLineDataset",
    "VarLenFeature",
    "add_scalar",
    "add_to_histogram",
    "assert_next",
    "bytes_produced_stats",
    "encode_example",
    "encode_sequence_example",
    "errors",
    "increment_counter",
    "latency_stats",
    "list_aggregators",
    "make_batched_features_dataset",
    "map_and_batch",
    "optimize",
    "parse_example_dataset",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "set_stats_aggregator",
]

_NAMES_BY_MODULE = {
    "api.aggregator": ("StatsAggregator", "list_aggregators"),
    "api.dataset": ("Dataset",),
    "engine.recording": ("add_scalar", "add_to_histogram", "increment_counter"),
    "api.iterator": ("Iterator",),
    "options": ("AUTOTUNE", "INFINITE_CARDINALITY", "UNKNOWN_CARDINALITY", "Options"),
    "api.readers": (
        "CsvDataset",
        "FileDataset",
        "JsonLinesDataset",
        "ParquetDataset",
        "TarDataset",
        "TextLineDataset",
        "TFRecordDataset",
        "make_batched_features_dataset",
    ),
    "formats.example.parsing": ("encode_example", "parse_single_example"),
    "formats.example.features": ("FixedLenFeature", "FixedLenSequenceFeature", "VarLenFeature"),
    "formats.example.sequences": (
        "encode_sequence_example",
        "parse_sequence_example",
        "parse_single_sequence_example",
    ),
    "formats.tfrecord": ("TFRecordWriter",),
    "tensors": ("SparseTensor", "TensorSpec"),
    "api.transformations": (
        "assert_next",
        "bytes_produced_stats",
        "latency_stats",
        "map_and_batch",
        "optimize",
        "parse_example_dataset",
        "set_stats_aggregator",
    ),
}

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        if name.isidentifier():
            try:
                return _importlib.import_module(f"{__name__}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{__name__}.{name}":
                    raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _before_fork() -> None:
    """Ray does not work after a fork. `actors.cluster.start` says so, if it was there to see the fork."""
    if "ray" in _sys.modules:
        _importlib.import_module(f"{__name__}.actors.cluster.start")


if _os.path.isfile(_os.path.join(__path__[0], "actors")):  # a checkout without symbolic links, as on Windows
    __path__.append(_os.path.dirname(__path__[0]))

if hasattr(_os, "register_at_fork"):
    _os.register_at_fork(before=_before_fork)
