"""Daemon threads that are used again. A `ThreadPoolExecutor` would keep the interpreter from exiting."""

import contextvars
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

Join = Callable[[float], bool]
"""Waits at most so many seconds for a function on a thread. Returns whether the function has ended."""

_MOST_IDLE, _IDLE_SECONDS = 32, 60.0


class Ending:
    """Signals a function's end. Unlike `threading.Event`, it survives an interrupt inside `wait`."""

    def __init__(self) -> None:
        self._has_ended, self._process = False, os.getpid()
        self._running = threading.Lock()
        self._running.acquire()

    def set(self) -> None:
        self._has_ended = True
        self._running.release()

    def wait(self, seconds: float) -> bool:
        if self._has_ended or os.getpid() != self._process:  # a forked child has none of the threads
            return True
        if seconds > 0 and self._running.acquire(timeout=seconds):
            self._running.release()
        return self._has_ended


_Call = tuple[Callable[[], None], Callable[[], bool], Ending]
_idle: list[SimpleQueue[_Call]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(function: Callable[[], None], keep: Callable[[], bool] = lambda: True) -> Join:
    """Runs `function` on an idle thread if there is one.

    The thread then waits a while for another function, if `keep()` says so. Each new thread would get a
    malloc arena of its own, and leave some chunks' worth of memory in it.
    """
    call = function, keep, (ending := Ending())
    try:
        _idle.pop().put(call)
    except IndexError:
        calls = SimpleQueue[_Call]()
        calls.put(call)
        threading.Thread(target=_serve, args=(calls,), name="raydata_stats-reused", daemon=True).start()
    return ending.wait


def _serve(calls: SimpleQueue[_Call]) -> None:
    stays = True
    while stays and (call := _next_call(calls)):
        function, keep, ending = call
        try:
            contextvars.Context().run(function)  # as on a new thread, free of the last function's settings
            stays = keep() and len(_idle) < _MOST_IDLE
            del call, function, keep  # an idle thread must not keep the function's run alive
            if stays:
                _idle.append(calls)
        finally:
            ending.set()


def _next_call(calls: SimpleQueue[_Call]) -> _Call | None:
    while True:
        with suppress(Empty):
            return calls.get(timeout=_IDLE_SECONDS)
        with suppress(ValueError):  # this thread was taken just now, and its call is on the way
            _idle.remove(calls)
            return None
