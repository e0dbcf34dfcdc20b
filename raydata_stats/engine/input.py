"""An operator's view of one upstream stream."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from raydata_stats.engine.data.blocks import EMPTY, Block
from raydata_stats.engine.data.chunk import END, Chunk, End, Part, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.guess import Guess
from raydata_stats.engine.streams.stream import Stream
from raydata_stats.stats.ledger import MARK, Ledger
from raydata_stats.stats.origins import Origin, Origins, concatenated
from raydata_stats.stats.run_length import value_at

MarkWatcher = Callable[[int, str, Any], None]
"""Is given the number of an item, and the name and the value of a mark on that item."""


def _marks_in(ledger: Ledger, kinds: tuple[str, ...]) -> list[tuple[int, str, Any]]:
    """The item, name and value of each mark. If an item has several values for a mark, the last counts."""
    found = []
    for key, series in ledger.series.items():
        if key.kind == MARK and key.name.endswith(kinds):
            bounds = series.bounds(len(ledger))
            for item in np.diff(bounds).nonzero()[0].tolist():
                found.append((item, key.name, value_at(series.values, int(bounds[item + 1]) - 1)))
    return sorted(found)


def _position_in(position: Position, chunks: Iterable[Chunk], number: int) -> Position:
    """The position of the item with this number, if `chunks` begin at `position`."""
    for chunk in chunks:
        if position.used == number:
            break
        position = chunk.position(position, min(number - position.used, len(chunk)))
    return position


class _LedgerQueue:
    """Ledgers, taken from the front by the item."""

    def __init__(self) -> None:
        self.ledgers: deque[Ledger] = deque()
        self._taken = 0

    def take(self, count: int) -> Ledger:
        parts = []
        while count:
            ledger, start = self.ledgers[0], self._taken
            self._taken = min(start + count, ledger.items)
            parts.append(ledger.slice(start, self._taken))
            count -= self._taken - start
            if self._taken == ledger.items:
                self.ledgers.popleft()
                self._taken = 0
        return Ledger.concatenated(parts)


class Input:
    """Items are first read, then used, both in order.

    Reading is free of consequence, so an operator may read ahead. The operator uses items through its
    `Context`, which ties their entries to an output and moves the position.
    """

    def __init__(
        self,
        stream: Stream | None,
        epoch_context: EpochContext,
        position: Position,
        pull: Callable[[Stream, bool], Chunk],
        on_use: Callable[[Ledger, int], None],
    ) -> None:
        self.epoch_context = epoch_context
        self.available = 0
        """How many elements `read` could give at once."""
        self.read_count = self.count = position.used
        """Items read, and items used, since the stream began."""
        self.ended = position.ended
        """Whether the end has been used."""
        self.on_use: list[Callable[[Ledger, int], None]] = [on_use]
        self.inner_origins: Callable[[Origins | None, int, int], Origins | None] | None = None
        """For an inner dataset: gives the stage's origins, from the items' own, first number and count."""
        self._replayed: Origins | None = None  # the origins of the items that were discarded last
        self.guess: Guess | None = None
        self.on_arrival: list[Callable[[Chunk, int], None]] = []
        """Each is given every chunk, with the number of its first item, before any of it is read."""
        self._stream = stream
        self._pull = pull
        self._unread: deque[Part] = deque()
        self._entries, self._call_entries = _LedgerQueue(), _LedgerQueue()
        self._chunks: deque[Chunk] = deque()  # the chunks with unused items
        self._before_chunks = position

    @property
    def facts(self) -> Mapping[str, str]:
        """The facts that this input was opened with."""
        return self.epoch_context.facts

    @property
    def drained(self) -> bool:
        """Whether reading on takes another chunk."""
        return not self._unread

    @property
    def has_unused_results(self) -> bool:
        """Whether the stage's function has been called on items that are not used yet."""
        return bool(self._call_entries.ledgers)

    def peek(self, wait: bool = True) -> int | Failure | End:
        """What comes next: a number of elements (0 if nothing is ready), a failure or the end."""
        if self.available:
            return self.available
        if self.ended:
            return END
        if not self._unread:
            assert self._stream is not None
            if not (chunk := self._pull(self._stream, wait)):
                return 0
            if self.guess is not None:
                self.guess.check(chunk, self.read_count)
            for notify in self.on_arrival:
                notify(chunk, self.read_count)
            self._unread.extend(chunk.parts)
            chunk.parts = []  # only its length and savepoints are still needed
            self._chunks.append(chunk)
            self._entries.ledgers.append(chunk.ledger)
            self._turn_to_part()
        coming = self._unread[0]
        return self.available if isinstance(coming, Block) else coming

    def watch_marks(self, kinds: tuple[str, ...], seen: MarkWatcher) -> None:
        """Calls `seen` for the marks of these kinds that came before, and for each later one as it arrives.

        Call this method before the first read. `seen` then learns of a mark before the item that bears it is
        read.
        """
        for name, value in sorted(self._before_chunks.marks.items()):
            if name.endswith(kinds):
                seen(self.count, name, value)

        def look(chunk: Chunk, first: int) -> None:
            for item, name, value in _marks_in(chunk.ledger, kinds):
                seen(first + item, name, value)

        if kinds:
            self.on_arrival.append(look)

    def _turn_to_part(self) -> None:
        self.available = len(self._unread[0]) if self._unread and isinstance(self._unread[0], Block) else 0

    def read(self, limit: int, wait: bool = True) -> Part:
        """Up to `limit` elements (none if none is ready), or one failure, or the end, again and again."""
        coming = self.peek(wait)
        if not coming or isinstance(coming, End):
            return END if coming else EMPTY
        part = self._unread[0]
        if isinstance(part, Block) and min(limit, self.available) < len(part):
            start = len(part) - self.available
            part = part.slice(start, start + min(limit, self.available))
        self.read_count += len(part)
        self.available -= len(part)
        if self.available <= 0:
            self._unread.popleft()
            self._turn_to_part()
        return part

    def position(self, ahead: int = 0) -> Position:
        """Where to open this stream again to get the first unused item, or the item `ahead` places later."""
        return _position_in(self._before_chunks, self._chunks, self.count + ahead)

    def positions(self) -> Callable[[int], Position]:
        """Gives the position of any item that is now read and unused, by its number, even once it is used."""
        return functools.partial(_position_in, self._before_chunks, tuple(self._chunks))

    def origins(self, first: int, count: int) -> Origins | None:
        """The origins of items that are read and not used, or else of all that a replay has just given."""
        if first < self.count:
            return self._replayed
        parts, start = [], first - self._before_chunks.used
        for chunk in self._chunks.copy():  # telemetry asks from another thread
            if not count:
                break
            if start < len(chunk):
                here, origins = min(count, len(chunk) - start), chunk.ledger.origins
                parts.append((origins and origins.slice(start, start + here), here))
                count -= here
            start = max(start - len(chunk), 0)
        return concatenated(parts)

    def members(self, first: int, count: int) -> list[tuple[Origin, ...]]:
        """The same as `origins`, item by item."""
        return origins.each() if (origins := self.origins(first, count)) else [()] * count

    @property
    def closed(self) -> bool:
        return self._stream is None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    # For the engine

    def reopen(self, open_at: Callable[[Position], Stream]) -> None:
        """Forgets the items that are not used, and gets them from a new stream."""
        position = self.position()
        self.close()
        self._unread.clear()
        self._chunks.clear()
        self._entries, self._before_chunks = _LedgerQueue(), position
        self.available, self.read_count = 0, self.count
        self._stream = open_at(position)

    def annotate(self, entries: Ledger) -> None:
        """Adds what a function recorded for the next items on which the function has been called."""
        self._call_entries.ledgers.append(entries)

    def use(self, count: int) -> Ledger:
        """Moves past the next items, of which the last may be the end, and returns their entries."""
        ledger = self.discard(count)
        first, count = self.count - count, count - self.ended
        if self.inner_origins is not None and count:
            origins = self.inner_origins(ledger.origins, first, count)
            if self.ended and origins is not ledger.origins:
                origins = concatenated([(origins, count), (None, 1)])
            ledger.origins = origins
        if self._call_entries.ledgers and count:
            calls = self._call_entries.take(count)
            ledger = ledger.joined(Ledger.concatenated([calls, Ledger.blank(1)]) if self.ended else calls)
        for notify in self.on_use:
            notify(ledger, count)
        return ledger

    def discard(self, count: int) -> Ledger:
        """Moves past items that are being replayed, whose entries have been counted before."""
        ledger = self._entries.take(count)
        self.count, self._replayed = self.count + count, ledger.origins
        while self._chunks and self._before_chunks.used + len(self._chunks[0]) <= self.count:
            chunk = self._chunks.popleft()
            self._before_chunks = chunk.position(self._before_chunks, len(chunk))
            if chunk.ends:
                self.ended = True
                self.close()
        return ledger
