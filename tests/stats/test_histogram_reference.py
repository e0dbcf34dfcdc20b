import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.summary_pb2 import Summary

from raydata_stats.errors import InvalidArgumentError
from raydata_stats.stats.histogram import LIMITS, Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.summary import encode_summary

CASES = json.loads((Path(__file__).parents[1] / "reference" / "histograms.json").read_text())


def merged_one_by_one(values):
    whole = Histogram()
    for value in values:
        whole.merge(pickle.loads(pickle.dumps(Histogram(value))))
    return whole


@pytest.mark.parametrize("build", [Histogram, merged_one_by_one])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_summary_equals_tensorflows(case, build):
    (value,) = Summary.FromString(encode_summary(Snapshot({"h": build(case["values"])}))).value
    histo, expected = value.histo, case["expected"]
    assert list(histo.bucket_limit) == expected["bucket_limit"]
    assert list(histo.bucket) == expected["bucket"]
    assert (histo.min, histo.max, histo.num) == (expected["min"], expected["max"], expected["num"])
    assert (histo.sum, histo.sum_squares) == pytest.approx(
        (expected["sum"], expected["sum_squares"]), rel=1e-9, abs=1e-30
    )


def check_buckets(values):
    expected = np.minimum(np.searchsorted(LIMITS, values, side="right"), len(LIMITS) - 1)
    buckets, counts = np.unique(expected, return_counts=True)
    plain = Histogram(values).to_plain()
    assert (plain["buckets"], plain["counts"]) == (buckets.tolist(), counts.tolist())


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False)))
def test_a_value_belongs_to_the_first_limit_above_it(values):
    check_buckets(values)


@pytest.mark.parametrize("toward", [-math.inf, math.inf])
def test_so_do_every_limit_and_its_neighbours(toward):
    check_buckets(LIMITS)
    check_buckets(np.nextafter(LIMITS[1:-1], toward))


def test_nan_and_infinity_are_left_out_and_counted():
    histogram = Histogram([1, math.nan, math.inf, -math.inf, 3])
    assert (histogram.count, histogram.sum, histogram.max, histogram.non_finite) == (2, 4, 3, 3)


def test_quantiles_are_right_to_a_bucket():
    values = np.random.default_rng(0).lognormal(size=10_000)
    histogram = Histogram(values)
    for share in (0, 0.01, 0.5, 0.95, 0.99, 1):
        assert histogram.quantile(share) == pytest.approx(np.quantile(values, share), rel=0.1)
    assert math.isnan(Histogram().quantile(0.5))
    with pytest.raises(InvalidArgumentError, match="between 0 and 1"):
        histogram.quantile(95)
