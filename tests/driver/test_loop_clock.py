"""What counts as waiting: not what a device hides, and not a pass inside a step."""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import placed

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


class SimulatedCuda:
    """A stream that runs in order. No GPU has been at hand, so this stands in for `torch.cuda`."""

    def __init__(self):
        self.free_at = 0.0

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    def device_count(self):
        return 2

    def memory_allocated(self, device):
        return 1000 * device  # the script uses the second, and has not made it the current one

    def current_stream(self, device):
        return self if device else SimulatedCuda()

    def launch(self, seconds):
        self.free_at = max(self.free_at, time.perf_counter()) + seconds

    def Event(self, enable_timing):
        event = SimpleNamespace(query=lambda: time.perf_counter() >= event.at)
        event.record = lambda stream: setattr(event, "at", max(stream.free_at, time.perf_counter()))
        event.elapsed_time = lambda later: 1e3 * (later.at - event.at) if later.query() else 1 / 0
        return event


@pytest.mark.parametrize("kind", ["watched", "ours"])
@pytest.mark.parametrize("device", ["future", "array", "cuda"])
@pytest.mark.parametrize(("input_seconds", "step_seconds", "idle"), [(0.01, 0.025, 0.0), (0.03, 0.012, 0.6)])
def test_only_the_time_that_the_device_idles_counts(
    stats, monkeypatch, kind, device, input_seconds, step_seconds, idle
):
    if device == "cuda":
        monkeypatch.setitem(sys.modules, "torch.cuda", cuda := SimulatedCuda())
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
    assert stats.diagnose("train").waiting_share > 0.7 and loop.paused > 0.7 and loop.steps.max < 0.2
    assert loop.wall == pytest.approx(loop.startup + loop.warmup + loop.waiting + loop.stepping + loop.paused)


def test_loaders_that_take_turns_are_not_left_out(stats):
    for _ in zip(
        slow_input(stats, "watched", 0.002, tag="a"), slow_input(stats, "watched", 0.01, tag="b"), strict=True
    ):
        pass
    assert [run.consumer.paused for run in stats.snapshot().runs] == [0, 0]
