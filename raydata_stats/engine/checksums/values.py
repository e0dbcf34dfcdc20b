"""The checksum of any value's content."""

import marshal
import math
import sys
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from raydata_stats.engine.data.values import is_tensor
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.tensors import SparseTensor

SCALARS = frozenset({type(None), bool, int, float, complex, bytes, str})
DEFINITIONS = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)

_MARSHAL_VERSION = 2  # later versions also record which objects are shared or interned
_DEEPEST = 48
_ITEM_BYTES = 1024  # a container's item takes about as long as this many bytes of an array
# The objects of these modules are handles or hold a changing state, so only their class counts.
_OPAQUE = (
    *("_io.", "_thread.", "concurrent.", "logging.", "multiprocessing.", "os.", "queue.", "threading."),
    *("numpy.random.", "random.", "ray.", "raydata_stats.", "tqdm."),
)


def of_bytes(content: Any, before: int = 0) -> int:
    return crc32c(content, before)


def of_scalars(value: Any, before: int = 0) -> int:
    """The checksum of one of `SCALARS`, or of a list or tuple of them."""
    return crc32c(marshal.dumps(value, _MARSHAL_VERSION), before)


def of_element(element: Any, before: int) -> int:
    """A checksum of the element's whole content, and of the elements that gave the checksum `before`."""
    if type(element) in SCALARS:
        return crc32c(marshal.dumps(element, _MARSHAL_VERSION), before)
    return Checksummer().of(element, before)


class Checksummer:
    """Never raises: a value that cannot be looked into counts by the name of its class."""

    scalars = SCALARS

    def __init__(self, budget: float = math.inf) -> None:
        """After `budget` bytes have been read, only lengths count. A larger array is sampled evenly."""
        self._left = budget
        self._depth = 0
        self._known: dict[int, tuple[int, Any]] = {}  # by id, with the value, so that the id is not reused

    def of(self, value: Any, before: int = 0) -> int:
        kind = type(value)
        if kind in self.scalars:
            self._left -= len(value) if kind is bytes or kind is str else 8
            return of_scalars(value, before)
        if kind is np.ndarray and value.dtype.kind != "O":
            return self._array(value, before)
        if (known := self._known.get(id(value))) is None:
            self._known[id(value)] = known = 0, value  # the checksum for a reference to itself
            self._depth += 1
            try:
                if self._depth <= _DEEPEST:
                    self._known[id(value)] = known = self.content(value), value
            except Exception as error:
                pass_on_interrupt(error)
                known = self._known[id(value)] = of_scalars(kind.__qualname__), value
            self._depth -= 1
        return of_scalars(known[0], before)

    def content(self, value: Any) -> int:
        kind = type(value)
        if kind is list or kind is tuple:
            return self._sequence(value)
        if kind is dict:
            return self._unordered(value)
        if isinstance(value, np.ma.MaskedArray):
            mask = np.ma.getmaskarray(value)
            return self._sequence([mask, value.data[~mask]])
        if isinstance(value, np.ndarray | np.generic):
            return self._array(np.asarray(value), 0)
        if is_tensor(value):
            return self._tensor(value.detach())
        if isinstance(value, DEFINITIONS):
            return self.definition(value)
        if isinstance(value, Set):
            return sum(map(self.of, value)) & 0xFFFFFFFF
        if isinstance(value, Iterator) or (
            f"{kind.__module__}.".startswith(_OPAQUE) and kind is not SparseTensor
        ):
            return of_scalars(kind.__qualname__)
        return self.instance(value)

    def definition(self, value: Any) -> int:
        return of_scalars(value.__name__)

    def instance(self, value: Any) -> int:
        """The checksum of what a pickle would hold."""
        reduced: str | tuple[Any, ...] = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return of_scalars(reduced)
        padded: list[Any] = [*reduced, None, None, None]
        _, arguments, state, items, pairs, *_ = padded
        parts = [type(value), arguments, self.state(value, state), list(items or ()), dict(pairs or ())]
        return self._sequence(parts)

    def state(self, instance: Any, state: Any) -> Any:
        """The part of an instance's state that counts."""
        return state

    def _sequence(self, values: Sequence[Any]) -> int:
        if self.scalars.issuperset(map(type, values)) and len(values) * 8 < self._left:
            self._left -= len(content := marshal.dumps(list(values), _MARSHAL_VERSION))
            return of_bytes(content)
        checksum = len(values)
        for value in values:
            if self._left <= 0:
                break
            self._left -= _ITEM_BYTES
            checksum = self.of(value, checksum)
        return checksum

    def _unordered(self, mapping: Mapping[Any, Any]) -> int:
        """The order of keys that come from a set differs between processes."""
        self._left -= 8 * len(mapping)
        return sum([self.of(value, self.of(key)) for key, value in mapping.items()]) & 0xFFFFFFFF

    def _array(self, array: np.ndarray, before: int) -> int:
        before, dtype = of_scalars((array.dtype.str, *array.shape), before), array.dtype
        if dtype.hasobject or dtype.names:  # their bytes hold addresses, or gaps
            return self.of(array.ravel()[: int(min(max(self._left, 0) / 8, sys.maxsize))].tolist(), before)
        if array.nbytes > self._left and array.ndim:
            array = array[:: math.ceil(array.nbytes / max(self._left, 1))]
        if dtype.char in "gG":  # a long double has gaps too
            array = array.astype(complex)
        self._left -= array.nbytes
        return of_bytes(array.ravel().view(np.uint8).data, before) if array.nbytes else before

    def _tensor(self, tensor: Any) -> int:
        torch = sys.modules["torch"]
        if tensor.layout is not torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            return self._sequence([sparse.indices(), sparse.values()])
        tensor = tensor.int_repr() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}", tensor.dtype))
        return self._array(bits.cpu().numpy(), of_scalars(str(tensor.dtype)))
