"""A few values are added in a loop and many by NumPy, with the same result."""

import sys

import numpy as np
import pytest

from raydata_stats.stats.histogram import LIMITS, Histogram

EDGES = LIMITS[1:-1:7]
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 5e-324, sys.float_info.max, -sys.float_info.max]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "values",
    [np.concatenate([EDGES, np.nextafter(EDGES, -np.inf)]), np.tile(SPECIAL, 10)],
    ids=["edges", "special"],
)
def test_few_at_a_time_equal_all_at_once(values, weighted):
    times = np.arange(len(values)) % 5 + 1
    whole, pieces = Histogram(), Histogram()
    whole.add(values, times if weighted else 1)
    for start in range(0, len(values), 3):
        pieces.add(values[start : start + 3], times[start : start + 3] if weighted else 1)
    sums = {"sum": None, "sum_squares": None}  # these depend on the order of adding
    assert whole.to_plain() | sums == pieces.to_plain() | sums
    assert pieces.sum_squares == pytest.approx(whole.sum_squares)
