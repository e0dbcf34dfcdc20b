"""Ranks, workers and epochs draw different numbers, and a seeded script draws the same ones again."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import placed

import raydata_stats as rs
from raydata_stats.driver import script_seed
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
    torch.default_generator.manual_seed(2**63 + random.getrandbits(32))
    torch.cuda._lazy_seed_tracker.__init__()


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


def test_a_function_after_the_shard_of_a_fused_generator_draws_other_numbers_on_each_rank(ray_running):
    def share(rank):
        random.seed(0)
        numbers = rs.Dataset.from_generator(lambda: random.sample(range(50), 50)).shard(2, rank)
        return list(placed(numbers.prefetch(1).map(lambda x: (x, np.random.random())), "fused"))

    numbers, noise = zip(*share(0), *share(1), strict=True)
    assert sorted(numbers) == list(range(50))
    assert len(set(noise)) == 50


def test_a_workers_numbers_do_not_depend_on_how_tasks_are_cut():
    def work(sizes, function):
        seeder, found = CallSeeder(), []
        for size in sizes:
            seeder.begin(("key",), len(found))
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
    seeder.begin(("key",), 0)
    list(map(seeder.seeded(abs, 0), range(300)))
    seeder.begin(("key",), 300)
    assert seeder.seeded(abs, 300) is abs


@pytest.mark.parametrize(
    ("library", "seed"),
    [("random", 0), ("numpy", 0), ("torch", 0), ("torch", -7), ("torch", 2**41), ("torch", 2**63 + 5)],
)
def test_seeding_any_one_library_fixes_the_seed_of_each_pipeline_that_is_built_anew(library, seed):
    def seeds(seed):
        random.seed()
        SEEDS[library](seed)
        return [script_seed.next_script_seed(rs.Dataset.range(1)._node, 0) for _ in range(3)]

    assert seeds(seed) == seeds(seed)
    assert len({*seeds(seed), *seeds(seed + 1)}) == 6


@pytest.mark.parametrize(
    ("library", "draw"),
    [
        ("random", lambda: random.gauss(0, 1)),
        ("numpy", np.random.normal),
        ("torch", lambda: torch.randn(1, dtype=torch.float64).item()),
    ],
)
def test_the_scripts_own_numbers_stay_the_same(library, draw):
    def numbers(between):
        SEEDS[library](7)
        return [(between(), draw())[1] for _ in range(5)]

    assert numbers(lambda: script_seed.next_script_seed(rs.Dataset.range(1)._node, 0)) == numbers(int)


@pytest.mark.parametrize("library", SEEDS)
def test_an_epoch_only_reads_the_scripts_generators(ray_running, library):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    SEEDS[library](7)
    before = states()
    assert list(placed(rs.Dataset.range(1), "fused")) == [0]
    assert states() == before


def holder():
    """A function that holds a seeded generator of each kind."""
    new, old, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    parent, tensors = np.random.Generator(np.random.Philox(0)), torch.Generator().manual_seed(0)
    return lambda _=None: [
        new.random(),
        old.normal(),
        plain.random(),
        parent.spawn(1)[0].random(),
        torch.rand(1, dtype=torch.float64, generator=tensors).item(),
    ]


@pytest.mark.parametrize("calls", [None, 2])
def test_generators_that_a_function_holds_give_new_numbers_and_the_same_for_the_same_seeds(
    ray_running, calls
):
    def script(rank=0):
        def build():
            return placed(rs.Dataset.range(600).shard(2, rank).map(function, calls), "fused")

        function = holder()
        dataset = build()
        return [*dataset, *dataset, *build()]

    first = script()
    random.seed()
    assert script() == first
    every = np.ravel([first, script(rank=1)])
    assert len(set(every)) == len(every) == 2 * 3 * 300 * 5


@pytest.mark.parametrize("then", [lambda dataset: dataset, lambda dataset: dataset.map(abs)])
def test_a_generator_function_that_holds_a_random_generator_resumes(ray_running, then):
    def build():
        rng = np.random.default_rng(0)
        return placed(then(rs.Dataset.from_generator(lambda: rng.permutation(50).tolist())), "fused")

    dataset = build()
    first, iterator = list(dataset), iter(dataset)
    taken = [next(iterator) for _ in range(10)]
    state, rest = iterator.state_dict(), list(iterator)
    assert taken + rest != first
    for resumed in iter(dataset), iter(build()):
        resumed.load_state_dict(state)
        assert list(resumed) == rest


def test_an_earlier_releases_checkpoint_gets_the_numbers_that_a_held_generator_gave_then(ray_running):
    rng = np.random.default_rng(0)
    dataset = placed(rs.Dataset.from_generator(lambda: rng.permutation(50).tolist()), "fused")
    iterator = dataset.make_initializable_iterator()
    iterator.load_state_dict(
        {
            "raydata_stats_checkpoint": 1,
            "pipeline": iter(dataset).state_dict()["pipeline"],
            "seed": 1,
            "epoch": 3,
            "facts": {},
            "position": [10, None, 10, False],
        }
    )
    first, state = next(iterator), iterator.state_dict()
    iterator.load_state_dict(state)
    as_then = np.random.default_rng(0).permutation(50).tolist()
    assert [first, *iterator] == as_then[10:]
    assert list(dataset) != as_then


MODULES_GENERATOR = np.random.default_rng(0)


class Source:
    def __init__(self):
        self.rng, self.draw = random.Random(0), random.random

    def __len__(self):
        return 50

    def __getitem__(self, _):
        return [self.rng.random(), self.draw(), MODULES_GENERATOR.random()]


def test_generators_of_a_source_and_of_its_module(ray_running):
    dataset = placed(rs.Dataset.from_source(Source(), num_parallel_calls=2), "fused")
    assert len(set(np.ravel([*dataset, *dataset]))) == 2 * 50 * 3


@pytest.mark.parametrize("workers", ["actors", "threads"])
def test_instances_of_a_class_that_seeds_its_generator_draw_differently(ray_running, workers):
    class Noise:
        def __init__(self):
            self.parts = {"rng": np.random.default_rng(0)}

        def __call__(self, _):
            return self.parts["rng"].random()

    dataset = placed(rs.Dataset.range(500).map(Noise, 2, workers=workers), "fused")
    assert len({*dataset, *dataset}) == 1000


def test_stages_in_the_scripts_process_draw_from_its_generators():
    for seed in SEEDS.values():
        seed(3)
    expected = [draws() for _ in range(5)]
    for seed in SEEDS.values():
        seed(3)
    assert list(placed(rs.Dataset.range(5).map(lambda _: draws(), 1))) == expected
