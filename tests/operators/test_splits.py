"""`take` and `skip` split only data whose order is the same on both sides, in every epoch."""

import pytest
from helpers import placed

import raydata_stats as rs
from raydata_stats.api import splits

Dataset, Refused = rs.Dataset, rs.errors.InvalidArgumentError


@pytest.fixture(autouse=True)
def as_in_a_new_script():
    splits._sides.clear()


def shuffled(seed=1, **arguments):
    return Dataset.range(100).shuffle(100, seed, **arguments)


def fixed(seed=None):
    return shuffled(seed, reshuffle_each_iteration=False)


def three_ways(dataset):
    return dataset.take(10), dataset.skip(10).take(10), dataset.skip(20)


@pytest.mark.parametrize(
    "split",
    [
        lambda: three_ways(shuffled()),
        lambda: three_ways(shuffled().map(abs).apply(rs.latency_stats("t")).batch(2)),
        lambda: three_ways(shuffled().cache()),
        lambda: three_ways(Dataset.from_source(range(100), shuffle=True)),
        lambda: three_ways(Dataset.sample_from_datasets([Dataset.range(50), Dataset.range(50, 99)], seed=1)),
        lambda: three_ways(Dataset.range(100).random_map(lambda x, rng: rng.random(), 1).filter(round)),
        lambda: (shuffled().skip(10), shuffled().map(abs).take(10)),
        lambda: (list(placed(shuffled().take(10))), shuffled().skip(10)),
        lambda: ((dataset := shuffled()).take(10), dataset.skip(15)),
    ],
)
def test_splitting_what_is_reshuffled_is_refused(split):
    with pytest.raises(Refused, match=r"test_splits.py:\d+.*reshuffle_each_iteration=False"):
        split()


def test_an_unseeded_order_that_is_built_twice_is_refused():
    list(placed(fixed().take(20)))
    with pytest.raises(Refused, match=r"built twice.*Give it a seed"):
        fixed().skip(20)


def test_a_shuffle_inside_an_interleave_is_refused_when_it_runs():
    dataset = Dataset.range(0, 100, 50).flat_map(lambda x: Dataset.range(x, x + 50).shuffle(50, 1))
    _, rest = dataset.take(20), dataset.skip(20)
    with pytest.raises(Refused, match="inside an interleave or flat_map"):
        next(iter(placed(rest.ignore_errors())))


@pytest.mark.parametrize(
    "split",
    [
        lambda: three_ways(fixed()),
        lambda: three_ways(fixed(1).cache()),
        lambda: (fixed(1).take(20), fixed(1).skip(20)),
        lambda: [part.shuffle(9) for part in three_ways(Dataset.range(100))],
        lambda: three_ways(Dataset.range(0, 100, 50).flat_map(lambda x: Dataset.range(x, x + 50))),
    ],
)
def test_a_fixed_order_splits_alike_in_each_epoch_and_each_time_it_is_built(split):
    for parts in split(), split():
        first, second = ([sorted(placed(part)) for part in parts] for _ in range(2))
        assert first == second and sorted(x for part in first for x in part) == list(range(100))


def test_cuts_that_are_no_split():
    dataset = shuffled()
    assert len(list(placed(dataset.take(1)))) == 1
    assert len(dataset.skip(30)) == 70
    assert [len(part) for part in (dataset.take(5), dataset.take(6), dataset.skip(3).take(5))] == [5, 6, 5]
    assert len(three_ways(shuffled().repeat())[0]) == 10


def test_cuts_of_other_data_that_the_same_lines_built_are_no_split():
    def build(first):
        return Dataset.from_tensor_slices(list(range(first, first + 50))).shuffle(10, seed=0)

    few, rest = build(0).take(5), build(100).skip(5)
    assert (len(few), len(rest)) == (5, 45)
    with pytest.raises(Refused, match="both sides"):
        build(0).skip(5)
