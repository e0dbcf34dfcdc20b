"""An error as an item of a stream, which can cross between processes whatever its class."""

import errno
import io
import pickle
import re
import traceback
from contextlib import suppress
from typing import Any

from raydata_stats.engine.data.pickling import Pickler, dumps
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.errors import OutOfRangeError

FAILED_BEFORE = "it failed here before"
# Each client library has classes of its own.
_PASSING_CLASS = re.compile(r"Timeout|TimedOut|Connect|URLError|IncompleteRead|Memory|Throttl|Unavailable")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Failure:
    """An item that stands where an element could not be made."""

    def __init__(self, error: Exception, stage: str) -> None:
        pass_on_interrupt(error)
        if isinstance(error, StopIteration | OutOfRangeError):  # the consumer would take this for the end
            cause, error = error, RuntimeError(f"{stage} raised {error!r}")
            error.__cause__ = cause
        self.error = error
        self.stage = stage
        self.trace = ""
        self.sample = ""
        """The origins of the element that could not be made, in words."""

    def __len__(self) -> int:
        return 1

    @property
    def is_repeated(self) -> bool:
        """Whether a replay has repeated an earlier failure here, without making the call."""
        return any(type(each) is str and each == FAILED_BEFORE for each in self.error.args)

    @property
    def may_pass(self) -> bool:
        """Whether the error comes from a network or a machine, so that another rank may not meet it."""
        if (status := error_status(self.error)) in range(400, 600):
            return status in _PASSING_STATUSES
        if isinstance(self.error, OSError) and self.error.errno in (errno.ESTALE, errno.EMFILE):
            return True
        return any(_PASSING_CLASS.search(kind.__name__) for kind in type(self.error).__mro__)

    def exception(self) -> Exception:
        """Gives up the error, with a note that names its stage and where in another process it was raised.

        A raised error refers to the consumer's frames, so keeping the error would keep the iterator alive.
        """
        note = f"Raised in stage {self.stage}" if self.stage else "Raised by a call between processes"
        note += f":\n{self.trace}" if self.trace else "."
        note = f"The sample: {self.sample}\n{note}" if self.sample else note
        error, self.error = self.error, Exception()
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error

    def __getstate__(self) -> tuple[bytes, str, str, str, str]:
        """The error crosses as a pickle, and its traceback as text."""
        error, trace = self.error, self.trace
        if not trace and (error.__traceback__ or error.__cause__):
            trace = "".join(traceback.format_exception(error)).rstrip()
        file = io.BytesIO()
        with suppress(Exception):  # the receiver then makes do with the error's repr
            _ErrorPickler(file, 4).dump(error)
        return file.getvalue(), repr(error), self.stage, trace, self.sample

    def __setstate__(self, state: tuple[bytes, str, str, str, str]) -> None:
        pickled, text, self.stage, self.trace, self.sample = state
        try:
            self.error = pickle.loads(pickled)
        except Exception:  # the error's class may not exist in this process
            self.error = RuntimeError(text)


def error_status(error: BaseException | None) -> int:
    """The HTTP status behind an error of requests, urllib, aiohttp, the Hub, Azure or gcsfs, or 0."""
    if type(error) is OSError and str(error).startswith("Forbidden: "):  # gcsfs
        return 403
    with suppress(Exception):  # an attribute may be a user's property
        for holder in error, getattr(error, "response", None):
            for name in "status", "status_code", "code":
                if isinstance(status := getattr(holder, name, None), int):
                    return status
    return 0


class _ErrorPickler(Pickler):
    """An exception's own pickle calls the constructor with `args`, which many constructors do not take.

    This pickler calls the constructor of the built-in base class instead, and then sets the attributes.
    """

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        kind = type(value)
        if any("__reduce__" in vars(each) for each in kind.__mro__ if each.__module__ != "builtins"):
            return NotImplemented  # the class says how it is to be pickled
        base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
        _, arguments, *state = base.__reduce__(value)
        attributes = dict(state[0] or {}) if state else {}
        for name in (name for each in kind.__mro__ for name in vars(each).get("__slots__", ())):
            if not name.startswith("__") and hasattr(value, name):
                attributes[name] = getattr(value, name)
        attributes = {name: _portable(part) for name, part in attributes.items()}
        if not isinstance(value, BaseExceptionGroup):
            arguments = tuple(map(_portable, arguments))
        return _rebuilt, (kind, base, arguments, attributes)


def _portable(value: Any) -> Any:
    """An error's argument or attribute, or its repr if it cannot cross, as an open response cannot."""
    try:
        pickle.loads(dumps(value))
    except Exception:
        if isinstance(value, tuple) and hasattr(
            value, "_fields"
        ):  # aiohttp's message reads one of its fields
            value = tuple.__new__(type(value), map(_portable, value))
            with suppress(Exception):
                return pickle.loads(dumps(value))
        return repr(value)
    return value


def _rebuilt(kind: type, base: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)  # the error's class may be frozen
    return error
