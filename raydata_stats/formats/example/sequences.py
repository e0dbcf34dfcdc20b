"""SequenceExamples: an Example, the context, and for each name a list with a feature for each step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.example.codec import decode_feature_lists, encode_example, encode_feature_lists
from raydata_stats.formats.example.features import (
    Feature,
    FixedLenSequenceFeature,
    VarLenFeature,
    checked_features,
)
from raydata_stats.formats.example.parsing import (
    padded_steps,
    parse_examples,
    parse_single_example,
    typed_values,
)
from raydata_stats.tensors import SparseTensor

Features = Mapping[str, Feature] | None


def encode_sequence_example(context: Mapping[str, Any], feature_lists: Mapping[str, Any]) -> bytes:
    """Serializes a SequenceExample. A feature list has a value for each step, as `encode_example` takes."""
    return encode_example(context) + encode_feature_lists(feature_lists)


def parse_single_sequence_example(
    record: bytes, context_features: Features = None, sequence_features: Features = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The context, and the feature lists with their steps as the first dimension."""
    lists = _checked(context_features, sequence_features)
    parsed: dict[str, Any] = {}
    for name, (counts, values) in _steps(record, lists).items():
        if isinstance(feature := lists[name], FixedLenSequenceFeature):
            parsed[name] = values.reshape(len(counts), *feature.shape)
        else:
            parsed[name] = SparseTensor(_places(counts), values, [len(counts), counts.max(initial=0)])
    return parse_single_example(record, context_features) if context_features else {}, parsed


def parse_sequence_example(
    records: Any, context_features: Features = None, sequence_features: Features = None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, np.ndarray]]:
    """For a batch: the context, the feature lists padded to the longest, and the dense ones' lengths."""
    lists = _checked(context_features, sequence_features)
    if not isinstance(records, np.ndarray | list | tuple):
        raise InvalidArgumentError(
            f"expected a batch of serialized SequenceExamples, not {type(records).__name__}; "
            "batch the records first, or use parse_single_sequence_example"
        )
    decoded = [_steps(record, lists) for record in records]
    parsed, lengths = dict[str, Any](), {}
    for name, feature in lists.items():
        counts = [each[name][0] for each in decoded]
        steps = np.array(list(map(len, counts)), np.int64)
        values = np.concatenate([typed_values(name, feature, []), *(each[name][1] for each in decoded)])
        if isinstance(feature, FixedLenSequenceFeature):
            parsed[name], lengths[name] = padded_steps(feature, steps, values), steps
        else:
            each_step = np.concatenate([np.zeros(0, np.int64), *counts])
            indices = np.column_stack([_places(steps).repeat(each_step, axis=0), _places(each_step)[:, 1]])
            shape = [len(records), steps.max(initial=0), each_step.max(initial=0)]
            parsed[name] = SparseTensor(indices, values, shape)
    context = parse_examples(records, checked_features(context_features))[0] if context_features else {}
    return context, parsed, lengths


def _checked(context_features: Features, sequence_features: Features) -> Mapping[str, Feature]:
    if not context_features and not sequence_features:
        raise InvalidArgumentError("give context_features or sequence_features")
    for name, feature in (sequence_features or {}).items():
        if not isinstance(feature, FixedLenSequenceFeature | VarLenFeature):
            raise TypeError(
                f"the feature list {name!r} must be an rs.FixedLenSequenceFeature or rs.VarLenFeature"
            )
    return sequence_features or {}


def _steps(record: bytes, features: Mapping[str, Feature]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each feature list, how many values each step has, and all of them."""
    wanted = tuple((name, feature.list_kind) for name, feature in features.items())
    found = {}
    for (name, feature), steps in zip(features.items(), decode_feature_lists(record, wanted), strict=True):
        counts = np.array(list(map(len, steps or ())), np.int64)
        if isinstance(feature, FixedLenSequenceFeature):
            if steps is None and not feature.allow_missing:
                raise InvalidArgumentError(
                    f"the feature list {name!r} is missing, and allow_missing is not set"
                )
            for step in (counts != math.prod(feature.shape)).nonzero()[0]:
                raise InvalidArgumentError(
                    f"step {step} of the feature list {name!r} has {counts[step]} values, but shape "
                    f"{feature.shape} takes {math.prod(feature.shape)}"
                )
        found[name] = counts, typed_values(name, feature, steps or [])
    return found


def _places(counts: np.ndarray) -> np.ndarray:
    """The row and the column of each value, where row i has `counts[i]` of them."""
    rows = np.arange(len(counts)).repeat(counts)
    return np.column_stack([rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]])
