"""A ledger as bytes, for another process. Pickling its classes would take several times as long."""

import functools
import pickle
from typing import Any

import numpy as np

from raydata_stats.stats.ledger import Key, Ledger, Series
from raydata_stats.stats.origins import Origins, Reading
from raydata_stats.stats.run_length import RunLength

_FEW = 512  # so few numbers go as their bytes


def to_bytes(ledger: Ledger) -> bytes:
    series = [(_plain(values), _plain(offsets)) for values, offsets in ledger.series.values()]
    origins = ledger.origins and _plain_origins(ledger.origins)
    return pickle.dumps((_plain(ledger.cost), _pickled_keys(tuple(ledger.series)), series, origins), 5)


def from_bytes(data: bytes) -> Ledger:
    cost, keys, plain, origins = pickle.loads(data)
    series = [Series(_restored(values), _restored(offsets)) for values, offsets in plain]
    ledger = Ledger(_restored(cost), dict(zip(_keys(keys), series, strict=True)))
    if origins:
        codes, names, offsets, spans = map(_restored, origins[1:])
        readings = list(map(Reading._make, origins[0]))
        ledger.origins = Origins(readings, codes, names, offsets, len(ledger), spans)
    return ledger


def _plain_origins(origins: Origins) -> tuple[Any, ...]:
    columns = origins.codes, origins.names, origins.offsets, origins.spans
    return list(map(tuple, origins.readings)), *map(_plain, columns)


# Most chunks of a stream have the same keys.
@functools.lru_cache(maxsize=16)
def _pickled_keys(keys: tuple[Key, ...]) -> bytes:
    return pickle.dumps(keys, 5)


_keys = functools.lru_cache(maxsize=16)(pickle.loads)


def _plain(numbers: Any) -> Any:
    if type(numbers) is RunLength:
        return numbers.firsts, numbers.ends, numbers.increment
    if numbers is None or numbers.size > _FEW or numbers.dtype.kind not in "if":
        return numbers
    return [bytearray(numbers.tobytes()), numbers.dtype.char]


def _restored(plain: Any) -> Any:
    if type(plain) is tuple:
        return RunLength(*plain)
    return np.frombuffer(*plain) if type(plain) is list else plain
