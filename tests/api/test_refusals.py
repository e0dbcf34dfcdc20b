"""Bad arguments and the stated limits."""

import functools

import pytest
from helpers import placed

import raydata_stats as rs
from raydata_stats.limits import MAX_DEPTH, MAX_NAME_LENGTH, MAX_NESTING

NUMBERS = rs.Dataset.range(3)


def nested(depth):
    return functools.reduce(lambda inner, _: (inner,), range(depth), 0)


def chain(length):
    return functools.reduce(lambda dataset, _: dataset.map(lambda x: x + 1), range(length), NUMBERS)


@pytest.mark.parametrize(
    ("message", "attempt"),
    [
        ("nodes in a row", lambda: chain(MAX_DEPTH)),
        ("in all", lambda: functools.reduce(lambda d, _: rs.Dataset.zip(d, d), range(60), NUMBERS)),
        ("nested deeper", lambda: rs.Dataset.from_tensors(nested(5000))),
        ("nested deeper", lambda: list(placed(NUMBERS.map(lambda _: nested(MAX_NESTING + 2))))),
        ("characters", lambda: rs.latency_stats("x" * (MAX_NAME_LENGTH + 1))),
        ("num_parallel_calls", lambda: NUMBERS.map(abs, num_parallel_calls=0)),
        ("workers is", lambda: NUMBERS.map(abs, workers="processes")),
        ("cannot ask for resources", lambda: NUMBERS.map(abs, workers="consumer", num_gpus=1)),
        ("no rewrite 'latency'", lambda: rs.optimize(["latency"])),
        ("weights", lambda: rs.Dataset.sample_from_datasets([NUMBERS], [0])),
        ("has no seed", lambda: NUMBERS.shuffle(3).shard(2, 0)),
        ("placement is", lambda: placed(NUMBERS, "remote")),
    ],
)
def test_invalid_arguments(message, attempt):
    with pytest.raises(rs.errors.InvalidArgumentError, match=message):
        attempt()


@pytest.mark.parametrize("placement", ["local", "fused"])
def test_the_longest_pipeline_runs(ray_running, placement):
    dataset = placed(chain(MAX_DEPTH - 2), placement, experimental_latency_all_edges=True)
    assert list(dataset) == [x + MAX_DEPTH - 2 for x in range(3)]


def test_a_misspelt_option_is_an_error():
    with pytest.raises(AttributeError, match="did you mean 'latency_all_edges'"):
        rs.Options().experimental_stats.latency_all_edge = True


def test_a_generator_object_is_refused_with_advice():
    with pytest.raises(TypeError, match="leave out the"):
        rs.Dataset.from_generator(x for x in range(3))
