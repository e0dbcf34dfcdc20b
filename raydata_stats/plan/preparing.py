"""Telling a node what it needs to know of its inputs, which it will not have once it is an op."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_stats.engine.checksums.files import FileList
from raydata_stats.engine.checksums.pipelines import STANDS_FOR
from raydata_stats.engine.node import Node, Shard
from raydata_stats.operators import shard
from raydata_stats.operators.bucket import BucketBySequenceLength
from raydata_stats.operators.cache import Cache
from raydata_stats.operators.ignore_errors import IgnoreErrors
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.sample import SampleFromDatasets
from raydata_stats.operators.shuffle import Shuffle
from raydata_stats.operators.take import Skip
from raydata_stats.operators.watchers import Watcher
from raydata_stats.plan.randomness import unshardable_marks
from raydata_stats.sources.csv_types import CsvTypes, listed_paths
from raydata_stats.sources.parallel_reads import FilesToRead

_LEAST_GAP, _BUFFERS_REPLAYED = (
    16_384,
    20,
)  # more than opening an input replays: of a chunk, and of each shuffle


def prepared(node: Node, shards: tuple[int, ...], rank: Shard | None) -> Node:
    """`shards` and `rank` are those of the node's op."""
    if isinstance(node, Cache):
        may_shard = rank != (1, 0) and any(isinstance(each, Interleave) for each in node.walk())
        return node.prepared(shards, f" on rank {rank}" if may_shard else "")
    if isinstance(node, shard.Shard) and not node.does_nothing:
        return replace(node, refused_marks=unshardable_marks(node.inputs[0]), in_step=_ops_in_step(node))
    if isinstance(node, Interleave) and isinstance(node.inputs[0], FilesToRead):
        return replace(node, is_reader=True)
    if isinstance(node, Interleave) and not hasattr(node.function, STANDS_FOR):  # a reader has its own types
        return replace(node, adapt_inner=CsvTypes(listed_paths(node.inputs[0])).give_to)
    if isinstance(node, BucketBySequenceLength) and not any(map(_replays_from_start, node.walk())):
        buffers = sum(each.buffer_size for each in node.walk() if isinstance(each, Shuffle))
        return replace(node, least_gap=_LEAST_GAP + _BUFFERS_REPLAYED * buffers)
    if isinstance(node, Skip):
        return replace(node, input_repeats=not any(map(_may_differ, node.inputs[0].walk())))
    if isinstance(node, SampleFromDatasets):
        return replace(node, corpus_shards=tuple(map(_corpus_shard, node.inputs)))
    return node


def _ops_in_step(node: Node) -> int:
    """How many of the ops just before `node` keep each element in its place, or only drop errors."""
    count = 0
    while (node := node.inputs[0]).one_for_one or isinstance(node, IgnoreErrors | Watcher):
        count += not isinstance(node, Watcher)
    return count


def _replays_from_start(node: Node) -> bool:
    return isinstance(node, Cache) or (node.calls_function and not node.inputs)


def _may_differ(node: Node) -> bool:
    """Whether a user's code decides which elements it has, so that a second reading may give others."""
    is_generator = node.calls_function and not node.inputs
    return is_generator or (node.checks_replay and not node.items_per_output)


def _corpus_shard(node: Node) -> str:
    """Describes the shard that a mixture's input takes, if that is of files."""
    nodes = list(node.walk())
    sharded = next((each for each in nodes if each.shard[0] > 1), None)
    if sharded is None or not any(_is_paths(value) for each in nodes for value in each.data.values()):
        return ""
    return f"shard {sharded.shard[1]} of {sharded.shard[0]} at {sharded.location}"


def _is_paths(value: Any) -> bool:
    has_items = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    return isinstance(value, FileList) or bool(
        has_items and len(value) and isinstance(value[0], str | os.PathLike)
    )
