import copy
import pickle

import pytest
from constructed import HOSTILE, hostile_snapshot, judged, prefetch, run, slow_map, stage

from raydata_stats.report.diagnosis import diagnose
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats


def test_the_answer_comes_first():
    diagnosis = judged(slow_map())
    assert (diagnosis.input_bound, diagnosis.bottleneck, diagnosis.straggler) == (True, "Map(decode)", None)
    assert diagnosis.waiting_share == pytest.approx(0.8)
    assert str(diagnosis).splitlines()[:4] == [
        "Input bound: the loop waited for data 80% of the time.",
        "Wall time: 21 s = 1 s start-up + 16 s waiting + 4 s in steps.",
        "Slowest stage: Map(decode) at train.py:41, 20 ms an element, busy 100% of the time.",
        "Try num_parallel_calls=5 there: about 5.0x faster. The next limit is then the loop itself.",
    ]


def test_a_slow_consumer_gets_no_advice():
    diagnosis = judged(slow_map(wait=0.5, step=50))
    assert (diagnosis.input_bound, diagnosis.bottleneck, diagnosis.advice) == (False, None, [])
    assert str(diagnosis).startswith("Not input bound")


def test_a_cheap_function_before_a_large_batch_outweighs_a_dear_one_after_it():
    stats = run(
        stage("Range", out=102_400),
        stage("Map", out=102_400, cpu=0.05),
        stage("Batch", out=100, takes=102_400, cpu=1),
        stage("Map_2", out=100, cpu=10),
        wait=51.2,
        delivered=100,
    )
    assert judged(stats).bottleneck == "Map"


@pytest.mark.parametrize(("before", "after", "blamed"), [(1, 10, "Map"), (0.1, 10, "Map_2")])
def test_stages_around_a_harsh_filter(before, after, blamed):
    stats = run(
        stage("Map", out=50_000, cpu=before),
        stage("Filter", takes=50_000),
        stage("Map_2", cpu=after),
        wait=max(50 * before, after),
    )
    assert judged(stats).bottleneck == blamed
    assert "Filter drops nearly everything: it kept 1,000 of 50,000." in str(judged(stats))


def test_read_ahead_and_a_shuffles_fill_do_not_count_against_a_stage():
    stats = run(
        stage("Map", out=20_000, cpu=2),
        stage("Shuffle", out=3000, takes=13_000),
        stage("Map_2", out=1500, cpu=5),
        wait=5,
    )
    assert judged(stats).bottleneck == "Map_2"


def test_parallel_calls_divide_a_stages_time():
    wide = stage("ParallelMap", sleep=40, parallelism=8, workers="threads")
    assert judged(run(wide, stage("Map", sleep=10), wait=10)).bottleneck == "Map"


@pytest.mark.parametrize("placement", ["fused", "local"])
def test_functions_in_one_process_are_told_apart(placement):
    stats = run(stage("Map", sleep=3), stage("Map_2", sleep=7), wait=10, placement=placement)
    assert judged(stats).bottleneck == "Map_2"


def test_a_waiting_prefetch_is_never_blamed():
    stats = run(stage("Map", sleep=10), prefetch(sleep=11, handoff=12, stuck=99), wait=12)
    assert judged(stats).bottleneck == "Map"


def test_both_inputs_of_a_zip_are_weighed():
    zipped = stage("Zip", inputs=["Map", "Batch"], used={"Map": 1000, "Batch": 1000})
    other = stage("Generator", out=10_000, sleep=1, inputs=[])
    stats = run(stage("Map", sleep=5), other, stage("Batch", takes=10_000), zipped, wait=10)
    other.inputs, other.used = [], {}
    assert judged(stats).bottleneck == "Generator"


def test_a_straggler_among_ranks_that_synchronise():
    ranks = [slow_map(wait=0.1, step=19.9, rank=rank, cores=64) for rank in range(8)]
    ranks[5] = slow_map(wait=16, step=4, rank=5, cores=64)
    diagnosis = judged(*ranks)
    assert (diagnosis.straggler, diagnosis.input_bound, diagnosis.bottleneck) == (5, True, "Map(decode)")
    assert diagnosis.waiting_share == pytest.approx((7 * 0.1 + 16) / 160)
    rows = [line.split("  ")[0] for line in str(diagnosis).splitlines() if line.startswith(("Rank", "All"))]
    assert rows == [*(f"Rank {n}" + " (straggler)" * (n == 5) for n in range(8)), "All"]


def test_a_straggler_whose_own_step_is_slow():
    diagnosis = judged(slow_map(wait=0, step=25, rank=0), slow_map(wait=0, step=50, rank=1))
    assert (diagnosis.straggler, diagnosis.input_bound) == (1, False)


def test_like_ranks_have_no_straggler():
    assert judged(slow_map(rank=0), slow_map(wait=17, rank=1)).straggler is None


def test_a_stuck_stage_is_named_even_before_the_first_element():
    stats = run(stage("Range"), stage("Map", out=0, stuck=42, location="a.py:3"), wait=0, delivered=0)
    assert judged(stats).bottleneck == "Map"
    assert "Stuck: Map at a.py:3 has been on one element for 42 s." in str(judged(stats))
    stats.finished = True
    assert "Stuck" not in str(judged(stats))


def test_a_stage_that_is_always_slow_is_not_stuck():
    assert "Stuck" not in str(judged(run(stage("Map", sleep=5000, stuck=4), wait=5000)))


def test_too_little_data():
    diagnosis = judged(slow_map(delivered=2))
    assert (diagnosis.input_bound, diagnosis.advice) == (False, [])
    assert str(diagnosis).startswith("Too little data: 2 elements")
    assert str(judged(RunStats("just begun"))).startswith("Too little data: 0 elements")


def test_no_data_says_why():
    text = str(judged(tags=["train"]))
    assert text.startswith("No data")
    assert "subscribe" in text and "'train'" in text


def test_start_up_and_pauses_are_shown_apart():
    stats = slow_map()
    stats.consumer.warmup, stats.consumer.paused = 2, 100
    assert judged(stats).waiting_share == pytest.approx(0.8)
    parts = "3 s start-up + 16 s waiting + 4 s in steps + 100 s other"
    assert f"Wall time: 123 s = {parts}." in str(judged(stats))


def test_a_watched_loader_gets_the_first_line():
    diagnosis = judged(run(wait=3, step=1))
    assert (diagnosis.input_bound, diagnosis.bottleneck, diagnosis.advice) == (True, None, [])
    assert "75% of the time" in str(diagnosis) and "up to 4.0x faster" in str(diagnosis)


def test_several_tags_get_one_verdict_and_the_costliest_comes_first():
    diagnosis = judged(slow_map(wait=0, step=30, tag="eval"), slow_map(tag="train"))
    assert diagnosis.bottleneck == "Map(decode)"
    assert (
        str(diagnosis).startswith("Input bound: the job waited for data 32%")
        and str(diagnosis).count("bound") == 1
    )
    assert [loop.tags for loop in diagnosis.loops] == [["train"], ["eval"]]
    assert diagnosis.advice[0].predicted_speedup == pytest.approx(50 / 34, rel=0.02)


def test_restarts_gaps_and_nodes_are_shown():
    stats = slow_map(restarts=2)
    assert "Node" not in str(judged(stats))
    stats.stages[0].node, stats.stages[1].node, stats.stages[1].restarts = "head", "worker-7", 2
    text = str(judged(stats, gaps=["The aggregator restarted."]))
    assert "2 restarts after a process died: Map(decode) (2)." in text
    assert "Gap: The aggregator restarted." in text
    assert any(line.startswith("Map(decode)") and line.endswith("worker-7") for line in text.splitlines())


def test_names_stay_text():
    diagnosis = diagnose(hostile_snapshot())
    assert diagnosis.bottleneck == HOSTILE
    assert "\x1b" not in str(diagnosis) and "\\x1b[2J\\n" in str(diagnosis)
    assert "<script" not in diagnosis._repr_html_() and "&lt;script&gt;" in diagnosis._repr_html_()


def test_diagnosing_changes_nothing_and_the_result_pickles():
    snapshot = Snapshot(runs=[slow_map(rank=0), slow_map(rank=1)])
    before = copy.deepcopy([each.to_plain() for each in snapshot.runs])
    diagnosis = diagnose(snapshot)
    assert [each.to_plain() for each in snapshot.runs] == before
    assert str(pickle.loads(pickle.dumps(diagnosis))) == str(diagnosis)


def test_on_crowded_cores_the_busiest_stage_is_named_rather_than_the_hungriest():
    fetch = stage("Map", cpu=1, sleep=18, runnable=6, label="Map(fetch)")
    hungry = stage("Map_2", cpu=6, sleep=6, runnable=6, process_cpu=30)
    assert judged(run(fetch, hungry, prefetch(), wait=19, step=1, cores=2)).bottleneck == "Map(fetch)"
