import time

from helpers import items


def slow(x):
    time.sleep(0.02)
    return x


def test_watch_measures_any_loader(stats):
    loader = stats.watch([1, 2, 3] * 10, "other")
    assert len(loader) == 30
    assert [slow(x) for x in loader] == [1, 2, 3] * 10
    (run,) = stats.snapshot("other").runs
    assert (run.consumer.delivered, run.finished, run.stages) == (30, True, [])
    assert stats.diagnose("other").input_bound is False
    assert list(stats.watch(map(slow, range(30)), "other")) == list(range(30))
    assert stats.diagnose("other").input_bound


def test_a_watched_loader_goes_on_after_an_error(stats):
    assert items(iter(stats.watch(map(int, "1x3")))) == [1, {"error": "ValueError"}, 3]
