"""The times of calls. Quick ones are taken in runs."""

import time

from raydata_stats.engine.calls.caller import Caller, Task
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.global_rng import DrawWatch
from raydata_stats.engine.streams.stream import CancelToken
from raydata_stats.stats.run_length import as_array


def test_slow_calls_are_each_timed_and_stop_once_their_results_outgrow_the_room():
    def call(number):
        time.sleep(0.02 if number == 3 else 0.0005)
        return bytes(1000 if number == 20 else 1)

    caller = Caller(CallSpec(call, "Map", None), CancelToken(), DrawWatch())
    results = caller.call(Task(Objects(list(range(100)))), room=500)
    assert len(results) == 21
    times = as_array(results.ledger.cost)
    assert times[3] >= 0.02 and times.min() >= 0.0005
