"""The lockstep decoders against protobuf: each gives the same answer, or leaves the batch alone."""

import random

import numpy as np
import pytest

from raydata_stats.engine.data.blocks import Records
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.example import protobuf_scan as wire
from raydata_stats.formats.example.any_layout import decode_batch
from raydata_stats.formats.example.codec import DTYPES, decode_example, encode_example
from raydata_stats.formats.example.fixed_layout import decode_rows
from raydata_stats.formats.example.protobuf_scan import Unusual

NAMES = ["", "a", "b", "ab", "a\0", "é", "sixsix", "seven_7", "image/encoded", "image/encodeD", "n" * 127]
INTS = [0, 1, -1, 127, 128, -(2**63), 2**63 - 1, *(2 ** (7 * n) - d for n in range(2, 9) for d in (0, 1))]
TELLING_BYTES = [0x00, 0x01, 0x02, 0x08, 0x0A, 0x0D, 0x12, 0x1A, 0x7F, 0x80, 0x81, 0xFF]


def values(draw, kind, count):
    if kind == "int64_list":
        return np.array([draw.choice([*INTS, draw.getrandbits(20)]) for _ in range(count)], np.int64)
    if kind == "float_list":
        return np.array([draw.choice([0.0, -0.0, np.inf, draw.random()]) for _ in range(count)], np.float32)
    return [draw.randbytes(draw.choice([0, 1, 5, 5, 130, 17_000 // count])) for _ in range(count)]


def batch(draw):
    """Sound records, and some of their features to ask for."""
    kinds = {name: draw.choice(list(DTYPES)) for name in draw.sample(NAMES, draw.randint(1, 5))}
    counts = draw.choice([[1], [1], [0, 1], [0, 1, 2, 3], [1, 30, 31, 32, 123, 124]])
    records = []
    for _ in range(draw.randint(1, 5)):
        names = draw.sample(list(kinds), draw.choice([len(kinds), draw.randint(0, len(kinds))]))
        features = {name: values(draw, kinds[name], draw.choice(counts)) for name in names}
        records.append(encode_example(features) if features or draw.random() < 0.5 else b"")
    wanted = draw.sample([*kinds.items(), ("absent", "int64_list")], draw.randint(1, len(kinds)))
    return records, tuple(sorted(wanted, key=lambda pair: pair[1]))


def mutated(draw, record):
    data = bytearray(record)
    for _ in range(draw.choice([1, 1, 2])):
        at = draw.randint(0, min(len(data), draw.choice([24, 200, len(data)])))
        byte = bytes([draw.choice([*TELLING_BYTES, draw.getrandbits(8)])])
        match draw.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + 1]
            case 2:
                data[at:at] = byte
            case 3:
                data += record
            case _:
                data[at : at + 1] = byte
    return bytes(data)


def field(draw, number, content):
    """A length-delimited field, now and then with a padded length, a twin or an unknown neighbour."""
    size = max(1, -(-len(content).bit_length() // 7)) + draw.choices([0, 1, 4, 5], [60, 2, 1, 1])[0]
    length = bytes(len(content) >> 7 * n & 0x7F | (0x80 if n < size - 1 else 0) for n in range(size))
    encoded = bytes([number << 3 | 2]) + length + content
    return draw.choices([encoded, encoded * 2, encoded + b"\x28\x01", b""], [80, 1, 1, 1])[0]


def handmade(draw, wanted):
    """A record that is well framed, but as no serializer would write it."""
    entries = b""
    for name, kind in draw.choices(wanted, k=draw.choice([1, 1, 2])):
        packed = bytes(draw.choices([0x80, 0xFF], k=draw.randint(0, 11))) + draw.randbytes(draw.randint(0, 2))
        feature = field(draw, list(DTYPES).index(kind) + 1, field(draw, 1, packed))
        parts = [field(draw, 1, name.encode()), field(draw, 2, feature)]
        entries += field(draw, 1, b"".join(parts if draw.random() < 0.95 else parts[::-1]))
    return field(draw, 1, entries)


def scattered(records):
    """The records out of order in a read-only buffer, with or without misleading bytes around them."""
    draw = random.Random(b"".join(records))
    data, starts = bytearray(), np.zeros(len(records), np.int64)
    for index in draw.sample(range(len(records)), len(records)):
        data += bytes(draw.choices(TELLING_BYTES, k=draw.choice([0, 0, 16])))
        starts[index] = len(data)
        data += records[index]
    return Records(bytes(data), starts, starts + [len(record) for record in records])


@pytest.fixture(autouse=True, params=[4, wire._AT_ONCE], ids="{}_at_once".format)
def any_band_size(request, monkeypatch):
    monkeypatch.setattr(wire, "_AT_ONCE", request.param)


def assert_agrees(records, wanted, decode=decode_batch):
    present, counts, columns = decode(scattered(records), wanted)
    decoded = [decode_example(record, wanted) for record in records]
    assert present.tolist() == [count for count, _ in decoded]
    for index, (_, kind) in enumerate(wanted):
        lists = [found[index] for _, found in decoded]
        assert counts[index].tolist() == [-1 if stored is None else len(stored) for stored in lists]
        expected = np.array([value for stored in lists for value in stored or ()], DTYPES[kind])
        assert columns[index].dtype == expected.dtype
        assert repr(columns[index].tolist()) == repr(expected.tolist())  # tells -0.0 from 0.0, and takes NaN


@pytest.mark.parametrize("seed", range(3))
def test_what_serializers_write_is_never_left_to_protobuf(seed):
    draw = random.Random(seed)
    for _ in range(150):
        assert_agrees(*batch(draw))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("damage", ["mutated", "handmade"])
def test_odd_records(seed, damage):
    draw, agreed, refused = random.Random(seed), 0, 0
    for _ in range(100):
        sound, wanted = batch(draw)
        for _ in range(10):
            records, index = list(sound), draw.randrange(len(sound))
            records[index] = mutated(draw, sound[index]) if damage == "mutated" else handmade(draw, wanted)
            try:
                assert_agrees(records, wanted)
                agreed += 1
            except Unusual:
                refused += 1
            except InvalidArgumentError:
                pytest.fail(f"only protobuf refuses {records[index].hex()} for {wanted}")
    assert agreed > 100 and refused > 100


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_a_table(seed):
    draw, agreed, refused = random.Random(seed), 0, 0
    for _ in range(100):
        kinds = {name: draw.choice(["int64_list", "float_list"]) for name in draw.sample(NAMES[:-1], 4)}
        sound = [
            encode_example({name: values(draw, kind, 1) for name, kind in kinds.items()}) for _ in range(3)
        ]
        wanted = tuple(draw.sample(list(kinds.items()), draw.randint(1, 4)))
        assert_agrees(sound, wanted, decode_rows)
        for _ in range(20):
            records, index = list(sound), draw.randrange(3)
            records[index] = mutated(draw, sound[index]) if draw.random() < 0.9 else handmade(draw, wanted)
            try:
                assert_agrees(records[: draw.randint(index + 1, 3)], wanted, decode_rows)
                agreed += 1
            except Unusual:
                refused += 1
    assert agreed > 100 and refused > 100
