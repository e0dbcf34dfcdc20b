"""Turning an element's values into PyTorch tensors, on a device."""

import copy
import dataclasses
import operator
import warnings
from typing import Any

import numpy as np

from raydata_stats.engine.data.values import map_leaves
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.tensors import SparseTensor

try:
    import torch
    from torch.nn.utils.rnn import PackedSequence
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("to_torch needs PyTorch: pip install torch", name="torch") from error

_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})

__all__ = ["Converter", "torch"]


class Converter:
    def __init__(self, device: Any, pin_memory: bool) -> None:
        self._device = None if device is None else torch.device(device)
        self._pins = pin_memory and torch.cuda.is_available()
        if pin_memory and not self._pins:
            warnings.warn("pin_memory has no effect: there is no CUDA device", stacklevel=4)

    def __call__(self, element: Any) -> Any:
        if self._device is None and not self._pins:
            return map_leaves(_as_tensor, element, PackedSequence)
        return map_leaves(lambda leaf: self._placed(_as_tensor(leaf), ()), element, PackedSequence)

    def _placed(self, value: Any, inside: tuple[int, ...]) -> Any:
        """Also moves the tensors in lists and dataclasses. `inside` has the ids of those around `value`."""
        if isinstance(value, torch.Tensor | PackedSequence):
            return self._moved(value)
        if isinstance(value, list) and not _PLAIN.issuperset(map(type, value)):
            before = value
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
            before = [getattr(value, name) for name in names]
        else:
            return value
        if id(value) in inside:  # it refers back to what holds it
            return value
        inside = (*inside, id(value))
        after = map_leaves(lambda leaf: self._placed(leaf, inside), tuple(before), PackedSequence)
        if all(map(operator.is_, before, after)):
            return value
        if isinstance(value, list):
            return list(after)
        made = copy.copy(value)
        for name, part in zip(names, after, strict=True):
            object.__setattr__(made, name, part)  # it may be frozen
        return made

    def _moved(self, value: Any) -> Any:
        """A `PackedSequence` knows to keep its `batch_sizes` on the CPU."""
        data = value.data if isinstance(value, PackedSequence) else value
        if self._pins and data.device.type == "cpu" and not data.is_sparse:
            value = value.pin_memory()
        return value if self._device is None else value.to(self._device, non_blocking=self._pins)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, SparseTensor) and value.values.dtype.kind in "biufc":
        parts = _as_tensor(value.indices.T), _as_tensor(value.values), value.dense_shape.tolist()
        return torch.sparse_coo_tensor(*parts, check_invariants=False)
    if not isinstance(value, np.ndarray | np.number | np.bool_ | int | float | complex):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgumentError(
            "a masked array cannot become a tensor without losing its mask; "
            "map it to array.filled(value) and np.ma.getmaskarray(array) first"
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return array.tolist()
    if not (array.flags.carray and array.dtype.isnative):  # contiguous, aligned and writable
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
    return torch.from_numpy(array)
