from constructed import bursty, prefetch, run, stage

from raydata_stats.diagnosis.tuning import tune
from raydata_stats.stats.telemetry import RunStats

START = RunStats("id")


def pool(calls, workers="threads", name="ParallelMap", **fields):
    return stage(name, parallelism=calls, workers=workers, **{"autotuned": True} | fields)


def settled(cost, step, workers, **fields):
    """Follows the policy from 2 calls, against a waiting map that scales perfectly."""
    calls = 2
    for _ in range(10):
        wait = max(cost / calls - step, 0)
        changes = tune(START, run(pool(calls, workers, sleep=cost), wait=wait, step=step, **fields))
        if not changes:
            return calls
        calls = changes["ParallelMap"]
    raise AssertionError("the policy did not settle")


def test_a_short_window_changes_nothing():
    now = run(pool(2, sleep=20), wait=10)
    assert tune(now, now) == {}
    assert tune(START, run(pool(2, sleep=20, out=10), wait=10, delivered=10)) == {}


def test_waiting_work_grows_until_the_loop_is_the_limit():
    assert 20 <= settled(cost=40, step=2, workers="threads", cores=2) <= 24


def test_actors_stay_within_the_memory_budget():
    assert settled(cost=40, step=1, workers="actors", memory=2 * 10**9) == 6


def test_the_results_of_threads_and_coroutines_stay_within_the_memory_budget():
    for workers in "threads", "coroutines":
        now = run(pool(16, workers, sleep=400, size=20_000_000), wait=25, memory=4 * 10**9)
        assert 16 < tune(START, now)["ParallelMap"] <= 25


def test_two_pools_share_the_budget():
    pools = pool(2, "actors", sleep=40), pool(2, "actors", name="ParallelMap_2", sleep=40)
    changes = tune(START, run(*pools, wait=20, memory=2 * 10**9))
    assert changes == {"ParallelMap": 3, "ParallelMap_2": 3}


def test_cpu_bound_work_stops_at_the_cores():
    assert tune(START, run(pool(2, "actors", cpu=20), wait=10.5, cores=2)) == {}
    assert tune(START, run(pool(4, "actors", cpu=20), wait=5, cores=8))["ParallelMap"] in (8, 9)


def test_threads_that_queue_for_the_gil_are_not_multiplied():
    assert tune(START, run(pool(4, cpu=10, sleep=30), wait=10)) == {}


def test_only_autotuned_stages_that_limit_the_loop_change():
    fixed = pool(2, name="ParallelMap_2", sleep=40, autotuned=False)
    assert tune(START, run(pool(2, sleep=10), fixed, wait=20)) == {}


def test_only_the_time_since_the_last_change_counts():
    before = run(pool(2, sleep=40), wait=18, step=2)
    now = run(pool(24, sleep=40, out=2000), wait=9, step=2, delivered=2000)
    assert tune(before, now) == {}


def test_idle_actors_are_given_back():
    assert tune(START, run(pool(16, "actors", sleep=10), wait=0, step=20)) == {"ParallelMap": 2}


def test_a_buffer_grows_for_bursts_within_memory():
    assert tune(START, bursty(prefetch(2, autotuned=True))) == {"Prefetch": 8}
    assert tune(START, bursty(prefetch(2, autotuned=True, size=10**9))) == {"Prefetch": 3}


def test_a_buffer_does_not_grow_behind_a_stage_that_is_simply_slow():
    assert tune(START, run(stage("Map", sleep=20), prefetch(2, autotuned=True), wait=15, step=5)) == {}
