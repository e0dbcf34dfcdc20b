"""The times of calls. Quick ones are taken in runs."""

import time

import numpy as np
import pytest

from raydata_stats.engine.blocks import Objects
from raydata_stats.engine.calls import Caller, CallSpec, Task, _cost
from raydata_stats.engine.global_rng import DrawWatch
from raydata_stats.engine.stream import CancelToken
from raydata_stats.stats.run_length import as_array


def test_runs_that_took_about_as_long_share_their_mean_and_a_slow_call_stands_out():
    times = np.random.default_rng(0).uniform(1e-7, 1.2e-7, 100)
    lengths = np.full(100, 64)
    times[40], times[41:43], lengths[41:43] = 1e-6, (0.01, 0.011), 1
    cost = _cost(times.tolist(), lengths.cumsum().tolist())
    assert cost.lengths() == [40 * 64, 64, 1, 1, 57 * 64]
    assert cost.firsts == pytest.approx([times[:40].mean(), 1e-6, 0.01, 0.011, times[43:].mean()])
    assert as_array(cost).sum() == pytest.approx(times @ lengths)


def test_slow_calls_are_each_timed_and_stop_soon_after_their_results_outgrow_the_room():
    def call(number):
        time.sleep(0.02 if number == 3 else 0.0005)
        return bytes(1000 if number == 20 else 1)

    caller = Caller(CallSpec(call, "Map", None), CancelToken(), DrawWatch())
    results = caller.call(Task(Objects(list(range(100)))), room=500)
    assert 21 <= len(results) <= 28
    times = as_array(results.ledger.cost)
    assert times[3] >= 0.02 and times.min() >= 0.0005
