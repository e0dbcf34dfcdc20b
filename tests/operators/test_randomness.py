"""Ranks, workers and epochs draw different numbers, and a seeded script draws the same ones again."""

import json
import random
import warnings

import numpy as np
import pytest
import torch
from helpers import placed

import raydata_stats as rs
from raydata_stats.driver.script_seed import next_script_seed
from raydata_stats.engine.global_rng import CallSeeder


def noise(dataset, seed=0):
    return dataset.random_map(lambda _, rng: rng.random(), seed)


def as_released(epoch, count):
    return [np.random.default_rng([0, 1, epoch, position]).random() for position in range(count)]


@pytest.mark.parametrize(
    "build",
    [
        lambda files, rank: noise(rs.Dataset.from_source(range(12), shard=(4, rank))),
        lambda files, rank: noise(rs.Dataset.range(12).shard(4, rank).batch(1).prefetch(1)),
        lambda files, rank: noise(rs.Dataset.range(12).shard(2, rank // 2).shard(2, rank % 2)),
        lambda files, rank: noise(rs.Dataset.range(12)).shard(4, rank),
        lambda files, rank: noise(
            rs.Dataset.zip(rs.Dataset.range(9), rs.Dataset.range(12).shard(4, rank)).map(max)
        ),
        lambda files, rank: rs.Dataset.range(4).shard(4, rank).flat_map(lambda _: noise(rs.Dataset.range(3))),
        lambda files, rank: noise(rs.TextLineDataset(files, shard=(4, rank))),
        lambda files, rank: noise(rs.TextLineDataset(files[:2], shard=(4, rank))).repeat(2).take(3),
        lambda files, rank: noise(rs.TextLineDataset(files, num_parallel_reads=2, shard=(4, rank))),
        lambda files, rank: noise(rs.TextLineDataset(rs.Dataset.from_tensor_slices(files), shard=(4, rank))),
    ],
)
def test_ranks_draw_different_numbers_and_each_repeats_its_own(write, build):
    files = [write("a\nb\nc\n", f"{number}.txt") for number in range(4)]
    draws = [list(placed(build(files, rank))) for rank in range(4)]
    every = [number for own in draws for number in own]
    assert len(set(every)) == len(every) >= 10
    assert list(placed(build(files, 1))) == draws[1]


def test_a_single_shard_is_no_shard():
    assert list(placed(noise(rs.Dataset.range(5).shard(1, 0)))) == as_released(0, 5)


def test_a_run_from_a_checkpoint_of_format_1_keeps_its_numbers_until_it_ends():
    dataset = placed(noise(rs.Dataset.from_source(range(12), shard=(2, 1))))
    state = {
        "raydata_stats_checkpoint": 1,
        "pipeline": iter(dataset).state_dict()["pipeline"],
        "seed": 1,
        "epoch": 3,
        "facts": {},
        "position": [1, None, 1, False],
    }
    found = []
    for _ in range(5):
        with dataset.make_initializable_iterator() as iterator:
            iterator.load_state_dict(state)
            found.append(next(iterator))
            state = json.loads(json.dumps(iterator.state_dict()))
    assert found == as_released(3, 6)[1:]
    assert set(dataset).isdisjoint(as_released(4, 6))


SEEDS = {"random": random.seed, "numpy": np.random.seed, "torch": torch.manual_seed}


def draws():
    return random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()


@pytest.fixture(autouse=True)
def unseeded():
    """As in a new process."""
    random.seed()
    np.random.set_bit_generator(np.random.MT19937())
    torch.manual_seed(2**63 + random.getrandbits(32))


def seeds_when_loaded():
    """Stands for a function whose module seeds on import."""

    class Function:
        def __getstate__(self):
            return True

        def __setstate__(self, _):
            random.seed(0)
            np.random.seed(0)

        def __call__(self, _):
            return random.random(), np.random.random()

    return Function()


@pytest.mark.parametrize("calls", [None, 2])
def test_workers_epochs_and_ranks_differ_and_a_seeded_script_repeats(ray_running, calls):
    def script(seed, rank=0):
        np.random.seed(seed)
        numbers = rs.Dataset.from_source(range(1400), shard=(2, rank))
        dataset = placed(numbers.map(seeds_when_loaded(), calls), "fused")
        return [*dataset, *dataset, *dataset.take(700)]  # the last counts its epochs from 0 again

    first = script(1)
    assert script(1) == first
    every = np.ravel([first, script(1, rank=1), script(2)])
    assert len(set(every)) == len(every) == 3 * 3 * 700 * 2


def test_a_generator_that_is_fused_with_a_shard_draws_alike_on_every_rank(ray_running):
    def share(rank):
        random.seed(0)
        numbers = rs.Dataset.from_generator(lambda: random.sample(range(50), 50))
        return list(placed(numbers.shard(2, rank), "fused"))

    assert sorted(share(0) + share(1)) == list(range(50))


def test_a_workers_numbers_do_not_depend_on_how_tasks_are_cut():
    def work(sizes, function):
        seeder, found = CallSeeder(), []
        for size in sizes:
            seeder.begin("key", len(found))
            found += map(seeder.seeded(function, len(found)), range(len(found), len(found) + size))
        return found

    always = work([400], lambda _: draws())
    assert always == work([1, 4, 300, 95], lambda _: draws())
    assert len(set(np.ravel(always))) == 1200

    def late(x):
        return draws() if x >= 300 else None

    assert work([300, 10, 90], late)[310:] == always[310:]


def test_a_function_that_draws_nothing_is_soon_called_as_it_is():
    seeder = CallSeeder()
    seeder.begin("key", 0)
    list(map(seeder.seeded(abs, 0), range(300)))
    seeder.begin("key", 300)
    assert seeder.seeded(abs, 300) is abs


@pytest.mark.parametrize("library", SEEDS)
def test_seeding_any_one_library_fixes_the_seed_of_each_run(library):
    def seeds(seed):
        random.seed()
        SEEDS[library](seed)
        return [next_script_seed() for _ in range(3)]

    assert seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1)}) == 6


@pytest.mark.parametrize("drawn", [0, 1, 311, 312, 313])
@pytest.mark.parametrize(
    ("library", "draw"),
    [
        ("random", lambda: random.gauss(0, 1)),
        ("numpy", np.random.normal),
        ("torch", lambda: torch.randn(1, dtype=torch.float64).item()),
    ],
)
def test_the_scripts_own_numbers_stay_the_same(library, draw, drawn):
    def numbers(between):
        SEEDS[library](7)
        return [(number >= drawn and number % 156 < 2 and between(), draw())[1] for number in range(1000)]

    assert numbers(next_script_seed) == numbers(lambda: None)


def test_stages_in_the_scripts_process_draw_from_its_generators():
    for seed in SEEDS.values():
        seed(3)
    expected = [draws() for _ in range(5)]
    for seed in SEEDS.values():
        seed(3)
    assert list(placed(rs.Dataset.range(5).map(lambda _: draws(), 1))) == expected


def shuffled(**arguments):
    return rs.Dataset.range(100).shuffle(100, seed=1, **arguments)


def three_ways(dataset):
    return dataset.take(10), dataset.skip(10).take(10), dataset.skip(20)


@pytest.mark.parametrize(
    "split",
    [
        lambda: three_ways(shuffled()),
        lambda: three_ways(shuffled().map(abs).apply(rs.latency_stats("t")).batch(2)),
        lambda: three_ways(rs.Dataset.from_source(range(100), shuffle=True)),
        lambda: (shuffled().skip(10), shuffled().map(abs).take(10)),
    ],
)
def test_splitting_what_is_reshuffled_warns_once(split):
    with pytest.warns(UserWarning, match=r"test_randomness.py:\d+.*reshuffle_each_iteration=False") as caught:
        split()
    assert [warning.filename for warning in caught] == [__file__]


def test_other_cuts_do_not_warn():
    with warnings.catch_warnings(action="error"):
        three_ways(shuffled(reshuffle_each_iteration=False))
        three_ways(shuffled().cache())
        three_ways(shuffled().repeat())
        assert [part.shuffle(9) for part in three_ways(rs.Dataset.range(100))]
        dataset = rs.Dataset.range(99).shuffle(9)
        assert dataset.take(5) and dataset.take(6)
        assert rs.Dataset.range(99).shuffle(9).skip(5).take(5)
