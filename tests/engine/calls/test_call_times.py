"""The times of calls. Quick ones are taken in runs."""

import time

from helpers import placed

import raydata_stats as rs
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


def slowly(x):
    time.sleep(0.002)
    return x


def test_the_calls_after_a_generators_end_do_not_lower_its_time():
    stats = rs.StatsAggregator(in_process=True)
    with iter(placed(rs.Dataset.from_generator(lambda: map(slowly, range(8))).repeat(4))) as iterator:
        stats.subscribe(iterator)
        assert len(list(iterator)) == 32
    assert stats.snapshot().stages[0].own_time.count <= 32 + 4


def test_map_and_batch_gives_the_time_of_a_sample():
    stats = rs.StatsAggregator(in_process=True)
    with iter(placed(rs.Dataset.range(80).apply(rs.map_and_batch(slowly, 8)))) as iterator:
        stats.subscribe(iterator)
        list(iterator)
    assert "s a sample, busy" in str(stats.diagnose())
