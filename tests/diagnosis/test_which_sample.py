"""Errors, stalls and the diagnosis name the sample."""

import asyncio
import time

import pytest
from helpers import placed, stats_options

import raydata_stats as rs


@pytest.fixture
def lines(write):
    """Two files, in the second of which line 38 holds 137."""
    paths = [write("".join(f"{n}\n" for n in range(at, at + 100)), f"{at}.txt") for at in (0, 100)]
    return rs.TextLineDataset(paths), f"{paths[1]}, line 38"


def picky(value):
    if int(value) == 137:
        raise ValueError("no good")
    return 1


def sleepy(seconds):
    return lambda value: time.sleep(seconds) if int(value) == 137 else None


def note_of(dataset):
    with pytest.raises(ValueError, match="no good") as caught:
        list(dataset)
    return caught.value.__notes__[-1]


@pytest.mark.parametrize(
    "failing",
    [
        lambda d: d.shuffle(50).map(picky).batch(4),
        lambda d: d.batch(8).unbatch().map(picky, num_parallel_calls=2, workers="threads"),
        lambda d: d.filter(lambda value: int(value) % 2).filter(picky),
        lambda d: d.flat_map(lambda value: rs.Dataset.range(picky(value))),
        lambda d: d.flat_map(lambda value: rs.Dataset.from_tensors(value).map(picky)),
        lambda d: d.map(lambda value: [value]).bucket_by_sequence_length(lambda v: picky(v[0]), [2], [3, 3]),
        lambda d: d.batch(1, collate_fn=lambda values: picky(values[0])),
    ],
)
def test_an_error_names_its_line(lines, failing):
    assert f"The sample: {lines[1]}\n" in note_of(placed(failing(lines[0])))


def test_an_error_in_a_worker_names_its_index(ray_running):
    def fail(value):
        if value == 1137:
            raise ValueError("no good")

    source = rs.Dataset.from_source(range(1000, 1200), shuffle=True)
    assert "index 137 of from_source" in note_of(source.map(fail, num_parallel_calls=2).prefetch(2))


async def hangs(value):
    await asyncio.sleep(10 * (int(value) == 137))


@pytest.mark.parametrize("workers", ["", "threads", "actors", "coroutines"])
def test_a_stuck_stage_names_its_line(lines, workers, ray_running):
    parallel = {"num_parallel_calls": 2, "workers": workers} if workers else {}
    dataset = lines[0].map(hangs, 4) if workers == "coroutines" else lines[0].map(sleepy(10), **parallel)
    with iter(placed(dataset, "fused", timeout=1.0)) as iterator:
        for _ in range(60):  # a slow start may also take that long
            with pytest.raises(rs.errors.DeadlineExceededError) as caught:
                list(iter(iterator.__next__, object()))
            if str(caught.value).endswith(f", on {lines[1]}."):  # a worker that is slow to answer gives less
                break
    assert str(caught.value).endswith(f", on {lines[1]}.")


def test_the_diagnosis_keeps_slow_and_dropped_samples_over_epochs(lines):
    stats, epoch = rs.StatsAggregator(in_process=True), 0

    def work(value):
        if not epoch:
            time.sleep(0.2 * (int(value) == 120))
            picky(value)

    dataset = placed(lines[0].shuffle(30).map(work).ignore_errors()).with_options(stats_options(stats))
    for epoch in range(3):
        assert len(list(dataset)) == 200 - (not epoch)
    text = str(stats.diagnose())
    assert lines[1].replace("line 38", "line 21") in text.split("The slowest samples:")[1].splitlines()[1]
    assert f"{lines[1]}: ValueError: no good" in text.split("ignore_errors dropped:")[1]


def test_the_diagnosis_names_a_slow_file(write):
    paths, stats = [write("text", f"{n}.txt") for n in range(6)], rs.StatsAggregator(in_process=True)

    def read(file):
        time.sleep(0.2 * (file.read() == b"slow"))
        yield 1

    paths[3] = write("slow", "3.txt")
    list(placed(rs.FileDataset(paths, read)).with_options(stats_options(stats)))
    assert str(stats.diagnose()).split("The slowest files:")[1].splitlines()[1].endswith(paths[3])
