"""What the table readers do about nulls: `fill_nulls`, or else a warning if the column is of numbers."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.file import File


def checked_fill(fill_nulls: Any) -> Any:
    """The argument, with NumPy's numbers as Python's."""
    if isinstance(fill_nulls, Mapping):
        return {name: _plain(value) for name, value in fill_nulls.items()}
    if fill_nulls is None or isinstance(_plain(fill_nulls), Real):
        return _plain(fill_nulls)
    raise TypeError(f"fill_nulls must be a number, or a dict of values by column name, not {fill_nulls!r}")


def fill_identity(fill_nulls: Any) -> str:
    return "" if fill_nulls is None else f", fill_nulls={fill_nulls!r}"


def named_columns(fill_nulls: Any) -> list[str]:
    return list(fill_nulls) if isinstance(fill_nulls, dict) else []


def filler(fill_nulls: Any, file: File, column: str, number: type | None) -> Any:
    """The value for a null that was met in a column, or None to leave it.

    `number` is bool, int or float if the column is of those, and `NoneType` if it has had no value yet.
    """
    if number is NoneType:
        return fill_nulls.get(column) if isinstance(fill_nulls, dict) else fill_nulls
    if isinstance(fill_nulls, dict) and column in fill_nulls:
        value = fill_nulls[column]
    elif number is None:
        return None
    elif (value := None if isinstance(fill_nulls, dict) else fill_nulls) is None:
        file.warnings.append(
            f"Column {column!r} has nulls among its numbers. They arrive as None, so a batch that has one "
            f"holds Python objects instead of numbers. Give the reader fill_nulls={{{column!r}: 0}}, "
            f"or fill_nulls={{{column!r}: None}} to keep them."
        )
    if value is None or number is None:
        return value
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, Real) and (number is float or number(value) == value):
            return number(value)
    raise misfit(file, column, number.__name__, value)


def misfit(file: File, column: str, kind: object, value: Any) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{file}: fill_nulls gives {value!r} for column {column!r}, which holds {kind}; "
        f"pass a value of that type, as in fill_nulls={{{column!r}: 0}}"
    )


def filled(values: Sequence[Any], value: Any) -> list[Any]:
    return [copy.copy(value) if each is None else each for each in values]


def filled_partition(fill_nulls: Any, file: File) -> dict[str, Any]:
    named = fill_nulls if isinstance(fill_nulls, dict) else {}
    return {
        name: named.get(name) if value is None else value for name, value in (file.partition or {}).items()
    }


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_) else value
