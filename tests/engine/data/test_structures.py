"""Any mapping is structure, tensors reach the device wherever they lie, and no integer is rounded."""

import collections
import dataclasses
import types
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from helpers import placed, plain
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import raydata_stats as rs
from raydata_stats.engine.data.blocks import PYTHON, Array
from raydata_stats.engine.data.size_estimates import estimated_size
from raydata_stats.engine.data.values import size
from raydata_stats.operators.stacking import stack_block


class Encoding(collections.UserDict):
    """Like a tokenizer's output."""

    def __init__(self, data=None, offsets=None):
        super().__init__(data)
        self.offsets = offsets


class Attributes(dict):
    def __init__(self, **parts):
        super().__init__(parts)
        self.__dict__ = self


class Named(collections.UserDict):
    def __init__(self, name, data):
        super().__init__(data)
        self.name = name


class Wrapper(MutableMapping):
    """Cannot be made from its items alone, and a copy would share them."""

    def __init__(self, name, parts):
        self.parts = parts

    def __getitem__(self, key):
        return self.parts[key]

    def __setitem__(self, key, part):
        self.parts[key] = part

    def __delitem__(self, key):
        del self.parts[key]

    def __iter__(self):
        return iter(self.parts)

    def __len__(self):
        return len(self.parts)


def of(*elements):
    return rs.Dataset.range(len(elements)).map(lambda index: elements[index])


def only(dataset):
    (element,) = placed(dataset)
    return element


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (Encoding, Encoding),
        (collections.OrderedDict, collections.OrderedDict),
        (lambda parts: collections.defaultdict(list, parts), collections.defaultdict),
        (types.MappingProxyType, types.MappingProxyType),
        (lambda parts: Attributes(**parts), Attributes),
        (lambda parts: Named("name", parts), Named),
        (lambda parts: Wrapper("name", parts), dict),
    ],
)
def test_any_mapping_is_structure(make, kind):
    def check(found, expected):
        assert type(found) is kind
        assert list(plain(dict(found)).items()) == list(expected.items())

    rows = [{"z": [1, 2], "a": 5}, {"z": [3, 4], "a": 6}]
    columns = {"z": [[1, 2], [3, 4]], "a": [5, 6]}
    batches = of(*map(make, rows)).batch(2)
    check(only(batches), columns)
    if kind is not types.MappingProxyType:  # which can be neither copied nor pickled
        check(only(rs.Dataset.from_tensor_slices(list(map(make, rows))).batch(2)), columns)
    check(only(of(*[(make(row), 0) for row in rows]).batch(2))[0], columns)
    sliced = rs.Dataset.from_tensor_slices(make(columns))
    assert dict(sliced.output_shapes) == {"z": (2,), "a": ()}
    for dataset in batches.unbatch(), sliced.concatenate(sliced).take(2):
        for found, row in zip(placed(dataset), rows, strict=True):
            check(found, row)
    ragged = of(make({"z": [1]}), make({"z": [2, 3]}))
    check(only(ragged.padded_batch(2, make({"z": [3]}), make({"z": -1}))), {"z": [[1, -1, -1], [2, 3, -1]]})
    check(only(rs.Dataset.zip(make({"z": of(1), "a": of(2)}))), {"z": 1, "a": 2})
    element = make({"x": torch.ones(2), "inner": make({"y": np.ones(2)})})
    (moved,) = placed(of(element)).to_torch("meta")
    assert type(moved) is kind and moved["x"].is_meta and moved["inner"]["y"].is_meta
    assert kind is not Attributes or moved.x.is_meta
    assert not element["x"].is_meta
    assert type(next(placed(of(element)).as_numpy_iterator())["x"]) is np.ndarray
    assert size(element) == 24


def test_mappings_cross_between_actors(ray_running):
    class Tokens(collections.UserDict):
        pass

    ids = rs.Dataset.range(1, 3).map(lambda n: Tokens(ids=[n] * n))
    (batch,) = rs.Dataset.zip(Tokens(inner=ids)).padded_batch(2)
    assert type(batch) is type(batch["inner"]) is Tokens
    assert batch["inner"]["ids"].tolist() == [[1, 0], [2, 2]]


def test_a_mappings_attributes_stay_with_the_element_that_they_describe():
    dataset = of(Encoding({"ids": np.ones((2, 3))}, offsets="these"))
    assert next(iter(placed(dataset).to_torch())).offsets == "these"
    assert only(dataset.batch(1)).offsets is None
    assert [row.offsets for row in placed(dataset.unbatch())] == [None, None]


def test_arrays_in_a_mapping_are_copied_made_writable_and_weighed():
    def refills():
        element = Encoding({"x": np.zeros(1)})
        for element["x"][0] in range(20):
            yield element

    assert [each["x"][0] for each in placed(rs.Dataset.from_generator(refills))] == list(range(20))
    assert only(of(Encoding({"x": np.frombuffer(b"a", np.uint8)})))["x"].flags.writeable
    assert estimated_size(Encoding({key: np.zeros(1000) for key in "abcde"})) // 1000 == 40


def test_a_mapping_is_not_batched_with_a_single_value():
    for elements in (Encoding({"a": 1}), 1), (1, Encoding({"a": 1})):
        with pytest.raises(rs.errors.InvalidArgumentError, match="different structures"):
            only(of(*elements).batch(2))


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: torch.Tensor
    more: object = None
    label: int = 3


def test_tensors_in_dataclasses_and_packed_sequences_reach_the_device():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    sample = Sample(torch.ones(2), ["name", {"packed": packed}, Sample(torch.ones(1))])
    sample.more.append(sample)
    ((moved, alone),) = placed(of(0).map(lambda _: (sample, packed))).to_torch("meta")
    assert moved.image.is_meta and moved.more[2].image.is_meta and type(moved.label) is int
    assert not sample.image.is_meta
    for found in alone, moved.more[1]["packed"]:
        assert type(found) is PackedSequence and found.data.is_meta and found.sorted_indices.is_meta
        assert found.batch_sizes.tolist() == [2, 1]
    (batch,) = placed(of(Sample(torch.ones(1)), Sample(torch.ones(1))).batch(2)).to_torch("meta")
    assert [each.image.is_meta for each in batch] == [True, True]


def views(_):
    return [torch.zeros(3), torch.ones(3)], 7


@pytest.mark.parametrize(
    "batched",
    [
        lambda numbers: numbers.map(views).batch(4),
        lambda numbers: numbers.map(views).padded_batch(4),
        lambda numbers: numbers.apply(rs.map_and_batch(views, 4)),
        lambda numbers: rs.Dataset.zip(numbers.map(lambda x: views(x)[0]), numbers).batch(4),
    ],
)
def test_a_list_of_tensors_gives_a_batch_for_each_place(batched):
    found = [images for images, _ in placed(batched(rs.Dataset.range(12)))]
    assert len(found) == 3
    for images in found:
        assert type(images) is list
        assert [view.tolist() for view in images] == [[[0] * 3] * 4, [[1] * 3] * 4]


def test_lists_that_hold_tensors_are_batched_as_by_a_dataloader():
    samples = [[n, [torch.full((2,), n), {"crop": torch.tensor(-n)}]] for n in range(3)]
    (batch,) = placed(of(*samples).batch(3)).to_torch()
    expected = torch.utils.data.default_collate(samples)
    assert torch.equal(torch.as_tensor(batch[0]), expected[0])
    torch.testing.assert_close(batch[1], expected[1])
    torch.testing.assert_close(
        [row[1] for row in placed(of(*samples).batch(2).prefetch(1).unbatch())], [row[1] for row in samples]
    )
    with pytest.raises(rs.errors.InvalidArgumentError, match=r"a list of 0 and a list of 1.*torch\.stack"):
        only(of([], [torch.ones(2)]).padded_batch(2))


Pair, Swapped = collections.namedtuple("Pair", "x y"), collections.namedtuple("Swapped", "y x")


@pytest.mark.parametrize("method", ["batch", "padded_batch"])
def test_parts_are_matched_by_name_or_refused(method):
    def batch(*elements):
        return only(getattr(of(*elements), method)(2))

    assert plain(batch(Pair(x=1, y=2), Swapped(x=3, y=4))._asdict()) == {"x": [1, 3], "y": [2, 4]}
    assert plain(batch(collections.Counter("abb"), collections.Counter("baaa"))) == {"a": [1, 3], "b": [2, 1]}
    for unlike in (
        (collections.Counter("a"), collections.Counter("b")),
        (collections.defaultdict(int, a=1), collections.defaultdict(int, b=1)),
        (Pair(1, 2), collections.namedtuple("Other", "x z")(1, 2)),
    ):
        with pytest.raises(rs.errors.InvalidArgumentError, match="different structures"):
            batch(*unlike)


@pytest.mark.parametrize("shape", [(6,), (6, 2), (6, 5000)])
def test_masks_are_kept(placement, shape):
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    array = np.ma.masked_array(values, values % 5 == 0)
    rows = rs.Dataset.from_tensor_slices(array)
    listed = rs.Dataset.from_tensor_slices(list(array))
    for dataset in rows.batch(6), rows.padded_batch(6), rows.batch(4).unbatch().batch(6), listed.batch(6):
        (batch,) = placed(dataset, placement)
        assert batch.dtype == np.int32 and batch.tolist() == array.tolist()


def test_a_mask_is_padded_or_else_refused():
    ragged = of(np.ma.masked_array([1], [True]), np.array([2, 3]))
    assert only(ragged.padded_batch(2, padding_values=-1)).tolist() == [[None, -1], [2, 3]]
    for dataset in placed(ragged).to_torch(), placed(ragged.pack(2)):
        with pytest.raises(rs.errors.InvalidArgumentError, match="losing its mask"):
            list(dataset)


BIG = 2**63 + 1


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([np.int64(1), BIG], np.uint64),
        ([1, np.uint64(BIG)], np.uint64),
        ([True, np.int8(1), np.uint64(BIG)], np.uint64),
        ([np.uint64(2**53 + 1), -1], np.int64),
        ([np.uint64(1), np.int32(-1)], np.int64),
        ([np.int8(-1), np.uint64(BIG)], object),
        ([np.array(-1), np.array(BIG)], object),
        ([np.int64(1), 2**70], object),
        ([0.5, 2**53 + 1], object),
        ([np.int64(2**53 + 1), np.float32(0.5)], object),
        ([1, 0.5, 2**60], np.float64),
        ([np.uint8(200), np.int8(-1)], np.int16),
        ([1, BIG], None),
        ([-1, BIG], object),
    ],
    ids=str,
)
def test_integers_are_never_rounded(numbers, dtype):
    exact = [np.asarray(number).item() for number in numbers]
    sparse = [rs.SparseTensor([[0]], np.array([number]), [1]) for number in numbers]
    for batch in (
        only(of(*numbers).batch(9)),
        only(of(*numbers).padded_batch(9)),
        only(of(*[[number] for number in numbers]).batch(9)),
        only(of(*[[number] for number in numbers], []).padded_batch(9))[:-1],
        only(of([numbers]).batch(1)),
        only(of(*map(np.atleast_1d, numbers)).batch(9)),
        only(of(*sparse).batch(9)).values,
        only(rs.Dataset.from_tensor_slices([numbers])),
    ):
        assert [np.asarray(number).item() for number in batch.ravel()] == exact
        assert dtype is None or batch.dtype == dtype
    assert plain(only(rs.Dataset.from_tensor_slices(numbers).batch(9))) == exact


def test_a_column_of_large_unsigned_ints_does_not_wrap():
    column = Array(np.array([1, 2, 3, BIG], np.uint64), PYTHON)
    assert plain(stack_block(column, 2).rows()) == [[1, 2], [3, BIG]]


@pytest.mark.parametrize("method", ["batch", "padded_batch"])
def test_integer_tensors_are_not_rounded_either(method):
    def batch(*tensors):
        return only(getattr(of(*tensors), method)(2)).tolist()

    assert batch(torch.tensor([0.5]), torch.tensor([2**24 + 1])) == [[0.5], [2**24 + 1]]
    assert batch(torch.tensor([1], dtype=torch.int8), torch.tensor([2**40])) == [[1], [2**40]]
    with pytest.raises(rs.errors.InvalidArgumentError, match="without rounding"):
        batch(torch.tensor([0.5]), torch.tensor([2**53 + 1]))


def test_a_padding_value_that_does_not_fit_is_refused():
    with pytest.raises(rs.errors.InvalidArgumentError, match="-1 does not fit values of uint64"):
        only(of([BIG]).padded_batch(1, padding_values=-1))


@pytest.mark.parametrize("make", [np.ones, torch.ones], ids=["array", "tensor"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", -100), ("uint8", 256), ("int64", 0.5), ("int32", np.nan), ("bool", 2), ("float16", -1e9)],
)
def test_tensors_and_arrays_refuse_the_same_padding_values(make, dtype, value):
    rows = of(*[make(n, dtype=getattr(np if make is np.ones else torch, dtype)) for n in (1, 2)])
    with pytest.raises(rs.errors.InvalidArgumentError, match="does not fit"):
        only(rows.padded_batch(2, padding_values=value))
    assert only(rows.padded_batch(2, padding_values=1)).tolist() == [[1, 1], [1, 1]]


TEN = rs.Dataset.range(10)


@pytest.mark.parametrize(
    ("batches", "count"),
    [
        (TEN.batch(4), 10),
        (TEN.batch(4, drop_remainder=True), 8),
        (TEN.padded_batch(4).shuffle(2).cache().apply(rs.latency_stats("t")).prefetch(1).repeat(2), 20),
        (TEN.apply(rs.map_and_batch(abs, 3)).concatenate(TEN.batch(4)), 20),
        (TEN.batch(3, drop_remainder=True).skip(1), 6),
        (TEN.batch(3, drop_remainder=True).batch(2).unbatch(), 9),
        (rs.Dataset.from_tensor_slices({"x": np.zeros((5, 3))}), 15),
        (TEN.map(lambda x: [x, x], output_signature=rs.TensorSpec([2], int)), 20),
        (TEN.take(0).map(list), 0),
        (TEN.batch(4).repeat(), rs.INFINITE_CARDINALITY),
        (TEN.repeat().batch(4), rs.INFINITE_CARDINALITY),
        (TEN.batch(4).skip(1), rs.UNKNOWN_CARDINALITY),
        (TEN.batch(4).map(np.unique), rs.UNKNOWN_CARDINALITY),
        (TEN.batch(4, collate_fn=np.unique), rs.UNKNOWN_CARDINALITY),
        (TEN.filter(bool).batch(4, drop_remainder=True), rs.UNKNOWN_CARDINALITY),
    ],
)
def test_unbatch_keeps_a_known_cardinality(batches, count):
    assert batches.unbatch().cardinality() == count
    assert count < 0 or sum(1 for _ in placed(batches.unbatch())) == count
