"""What checkpoints know of the readers. None of these texts may change."""

import pytest

from raydata_stats.api import readers
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.jsonl import JsonLinesFormat
from raydata_stats.formats.parquet import ParquetFormat
from raydata_stats.formats.text import TextLineFormat
from raydata_stats.formats.tfrecord import TFRecordFormat

IDENTITIES = {
    "TFRecordFormat(compression_type=None)": TFRecordFormat(),
    "TFRecordFormat(compression_type='')": TFRecordFormat(""),
    "TextLineFormat(compression_type=None, encoding=None, skip_rows=0)": TextLineFormat(),
    "TextLineFormat(compression_type='GZIP', encoding='cp1252', skip_rows=2)": TextLineFormat(
        "GZIP", "cp1252", 2
    ),
    "JsonLinesFormat(compression_type=None, encoding='utf-8', skip_rows=0, columns=None)": JsonLinesFormat(),
    "JsonLinesFormat(compression_type=None, encoding='utf-8', skip_rows=1, columns=('a',))": JsonLinesFormat(
        skip_rows=1, columns=["a"]
    ),
    "CsvFormat(compression_type=None, encoding='utf-8', skip_rows=0, delimiter=',', columns=None, "
    "column_names=None, column_types=None)": CsvFormat(),
    "CsvFormat(compression_type=None, encoding='utf-8', skip_rows=0, delimiter='\\t', columns=('b',), "
    "column_names=('a', 'b'), column_types={'b': 'int'})": CsvFormat(
        delimiter="\t", columns=["b"], column_names=["a", "b"], column_types={"b": int}
    ),
    "TextLineFormat(compression_type=None, encoding=None, skip_rows=0, newline='\\n')": TextLineFormat(
        newline="\n"
    ),
    "ParquetFormat(columns=None)": ParquetFormat(),
    "ParquetFormat(columns=None, keep_dtypes=True, fill_nulls=0)": ParquetFormat(None, True, 0),
    "ParquetFormat(columns=('a', 'b'))": ParquetFormat(["a", "b"]),
}


@pytest.mark.parametrize("identity", IDENTITIES)
def test_identities(identity):
    assert IDENTITIES[identity].identity == identity


@pytest.mark.parametrize("name", ["read_file", "read_records", "split_label"])
def test_function_names(name):
    assert getattr(readers, name).__name__ == name
