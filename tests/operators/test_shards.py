"""Ranks together get every element once, and draw different numbers."""

import json

import pytest
from helpers import items, placed

import raydata_stats as rs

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
