"""Decodes a batch of Examples by walking all their bytes in lockstep.

Only the layout that protobuf's serializers write is understood, where n is a length:

    0A n { 0A n { 0A n key  12 n { kind n { 0A n values } } } ... }

Anything else, damage included, raises `Unusual`, and the caller leaves the batch to protobuf.
"""

from functools import cache, lru_cache
from itertools import groupby, pairwise

import numpy as np

from raydata_stats.sources.example_proto import Wanted, decode_packed_int64s
from raydata_stats.sources.wire import (
    FIRST_FIELD,
    PADDING,
    SECOND_FIELD,
    Array,
    KeyTable,
    Unusual,
    Wire,
    require,
)

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 0x0A, 0x12, 0x1A

# Freeing one large block makes glibc keep freed memory up to twice that size. Otherwise it may return the
# temporary arrays of each batch to the system, and faulting them back in takes as long as the parsing.
np.empty(16 << 20, np.uint8)


def decode_batch(records: list[bytes], wanted: Wanted) -> tuple[Array, Array, list[Array]]:
    """Decodes the features in `wanted`, which is best sorted by kind.

    Returns the number of features in each record; the number of values by feature and record, -1 where
    the feature is missing; and each feature's values from all records in one array.
    """
    wire, size = Wire(b"".join([*records, PADDING])), len(records)
    present, starts, stops = _cells(wire, np.fromiter(map(len, records), np.intp, size), wanted)
    counts = np.empty((len(wanted), size), np.intp)
    values: list[Array] = []
    for kind, group in groupby(kind for _, kind in wanted):
        rows = slice(len(values), len(values) + len(list(group)))
        found, missing, flat = _DECODERS[kind](wire, starts[rows].ravel(), stops[rows].ravel())
        counts[rows] = found.reshape(-1, size)
        edges = counts[rows].sum(axis=1).cumsum().tolist()
        values += [flat[first:last] for first, last in pairwise([0, *edges])]
        counts[rows].ravel()[missing] = -1
    return present, counts, values


@lru_cache(maxsize=16)
def _key_table(wanted: Wanted) -> KeyTable:
    return KeyTable([name.encode() for name, _ in wanted])


def _cells(wire: Wire, lengths: Array, wanted: Wanted) -> tuple[Array, Array, Array]:
    """Entries per record, and by feature and record where the entry's value field starts and stops, or 0."""
    size, stop = len(lengths), lengths.cumsum()
    record, start, stop = wire.items(wire.content(stop - lengths, stop, FIRST_FIELD), stop)
    cell, start = _key_table(wanted).find(wire, start)
    require(start < stop)
    others = np.flatnonzero(cell < 0)
    if len(others):
        wire.content(start[others], stop[others], SECOND_FIELD)
    cell *= size
    cell += record
    starts, stops = np.zeros((2, len(wanted) + 1, size), np.intp)  # The last row takes the other features.
    starts.ravel()[cell], stops.ravel()[cell] = start, stop
    require(np.count_nonzero(stops[:-1]) == len(cell) - len(others))  # no key twice
    return np.bincount(record, minlength=size), starts, stops


@cache
def _short_headers(kind: int) -> Array:
    """The six bytes before a short packed list, by the size of the value field. No bytes match the rest."""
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
    owner, first, last = wire.items(wire.content(feature, stop, _BYTES_LIST), stop)
    order = owner.argsort(kind="stable")
    values = np.fromiter(wire.slices(first[order], last[order]), object, len(order))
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
