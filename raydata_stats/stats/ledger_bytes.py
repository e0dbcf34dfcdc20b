"""A ledger as bytes, for another process. Pickling its classes would take several times as long."""

import functools
import pickle
from typing import Any

import numpy as np

from raydata_stats.stats.ledger import Key, Ledger, Series
from raydata_stats.stats.origins import Origins, Reading
from raydata_stats.stats.run_length import RunLength

_FEW = 512  # so few numbers go as their bytes


def pack(ledger: Ledger) -> tuple[bytes, list[np.ndarray]]:
    """The bytes refer by index to the long arrays of numbers, which can then travel uncopied."""
    plain = functools.partial(_plain, arrays := list[np.ndarray]())
    series = [(plain(values), plain(offsets)) for values, offsets in ledger.series.values()]
    origins: Any = ledger.origins
    if origins:
        columns = (
            origins.codes,
            origins.names,
            origins.offsets,
            None if origins.spans is None else origins.spans.ravel(),
        )
        origins = list(map(tuple, origins.readings)), *map(plain, columns)
    keys = _pickled_keys(tuple(ledger.series))
    return pickle.dumps((plain(ledger.cost), keys, series, origins), 5), arrays


def unpack(data: bytes, arrays: list[np.ndarray]) -> Ledger:
    """A ledger is held for longer than its elements, so it must not keep alive the memory that it came in."""
    restored = functools.partial(_restored, [array.copy() for array in arrays])
    cost, keys, plain, origins = pickle.loads(data)
    series = [Series(restored(values), restored(offsets)) for values, offsets in plain]
    ledger = Ledger(restored(cost), dict(zip(_keys(keys), series, strict=True)))
    if origins:
        codes, names, offsets, spans = map(restored, origins[1:])
        readings = list(map(Reading._make, origins[0]))
        ledger.origins = Origins(
            readings, codes, names, offsets, len(ledger), None if spans is None else spans.reshape(-1, 2)
        )
    return ledger


# Most chunks of a stream have the same keys.
@functools.lru_cache(maxsize=16)
def _pickled_keys(keys: tuple[Key, ...]) -> bytes:
    return pickle.dumps(keys, 5)


_keys = functools.lru_cache(maxsize=16)(pickle.loads)


def _plain(arrays: list[np.ndarray], numbers: Any) -> Any:
    if type(numbers) is RunLength:
        return numbers.firsts, numbers.ends, numbers.increment
    if numbers is None or numbers.dtype.kind not in "if":
        return numbers
    if numbers.size <= _FEW:
        return [bytearray(numbers.tobytes()), numbers.dtype.char]
    for index, earlier in enumerate(arrays):  # the records that a shuffle lets go of are also the origins
        if earlier is numbers or _are_equal_integers(earlier, numbers):
            return index
    arrays.append(numbers)
    return len(arrays) - 1


def _are_equal_integers(one: np.ndarray, other: np.ndarray) -> bool:
    alike = one.shape == other.shape and one.dtype == other.dtype == np.int64
    return alike and one.item(-1) == other.item(-1) and bool((one == other).all())


def _restored(arrays: list[np.ndarray], plain: Any) -> Any:
    if type(plain) is tuple:
        return RunLength(*plain)
    if type(plain) is int:
        return arrays[plain]
    return np.frombuffer(*plain) if type(plain) is list else plain
