import pytest
from constructed import bursty, judged, prefetch, run, slow_map, stage

from raydata_stats.diagnosis.model import measured
from raydata_stats.stats.histogram import Histogram


def first(*runs):
    return judged(*runs).advice[0]


def change(advice):
    return advice.stage, advice.setting, advice.value


def test_cpu_bound_work_is_promised_no_more_than_the_cores():
    advice = first(slow_map(cores=2))
    assert change(advice) == ("Map(decode)", "num_parallel_calls", 2)
    assert 1.5 < advice.predicted_speedup <= 2
    assert "threads" not in str(advice) and "the 2 cores" in str(advice)


def test_no_more_workers_are_advised_than_have_resources():
    reserving = stage("ParallelMap", sleep=20, workers="actors", most_workers=3)
    assert first(run(stage("Range"), reserving, wait=20)).value == 3


def test_ranks_share_the_cores():
    assert first(*(slow_map(rank=rank, cores=8) for rank in range(4))).predicted_speedup <= 2


def test_no_calls_are_advised_once_the_cores_are_full():
    full = stage("ParallelMap", cpu=20, parallelism=2, workers="actors")
    diagnosis = judged(run(stage("Range"), full, wait=10.5, cores=2))
    assert (diagnosis.bottleneck, diagnosis.advice) == ("ParallelMap", [])
    assert "gain little on 2 cores" in str(diagnosis)


def test_time_without_a_core_is_not_mistaken_for_waiting():
    crowded = stage("ParallelMap", cpu=20, sleep=60, runnable=60, parallelism=8, workers="actors")
    assert judged(run(stage("Range"), crowded, wait=10, cores=2)).advice == []


def test_waiting_work_goes_to_threads_beyond_the_cores():
    advice = first(run(stage("TFRecord", sleep=2.5), stage("Map", sleep=20), wait=20, cores=2))
    assert change(advice) == ("Map", "num_parallel_calls", 8)
    assert advice.predicted_speedup == pytest.approx(8)
    assert 'workers="threads"' in str(advice) and advice.workers == "threads"


def test_the_next_limit_is_named():
    advice = first(run(stage("TFRecord", sleep=6), stage("Map", sleep=20), wait=20))
    assert advice.predicted_speedup == pytest.approx(20 / 6)
    assert str(advice).endswith("The next limit is then TFRecord.")


@pytest.mark.parametrize(
    ("placement", "expected"),
    [("actors", ("ParallelMap", "workers", "actors")), ("local", (None, "placement", "fused"))],
)
def test_threads_that_queue_for_the_gil_are_moved_to_actors(placement, expected):
    threads = stage("ParallelMap", cpu=10, sleep=30, parallelism=4, workers="threads")
    advice = first(run(stage("Range"), threads, wait=10, placement=placement))
    assert change(advice) == expected
    assert 3 < advice.predicted_speedup <= 4


def test_threads_that_release_the_gil_get_more_threads():
    threads = stage("ParallelMap", cpu=10, parallelism=2, workers="threads")
    advice = first(run(stage("Range"), threads, wait=5))
    assert change(advice) == ("ParallelMap", "num_parallel_calls", 8)


def test_local_threads_for_cpu_bound_work_come_with_their_condition():
    assert "if the function is thread-safe and releases the GIL" in str(
        first(run(stage("Map", cpu=9), wait=9, placement="local"))
    )


def test_slow_files_are_read_in_parallel():
    advice = first(run(stage("TFRecord", sleep=8), stage("Map", cpu=1), wait=6, step=2))
    assert change(advice) == ("TFRecord", "num_parallel_reads", 4)


def test_a_slow_inner_stage_widens_its_interleave():
    stats = run(
        stage("Range", out=500),
        stage("Interleave/Range", parent="Interleave", process="Interleave", passes=500),
        stage("Interleave/Map", parent="Interleave", process="Interleave", passes=500, sleep=12),
        stage("Interleave", takes=500, used={"Interleave/Map": 1000}),
        wait=9,
        step=3,
    )
    assert judged(stats).bottleneck == "Interleave/Map"
    assert change(first(stats)) == ("Interleave", "num_parallel_calls", 4)
    assert first(stats).predicted_speedup == pytest.approx(4)


def test_equally_slow_stages_are_changed_together():
    advice = judged(run(stage("Map", sleep=10), stage("Map_2", sleep=10), wait=7.5, step=2.5)).advice
    assert [change(each) for each in advice] == [(name, "num_parallel_calls", 4) for name in ("Map", "Map_2")]
    assert "together with the change to Map_2" in str(advice[0])


def test_a_stage_without_parallel_calls_says_so():
    diagnosis = judged(run(stage("Range"), stage("Filter", cpu=10), wait=10))
    assert (diagnosis.bottleneck, diagnosis.advice) == ("Filter", [])
    assert "move its work into a map" in str(diagnosis)


def test_bursts_get_a_buffer_that_bridges_them():
    advice = first(bursty(prefetch(2)))
    assert (advice.stage, advice.setting) == ("Prefetch", "buffer_size")
    assert 58 <= advice.value <= 120
    assert advice.predicted_speedup == pytest.approx(7.8 / 5)
    assert first(bursty()).setting == "prefetch"


def test_a_buffer_stays_within_memory():
    advice = first(bursty(prefetch(2, size=10**8)))
    assert advice.value * 10**8 <= 4e9
    assert advice.predicted_speedup < 7.8 / 5


def test_a_local_pipeline_is_overlapped_with_its_loop():
    advice = first(run(stage("Generator", sleep=5), wait=5, step=5, placement="local"))
    assert change(advice) == ("Generator", "prefetch", 2)
    assert advice.predicted_speedup == pytest.approx(2)


def test_hand_off_is_cured_by_fusing():
    heavy = [stage(name, cpu=0.1, handoff=2) for name in ("Map", "Map_2", "Map_3")]
    stats = run(*heavy, stage("Map_4", cpu=0.1, handoff=0.1), wait=3.5, cores=2)
    assert change(first(stats)) == (None, "placement", "fused")
    assert first(stats).predicted_speedup > 3


def test_fusing_also_saves_copying_large_arrays_out_of_hand_offs():
    def gain(size):
        calls = Histogram([1e-6] * 1000)
        passing = [stage(f"Map_{n}", cpu=1, handoff=0.5, size=size, own_time=calls) for n in (2, 3, 4)]
        model = measured(run(stage("Map", handoff=0.5, size=size), *passing, wait=2.7, cores=2))
        return model.period / model.fused().period

    assert gain(2_000_000) > 3
    assert gain(100) < 2


def test_a_cache_comes_last_with_its_memory():
    stats = run(
        stage("Range"), stage("Map", cpu=20, size=150_000, cardinality=2000), wait=18, step=2, cores=2
    )
    advice = judged(stats).advice
    assert [each.setting for each in advice] == ["num_parallel_calls", "cache"]
    assert "300 MB of memory" in str(advice[1])
    assert advice[1].predicted_speedup == pytest.approx(10)


@pytest.mark.parametrize(
    ("before", "fields"),
    [
        ("Shuffle", {"cardinality": 1000}),
        ("Range", {"cardinality": 1000, "kind": "RandomMap"}),
        ("Range", {"cardinality": 10**10}),
        ("Range", {"cardinality": -1}),
        ("Range", {"cardinality": -2}),
    ],
)
def test_no_cache_of_what_is_random_too_large_or_of_unknown_size(before, fields):
    advice = judged(run(stage(before), stage("Map", cpu=20, **fields), wait=18, step=2)).advice
    assert [each.setting for each in advice] == ["num_parallel_calls"]


def test_workers_that_wait_for_resources_are_named_and_not_counted_as_idle():
    present = {"worker_nodes": {"a": 1, "b": 1}, "workers_waiting": 2, "most_workers": 2, "node": "head"}
    short = stage("ParallelMap", sleep=20, parallelism=4, workers="actors", **present)
    diagnosis = judged(run(stage("Range", node="head"), short, wait=10))
    for part in (
        "ParallelMap: 2 of 4 workers are waiting for resources",
        "100% of the time on 2 actors",
        "a x1, b x1",
    ):
        assert part in str(diagnosis)
    assert all(advice.setting != "num_parallel_calls" for advice in diagnosis.advice)
