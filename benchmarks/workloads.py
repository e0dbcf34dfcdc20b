"""The five workloads: their sizes, and the functions that every system applies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

SIDE = 224
FLOATS = [f"f{number}" for number in range(13)]
INTS = [f"i{number}" for number in range(26)]
PARTS = 4
"""The TFRecord files, or the Parquet row groups, that an input is divided into."""

Pipeline = Callable[[], Iterable[Any]]
"""Each call gives one pass of batches."""


@dataclass(frozen=True)
class Workload:
    name: str
    size: int
    """Input elements."""
    batch: int

    def scaled(self, factor: float) -> "Workload":
        return replace(self, size=PARTS * max(round(self.size * factor / PARTS), 1))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", 1_000_000, 256),
        Workload("image", 2_000, 32),
        Workload("table", 100_000, 1024),
        Workload("parquet", 400_000, 1024),
        Workload("arrays", 500_000, 256),
    )
}


def triple(x: Any) -> Any:
    return x * 3 + 1


def even(x: Any) -> Any:
    return x % 2 == 0


def eight_megabytes(number: int) -> np.ndarray:
    return np.full(1_000_000, number)


def decode(jpeg: bytes) -> np.ndarray:
    cv2 = opencv()
    image: np.ndarray = cv2.resize(
        cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB), (SIDE, SIDE)
    )
    return image


@cache
def opencv() -> Any:
    import cv2

    cv2.setNumThreads(1)
    return cv2
