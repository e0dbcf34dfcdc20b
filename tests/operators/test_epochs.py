"""What differs from one epoch to the next, and what lasts."""

import functools
import itertools
import operator
import os

import numpy as np
import pytest
from helpers import note, notes, placed

import raydata_stats as rs


class Loaded:
    def __init__(self, log):
        note(log)

    def __call__(self, x):
        return x


@pytest.mark.parametrize("calls", [None, 2])
def test_three_epochs_reshuffle_augment_afresh_and_cache_and_load_once(placement, calls, tmp_path):
    dataset = rs.Dataset.range(40).map(lambda x: note(tmp_path / "decoded") or x).cache().shuffle(40, seed=1)
    dataset = dataset.map(functools.partial(Loaded, tmp_path / "loaded"), calls)
    dataset = placed(dataset.random_map(lambda x, rng: (x, rng.random()), seed=2).prefetch(1), placement)
    epochs = [list(dataset) for _ in range(3)]
    assert len({tuple(x for x, _ in epoch) for epoch in epochs}) == 3
    assert len({noise for epoch in epochs for _, noise in epoch}) == 120
    assert len(notes(tmp_path / "decoded")) == 40
    assert 1 <= len(notes(tmp_path / "loaded")) <= (calls or 1)
    assert list(dataset.make_one_shot_iterator(epoch=1)) == epochs[1]
    assert list(dataset) == epochs[2]


def test_a_second_epoch_starts_no_new_actor(ray_running):
    dataset = rs.Dataset.from_generator(lambda: [os.getpid()]).map(lambda pid: (pid, os.getpid()))
    assert list(dataset) == list(dataset)


@pytest.mark.parametrize("seed", [None, 5])
def test_a_shuffle_told_not_to_reshuffle(placement, seed):
    dataset = placed(
        rs.Dataset.range(30).shuffle(10, seed, reshuffle_each_iteration=False).repeat(2), placement
    )
    first = list(dataset)
    assert first[:30] == first[30:] != list(range(30))
    assert list(dataset) == first


def test_random_map_repeats_under_any_parallelism(ray_running):
    def noisy(**parallelism):
        return list(rs.Dataset.range(200).random_map(lambda _, rng: rng.random(), seed=3, **parallelism))

    assert noisy() == noisy(num_parallel_calls=2) == noisy(num_parallel_calls=3, workers="threads")


def test_a_cache_that_was_only_read_ahead_is_not_complete(stats, placement):
    cached = rs.Dataset.range(5).apply(rs.latency_stats("made")).cache()
    dataset = placed(cached.prefetch(9).apply(rs.set_stats_aggregator(stats)), placement)
    with iter(dataset) as iterator:
        assert [next(iterator) for _ in range(5)] == list(range(5))
    for _ in range(2):
        assert list(dataset) == list(range(5))
    assert stats.snapshot().histograms["made"].count == 10


def test_a_file_cache_serves_another_dataset_and_is_never_half_valid(placement, tmp_path):
    def cached(offset, verify=True):
        numbers = rs.Dataset.range(50).map(lambda x: x + offset)
        return placed(numbers.cache(tmp_path / "cache", verify=verify), placement)

    with iter(cached(100)) as abandoned:
        next(abandoned)
    assert not (tmp_path / "cache").exists()
    assert list(cached(0)) == list(cached(0)) == list(cached(200, verify=False)) == list(range(50))


def test_a_killed_cache_writer_leaves_nothing_valid(ray_running, tmp_path):
    def dies_once(x):
        if x == 30 and not notes(tmp_path / "died"):
            note(tmp_path / "died")
            os._exit(1)
        return x

    dataset = placed(rs.Dataset.range(50).map(dies_once).cache(tmp_path / "cache"), "fused")
    assert [list(dataset) for _ in range(3)] == [list(range(50))] * 3


def test_a_file_that_is_not_a_cache_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("precious")
    with pytest.raises(rs.errors.DataLossError, match="not a cache"):
        list(placed(rs.Dataset.range(3).cache(tmp_path / "notes")))
    assert (tmp_path / "notes").read_text() == "precious"


@pytest.mark.parametrize("wrap", [lambda once: once, lambda once: map(abs, once)])
@pytest.mark.parametrize("make", [lambda: iter(range(3)), lambda: (x for x in range(3))])
def test_a_used_up_generator_is_an_error(make, wrap):
    once = make()
    dataset = placed(rs.Dataset.from_generator(lambda: wrap(once)).ignore_errors())
    assert list(dataset) == [0, 1, 2]
    with pytest.raises(rs.errors.FailedPreconditionError, match="used up"):
        list(dataset)
    assert list(placed(rs.Dataset.from_generator(list).repeat())) == []


def shuffled(shard=None):
    return placed(rs.Dataset.from_source(range(100), shuffle=True, seed=1, shard=shard))


def order(batches):
    return [x for batch in batches for x in batch.tolist()]


def test_a_dataset_that_is_derived_in_each_epoch_goes_on_counting():
    built_once = shuffled().batch(10)
    expected = [order(built_once) for _ in range(4)]
    assert len(set(map(tuple, expected))) == 4
    dataset = shuffled()
    assert [order(dataset.batch(10)) for _ in range(3)] + [order(dataset.batch(10))] == expected
    dataset = shuffled()
    assert [order(dataset.batch(10 + epoch)) for epoch in range(4)] == expected


def test_so_does_one_that_is_shuffled_inside_and_one_that_was_resumed():
    dataset = placed(rs.Dataset.range(1).flat_map(lambda _: rs.Dataset.range(50).shuffle(50, 1)))
    assert order(dataset.batch(5)) != order(dataset.batch(5))
    dataset, state = shuffled(), shuffled().batch(10).make_one_shot_iterator(4).state_dict()
    dataset.batch(10).make_initializable_iterator().load_state_dict(state)
    assert order(dataset.batch(10)) == order(shuffled().batch(10).make_one_shot_iterator(5))


def test_datasets_that_are_derived_side_by_side_stay_aligned():
    dataset = shuffled()
    for _ in range(3):
        assert all(x == -y for x, y in zip(*[dataset.map(f) for f in (abs, operator.neg)], strict=True))


@pytest.mark.parametrize(
    "look",
    [
        lambda rows, batches: next(iter(batches)),
        lambda rows, batches: [next(iter(batches)) for _ in range(2)],
        lambda rows, batches: (iterator := iter(batches), next(iterator)),
        lambda rows, batches: iter(batches).close(),
        lambda rows, batches: next(iter(batches.to_torch())),
        lambda rows, batches: next(iter(rows.batch(10))),
        lambda rows, batches: (list(batches.take(3)), list(rows)),
    ],
)
@pytest.mark.parametrize("derived_again", [False, True])
def test_a_rank_that_looks_at_a_batch_stays_in_step(look, derived_again):
    ranks = [(rows := shuffled((2, rank)), rows.batch(10)) for rank in range(2)]
    orders = []
    for _ in range(3):
        kept = look(*ranks[0])  # noqa: F841
        orders.append(
            [x for rows, batches in ranks for x in order(rows.batch(10) if derived_again else batches)]
        )
        assert sorted(orders[-1]) == list(range(100))
    assert orders[0] != orders[1] != orders[2]


@pytest.mark.parametrize("shard", [None, (2, 0)])
def test_passes_that_are_cut_short_still_differ(shard):
    batches = shuffled(shard).batch(10)
    assert len({tuple(order(itertools.islice(batches, 2))) for _ in range(4)}) == 4
    assert len({tuple(next(iter(batches))) for _ in range(12)}) >= (8 if shard else 12)
    whole = shuffled(shard).batch(100)
    assert len({tuple(next(iter(whole))) for _ in range(4)}) == 4


def test_shards_that_one_line_derives_in_turn_share_each_epochs_order():
    shuffled = rs.Dataset.range(20).shuffle(20, seed=1)
    epochs = [[x for rank in range(2) for x in placed(shuffled.shard(2, rank))] for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("pick", [lambda key: lambda row: row[key], operator.itemgetter])
def test_columns_that_one_helper_derives_stay_aligned(pick):
    rows = shuffled().map(lambda x: {"x": x, "y": -x})

    def column(key):
        return np.array(list(rows.map(pick(key))))

    epochs = [(column("x"), column("y")) for _ in range(20)]
    assert all((x == -y).all() for x, y in epochs)
    assert len({tuple(x) for x, _ in epochs}) == 20


def test_a_function_that_changes_with_the_epoch_does_not_start_the_count_again():
    rows = shuffled()
    assert len({tuple(rows.map(lambda x, name=f"epoch {epoch}": x)) for epoch in range(3)}) == 3
