"""What the formats that yield a dict per row have in common."""

import importlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from raydata_stats.engine.blocks import PYTHON, Array, Block, Objects, Records
from raydata_stats.errors import InvalidArgumentError

# Arrow's types, by name, whose values NumPy turns into the same Python values as Arrow does.
_NUMBERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float", "double"}
# Arrow's types of text and bytes, and the dtype of their offsets.
_OFFSETS = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}


def arrow(module: str = "pyarrow") -> Any:
    """Imports pyarrow or one of its modules, or says how to install it."""
    try:
        importlib.import_module("pyarrow")
    except ImportError as error:
        raise ImportError("CSV and Parquet files are read with pyarrow; run: pip install pyarrow") from error
    return importlib.import_module(module)


def column_block(column: Any) -> Block:
    """A block whose rows are `column.to_pylist()`. If it can, it shares the Arrow array's memory."""
    name = None if column.null_count else str(column.type)
    if name in _NUMBERS:
        return Array(_numbers(column, name), PYTHON)
    if name in _OFFSETS:
        with suppress(arrow().ArrowInvalid):  # `to_pylist` says better what is wrong
            column.validate(full=True)
            _, offsets, data = column.buffers()
            bounds = np.frombuffer(offsets, _OFFSETS[name], column.offset + len(column) + 1)
            bounds = bounds[column.offset :].astype(np.int64)
            return Records(data or b"", bounds[:-1], bounds[1:], text=name.endswith("string"))
    return Objects(column.to_pylist())


def _numbers(column: Any, name: str) -> np.ndarray:
    """What `to_numpy` gives, without its slow import of pandas."""
    data, stop = memoryview(column.buffers()[1]).toreadonly(), column.offset + len(column)
    if name == "bool":
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
        return bits[column.offset :].view(bool)
    return np.frombuffer(data, "float32" if name == "float" else name, stop)[column.offset :]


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


def require_columns(path: str, names: Iterable[str], present: Sequence[str]) -> None:
    for name in names:
        if name not in present:
            raise InvalidArgumentError(f"{path} has no column {name!r}; its columns are {list(present)}")
