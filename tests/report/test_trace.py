"""The trace, the page and the flat figures of a live aggregator."""

import json
import time
from itertools import pairwise

import pytest
import torch
from helpers import placed

import raydata_stats as rs


@pytest.fixture
def stats():
    return rs.StatsAggregator(in_process=True)


def load(index):
    time.sleep(0.5 if index == 41 else 0.002)  # see https://someone:hunter2@example.org
    return index


class Rows:
    __getitem__ = staticmethod(load)

    def __len__(self):
        return 80


def rows_of(stats, path):
    """Checks what the format asks of each event, and that the slices of a row do not overlap."""
    stats.write_trace(path)
    events = json.loads(path.read_text())["traceEvents"]
    rows = {}
    for named in (event for event in events if event["name"] == "thread_name"):
        own = [each for each in events if each["tid"] == named["tid"] and each["ph"] != "M"]
        assert all(each["ph"] in "Xi" and each["ts"] >= 0 and each["pid"] == named["pid"] for each in own)
        slices = [each for each in own if each["ph"] == "X"]
        assert all(0 <= one["dur"] <= other["ts"] - one["ts"] for one, other in pairwise(slices))
        rows[named["args"]["name"]] = own
    return rows


def longest(events):
    return max(events, key=lambda each: each.get("dur", 0))


@pytest.mark.parametrize("kind", ["threads", "actors", "DataLoader"])
def test_a_stall_and_the_task_behind_it_lie_on_one_clock(ray_running, stats, tmp_path, kind):
    if kind == "DataLoader":
        batches, stage = stats.watch(torch.utils.data.DataLoader(Rows(), 4, num_workers=2)), "Fetch(Rows)"
    else:
        dataset = rs.Dataset.range(80).map(load, num_parallel_calls=2, workers=kind).batch(4)
        stats.subscribe(batches := iter(placed(dataset, "fused", chunk=4)))
        stage = "ParallelMap(load)"
    for _ in batches:
        time.sleep(0.002)
    rows = rows_of(stats, tmp_path / "trace.json")
    (mark,) = (each for each in rows[stage] if each["ph"] == "i" and " 41" in each["name"])
    during = mark["ts"] + 350_000
    (task,), (stall,) = (
        [each for each in events if each["ts"] < during < each["ts"] + each["dur"]]
        for events in (rows[f"{stage} worker 0"] + rows.get(f"{stage} worker 1", []), rows["Loop"])
    )
    assert task["dur"] >= 500_000 and task["ts"] - 1000 < mark["ts"] and stall["name"] == "stall"
    assert sum(each["name"] == "step" for each in rows["Loop"]) == 20
    if kind == "DataLoader":
        assert ": index 41\n" in str(stats.diagnose())


def test_a_long_run_keeps_its_start_its_end_and_its_worst_stall(stats, tmp_path):
    for _ in stats.watch(time.sleep(0.2 * (number == 5000)) for number in range(10_000)):
        pass
    (loop,) = rows_of(stats, tmp_path / "trace.json").values()
    assert len(loop) < 420 and (loop[0]["name"], loop[-1]["name"]) == ("iter()", "end of pass")
    assert longest(loop)["name"] == "stall" and longest(loop)["dur"] >= 200_000


def test_the_page_has_the_stall_and_the_source_and_shows_in_a_notebook(stats):
    list(stats.watch(torch.utils.data.DataLoader(Rows(), 4)))
    page = stats.report()
    assert page.startswith("<!DOCTYPE html>") and "The worst stall" in page and __file__ in page
    assert "time.sleep(0.5 if index == 41 else 0.002)" in page and "hunter2" not in page
    assert page._repr_html_().startswith("<iframe srcdoc=")


def test_metrics_are_flat_numbers(stats):
    assert stats.metrics() == {}
    for _ in stats.watch(torch.utils.data.DataLoader(Rows(), 8), "my train"):
        pass
    metrics = stats.metrics()
    assert all(type(value) is float for value in metrics.values())
    assert (metrics["input/input_bound"], metrics["input/my_train/delivered"]) == (1, 10)
    assert metrics["input/my_train/samples_per_second"] == pytest.approx(
        8 * metrics["input/my_train/batches_per_second"]
    )
