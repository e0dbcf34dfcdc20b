"""Timing calls that each give a batch, where there is no iterator to stand in for."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from raydata_stats.watching.timed_iterator import Watch


class _Calls(threading.local):
    """An iterator whose `next()` makes the call that this thread has left in it."""

    call: Callable[[], Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        call, self.call = self.call, None
        assert call is not None
        return call()


class TimedCalls:
    """One pass over `loader`, which ends when this is dropped or a call raises `StopIteration`."""

    def __init__(self, watch: Watch, loader: Any, start: Callable[[], object] = object) -> None:
        """`start` is timed as the pass's `iter()`."""
        self._calls = calls = _Calls()

        def started() -> Iterator[Any]:
            start()
            return calls

        self._timed = watch.timed(loader, started)

    def __call__(self, call: Callable[[], Any]) -> Any:
        self._calls.call = call
        return next(self._timed)
