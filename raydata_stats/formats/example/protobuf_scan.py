"""Protobuf's wire format, read at many positions at once with NumPy."""

import random
from collections.abc import Iterator

import numpy as np

Array = np.ndarray

FIRST_FIELD, SECOND_FIELD = 0x0A, 0x12  # the tags of length-delimited fields 1 and 2

# Work on this many positions at a time. Temporary arrays then stay in the processor's cache, and the
# allocator keeps their memory for the next batch; taking it from the system again costs as much as parsing.
# Without this bound, an epoch of click logs takes 1.3 times the CPU time.
_AT_ONCE = 8192

_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_HIGH_BITS = np.uint64(0x8080808080808080)
_CONTINUED = np.append(np.uint64(0), _LOW_BYTES & _HIGH_BITS)  # in a varint's first word, by its size


class Unusual(Exception):
    """The bytes hold something that only protobuf should judge."""


def require(condition: Array | np.bool_ | bool) -> None:
    if np.count_nonzero(condition) < np.size(condition):
        raise Unusual


def bands(start: int, stop: int, width: int, at_once: int = _AT_ONCE) -> list[slice]:
    """Divides the rows from `start` to `stop` of an array of this width into those to work on at once."""
    height = max(1, at_once // width)
    return [slice(row, min(row + height, stop)) for row in range(start, stop, height)]


class Wire:
    """A buffer that holds messages. Methods take and return arrays of positions in it.

    Reading past a message or past the buffer gives arbitrary bytes, so callers check where each field ends.
    """

    def __init__(self, data: Array) -> None:
        self.bytes = data if len(data) > 1 else np.resize(data, 2)  # `take` refuses an empty array
        self._next_bytes = self.bytes[1:]

    def prefetch(self, start: int, stop: int, messages: int) -> None:
        """Brings small messages into the processor's cache. Reading in order does that far sooner."""
        if 0 < stop - start <= 1024 * messages:
            self.bytes[start:stop:64].max()

    def at(self, position: Array, dtype: str) -> Array:
        """The values of `dtype` that begin at these positions."""
        size = np.dtype(dtype).itemsize
        count = max(len(self.bytes) - size + 1, 0)
        windows = np.ndarray(count, f"V{size}", self.bytes, strides=1)
        if position.view(np.uintp).max(initial=0) < count:
            return windows[position].view(dtype)
        outside = np.flatnonzero(position.view(np.uintp) >= count)
        values = windows[position.clip(0, count - 1)] if count else np.empty(len(position), windows.dtype)
        edge = self.bytes.take(position[outside, None] + np.arange(size), mode="clip")
        values[outside] = edge.view(windows.dtype).ravel()
        return values.view(dtype)

    def joined(self, start: Array, stop: Array) -> Array:
        """A copy of the bytes of all these ranges, one after the other."""
        size = stop - start
        if size[0] and (size == size[0]).all():
            return self.at(start, f"V{size[0]}").view(np.uint8)
        ends = size.cumsum()
        if ends[-1] < 40 * len(start):
            return self.bytes.take(np.repeat(stop - ends, size) + np.arange(ends[-1]))
        return np.frombuffer(bytearray().join(self.views(start, stop)), np.uint8)

    def views(self, start: Array, stop: Array) -> list[memoryview]:
        view = self.bytes.data
        return [view[first:last] for first, last in zip(start.tolist(), stop.tolist(), strict=True)]

    def content(self, start: Array, stop: Array, tag: int) -> Array:
        """Where the content starts in messages that are one length-delimited field, or empty."""
        filled = start < stop
        if not filled.all():
            inner = start.copy()
            inner[filled] = self.content(start[filled], stop[filled], tag)
            return inner
        inner, end = self._extent(start)
        require((self.bytes.take(start) == tag) & (end == stop))
        return inner

    def items(self, start: Array, stop: Array) -> Iterator[list[Array]]:
        """The message, start and stop of every item in messages that only repeat their first field.

        The items come some thousands at a time: all first items, then all second items, and so on.
        """
        owner = np.arange(len(start))
        rounds: list[tuple[Array, ...]] = []
        while len(owner):
            going = start < stop
            if np.count_nonzero(going) < len(owner):
                require(start <= stop)
                owner, start, stop = owner[going], start[going], stop[going]
            inner, end = self._extent(start)
            rounds.append((self.bytes.take(start), owner, inner, end))
            start = end
            if not len(owner) or len(rounds) * len(rounds[0][0]) >= _AT_ONCE:
                tags, *items = map(np.concatenate, zip(*rounds, strict=True))
                require(tags == FIRST_FIELD)
                require(start <= stop)
                yield items
                rounds.clear()

    def varints(self, start: Array, size: Array, first_words: Array | None = None) -> Array | None:
        """The int64 in each range of at least one byte, or None unless each is exactly one varint.

        `first_words` are the eight bytes at each start, if the caller has read them.
        """
        word = _LOW_BYTES.take(size, mode="clip")
        word &= self.at(start, "<u8") if first_words is None else first_words
        high = word & _HIGH_BITS
        if (high != _CONTINUED.take(size, mode="clip")).any():
            return None
        word ^= high
        longest = size.max(initial=0)
        for shift, upper in (1, 0x7F007F007F007F00), (2, 0x3FFF00003FFF0000), (4, 0x0FFFFFFF00000000):
            if longest <= shift:  # Each round joins pairs of groups of this many bytes.
                break
            np.bitwise_and(word, upper, out=high)
            word ^= high
            high >>= shift
            word |= high
        values = word.view(np.int64)
        if longest > 8:
            long = np.flatnonzero(size > 8)
            rest = self.varints(start[long] + 8, size[long] - 8) if longest <= 10 else None
            if rest is None:
                return None
            values[long] |= rest << 56
        return values

    def _extent(self, position: Array) -> tuple[Array, Array]:
        """Where the content of the length-delimited field at each position starts and stops."""
        byte = self._next_bytes.take(position, mode="clip")
        start, length = position + 2, byte.astype(np.intp)
        longer = (byte >= 0x80).nonzero()[0]
        for shift in (7, 14, 21, 28):
            if not len(longer):
                return start, start + length
            byte = self.bytes.take(start[longer], mode="clip")
            start[longer] += 1
            length[longer] += (byte.astype(np.intp) - 1) << shift  # The 1 undoes the continuation bit.
            longer = longer[byte >= 0x80]
        raise Unusual


class KeyTable:
    """A perfect hash table of names, which finds them as the first field of messages."""

    def __init__(self, names: list[bytes]) -> None:
        self._words: list[Array] = []  # stays empty if these names cannot be looked up
        if max(map(len, names)) >= 0x80:
            return
        fields = [bytes([FIRST_FIELD, len(name)]) + name for name in names]
        width = -(-max(map(len, fields)) // 8)
        padded = b"".join(field.ljust(8 * width, b"\0") for field in fields)
        words = list(np.frombuffer(padded, "<u8").reshape(-1, width).T.copy())
        self._masks = [_LOW_BYTES.take(np.arange(0x80) + 2 - 8 * word, mode="clip") for word in range(width)]
        self._bits = min(2 * len(names).bit_length(), 22)
        draw = random.Random(0)
        for _ in range(100):
            self._factors = [np.uint64(draw.getrandbits(64) | 1) for _ in words]
            hashes = self._hash(words)
            if len(np.unique(hashes)) == len(names):
                self._words = words
                self._table = np.zeros(1 << self._bits, np.intp)
                self._table[hashes] = np.arange(len(names))
                return

    def find(self, wire: Wire, start: Array) -> tuple[Array, Array]:
        """For each message the index of its name, or -1, and where its second field starts."""
        require(bool(self._words))
        read = wire.at(start, f"V{8 * len(self._words)}")
        tag, length = read.view(np.uint8).reshape(-1, read.itemsize).T[:2]
        length = length.astype(np.intp)
        require(length.max(initial=0) < 0x80)
        columns = read.view("<u8").reshape(-1, len(self._words)).T
        words = [column & masks.take(length) for column, masks in zip(columns, self._masks, strict=True)]
        index = self._table.take(self._hash(words))
        other = np.logical_or.reduce([a != b.take(index) for a, b in zip(words, self._words, strict=True)])
        if other.any():
            require(tag == FIRST_FIELD)
            index[other] = -1
        length += start
        length += 2
        return index, length

    def _hash(self, words: list[Array]) -> Array:
        mixed = words[0] * self._factors[0]
        for word, factor in zip(words[1:], self._factors[1:], strict=True):
            mixed ^= mixed >> 32  # Or names that differ only in the last byte of each word would collide.
            mixed += word
            mixed *= factor
        mixed >>= 64 - self._bits
        return mixed.view(np.int64)
