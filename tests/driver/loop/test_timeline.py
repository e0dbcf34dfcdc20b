"""What counts as waiting: not what a device hides, and not a pass inside a step."""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import placed
from simulated_cuda import SimulatedCuda

import raydata_stats as rs


@pytest.fixture
def stats():
    return rs.StatsAggregator(in_process=True)


def slow_input(stats, kind, seconds, count=20, tag=""):
    if kind == "watched":
        return iter(stats.watch((time.sleep(seconds) for _ in range(count)), tag))
    iterator = iter(placed(rs.Dataset.range(count).map(lambda _: time.sleep(seconds)), chunk=1))
    stats.subscribe(iterator, tag)
    return iterator


class Array:
    def __init__(self, future):
        self.block_until_ready = future.result


@pytest.mark.parametrize("kind", ["watched", "ours"])
@pytest.mark.parametrize("device", ["future", "array", "cuda"])
@pytest.mark.parametrize(("input_seconds", "step_seconds", "idle"), [(0.01, 0.025, 0.0), (0.03, 0.012, 0.6)])
def test_only_the_time_that_the_device_idles_counts(
    stats, monkeypatch, kind, device, input_seconds, step_seconds, idle
):
    if device == "cuda":
        cuda = SimulatedCuda(monkeypatch)
    with ThreadPoolExecutor(1) as stream:
        for _ in (iterator := slow_input(stats, kind, input_seconds)):
            if device == "cuda":
                cuda.launch(step_seconds)
            else:
                result = stream.submit(time.sleep, step_seconds)
                iterator.track({"loss": result if device == "future" else Array(result), "step": 1})
    diagnosis = stats.diagnose()
    assert diagnosis.waiting_share == pytest.approx(idle, abs=0.15) and diagnosis.input_bound == bool(idle)
    assert "the device waited" in str(diagnosis) and not diagnosis.upper_bound


def test_track_never_waits_and_returns_its_argument(stats):
    never, loader = Future(), stats.watch(range(9))
    assert [loader.track(never) for _ in loader] == [never] * 9 and loader.track(3) == 3


def test_a_device_that_is_not_tracked_makes_the_verdict_an_upper_bound(stats, monkeypatch):
    list(slow_input(stats, "watched", 0.01))
    assert "upper bound" not in str(stats.diagnose())
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_backends={"cpu": None}))
    list(slow_input(stats, "watched", 0.01))
    assert stats.diagnose().upper_bound and "That is an upper bound" in str(stats.diagnose())


@pytest.mark.parametrize("kind", ["watched", "ours"])
def test_a_pass_inside_a_step_is_left_out(stats, kind):
    for step, _ in enumerate(train := slow_input(stats, kind, 0.01, tag="train")):
        if step == 5:
            list(slow_input(stats, kind, 0.025, tag="validation"))
        if step == 9:
            with train.paused():
                list(slow_input(stats, kind, 0.01, tag="validation"))
    loop = stats.snapshot("train").runs[0].consumer
    assert stats.diagnose("train").waiting_share > 0.7 and loop.steps.max < 0.2
    assert loop.waiting + loop.stepping < 0.5 and len(stats.diagnose().loops) == 2


def test_loaders_that_take_turns_are_one_loop(stats):
    loaders = slow_input(stats, "watched", 0.005, tag="a"), slow_input(stats, "ours", 0.015, tag="b")
    for _ in zip(*loaders, strict=True):
        pass
    (loop,) = stats.diagnose().loops
    assert loop.tags == ["b", "a"] and loop.waiting_share > 0.9
    assert stats.diagnose("a").waiting_share == pytest.approx(0.25, abs=0.12)
