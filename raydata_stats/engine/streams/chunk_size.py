"""How large a stage's next chunk, or the next task of its workers, is to be.

Each chunk costs every process that it passes about a millisecond, so large chunks are cheaper. Small chunks
come sooner and take less memory.
"""

import math
from collections.abc import Callable

from raydata_stats.engine.data.chunk import CHUNK_BYTES, CHUNK_SECONDS
from raydata_stats.stats.telemetry import StageStats

GROWTH = 16
_GRADUAL_SHARE = 12
_TASK_GROWTH = 4  # slower, since what a worker gives back has to be sent again
_TASKS_A_SECOND, _LONGEST_TASK = 1500, 3 * CHUNK_SECONDS
_LARGE_ELEMENTS = 4
"""A chunk may outgrow `CHUNK_BYTES` to hold so many large elements, such as batches of images..."""
_MOST_BYTES = 20 << 20
"""...but may not outgrow `_MOST_BYTES`."""


class ChunkSize:
    def __init__(self, ceiling: Callable[[int, bool], int], is_gradual: bool = False) -> None:
        """`ceiling(chunks so far, boxed)` bounds the elements.

        A replay begins where a chunk does. With `is_gradual`, a chunk is only a small share of the run.
        """
        self._is_gradual, self._so_far = is_gradual, 0
        self.elements, self.nbytes = 1, CHUNK_BYTES
        """The chunk is due once it has reached either size, or has taken `CHUNK_SECONDS`."""
        self._usual_bytes = CHUNK_BYTES
        self._ceiling = ceiling
        self._chunks = 0

    def follow(self, elements: int, nbytes: int, boxed: bool) -> None:
        """Sets the size of the chunk that follows a chunk of so many elements and bytes."""
        self._chunks += 1
        self.nbytes = self._bytes_for(nbytes / elements)
        self.elements = self._grown(self.elements, nbytes / elements, boxed, self.nbytes)
        if self._is_gradual:
            self._so_far += elements
            self.elements = min(self.elements, 1 + self._so_far // _GRADUAL_SHARE)

    def next_task(self, stage: StageStats, elements: int, given: float, made: float, seconds: float) -> int:
        """The next task's size, after `elements`. `given`, `made` (bytes) and `seconds` are per element.

        The task's results should nearly fill `CHUNK_BYTES`, at which `Caller.work` stops. Beyond two workers,
        more workers get smaller tasks, so that together they hold no more memory. Hundreds of workers get
        longer tasks, so that the stage has no more tasks to handle.
        """
        workers = stage.parallelism
        if stage.workers == "coroutines":  # their event loop is one worker, which overlaps a task's calls
            workers, seconds = 1, seconds / workers
        share = 0.95 if workers <= 2 else max(1 / workers, 0.125)
        if stage.workers == "actors" and workers > 2:
            self._usual_bytes = CHUNK_BYTES // 2  # every worker keeps slabs for the results that are sent on
        grown = self._grown(elements, max(given, made / share), True, CHUNK_BYTES)
        duration = min(max(CHUNK_SECONDS, workers / _TASKS_A_SECOND), _LONGEST_TASK)
        return max(1, min(grown, _TASK_GROWTH * elements, int(duration / max(seconds, 1e-9))))

    def _grown(self, elements: int, element_bytes: float, boxed: bool, nbytes: int) -> int:
        fitting = int(nbytes / max(element_bytes, 1))
        return max(1, min(elements * GROWTH, self._ceiling(self._chunks, boxed), fitting))

    def _bytes_for(self, element_bytes: float) -> int:
        return max(self._usual_bytes, min(_MOST_BYTES, math.ceil(_LARGE_ELEMENTS * element_bytes)))
