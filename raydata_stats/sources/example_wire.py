"""Decodes a batch of Examples by walking all their bytes in lockstep with NumPy.

Only the layout that protobuf's own serializers write is understood:

    0A n { 0A n { 0A n key  12 n { kind n { 0A n values } } } ... }

Anything else, damage included, raises `Unusual`, and the caller leaves the batch to protobuf.
"""

import random
from functools import lru_cache
from itertools import groupby, pairwise

import numpy as np

_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12
_TAGS = {"bytes_list": 0x0A, "float_list": 0x12, "int64_list": 0x1A}
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)

Array = np.ndarray


class Unusual(Exception):
    """The batch holds something that only protobuf should judge."""


def decode_batch(
    records: list[bytes], wanted: tuple[tuple[str, str], ...]
) -> tuple[Array, Array, list[Array]]:
    """Decodes the features in `wanted`, pairs of name and kind of list, best sorted by kind.

    Returns the number of features in each record; the number of values by feature and record, -1 where
    the feature is missing; and each feature's values from all records in one array.
    """
    keys = _key_table(wanted)
    try:
        wire = _Wire(b"".join([*records, bytes(8 * keys.width + 8)]))
    except TypeError:
        raise Unusual from None
    size = len(records)
    lengths = np.fromiter(map(len, records), np.intp, size)
    stop = lengths.cumsum()
    row, start, stop = wire.items(wire.content(stop - lengths, stop, _FIRST_FIELD), stop)
    features = np.bincount(row, minlength=size)

    key_start, key_stop = wire.field(start, _FIRST_FIELD)
    start, end = wire.field(key_stop, _SECOND_FIELD)
    _require(end == stop)
    slot = keys.find(wire, key_start, key_stop - key_start) * size + row

    # One cell for each feature and record, and a last row that takes the features nobody asked for.
    starts, stops = np.zeros((2, len(wanted) + 1, size), np.intp)
    starts.ravel()[slot], stops.ravel()[slot] = start, stop
    _require(np.count_nonzero(stops[:-1]) == np.count_nonzero(slot < len(wanted) * size))  # no key twice

    counts, values = np.empty((len(wanted), size), np.intp), []
    for kind, group in groupby(kind for _, kind in wanted):
        rows = slice(len(values), len(values) + len(list(group)))
        start, stop = starts[rows].ravel(), stops[rows].ravel()
        found, flat = _DECODERS[kind](wire, wire.content(start, stop, _TAGS[kind]), stop)
        edges = found.reshape(-1, size).sum(axis=1).cumsum().tolist()
        values += [flat[first:last] for first, last in pairwise([0, *edges])]
        counts[rows] = (found - (start == stop)).reshape(-1, size)
    return features, counts, values


def _require(condition: Array | np.bool_ | bool) -> None:
    if not np.asarray(condition).all():
        raise Unusual


class _Wire:
    """Protobuf bytes, read at many positions at once. The data must end in eight or more zeros."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.bytes = np.frombuffer(data, np.uint8)

    def at(self, positions: Array, dtype: str) -> Array:
        """The values of `dtype` that begin at these byte positions."""
        return np.ndarray(len(self.data) - 7, dtype, self.data, strides=1)[positions]

    def field(self, position: Array, tag: int) -> tuple[Array, Array]:
        """Where the content of the length-delimited field at each position starts and stops."""
        _require(self.bytes.take(position, mode="clip") == tag)
        return self._extent(position)

    def content(self, start: Array, stop: Array, tag: int) -> Array:
        """Where the content starts in messages that are one field, or empty."""
        filled = start < stop
        if filled.all():
            inner, end = self.field(start, tag)
            _require(end == stop)
            return inner
        inner = start.copy()
        inner[filled] = self.content(start[filled], stop[filled], tag)
        return inner

    def items(self, start: Array, stop: Array) -> tuple[Array, Array, Array]:
        """The message, start and stop of every item in messages that repeat their first field.

        All first items come first, then all second items, and so on.
        """
        owner = np.arange(len(start))
        steps = [(owner[:0],) * 4]
        while True:
            going = start < stop
            if not going.all():
                _require(start <= stop)
                owner, start, stop = owner[going], start[going], stop[going]
            if not len(owner):
                break
            inner, end = self._extent(start)
            steps.append((owner, start, inner, end))
            start = end
        owner, position, start, stop = map(np.concatenate, zip(*steps, strict=True))
        _require(self.bytes.take(position) == _FIRST_FIELD)
        return owner, start, stop

    def _extent(self, position: Array) -> tuple[Array, Array]:
        byte = self.bytes[1:].take(position, mode="clip")
        start = position + 2
        if byte.max(initial=0) < 0x80:
            return start, start + byte
        length = (byte & 0x7F).astype(np.intp)
        longer = np.flatnonzero(byte >= 0x80)
        for shift in (7, 14, 21):
            byte = self.bytes.take(start[longer], mode="clip")
            start[longer] += 1
            length[longer] |= (byte & 0x7F).astype(np.intp) << shift
            longer = longer[byte >= 0x80]
            if not len(longer):
                return start, start + length
        raise Unusual


class _KeyTable:
    """A perfect hash table of feature names, each read as its length and a few 64-bit words."""

    def __init__(self, names: list[bytes]) -> None:
        self.width = max(1, -(-max(map(len, names)) // 8))
        padded = b"".join(name.ljust(8 * self.width, b"\0") for name in names)
        words = np.frombuffer(padded, "<u8").reshape(-1, self.width).T
        self._parts = [np.array([len(name) for name in names], np.uint64), *map(np.copy, words)]
        self._bits = min(2 * len(names).bit_length(), 22)
        self._table = None
        draw = random.Random(0)
        for _ in range(100):
            self._factors = [np.uint64(draw.getrandbits(64) | 1) for _ in self._parts]
            hashes = self._hash(self._parts)
            if len(np.unique(hashes)) == len(names):
                self._table = np.zeros(1 << self._bits, np.intp)
                self._table[hashes] = np.arange(len(names))
                break

    def find(self, wire: _Wire, start: Array, length: Array) -> Array:
        """The index of each key among the names, or the number of names if it is not one of them."""
        if self._table is None:
            raise Unusual
        parts = [length.astype(np.uint64)]
        for skip in range(0, 8 * self.width, 8):
            parts.append(wire.at(start + skip, "<u8") & _LOW_BYTES.take(length - skip, mode="clip"))
        index = self._table.take(self._hash(parts))
        other = np.zeros(len(index), bool)
        for part, known in zip(parts, self._parts, strict=True):
            other |= part != known.take(index)
        index[other] = len(self._parts[0])
        return index

    def _hash(self, parts: list[Array]) -> Array:
        mixed = parts[0] * self._factors[0]
        for part, factor in zip(parts[1:], self._factors[1:], strict=True):
            mixed ^= part
            mixed *= factor
        mixed >>= np.uint64(64 - self._bits)
        return mixed.view(np.int64)


@lru_cache(maxsize=16)
def _key_table(wanted: tuple[tuple[str, str], ...]) -> _KeyTable:
    return _KeyTable([name.encode() for name, _ in wanted])


def _spread(start: Array, counts: Array, step: int) -> Array:
    """For each start, that many positions `step` apart."""
    ends = counts.cumsum()
    return np.repeat(start - (ends - counts) * step, counts) + np.arange(0, ends[-1] * step, step)


def _bytes_lists(wire: _Wire, start: Array, stop: Array) -> tuple[Array, Array]:
    owner, first, last = wire.items(start, stop)
    order = owner.argsort(kind="stable")
    data = wire.data
    values = [data[a:b] for a, b in zip(first[order].tolist(), last[order].tolist(), strict=True)]
    return np.bincount(owner, minlength=len(start)), np.fromiter(values, object, len(values))


def _float_lists(wire: _Wire, start: Array, stop: Array) -> tuple[Array, Array]:
    start = wire.content(start, stop, _FIRST_FIELD)
    length = stop - start
    counts = length >> 2
    if not (length == 4).all():
        _require(length & 3 == 0)
        start = _spread(start, counts, 4)
    return counts, wire.at(start, "<f4")


def _int64_lists(wire: _Wire, start: Array, stop: Array) -> tuple[Array, Array]:
    start = wire.content(start, stop, _FIRST_FIELD)
    length = stop - start
    packed = wire.bytes.take(_spread(start, length, 1))
    _require(wire.bytes.take(stop - 1) < 0x80) if length.all() else _require(
        wire.bytes.take(stop[length > 0] - 1) < 0x80
    )
    ends = np.flatnonzero(packed < 0x80) + 1
    counts = np.diff(ends.searchsorted(length.cumsum(), "right"), prepend=0)
    sizes = np.diff(ends, prepend=0)
    return counts, _varints(_Wire(packed.tobytes() + bytes(8)), ends - sizes, sizes)


def _varints(wire: _Wire, start: Array, size: Array) -> Array:
    word = wire.at(start, "<u8") & _LOW_BYTES.take(size, mode="clip")
    word = word & 0x007F007F007F007F | (word & 0x7F007F007F007F00) >> 1
    word = word & 0x00003FFF00003FFF | (word & 0x3FFF00003FFF0000) >> 2
    word = word & 0x000000000FFFFFFF | (word & 0x0FFFFFFF00000000) >> 4
    long = np.flatnonzero(size > 8)
    if len(long):
        _require(size[long] <= 10)
        word[long] |= _varints(wire, start[long] + 8, size[long] - 8).view(np.uint64) << 56
    return word.view(np.int64)


_DECODERS = {"bytes_list": _bytes_lists, "float_list": _float_lists, "int64_list": _int64_lists}
