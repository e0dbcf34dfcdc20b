"""Elements keep their types across processes, and are batched, described and converted as documented."""

import collections
import fractions

import numpy as np
import pytest
import torch
from helpers import items, placed, summary

import raydata_stats as rs

Pair = collections.namedtuple("Pair", "left right")
VALUES = [
    7,
    2**80,
    1.5,
    True,
    None,
    "text",
    b"nul\0",
    np.float32(2),
    np.str_("a"),
    fractions.Fraction(1, 3),
    [1, [2]],
    (),
    Pair(1, np.int8(2)),
    {"b": np.ones(3, np.float16), "a": (1, "x")},
    np.zeros((0, 2)),
    np.array(3),
    np.arange(6).reshape(2, 3).T,
    np.ones(100_000, np.uint8),
    np.array(["a", b"b"], object),
    np.arange(3, dtype=">i4"),
    np.array(["2020-01-01"], "datetime64[D]"),
    np.ma.masked_array([1, 2], [True, False]),
]


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tolist()) == (
            expected.dtype,
            expected.shape,
            expected.tolist(),
        )
        assert found.flags.writeable
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def test_packing_never_shows(ray_running):
    expected = [value for value in VALUES for _ in range(60)] + VALUES * 3
    for value in VALUES:
        assert_same(list(rs.Dataset.range(40).map(lambda _, value=value: value)), [value] * 40)
    assert_same(list(rs.Dataset.from_generator(lambda: expected).prefetch(1)), expected)


@pytest.mark.parametrize("calls", [None, 2])
def test_functions_may_change_their_arguments_without_changing_the_source(placement, calls):
    dataset = rs.Dataset.from_tensor_slices(np.zeros((3, 50_000))).cache().map(bump, calls).repeat(2)
    assert [x.max() for x in placed(dataset, placement)] == [1] * 6


def test_what_batching_makes():
    element = {
        "n": 1,
        "f": np.float32(2),
        "ids": [1, 2],
        "b": b"a\0",
        "s": "é",
        "any": None,
        "pair": Pair(True, 0.5),
    }
    (batch,) = placed(rs.Dataset.from_tensors(element).repeat(2).batch(2))
    expected = {
        "n": np.array([1, 1]),
        "f": np.float32([2, 2]),
        "ids": np.array([[1, 2]] * 2),
        "b": np.array([b"a\0"] * 2, object),
        "s": np.array(["é"] * 2, object),
        "any": np.array([None] * 2),
        "pair": Pair(np.array([True] * 2), np.array([0.5] * 2)),
    }
    assert_same(batch, expected)
    assert list(placed(rs.Dataset.range(3).batch(2, collate_fn=tuple))) == [(0, 1), (2,)]


def test_padding_a_structure():
    dataset = rs.Dataset.range(1, 3).map(lambda n: {"ids": [n] * n, "words": ["w"] * n, "n": n})
    padded = dataset.padded_batch(2, {"ids": [3], "words": [None], "n": []}, {"ids": -1, "words": "", "n": 0})
    assert items(iter(placed(padded))) == [
        {"ids": [[1, -1, -1], [2, 2, -1]], "words": [["w", ""], ["w", "w"]], "n": [1, 2]}
    ]


def test_specs_pass_through_watchers_and_never_run_a_function():
    dataset = rs.Dataset.from_tensor_slices({"x": np.zeros((5, 2), np.float32), "y": [b"a"] * 5})
    dataset = dataset.batch(2).apply(rs.latency_stats("t"))
    assert dataset.element_spec == {
        "x": rs.TensorSpec((None, 2), np.float32),
        "y": rs.TensorSpec((None,), bytes),
    }
    assert dataset.output_types == {"x": np.float32, "y": bytes}
    assert dataset.output_shapes == {"x": (None, 2), "y": (None,)}
    assert dataset.output_classes == {"x": np.ndarray, "y": np.ndarray}
    assert len(dataset) == 3
    assert dataset.map(pytest.fail).element_spec is None
    assert dataset.map(pytest.fail, output_signature=rs.TensorSpec([], int)).batch(4, True).output_shapes == (
        4,
    )
    with pytest.raises(TypeError, match="unknown"):
        len(dataset.filter(pytest.fail))


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.full((2,), float(index) ** 2), index


def test_a_pytorch_dataset_works_as_it_is_and_to_torch_stands_in_for_its_loader(stats):
    dataset = rs.Dataset.from_source(Squares(), shuffle=True, seed=1).apply(rs.bytes_produced_stats("bytes"))
    loader = placed(dataset.batch(4), "fused").to_torch(device="cpu")
    iterator = iter(loader)
    stats.subscribe(iterator)
    next(iterator)
    state, rest = iterator.state_dict(), list(iterator)
    assert len(loader) == 3 and summary(stats)["bytes"].sum == 160
    for values, indices in rest:
        assert indices.dtype == torch.int64 and torch.equal(values[:, 0], indices.float() ** 2)
    resumed = iter(loader)
    resumed.load_state_dict(state)
    assert [indices.tolist() for _, indices in resumed] == [indices.tolist() for _, indices in rest]
    order = torch.cat([indices for _, indices in loader]).tolist()
    assert sorted(order) == list(range(10)) != order
    assert type(next(placed(dataset).as_numpy_iterator())[0]) is np.ndarray


def test_to_torch_leaves_text_as_lists():
    (batch,) = placed(rs.Dataset.from_tensor_slices({"text": ["a", "b"], "n": [1.5, 2]}).batch(2)).to_torch()
    assert batch["text"] == ["a", "b"] and torch.equal(
        batch["n"], torch.tensor([1.5, 2], dtype=torch.float64)
    )


def test_to_torch_refuses_a_dataloaders_worker():
    with pytest.raises(RuntimeError, match="each worker would yield all the data"):
        list(torch.utils.data.DataLoader(placed(rs.Dataset.range(3)).to_torch(), num_workers=1))


def test_ignore_errors_counts_by_stage_and_type(stats):
    dataset = (
        rs.Dataset.range(-2, 4)
        .map(lambda x: 6 // x, name="Divide")
        .map([1, 2, 3, 4].__getitem__, name="Find")
    )
    assert list(placed(dataset.ignore_errors().apply(rs.set_stats_aggregator(stats)))) == [2, 4, 3]
    assert stats.snapshot().counters["/tensorflow/IgnoreErrors"] == {
        "Divide(<lambda>): ZeroDivisionError": 1,
        "Find(__getitem__): IndexError": 2,
    }


def bump(x):
    x += 1
    return x


def test_read_only_results_and_a_sources_own_arrays_can_be_changed(placement):
    decoded = rs.Dataset.range(30).map(lambda _: np.frombuffer(b"\1", np.uint8))
    stored = rs.Dataset.from_source(np.ones((10, 1), np.uint8)).repeat(3)
    for dataset in (decoded, stored):
        assert items(iter(placed(dataset.map(bump), placement))) == [[2]] * 30


def test_a_generator_may_fill_the_same_tensor_again():
    def refills():
        pair = Pair(torch.zeros(1), bytearray(1))
        for number in range(20):
            pair.left[0] = pair.right[0] = number
            yield pair

    found = [(int(left), right[0]) for left, right in placed(rs.Dataset.from_generator(refills))]
    assert found == [(number, number) for number in range(20)]


def test_receiving_instances_leaves_the_users_class_alone(ray_running):
    class Sample:
        seen = 0

        def method(self):
            pass

    method = Sample.method
    for sample in rs.Dataset.range(500).map(lambda _: Sample()):
        type(sample).seen += 1
    assert (Sample.seen, Sample.method) == (500, method)


def test_a_parallel_maps_tasks_shrink_when_its_results_grow(stats):
    dataset = rs.Dataset.range(3400).map(lambda x: np.full(1 if x < 3000 else 50_000, x), 2)
    iterator = iter(placed(dataset.apply(rs.set_stats_aggregator(stats))))
    assert [int(array[0]) for array in iterator] == list(range(3400))
    assert stats.snapshot().stages[-1].chunks > 12


def test_to_torch_moves_tensors_inside_lists():
    dataset = rs.Dataset.from_source(Squares()).batch(10, collate_fn=torch.utils.data.default_collate)
    (batch,) = placed(dataset).to_torch("meta")
    assert [part.device.type for part in batch] == ["meta"] * 2


def test_a_generator_is_described_as_in_tensorflow_1():
    dataset = rs.Dataset.from_generator(range, (np.int64, bytes), ([2, None], ()), (3,))
    assert dataset.element_spec == (rs.TensorSpec((2, None), np.int64), rs.TensorSpec((), bytes))
