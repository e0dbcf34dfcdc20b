"""A resume, a recovery and a `skip` call a map only for elements that will be delivered."""

import itertools
import json
import os
import random
import signal

import numpy as np
import pytest
from helpers import items, note, notes, placed, plain
from hypothesis import example, given, settings
from hypothesis import strategies as st

import raydata_stats as rs
from raydata_stats.plan import preparing

calls = []


def counted(n):
    calls.append(n)
    return n


def flawed(n):
    if counted(n) % 97 == 13:
        raise ValueError(n)
    return n


def numbers(count, function=counted, shard=(1, 0)):
    """Of a length that is not known."""
    return rs.Dataset.range(count).shard(*shard).filter(lambda _: True).map(function)


def resumed(dataset, state):
    iterator = dataset.make_initializable_iterator()
    iterator.load_state_dict(json.loads(json.dumps(state)))
    return iterator


def state_after(dataset, count):
    with iter(dataset) as iterator:
        items(iterator, count)
        return iterator.state_dict(), items(iterator, 300)


def mixture(shard=(1, 0)):
    corpora = [numbers(900, shard=shard), numbers(3000, shard=shard).repeat(), numbers(50_000, shard=shard)]
    return rs.Dataset.sample_from_datasets(corpora, seed=1).shuffle(500, seed=1).batch(10)


def with_a_rare_bucket():
    rows = numbers(2000).map(lambda n: np.full(9 if n == 3 else 1, n))
    return rows.bucket_by_sequence_length(len, [5], [8, 8])


# The pipeline, how many elements the loop has taken, and how many calls may come before its next.
CASES = {
    "shuffle": (lambda: numbers(60_000).shuffle(2000, seed=1), 30_000, 2020),
    "batch": (lambda: numbers(60_000).batch(10), 4000, 20),
    "mixture": (mixture, 3000, 600),
    "shuffled batches": (lambda: numbers(60_000).shuffle(99).batch(4).shuffle(200).repeat(), 9000, 950),
    "end of a shuffle": (lambda: numbers(9000).shuffle(3000), 8500, 520),
    "errors dropped first": (lambda: numbers(30_000, flawed).ignore_errors().shuffle(500), 9000, 530),
    "errors dropped last": (lambda: numbers(30_000, flawed).shuffle(500).batch(5).ignore_errors(), 2000, 530),
    "a rare bucket": (with_a_rare_bucket, 150, 300),
    "pack": (lambda: numbers(2000).map(lambda n: [n] * (n % 9)).pack(16).batch(2), 150, 300),
}


@pytest.mark.parametrize("name", CASES)
def test_a_resume_calls_only_for_what_it_holds(name):
    make, taken, most = CASES[name]
    dataset = placed(make())
    state, rest = state_after(dataset, taken)
    calls.clear()
    with resumed(dataset, state) as iterator:
        first = items(iterator, 1)
        assert len(calls) <= most
        assert first + items(iterator, 299) == rest


def test_another_ranks_state_is_resumed_without_redoing_the_run():
    state, _ = state_after(placed(mixture((2, 0))), 3000)
    _, rest = state_after(placed(mixture((2, 1))), 3000)
    calls.clear()
    with resumed(placed(mixture((2, 1))), state) as iterator:
        first = items(iterator, 1)
        assert len(calls) <= 700
        assert first + items(iterator, 299) == rest


@pytest.mark.parametrize(("threads", "rank"), [(None, 0), (None, 1), (2, 1)])
def test_maps_in_inner_datasets_are_not_called_for_what_was_delivered(threads, rank):
    def inner(n):
        return rs.Dataset.range(10_000 * n, 10_000 * n + 2000 + 300 * n).map(counted)

    def make(index):
        return placed(rs.Dataset.range(10).shard(2, index).interleave(inner, 3, 2, threads).batch(10))

    state, _ = state_after(make(0), 900)
    expected = items(iter(make(rank)))
    calls.clear()
    assert items(resumed(make(rank), state)) == expected[900:]
    assert not set(calls) & set(np.ravel(expected[:900]).tolist())


@pytest.mark.parametrize("seed", range(3))
def test_the_input_between_the_rows_of_a_rare_bucket_is_not_read_again(seed, monkeypatch):
    monkeypatch.setattr(preparing, "_LEAST_GAP", 50)
    rare = {3, *random.Random(seed).sample(range(2000), 5 * seed)}
    rows = rs.Dataset.range(3000).map(flawed).filter(lambda n: n % 11).shuffle(2, 1, False).ignore_errors()
    buckets = rows.bucket_by_sequence_length(lambda n: n in rare, [1], [7, 20], no_padding=True)
    dataset = placed(buckets, chunk=8)
    expected, (state, _) = items(iter(dataset)), state_after(dataset, 100)
    for taken in range(100, len(expected), 140):
        calls.clear()
        with resumed(dataset, state) as iterator:
            first = items(iterator, 1)
            assert len(calls) < 250 + 100 * len(rare)
            assert first + items(iterator, 139) == expected[taken : taken + 140]
            state = iterator.state_dict()


def test_a_recovery_calls_only_for_what_it_holds(tmp_path, ray_running):
    def noted(n):
        if n % 10 == 0:
            note(tmp_path / "calls", os.getpid())
        return n

    dataset = placed(rs.Dataset.range(12_000).map(noted).shuffle(1000, seed=1), "fused", chunk=50)
    with iter(dataset) as iterator:
        got = items(iterator, 9000)
        os.kill(int(notes(tmp_path / "calls")[-1]), signal.SIGKILL)
        got += items(iterator)
    assert len(set(notes(tmp_path / "calls"))) == 2 and len(notes(tmp_path / "calls")) < 1200 + 170
    assert got == list(placed(rs.Dataset.range(12_000).shuffle(1000, seed=1)))


@pytest.mark.parametrize(
    "make", [lambda d: d, lambda d: d.batch(3).prefetch(2), lambda d: d.shuffle(50, seed=1).repeat(2)]
)
def test_skip_spares_the_calls_of_a_map(make):
    expected = list(map(plain, placed(make(rs.Dataset.range(900)))))[280:]
    calls.clear()
    got = list(map(plain, placed(make(rs.Dataset.range(900).map(counted)).skip(280))))
    assert got == expected
    assert sorted(calls) == sorted(np.ravel(expected).tolist())


def test_before_ignore_errors_a_skip_still_counts_only_what_worked():
    good = [n for n in range(300) if n % 97 != 13]
    mapped = rs.Dataset.range(300).map(flawed)
    assert list(placed(mapped.skip(150).ignore_errors())) == good[150:]
    assert list(placed(mapped.ignore_errors().skip(150))) == good[150:]


def total(parts):
    if sum(parts) % 41 == 7:
        raise ValueError(parts)
    return sum(parts) % 1009


def random_pipeline(rng, shard, depth, errors):
    """Any stage raises if it is given the None that stands for a spared call."""
    if not depth:
        source = rs.Dataset.range(rng.randrange(300)).shard(*shard)
        return (source.filter(lambda _: True) if rng.random() < 0.5 else source).map(counted)
    data, n = random_pipeline(rng, shard, depth - 1, errors), rng.randrange(1, 6)

    def inner(x):
        made = rs.Dataset.range(x, x + x % 9).map(flawed if errors else counted)
        return [made, made.take(5), made.prefetch(1), made.ignore_errors() if errors else made.repeat(2)][
            x % 4
        ]

    stages = [
        lambda: data.take(40).interleave(inner, n, 1 + n % 2, num_parallel_calls=rng.choice([None, 2])),
        lambda: data.map(flawed if errors else counted, num_parallel_calls=rng.choice([None, 2])),
        lambda: data.shuffle(n**3, seed=n),
        lambda: data.shuffle(n**2, seed=n),
        lambda: data.batch(n, collate_fn=total if errors else sum),
        lambda: data.apply(rs.map_and_batch(flawed if errors else counted, n)).map(lambda b: int(b.sum())),
        lambda: data.ignore_errors() if errors else data.prefetch(n),
        lambda: data.repeat(3),
        lambda: data.shard(n, n // 2) if errors else data.take(n * 40),
        lambda: data.filter(lambda x: x % 7 != n),
        lambda: (data.take_while(lambda x: x >= 0) if errors else data).skip(n * n),
        lambda: data.enumerate().map(lambda i, x: i + x),
        lambda: data.concatenate(random_pipeline(rng, shard, depth // 2, errors)),
        lambda: rs.Dataset.sample_from_datasets(
            [data, random_pipeline(rng, shard, depth // 2, errors)], [1, n], n, stop_on_empty_dataset=n == 4
        ),
    ]
    return rng.choice(stages)()


@settings(max_examples=45)
@example(seed=1252, chunk=0, other_rank=False)  # a failure in a later pass of an input that had run out
@example(seed=6521, chunk=40, other_rank=False)  # a failure among the elements that a shard drops
@given(seed=st.integers(0, 10**6), chunk=st.sampled_from([0, 0, 3, 40]), other_rank=st.booleans())
def test_random_pipelines_give_the_unbroken_run(seed, chunk, other_rank):
    def make(rank):
        shard = (2, rank) if other_rank else (1, 0)
        return placed(random_pipeline(random.Random(seed), shard, 5, not other_rank), chunk=chunk)

    expected, rng = items(iter(make(1))), random.Random(seed)
    assert None not in expected
    stops = sorted(rng.randrange(len(expected) + 1) for _ in range(3))
    with iter(make(0)) as iterator:
        if len(items(iterator, stops[0])) < stops[0]:
            return
        state = iterator.state_dict()
    for start, stop in itertools.pairwise([*stops, len(expected) + 1]):
        with resumed(make(1), state) as iterator:
            assert items(iterator, stop - start) == expected[start:stop]
            state = iterator.state_dict()
