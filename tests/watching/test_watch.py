import pickle
import time

import pytest
import torch
from helpers import items, placed

import raydata_stats as rs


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


class Rewinding:
    """Its own iterator, as many loaders that people write are."""

    position, length = 1, 3

    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position >= self.length:
            raise StopIteration
        self.position += 1
        return self.position


def test_a_loader_that_iter_rewinds_gives_what_it_would_unwatched(stats):
    def script(loader):
        given = [next(loader), list(loader), list(loader)]
        loader.length = 2
        iterator = iter(loader)
        return [*given, list(iterator), list(iterator)]

    assert script(stats.watch(Rewinding())) == script(Rewinding())


def test_no_line_is_blamed_for_time_that_went_to_a_pipeline_inside(stats):
    inner = placed(rs.Dataset.range(30).map(slow))

    def batches():
        stats.subscribe(iterator := iter(inner), tag="inner")
        for element in iterator:
            yield time.sleep(0.001) or element

    list(stats.watch(batches(), "outer"))
    assert stats.diagnose("outer").input_bound and not stats.diagnose("outer").hotspots


def test_a_watched_dataloader_is_still_one_and_gives_the_same(stats):
    def loader():
        torch.manual_seed(0)
        return torch.utils.data.DataLoader(range(12), 4, shuffle=True, num_workers=1, persistent_workers=True)

    def epochs(each):
        return [[batch.tolist() for batch in each()] for _ in range(2)], torch.rand(1)

    plain = loader()
    expected, watched = epochs(lambda: plain), loader()
    assert epochs(lambda: stats.watch(watched)) == expected
    copied = pickle.loads(pickle.dumps(stats.watch(loader(), "copied")))
    assert isinstance(copied, torch.utils.data.DataLoader) and len(list(copied)) == len(copied) == 3
    list(torch.utils.data.DataLoader(range(8), 4, collate_fn=stats.watch(plain, "rebuilt").collate_fn))
    list(plain)
    assert {run.tag: run.consumer.delivered for run in stats.snapshot().runs} == {
        "": 6,
        "copied": 3,
        "rebuilt": 2,
    }


def test_a_watched_dataloaders_collate_fn_is_still_the_users(stats):
    class Collator:
        scale = 1

        def __call__(self, samples):
            return self.scale * sum(samples)

    loader = stats.watch(torch.utils.data.DataLoader(range(4), 2, collate_fn=Collator()))
    loader.collate_fn.scale = 10
    assert isinstance(loader.collate_fn, Collator) and list(loader) == [10, 50]


def test_measuring_asks_nothing_that_a_dataloader_would_not(stats):
    asked, endless = [], []
    endless += [endless] * 5
    members = {"__iter__": lambda _: iter([[0], [1]]), "__len__": lambda _: asked.append(1) or 2}
    loader = torch.utils.data.DataLoader(
        [endless] * 2, batch_sampler=type("Buckets", (), members)(), collate_fn=len
    )
    assert [count for count in stats.watch(loader)] == [1, 1] and not asked


@pytest.mark.parametrize("through", [lambda dataset: dataset, rs.Dataset.to_torch])
def test_a_watched_pipeline_shows_its_stages_over_all_epochs(through):
    stats = rs.StatsAggregator(in_process=True)
    loader = stats.watch(through(placed(rs.Dataset.range(20).map(slow).batch(2).prefetch(2))), "train")
    assert sum(len(list(loader)) for _ in range(2)) == 20
    diagnosis = stats.diagnose()
    assert (diagnosis.bottleneck, diagnosis.hotspots[0].function) == ("Map(slow)", "slow")
    assert diagnosis.advice[0].setting == "num_parallel_calls"
    assert [stage.elements_out for stage in stats.snapshot().stages] == [40, 40, 20, 20]
