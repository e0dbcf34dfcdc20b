"""What the formats that yield a dict per row have in common."""

import importlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.file import File


def arrow(module: str = "pyarrow") -> Any:
    """Imports pyarrow or one of its modules, or says how to install it."""
    try:
        importlib.import_module("pyarrow")
    except ImportError as error:
        raise ImportError("CSV and Parquet files are read with pyarrow; run: pip install pyarrow") from error
    return importlib.import_module(module)


def checked_names(argument: str, names: Any) -> tuple[str, ...] | None:
    """Returns an optional list of column names as a tuple."""
    if names is None:
        return None
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str | set) else (None,)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{argument} must be a list of column names, not {names!r}")
    if not listed or repeated(listed):
        raise InvalidArgumentError(f"{argument} must name at least one column, and none twice: {names!r}")
    return listed


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def require_columns(file: File, names: Iterable[str], stored: Sequence[str]) -> None:
    present = list(dict.fromkeys([*stored, *(file.partition or ())]))
    for name in names:
        if name not in present:
            raise InvalidArgumentError(f"{file} has no column {name!r}; its columns are {present}")
