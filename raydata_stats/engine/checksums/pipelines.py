"""What a pipeline reads and how it computes, as plain data that can be compared and stored."""

import difflib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from raydata_stats.engine.checksums.files import FileList, base_name
from raydata_stats.engine.checksums.functions import FunctionChecksummer, changed_attributes
from raydata_stats.engine.checksums.values import SCALARS, Checksummer, of_scalars
from raydata_stats.engine.data.values import is_tensor
from raydata_stats.engine.function import unwrapped
from raydata_stats.engine.node import Node
from raydata_stats.stats.traits import Trait

Checksums = dict[str, int]
"""One node's checksums, by their description in a message."""

STANDS_FOR = "raydata_stats_settings"
"""On a function of this package, the attribute whose value is checksummed in place of the function."""

_BUDGET = 256 << 20  # bytes of one value
_MOST_PATHS = 1_000_000


class _DataChecksummer(Checksummer):
    """Functions may be edited and folders may move, so neither counts."""

    scalars = SCALARS - {str}

    def of(self, value: Any, before: int = 0) -> int:
        if isinstance(value, str | os.PathLike):
            text = str(os.fspath(value))
            return of_scalars(base_name(text) if os.path.isabs(text) else text, before)
        return super().of(value, before)

    def definition(self, value: Any) -> int:
        return 0

    def instance(self, value: Any) -> int:
        if _is_source(value):
            changed = changed_attributes(type(value))
            held = vars(value).items()
            return self.of({name: part for name, part in held if name not in changed and _holds_data(part)})
        return 0 if callable(value) else super().instance(value)


def _is_source(value: Any) -> bool:
    """Whether `value` is an object for `from_source`, which may hold much besides its data."""
    is_container = isinstance(value, Mapping | list | tuple) or hasattr(type(value), "dtypes")
    return hasattr(type(value), "__getitem__") and hasattr(value, "__dict__") and not is_container


def _holds_data(value: Any) -> bool:
    return isinstance(value, np.ndarray | list | tuple | range) or is_tensor(value) or _is_source(value)


def _as_files(value: Any) -> FileList | None:
    """The files that a value names, if it is a local path or a list of them."""
    if isinstance(value, FileList):
        return value
    is_list = isinstance(value, list | tuple) or (type(value) is np.ndarray and value.ndim == 1)
    names = value if is_list else [value]
    with suppress(TypeError, ValueError):
        if len(names) and isinstance(names[0], str | os.PathLike) and os.path.isfile(names[0]):
            return FileList(list(map(os.fsdecode, islice(names, _MOST_PATHS))))
    return None


def data_checksums(node: Node) -> Checksums:
    """The checksums of the files and values that the node reads."""
    found = Checksums()
    for name, value in node.data.items():
        if (files := _as_files(value)) is not None:
            found |= {name: of_scalars(list(map(base_name, files.paths))), **files.checksums()}
        else:
            is_folder = isinstance(value, str | os.PathLike) and os.path.isdir(value)
            found[name] = 0 if is_folder else _DataChecksummer(_BUDGET).of(value)
    return found


def _transforming(node: Node) -> Iterator[Node]:
    """The nodes that bear on what the elements are."""
    passing = {Trait.PREFETCHES, Trait.CACHES}
    return (each for each in node.walk() if not each.does_nothing and passing.isdisjoint(each.traits))


def inner_checksum(node: Node, maker: Any) -> int:
    """The checksum of a dataset that `maker` made, less its files, which may be temporary. It may be 0."""
    checksum = 0
    for each in _transforming(node) if node.inputs else (node,):
        data = list(each.data.values())
        if not (data and isinstance(data[0], FileList)):
            data += _given_by(maker, getattr(each, "function", None))
            checksum = of_scalars(each.identity, checksum)
            checksum = _DataChecksummer(_BUDGET).of(data, checksum) if data else checksum
    return checksum


def _given_by(maker: Any, function: Any) -> list[Any]:
    """The arrays and lists among `maker`'s local variables that `function` holds, such as a drawn order."""
    if not inspect.isfunction(function) or not function.__closure__:
        return []
    local = getattr(getattr(unwrapped(maker), "__code__", None), "co_cellvars", ())
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    with suppress(ValueError):  # a variable is not set
        held = [cell.cell_contents for name, cell in cells if name in local]
        return [each for each in held if isinstance(each, np.ndarray | list) or is_tensor(each)]
    return []


def inner_files_checksum(node: Node) -> int | None:
    """The checksum of an inner dataset's local files, whatever their names."""
    lists = [value for each in node.walk() for value in each.data.values() if isinstance(value, FileList)]
    return of_scalars(heads) if (heads := [head for each in lists for head in each.heads()]) else None


class _SettingsChecksummer(FunctionChecksummer):
    def content(self, value: Any) -> int:
        attributes = getattr(value, "__dict__", {})
        if STANDS_FOR in attributes:
            return self.of(attributes[STANDS_FOR])
        if isinstance(node := attributes.get("_node"), Node):  # a `Dataset`
            return self.of(
                [[each.identity, data_checksums(each), each.settings] for each in _transforming(node)]
            )
        return super().content(value)


def _settings_checksums(node: Node, changed: set[tuple[int, str]]) -> Checksums:
    return {
        f"the variable {variable}" if variable else name: checksum
        for name, value in node.settings.items()
        for variable, checksum in _SettingsChecksummer(_BUDGET, changed).parts(value).items()
    }


def fingerprint(node: Node) -> list[tuple[str, Checksums]]:
    """For each node that bears on the elements: its identity, and the checksums of its data and functions."""
    nodes, changed = list(_transforming(node)), set[tuple[int, str]]()
    settings = [_settings_checksums(each, changed) for each in nodes]
    if changed:  # some variables were counted before a later function proved to change them
        settings = [_settings_checksums(each, changed) for each in nodes]
    return [(each.identity, data_checksums(each) | own) for each, own in zip(nodes, settings, strict=True)]


def stages_differ(theirs: Sequence[str], ours: Sequence[str]) -> str:
    """The two lists of identities as a diff, or nothing if they are equal."""
    lines = difflib.ndiff(list(theirs), list(ours)) if list(theirs) != list(ours) else ()
    return "\n".join(line for line in lines if not line.startswith("?"))


def differing(theirs: Mapping[str, int], ours: Mapping[str, int]) -> str:
    """The description of the first checksum that both sides have and that differs, or ""."""
    return next((name for name, checksum in ours.items() if theirs.get(name, checksum) != checksum), "")
