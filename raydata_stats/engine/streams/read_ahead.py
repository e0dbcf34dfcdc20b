"""Reading a stream ahead on a thread."""

import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.data.chunk import Chunk, as_items, as_parts
from raydata_stats.engine.interrupts import Wakeup
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.streams.stream import POLL_SECONDS, Cancelled, CancelToken, Stream
from raydata_stats.stats.ledger import HISTOGRAM, SCALAR, Key, Series
from raydata_stats.stats.run_length import concatenated, constant, total
from raydata_stats.stats.telemetry import StageStats


class ReadAhead:
    """A stream whose chunks are made before they are asked for, by a thread that runs `fill`."""

    def __init__(self, open_stream: Callable[[CancelToken], Stream], token: CancelToken) -> None:
        self._open_stream = open_stream
        self._token = CancelToken(token)
        self._chunks: deque[Chunk] = deque()
        self._held = 0
        self._error: BaseException | None = None
        self._lock = threading.RLock()
        self._added, self._taken = Wakeup(), Wakeup()

    def _is_full(self) -> bool:
        return len(self._chunks) >= 2

    def fill(self) -> None:
        try:
            stream = self._open_stream(self._token)
            try:
                while not self._add(stream).ends:
                    while not self._has_room():
                        self._token.check()
                        self._taken.wait(POLL_SECONDS)
            finally:
                stream.close()
        except Cancelled:  # the original's traceback would keep the stages, and their cache, in a cycle
            self._error = Cancelled()
            self._added.set()
        except BaseException as error:  # raised again in the thread that pulls, after the earlier chunks
            self._error = error
            self._added.set()

    def _has_room(self) -> bool:
        with self._lock:
            return not self._is_full()

    def _add(self, stream: Stream) -> Chunk:
        self._token.check()
        if chunk := self._pull_from(stream):
            self._prepare(chunk)
            with self._lock:
                self._chunks.append(chunk)
                self._held += len(chunk) - chunk.ends
            self._added.set()
        return chunk

    def _pull_from(self, stream: Stream) -> Chunk:
        return stream.pull(True)

    def _wait(self) -> bool:
        """Waits a while for a chunk. Returns whether to go on waiting if there is none."""
        return self._added.wait(POLL_SECONDS)

    def _prepare(self, chunk: Chunk) -> None:
        """Does on this thread what the thread that pulls would otherwise have to do."""

    def pull(self, wait: bool) -> Chunk:
        while True:
            with self._lock:
                if self._chunks:
                    chunk = self._chunks.popleft()
                    self._held -= len(chunk) - chunk.ends
                    break
                if self._error is not None:
                    raise self._error
            if wait:
                self._token.check()
            if not (wait and self._wait()):
                return Chunk()
        self._taken.set()
        return chunk

    def close(self) -> None:
        self._token.cancel()
        with self._lock:
            self._chunks.clear()
            self._error = Cancelled()
        self._added.set()
        self._taken.set()


class PrefetchBuffer(ReadAhead):
    """A prefetch's buffer. An element taken from it costs only the wait, and records the buffer's fill."""

    def __init__(
        self,
        open_stream: Callable[[CancelToken], Stream],
        token: CancelToken,
        op: PlannedOp,
        stats: StageStats,
    ) -> None:
        super().__init__(open_stream, token)
        self._op = op
        self._stats = stats
        self._is_awaited = False

    def _is_full(self) -> bool:
        """Whether the buffer will still be full when the last element of the first chunk is taken."""
        return bool(self._chunks) and self._held - len(self._chunks[0]) + 1 >= self._stats.capacity

    def _prepare(self, chunk: Chunk) -> None:
        """A loop that is waiting has time to make the rows itself, while the buffer's thread goes on."""
        if not self._is_awaited:
            self._make_rows(chunk)

    def _make_rows(self, chunk: Chunk) -> None:
        if self._op.feeds_loop and not all([type(part) is Objects for part in chunk.parts]):
            chunk.parts = as_parts(*as_items(chunk.parts))

    def pull(self, wait: bool) -> Chunk:
        began, ready = time.perf_counter(), self._held
        # The first rows may need a slow import, which an interrupt of the loop would leave half done.
        self._is_awaited = wait and self._stats.chunks > 0
        chunk = super().pull(wait)
        self._is_awaited = False
        self._make_rows(chunk)
        waited = time.perf_counter() - began
        if not chunk:
            return chunk
        taken, capacity = len(chunk) - chunk.ends, self._stats.capacity
        # Elements that had to be waited for arrive together only because they share a chunk.
        full, alone = min(max(ready - capacity + 1, 0), taken), max(taken - ready, 0)
        falling = np.arange(ready - full, ready - taken + alone, -1, dtype=np.float32)
        sizes = concatenated([constant(capacity, full), falling, constant(1, alone)])
        least = float(1 / np.float32(capacity))  # tf.data divides in single precision
        fill = concatenated([constant(1.0, full), falling / np.float32(capacity), constant(least, alone)])
        ledger = chunk.ledger
        ledger.cost = concatenated([constant(waited, 1), constant(0.0, len(chunk) - 1)])
        for kind, name, values in (
            (HISTOGRAM, "buffer_utilization", fill),
            (SCALAR, "buffer_size", sizes),
            (SCALAR, "buffer_capacity", constant(capacity, taken)),
        ):
            ledger.add(Key(kind, f"{self._op.name}::{name}", "", self._op.scope), Series(values))
        self._stats.fill += total(fill)
        return chunk
