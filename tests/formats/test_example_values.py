"""Encoding and parsing Examples, on both sides of the batch size at which the decoder changes."""

import numpy as np
import pytest

from raydata_stats.engine.data.blocks import Records
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.example.parsing import (
    FixedLenFeature,
    VarLenFeature,
    encode_example,
    parse_examples,
    parse_single_example,
)


@pytest.mark.parametrize(
    ("value", "feature", "expected"),
    [
        (True, FixedLenFeature([], np.int64), 1),
        (np.uint8(200), FixedLenFeature([], np.uint8), 200),
        (-(2**63), FixedLenFeature([], np.int64), -(2**63)),
        ([1, 2.5], FixedLenFeature([2], np.float64), [1.0, 2.5]),
        (np.arange(200).reshape(2, 100), FixedLenFeature([2, 100], np.int32), np.arange(200).reshape(2, 100)),
        ("é", FixedLenFeature([], bytes), "é".encode()),
        ([b"nul\0", "b"], FixedLenFeature([2], bytes), [b"nul\0", b"b"]),
        (None, FixedLenFeature([], bytes, "none"), b"none"),
        ([], FixedLenFeature([2], np.float32, [1, 2]), [1.0, 2.0]),
    ],
)
@pytest.mark.parametrize("name", ["v", "long" * 40])
def test_round_trip(name, value, feature, expected):
    record, dtype = encode_example({name: value}), object if feature.dtype is bytes else feature.dtype
    expected = np.array(expected, dtype).tolist()
    assert np.array(parse_single_example(record, {name: feature})[name], dtype).tolist() == expected
    for size in 0, 1, 20:
        column = parse_examples(np.array([record] * size, object), {name: feature})[0][name]
        assert (column.dtype, column.shape) == (dtype, (size, *feature.shape))
        assert column.tolist() == [expected] * size
        assert column.flags.writeable


@pytest.mark.parametrize("size", [3, 20])
def test_variable_lengths(size):
    records = [encode_example({"v": list(range(1, 1 + n % 3))}) for n in range(size)]
    sparse = parse_examples(records, {"v": VarLenFeature(np.int64)})[0]["v"]
    assert sparse.to_dense().tolist() == [[[0, 0], [1, 0], [1, 2]][n % 3] for n in range(size)]


@pytest.mark.parametrize("size", [1, 20])
@pytest.mark.parametrize("value", [7, -7, 0.5, [1, 2], [0.5] * 40, b"abc"], ids=repr)
def test_a_block_is_parsed_to_columns_of_their_own(size, value):
    block = Records.of([encode_example({"v": value})] * size)
    feature = FixedLenFeature(np.shape(value), np.asarray(value).dtype)
    column = parse_examples(block, {"v": feature})[0]["v"]
    assert column.tolist() == [value] * size
    assert column.flags.writeable and not np.shares_memory(column, block.data)


def test_reads_of_empty_records_and_of_text():
    features = {"v": FixedLenFeature([], np.int64, 3)}
    assert parse_examples(Records.of([b""] * 20), features)[0]["v"].tolist() == [3] * 20
    with pytest.raises(InvalidArgumentError, match="is bytes, not str"):
        parse_examples(Records.of([""] * 20, text=True), features)


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (encode_example({}), "'v' is missing from record 1 of the batch"),
        (encode_example({"v": [1, 2]}), "'v' has 2 values in record 1 of the batch"),
        (encode_example({"v": 0.5}), "'v' is stored as float_list"),
        (encode_example({"v": 300}), "'v' holds 300, which is no uint8"),
        (b"\xff\xff", "not a serialized Example"),
        ("text", "is bytes, not str"),
    ],
)
def test_records_that_do_not_fit(size, record, message):
    records = [encode_example({"v": 1})] * size
    records[1] = record
    with pytest.raises(InvalidArgumentError, match=message):
        parse_examples(records, {"v": FixedLenFeature([], np.uint8)})


@pytest.mark.parametrize("value", [2**63, [1, "a"], {"a": 1}, 1j, [[1], [2, 3]]], ids=repr)
def test_values_that_cannot_be_stored(value):
    with pytest.raises(InvalidArgumentError, match="feature 'v' cannot be stored"):
        encode_example({"v": value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], str), "dtype is a NumPy integer or float, or bytes"),
        (([2], np.int64, 0), "does not fill shape"),
        (([], np.int64, 0.5), "is not of dtype"),
        (([-1], np.int64), "at least 0"),
    ],
)
def test_wrong_features(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        FixedLenFeature(*arguments)


@pytest.mark.parametrize(
    "value", [1e300, [1, -1e39], np.array([np.nan, 1e300]), [0.5, 10**400], np.ma.array([1, 2], mask=[0, 1])]
)
def test_a_value_that_an_example_would_lose_is_refused(value):
    with pytest.raises(InvalidArgumentError, match="feature 'v' cannot be stored"):
        encode_example({"v": value})


def test_infinity_is_kept_but_never_made():
    record = encode_example({"v": [np.inf, np.nan, 1e38]})
    parsed = parse_single_example(record, {"v": FixedLenFeature([3], np.float32)})["v"]
    np.testing.assert_array_equal(parsed, np.array([np.inf, np.nan, 1e38], np.float32))
    with pytest.raises(InvalidArgumentError, match="which is no float16"):
        parse_single_example(record, {"v": FixedLenFeature([3], np.float16)})
