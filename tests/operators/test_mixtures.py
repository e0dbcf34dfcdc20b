"""Mixing by size, and packing by best fit."""

import json

import numpy as np
import pytest
from helpers import items, placed

import raydata_stats as rs


def documents(lengths, first=1):
    return rs.Dataset.from_source([[first + number] * int(length) for number, length in enumerate(lengths)])


def log_normal(count, mean=6.0, seed=0):
    return np.random.default_rng(seed).lognormal(mean, 1.0, count).astype(int).clip(1, 2048)


def check_resumes(dataset, every):
    whole = items(iter(placed(dataset)))
    for chunk in (0, 3):
        iterator = iter(placed(dataset, chunk=chunk))
        for taken in range(0, len(whole), every):
            resumed = placed(dataset).make_initializable_iterator()
            resumed.load_state_dict(json.loads(json.dumps(iterator.state_dict())))
            assert items(resumed) == whole[taken:]
            items(iterator, every)


def test_best_fit_pads_little_and_keeps_each_sequence_whole():
    lengths = log_normal(3000)
    rows = list(placed(documents(lengths).pack(2048, split=False, open_rows=128)))
    tokens = np.stack([row["tokens"] for row in rows])
    assert (tokens == 0).mean() < 0.017
    assert np.bincount(tokens.ravel())[1:].tolist() == lengths.tolist()
    assert sum(row["segment_ids"].max() for row in rows) == len(lengths)


def test_a_sequence_goes_into_the_row_that_it_leaves_fullest():
    packed = documents([3, 4, 2, 5, 1]).pack(6, split=False, open_rows=2)
    assert [row["tokens"].tolist() for row in placed(packed)] == [
        [2, 2, 2, 2, 3, 3],
        [4, 4, 4, 4, 4, 5],
        [1, 1, 1, 0, 0, 0],
    ]


def test_a_row_that_nothing_fits_does_not_wait_for_ever():
    rows = list(placed(documents([6] + [9] * 100).pack(10, split=False, open_rows=2)))
    assert [row["tokens"][0] for row in rows].index(1) < 20


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_best_fit_resumes_anywhere(drop_remainder):
    lengths = np.random.default_rng(0).integers(0, 13, 60)  # some are empty, and some too long
    check_resumes(documents(lengths).pack(11, None, drop_remainder, split=False, open_rows=4), 1)


def test_open_rows_are_for_whole_sequences():
    with pytest.raises(rs.errors.InvalidArgumentError, match="split=False"):
        documents([1]).pack(4, open_rows=2)


@pytest.mark.parametrize("placement", ["local", "actors"])
def test_weights_hold_by_size(placement):
    corpora = [documents(log_normal(300, 3 + i, i), 1000 * i).repeat() for i in range(3)]
    mixed = rs.Dataset.sample_from_datasets(corpora, [6, 3, 1], size_func=len).take(3000)
    sizes = np.zeros(3)
    for document in placed(mixed, placement):
        sizes[document[0] // 1000] += len(document)
    assert sizes / sizes.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.01)


def test_a_mixture_by_size_resumes_past_errors_and_ends():
    def size(n):
        return {7: -1, 9: "nine"}.get(n, 12 // (n % 11))

    failing = rs.Dataset.range(100, 110).map(lambda n: n + 0 // (n - 104))
    mixed = rs.Dataset.sample_from_datasets([rs.Dataset.range(30), failing], size_func=size)
    found = items(iter(placed(mixed)))
    kept = [n for n in [*range(30), *range(100, 110)] if n % 11 and n not in (7, 9, 104)]
    assert sorted(n for n in found if isinstance(n, int)) == kept
    assert len(found) == 40
    check_resumes(mixed, 3)


def test_a_refusal_counts_the_ranks_of_a_mixture_once():
    def mixed(count):
        corpora = [rs.Dataset.range(40).scan(0, lambda s, n: (s, n)).shard(count, 0) for _ in range(3)]
        return placed(rs.Dataset.sample_from_datasets(corpora, seed=0))

    next(iterator := iter(mixed(2)))
    with pytest.raises(rs.errors.InvalidArgumentError, match="saved on 2 ranks, and now there are 4"):
        mixed(4).make_initializable_iterator().load_state_dict(iterator.state_dict())


def test_tokens_count_when_their_row_is_delivered():
    documents = rs.Dataset.range(200).map(lambda n: np.full(1 + n % 30, n))
    stats = rs.StatsAggregator(in_process=True)
    with iter(
        placed(documents.pack(16).shuffle(50, seed=1).filter(lambda row: row["tokens"][0] % 3))
    ) as rows:
        stats.subscribe(rows)
        taken = [next(rows) for _ in range(20)]
        (source,) = stats.diagnose().sources
    assert source.tokens == 20 * 16
    assert 0 <= sum(len(set(row["tokens"])) for row in taken) - source.elements <= 20
