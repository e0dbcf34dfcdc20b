"""Letting a measuring thread have the GIL as soon as it asks, for a moment.

Python makes a thread that wants the GIL wait for the switch interval, 5 ms by default, unless its holder lets
go sooner. A thread that looks at the others would thus see them where they let go, not where they compute.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SHORT = 1e-4

_lock = threading.Lock()
_users = 0
_usual = sys.getswitchinterval()


@contextmanager
def short_switch_interval() -> Iterator[None]:
    global _users, _usual
    with _lock:
        if not _users:
            _usual = sys.getswitchinterval()
            sys.setswitchinterval(_SHORT)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore()


def _restore() -> None:
    if sys.getswitchinterval() < 1.1 * _SHORT:  # else the script has set its own meanwhile
        sys.setswitchinterval(_usual + 1e-9)  # it is rounded down to whole microseconds


def _after_fork() -> None:
    global _lock, _users
    if _users:
        _restore()
    _lock, _users = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
