"""Daemon threads that are used again. A `ThreadPoolExecutor` would keep the interpreter from exiting."""

import contextvars
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_Calls = SimpleQueue[tuple[Callable[[], None], Callable[[], bool], threading.Event]]
_idle: list[_Calls] = []
_MOST_IDLE = 32

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(function: Callable[[], None], keep: Callable[[], bool] = lambda: True) -> threading.Event:
    """Runs `function` on an idle thread if there is one. Returns an event that is set at its end.

    The thread then waits for another, if `keep()` says so. Each new thread would get a malloc arena of its
    own, and leave some chunks' worth of memory in it.
    """
    try:
        calls = _idle.pop()
    except IndexError:
        calls = SimpleQueue()
        threading.Thread(target=_serve, args=(calls,), name="raydata_stats-reused", daemon=True).start()
    calls.put((function, keep, ended := threading.Event()))
    return ended


def _serve(calls: _Calls) -> None:
    stays = True
    while stays:
        function, keep, ended = calls.get()
        try:
            contextvars.Context().run(function)  # as on a new thread, with no settings left by the last one
            del function
            if stays := keep() and len(_idle) < _MOST_IDLE:
                _idle.append(calls)
        finally:
            ended.set()
