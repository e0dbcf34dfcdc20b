"""The structure and size of elements. Tuples and dicts are structure; a list is one value."""

import operator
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
_OWN_ROW_BYTES = 512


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
    _rebuilt(element, lambda leaf: leaf, 0)  # refuses too deep a nesting
    return optree.tree_flatten(element, lambda part: not isinstance(part, tuple | dict), none_is_leaf=True)


def map_leaves(function: Callable[[Any], Any], element: Any) -> Any:
    leaves, structure = flatten(element)
    return structure.unflatten(map(function, leaves))


def writable(element: Any) -> Any:
    """The element itself, unless it holds read-only arrays: those are copied."""
    return _rebuilt(element, _writable_leaf, 0)


def _writable_leaf(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) and not leaf.flags.writeable else leaf


def detached(element: Any) -> Any:
    """A copy of the containers and arrays, for an element that its source still holds or will fill again."""
    return element if type(element) in _FIXED_SIZES else _rebuilt(element, _detached_leaf, 0, always=True)


def _detached_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | list | bytearray):
        return leaf.copy()
    return leaf.clone() if is_tensor(leaf) else leaf


def _rebuilt(value: Any, change: Callable[[Any], Any], depth: int, always: bool = False) -> Any:
    """With `change` applied to its leaves. A list that begins with a plain value is a leaf."""
    kind = type(value)
    if kind is list and value and not isinstance(value[0], int | float | str | bytes):
        parts: Any = value
    elif kind is dict:
        parts = value.values()
    elif kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        parts = value
    else:
        return change(value)
    depth = _deeper(depth)
    changed = [_rebuilt(part, change, depth, always) for part in parts]
    if not always and all(map(operator.is_, changed, parts)):
        return value
    return dict(zip(value, changed, strict=True)) if kind is dict else getattr(kind, "_make", kind)(changed)


def own_rows(array: Any) -> list[Any]:
    """Copies of its rows. Large ones each have their own memory, so that keeping one does not keep all."""
    if array.ndim > 1 and array.nbytes >= _OWN_ROW_BYTES * len(array):
        return list(map(np.ndarray.copy if isinstance(array, np.ndarray) else _detached_leaf, array))
    return list(_detached_leaf(array))


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def is_own(array: np.ndarray) -> bool:
    """Whether a user may have it uncopied: it is writable, and most of the memory that it keeps alive."""
    owner: Any = array
    kept = array.nbytes
    while isinstance(
        owner := owner.obj if type(owner) is memoryview else owner.base, np.ndarray | memoryview
    ):
        kept = max(kept, owner.nbytes)
    return array.flags.writeable and array.flags.c_contiguous and 2 * array.nbytes > kept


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
    if parts is None or depth >= MAX_NESTING:
        return _opaque_size(value)
    depth, count = depth + 1, len(parts)
    if count > 3 and not isinstance(value, tuple | dict):
        return sum([estimated_size(parts[i], depth) for i in (0, count // 2, -1)]) * count // 3
    return sum([estimated_size(part, depth) for part in parts])


def _opaque_size(value: Any) -> int:
    held = [value, *getattr(value, "__dict__", {}).values()]
    return sum([part.nbytes if isinstance(part, np.ndarray) else _own_size(part) for part in held])


def _own_size(value: Any) -> int:
    return value.numel() * value.element_size() if is_tensor(value) else sys.getsizeof(value)
