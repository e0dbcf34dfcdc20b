"""An operator's view of one upstream stream."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from typing import Any

from raydata_stats.engine.chunk import END, Chunk, End, Failure, Opening, Position, Stream
from raydata_stats.engine.output import Owners
from raydata_stats.stats.ledger import Ledger


class Input:
    """Items are first read, then used, both in order.

    Reading is free of consequence, so an operator may read ahead. Using an item ties its entries to an
    output and moves the position.
    """

    def __init__(
        self,
        stream: Stream | None,
        opening: Opening,
        position: Position,
        pull: Callable[[Stream, bool], Chunk],
        account: Callable[[Ledger, Owners, int], None],
    ) -> None:
        self.opening = opening
        self._stream = stream
        self._pull = pull
        self._account = account
        self._reading = Chunk()
        self._offset = 0
        self._unused: deque[Chunk] = deque()
        self._used_of_first = 0
        self._opened_at = position
        self._last_used: tuple[Chunk, int] | None = None
        self.read_count = self.count = position[0]
        """Items read, and items used, since the stream began."""
        self.ended = position[3]
        """Whether the end has been used."""

    @property
    def available(self) -> int:
        """How many elements `read` could give at once."""
        breaks = self._reading.breaks
        following = bisect_left(breaks, self._offset)
        return (breaks[following] if following < len(breaks) else len(self._reading.items)) - self._offset

    @property
    def drained(self) -> bool:
        """Whether reading on takes another chunk."""
        return self._offset == len(self._reading.items)

    def peek(self, wait: bool = True) -> int | Failure | End:
        """What comes next: a number of elements (0 if nothing is ready), a failure or the end."""
        if self.ended:
            return END
        if self.drained:
            assert self._stream is not None
            self._reading.items = []  # only its ledger and snapshots are still needed
            self._offset = 0
            self._reading = self._pull(self._stream, wait)
            if not self._reading.items:
                return 0
            self._unused.append(self._reading)
        return self.available or self._reading.items[self._offset]

    def read(self, limit: int, wait: bool = True) -> list[Any] | Failure | End:
        """Up to `limit` elements (none if none is ready), or one failure, or the end, again and again."""
        coming = self.peek(wait)
        if isinstance(coming, End):
            return coming
        count = min(coming, limit) if isinstance(coming, int) else 1
        self._offset += count
        self.read_count += count
        return self.last_read(count) if isinstance(coming, int) else coming

    def unread(self, count: int) -> None:
        """Gives back the last elements of the last read."""
        self._offset -= count
        self.read_count -= count

    def last_read(self, count: int) -> list[Any]:
        """The last items of the last read. Nobody may change the list, which may be the chunk's own."""
        items = self._reading.items
        return items if count == len(items) else items[self._offset - count : self._offset]

    def use(self, count: int, owners: Owners = 0, notes: Ledger | None = None) -> None:
        """The next `count` items went into the outputs `owners`. `notes` are the entries made for each."""
        if count:
            ledger = self.discard(count)
            self._account(ledger if notes is None else ledger.joined(notes), owners, count)

    def use_end(self) -> None:
        if not self.ended:
            self._account(self.discard_end(), 0, 0)

    def discard(self, count: int) -> Ledger:
        """Moves past items that are being replayed, whose entries have been counted before."""
        parts = []
        self.count += count
        while count:
            chunk, start = self._unused[0], self._used_of_first
            stop = min(start + count, len(chunk.ledger))
            parts.append(chunk.ledger.slice(start, stop))
            count -= stop - start
            self._last_used, self._used_of_first = (chunk, stop), stop
            if stop == len(chunk.ledger):
                self._unused.popleft()
                self._used_of_first = 0
        return Ledger.concatenated(parts)

    def discard_end(self) -> Ledger:
        ledger = self.discard(1)
        self.ended = True
        self.close()
        return ledger

    def position(self) -> Position:
        """Where to open this stream again to get the first unused item."""
        if self._last_used is None:
            return self._opened_at
        return self._last_used[0].position(self.count, self._last_used[1])

    @property
    def closed(self) -> bool:
        return self._stream is None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()
