"""Parses serialized Examples to arrays, one record or a batch at a time."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks import Records
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.example.any_layout import decode_batch
from raydata_stats.formats.example.codec import DTYPES, Wanted, decode_example, encode_example
from raydata_stats.formats.example.features import (
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    checked_features,
    example_spec,
)
from raydata_stats.formats.example.fixed_layout import decode_rows
from raydata_stats.formats.example.protobuf_scan import Unusual
from raydata_stats.tensors import SparseTensor

__all__ = [
    "FixedLenFeature",
    "VarLenFeature",
    "checked_features",
    "encode_example",
    "example_spec",
    "parse_examples",
    "parse_single_example",
]

_LOCKSTEP_RECORDS = 8  # Protobuf is quicker for fewer.


def parse_single_example(record: bytes, features: Mapping[str, Feature]) -> dict[str, Any]:
    """Parses one Example. A feature of shape `[]` gives a NumPy scalar, or bytes."""
    features = checked_features(features)
    wanted = tuple((name, feature.list_kind) for name, feature in features.items())
    parsed: dict[str, Any] = {}
    for (name, kind), stored in zip(wanted, decode_example(record, wanted)[1], strict=True):
        feature = features[name]
        scalar = isinstance(feature, FixedLenFeature) and not feature.shape and stored and len(stored) == 1
        if scalar and (feature.dtype is bytes or feature.dtype == DTYPES[kind]):
            parsed[name] = stored[0] if feature.dtype is bytes else feature.dtype.type(stored[0])
            continue
        values = typed_values(name, feature, [stored])
        if isinstance(feature, VarLenFeature):
            parsed[name] = SparseTensor(np.arange(len(values)), values, [len(values)])
            continue
        if isinstance(feature, FixedLenSequenceFeature):
            parsed[name] = values.reshape(
                _steps_in(name, feature, np.array([len(values)]))[0], *feature.shape
            )
            continue
        if stored is None or len(values) != math.prod(feature.shape):
            values = _with_defaults(name, feature, np.array([-1 if stored is None else len(values)]), values)
        parsed[name] = values.reshape(feature.shape)[()]
    return parsed


def parse_examples(
    records: Any, features: Mapping[str, Feature]
) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """Parses a list, 1-d array or block of Examples, given features that `checked_features` has passed.

    Returns a new, writable column for each feature; the number of features in each record, asked for or
    not; and the number of values taken from each record, defaults not counted.
    """
    if isinstance(records, np.ndarray):
        records = records.tolist()
    if not isinstance(records, list | tuple | Records):
        raise InvalidArgumentError(
            f"expected a batch of serialized Examples, not {type(records).__name__}; "
            "batch the records first, or use parse_single_example"
        )
    wanted = tuple(sorted(((name, f.list_kind) for name, f in features.items()), key=itemgetter(1)))
    present, counts, lists = _decode(records, wanted)
    fewest = counts.min(axis=1, initial=np.iinfo(counts.dtype).max).tolist()
    most = counts.max(axis=1, initial=0).tolist()
    columns: dict[str, Any] = dict.fromkeys(features)
    for index, (name, _) in enumerate(wanted):
        feature = features[name]
        values = _cast(name, feature, lists[index])
        if isinstance(feature, VarLenFeature):
            columns[name] = _sparse(np.maximum(counts[index], 0), values, most[index])
            continue
        if isinstance(feature, FixedLenSequenceFeature):
            columns[name] = padded_steps(
                feature, _steps_in(name, feature, np.maximum(counts[index], 0)), values
            )
            continue
        if not fewest[index] == most[index] == math.prod(feature.shape):
            values = _with_defaults(name, feature, counts[index], values).ravel()
        columns[name] = values.reshape(len(present), *feature.shape) if feature.shape else values
    return columns, present, (counts if min(fewest) >= 0 else np.maximum(counts, 0)).sum(axis=0)


def _decode(records: Any, wanted: Wanted) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """What `decode_batch` returns, by the quickest way that can read these records."""
    if len(records) >= _LOCKSTEP_RECORDS and (block := _block_of_bytes(records)) is not None:
        for decode in (decode_rows, decode_batch):
            with suppress(Unusual):
                return decode(block, wanted)
    if isinstance(records, Records):
        records = records.rows()
    decoded = [decode_example(record, wanted) for record in records]
    columns = [[lists[index] for _, lists in decoded] for index in range(len(wanted))]
    return (
        np.array([present for present, _ in decoded], np.intp),
        np.array(
            [[-1 if stored is None else len(stored) for stored in column] for column in columns], np.intp
        ),
        [_joined(column, kind) for column, (_, kind) in zip(columns, wanted, strict=True)],
    )


def _block_of_bytes(records: Any) -> Records | None:
    if not isinstance(records, Records):
        return Records.of(records) if set(map(type, records)) <= {bytes, np.bytes_} else None
    starts, stops = records.starts.astype(np.intp), records.stops.astype(np.intp)
    return None if records.text else Records(records.data, starts, stops)


def _joined(lists: list[Any], kind: str) -> np.ndarray:
    filled = list(filter(None, lists))
    if kind != "bytes_list" and filled and len(filled[0]) > 64:  # NumPy reads a long list without boxing it.
        return np.concatenate([np.asarray(stored, DTYPES[kind]) for stored in filled])
    return np.fromiter(chain.from_iterable([stored[:] for stored in filled]), DTYPES[kind])


def _cast(name: str, feature: Feature, values: np.ndarray) -> np.ndarray:
    if feature.dtype is bytes or feature.dtype == values.dtype:
        return values
    with np.errstate(over="ignore"):
        cast = values.astype(feature.dtype)
    changed = cast != values if values.dtype.kind == "i" else np.isinf(cast) != np.isinf(values)
    if changed.any():
        raise InvalidArgumentError(
            f"feature {name!r} holds {values[changed][0]}, which is no {feature.dtype}"
        )
    return cast


def typed_values(name: str, feature: Feature, lists: list[Any]) -> np.ndarray:
    """The values of some decoded lists, in one array of the feature's dtype."""
    return _cast(name, feature, _joined(lists, feature.list_kind))


def _steps_in(name: str, feature: FixedLenSequenceFeature, counts: np.ndarray) -> np.ndarray:
    steps, rest = np.divmod(counts, max(math.prod(feature.shape), 1))
    if rest.any():
        raise InvalidArgumentError(
            f"feature {name!r} has {counts[rest.argmax()]} values, which do not fill whole steps of shape "
            f"{feature.shape}"
        )
    return steps


def padded_steps(feature: FixedLenSequenceFeature, steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A row for each record, where record i has `steps[i]` steps."""
    rows = np.empty((len(steps), steps.max(initial=0), *feature.shape), values.dtype)
    rows.fill(feature.default_value or (b"" if feature.dtype is bytes else 0))
    rows[np.arange(rows.shape[1]) < steps[:, None]] = values.reshape(steps.sum(), *feature.shape)
    return rows


def _sparse(counts: np.ndarray, values: np.ndarray, width: int) -> SparseTensor:
    indices = np.empty((len(values), 2), np.int64)
    indices[:, 0] = np.arange(len(counts)).repeat(counts)
    indices[:, 1] = np.arange(len(values))
    indices[:, 1] -= (counts.cumsum() - counts).repeat(counts)
    return SparseTensor(indices, values, [len(counts), width])


def _with_defaults(name: str, feature: FixedLenFeature, counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """One row for each record: its values, or the default where its count is -1."""
    size = math.prod(feature.shape)
    found = counts == size
    wrong = ~found if feature.default_value is None else ~found & (counts >= 0)
    if wrong.any():
        index = wrong.argmax()
        record = f"record {index} of the batch" if len(counts) > 1 else "the record"
        if counts[index] < 0:
            raise InvalidArgumentError(f"feature {name!r} is missing from {record}, and has no default_value")
        raise InvalidArgumentError(
            f"feature {name!r} has {counts[index]} values in {record}, but shape {feature.shape} takes {size}"
        )
    rows = np.empty((len(counts), size), values.dtype)
    if feature.default_value is not None:
        rows[:] = np.array(feature.default_value, values.dtype).ravel()
    rows[found] = values.reshape(np.count_nonzero(found), size)
    return rows
