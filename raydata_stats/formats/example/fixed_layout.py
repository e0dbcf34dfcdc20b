"""Decodes a batch of Examples that are rows of a table: one number for each feature, in the same order.

The first record gives the layout. An entry then differs from the first record's only in its value, and in
the four lengths that follow from the value's size c:

    0A (c + n + 8)  0A n key  12 (c + 4)  kind (c + 2)  0A c  value

Anything else raises `Unusual`. With `any_layout` in its place, an epoch of such Examples (13 floats and 26
ints each) takes twice the CPU time. Without `Wire.prefetch` and `bands`, it takes 1.11 times.
"""

import re
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter

import numpy as np

from raydata_stats.engine.data.blocks import Records
from raydata_stats.formats.example.codec import Wanted
from raydata_stats.formats.example.protobuf_scan import FIRST_FIELD, Array, Unusual, Wire, bands, require

_FLOAT_LIST, _INT64_LIST = 0x12, 0x1A
_KINDS = {_FLOAT_LIST: "float_list", _INT64_LIST: "int64_list"}
_AT_ONCE = 32_768  # more than in `any_layout`, which has more temporary arrays
_ENTRY = re.compile(rb"\n([\0-\x7f])\n([\0-\x64])", re.DOTALL)

Layout = tuple[tuple[bytes, int], ...]
"""Each entry's key and kind."""


def decode_rows(records: Records, wanted: Wanted) -> tuple[Array, Array, list[Array]]:
    """Returns what `decode_batch` does."""
    wire, size = Wire(records.data), len(records)
    table = _table(_layout(records.slice(0, 1).rows()[0]), wanted)
    wire.prefetch(records.starts[0], records.stops[-1], size)
    starts = table.window_starts(wire, records)
    # Reading at a position costs the same for any width, so each header is read together with its value.
    words = wire.at(starts.ravel(), f"V{table.width + 8}").view("<u8").reshape(*starts.shape, -1)
    columns: list[Array] = []
    for rows in bands(0, table.floats, size, _AT_ONCE):
        table.check_headers(words, rows, 4)
        columns += list(words[rows].view("<f4")[:, :, -2].copy())
    for rows in bands(table.floats, len(starts), size, _AT_ONCE):
        sizes = words[rows, :, -2] >> 56  # the last byte of the header
        require(1 <= sizes.min() <= sizes.max() <= 10)
        table.check_headers(words, rows, sizes)
        first_words = words[rows].reshape(sizes.size, -1)[:, -1]
        values = wire.varints(starts[rows].ravel() + table.width, sizes.view(np.int64).ravel(), first_words)
        if values is None:
            raise Unusual
        columns += list(values.reshape(sizes.shape))
    counts = np.ones((len(wanted), size), np.int8)
    return np.full(size, len(starts)), counts, [columns[row] for row in table.picks]


def _layout(record: bytes) -> Layout:
    entries, position = [], 2 + (record[1:2] >= b"\x80")
    while position < len(record):
        match = _ENTRY.match(record, position)
        if match is None:
            raise Unusual
        key_end, position = match.end() + match[2][0], match.end(1) + match[1][0]
        size = position - key_end - 6
        kind = record[key_end + 2] if size > 0 and position <= len(record) else 0
        if not ((kind == _FLOAT_LIST and size == 4) or (kind == _INT64_LIST and size <= 10)):
            raise Unusual
        entries.append((record[match.end() : key_end], kind))
    return tuple(entries)


class _Table:
    """What follows from a layout. Arrays have a row for each entry, those of floats first."""

    def __init__(self, layout: Layout, wanted: Wanted) -> None:
        entries = sorted(layout, key=itemgetter(1))
        rows = {(key, _KINDS[kind]): row for row, (key, kind) in enumerate(entries)}
        self.picks = [rows.get((name.encode(), kind), -1) for name, kind in wanted]
        require(-1 not in self.picks and len(dict(layout)) == len(layout))
        self.floats = sum(kind == _FLOAT_LIST for _, kind in layout)
        self.width = -(-(max(len(key) for key, _ in layout) + 10) // 8) * 8
        """The bytes before a value that hold any header, in whole 64-bit words."""
        # The words of a header are `base + c * factor`, under `mask`.
        self._base = self._words([[10, len(k) + 8, 10, len(k), *k, 0x12, 4, t, 2, 10, 0] for k, t in entries])
        self._factor = self._words([[0, 1, 0, 0, *bytes(len(k)), 0, 1, 0, 1, 0, 1] for k, _ in entries])
        self._mask = self._words([[0xFF] * (len(key) + 10) for key, _ in entries])
        # An entry starts after a fixed number of bytes, plus the lengths of the integer entries before it.
        self._integers_before, self._window_offsets = np.empty((2, len(layout)), np.intp)
        self._length_offsets: list[int] = []
        self._fixed = 0
        for key, kind in layout:
            row = rows[key, _KINDS[kind]]
            self._integers_before[row] = len(self._length_offsets)
            self._window_offsets[row] = self._fixed + len(key) + 10 - self.width
            if kind == _INT64_LIST:
                self._length_offsets.append(self._fixed + 1)
            self._fixed += 2 if kind == _INT64_LIST else len(key) + 14

    def _words(self, headers: list[list[int]]) -> Array:
        padded = b"".join(bytes(header).rjust(self.width, b"\0") for header in headers)
        return np.frombuffer(padded, "<u8").reshape(len(headers), -1).T[:, :, None]

    def window_starts(self, wire: Wire, records: Records) -> Array:
        """The position `width` bytes before each value, by entry and record, if the headers are right."""
        bases = np.empty((len(self._length_offsets) + 1, len(records)), np.intp)
        bases[0] = wire.content(records.starts, records.stops, FIRST_FIELD)
        for (base, following), offset in zip(pairwise(bases), self._length_offsets, strict=True):
            following[:] = wire.bytes[offset:].take(base, mode="clip")
            following += base
        require(bases[-1] + self._fixed == records.stops)
        starts = bases.take(self._integers_before, axis=0)
        starts += self._window_offsets[:, None]
        return starts

    def check_headers(self, words: Array, rows: slice, sizes: Array | int) -> None:
        for index, (base, factor, mask) in enumerate(zip(self._base, self._factor, self._mask, strict=True)):
            wrong = words[rows, :, index] - sizes * factor[rows]
            wrong ^= base[rows]
            if (np.bitwise_or.reduce(wrong, axis=1, keepdims=True) & mask[rows]).any():
                raise Unusual


_table = lru_cache(maxsize=16)(_Table)
