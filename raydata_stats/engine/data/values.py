"""The structure and size of elements. Tuples and mappings are structure; a list is one value."""

import operator
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import optree

from raydata_stats.engine.data.mappings import rebuilt
from raydata_stats.engine.data.size_estimates import pickled_size
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.limits import MAX_NESTING
from raydata_stats.tensors import SparseTensor

_FIXED_SIZES = {bool: 1, int: 8, float: 8, complex: 16}
_COMMON_LEAVES = frozenset({*_FIXED_SIZES, str, bytes, np.ndarray, type(None)})
_LARGE_ELEMENT_BYTES = 1 << 20
_OWN_ROW_BYTES = 512
_NAMESPACE = "raydata_stats"


def is_tensor(value: Any) -> bool:
    """Whether `value` is a PyTorch tensor, without importing PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sparse(value: Any) -> bool:
    """Whether `value` is a sparse PyTorch tensor, in any of the layouts."""
    return is_tensor(value) and value.layout is not sys.modules["torch"].strided


def is_plain_tuple(kind: type) -> bool:
    """Whether an instance of `kind` is nothing but its items, as for `tuple` and for named tuples."""
    return kind is tuple or (optree.is_namedtuple_class(kind) and not kind.__dictoffset__)


def are_ints(values: Sequence[Any]) -> bool:
    """Whether the first value is an int and the rest are ints or bools. Adding beats checking each type."""
    try:
        return bool(values) and type(values[0]) is type(values[-1]) is int and type(sum(values)) is int
    except Exception:
        return False


@dataclass(eq=False)
class _OtherMapping:
    """Stands for a mapping of a class that optree does not know, so that optree sees the items as a dict."""

    mapping: Mapping[Any, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OtherMapping) and type(self.mapping) is type(other.mapping)

    def __hash__(self) -> int:
        return hash(type(self.mapping))


def _flattened(other: Any) -> Any:
    return [_with_stand_ins(dict(other.mapping))], other


def _unflattened(other: Any, parts: Any) -> Any:
    return rebuilt(other.mapping, *parts)


optree.register_pytree_node(cast(Any, _OtherMapping), _flattened, _unflattened, namespace=_NAMESPACE)


def _with_stand_ins(element: Any) -> Any:
    def stand_in(leaf: Any) -> Any:
        return _OtherMapping(leaf) if isinstance(leaf, Mapping) else leaf

    return optree.tree_map(stand_in, element, is_leaf=_is_leaf, none_is_leaf=True)


def _is_leaf(part: Any) -> bool:
    return not isinstance(part, (tuple, dict, _OtherMapping))


def flatten(element: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves and the structure. The structure keeps alive any mapping that is not a built-in dict."""
    _check_nesting(element, 0)
    leaves, structure = optree.tree_flatten(element, _is_leaf, none_is_leaf=True)
    if not any([type(leaf) not in _COMMON_LEAVES and isinstance(leaf, Mapping) for leaf in leaves]):
        return leaves, structure
    return optree.tree_flatten(_with_stand_ins(element), _is_leaf, none_is_leaf=True, namespace=_NAMESPACE)


def _check_nesting(value: Any, depth: int) -> None:
    """A list that begins with a number or text counts as a leaf."""
    if isinstance(value, tuple | list | dict | UserDict) and value:
        parts = value if isinstance(value, tuple | list) else value.values()
        if not (isinstance(value, list) and isinstance(value[0], int | float | str | bytes)):
            depth = deeper(depth)
            for part in parts:
                _check_nesting(part, depth)


def map_leaves(function: Callable[[Any], Any], element: Any, whole: type | tuple[type, ...] = ()) -> Any:
    """The same element with other leaves. Tuples of the types `whole` count as leaves."""

    def changed(leaf: Any) -> Any:
        if type(leaf) in _COMMON_LEAVES or not isinstance(leaf, Mapping):
            return function(leaf)
        before = dict(leaf)
        after = map_leaves(function, before, whole)
        return leaf if all(map(operator.is_, before.values(), after.values())) else rebuilt(leaf, after, True)

    def is_leaf(part: Any) -> bool:
        return not isinstance(part, (tuple, dict)) or isinstance(part, whole)

    return optree.tree_map(changed, element, is_leaf=is_leaf, none_is_leaf=True)


def own_rows(array: Any) -> list[Any]:
    """Copies of the rows. Each large row has its own memory, so that keeping one row does not keep all."""
    copy = type(array).copy if isinstance(array, np.ndarray) else type(array).clone
    if array.ndim > 1 and (is_sparse(array) or array.nbytes >= _OWN_ROW_BYTES * len(array)):
        return list(map(copy, array))
    return list(copy(array))


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def is_own(array: np.ndarray) -> bool:
    """Whether a user may have `array` uncopied: it is writable, and keeps little other memory alive.

    The memory kept must be less than twice the array's size, or five times for large elements, four of which
    share a chunk.
    """
    owner: Any = array
    kept = array.nbytes
    while isinstance(
        owner := owner.obj if type(owner) is memoryview else owner.base, np.ndarray | memoryview
    ):
        kept = max(kept, owner.nbytes)
    most = array.nbytes * (5 if array.nbytes >= _LARGE_ELEMENT_BYTES else 2)
    return array.flags.writeable and array.flags.c_contiguous and kept < most


def deeper(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise InvalidArgumentError(f"an element is nested deeper than the limit of {MAX_NESTING} levels")
    return depth + 1


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, (dict, UserDict)):
        return value.values()
    if isinstance(value, SparseTensor):
        return value.indices, value.values, value.dense_shape
    if is_sparse(value):
        coordinates = value.detach().to_sparse_coo()
        return coordinates._indices(), coordinates._values()  # the public methods need a coalesced tensor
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
        depth = deeper(depth)
        return sum([size(part, depth) for part in parts])
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return int(value.nbytes)
    if isinstance(value, Mapping):
        return size(dict(value), depth)
    return pickled_size(value)
