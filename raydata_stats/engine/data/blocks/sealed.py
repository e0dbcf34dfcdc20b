"""Elements that are pickled one by one, so that stages can pass them on without opening them."""

import io
import pickle
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from raydata_stats.engine.data.blocks.array import as_tensor, tensor_values
from raydata_stats.engine.data.blocks.block import Listed
from raydata_stats.engine.data.pickling import Deferred, Pickler, known_class
from raydata_stats.engine.data.values import is_own, is_tensor, read_only

LARGE_BYTES = 32 << 10
"""An array of this size lies beside its element's pickle, uncopied."""

REDUCERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {}
"""For types whose own pickle is of no use in another process."""


class Sealed(Listed):
    """Each item is a pickle, or a tuple of a pickle and the buffers that it refers to."""

    __slots__ = ()

    @classmethod
    def of(cls, elements: list[Any]) -> Self:
        buffers: list[Any] = []

        def in_line(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if type(view.obj) is bytes and len(view.obj) == len(view):
                buffers.append(view.obj)  # such as a class, which is thus held once for all its instances
            elif len(view) >= LARGE_BYTES:
                buffers.append(np.frombuffer(view, np.uint8))
            else:
                return True
            return False

        file, items = io.BytesIO(), list[Any]()
        pickler = _ElementPickler(file, protocol=5, buffer_callback=in_line)
        for element in elements:
            pickler.dump(element)
            items.append((file.getvalue(), *buffers) if buffers else file.getvalue())
            pickler.clear_memo()
            buffers.clear()
            file.seek(0)
            file.truncate()
        return cls(items)

    def rows(self) -> list[Any]:
        return [pickle.loads(item) if type(item) is bytes else _opened(*item) for item in self.items]

    @property
    def nbytes(self) -> int:
        """A class that is pickled by value is held once, however many elements name it."""
        some = self.items[:: max(len(self.items) // 4, 1)]
        own = [
            [item] if type(item) is bytes else [item[0], *(p for p in item[1:] if type(p) is not bytes)]
            for item in some
        ]
        return sum(len(part) for parts in own for part in parts) * len(self.items) // max(len(some), 1)

    def picklable_rows(self) -> list[Any]:
        return [Deferred(_opened, *((item,) if type(item) is bytes else item)) for item in self.items]

    def detached(self) -> Self:
        return type(self)([item if type(item) is bytes else tuple(map(_copied, item)) for item in self.items])


def _opened(pickled: bytes, *buffers: Any) -> Any:
    return pickle.loads(pickled, buffers=buffers)


def _copied(buffer: Any) -> Any:
    return buffer if type(buffer) is bytes else read_only(buffer.copy())


class _ElementPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            if not value.nbytes:
                return np.empty, (value.shape, value.dtype)
            buffer = pickle.PickleBuffer(value.ravel().view(np.uint8).data)
            return _array, (
                buffer,
                value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype,
                value.shape,
            )
        if is_tensor(value) and (plain := tensor_values(value)) is not None:
            return as_tensor, plain
        if type(value) in REDUCERS:
            return REDUCERS[type(value)](value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and reduced[0] is known_class:
            return known_class, (reduced[1][0], pickle.PickleBuffer(reduced[1][1]))
        return reduced


def _array(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    array: np.ndarray = np.ndarray(shape, dtype, buffer)
    return array if is_own(array) else array.copy()
