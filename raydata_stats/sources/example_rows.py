"""Decodes a batch of Examples that are rows of a table: one number for each feature, in the same order.

The first record gives the layout. An entry then differs from the first record's only in its value, and in
the four lengths that follow from the value's size c:

    0A (c + n + 8)  0A n key  12 (c + 4)  kind (c + 2)  0A c  value

Anything else raises `Unusual`.
"""

import re
from functools import lru_cache

import numpy as np

from raydata_stats.sources.example_proto import Wanted
from raydata_stats.sources.wire import FIRST_FIELD, PADDING, Array, Unusual, Wire, require

_KINDS = {0x12: "float_list", 0x1A: "int64_list"}
_ENTRY = re.compile(rb"\n([\0-\x7f])\n([\0-\x64])", re.DOTALL)

Layout = tuple[tuple[bytes, int], ...]
"""Each entry's key and kind."""


def decode_rows(records: list[bytes], wanted: Wanted) -> tuple[Array, Array, list[Array]]:
    """Returns what `decode_batch` does."""
    table = _table(_layout(records[0]), wanted)
    wire, size = Wire(b"".join([*records, PADDING])), len(records)
    lengths = np.fromiter(map(len, records), np.intp, size)
    stop = lengths.cumsum()
    starts = np.empty((len(table.steps) + 1, size), np.intp)
    starts[0] = wire.content(stop - lengths, stop, FIRST_FIELD)
    length_bytes = wire.bytes[1:]
    for start, following, step in zip(starts, starts[1:], table.steps, strict=False):
        np.add(start, step or 2, out=following)
        if not step:
            following += length_bytes.take(start, mode="clip")
    require(starts[-1] == stop)
    columns: dict[int, Array] = {}
    for group in table.groups:
        columns.update(zip(group.entries, group.values(wire, starts), strict=True))
    counts = np.ones((len(wanted), size), np.intp)
    return np.full(size, len(table.steps)), counts, [columns[entry] for entry in table.picks]


def _layout(record: bytes) -> Layout:
    entries, position = [], 2 + (record[1:2] >= b"\x80")
    while position < len(record):
        match = _ENTRY.match(record, position)
        if match is None:
            raise Unusual
        key_end, position = match.end() + match[2][0], match.end(1) + match[1][0]
        size = position - key_end - 6
        kind = record[key_end + 2] if size > 0 and position <= len(record) else 0
        if not ((kind == 0x12 and size == 4) or (kind == 0x1A and size <= 10)):
            raise Unusual
        entries.append((record[match.end() : key_end], kind))
    return tuple(entries)


class _Group:
    """The entries of one kind, and their headers as 64-bit words: `base + c * factor`, under `mask`."""

    def __init__(self, layout: Layout, kind: int) -> None:
        self.entries = [index for index, entry in enumerate(layout) if entry[1] == kind]
        self._floats = _KINDS[kind] == "float_list"
        keys = [layout[index][0] for index in self.entries]
        self._sizes = np.array([[len(key) + 10] for key in keys])
        self._width = -(-int(self._sizes.max()) // 8) * 8
        self._base = self._words(
            [bytes([10, len(k) + 8, 10, len(k), *k, 0x12, 4, kind, 2, 10, 0]) for k in keys]
        )
        self._factor = self._words([bytes([0, 1, 0, 0, *bytes(len(k)), 0, 1, 0, 1, 0, 1]) for k in keys])
        self._mask = self._words([b"\xff" * (len(key) + 10) for key in keys])

    def _words(self, headers: list[bytes]) -> Array:
        padded = b"".join(header.ljust(self._width, b"\0") for header in headers)
        return np.frombuffer(padded, "<u8").reshape(len(headers), -1).T[:, :, None]

    def values(self, wire: Wire, starts: Array) -> Array:
        start = starts[self.entries]
        words = wire.at(start.ravel(), f"V{self._width}").view("<u8").reshape(*start.shape, -1)
        start += self._sizes
        size = np.array(4) if self._floats else starts[1:][self.entries] - start
        require(1 <= size.min() <= size.max() <= 10)
        for index, (base, factor, mask) in enumerate(zip(self._base, self._factor, self._mask, strict=True)):
            require((words[:, :, index] & mask) == base + size.view(np.uint64) * factor)
        values = wire.at(start.ravel(), "<f4") if self._floats else wire.varints(start.ravel(), size.ravel())
        if values is None:
            raise Unusual
        return values.reshape(start.shape)


class _Table:
    def __init__(self, layout: Layout, wanted: Wanted) -> None:
        places = {(key, _KINDS[kind]): index for index, (key, kind) in enumerate(layout)}
        self.picks = [places.get((name.encode(), kind), -1) for name, kind in wanted]
        require(-1 not in self.picks and len(dict(layout)) == len(layout))
        self.steps = [len(key) + 14 if _KINDS[kind] == "float_list" else 0 for key, kind in layout]
        """Each entry's size, or 0 where it varies."""
        self.groups = [_Group(layout, kind) for kind in set(dict(layout).values())]


_table = lru_cache(maxsize=16)(_Table)
