"""Ctrl-C, and whatever else a signal handler raises while the loop's thread is inside `next()`.

Most interrupts land while that thread waits for another thread or process. Those are held until the stages
have returned, which leaves every stage as it was. Any other interrupt unwinds the stages, which then have to
be built again.
"""

import _signal
import functools
import inspect
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

_SIGNALS = tuple(map(int, signal.Signals))


class Interrupted(BaseException):
    """Carries a handler's ordinary `Exception`, its one argument, past the stages' `except` clauses."""


class LoopWait:
    """One wait of the loop for a chunk."""

    def __init__(self, deadline: float) -> None:
        self.interrupt: BaseException | None = None
        self._deadline = deadline
        self._handled = sys.exception()
        self._handlers = _handlers()
        self._alarm_is_loops = hasattr(signal, "getitimer") and any(signal.getitimer(signal.ITIMER_REAL))

    @property
    def is_over(self) -> bool:
        return self.interrupt is not None or time.monotonic() > self._deadline

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Inside `function`, this thread's waits on a `Wakeup` are part of this `LoopWait`."""
        outer = _thread.wait
        try:
            _thread.wait = self
            function(*arguments)
        finally:
            _thread.wait = outer

    def interrupt_behind(self, error: BaseException) -> BaseException | None:
        """The interrupt that `error` is or stands for, if any."""
        if isinstance(error, Interrupted):
            return error.args[0]
        if error is self.interrupt or not isinstance(error, Exception):
            return error
        if arguments := _handler_arguments(error, self._handlers):
            # A function may limit its own time with `signal.alarm`. That error belongs to its element.
            alarm = any(type(each) is int and each == getattr(signal, "SIGALRM", 0) for each in arguments)
            return error if self._alarm_is_loops or not alarm or _thread.wait is not self else None
        earlier = error.__context__
        if type(error) is RuntimeError and earlier is not None and earlier is not self._handled:
            return self.interrupt_behind(earlier)  # `threading` raises this if interrupted around a lock
        return None


class _Thread(threading.local):
    wait: LoopWait | None = None


_thread = _Thread()


def _handlers() -> list[Any]:
    """This runs for every chunk. `signal.getsignal` would make an enum of each answer, which is slow."""
    return list(filter(callable, map(_signal.getsignal, _SIGNALS)))


def _code_of(handler: Any) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _handler_arguments(error: BaseException, earlier_handlers: Sequence[Any] = ()) -> list[Any]:
    """The arguments of the signal handler that raised `error`, if a handler did.

    A handler is given the frame that it interrupts, but any function may be given a frame. So the function
    must also be installed as a handler, or be among the `earlier_handlers`, since a handler may remove
    itself.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names, rest, _, values = inspect.getargvalues(frame)
        arguments = [values.get(name) for name in names]
        if rest and type(values.get(rest)) is tuple:
            arguments += values[rest]
        got_frame = frame.f_back is not None and any(each is frame.f_back for each in arguments)
        if got_frame and any(_code_of(each) is frame.f_code for each in (*earlier_handlers, *_handlers())):
            return arguments
    return []


def raised_by_handler(error: Exception) -> bool:
    return bool(_handler_arguments(error))


def pass_on_interrupt(error: Exception) -> None:
    """Raises `Interrupted` if a signal handler raised `error`, which then is no element's fault."""
    if _thread.wait is not None and (interrupt := _thread.wait.interrupt_behind(error)) is not None:
        raise Interrupted(interrupt)


class Wakeup:
    """Ends one thread's wait. Unlike `threading.Event`, it cannot be left locked by an interrupt."""

    def __init__(self) -> None:
        self._unset = threading.Lock()

    def set(self) -> None:
        try:  # noqa: SIM105  (this runs for every chunk)
            self._unset.release()
        except RuntimeError:  # it was set already
            pass

    def wait(self, seconds: float) -> bool:
        """May return early. False means that the loop must stop waiting: its caller returns empty-handed."""
        if (loop := _thread.wait) is None:
            self._unset.acquire(timeout=seconds)
            return True
        if not loop.is_over:
            try:
                self._unset.acquire(timeout=seconds)
            except BaseException as interrupt:
                loop.interrupt = interrupt
        return not loop.is_over
