"""The formats behind the public readers: errors in the stream, sharding and checkpoints."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import placed

import raydata_stats as rs
from raydata_stats.formats import byte_stream
from raydata_stats.formats.tfrecord import frame


def local(dataset):
    options = rs.Options()
    options.placement = "local"
    return dataset.with_options(options)


def parquet_bytes(numbers):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": numbers}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


CONTENT = {
    rs.TFRecordDataset: lambda numbers: b"".join(frame(b"%d" % n) for n in numbers),
    rs.TextLineDataset: lambda numbers: "".join(f"{n}\n" for n in numbers),
    rs.CsvDataset: lambda numbers: "n\n" + "".join(f"{n}\n" for n in numbers),
    rs.JsonLinesDataset: lambda numbers: "".join(f'{{"n": {n}}}\n' for n in numbers),
    rs.ParquetDataset: parquet_bytes,
}


def numbers(records):
    return [int(record["n"] if isinstance(record, dict) else record) for record in records]


@pytest.fixture(params=CONTENT, ids=lambda reader: reader.__name__)
def open_files(request, write, monkeypatch):
    """Reads 0 to 9 from two files."""
    monkeypatch.setattr(byte_stream, "READ_BYTES", 25)
    paths = [write(CONTENT[request.param](list(range(n, n + 5))), f"part {n}") for n in (0, 5)]
    return lambda **options: local(request.param(paths, **options))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_shards_hold_every_record_once(open_files, count):
    shards = [numbers(open_files(shard=(count, index))) for index in range(count)]
    assert all(shards)
    assert sorted(n for shard in shards for n in shard) == list(range(10))


def test_a_checkpoint_after_every_record(open_files):
    with iter(open_files()) as iterator:
        states = [pickle.dumps(iterator.state_dict()) for _ in iterator]
    assert len(states) == 10
    for index, state in enumerate(states):
        with iter(open_files()) as resumed:
            resumed.load_state_dict(pickle.loads(state))
            assert numbers(resumed) == list(range(index + 1, 10))


@pytest.mark.parametrize(
    ("reader", "damaged"),
    [
        (rs.TFRecordDataset, frame(b"0") + frame(b"1")[:-4] + bytes(4) + frame(b"2") + b"cut"),
        (rs.CsvDataset, 'n\n0\n1,1\n2\n"3'),
        (rs.JsonLinesDataset, '{"n": 0}\n{"n"\n{"n": 2}\n{'),
    ],
    ids=["TFRecord", "Csv", "JsonLines"],
)
def test_reading_moves_on_within_a_file_and_to_the_next(reader, damaged, write):
    dataset = reader([write(damaged, "damaged"), write(CONTENT[reader]([4]), "sound")])
    with pytest.raises(rs.errors.DataLossError, match=r"damaged, .*offset \d+"):
        list(local(dataset))
    assert numbers(local(dataset.ignore_errors())) == [0, 2, 4]


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_file_that_is_overwritten_while_it_is_read_is_refused_unless_it_only_grows(write, mode):
    path = write(f"{'old':99}\n" * 20_000)
    with iter(placed(rs.TextLineDataset(path).batch(1000))) as iterator:
        next(iterator)
        with open(path, mode) as file:
            file.write(f"{'new':99}\n" * 20_000)
        if mode == "a":
            assert sum(map(len, iterator)) == 39_000
        else:
            with pytest.raises(rs.errors.FailedPreconditionError, match="changed while it was being read"):
                for batch in iterator:
                    assert all(line.startswith(b"old") for line in batch)
