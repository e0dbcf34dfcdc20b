"""A buffer whose bytes lie in several arrays. They are copied together only into where they are sent."""

import copyreg
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raydata_stats.engine import recycling


class Gathered(bytearray):
    """As a bytearray it is empty. That only gives it a place among a pickle's buffers."""

    def __init__(self, pieces: list[np.ndarray], nbytes: int) -> None:
        """The pieces have one dtype."""
        self._pieces, self._nbytes = pieces, nbytes

    def __len__(self) -> int:
        return self._nbytes

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.joined().__reduce_ex__(protocol)  # type: ignore[return-value]

    def joined(self, out: np.ndarray | None = None) -> np.ndarray:
        """Its bytes."""
        out = recycling.empty(self._nbytes) if out is None else out
        np.concatenate(self._pieces, axis=None, out=out.view(self._pieces[0].dtype))
        return out


def pickled(
    value: Any, reducers: Mapping[type, Callable[[Any], Any]], smallest: int = 0
) -> tuple[bytes, list[Any]]:
    """A pickle, and the buffers of at least `smallest` bytes, which are left out of it."""
    buffers: list[Any] = []

    def stays_in(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if type(raw.obj) is not Gathered and raw.nbytes < smallest:
            return True
        buffers.append(raw.obj if type(raw.obj) is Gathered else raw)
        return False

    pickler = pickle.Pickler(file := io.BytesIO(), 5, buffer_callback=stays_in)
    pickler.dispatch_table = {**copyreg.dispatch_table, **reducers}
    pickler.dump(value)
    return file.getvalue(), buffers


def left_out(gathered: Gathered) -> tuple[Any, ...]:
    """A reducer for `pickled`, by which a socket's message passes it on without joining its pieces."""
    return np.frombuffer, (pickle.PickleBuffer(gathered), "u1")
