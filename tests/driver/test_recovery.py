"""Real deaths of real actors."""

import itertools
import os
import random
import signal
import time

import pytest
from helpers import items, note, notes, placed
from model import Model, build, exact, random_recipe

import raydata_stats as rs
from raydata_stats.limits import MAX_TRIES


def dies_once(marker, at):
    def function(x):
        if x == at and not notes(marker):
            note(marker)
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    return function


@pytest.mark.parametrize(
    ("placement", "calls"), [("actors", None), ("fused", None), ("actors", 2), ("fused", 1)]
)
def test_a_death_changes_no_element_and_no_count(stats, tmp_path, placement, calls):
    def pipeline(function):
        dataset = rs.Dataset.range(300).shuffle(20, seed=1).map(function, calls, name="Fragile")
        return dataset.filter(lambda x: x % 3).apply(rs.bytes_produced_stats("bytes")).batch(7).prefetch(2)

    expected = items(iter(placed(pipeline(lambda x: x))))
    iterator = iter(placed(pipeline(dies_once(tmp_path / "died", 150)), placement))
    stats.subscribe(iterator)
    assert items(iterator) == expected
    snapshot = stats.snapshot()
    assert snapshot.counters["/tensorflow/Filter"] == {"filtered_elements": 200, "dropped_elements": 100}
    assert snapshot.histograms["bytes"].count == 200
    assert snapshot.runs[0].restarts == 1
    assert "1 restart" in str(stats.diagnose())


def kill_one(iterator, rng):
    assignments = iterator._run._supervisor._attempt.deployment._assignments()
    rng.choice(assignments).actor.kill()


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_moments_of_random_pipelines(stats, seed):
    rng, model = random.Random(seed), Model()
    recipe = next(
        r for r in map(random_recipe, itertools.count(seed * 100)) if len(list(Model().run(r))) > 30
    )
    expected = model.run(recipe)
    with iter(placed(build(recipe), "actors", chunk=2)) as iterator:
        stats.subscribe(iterator)
        for count in (rng.randrange(8), rng.randrange(8), 10**6):
            kill_one(iterator, rng)
            assert items(iterator, count) == list(itertools.islice(expected, count))
            assert exact(stats.snapshot()) == model.recorded


@pytest.mark.parametrize("operator", ["bucket", "pack", "scan", "take_while"])
def test_an_operator_that_holds_elements_or_a_state_recovers(stats, operator):
    model, recipe = Model(), (operator, ("held", 4), ("bulk_source", ("source", 70)))
    expected = model.run(recipe)
    with iter(placed(build(recipe), "fused", chunk=2)) as iterator:
        stats.subscribe(iterator)
        assert items(iterator, 3) == list(itertools.islice(expected, 3))
        kill_one(iterator, random.Random(0))
        assert items(iterator) == list(expected)
        assert exact(stats.snapshot()) == model.recorded


def fatal(x):
    if x == 3:
        os._exit(1)
    return x


def test_an_element_that_kills_its_stage_every_time(ray_running):
    iterator, seen = iter(rs.Dataset.range(9).map(fatal).ignore_errors()), []
    for _ in range(2):
        with pytest.raises(
            rs.errors.StageDiedError, match=rf"Map\(fatal\) died {MAX_TRIES} times at position 3"
        ):
            seen.extend(iterator)
    assert seen == [0, 1, 2]


def test_an_element_that_kills_its_worker_every_time(ray_running):
    iterator, seen = iter(rs.Dataset.range(6).map(fatal, num_parallel_calls=2).ignore_errors()), []
    with pytest.raises(rs.errors.StageDiedError, match=rf"Map\(fatal\).* {MAX_TRIES} times at position 3"):
        seen.extend(iterator)
    assert (seen, list(iterator)) == ([0, 1, 2], [4, 5])


def test_a_generator_that_cannot_be_replayed_gives_an_error_and_no_wrong_data(ray_running, tmp_path):
    def fresh_each_time():
        for x in map(dies_once(tmp_path / "died", 20), range(40)):
            time.sleep(0.005)
            yield x, os.getpid()

    seen = []
    with pytest.raises(rs.errors.StageDiedError, match="cannot be replayed"):
        seen.extend(rs.Dataset.from_generator(fresh_each_time))
    assert seen == [(x, seen[0][1]) for x in range(len(seen))]


def test_a_cache_that_died_is_refilled_with_the_same_elements(ray_running):
    dataset = rs.Dataset.range(30).shuffle(30).cache()
    first = list(placed(dataset, "fused"))
    iterator = iter(placed(dataset, "fused"))
    kill_one(iterator, random.Random(0))
    assert list(iterator) == first
