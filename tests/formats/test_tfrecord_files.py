"""TFRecord files: those that TensorFlow wrote, our own, and damaged or hostile ones."""

import gzip
import json
import random
import zlib
from pathlib import Path

import pytest
from format_reading import allocating_at_most, assert_resumes, items, pieces, records

from raydata_stats import errors
from raydata_stats.engine.data.blocks import Records
from raydata_stats.formats import tfrecord
from raydata_stats.formats.file import File
from raydata_stats.formats.paths import Finder
from raydata_stats.formats.tfrecord import TFRecordFormat, TFRecordWriter, _checksum, frame

REFERENCE = Path(__file__).parents[1] / "reference/tfrecord"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
RECORDS = [random.Random(size).randbytes(size) for size in (5, 0, 1, 300, 0, 17, 128)]
COMPRESS = {"": bytes, "GZIP": gzip.compress, "ZLIB": zlib.compress}


def recorded(name):
    case = EXPECTED["files"][name]
    whole = EXPECTED["files"][case.get("records_are_a_prefix_of", name)]
    return [bytes.fromhex(record) for record in whole["records_hex"][: case["record_count"]]]


@pytest.mark.parametrize("name", EXPECTED["files"])
def test_reference_files(name, any_read_size):
    case = EXPECTED["files"][name]
    found = items(TFRecordFormat(case["compression"]), str(REFERENCE / name))
    count = case["record_count"]
    assert found[:count] == recorded(name)
    if case["error"] or name == "truncated_header.tfrecord":  # TensorFlow ends that one quietly.
        assert isinstance(found[count], errors.DataLossError)
        assert f"{name}, offset " in str(found[count])
    else:
        assert len(found) == count


@pytest.mark.parametrize("case", EXPECTED["open_errors"], ids=lambda c: f"{c['file']}-{c['compression']}")
def test_reference_open_errors(case):
    found = items(TFRecordFormat(case["compression"]), str(REFERENCE / case["file"]))
    assert [type(error).__name__ for error in found] == ([case["error"]] if case["error"] else [])


@pytest.mark.parametrize("name", ["plain.tfrecord", "examples.tfrecord", "zero_length_records.tfrecord"])
def test_the_writer_gives_tensorflows_bytes(name, tmp_path):
    with TFRecordWriter(tmp_path / name) as writer:
        for record in recorded(name):
            writer.write(record)
    assert (tmp_path / name).read_bytes() == (REFERENCE / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "compression", "decompress"),
    [
        ("a b", None, bytes),
        ("a.gz", None, gzip.decompress),
        ("a.gz", "", bytes),
        ("a", "GZIP", gzip.decompress),
        ("a", "ZLIB", zlib.decompress),
    ],
)
def test_round_trip(name, compression, decompress, tmp_path):
    written = [*RECORDS, random.Random(0).randbytes(1_500_000), b"last"]
    with TFRecordWriter(tmp_path / name, compression) as writer:
        for record in written:
            writer.write(record)
    assert decompress((tmp_path / name).read_bytes()) == b"".join(map(frame, written))
    assert records(TFRecordFormat(compression), str(tmp_path / name)) == written


@pytest.mark.parametrize("compression", COMPRESS)
def test_flushed_records_can_be_read(compression, tmp_path):
    with TFRecordWriter(tmp_path / "a", compression) as writer:
        writer.write(bytearray(b"one"))
        writer.flush()
        assert items(TFRecordFormat(compression), str(tmp_path / "a"))[0] == b"one"


def test_misusing_the_writer(tmp_path):
    with pytest.raises(errors.NotFoundError, match="the directory of"):
        TFRecordWriter(tmp_path / "missing/a")
    with pytest.raises(errors.InvalidArgumentError, match="'GZIP', 'ZLIB'"):
        TFRecordWriter(tmp_path / "a", "snappy")
    with TFRecordWriter(tmp_path / "a") as writer, pytest.raises(TypeError, match="must be bytes"):
        writer.write("text")
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        writer.write(b"late")


def test_concatenated_gzip_files(write, any_read_size):
    path = write(b"".join(gzip.compress(frame(record)) for record in RECORDS), "all.gz")
    assert records(TFRecordFormat(), path) == RECORDS


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_a_missing_compression_type_is_named(compression, write):
    with pytest.raises(errors.DataLossError, match=f"compression_type='{compression}'"):
        records(TFRecordFormat(), write(COMPRESS[compression](frame(b"record"))))


def test_reading_moves_on_after_a_damaged_record(write, any_read_size):
    path = write(frame(b"one") + frame(b"two").replace(b"two", b"twO") + frame(b"three"))
    first, error, last = items(TFRecordFormat(), path)
    assert (first, last) == (b"one", b"three")
    assert str(error) == f"{path}, offset 19: a record fails its checksum"
    assert [size for _, sizes, _ in pieces(TFRecordFormat(), path) for size in sizes] == [19, 19, 21]


def test_sound_records_are_verified_together_and_stay_where_they_were_read(write, monkeypatch):
    data = b"".join(map(frame, RECORDS))
    monkeypatch.setattr(tfrecord, "_is_sound", lambda _: pytest.fail("verified alone"))
    (piece,) = TFRecordFormat().read(File(write(data)))
    assert isinstance(piece.records, Records) and piece.records.rows() == RECORDS
    assert piece.records.data.tobytes() == data


def test_the_same_damage_in_two_records_does_not_cancel(write):
    path = write(frame(b"one").replace(b"one", b"onE") * 2 + frame(b"two"))
    assert [type(item) for item in items(TFRecordFormat(), path)] == [errors.DataLossError] * 2 + [bytes]


def test_the_limit_holds_for_a_record_that_is_at_hand(write, monkeypatch):
    path = write(frame(b"one") + frame(b"eleven long") + frame(b"two"))
    monkeypatch.setattr(tfrecord.limits, "MAX_RECORD_BYTES", 10)
    first, error = items(TFRecordFormat(), path)
    assert first == b"one" and "offset 19: a record of 11 bytes is past the limit" in str(error)


def test_a_large_record_is_held_once(write):
    path = write(frame(bytes(32 << 20)))
    with allocating_at_most(48 << 20):  # the record, and the buffer that held its header
        assert [piece.records.nbytes for piece in TFRecordFormat().read(File(path))] == [32 << 20]


def test_no_flipped_byte_or_cut_goes_unnoticed(write):
    written = [b"one", b"", b"three"]
    data = b"".join(map(frame, written))
    for at in range(len(data)):
        damaged = [data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]]
        if at not in (0, 19, 35):
            damaged.append(data[:at])
        for content in damaged:
            found = items(TFRecordFormat(), write(content))
            assert sum(isinstance(item, errors.DataLossError) for item in found) == 1
            assert all(a == b or isinstance(a, Exception) for a, b in zip(found, written, strict=False))


@pytest.mark.parametrize("compression", COMPRESS)
def test_resuming(compression, write, any_read_size):
    data = b"".join(map(frame, RECORDS))
    damaged = data + frame(b"bad").replace(b"bad", b"Bad") + data + frame(b"cut")[:-1]
    assert_resumes(TFRecordFormat(compression), write(COMPRESS[compression](damaged)))


def header(length):
    return length.to_bytes(8, "little") + _checksum(length.to_bytes(8, "little"))


@pytest.mark.parametrize(
    ("start", "message"),
    [(header(1 << 40), "1,099,511,627,776 bytes is past the limit"), (b"", "not a TFRecord file")],
    ids=["terabyte", "zeros"],
)
def test_a_compression_bomb_is_refused_unread(start, message, write):
    path = write(gzip.compress(start) + gzip.compress(bytes(1 << 22)) * 1000, "bomb.gz")
    with allocating_at_most(8 << 20), pytest.raises(errors.DataLossError, match=message):
        records(TFRecordFormat(), path)


@pytest.mark.parametrize(("length", "message"), [(1 << 40, "past the limit"), (1 << 30, "ends inside")])
def test_a_claimed_length_is_not_allocated(length, message, write):
    path = write(frame(b"one") + header(length) + b"little")
    with allocating_at_most(2 << 20):
        first, error = items(TFRecordFormat(), path)
    assert first == b"one"
    assert "offset 19" in str(error) and message in str(error)


def test_memory_does_not_follow_file_size(write):
    path = write(gzip.compress(frame(bytes(10_000)) * 100) * 60, "large.gz")
    with allocating_at_most(8 << 20):
        assert sum(len(piece.records) for piece in TFRecordFormat().read(File(path))) == 6000


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize(("name", "compression"), [("a", ""), ("a.gz", "GZIP"), ("a.xz", "XZ")])
@pytest.mark.parametrize("flush", [False, True])
def test_a_writer_that_raises_leaves_a_partial_file(scheme, name, compression, flush, tmp_path):
    folder = f"{scheme}{tmp_path}"
    with TFRecordWriter(f"{folder}/whole") as writer:
        writer.write(b"whole")
    with pytest.raises(KeyError), TFRecordWriter(f"{folder}/{name}") as writer:
        writer.write(b"one")
        if flush:
            writer.flush()
        raise KeyError
    assert records(TFRecordFormat(compression), f"{folder}/{name}.partial") == [b"one"]
    for pattern in folder, f"{folder}/*":
        assert [found.path for found in Finder().find(pattern)] == [f"{folder}/whole"]


def test_a_file_is_replaced_only_once_the_new_one_is_whole(write):
    path = write(frame(b"old"))
    with TFRecordWriter(path) as writer:
        writer.write(bytes(100_000))
        assert records(TFRecordFormat(), path) == [b"old"]
    assert records(TFRecordFormat(), path) == [bytes(100_000)]
