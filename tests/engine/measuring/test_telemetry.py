"""What real runs report. Nothing here depends on how fast they are."""

import threading
import time

import pytest
from helpers import eventually, placed, summary

import raydata_stats as rs


def slow(x):
    time.sleep(0.02)
    return x


def test_stages_are_told_apart_and_the_slow_one_is_named(stats, placement):
    dataset = (
        rs.Dataset.range(8).flat_map(lambda n: rs.Dataset.range(n).map(slow)).map(abs).batch(2).prefetch(2)
    )
    iterator = iter(placed(dataset, placement))
    stats.subscribe(iterator)
    with iterator.paused():
        time.sleep(0.01)
    assert len(list(iterator)) == 14
    (run,) = stats.snapshot().runs
    assert [(stage.name, stage.elements_out) for stage in run.stages] == [
        ("Range", 8),
        ("FlatMap/Range_2", 28),
        ("FlatMap/Map_2", 28),
        ("FlatMap", 28),
        ("Map", 28),
        ("Batch", 14),
        ("Prefetch", 14),
    ]
    loop = run.consumer
    assert loop.delivered == 14 and loop.paused >= 0.01
    assert loop.startup + loop.warmup + loop.waiting + loop.stepping + loop.paused == pytest.approx(loop.wall)
    assert "slow" in stats.diagnose().bottleneck


def test_latency_sums_own_times_under_any_placement(stats, placement):
    dataset = rs.Dataset.range(6).map(slow, 2).batch(3).apply(rs.latency_stats("t"))
    list(placed(dataset.apply(rs.set_stats_aggregator(stats)), placement))
    assert summary(stats)["t"].min >= 3 * 20_000


def test_a_stuck_stage_is_named_while_it_is_stuck(stats, tmp_path):
    def hangs(x):
        while x == 5 and not (tmp_path / "freed").exists():
            time.sleep(0.02)
        return x

    iterator = iter(rs.Dataset.range(9).map(hangs).prefetch(1))
    stats.subscribe(iterator)
    loop = threading.Thread(target=list, args=(iterator,))
    loop.start()
    try:
        eventually(lambda: "stuck" in (text := str(stats.diagnose()).lower()) and "hangs" in text)
    finally:
        (tmp_path / "freed").touch()
        loop.join()


@pytest.mark.parametrize("workers", ["threads", "actors"])
def test_autotune_adds_calls_for_a_waiting_map_and_keeps_the_order(stats, workers):
    dataset = (
        rs.Dataset.range(10**6).map(slow, rs.AUTOTUNE, workers=workers).apply(rs.set_stats_aggregator(stats))
    )
    with iter(dataset) as iterator:
        assert next(iterator) == 0
        first = summary(stats)["ParallelMap::num_parallel_calls"]
        for expected, x in enumerate(iterator, 1):
            assert x == expected < 5000
            if x % 20 == 0 and summary(stats)["ParallelMap::num_parallel_calls"] > first:
                break
