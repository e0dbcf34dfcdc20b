"""Parquet files, and the formats' need of pyarrow."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_reading import assert_resumes, items, pieces, records

from raydata_stats import limits
from raydata_stats.engine.data.blocks import Array, Objects, Records
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats import parquet, parquet_sizes
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.file import File
from raydata_stats.formats.jsonl import JsonLinesFormat
from raydata_stats.formats.parquet import ParquetFormat

ROWS = [
    {"id": n, "name": None if n % 4 else "é", "tokens": [n] * (n % 3), "box": {"x": n / 2}, "raw": b"\0"}
    for n in range(25)
]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_UNIT_ROWS", 4)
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


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        *[(np.arange(9).astype(dtype), Array) for dtype in ("?", "i1", "u4", "i8", "f4", "f8")],
        *[(np.arange(9).astype(dtype), Objects) for dtype in ("u8", "f2", "M8[ms]")],
        *[(pa.array(["é", "", "ab"] * 3, t), Records) for t in ("string", "large_string", "binary")],
        (pa.array([""] * 9), Records),
        (pa.array([1, None, 2] * 3), Objects),
        (pa.array([[1]] * 9), Objects),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(pa.array(value).type),
)
def test_a_column_is_held_in_the_cheapest_block_that_gives_its_values(column, kind, path):
    table = pa.table({"v": column})
    pq.write_table(table, path)
    assert repr(records(ParquetFormat(), path)) == repr(table.to_pylist())
    (block,) = next(ParquetFormat().read(File(path))).records.columns
    assert type(block) is kind and (kind is not Array or block.values.dtype == column.dtype)
    assert repr(next(ParquetFormat().read(File(path), [0, 5])).records.rows()) == repr(table[5:].to_pylist())


def test_numbers_are_read_without_importing_pandas(path):
    script = f"""
import sys
from raydata_stats.formats.file import File
from raydata_stats.formats.parquet import ParquetFormat
list(ParquetFormat(["id"]).read(File({path!r})))
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pieces_are_bounded_by_the_size_of_decoded_rows(tmp_path):
    path = str(tmp_path / "repeats")
    pq.write_table(pa.table({"v": ["x" * 300] * 60_000}), path)  # a few bytes in the file
    sizes = [piece.records.nbytes for piece in ParquetFormat().read(File(path))]
    assert sum(sizes) >= 300 * 60_000 and max(sizes) <= 1.1 * parquet._PIECE_BYTES


@pytest.mark.parametrize("damage", ["page", "text"])
def test_the_steps_before_damage_in_a_piece_arrive(damage, path):
    texts = [b"row %d" % n if n != 18 or damage == "page" else b"\xed\xa0\x80" for n in range(30)]
    pages = {"data_page_size": 1, "write_batch_size": 2, "write_page_checksum": True}
    table = pa.table({"v": pa.array(texts).view(pa.string())})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_statistics=False, **pages)
    Path(path).write_bytes(Path(path).read_bytes().replace(b"row 18", b"rOw 18"))
    *found, error = items(ParquetFormat(), path)
    assert found == table[:16].to_pylist()
    assert isinstance(error, DataLossError) and "14 rows cannot be read" in str(error)
    assert_resumes(ParquetFormat(), path)


@pytest.mark.parametrize("size", [0, 500])
def test_a_cut_file(size, path, write):
    with pytest.raises(DataLossError, match="is not a Parquet file, or is damaged"):
        records(ParquetFormat(), write(Path(path).read_bytes()[:size]))


def test_a_table_without_rows(path):
    pq.write_table(pa.Table.from_pylist(ROWS)[:0], path)
    assert records(ParquetFormat(), path) == []


def test_rows_past_the_limit_are_refused(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1000)
    pq.write_table(pa.table({"raw": [bytes(100_000)]}), path, compression="zstd")
    with pytest.raises(DataLossError, match="past the limit"):
        records(ParquetFormat(), path)


def test_missing_pyarrow_gives_the_install_command(monkeypatch, write):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for format in CsvFormat, ParquetFormat:
        with pytest.raises(ImportError, match="pip install pyarrow"):
            format()
    assert records(JsonLinesFormat(), write("{}")) == [{}]


def test_two_columns_of_one_name_are_refused(path):
    pq.write_table(pa.table([[1], [2], [3]], names=["a", "b", "a"]), path)
    for columns in None, ["a"]:
        with pytest.raises(InvalidArgumentError, match="two columns named 'a'"):
            records(ParquetFormat(columns), path)
    assert records(ParquetFormat(["b"]), path) == [{"b": 2}]
    pq.write_table(pa.table({"box": pa.StructArray.from_arrays([[1], [2]], ["x", "x"])}), path)
    with pytest.raises(InvalidArgumentError, match=r"two columns named 'box\.x'"):
        records(ParquetFormat(keep_dtypes=True), path)


NESTINGS = {
    "plain": lambda values: values,
    "large": lambda values: values.cast(pa.large_string()),
    "dictionary": lambda values: values.dictionary_encode(),
    "list": lambda values: pa.ListArray.from_arrays([0, *range(len(values) + 1)], values),
    "struct": lambda values: pa.StructArray.from_arrays([pa.nulls(len(values), "int8"), values], ["n", "s"]),
    "map": lambda values: pa.MapArray.from_arrays(range(len(values) + 1), ["k"] * len(values), values),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("small_rows", [0, 1500])
def test_a_large_value_that_repeats_is_decoded_a_few_rows_at_a_time(nesting, small_rows, path, monkeypatch):
    monkeypatch.setattr(parquet_sizes, "MAX_DECODED_BYTES", 1_000_000)
    table = pa.table({"v": NESTINGS[nesting](pa.array(["a"] * small_rows + ["x" * 10_000] * 500))})
    pq.write_table(table, path)
    blocks = [piece.records for piece in ParquetFormat().read(File(path))]
    assert 50 <= max(map(len, blocks)) <= 100
    assert [row for block in blocks for row in block.rows()] == table.to_pylist()


def test_a_row_that_repeats_a_value_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 100_000)
    monkeypatch.setattr(parquet_sizes, "MAX_DECODED_BYTES", 10_000)
    pq.write_table(pa.table({"v": [["x" * 1000] + ["y"] * 200]}), path)
    assert len(records(ParquetFormat(), path)) == 1
    pq.write_table(pa.table({"v": [["x" * 1000] * 200]}), path)
    with pytest.raises(DataLossError, match="rows of 200,000 bytes are past the limit"):
        records(ParquetFormat(), path)


@pytest.mark.parametrize("checksums", [False, True])
def test_a_dictionary_without_repeats_is_decoded_once(checksums, path, monkeypatch):
    monkeypatch.setattr(parquet_sizes, "MAX_DECODED_BYTES", 1000)
    monkeypatch.setattr(parquet_sizes, "_undecoded", lambda *_: pytest.fail("decoded twice"))
    pq.write_table(pa.table({"v": [f"{n:100}" for n in range(300)]}), path, write_page_checksum=checksums)
    assert len(records(ParquetFormat(), path)) == 300
