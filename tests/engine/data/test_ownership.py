"""An element is a value: what made it cannot change it later, and changing it harms nothing else."""

import collections
import dataclasses
import enum
import io
import operator
import queue
import tempfile
import threading
import types
from concurrent.futures import Future

import numpy as np
import pyarrow
import pytest
import torch
from helpers import placed
from PIL import Image

import raydata_stats as rs
from raydata_stats.engine.data.ownership import taken

COUNT = 150
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Sample:
    value: object
    extra: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Tokens(list):
    pass


def first(value):
    return value[0]


def in_buffer(wrap, read=first):
    """Each element is a new object around one array, which is filled again."""

    def make():
        buffer = np.zeros(2, np.uint8)
        return lambda n: (buffer.fill(n), wrap(buffer))[1]

    return make, read


def in_place(new, fill, read=first):
    """Each element is the same object."""

    def make():
        kept = new()
        return lambda n: (fill(kept, n), kept)[1]

    return make, read


def set_first(kept, n):
    kept[0] = n


def set_value(kept, n):
    kept.value = n


REFILLED = {
    "array": in_buffer(lambda buffer: buffer),
    "view": in_buffer(lambda buffer: buffer[:1].reshape(1)),
    "tensor over an array": in_buffer(torch.from_numpy),
    "memoryview": in_buffer(lambda buffer: np.frombuffer(buffer.data, np.uint8)),
    "masked": in_buffer(np.ma.masked_array),
    "record": in_buffer(lambda buffer: buffer.view("u1,u1")[0]),
    "tuple in a dict": in_buffer(lambda buffer: {"x": Pair(1, buffer)}, lambda row: row["x"].right[0]),
    "late in a list": in_buffer(lambda buffer: [0, buffer, 0], lambda row: row[1][0]),
    "new dataclass": in_buffer(lambda buffer: Sample([buffer[:]]), lambda sample: sample.value[0][0]),
    "new UserDict": in_buffer(lambda buffer: collections.UserDict(x=buffer), lambda row: row["x"][0]),
    "array of objects": in_buffer(lambda buffer: np.array([buffer, None], object), lambda row: row[0][0]),
    "image": in_buffer(lambda buffer: Image.fromarray(buffer[None]), lambda image: image.getpixel((0, 0))),
    "arrow": in_buffer(pyarrow.array, lambda array: array[0].as_py()),
    "large array": in_place(lambda: np.zeros(10_000), set_first),
    "tensor": in_place(lambda: torch.zeros(1), set_first),
    "dict": in_place(dict, set_first),
    "bytearray": in_place(lambda: bytearray(1), set_first),
    "deque": in_place(lambda: collections.deque(maxlen=1), collections.deque.append),
    "set": in_place(set, lambda kept, n: (kept.clear(), kept.add(n)), min),
    "nested list": in_place(lambda: [0, [0]], lambda kept, n: set_first(kept[1], n), lambda row: row[1][0]),
    "list subclass": in_place(lambda: Tokens([0]), set_first),
    "dataclass": in_place(lambda: Sample(0), set_value, lambda sample: sample.value),
    "slots": in_place(lambda: Slotted(0), set_value, lambda sample: sample.value),
    "stream": in_place(
        io.BytesIO, lambda kept, n: (kept.seek(0), kept.write(bytes([n]))), lambda s: s.getvalue()[0]
    ),
}


class Source:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.function(index)


class BulkSource(Source):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


NUMBERS = rs.Dataset.range(COUNT)
PRODUCERS = {
    "map": NUMBERS.map,
    "generator": lambda function: rs.Dataset.from_generator(lambda: map(function, range(COUNT))),
    "source": lambda function: rs.Dataset.from_source(Source(function)),
    "bulk source": lambda function: rs.Dataset.from_source(BulkSource(function)),
    "scan": lambda function: NUMBERS.scan(0, lambda state, n: (state, function(n))),
    "collate_fn": lambda function: NUMBERS.batch(1, collate_fn=lambda group: function(group[0])),
    "inner": lambda function: NUMBERS.interleave(lambda n: rs.Dataset.from_tensors(function(n)), 4),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_what_is_filled_again_keeps_its_value(producer):
    for name, (make, read) in REFILLED.items():
        elements = list(placed(PRODUCERS[producer](make())))
        assert [int(read(each)) for each in elements] == list(range(COUNT)), name
        assert {type(each) for each in elements} == {type(make()(0))}, name


@pytest.mark.parametrize(("where", "calls"), [("actors", None), ("fused", None), ("actors", 2)])
def test_what_is_filled_again_keeps_its_value_in_actors(ray_running, where, calls):
    def refills(n, array=np.zeros(10_000), row={}, queue=collections.deque(maxlen=1)):  # noqa: B006, B008
        array[0] = row["n"] = n
        queue.append(n)
        return array, row, queue

    found = [(a[0], row["n"], queue[0]) for a, row, queue in placed(NUMBERS.map(refills, calls), where)]
    assert found == [(n, n, n) for n in range(COUNT)]


def test_a_function_may_refill_the_array_that_its_datasets_slice():
    buffer = np.zeros(2, int)
    rows = NUMBERS.flat_map(lambda n: (buffer.fill(n), rs.Dataset.from_tensor_slices(buffer))[1])
    assert list(placed(rows)) == np.arange(COUNT).repeat(2).tolist()


def test_changing_an_element_harms_neither_a_function_nor_a_source(placement):
    class Embed:
        def __init__(self):
            self.table = np.ones((2, 4))

        def __call__(self, label):
            return types.SimpleNamespace(value=self.table[label % 2])

    def double(sample):
        sample.value *= 2
        return sample.value.max()

    samples = [types.SimpleNamespace(value=np.ones(4)) for _ in range(3)]
    for dataset in rs.Dataset.range(3).map(Embed), rs.Dataset.from_source(samples):
        assert list(placed(dataset.map(double).repeat(3), placement)) == [2] * 9
    assert [sample.value.max() for sample in samples] == [1] * 3


def test_every_array_is_writable():
    def sometimes(n):
        return np.frombuffer(b"a", np.uint8) if n % 97 == 50 else n

    for wrap, unwrap in (lambda x: x, lambda x: x), (Sample, lambda sample: sample.value):
        elements = placed(rs.Dataset.range(5000).map(lambda n, wrap=wrap: wrap(sometimes(n))))
        arrays = [unwrap(each) for each in elements if isinstance(unwrap(each), np.ndarray)]
        assert len(arrays) == 52 and all(array.flags.writeable for array in arrays)


def _aliased():
    array = np.ones(3)
    return Sample(array, array)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(3),
        lambda: np.ones((3, 3)).T[1:],
        lambda: torch.ones(3),
        lambda: [1, 2],
        lambda: Sample([np.ones(3)], (1, 2)),
        lambda: Image.new("RGB", (4, 4)),
        lambda: collections.UserDict(ids=[1, 2]),
        _aliased,
    ],
)
def test_what_is_new_is_not_copied(make):
    holder = [{"part": (make(), 1)}]
    before = id(holder[0]["part"][0])
    assert id(taken(holder)["part"][0]) == before


def test_what_cannot_be_copied_is_shared_and_left_open():
    sentinel, lock, color = object(), threading.Lock(), enum.Enum("Color", "RED").RED
    with tempfile.NamedTemporaryFile() as file:
        kept = Sample([0], [sentinel, lock, color, Sample, len, file])
        found = list(placed(NUMBERS.map(lambda n: (set_first(kept.value, n), kept)[1])))
        assert [sample.value[0] for sample in found] == list(range(COUNT))
        assert list(map(id, found[0].extra[:-1])) == list(map(id, kept.extra[:-1]))
        del found
        assert not file.closed


def described(value):
    if isinstance(value, torch.Tensor):
        return value.layout, value.dtype, value.requires_grad, value.to_dense().to(torch.complex64).tolist()
    return type(value), getattr(value, "dtype", None), repr(value)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(("where", "in_file"), [("local", False), ("local", True), ("fused", True)])
def test_unusual_values_survive_generators_and_caches(ray_running, tmp_path, where, in_file):
    values = [
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse_csr(),
        *(torch.arange(6).to(dtype)[::2] for dtype in (torch.uint16, torch.float8_e4m3fn, torch.bfloat16)),
        torch.tensor(2).to(torch.float8_e5m2),
        torch.tensor([1j], dtype=torch.complex128).conj(),
        torch.tensor([True]),
        torch.ones(2, requires_grad=True),
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.zeros(2, ">i2,<f4"),
        np.ma.masked_array(np.arange(2, dtype=">f8"), [True, False], fill_value=7),
    ]
    values.append(Tokens([1]) if where == "local" else collections.UserList([1]))
    dataset = rs.Dataset.from_generator(lambda: values).cache(str(tmp_path / "cache") if in_file else "")
    dataset = placed(dataset.apply(rs.bytes_produced_stats("bytes")), where)
    for _ in range(2):
        assert list(map(described, dataset)) == list(map(described, values))


def test_a_future_an_event_and_a_queue_are_handles():
    handles = [Future(), threading.Event(), queue.Queue()]
    made = next(iter(placed(rs.Dataset.range(1).map(lambda _: handles))))
    assert all(map(operator.is_, made, handles))


class Skip:
    pass


@dataclasses.dataclass
class Holder:
    value: object
    kept: list


def test_a_sentinel_stays_itself():
    skip, shared = Skip(), []
    rows = rs.Dataset.range(2).map(lambda _: (skip, [skip], Holder(skip, shared)))
    assert [(a is b[0] is c.value is skip, c.kept is shared) for a, b, c in placed(rows)] == [
        (True, False)
    ] * 2
