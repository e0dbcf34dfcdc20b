"""Pickling functions and sources with their large arrays left out, for `array_files` to hold."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle
import numpy as np

from raydata_stats.engine.data.pickling import is_byte_swapped, reduced_in_byte_order, reduced_tensor
from raydata_stats.engine.data.values import is_tensor

_SMALLEST_BYTES = 1 << 10
_IN_LINE_BYTES = 1 << 20  # arrays stay in the pickle until together they come to this size
_NEWER_DTYPES = ("torch.float8", "torch.uint16", "torch.uint32", "torch.uint64")  # their own pickles fail
_PICKLE_METHODS = ("__reduce_ex__", "__reduce__", "__setstate__")


class _StandIn(bytearray):
    """Gives an array a place among a pickle's buffers, even if the array's memory has gaps."""

    array: np.ndarray


class _Sorter:
    """Tells large buffers from small. A method of the pickler would keep the pickler's memo in a cycle."""

    def __init__(self, take: Callable[[np.ndarray], None] | None) -> None:
        self._take = take
        self.bytes_seen = 0

    def is_large(self, size: int) -> bool:
        return self._take is not None and size >= max(_SMALLEST_BYTES, _IN_LINE_BYTES - self.bytes_seen)

    def keeps_in_line(self, buffer: pickle.PickleBuffer) -> bool:
        """Buffers of other libraries, such as Arrow's, come here too."""
        owner = memoryview(buffer).obj
        array = owner.array if isinstance(owner, _StandIn) else np.frombuffer(buffer.raw(), np.uint8)
        large = self.is_large(array.nbytes)
        self.bytes_seen += array.nbytes
        if large and self._take is not None:
            self._take(array)
        return not large


class ArrayPickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], take: Callable[[np.ndarray], None] | None) -> None:
        """`take` gets each array that is left out, whose bytes go in the `buffers` of `pickle.loads`."""
        self._sorter = _Sorter(take)
        super().__init__(file, protocol=5, buffer_callback=self._sorter.keeps_in_line)

    def reducer_override(self, value: Any) -> Any:
        if is_plain_array(value) and self._sorter.is_large(value.nbytes):
            return _reduce_array(value)
        if is_byte_swapped(value):
            return reduced_in_byte_order(value)
        if is_tensor(value) and type(value).__module__ == "torch" and not vars(value):
            with suppress(Exception):  # sparse, quantized and GPU tensors are pickled PyTorch's way
                if self._sorter.is_large(value.nbytes):
                    return _reduce_tensor(value)
                if str(value.dtype).startswith(_NEWER_DTYPES):
                    return reduced_tensor(value)
                self._sorter.bytes_seen += value.nbytes
        return super().reducer_override(value)


def is_plain_array(value: Any) -> bool:
    """Whether the array's bytes, type and shape are all that NumPy would pickle."""
    return (
        isinstance(value, np.ndarray)
        and not value.dtype.hasobject
        and all(getattr(type(value), name) is getattr(np.ndarray, name) for name in _PICKLE_METHODS)
    )


def _reduce_array(value: np.ndarray) -> tuple[Any, ...]:
    """An array without gaps keeps the order of its axes in memory, such as Fortran's or channels-last."""
    array = np.asarray(value)
    axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if not array.transpose(axes).flags.c_contiguous:
        axes.sort()
    stand_in = _StandIn()
    stand_in.array = array = array.transpose(axes)
    return _array, (type(value), array.shape, array.dtype, pickle.PickleBuffer(stand_in), axes)


def _array(kind: Any, shape: tuple[int, ...], dtype: np.dtype, buffer: Any, axes: list[int]) -> np.ndarray:
    return np.ndarray(shape, dtype, buffer).transpose(np.argsort(axes)).view(kind)


def _reduce_tensor(value: Any) -> tuple[Any, ...]:
    import torch

    if not value.is_cpu or value.is_quantized or value.is_neg():
        raise TypeError("this tensor is more than its bytes")
    bits = {1: torch.uint8, 2: torch.int16}.get(value.element_size(), value.dtype)  # NumPy has no bfloat16
    array = np.from_dlpack(value.detach().view(bits))  # `numpy()` would make the tensor unresizable
    return _tensor, (array, value.dtype, value.requires_grad)


def _tensor(array: np.ndarray, dtype: Any, requires_grad: bool) -> Any:
    import torch

    return torch.from_numpy(array).view(dtype).requires_grad_(requires_grad)
