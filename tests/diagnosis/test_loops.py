"""The verdict on loops as people write them. Time is simulated, so each share is known exactly."""

import itertools
import time
from types import SimpleNamespace

import pytest
from helpers import placed
from prometheus_client import CollectorRegistry

import raydata_stats as rs
from raydata_stats.driver import run, tags
from raydata_stats.driver.loop import lane, timeline
from raydata_stats.driver.loop import loader as loaders
from raydata_stats.report.prometheus import SnapshotCollector
from raydata_stats.watching import timed_iterator


@pytest.fixture
def stats():
    return rs.StatsAggregator(in_process=True)


@pytest.fixture
def spend(monkeypatch):
    """Moves on the clock by which loops are timed. Each reading moves it a little too."""
    spent, readings, began = [0.0], itertools.count(), time.perf_counter()
    clock = SimpleNamespace(**vars(time) | {"perf_counter": lambda: began + spent[0] + 1e-9 * next(readings)})
    for module in lane, loaders, run, tags, timed_iterator, timeline:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(timeline, "_timelines", timeline._Timelines())

    def spend(seconds):
        spent[0] += seconds

    return spend


@pytest.fixture(params=["watched", "ours"])
def loader(request, stats, spend):
    """Makes something to iterate over in each epoch, whose elements each take `seconds`."""

    class Watched:
        def __init__(self, count, seconds, start):
            self.count, self.seconds, self.start = count, seconds, start

        def __iter__(self):
            spend(self.start)
            return (
                spend(self.seconds() if callable(self.seconds) else self.seconds) for _ in range(self.count)
            )

    def make(count, seconds, tag="", start=0.0):
        if request.param == "watched":
            return stats.watch(Watched(count, seconds, start), tag)
        options = rs.Options()
        options.experimental_stats.aggregator, options.experimental_stats.prefix = stats, tag
        dataset = rs.Dataset.from_generator(lambda: (0 for _ in Watched(count, seconds, start)))
        return placed(dataset, chunk=1).with_options(options)

    return make


def about(share):
    return pytest.approx(share, abs=0.02)


def test_the_start_of_every_epoch_is_waiting(stats, loader, spend):
    train = loader(4, 0, start=0.1)
    for _ in range(8):
        for _ in train:
            spend(0.015)
    diagnosis = stats.diagnose()
    assert diagnosis.input_bound and diagnosis.waiting_share == about(0.7 / (0.7 + 31 * 0.015))
    assert diagnosis.loops[0].delivered == 32 and "for a pass to start" in str(diagnosis)


def test_a_pass_for_each_step_is_named(stats, loader, spend):
    train = loader(100, 0.001, start=0.2)
    for _ in range(10):
        next(iter(train))
        spend(0.01)
    diagnosis = stats.diagnose()
    assert diagnosis.waiting_share == about(0.95) and "next(iter(loader))" in str(diagnosis)
    assert diagnosis.hotspots[0].function == "test_a_pass_for_each_step_is_named"


@pytest.mark.parametrize("tagged", [True, False])
def test_zipped_loaders_get_one_verdict(stats, loader, spend, tagged):
    parts = [loader(30, 0.004, f"part{number}" * tagged) for number in range(6)]
    for _ in zip(*parts, strict=False):
        spend(0.01)
    diagnosis = stats.diagnose()
    assert diagnosis.waiting_share == about(24 / 34) and len(diagnosis.loops) == 1


@pytest.mark.parametrize("slow_step", [0, 1])
def test_compiling_is_start_up(stats, loader, spend, slow_step):
    for step, _ in enumerate(loader(50, 0.049)):
        spend(45 if step == slow_step else 0.01)
    diagnosis = stats.diagnose()
    assert diagnosis.waiting_share == about(49 / 59) and diagnosis.wall_time["startup"] == pytest.approx(
        45, abs=0.1
    )


@pytest.mark.parametrize("inside", [True, False])
def test_validation_and_checkpoints_are_apart_from_the_steps(stats, loader, spend, inside):
    train, validation = loader(100, 0, "train"), loader(10, 0.1, "validation")
    for _ in range(3):
        for step, _ in enumerate(train):
            spend(0.09)
            if step == 50:
                spend(2)
            if step == 70 and inside:
                list(validation)
        if not inside:
            list(validation)
    diagnosis = stats.diagnose()
    assert not diagnosis.input_bound and diagnosis.waiting_share == about(0.1)
    assert [loop.tags for loop in diagnosis.loops] == [["validation"], ["train"]]
    assert diagnosis.wall_time["other"] == pytest.approx(3 * 2.09, abs=0.1) and "up to 1.1x" in str(diagnosis)
    assert stats.diagnose("validation").input_bound


@pytest.mark.parametrize("at_once", [4, 32, 200])
def test_the_long_steps_of_gradient_accumulation_are_steps(stats, loader, spend, at_once):
    for step, _ in enumerate(loader(6 * at_once, 0.01), 1):
        spend(0.0001 + 0.04 * at_once * (step % at_once == 0))
    assert stats.diagnose().waiting_share == about(0.2)


def test_a_loop_that_has_become_input_bound(stats, loader, spend):
    seconds = [0.0]
    for step, _ in enumerate(loader(1030, lambda: seconds[0])):
        spend(0.1)
        seconds[0] = 0.4 * (step >= 1000)
        if step % 10 == 0:
            stats.snapshot()  # as the reports of each second do
    diagnosis = stats.diagnose()
    assert diagnosis.input_bound and (diagnosis.waiting_share, diagnosis.recent_waiting_share) == about(
        (0.1, 0.2)
    )
    assert str(diagnosis).startswith("Input bound now") and "of the last minute" in str(diagnosis)


def test_a_slow_validation_at_the_end_is_no_change(stats, loader, spend):
    train, validation = loader(2000, 0, "train"), loader(20, 1, "validation")
    for step, _ in enumerate(itertools.chain(train, validation)):
        spend(0.1)
        if step % 10 == 0:
            stats.snapshot()
    assert not stats.diagnose().input_bound and "In the last minute" in str(stats.diagnose())


def test_a_loader_inside_another_counts_once(stats, loader, spend):
    inner = loader(30, 0.01, "inner")
    for _ in stats.watch((spend(0.01) for _ in inner), "outer"):
        spend(0.02)
    diagnosis = stats.diagnose()
    assert diagnosis.waiting_share == about(0.5) and len(diagnosis.loops) == 1
    assert stats.diagnose("inner").waiting_share == about(0.25)


def test_a_loader_built_in_each_epoch_is_one_and_a_rerun_is_judged_alone(stats, loader, spend):
    for _ in range(3):
        for _ in loader(10, 0.03):
            spend(0.01)
    assert stats.diagnose().loops[0].delivered == 30
    for _ in loader(10, 0.001):
        spend(0.05)
    assert [(loop.delivered, loop.waiting_share) for loop in stats.diagnose().loops] == [(10, about(0.02))]


def test_a_reset_forgets_earlier_epochs(stats, loader):
    train = loader(10, 0.03)
    list(train)
    stats.reset()
    list(train)
    assert stats.diagnose().loops[0].delivered == 10


def test_prometheus_counters_never_fall(stats, loader, spend):
    (registry := CollectorRegistry()).register(SnapshotCollector(stats.snapshot))
    last = {}

    def scrape():
        for family in registry.collect():
            for sample in family.samples if family.type in ("counter", "histogram") else ():
                key = sample.name, *sorted(sample.labels.items())
                assert sample.value >= last.get(key, 0), key
                last[key] = sample.value

    for step, _ in enumerate(loader(8, 0.01)):
        spend(5 if step == 1 else 0.01)  # at first that looks like any other step
        scrape()
    for _ in loader(4, 0.02):
        scrape()
    assert last["raydata_stats_delivered_elements_total", ("rank", ""), ("tag", "")] == 12


def test_a_loop_that_goes_on_from_kept_batches_is_told_its_share_of_the_job(stats, loader, spend):
    train = loader(10, 0.03)
    for _ in range(2):
        for _ in itertools.islice(itertools.cycle(train), 110):
            spend(0.01)
    assert "the waiting is 32% of the job" in str(stats.diagnose())
