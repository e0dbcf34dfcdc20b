"""The structure and size of elements. Tuples and dicts are structure; a list is one value."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import optree

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.limits import MAX_NESTING
from raydata_stats.tensors import SparseTensor

_FIXED_SIZES = {bool: 1, int: 8, float: 8, complex: 16}


def is_tensor(value: Any) -> bool:
    """Whether it is a PyTorch tensor, without importing PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def are_ints(values: Sequence[Any]) -> bool:
    """Whether the first is an int and the rest are ints or bools. Adding is quicker than asking each."""
    try:
        return bool(values) and type(values[0]) is type(values[-1]) is int and type(sum(values)) is int
    except Exception:
        return False


def flatten(element: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    estimated_size(element)  # refuses too deep a nesting
    return optree.tree_flatten(element, lambda part: not isinstance(part, tuple | dict), none_is_leaf=True)


def map_leaves(function: Callable[[Any], Any], element: Any) -> Any:
    leaves, structure = flatten(element)
    return structure.unflatten(map(function, leaves))


def _deeper(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise InvalidArgumentError(f"an element is nested deeper than the limit of {MAX_NESTING} levels")
    return depth + 1


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, SparseTensor):
        return value.indices, value.values, value.dense_shape
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.ravel()
    return None


def size(value: Any, depth: int = 0) -> int:
    """The bytes that `bytes_produced_stats` counts."""
    if type(value) in _FIXED_SIZES:
        return _FIXED_SIZES[type(value)]
    if isinstance(value, bytes | bytearray):
        return len(value)
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="surrogatepass"))
    if (parts := _parts(value)) is not None:
        depth = _deeper(depth)
        return sum([size(part, depth) for part in parts])
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return int(value.nbytes)
    return len(cloudpickle.dumps(value))


def estimated_size(value: Any, depth: int = 0) -> int:
    """Like `size`, but quick whatever the value: long sequences are sampled and nothing is pickled."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return int(value.nbytes)
    if kind in _FIXED_SIZES:
        return 8
    if kind is bytes or kind is str:
        return len(value)
    parts: Any = _parts(value)
    if parts is None:
        return _opaque_size(value)
    depth, count = _deeper(depth), len(parts)
    if count > 3 and not isinstance(value, tuple | dict):
        return sum([estimated_size(parts[i], depth) for i in (0, count // 2, -1)]) * count // 3
    return sum([estimated_size(part, depth) for part in parts])


def _opaque_size(value: Any) -> int:
    held = [value, *getattr(value, "__dict__", {}).values()]
    return sum([part.nbytes if isinstance(part, np.ndarray) else _own_size(part) for part in held])


def _own_size(value: Any) -> int:
    return value.numel() * value.element_size() if is_tensor(value) else sys.getsizeof(value)
