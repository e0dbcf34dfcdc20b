"""Estimating the bytes of an element without running any of its code.

A method of a user's object may change the object: `__getstate__`, a lazy mapping's `values`, a proxy's
`__class__`. So nothing here uses `isinstance`, `len` or an attribute on such an object. The garbage collector
tells what the object holds.
"""

import gc
import io
import sys
from collections import deque
from itertools import islice
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from raydata_stats.engine.sampling.users_code import is_well_known

_NUMBERS = frozenset({bool, int, float, complex})
_DEEPEST = 8  # levels; a value may even hold itself
_QUICKLY, _THOROUGHLY = 64, 1024  # objects looked at
_OBJECT_BYTES = 16
_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, FrameType)
"""Pickling stores only the names of these objects, which many elements share."""
_ARRAY_LIBRARIES = ("pyarrow", "jax", "jaxlib", "cupy", "mlx")
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")


def estimated_size(value: Any, depth: int = 0) -> int:
    """Quick whatever the value: long lists are sampled, and a number counts as 8 bytes."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return int(value.nbytes)
    if kind is bytes or kind is str:
        return len(value)
    if kind is int or kind is float or kind is bool:
        return 8
    if depth < _DEEPEST:
        depth += 1
        if kind is list and (count := len(value)) > 3:
            return sum([estimated_size(value[i], depth) for i in (0, count // 2, -1)]) * count // 3
        if kind is list or kind is tuple or kind is dict:
            total = 0
            for part in value.values() if kind is dict else value:  # a batch may have hundreds of arrays
                is_plain = type(part) is np.ndarray and not part.dtype.hasobject
                total += part.nbytes if is_plain else estimated_size(part, depth)
            return total
    return _walked(value, _QUICKLY) if (size := _known_size(value)) is None else size


def object_overhead(value: Any, depth: int = 0) -> int:
    """The memory that Python's own objects take besides `estimated_size`: for small parts, most of it."""
    kind = type(value)
    if depth >= _DEEPEST or not (kind is list or kind is tuple or kind is dict):
        return 2 * _OBJECT_BYTES if kind in _NUMBERS else 8 * _OBJECT_BYTES
    parts, count = _held(value, 3 if kind is list else _QUICKLY)
    inside = sum([object_overhead(part, depth + 1) for part in parts])
    return sys.getsizeof(value) + inside * count // max(len(parts), 1)


def stored_size(value: Any) -> int:
    """About what a cache would store. Numbers, arrays and strings count as in `estimated_size`."""
    if type(value) is tuple or type(value) is dict:
        return sum(map(stored_size, value.values() if type(value) is dict else value))
    return estimated_size(value) if type(value) in _NUMBERS else _walked(value, _THOROUGHLY)


def pickled_size(value: Any) -> int:
    """The length of `value`'s pickle. An object that the user's own method would pickle is only estimated."""
    (pickler := _Weigher(file := io.BytesIO())).dump(value)
    return file.tell() + pickler.left_out


class _Weigher(cloudpickle.Pickler):
    left_out = 0

    def reducer_override(self, value: Any) -> Any:
        methods = [vars(base).get(name) for base in type(value).__mro__ for name in _PICKLING_METHODS]
        if any(type(each) is FunctionType and not is_well_known(str(each.__module__)) for each in methods):
            self.left_out += _walked(value, _THOROUGHLY)
            return int, ()
        return super().reducer_override(value)


def _walked(value: Any, most: int) -> int:
    """Adds up the nearest `most` or so objects that `value` holds. A large container is sampled."""
    total, seen, waiting = 0.0, set[int](), deque([(value, 1.0)])
    while waiting:
        part, weight = waiting.popleft()
        if (size := _known_size(part)) is not None:
            is_repeated = size > _OBJECT_BYTES and id(part) in seen
            total += 0 if is_repeated else weight * size
        elif id(part) not in seen and (room := most - len(seen) - len(waiting)) > 0:
            parts, count = _held(part, room // 2 + 1)
            total += weight * _OBJECT_BYTES
            waiting.extend([(each, weight * count / len(parts)) for each in parts])
        seen.add(id(part))
    return int(total)


def _held(value: Any, most: int) -> tuple[list[Any], int]:
    """Some of the objects that `value` holds, and how many it holds."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        flat = np.ndarray.view(value, type=np.ndarray).flat
        return list(flat[:: len(flat) // most + 1]), len(flat)
    if kind is list or kind is tuple:
        return list(value[:: len(value) // most + 1]), len(value)
    if kind is dict or kind is set or kind is frozenset:
        count, items = len(value), value.values() if kind is dict else value
        return list(islice(items, most)), count
    parts = gc.get_referents(value)
    return parts[:: len(parts) // most + 1], len(parts)


def _known_size(value: Any) -> int | None:
    """None for a value whose size is that of the objects it holds."""
    kind = type(value)
    if kind is int:
        return 2 + (value.bit_length() > 8) + value.bit_length() // 12  # as pickled
    if kind is float or kind is complex:
        return 9
    if value is None or kind is bool or issubclass(kind, _SHARED):
        return 1
    for base in bytes, str, bytearray:
        if issubclass(kind, base):
            return base.__len__(value)
    if issubclass(kind, np.ndarray):
        array = np.ndarray.view(value, type=np.ndarray)
        return None if array.dtype.kind == "O" else int(array.nbytes)
    if issubclass(kind, getattr(torch := sys.modules.get("torch"), "Tensor", ())):
        return _tensor_size(torch, value)
    if issubclass(kind, getattr(sys.modules.get("PIL.Image"), "Image", ())):  # perhaps not decoded yet
        (width, height), mode = vars(value).get("_size", (0, 0)), vars(value).get("_mode", "L")
        return int(width * height * {"I": 4, "F": 4, "I;16": 2, "YCbCr": 3}.get(mode, len(mode)))
    if kind is io.BytesIO:
        return 0 if value.closed else len(value.getvalue())
    library = str(kind.__module__).partition(".")[0]
    if library == "ray":  # a handle or a reference
        return _OBJECT_BYTES
    if kind is memoryview or issubclass(kind, np.generic) or library in _ARRAY_LIBRARIES:
        return size if type(size := getattr(value, "nbytes", None)) is int else None
    if kind.__module__ == "array":
        return len(value) * int(value.itemsize)
    return None


def _tensor_size(torch: Any, tensor: Any) -> int:
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
        return int(tensor.numel() * tensor.element_size())
    with torch._C.DisableTorchFunction():  # a subclass sees every call otherwise
        plain = torch.Tensor
        is_sparse = str(plain.layout.__get__(tensor)).startswith("torch.sparse")
        count = plain._nnz(tensor) if is_sparse else plain.numel(tensor)
        return int(count * (plain.element_size(tensor) + 8 * plain.dim(tensor) * is_sparse))
