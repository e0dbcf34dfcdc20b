"""How large a stage's next chunk, or the next task of its workers, is to be.

Each chunk costs every process that it passes about a millisecond, so large ones are cheaper. Small ones come
sooner and take less memory.
"""

import math
from collections.abc import Callable

from raydata_stats.engine.blocks.pieces import LARGE_BYTES
from raydata_stats.engine.chunk import CHUNK_BYTES, CHUNK_SECONDS
from raydata_stats.stats.telemetry import StageStats

GROWTH = 16
_TASK_GROWTH = 4  # slower, since what a worker gives back has to be sent again
_LARGE_ELEMENTS = 4
"""A chunk may outgrow `CHUNK_BYTES` to hold so many large elements, such as batches of images..."""
_MOST_BYTES = 20 << 20
"""...but not this."""
_BATCH_SECONDS = 0.3  # for a chunk that is to end with a batch, since the next stage can do nothing with less


class ChunkSize:
    def __init__(self, ceiling: Callable[[int, bool], int], batch_size: int) -> None:
        """`ceiling(chunks so far, boxed)` bounds the elements. `batch_size` is the next stage's, or 1."""
        self.elements, self.nbytes, self.seconds = 1, CHUNK_BYTES, CHUNK_SECONDS
        """The chunk is due once it has reached any of these."""
        self.ends_with_batch = False
        """Whether it should have no more than `elements`, either."""
        self.task_scale = 1
        """A task of its workers may take so many times the usual bytes and time."""
        self._usual_bytes = CHUNK_BYTES
        self._ceiling = ceiling
        self._batch_size = batch_size
        self._chunks = 0
        self._recent = 0.0, 0.0  # elements and seconds of several chunks, since results come a task at a time

    def follow(self, elements: int, nbytes: int, seconds: float, boxed: bool, made: int) -> None:
        """After such a chunk. If `made` is a multiple of the batch size, a batch has just ended.

        Large arrays from a function are cut where a batch ends. One that lies in a single chunk is copied
        together only once, however many processes it passes.
        """
        self._chunks += 1
        self._recent = self._recent[0] / 2 + elements, self._recent[1] / 2 + seconds
        element_bytes = nbytes / elements
        size, ceiling = self._batch_size, self._ceiling(self._chunks, boxed)
        self.ends_with_batch = (
            boxed and 1 < size <= ceiling and LARGE_BYTES <= element_bytes <= _MOST_BYTES / size
        )
        if self.ends_with_batch:
            in_bytes = self._bytes_for(size * element_bytes) / element_bytes
            in_time = 0.7 * _BATCH_SECONDS * self._recent[0] / max(self._recent[1], 1e-9)
            batches = max(int(min(in_bytes, in_time, made, ceiling) / size), 1)
            self.elements = batches * size - made % size
            self.nbytes, self.seconds = _MOST_BYTES, _BATCH_SECONDS
        else:
            self.nbytes, self.seconds = self._bytes_for(element_bytes), CHUNK_SECONDS
            self.elements = self._grown(self.elements, element_bytes, boxed, self.nbytes)

    def next_task(self, stage: StageStats, elements: int, given: float, made: float, seconds: float) -> int:
        """The size to follow a task of so many elements. The other figures are bytes and time for each.

        Its results should nearly fill its room, as `Caller.work` stops when that is full. Beyond two, more
        workers get smaller tasks, so that together they hold no more memory.

        Before a batch, which could not be made sooner anyway, tasks take twice as long. Threads get twice
        that again, since the stage keeps the GIL from all of them whenever it collects one.
        """
        workers = stage.parallelism
        share = 0.95 if workers <= 2 else max(1 / workers, 0.125)
        if stage.workers == "actors" and workers > 2:
            self._usual_bytes = CHUNK_BYTES // 2  # they all keep slabs for what is sent on
        self.task_scale = scale = 2 if self.ends_with_batch and stage.workers == "threads" else 1
        grown = self._grown(elements, max(given, made / share), True, scale * CHUNK_BYTES)
        longest = scale * CHUNK_SECONDS * (2 if self.ends_with_batch else 1)
        return max(1, min(grown, _TASK_GROWTH * elements, int(longest / max(seconds, 1e-9))))

    def _grown(self, elements: int, element_bytes: float, boxed: bool, nbytes: int) -> int:
        fitting = int(nbytes / max(element_bytes, 1))
        return max(1, min(elements * GROWTH, self._ceiling(self._chunks, boxed), fitting))

    def _bytes_for(self, element_bytes: float) -> int:
        return max(self._usual_bytes, min(_MOST_BYTES, math.ceil(_LARGE_ELEMENTS * element_bytes)))
