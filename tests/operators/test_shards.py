"""Ranks together get every element once, and draw different numbers."""

import json
import random

import numpy as np
import pytest
import torch
from helpers import items, placed

import raydata_stats as rs
from raydata_stats.api import unseeded_draws

Dataset, Refused = rs.Dataset, rs.errors.InvalidArgumentError


def tossed(dataset, seed):
    return dataset.random_map(lambda x, rng: (x, rng.random() < 0.5), seed)


def heads(dataset):
    return dataset.filter(lambda _, kept: kept).map(lambda x, _: x)


def run_of(x):
    return Dataset.range(10 * x, 10 * x + 10)


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: heads(tossed(Dataset.range(40), seed)),
        lambda seed: Dataset.range(4).random_map(lambda x, rng: 10 * x + rng.permutation(10), seed).unbatch(),
        lambda seed: Dataset.range(4).interleave(lambda x: run_of(x).shuffle(9, seed)),
        lambda seed: (
            Dataset.range(4)
            .interleave(lambda x: run_of(x).shuffle(9, seed), 2, 1, 2)
            .cache()
            .batch(1)
            .map(sum)
        ),
        lambda seed: Dataset.range(4).flat_map(lambda x: heads(tossed(run_of(x), seed))),
        lambda seed: heads(Dataset.range(4).flat_map(lambda x: tossed(run_of(x), seed))),
        lambda seed: Dataset.range(1).flat_map(
            lambda _: Dataset.range(4).flat_map(lambda x: run_of(x).shuffle(9, seed))
        ),
    ],
)
def test_a_shard_after_an_unseeded_order_or_choice_is_refused(build):
    with pytest.raises(Refused, match="has no seed"):
        next(iter(placed(build(None).shard(2, 0).ignore_errors())))
    shards = [x for rank in range(2) for x in placed(build(1).shard(2, rank))]
    assert sorted(shards) == sorted(placed(build(1)))


def test_a_filled_cache_hides_no_unseeded_order(placement):
    cached = Dataset.range(4).flat_map(lambda x: Dataset.range(9).shuffle(9)).cache()
    list(placed(cached, placement))
    with pytest.raises(Refused, match="has no seed"):
        list(placed(cached.shard(2, 0), placement))


def test_unseeded_values_may_be_sharded():
    assert len(list(placed(tossed(Dataset.range(40), None).batch(2).ignore_errors().shard(2, 0)))) == 10
    assert len(list(placed(Dataset.range(4).flat_map(lambda x: tossed(run_of(x), None)).shard(2, 0)))) == 20


@pytest.mark.parametrize(
    "corpus",
    [
        lambda files, rank: rs.TextLineDataset(Dataset.list_files(files, seed=1), shard=(3, rank)),
        lambda files, rank: (
            Dataset.from_tensor_slices(files).shard(3, rank).interleave(rs.TextLineDataset).repeat()
        ),
        lambda files, rank: Dataset.from_source(files, shard=(3, rank)).flat_map(rs.TextLineDataset),
        lambda files, rank: Dataset.range(2).shard(3, rank).repeat(),
    ],
)
def test_an_empty_shard_in_a_mixture_is_an_error(write, corpus):
    files = [write("a\n" * 50, f"{number}.txt") for number in range(2)]

    def mixed(rank):
        mixture = Dataset.sample_from_datasets(
            [Dataset.range(9).map(abs).repeat(), corpus(files, rank)], seed=1
        )
        return list(placed(mixture.ignore_errors().take(30)))

    assert len(mixed(1)) == 30
    with pytest.raises(Refused, match=r"shard 2 of 3 at test_shards.py:\d+ is empty"):
        mixed(2)


def inner(rank):
    return Dataset.range(5).interleave(lambda x: run_of(x).shard(2, rank), 2)


@pytest.mark.parametrize(
    "build",
    [
        inner,
        lambda rank: inner(rank).shuffle(7, 1).repeat(2),
        lambda rank: inner(rank).cache().repeat(2),
        lambda rank: Dataset.range(3).concatenate(inner(rank)),
        lambda rank: Dataset.range(4).interleave(lambda x: Dataset.range(80).shard(8, 4 * rank + x), 3),
    ],
)
def test_ranks_draw_apart_after_an_inner_shard_wherever_they_resume(build):
    def noisy(rank, chunk=0, calls=None):
        return placed(build(rank).random_map(lambda _, rng: rng.random(), 1, calls), chunk=chunk)

    whole = list(noisy(1))
    assert set(whole[3:]).isdisjoint(noisy(0)) and list(noisy(1, 2, 2)) == whole
    for count in 1, 4, len(whole) - 5:
        with iter(noisy(1, 3)) as iterator, noisy(1).make_initializable_iterator() as resumed:
            first = items(iterator, count)
            resumed.load_state_dict(json.loads(json.dumps(iterator.state_dict())))
            assert first + list(resumed) == whole


@pytest.mark.parametrize("between", [lambda batches: batches, lambda batches: batches.map(lambda x: x + 0)])
def test_undoing_a_batch_of_random_values_decides_nothing(between):
    rows = between(Dataset.range(40).random_map(lambda x, rng: x + rng.random()).batch(8)).unbatch()
    for parts in [rows.shard(2, 0), rows.shard(2, 1)], [rows.take(10), rows.skip(10)]:
        assert sorted(int(x) for part in parts for x in placed(part)) == list(range(40))


class Rows:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        rows = list(range(40))
        if self.shuffle:
            random.shuffle(rows)
        yield from rows


def augmented():
    rng = np.random.default_rng()
    for x in range(40):
        np.random.shuffle(tokens := [x, x])
        yield rng.permutation(tokens)[0] + random.random() / 2


def in_order_unless(shuffle):
    if not shuffle:
        return range(40)
    return np.random.permutation(40)


def shuffled_run(x):
    return Dataset.from_tensor_slices(10 * x + np.random.permutation(10))


@pytest.fixture
def fresh_script(monkeypatch):
    monkeypatch.setattr(unseeded_draws, "seeded_libraries", set)
    monkeypatch.setattr(unseeded_draws, "_mentions_seed", bool)


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.from_generator(Rows(True).__iter__),
        Dataset.from_generator(in_order_unless, args=[True]).batch(2),
        Dataset.from_generator(lambda: np.random.default_rng().permutation(40)),
        Dataset.from_generator(lambda: torch.randperm(40)),
        Dataset.range(40).filter(lambda x: x < 5 or random.random() < 0.5),
        Dataset.range(4).interleave(lambda x: shuffled_run(x)),
    ],
)
def test_a_shard_after_a_function_that_shuffles_or_chooses_is_refused(dataset, fresh_script):
    with pytest.raises(Refused, match="has no seed"):
        iter(placed(dataset.shard(2, 0)))
    assert list(placed(dataset.shard(1, 0)))


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.from_generator(Rows(False).__iter__),
        Dataset.from_generator(in_order_unless, args=[False]),
        Dataset.from_generator(augmented),
        Dataset.range(40).filter(lambda _, dropped=0: not (dropped and random.random() < dropped)),
        Dataset.from_generator(lambda: np.random.default_rng(0).permutation(40)),
        Dataset.from_generator(lambda: torch.randperm(40, generator=torch.Generator().manual_seed(0))),
    ],
)
def test_other_functions_may_be_sharded(dataset, fresh_script):
    assert sorted(int(x) for rank in range(2) for x in placed(dataset.shard(2, rank))) == list(range(40))


@pytest.mark.parametrize(
    ("library", "build"),
    [
        (random, lambda: Dataset.from_generator(Rows(True).__iter__)),
        (np.random, lambda: Dataset.range(4).flat_map(shuffled_run)),
    ],
)
def test_so_may_those_of_a_script_that_every_rank_seeds_alike(library, build):
    found = []
    for rank in range(2):
        library.seed(1)
        found += placed(build().shard(2, rank))
    assert sorted(found) == list(range(40))


def fetched(timeouts):
    def fetch(x):
        if x in timeouts:
            raise TimeoutError(x)
        return x + 0 // (x - 11)  # a record that is bad on every rank

    return Dataset.range(60).map(fetch)


@pytest.mark.parametrize(
    "sharded",
    [
        lambda rows, rank: rows.shard(3, rank).ignore_errors(),
        lambda rows, rank: rows.ignore_errors().prefetch(2).map(int).shard(3, rank),
        lambda rows, rank: Dataset.range(1).flat_map(lambda _: rows.ignore_errors().shard(3, rank)),
    ],
)
def test_an_error_that_one_rank_meets_costs_at_most_its_element(sharded):
    timeouts = {0, 4, 5, 6, 30, 59}
    for rank in range(3):
        expected = [x for x in placed(sharded(fetched(()), rank)) if x not in timeouts]
        for chunk, taken in (1, 1), (2, 2), (5, 9), (0, 1), (0, 2), (0, 10):
            iterator = iter(placed(sharded(fetched(timeouts), rank), chunk=chunk))
            first = items(iterator, taken)
            # The calls that are not replayed fail as before, and the others no longer would.
            later = {x for x in timeouts if x > first[-1]}
            resumed = placed(sharded(fetched(later), rank)).make_initializable_iterator()
            resumed.load_state_dict(json.loads(json.dumps(iterator.state_dict())))
            assert first + list(resumed) == first + list(iterator) == expected


def test_so_it_does_on_actors(ray_running):
    assert list(fetched({2}).ignore_errors().shard(2, 1).take(3)) == [1, 3, 5]


@pytest.mark.parametrize("between", [Dataset.ignore_errors, lambda rows: rows])
def test_the_run_ends_where_such_an_errors_turn_cannot_be_told(between):
    with pytest.raises((TimeoutError, ConnectionError)) as raised:
        list(placed(between(fetched({4})).shuffle(5, 1).shard(2, 0).ignore_errors()))
    assert "shard before Map(fetch)" in "".join(raised.value.__notes__)
