"""Estimating a size runs none of the element's code."""

import array
import collections
import dataclasses
import io
import pickle

import cloudpickle
import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import placed
from PIL import Image

import raydata_stats as rs
from raydata_stats.engine.data.size_estimates import estimated_size, pickled_size, stored_size

METHODS = "getstate reduce_ex sizeof len iter getitem getattribute repr bool eq hash array_finalize"


def spying(base, calls, *arguments):
    def note(name):
        return lambda *_, **__: calls.append(name)

    members = {f"__{name}__": note(name) for name in METHODS.split()}
    members |= {name: property(note(name)) for name in ("nbytes", "values", "__class__", "dtype", "numel")}
    members["__torch_function__"] = classmethod(note("torch_function"))
    value = type("Spy", (base,), members)(*arguments)
    calls.clear()
    return value


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (object, ()),
        (dict, ({"a": bytes(4000)},)),
        (list, ([bytes(400 + n) for n in range(10)],)),
        (tuple, ([bytes(4000)],)),
        (str, ("a" * 4000,)),
        (np.ndarray, (500,)),
        (torch.Tensor, (1000,)),
    ],
)
@pytest.mark.parametrize("measure", [estimated_size, stored_size])
def test_no_method_is_called(base, arguments, measure):
    value = spying(base, calls := [], *arguments)
    if base is object:
        value.held = bytes(4000)
    size = measure({"x": [value]})
    assert calls == [] and size == pytest.approx(4000, rel=0.1)


@dataclasses.dataclass
class Sample:
    held: object


@pytest.mark.parametrize(
    "held",
    [
        [0.5 * n for n in range(5000)],
        {n: str(n) * 50 for n in range(1000, 2000)},
        np.array([str(n) * 50 for n in range(1000, 2000)], object),
        collections.UserDict(a=np.zeros(9000)),
        collections.deque(bytes([n]) * 500 for n in range(100)),
        array.array("d", range(9000)),
        pa.array(range(9000)),
        io.BytesIO(bytes(50_000)),
        Image.new("RGBA", (100, 200)),
        torch.eye(2000).to_sparse(),
    ],
    ids=lambda held: type(held).__name__,
)
def test_estimates_are_near_the_pickles_length(held):
    for measure in estimated_size, stored_size:
        assert measure(Sample(held)) == pytest.approx(len(pickle.dumps(held)), rel=0.35)
    assert pickled_size(Sample(held)) == len(cloudpickle.dumps(Sample(held))) or type(held) is torch.Tensor


def test_an_element_that_holds_itself():
    (cycle := [Sample(bytes(9000))]).append(cycle)
    assert estimated_size(Sample(cycle)) == stored_size(Sample(cycle)) == pytest.approx(9000, rel=0.1)


class Fragile:
    def __init__(self, _):
        self.handle = bytes(1000)

    def __getstate__(self):
        self.handle = None
        return vars(self)


@pytest.mark.parametrize("kind", ["DataLoader", "pipeline"])
def test_a_sample_that_pickling_would_change_arrives_whole(kind):
    stats = rs.StatsAggregator(in_process=True)
    if kind == "DataLoader":
        loader = stats.watch(torch.utils.data.DataLoader(list(map(Fragile, range(64))), None))
    else:
        dataset = rs.Dataset.range(64).map(Fragile).apply(rs.bytes_produced_stats("bytes"))
        stats.subscribe(loader := iter(placed(dataset)))
    assert [sample.handle for sample in loader] == [bytes(1000)] * 64
