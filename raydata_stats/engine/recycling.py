"""Large buffers that are used again once nothing views them.

The allocator gives such memory back to the system, and taking it anew costs several times as much as filling
it. An actor tells its allocator not to. The loop's process is the user's, so no such option is set there.
"""

import threading
import time
from collections import deque
from contextlib import suppress

import numpy as np

_SIZES = range(1 << 20, 32 << 20)
_KEPT_SECONDS = 2.0  # after a run, in case another follows

_unused: deque[np.ndarray] = deque(maxlen=12)  # it needs no lock, so a finalizer may add to it
_taken_at = 0.0  # the time of the last large chunk; 0 while no buffer is to be kept


class _Loan:
    """Every view of the buffer leads back to this, and no further. So it ends with the last of them."""

    def __init__(self, memory: np.ndarray, nbytes: int) -> None:
        self._memory = memory
        self.__array_interface__ = memory.__array_interface__ | {"shape": (nbytes,)}

    def __del__(self) -> None:
        if _taken_at:
            _unused.append(self._memory)


def empty(nbytes: int) -> np.ndarray:
    """Like `np.empty(nbytes, np.uint8)`."""
    if nbytes not in _SIZES:
        return np.empty(nbytes, np.uint8)
    note_large_chunk()
    return np.asarray(_Loan(_take(nbytes), nbytes))


def note_large_chunk() -> None:
    """Says that a run takes and frees megabytes at a time, so that memory is worth keeping."""
    global _taken_at
    if not _taken_at:
        # Freeing this array is the point: from then on glibc keeps up to twice its size for reuse, which
        # covers what a function makes for a chunk. The array is never touched, and so costs nothing.
        np.empty(31 << 20, np.uint8)
    _taken_at = time.monotonic()


def is_in_use() -> bool:
    """Whether a run has had a large chunk, and that run is going on or has just ended."""
    return bool(_taken_at)


def _take(nbytes: int) -> np.ndarray:
    with suppress(IndexError):  # another thread took the last
        for _ in range(len(_unused)):
            if nbytes <= len(memory := _unused.pop()) <= 1.6 * nbytes:
                return memory
            _unused.appendleft(memory)
    return np.empty(nbytes + nbytes // 32, np.uint8)  # the next may be a little larger


def forget_soon() -> None:
    """After a run: stops keeping buffers, unless another run asks for one meanwhile."""
    if _taken_at:
        timer = threading.Timer(_KEPT_SECONDS, _forget, [_taken_at])
        timer.name, timer.daemon = "raydata_stats-recycling", True
        with suppress(RuntimeError):  # the interpreter is exiting
            timer.start()


def _forget(last_taken_at: float) -> None:
    global _taken_at
    if _taken_at == last_taken_at:
        _taken_at = 0.0
        _unused.clear()
