"""Parquet files, and the formats' need of pyarrow."""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_reading import assert_resumes, items, pieces, records

from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.sources import parquet
from raydata_stats.sources.csv import CsvFormat
from raydata_stats.sources.jsonl import JsonLinesFormat
from raydata_stats.sources.parquet import ParquetFormat

ROWS = [
    {"id": n, "name": None if n % 4 else "é", "tokens": [n] * (n % 3), "box": {"x": n / 2}, "raw": b"\0"}
    for n in range(25)
]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_STEP_ROWS", 4)
    path = str(tmp_path / "my rows.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=10, write_page_checksum=True)
    return path


def test_rows(path):
    assert records(ParquetFormat(), path) == ROWS
    assert_resumes(ParquetFormat(), path)


def test_columns(path):
    chosen = ParquetFormat(columns=["tokens", "box"])
    assert records(chosen, path) == [{"tokens": row["tokens"], "box": row["box"]} for row in ROWS]
    some, every = (sum(sum(sizes) for _, sizes, _ in pieces(f, path)) for f in (chosen, ParquetFormat()))
    assert 0 < some < every < Path(path).stat().st_size
    with pytest.raises(InvalidArgumentError, match="has no column 'z'"):
        records(ParquetFormat(columns=["z"]), path)


def test_reading_moves_on_after_a_damaged_row_group(path):
    chunk = pq.read_metadata(path).row_group(1).column(0)
    data = bytearray(Path(path).read_bytes())
    data[chunk.data_page_offset - 1] ^= 0xFF
    Path(path).write_bytes(data)
    found = items(ParquetFormat(), path)
    error = found.pop(10)
    assert found == ROWS[:10] + ROWS[20:]
    assert str(error).startswith(f"{path}, row group 1 (offset {chunk.dictionary_page_offset}): 10 rows")
    assert_resumes(ParquetFormat(), path)


@pytest.mark.parametrize("size", [0, 500])
def test_a_cut_file(size, path, write):
    with pytest.raises(DataLossError, match="is not a Parquet file, or is damaged"):
        records(ParquetFormat(), write(Path(path).read_bytes()[:size]))


def test_a_table_without_rows(path):
    pq.write_table(pa.Table.from_pylist(ROWS)[:0], path)
    assert records(ParquetFormat(), path) == []


def test_rows_past_the_limit_are_refused(path, monkeypatch):
    monkeypatch.setattr(parquet.limits, "MAX_RECORD_BYTES", 1000)
    pq.write_table(pa.table({"raw": [bytes(100_000)]}), path, compression="zstd")
    with pytest.raises(DataLossError, match="past the limit"):
        records(ParquetFormat(), path)


def test_missing_pyarrow_gives_the_install_command(monkeypatch, write):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for format in CsvFormat, ParquetFormat:
        with pytest.raises(ImportError, match="pip install pyarrow"):
            format()
    assert records(JsonLinesFormat(), write("{}")) == [{}]
