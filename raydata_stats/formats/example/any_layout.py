"""Decodes a batch of Examples by walking all their bytes in lockstep.

Only the layout that protobuf's serializers write is understood, where n is a length:

    0A n { 0A n { 0A n key  12 n { kind n { 0A n values } } } ... }

Anything else, damage included, raises `Unusual`, and the caller leaves the batch to protobuf.
With protobuf alone, an epoch takes 5.4 times the CPU time for click logs (39 features, some missing), and 3.8
times for lists of token ids.
"""

from functools import cache, lru_cache
from itertools import groupby, pairwise

import numpy as np

from raydata_stats.engine.data.blocks import Records
from raydata_stats.formats.example.codec import Wanted, decode_packed_int64s
from raydata_stats.formats.example.protobuf_scan import (
    FIRST_FIELD,
    SECOND_FIELD,
    Array,
    KeyTable,
    Unusual,
    Wire,
    bands,
    require,
)

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 0x0A, 0x12, 0x1A


def decode_batch(records: Records, wanted: Wanted) -> tuple[Array, Array, list[Array]]:
    """Decodes the features in `wanted`, which is best sorted by kind.

    Returns the number of features in each record; the number of values by feature and record, -1 where
    the feature is missing; and each feature's values from all records in one array.
    """
    wire, size = Wire(records.data), len(records)
    starts, stops, counts = np.zeros((3, len(wanted) + 1, size), np.intp)  # The last row is for the unwanted.
    present = _find_cells(wire, records, wanted, starts, stops)
    values: list[Array] = []
    for kind, group in groupby(kind for _, kind in wanted):
        for rows in bands(len(values), len(values) + len(list(group)), size):
            found, missing, flat = _DECODERS[kind](wire, starts[rows].ravel(), stops[rows].ravel())
            counts[rows] = found.reshape(-1, size)
            edges = counts[rows].sum(axis=1).cumsum().tolist()
            values += [flat[first:last] for first, last in pairwise([0, *edges])]
            counts[rows].ravel()[missing] = -1
    return present, counts[:-1], values


@lru_cache(maxsize=16)
def _key_table(wanted: Wanted) -> KeyTable:
    return KeyTable([name.encode() for name, _ in wanted])


def _find_cells(wire: Wire, records: Records, wanted: Wanted, starts: Array, stops: Array) -> Array:
    """Notes, by feature and record, where each value field starts and stops. Returns entries per record."""
    size, keys = len(records), _key_table(wanted)
    present, unwanted = np.zeros(size, np.intp), 0
    entries = wire.items(wire.content(records.starts, records.stops, FIRST_FIELD), records.stops)
    for record, start, stop in entries:
        cell, start = keys.find(wire, start)
        require(start < stop)
        others = np.flatnonzero(cell < 0)
        if len(others):
            wire.content(start[others], stop[others], SECOND_FIELD)
        cell *= size
        cell += record
        starts.ravel()[cell], stops.ravel()[cell] = start, stop
        present += np.bincount(record, minlength=size)
        unwanted += len(others)
    require(np.count_nonzero(stops[:-1]) == present.sum() - unwanted)  # no key twice
    return present


@cache
def _short_headers(kind: int) -> Array:
    """The six bytes before a short packed list, by the size of the value field. Other sizes match no bytes.

    Without this table, an epoch of click logs takes 1.13 times the CPU time.
    """
    headers = np.full(131, 1 << 63, np.uint64)
    for size in range(6, 130):
        header = bytes([SECOND_FIELD, size - 2, kind, size - 4, FIRST_FIELD, size - 6])
        headers[size] = int.from_bytes(header, "little")
    return headers


def _packed(wire: Wire, start: Array, stop: Array, kind: int) -> tuple[Array, Array]:
    """Where the packed numbers start in these value fields, and which of them hold no list."""
    header = wire.at(start, "<u8")
    header &= (1 << 48) - 1
    rest = np.flatnonzero(header != _short_headers(kind).take(stop - start, mode="clip"))
    packed = start + 6
    if not len(rest):
        return packed, rest
    stop = stop[rest]
    feature = wire.content(start[rest], stop, SECOND_FIELD)
    packed[rest] = wire.content(wire.content(feature, stop, kind), stop, FIRST_FIELD)
    return packed, rest[feature == stop]


def _bytes_lists(wire: Wire, start: Array, stop: Array) -> tuple[Array, Array, Array]:
    feature = wire.content(start, stop, SECOND_FIELD)
    items = wire.items(wire.content(feature, stop, _BYTES_LIST), stop)
    owner, first, last = map(np.concatenate, zip(*items, strict=True))
    order = owner.argsort(kind="stable")
    values = np.fromiter(map(memoryview.tobytes, wire.views(first[order], last[order])), object, len(order))
    return np.bincount(owner, minlength=len(start)), feature == stop, values


def _float_lists(wire: Wire, start: Array, stop: Array) -> tuple[Array, Array, Array]:
    start, missing = _packed(wire, start, stop, _FLOAT_LIST)
    size = stop - start
    require(size & 3 == 0)
    if size.max() <= 4:
        return size >> 2, missing, wire.at(start if size.all() else start[size > 0], "<f4")
    return size >> 2, missing, wire.joined(start, stop).view("<f4")


def _int64_lists(wire: Wire, start: Array, stop: Array) -> tuple[Array, Array, Array]:
    start, missing = _packed(wire, start, stop, _INT64_LIST)
    size = stop - start
    counts = np.minimum(size, 1)
    filled = slice(None) if size.all() else np.flatnonzero(size)
    start, stop, size = start[filled], stop[filled], size[filled]
    values = wire.varints(start, size) if size.max(initial=0) <= 10 else None
    if values is None:
        require(wire.bytes.take(stop - 1) < 0x80)
        packed = wire.joined(start, stop)
        counts[filled] = np.add.reduceat(packed < 0x80, size.cumsum() - size, dtype=np.int32)
        values = decode_packed_int64s(packed.tobytes())
    if values is None:
        raise Unusual
    return counts, missing, values


_DECODERS = {"bytes_list": _bytes_lists, "float_list": _float_lists, "int64_list": _int64_lists}
