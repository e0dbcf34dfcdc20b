"""`from_source` over 400 MB with four workers: the copies held, and the wait for an epoch's first batch."""

import time
from functools import cache
from statistics import median

import numpy as np

import raydata_stats as rs
from benchmarks import ours
from benchmarks.figures import megabytes, spread, target
from benchmarks.isolation import Isolated
from benchmarks.overheads.settings import Settings
from benchmarks.rounds import drain
from benchmarks.usage import peak_memory

_ROWS, _ROW_BYTES = 100_000, 4000
_FEW_ROWS = 1000
_WORKERS = 4


class Rows:
    """A user's dataset, which holds its array."""

    def __init__(self, count: int) -> None:
        self.array = np.random.default_rng(0).random((count, _ROW_BYTES // 4), np.float32)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.array[index]


@cache
def _dataset(rows: int, placement: str) -> rs.Dataset:
    dataset = rs.Dataset.from_source(Rows(rows), shuffle=True, num_parallel_calls=_WORKERS)
    return ours.finished(dataset.batch(32), placement)


def _epochs(rows: int, placement: str) -> None:
    """Two, in case each leaves a copy behind."""
    for _ in range(2):
        drain(_dataset(rows, placement))


def _first_batch(rows: int, placement: str) -> float:
    dataset, began = _dataset(rows, placement), time.perf_counter()
    with iter(dataset) as iterator:
        next(iterator)
        return time.perf_counter() - began


def run(settings: Settings) -> None:
    rows, placement = settings.scaled(_ROWS), settings.placement
    size = rows * _ROW_BYTES
    with Isolated() as process:
        # The same pipeline over a few rows starts the actors, and shows what they hold anyway.
        process.call(_epochs, _FEW_ROWS, placement)
        before = peak_memory(process, _epochs, _FEW_ROWS, placement, mapped_files=True)
        new_source = process.call(_first_batch, rows, placement)
        peak = peak_memory(process, _epochs, rows, placement, mapped_files=True)
        waits = [process.call(_first_batch, rows, placement) for _ in range(settings.rounds)]
    claim = f"a source of {megabytes(size)}, {placement}"
    added = (peak - before) / size - 1
    found = f"{added:.2f}; at the peak {megabytes(peak)}, against {megabytes(before)} without it"
    target(f"{claim}, adds at most 1.5 copies to the user's own", found, added <= 1.5)
    found = f"{spread(waits)} s; {new_source:.2f} s in its first epoch"
    target(f"{claim}, gives its first batch within 1 s on warm actors", found, median(waits) <= 1)
