"""Which records of which sources a run of items is made of.

An entry of the ledger stays where a single thread would have recorded it. An origin goes with its element
instead: a shuffle moves it, a filter drops it, and a batch or a packed row has those of its members.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.stats import run_length
from raydata_stats.stats.run_length import Numbers, RunLength, as_array, constant, counting

RECORD_BITS = 40
SPAN_BITS = 32
_RECORD_MASK = (1 << RECORD_BITS) - 1
_FEW_READINGS = 8
_MOST_NAMED = 3


class Reading(NamedTuple):
    """One pass over one file of a source, or over a source that has no files."""

    source: str
    """The id of the source's op."""
    label: str
    path: tuple[int, ...]
    """The pass, as in `EpochContext.path`."""
    file: int = 0
    """The file's index in the source's list."""
    file_name: str = ""
    unit: str = "record"
    """What messages call one record. If empty, the records' numbers are not known."""
    inner: tuple[int, ...] = ()
    """Where items have their numbers in an inner dataset, not the source: its op, pass and number."""
    begun: tuple[int, ...] = ()
    """If other ranks had begun that inner dataset, its address among the begun records."""


class Origin(NamedTuple):
    reading: Reading
    record: int
    """From 0, in its file. For `from_source`, the index."""
    name: int | str = 0
    """The record's line or key, if its format has them. If negative, `~name` is its number in the source."""
    span: int = 0
    """If `pack` has split the element: the first token above `SPAN_BITS`, and the stop, or 0 for the last."""
    tokens: int = 0
    """The element's tokens in a packed row. Of an element's members, only the first has them."""

    def __str__(self) -> str:
        reading, record, name, *_ = self
        if isinstance(name, int) and name < 0:
            record, name = ~name, 0
        if not reading.file_name:
            return f"{reading.unit} {record} of {reading.label}"
        if name:
            return f"{reading.file_name}, {'key' if isinstance(name, str) else 'line'} {name!r}"
        return f"{reading.file_name}, {reading.unit} {record}" if reading.unit else reading.file_name


class Origins:
    """Item i has the members from `offsets[i]` up to `offsets[i + 1]`.

    Without offsets it has member i, and any items past the last member have none. A member's code is its
    record's number, with its reading's index in `readings` in the bits above `RECORD_BITS`. After a `pack`,
    `spans` has a row for each member, with its span and its tokens.
    """

    __slots__ = ("codes", "items", "names", "offsets", "readings", "spans")

    def __init__(
        self,
        readings: Sequence[Reading],
        codes: Numbers,
        names: Numbers | None = None,
        offsets: np.ndarray | None = None,
        items: int | None = None,
        spans: np.ndarray | None = None,
    ) -> None:
        self.spans = spans
        self.readings = readings
        self.codes = codes
        self.names = names
        self.offsets = offsets
        self.items = len(offsets) - 1 if offsets is not None else len(codes) if items is None else items

    @classmethod
    def consecutive(cls, reading: Reading, first: int, count: int, names: Numbers | None = None) -> "Origins":
        return cls((reading,), counting(first, count), names)

    @classmethod
    def of(cls, items: Sequence[Iterable[Origin]]) -> "Origins | None":
        """The reverse of `each`."""
        indices: dict[Reading, int] = {}
        codes, names, spans, offsets = list[int](), list[Any](), list[Any](), [0]
        for members in items:
            for reading, record, name, span, tokens in members:
                codes.append(indices.setdefault(reading, len(indices)) << RECORD_BITS | record)
                names.append(name)
                spans += span, tokens
            offsets.append(len(codes))
        if not codes:
            return None
        kind = object if str in set(map(type, names)) else np.int64
        named = np.array(names, kind) if any(names) else None
        split = np.reshape(spans, (-1, 2)) if any(spans) else None
        return cls(list(indices), np.array(codes), named, np.array(offsets), None, split)

    def each(self) -> list[tuple[Origin, ...]]:
        """The members of each item."""
        codes, readings = as_array(self.codes).tolist(), self.readings
        names = [0] * len(codes) if self.names is None else as_array(self.names).tolist()
        spans = [(0, 0)] * len(codes) if self.spans is None else self.spans.tolist()
        new = tuple.__new__  # twice as quick as the class itself
        members = tuple(
            [
                new(Origin, (readings[code >> RECORD_BITS], code & _RECORD_MASK, name, span, tokens))
                for code, name, (span, tokens) in zip(codes, names, spans, strict=True)
            ]
        )
        if self.offsets is None:
            return [*zip(members), *[()] * (self.items - len(members))]
        return [members[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def described(self) -> str:
        """The first few members, for a message."""
        first = self.members().slice(0, min(len(self.codes), _MOST_NAMED))
        text = "; ".join(str(origin) for (origin,) in first.each()) if first else ""
        more = len(self.codes) - _MOST_NAMED
        return f"{text}; and {more:,} more" if more > 0 else text

    @property
    def is_one_each(self) -> bool:
        if len(self.codes) != self.items:
            return False
        return self.offsets is None or bool((self.offsets[1:] > self.offsets[:-1]).all())

    def members(self) -> "Origins":
        """With an item for each member."""
        return Origins(self.readings, self.codes, self.names, spans=self.spans)

    def bounds(self) -> np.ndarray:
        if self.offsets is not None:
            return self.offsets
        bounds = np.arange(self.items + 1)
        return bounds if len(self.codes) == self.items else np.minimum(bounds, len(self.codes))

    def slice(self, start: int, stop: int) -> "Origins | None":
        if stop - start == self.items:
            return self
        if (offsets := self.offsets) is None:
            first, last = start, min(stop, len(self.codes))
        else:
            first, last = int(offsets[start]), int(offsets[stop])
            offsets = offsets[start : stop + 1] - first
        if first >= last:
            return None
        names = None if self.names is None else self.names[first:last]
        spans = None if self.spans is None else self.spans[first:last]
        return Origins(self.readings, self.codes[first:last], names, offsets, stop - start, spans)

    def take(self, indices: np.ndarray) -> "Origins | None":
        offsets = None
        if self.offsets is not None or len(self.codes) < self.items:
            indices, offsets = run_length.picked(self.bounds(), indices)
        if not len(indices):
            return None
        names = None if self.names is None else run_length.taken(self.names, indices)
        spans = None if self.spans is None else self.spans.take(indices, 0)
        return Origins(self.readings, run_length.taken(self.codes, indices), names, offsets, None, spans)

    def regrouped(self, bounds: np.ndarray) -> "Origins":
        """New item j has the members of the old items from `bounds[j]` up to `bounds[j + 1]`.

        `bounds` runs from the first item to the last.
        """
        if self.offsets is not None:
            bounds = self.offsets.take(bounds)
        elif len(self.codes) < self.items:
            bounds = np.minimum(bounds, len(self.codes))
        return Origins(self.readings, self.codes, self.names, bounds, None, self.spans)

    def repeated(self, count: int) -> "Origins | None":
        """So many items, each of which has all the members."""
        if len(self.codes) == 1 and self.names is None and self.spans is None:
            return Origins(self.readings, constant(run_length.value_at(self.codes, 0), count))
        each = self.regrouped(np.array([0, self.items])).take(np.zeros(count, np.int64))
        if each is not None and each.spans is not None:
            each.spans[len(self.codes) :, 1] = 0  # the tokens count once
        return each

    def compacted(self) -> "Origins":
        """Without the readings that no member refers to, if there may be many of those."""
        if len(self.readings) <= _FEW_READINGS:
            return self
        codes = self.codes
        firsts = np.array(codes.firsts) if isinstance(codes, RunLength) else codes
        (used,) = np.bincount(firsts >> RECORD_BITS, minlength=len(self.readings)).nonzero()
        if len(used) == len(self.readings):
            return self
        indices = np.zeros(len(self.readings), np.int64)
        indices[used] = np.arange(len(used))
        readings = [self.readings[index] for index in used.tolist()]
        return Origins(readings, renumbered(codes, indices), self.names, self.offsets, self.items, self.spans)


def renumbered(codes: Numbers, indices: Sequence[int] | np.ndarray) -> Numbers:
    """The codes after reading i has moved to `indices[i]`."""
    if isinstance(codes, RunLength):
        firsts: Any = codes.firsts
        moved = [int(indices[first >> RECORD_BITS]) << RECORD_BITS | first & _RECORD_MASK for first in firsts]
        return RunLength(moved, codes.ends, codes.increment)
    if len(indices) == 1:
        return codes + (int(indices[0]) << RECORD_BITS) if indices[0] else codes
    shifts = (np.asarray(indices) - np.arange(len(indices))) << RECORD_BITS
    return codes + shifts.take(codes >> RECORD_BITS) if shifts.any() else codes


def concatenated(parts: Sequence[tuple[Origins | None, int]]) -> Origins | None:
    """Each part is given with its number of items."""
    if len(parts) == 1:
        return parts[0][0]
    placed, items = list[tuple[int, Origins]](), 0
    for origins, count in parts:
        if origins is not None:
            placed.append((items, origins))
        items += count
    if not placed:
        return None
    present = [origins for _, origins in placed]
    readings, codes = _in_one_table(present)
    offsets = run_length.joined_offsets([(at, len(each.codes), each.offsets) for at, each in placed], items)
    return Origins(readings, run_length.concatenated(codes), _names(present), offsets, items, _spans(present))


def _in_one_table(parts: list[Origins]) -> tuple[Sequence[Reading], list[Numbers]]:
    readings = parts[0].readings
    if all([part.readings is readings or part.readings == readings for part in parts]):
        return readings, [part.codes for part in parts]
    indices: dict[Reading, int] = {}
    moves: dict[int, list[int]] = {}  # slices of one chunk share their list of readings
    for part in parts:
        if id(part.readings) not in moves:
            moves[id(part.readings)] = [indices.setdefault(each, len(indices)) for each in part.readings]
    return list(indices), [renumbered(part.codes, moves[id(part.readings)]) for part in parts]


def _names(parts: list[Origins]) -> Numbers | None:
    if all([part.names is None for part in parts]):
        return None
    return joined_names(
        [constant(0, len(part.codes)) if part.names is None else part.names for part in parts]
    )


def _spans(parts: list[Origins]) -> np.ndarray | None:
    if all([part.spans is None for part in parts]):
        return None
    return np.concatenate(
        [np.zeros((len(part.codes), 2), np.int64) if part.spans is None else part.spans for part in parts]
    )


def joined_names(names: list[Numbers]) -> Numbers:
    if any([isinstance(each, np.ndarray) and each.dtype == object for each in names]):
        return np.concatenate([as_array(each).astype(object, copy=False) for each in names])
    return run_length.concatenated(names)


def side_by_side(first: Origins | None, second: Origins | None) -> Origins | None:
    """Each item has its members in both."""
    if first is None or second is None:
        return first or second
    items = first.items
    both = concatenated([(first, items), (second, items)])
    in_turn = both and both.take(np.arange(2 * items).reshape(2, items).T.ravel())
    return in_turn and in_turn.regrouped(np.arange(0, 2 * items + 1, 2))
