"""The threads that read a parallel `interleave`'s datasets, and how far ahead they may get."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raydata_stats.engine.data.blocks import Block, Objects
from raydata_stats.engine.data.chunk import CHUNK_SECONDS, Chunk
from raydata_stats.engine.data.size_estimates import object_overhead
from raydata_stats.engine.streams.read_ahead import ReadAhead
from raydata_stats.engine.streams.reorder_budget import ReorderBudget
from raydata_stats.engine.streams.stream import POLL_SECONDS, CancelToken, Stream
from raydata_stats.stats.telemetry import StageStats

_LATE_SECONDS = 1.5 * CHUNK_SECONDS
_CHUNK_OVERHEAD = 16 << 10  # bytes; a short dataset is little more than one chunk and what describes it


class InnerReaders:
    """Lets as many of one pass's readers work at once as the stage's parallelism allows."""

    def __init__(self, stats: StageStats, budget: ReorderBudget) -> None:
        self.active = 0
        self.budget = budget
        self.lock = threading.RLock()
        self.unfinished: set[InnerReader] = set()
        self.elements = 0
        """The number of elements in the chunks that wait."""
        self.awaited: InnerReader | None = None
        """The reader that the stage has been waiting for since `awaited_since`."""
        self.awaited_since = 0.0
        self._stats = stats
        self._waiting: list[tuple[tuple[int, int], int, threading.Event]] = []  # a heap
        self._arrivals = itertools.count()

    def may_go_further(self) -> bool:
        awaited = self.awaited
        is_late = awaited is not None and awaited.is_empty
        return self.budget.allows_more(is_late and time.perf_counter() - self.awaited_since > _LATE_SECONDS)

    def wants_dataset(self) -> bool:
        """Whether to open another dataset early, since the open datasets cannot keep all threads busy."""
        return len(self.unfinished) < self._stats.parallelism and self.may_go_further()

    def _admit(self) -> None:
        while self._waiting and self.active < self._stats.parallelism:
            self.active += 1
            heapq.heappop(self._waiting)[-1].set()

    @contextmanager
    def turn(self, token: CancelToken, priority: tuple[int, int]) -> Iterator[None]:
        """The lowest `priority` goes first. Readers of equal priority go in the order of arrival."""
        entry = priority, next(self._arrivals), (admitted := threading.Event())
        try:
            with self.lock:
                heapq.heappush(self._waiting, entry)
                self._admit()
            while not admitted.wait(POLL_SECONDS):
                token.check()
                with self.lock:  # AUTOTUNE may have made room
                    self._admit()
            yield
        finally:
            with self.lock:
                if admitted.is_set():
                    self.active -= 1
                else:
                    self._waiting.remove(entry)
                    heapq.heapify(self._waiting)
                self._admit()


class InnerReader(ReadAhead):
    """Reads one dataset two chunks ahead, and further as the stage's `ReorderBudget` allows."""

    def __init__(
        self, open_stream: Callable[[CancelToken], Stream], token: CancelToken, readers: InnerReaders
    ) -> None:
        super().__init__(open_stream, token)
        self._readers = readers
        self._sizes: deque[tuple[int, int]] = deque()  # the bytes and the items of each chunk
        self._has_begun = self._is_closed = False
        readers.unfinished.add(self)

    @property
    def is_empty(self) -> bool:
        return not self._chunks

    def _is_full(self) -> bool:
        return super()._is_full() and not self._readers.may_go_further()

    def fill(self) -> None:
        try:
            super().fill()
        finally:
            self._readers.unfinished.discard(self)
            if (awaited := self._readers.awaited) is not None:
                awaited._added.set()

    def _pull_from(self, stream: Stream) -> Chunk:
        """Reading further than usual takes only the turns that no other reader wants."""
        count = len(self._chunks)
        with self._readers.turn(self._token, (2 - self._has_begun, count) if count > 1 else (0, 0)):
            return stream.pull(True)

    def _prepare(self, chunk: Chunk) -> None:
        size = _CHUNK_OVERHEAD
        for part in chunk.parts:
            size += part.nbytes if isinstance(part, Block) else 0
            size += len(part) * object_overhead(part.items[0]) if isinstance(part, Objects) else 0
        with self._readers.lock:
            if not self._is_closed:
                self._sizes.append((size, len(chunk)))
                self._readers.budget.held += size
                self._readers.elements += len(chunk)

    def _release(self) -> None:
        size, elements = self._sizes.popleft()
        self._readers.budget.release(size)
        self._readers.elements -= elements

    def _wait(self) -> bool:
        """Also returns False when the stage should open another dataset."""
        readers, began = self._readers, time.perf_counter()
        if readers.awaited is not self:
            readers.awaited, readers.awaited_since = self, began
        until_late = readers.awaited_since + _LATE_SECONDS - began
        goes_on = self._added.wait(until_late if until_late > 0 else POLL_SECONDS)
        readers.budget.count_waiting(readers.elements)
        if readers.budget.is_spent:
            readers.budget.count_idle(time.perf_counter() - began, readers.active)
        elif until_late > 0 and readers.may_go_further():
            for reader in readers.unfinished.copy():
                reader._taken.set()
        return goes_on and not (self.is_empty and readers.wants_dataset())

    def pull(self, wait: bool) -> Chunk:
        if chunk := super().pull(wait):
            readers, self._has_begun = self._readers, True
            with readers.lock:
                readers.awaited = None
                self._release()
        return chunk

    def close(self) -> None:
        super().close()
        with self._readers.lock:
            self._readers.awaited, self._is_closed = None, True
            while self._sizes:
                self._release()
