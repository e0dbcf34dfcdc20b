"""`Dataset.to_torch`. Only this module needs PyTorch."""

import warnings
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np

from raydata_stats.engine.values import map_leaves
from raydata_stats.errors import FailedPreconditionError
from raydata_stats.tensors import SparseTensor

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("to_torch needs PyTorch: pip install torch", name="torch") from error

StartIterator = Callable[[Callable[[Any], Any]], Iterator[Any]]
"""Starts the dataset's next epoch, with a function that converts each element."""


class TorchLoader(torch.utils.data.IterableDataset):
    """Numbers and numeric arrays become tensors, and arrays of other values lists, as from a DataLoader."""

    def __init__(self, dataset: Sized, start: StartIterator, device: Any, pin_memory: bool) -> None:
        self.dataset = dataset
        self._start = start
        self._device = None if device is None else torch.device(device)
        self._pins = pin_memory and torch.cuda.is_available()
        if pin_memory and not self._pins:
            warnings.warn("pin_memory has no effect: there is no CUDA device", stacklevel=3)

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise FailedPreconditionError(
                "to_torch() is running in a DataLoader's worker, where each worker would yield all the data. "
                "Iterate over it directly: it takes the DataLoader's place"
            )
        return self._start(self._converted)

    def __len__(self) -> int:
        return len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def _converted(self, element: Any) -> Any:
        return map_leaves(lambda leaf: self._placed(_as_tensor(leaf)), element)

    def _placed(self, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor | list | tuple | dict):
            return [map_leaves(self._placed, part) for part in value]  # as from torch's default_collate
        if not isinstance(value, torch.Tensor):
            return value
        if self._pins and value.device.type == "cpu" and not value.is_sparse:
            value = value.pin_memory()
        return value if self._device is None else value.to(self._device, non_blocking=self._pins)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, SparseTensor) and value.values.dtype.kind in "biufc":
        parts = _as_tensor(value.indices.T), _as_tensor(value.values), value.dense_shape.tolist()
        return torch.sparse_coo_tensor(*parts, check_invariants=False)
    if not isinstance(value, np.ndarray | np.number | np.bool_ | int | float | complex):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return array.tolist()
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
