"""Telling apart the datasets that a script builds anew for each epoch, which all begin with epoch 0."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

_MOST_REMEMBERED = 1000


class Rebuilds:
    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[weakref.ref[Any], int]] = {}
        self._lock = threading.RLock()

    def count(self, key: Hashable, dataset: Any) -> int:
        """How many other datasets ran under `key` before this one. Running again does not count."""
        with self._lock:
            last, count = self._last.pop(key, (None, 0))
            count += last is not None and last() is not dataset
            self._last[key] = weakref.ref(dataset), count
            if len(self._last) > _MOST_REMEMBERED:
                del self._last[next(iter(self._last))]
        return count
