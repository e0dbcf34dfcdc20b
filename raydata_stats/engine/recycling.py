"""Large buffers that are used again once nothing views them.

The allocator gives such memory back to the system, and taking it anew costs several times as much as filling
it. An actor tells its allocator not to, but the loop's process is the user's.
"""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_SIZES = range(1 << 20, 64 << 20)
_MOST_UNUSED = 4

_unused: deque[np.ndarray] = deque(maxlen=_MOST_UNUSED)  # it needs no lock, so a finalizer may add to it


def empty(nbytes: int) -> np.ndarray:
    """Like `np.empty(nbytes, np.uint8)`."""
    if nbytes not in _SIZES:
        return np.empty(nbytes, np.uint8)
    unused = _unused
    memory = _take(unused, nbytes)
    array = np.frombuffer(memory.data, np.uint8, nbytes)  # the base of every view, which `memory` is not
    weakref.finalize(array, unused.append, memory).atexit = False
    return array


def _take(unused: deque[np.ndarray], nbytes: int) -> np.ndarray:
    with suppress(IndexError):  # another thread took the last
        for _ in range(len(unused)):
            if nbytes <= len(memory := unused.pop()) <= 1.25 * nbytes:
                return memory
            unused.appendleft(memory)
    return np.empty(nbytes + nbytes // 32, np.uint8)  # the next may be a little larger


def forget() -> None:
    """Frees the unused buffers. Those in use will not be kept for long either."""
    global _unused
    unused, _unused = _unused, deque(maxlen=_MOST_UNUSED)
    unused.clear()
