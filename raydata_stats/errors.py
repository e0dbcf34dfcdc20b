"""The errors this package raises. Each is also the built-in exception that fits it."""

import operator
from typing import Any

__all__ = [
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "NotFoundError",
    "OutOfRangeError",
    "StageDiedError",
]


class Error(Exception):
    """The base of every error below."""


class OutOfRangeError(Error, IndexError):
    """`get_next()` was called after the last element."""


class InvalidArgumentError(Error, ValueError):
    """An argument or an element is not what the operation needs, or is past a stated limit."""


class FailedPreconditionError(Error, RuntimeError):
    """The call is sound, but not in the present state."""


class DataLossError(Error, OSError):
    """Data is damaged, or would be cut."""


class NotFoundError(Error, FileNotFoundError):
    """A file or an aggregator does not exist."""


class DeadlineExceededError(Error, TimeoutError):
    """No element came within `options.timeout`."""


class StageDiedError(Error, RuntimeError):
    """A stage's process died and its work could not be redone."""


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    """Returns the argument called `name` as an int, or says what is wrong with it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number
