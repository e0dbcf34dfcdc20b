"""The thread beside a loop, which does whatever must not hold the loop up."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

import raydata_stats.driver.reporting  # noqa: F401  (its exit hook must run after the one below)
from raydata_stats import exit_hooks

TICK_SECONDS = 0.25
_FINISH_SECONDS = 5.0

_live: set["Monitor"] = set()


class Monitor:
    """Calls `tick` a few times a second and when woken, then `finish` once."""

    def __init__(
        self,
        tick: Callable[[], None],
        finish: Callable[[], None],
        stopping: Callable[[], None] = lambda: None,
    ) -> None:
        """`stopping` is called first by any thread that calls `stop`."""
        self._stopping = stopping
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=self._serve, args=(tick, finish), name="raydata_stats-monitor", daemon=True
        )

    def start(self) -> None:
        _live.add(self)
        self._thread.start()

    def wake(self) -> None:
        self._signals.put(True)

    def stop(self) -> None:
        """Waits for `finish`. Takes no lock, since the garbage collector may call `stop` anywhere."""
        if os.getpid() == self._pid:
            try:
                self._stopping()
            finally:
                self._signals.put(False)
            if threading.current_thread() is not self._thread and self._thread.is_alive():
                self._thread.join(_FINISH_SECONDS)

    def _serve(self, tick: Callable[[], None], finish: Callable[[], None]) -> None:
        while self._goes_on():
            try:
                tick()
            except Exception as error:  # the elements do not depend on `tick`
                show(error)
        try:
            finish()
        finally:
            self._stopping = lambda: None  # the old callback would keep the run from being freed
            _live.discard(self)

    def _goes_on(self) -> bool:
        with suppress(queue.Empty):
            return self._signals.get(timeout=TICK_SECONDS)
        return True


def show(error: Exception) -> None:
    """Prints an error that must not be raised."""
    threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, None)))


@exit_hooks.register
def _stop_all() -> None:
    for monitor in list(_live):
        monitor.stop()
