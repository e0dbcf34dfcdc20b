"""Columns that are spelled in folders' names, as in `label=cat/part-0.parquet`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from raydata_stats.engine.data.blocks import PYTHON, Array, Block, Objects, Records
from raydata_stats.formats.paths import Found

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions_of(files: Sequence[Found]) -> dict[str, dict[str, Any]]:
    """Each file's columns, by its path. A column is of ints if every value is one, with no leading zero."""
    texts = {file.path: _spelled(file.below) for file in files if "=" in file.below}
    names = dict.fromkeys(name for columns in texts.values() for name in columns)
    if not names:
        return {}
    partitions: dict[str, dict[str, Any]] = {file.path: {} for file in files}
    for name in names:
        given = {path: columns[name] for path, columns in texts.items() if columns.get(name, _NULL) != _NULL}
        kind = int if all(map(_INTEGER.fullmatch, given.values())) else str
        for path, partition in partitions.items():
            partition[name] = kind(given[path]) if path in given else None
    return partitions


def with_partition(
    columns: dict[str, Block], partition: Mapping[str, Any], wanted: Sequence[str] | None, rows: int
) -> dict[str, Block]:
    """Adds the partition's columns that are wanted, unless the file itself has one of that name."""
    names = wanted or dict.fromkeys([*columns, *partition])
    return {name: columns[name] if name in columns else _repeated(partition[name], rows) for name in names}


def _spelled(below: str) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in below.split("/")[:-1])
    return {unquote(name): unquote(value) for name, equals, value in pairs if name and equals}


def _repeated(value: Any, rows: int) -> Block:
    if isinstance(value, str):
        return Records.of([value], text=True).take(np.zeros(rows, np.int64))
    return Array(np.full(rows, value), PYTHON) if isinstance(value, int) else Objects([value] * rows)
