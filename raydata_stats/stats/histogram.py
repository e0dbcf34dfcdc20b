"""A mergeable histogram with TensorFlow's buckets."""

import sys
from bisect import bisect_right
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raydata_stats.errors import InvalidArgumentError

_LARGEST = sys.float_info.max
_FIGURES = ("count", "max", "min", "non_finite", "sum", "sum_squares")


def _limits() -> np.ndarray:
    positive = [1e-12]
    while positive[-1] * 1.1 < 1e20:  # a power would round differently from TensorFlow's repeated product
        positive.append(positive[-1] * 1.1)
    positive.append(_LARGEST)
    return np.array([-limit for limit in reversed(positive)] + [0.0] + positive)


LIMITS = _limits()
"""Right edges. A value belongs to the first limit strictly above it."""

_EDGES = np.append(LIMITS[:-1], np.inf)  # the largest double has no limit above it, and joins the last bucket
_EDGE_LIST = _EDGES.tolist()
_FEW = 32  # values, for which a loop is quicker than a dozen calls of NumPy


def _first_buckets() -> np.ndarray:
    """For each value of a double's top 16 bits, the bucket of the smallest double that has them."""
    top = np.arange(1 << 16, dtype=np.uint64) << np.uint64(48)
    smallest = np.where(top >> np.uint64(63), top | np.uint64((1 << 48) - 1), top).view(np.float64)
    return np.searchsorted(LIMITS[:-1], smallest, side="right")


# Doubles that share their top 16 bits lie within 6.25% of each other and limits lie 10% apart, so a
# look-up and one comparison find the bucket, several times faster than a binary search.
_FIRST_BUCKET = _first_buckets()


class Histogram:
    """The `count`, `sum`, `min`, `max` and distribution of some values.

    NaN and infinity are left out of all of these, and counted in `non_finite`.
    """

    __slots__ = ("_counts", *_FIGURES)

    def __init__(self, values: ArrayLike = ()) -> None:
        self.count = 0
        self.sum = 0.0
        self.sum_squares = 0.0
        self.min = _LARGEST
        self.max = -_LARGEST
        self.non_finite = 0
        self._counts = np.zeros(len(LIMITS), np.int64)
        if type(values) is not tuple or values:
            self.add(values)

    def add(self, values: ArrayLike, times: int | np.ndarray = 1) -> None:
        """Adds each value `times` times, or as often as its own entry in `times` says."""
        array = np.asarray(values, np.float64).ravel()
        weights: Any = None if isinstance(times, int) and times == 1 else times
        if weights is not None and getattr(weights, "shape", ()) != array.shape:
            weights = np.broadcast_to(times, array.shape)
        if array.size <= _FEW:
            return self._add_few(array.tolist(), [1] * array.size if weights is None else weights.tolist())
        low, high = float(array.min()), float(array.max())
        if not -_LARGEST <= low <= high <= _LARGEST:
            finite, weights = np.isfinite(array), np.broadcast_to(times, array.shape)
            self.non_finite += int(weights[~finite].sum())
            self.add(array[finite], weights[finite])
            return
        buckets = _FIRST_BUCKET.take((array.view(np.uint64) >> np.uint64(48)).view(np.int64))
        buckets += array >= _EDGES.take(buckets)
        counts = np.bincount(buckets, weights).astype(np.int64, copy=False)
        self._counts[: len(counts)] += counts
        self.count += array.size if weights is None else int(weights.sum())
        with np.errstate(over="ignore", invalid="ignore"):
            weighted = array if weights is None else array * weights
            self.sum += float(weighted.sum())
            self.sum_squares += float((weighted * array).sum())
        self.min, self.max = min(self.min, low), max(self.max, high)

    def _add_few(self, values: list[float], times: list[int]) -> None:
        for value, count in zip(values, times, strict=True):
            if not -_LARGEST <= value <= _LARGEST:
                self.non_finite += count
                continue
            self._counts[bisect_right(_EDGE_LIST, value)] += count
            self.count += count
            self.sum += value * count
            self.sum_squares += value * count * value
            self.min, self.max = min(self.min, value), max(self.max, value)

    def merge(self, other: "Histogram") -> None:
        self._counts += other._counts
        self.count += other.count
        self.sum += other.sum
        self.sum_squares += other.sum_squares
        self.non_finite += other.non_finite
        self.min, self.max = min(self.min, other.min), max(self.max, other.max)

    @property
    def mean(self) -> float:
        return self.sum / self.count if self.count else float("nan")

    def quantile(self, q: float) -> float:
        """The value that a share `q` of the values lie below, to within a bucket (10%). NaN if empty."""
        if not 0 <= q <= 1:
            raise InvalidArgumentError(f"a quantile lies between 0 and 1, not at {q}")
        if not self.count:
            return float("nan")
        if q in (0, 1):
            return self.max if q else self.min
        below = np.cumsum(self._counts)
        bucket = int(np.searchsorted(below, q * self.count))
        left, right = max(LIMITS[bucket - 1], self.min), min(LIMITS[bucket], self.max)
        if left == 0:  # the bucket below 1e-12 holds zeros, in practice
            return 0.0
        return float(right - (right - left) * (below[bucket] - q * self.count) / self._counts[bucket])

    def buckets(self) -> tuple[list[float], list[int]]:
        """Right edges and counts, with each run of empty buckets joined into one, as TensorFlow does."""
        filled = self._counts > 0
        kept = filled | np.append(filled[1:], True)
        return LIMITS[kept].tolist(), self._counts[kept].tolist()

    def to_plain(self) -> dict[str, Any]:
        filled = np.flatnonzero(self._counts)
        plain = {field: getattr(self, field) for field in _FIGURES}
        return plain | {"buckets": filled.tolist(), "counts": self._counts[filled].tolist()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Histogram":
        histogram = cls()
        for field in _FIGURES:
            setattr(histogram, field, plain[field])
        histogram._counts[plain["buckets"]] = plain["counts"]
        return histogram

    def __copy__(self) -> "Histogram":
        same = object.__new__(Histogram)
        for field in _FIGURES:
            setattr(same, field, getattr(self, field))
        same._counts = self._counts.copy()
        return same

    def __reduce__(self) -> tuple[Any, ...]:
        return Histogram.from_plain, (self.to_plain(),)

    def __repr__(self) -> str:
        if not self.count:
            return "Histogram(count=0)"
        return f"Histogram(count={self.count}, sum={self.sum:g}, min={self.min:g}, max={self.max:g})"
