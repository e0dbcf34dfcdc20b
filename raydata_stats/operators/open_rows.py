"""The two ways in which `pack` chooses the sequences of a row."""

from bisect import bisect_left, insort
from collections import deque
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.data.chunk import Position
from raydata_stats.stats.origins import SPAN_BITS, Origin, Origins

_LONGEST_WAIT = 8  # times `open_rows`: a row goes out once so many later rows have been begun
_UNKNOWN = 1 << 30  # past the tokens of any sequence


class TokenSequence(NamedTuple):
    anchor: Position
    """A position of the input at or before the sequence."""
    number: int
    parts: dict[Any, np.ndarray]
    length: int
    members: tuple[Origin, ...]
    gaps: tuple[int, ...]
    """The places at which tokens are left out, since other ranks have delivered them."""


class Segment(NamedTuple):
    sequence: TokenSequence
    start: int
    stop: int

    def between_gaps(self) -> list[int]:
        """The lengths of the runs of tokens that followed each other in the record."""
        sequence, start, stop = self
        bounds = [start, *(gap for gap in sequence.gaps if start < gap < stop), stop]
        return [after - before for before, after in pairwise(bounds)]


def origins_of(row: list[Segment]) -> Origins | None:
    """The members of a row, each with its span and its tokens there."""
    if (origins := Origins.of([[each for sequence, _, _ in row for each in sequence.members]])) is not None:
        spans = [
            (_span(each.span, start, stop % sequence.length), 0 if place else stop - start)
            for sequence, start, stop in row
            for place, each in enumerate(sequence.members)
        ]
        origins.spans = np.array(spans)
    return origins


def _span(whole: int, start: int, stop: int) -> int:
    """Which tokens a piece of a piece has is not known, but such spans still join up to the `whole`."""
    if not whole:
        return start << SPAN_BITS | stop
    first, last = divmod(whole, 1 << SPAN_BITS)
    return (_UNKNOWN + start if start else first) << SPAN_BITS | (_UNKNOWN + stop if stop else last)


class InOrder:
    """The sequences that are not yet in a row, where rows keep their order."""

    def __init__(self, length: int, split: bool, held: list[TokenSequence], done: int) -> None:
        self._length, self._split = length, split
        self._sequences = deque(held)
        self._tokens = sum(sequence.length for sequence in held) - done
        self._done = done  # tokens of the first sequence that are in earlier rows

    @property
    def first(self) -> TokenSequence | None:
        return self._sequences[0] if self._sequences else None

    @property
    def has_row(self) -> bool:
        return self._tokens >= self._length

    @property
    def rows(self) -> int:
        """The rows that are begun, when none is full."""
        return int(self._tokens > 0)

    def saved(self) -> tuple[Position | None, list[int], Any]:
        anchor = self._sequences[0].anchor if self._sequences else None
        return anchor, [sequence.number for sequence in self._sequences], self._done

    def add(self, sequence: TokenSequence) -> None:
        self._sequences.append(sequence)
        self._tokens += sequence.length

    def take(self) -> list[Segment]:
        """The next row."""
        segments, room = [], self._length
        while room and self._sequences and (self._split or self._sequences[0].length <= room):
            first, start = self._sequences[0], self._done
            count = min(room, first.length - start)
            segments.append(Segment(first, start, start + count))
            room, self._tokens, self._done = (
                room - count,
                self._tokens - count,
                (start + count) % first.length,
            )
            if not self._done:
                self._sequences.popleft()
        return segments


class BestFit:
    """Open rows. A sequence goes into the row that it leaves with the least room, or else begins one.

    With one row too many, the fullest goes out. So does a row that has waited very long, since resuming
    reads again from the oldest sequence held.
    """

    def __init__(self, length: int, most: int, held: list[TokenSequence], layout: Any) -> None:
        self._length, self._most = length, most
        self._begun, sizes = layout
        sequences = iter(held)
        self._rows = {row: list(islice(sequences, size)) for row, size in sizes}  # the oldest first
        self._rooms = sorted((self._room(row), row) for row in self._rows)

    def _room(self, row: int) -> int:
        return self._length - sum(sequence.length for sequence in self._rows[row])

    @property
    def first(self) -> TokenSequence | None:
        return next(iter(self._rows.values()))[0] if self._rows else None

    @property
    def has_row(self) -> bool:
        return bool(self._rows) and (len(self._rows) > self._most or not self._rooms[0][0])

    @property
    def rows(self) -> int:
        return len(self._rows)

    def saved(self) -> tuple[Position | None, list[int], Any]:
        numbers = [sequence.number for row in self._rows.values() for sequence in row]
        sizes = [(row, len(sequences)) for row, sequences in self._rows.items()]
        return None if self.first is None else self.first.anchor, numbers, (self._begun, sizes)

    def add(self, sequence: TokenSequence) -> None:
        if (place := bisect_left(self._rooms, (sequence.length, 0))) < len(self._rooms):
            room, row = self._rooms.pop(place)
        else:
            room, row, self._begun = self._length, self._begun, self._begun + 1
        self._rows.setdefault(row, []).append(sequence)
        insort(self._rooms, (room - sequence.length, row))

    def take(self) -> list[Segment]:
        room, row = self._rooms[0]
        if room and self._begun - (oldest := next(iter(self._rows))) > _LONGEST_WAIT * self._most:
            room, row = self._room(oldest), oldest
        self._rooms.remove((room, row))
        return [Segment(sequence, 0, sequence.length) for sequence in self._rows.pop(row)]
