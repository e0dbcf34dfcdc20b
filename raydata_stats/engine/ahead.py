"""Reading a stream ahead on a thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from raydata_stats.engine.chunk import POLL_SECONDS, Cancelled, Chunk, Stream, Token
from raydata_stats.engine.node import Step
from raydata_stats.stats.ledger import HISTOGRAM, SCALAR, Key, Ledger, Series
from raydata_stats.stats.telemetry import StageStats


class Gate:
    """Lets as many threads work at once as a stage's parallelism allows, first come first served."""

    def __init__(self, stats: StageStats) -> None:
        self._stats = stats
        self._queue: list[object] = []
        self._changed = threading.Condition()

    @property
    def active(self) -> int:
        return min(len(self._queue), self._stats.parallelism)

    @contextmanager
    def turn(self, token: Token) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._queue.append(ticket)
                while self._queue.index(ticket) >= self._stats.parallelism:
                    self._changed.wait(POLL_SECONDS)
                    token.check()
            yield
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()


class Ahead:
    """A stream whose chunks are made on a thread of its own, before they are asked for."""

    def __init__(
        self, open_stream: Callable[[Token], Stream], token: Token, gate: Gate | None = None
    ) -> None:
        self._open_stream = open_stream
        self._token = Token(token)
        self._gate = gate
        self._chunks: deque[Chunk] = deque()
        self._held = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self.thread = threading.Thread(target=self._fill, name="raydata_stats-ahead", daemon=True)

    def _is_full(self) -> bool:
        return len(self._chunks) >= 2

    def _fill(self) -> None:
        try:
            stream = self._open_stream(self._token)
            try:
                while not self._add(stream).ends:
                    with self._changed:
                        while self._is_full():
                            self._token.check()
                            self._changed.wait(POLL_SECONDS)
            finally:
                stream.close()
        except BaseException as error:  # raised again in the thread that takes, after what came before it
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _add(self, stream: Stream) -> Chunk:
        self._token.check()
        if self._gate is None:
            chunk = stream.pull(True)
        else:
            with self._gate.turn(self._token):
                chunk = stream.pull(True)
        if chunk.items:
            with self._changed:
                self._chunks.append(chunk)
                self._held += len(chunk.items) - chunk.ends
                self._changed.notify_all()
        return chunk

    def pull(self, wait: bool) -> Chunk:
        with self._changed:
            while not self._chunks:
                if self._error is not None:
                    raise self._error
                if not wait:
                    return Chunk()
                self._token.check()
                self._changed.wait(POLL_SECONDS)
            chunk = self._chunks.popleft()
            self._held -= len(chunk.items) - chunk.ends
            self._changed.notify_all()
        return chunk

    def close(self) -> None:
        self._token.cancel()
        with self._changed:
            self._chunks.clear()
            self._error = Cancelled()
            self._changed.notify_all()


class Buffer(Ahead):
    """A prefetch's buffer. What is taken from it costs the wait for it, and records the buffer's fill."""

    def __init__(
        self, open_stream: Callable[[Token], Stream], token: Token, step: Step, stats: StageStats
    ) -> None:
        super().__init__(open_stream, token)
        self._step = step
        self._stats = stats

    def _is_full(self) -> bool:
        """Whether the buffer will still be full when the last element of the first chunk is taken."""
        return bool(self._chunks) and self._held - len(self._chunks[0].items) + 1 >= self._stats.capacity

    def pull(self, wait: bool) -> Chunk:
        began, ready = time.perf_counter(), self._held
        chunk = super().pull(wait)
        waited = time.perf_counter() - began
        if not chunk.items:
            return chunk
        taken, capacity = len(chunk.items) - chunk.ends, self._stats.capacity
        # Elements that had to be waited for arrive together only because they share a chunk.
        sizes = np.clip(np.arange(ready, ready - taken, -1), 1, capacity).astype(np.float32)
        fill = sizes / np.float32(capacity)
        marks = np.minimum(np.arange(len(chunk.items) + 1), taken)
        ledger = Ledger(np.zeros(len(chunk.items)), dict(chunk.ledger.series))
        ledger.cost[0] = waited
        for kind, name, values in (
            (HISTOGRAM, "buffer_utilization", fill),
            (SCALAR, "buffer_size", sizes),
            (SCALAR, "buffer_capacity", np.full(taken, capacity)),
        ):
            ledger.add(Key(kind, f"{self._step.name}::{name}", "", self._step.scope), Series(values, marks))
        self._stats.fill += float(fill.sum())
        chunk.ledger = ledger
        return chunk
