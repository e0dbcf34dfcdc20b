"""Letting a measuring thread have the GIL as soon as it asks, for a moment.

Python makes a thread that wants the GIL wait for the switch interval, 5 ms by default, unless its holder lets
go sooner. A thread that looks at the others would thus see them where they let go, not where they compute.
"""

import os
import sys
import threading

_lock = threading.Lock()
_wanted: list[float] = []
_usual = sys.getswitchinterval()
_own: float | None = None  # the interval that was last set here


def shorten(seconds: float) -> None:
    """Shortens the interval until `restore` is called with the same number."""
    with _lock:
        _wanted.append(seconds)
        _apply()


def restore(seconds: float) -> None:
    with _lock:
        _wanted.remove(seconds)
        _apply()


def _apply() -> None:
    global _usual, _own
    if sys.getswitchinterval() != _own:  # the script has set its own interval
        _usual = sys.getswitchinterval()
    sys.setswitchinterval(min([_usual, *_wanted]) + 1e-9)  # Python rounds down to whole microseconds
    _own = sys.getswitchinterval() if _wanted else None


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _wanted.clear()
    _apply()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
