"""Pickling elements and errors, which may be instances of a script's own classes.

Only private names give cloudpickle's id for such a class. The names are looked up at first need, not on
import.
"""

import functools
import io
import operator
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from raydata_stats.engine.data.values import is_tensor


class Pickler(cloudpickle.Pickler):
    """Loading a plain cloudpickle would overwrite the receiver's own class, methods and attributes alike."""

    def reducer_override(self, value: Any) -> Any:
        if is_byte_swapped(value):
            return reduced_in_byte_order(value)
        if is_tensor(value) and type(value).__name__ == "Tensor" and not vars(value):
            return reduced_tensor(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            return known_class, _by_value(value)
        return reduced


def is_byte_swapped(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.isnative and not value.dtype.hasobject


def reduced_in_byte_order(array: np.ndarray) -> tuple[Any, ...]:
    """NumPy's own pickle turns an array into the machine's byte order."""
    if isinstance(array, np.ma.MaskedArray):
        return functools.partial(type(array), fill_value=array.fill_value), (array.data, array.mask)
    data = Deferred(np.ndarray, array.shape, array.dtype, bytearray(array.tobytes()))
    return np.ndarray.view, (data, type(array))


def reduced_tensor(tensor: Any) -> tuple[Any, ...]:
    """A tensor's own pickle holds the whole storage of which it is a view, and fails for the newer dtypes.

    This reduction names only PyTorch's functions, so that cache files do not depend on this package's names.
    """
    torch, plain = sys.modules["torch"], tensor.detach().resolve_conj().resolve_neg()
    if not plain.is_cpu or plain.layout is not torch.strided or plain.is_quantized or plain.is_nested:
        return plain.clone().requires_grad_(tensor.requires_grad).__reduce_ex__(4)
    bits = plain.view(getattr(torch, f"int{8 * plain.itemsize}", plain.dtype)).clone()
    made = Deferred(operator.methodcaller("view", plain.dtype), Deferred(torch.from_numpy, bits.numpy()))
    return operator.methodcaller("requires_grad_", tensor.requires_grad), (made,)


@functools.lru_cache(maxsize=64)
def _by_value(kind: type) -> tuple[str, bytes]:
    return cloudpickle.cloudpickle._get_or_create_tracker_id(kind), cloudpickle.dumps(kind)


def known_class(identity: str, pickled: bytes, loads: Callable[[bytes], Any] = cloudpickle.loads) -> Any:
    """Cache files name this function. If it moves, `_MOVED` in operators/cache_file.py must still find it."""
    known = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(identity)
    return loads(pickled) if known is None else known


class Deferred:
    """Becomes `function(*arguments)` when unpickled."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file, protocol=4).dump(value)  # 5 would keep an array read-only
    return file.getvalue()
