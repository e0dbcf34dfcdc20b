"""Large buffers that are used again once nothing views them.

The allocator gives such memory back to the system, and taking it anew costs several times as much as filling
it. An actor tells its allocator not to, but the loop's process is the user's.
"""

import threading
import time
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_SIZES = range(1 << 20, 32 << 20)
_MOST_UNUSED = 12
_KEPT_SECONDS = 2.0  # after a run, in case another follows

_unused: deque[np.ndarray] = deque(maxlen=_MOST_UNUSED)  # it needs no lock, so a finalizer may add to it
_taken_at = 0.0


def empty(nbytes: int) -> np.ndarray:
    """Like `np.empty(nbytes, np.uint8)`."""
    global _taken_at
    if nbytes not in _SIZES:
        return np.empty(nbytes, np.uint8)
    unused, _taken_at = _unused, time.monotonic()
    memory = _take(unused, nbytes)
    array = np.frombuffer(memory.data, np.uint8, nbytes)  # the base of every view, which `memory` is not
    weakref.finalize(array, unused.append, memory).atexit = False
    return array


def _take(unused: deque[np.ndarray], nbytes: int) -> np.ndarray:
    with suppress(IndexError):  # another thread took the last
        for _ in range(len(unused)):
            if nbytes <= len(memory := unused.pop()) <= 1.6 * nbytes:
                return memory
            unused.appendleft(memory)
    return np.empty(nbytes + nbytes // 32, np.uint8)  # the next may be a little larger


def forget_soon() -> None:
    """After a run: frees the unused buffers, unless another run takes one meanwhile."""
    if _taken_at:
        timer = threading.Timer(_KEPT_SECONDS, _forget, [_taken_at])
        timer.daemon = True
        with suppress(RuntimeError):  # the interpreter is exiting
            timer.start()


def _forget(last_taken_at: float) -> None:
    global _unused, _taken_at
    if _taken_at == last_taken_at:
        unused, _unused, _taken_at = _unused, deque(maxlen=_MOST_UNUSED), 0.0
        unused.clear()
