"""Random pipelines against the plain-Python model, under every placement and after resuming."""

import itertools
import json
import random

import pytest
from forms import FORMS
from helpers import items, placed
from hypothesis import given, settings
from hypothesis import strategies as st
from model import OPERATORS, Model, build, exact, random_recipe

import raydata_stats as rs

pytestmark = pytest.mark.filterwarnings("ignore:Cache")
seeds = st.integers(0, 10**6)
chunks = st.sampled_from([0, 1, 2, 3, 8, 50])
stops = st.lists(st.integers(0, 40), max_size=3)
forms = st.sampled_from([None, *FORMS])
MOST = 3000


@pytest.fixture(scope="module")
def in_process():
    """For the many examples that need no actor: each reads its statistics several times."""
    return rs.StatsAggregator(in_process=True)


def check(stats, recipe, placement, chunk, steps, form=None):
    model = Model(form)
    expected = model.run(recipe)
    stats.reset()
    with iter(placed(build(recipe, form), placement, chunk)) as iterator:
        stats.subscribe(iterator)
        for count in [*steps, MOST]:
            assert items(iterator, count) == list(itertools.islice(expected, count))
            assert exact(stats.snapshot()) == model.recorded


@settings(max_examples=150)
@given(seed=seeds, size=st.integers(2, 7), chunk=chunks, steps=stops, form=forms)
def test_in_process_equals_the_model(in_process, seed, size, chunk, steps, form):
    check(in_process, random_recipe(seed, size), "local", chunk, steps, form)


@settings(max_examples=10)
@given(seed=seeds, chunk=chunks, steps=stops)
def test_every_placement_equals_the_model(two_aggregators, seed, chunk, steps):
    for placement in ("actors", "fused", "local"):
        check(two_aggregators[0], random_recipe(seed, 5), placement, chunk, steps)


@pytest.mark.parametrize("transport", ["shared_memory", "socket", "ray"])
@pytest.mark.parametrize("form", [form for form in FORMS if form != "tensors"])
def test_every_kind_of_block_on_actors(stats, monkeypatch, form, transport):
    """Tensors have a test of their own, since every actor here would import PyTorch to check them."""
    monkeypatch.setenv("RAYDATA_STATS_TRANSPORT", transport)
    rng = random.Random(form + transport)
    recipe = "range", ("numbers", 70)
    for operator in [
        "parallel_map",
        *rng.sample(["shuffle", "batch", "cache", "prefetch", "shard", "filter"], 3),
    ]:
        recipe = operator, (operator, rng.choice([2, 3])), recipe
    check(stats, recipe, "actors", rng.choice([0, 8]), [rng.randrange(9)], form)


def check_resuming(stats, recipe, legs, form=None):
    """Each leg is a new dataset and iterator, as in another process, with its own placement and chunks."""
    model, state = Model(form), None
    expected = model.run(recipe)
    stats.reset()
    for model.leg, (placement, chunk, count) in enumerate(legs):
        with iter(placed(build(recipe, form, model.leg), placement, chunk)) as iterator:
            stats.subscribe(iterator)
            if state is not None:
                iterator.load_state_dict(state)
            assert items(iterator, count) == list(itertools.islice(expected, count))
            state = iterator.state_dict()
            assert state == iterator.state_dict()
            state = json.loads(json.dumps(state))
        assert exact(stats.snapshot()) == model.recorded


@pytest.mark.parametrize("operator", OPERATORS)
def test_every_operator_resumes_anywhere(stats, operator):
    for seed in range(3):
        recipe = random_recipe(seed, 3, last=operator)
        length = len(list(Model().run(recipe)))
        counts = [0, 1, 0, length // 2, max(length - length // 2 - 1, 0), 1, 1]
        check_resuming(stats, recipe, [("local", seed * 2, count) for count in counts])


@settings(max_examples=50)
@given(
    seed=seeds, legs=st.lists(st.tuples(st.just("local"), chunks, st.integers(0, 30)), max_size=4), form=forms
)
def test_random_pipelines_resume(in_process, seed, legs, form):
    check_resuming(in_process, random_recipe(seed), [*legs, ("local", 0, MOST)], form)


@settings(max_examples=30)
@given(seed=seeds, chunk=chunks, counts=st.lists(st.integers(0, 25), min_size=1, max_size=4))
def test_errors_that_come_and_go_change_nothing_that_is_replayed(in_process, seed, chunk, counts):
    rng = random.Random(seed)
    recipe = "flaky_map", ("flaky", 3), ("range", ("numbers", 70))
    later = [
        "ignore_errors",
        "shuffle",
        "shuffle",
        "cache",
        "repeat",
        "batch",
        "filter",
        "interleave",
        "skip",
        "bucket",
        "pack",
        "scan",
    ]
    for number, operator in enumerate(rng.choices(later, k=4)):
        recipe = operator, (f"s{number}", rng.choice([2, 3])), recipe
    check_resuming(in_process, recipe, [("local", chunk, count) for count in [*counts, MOST]])


@settings(max_examples=15)
@given(seed=seeds, order=st.permutations(["actors", "fused", "local"]), count=st.integers(1, 12))
def test_resuming_under_another_placement(two_aggregators, seed, order, count):
    legs = [(order[0], 0, count), (order[1], 3, count), (order[2], 0, MOST)]
    check_resuming(two_aggregators[0], random_recipe(seed, 5), legs)
