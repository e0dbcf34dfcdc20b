"""The times of quick calls, which are taken in runs."""

import numpy as np
import pytest

from raydata_stats.engine.calls import _cost
from raydata_stats.stats.run_length import as_array


def test_runs_that_took_about_as_long_share_their_mean_and_a_slow_call_stands_out():
    times = np.random.default_rng(0).uniform(1e-7, 1.2e-7, 100)
    lengths = np.full(100, 64)
    times[40], times[41:43], lengths[41:43] = 1e-6, (0.01, 0.011), 1
    cost = _cost(times.tolist(), lengths.cumsum().tolist())
    assert cost.lengths() == [40 * 64, 64, 1, 1, 57 * 64]
    assert cost.firsts == pytest.approx([times[:40].mean(), 1e-6, 0.01, 0.011, times[43:].mean()])
    assert as_array(cost).sum() == pytest.approx(times @ lengths)
