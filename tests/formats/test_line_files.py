"""Text and JSON Lines files, and what all three text formats share."""

import gzip
import lzma

import pytest
from format_reading import allocating_at_most, assert_resumes, items, pieces, records

from raydata_stats.engine.data.blocks import Records
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats import byte_stream, lines
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.file import File
from raydata_stats.formats.jsonl import JsonLinesFormat
from raydata_stats.formats.text import TextLineFormat

ROWS = [{"id": 1, "name": "Zoë"}, {"id": 2, "name": "a, b"}]
CLEAN = {
    TextLineFormat: ("Zoë\n\n a, b \n", ["Zoë", "", " a, b "]),
    JsonLinesFormat: ('{"id": 1, "name": "Zoë"}\n{"id": 2, "name": "a, b"}\n', ROWS),
    CsvFormat: ('id,name\n1,Zoë\n2,"a, b"\n', ROWS),
}
SAVED = {
    "clean": (str.encode, {}),
    "bom": (lambda text: text.encode("utf-8-sig"), {}),
    "crlf": (lambda text: text.replace("\n", "\r\n"), {}),
    "cr": (lambda text: text.replace("\n", "\r"), {}),
    "no last newline": (lambda text: text[:-1], {}),
    "data.gz": (lambda text: gzip.compress(text.encode("utf-8-sig")), {}),
    "gzip": (lambda text: gzip.compress(text.encode()), {"compression_type": "GZIP"}),
    "cp1252": (lambda text: text.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (lambda text: text.replace("\n", "\r\n").encode("utf-16"), {"encoding": "utf-16"}),
    "title": (lambda text: '\ufeffA "title\r\n\r\n' + text, {"skip_rows": 2}),
}
every_format = pytest.mark.parametrize("format", CLEAN)


@every_format
@pytest.mark.parametrize("form", SAVED)
def test_reads_the_same_as_a_clean_file(format, form, write, any_read_size):
    (text, expected), (save, options) = CLEAN[format], SAVED[form]
    path = write(save(text), f"my files/{form}")
    assert records(format(**{"encoding": "utf-8", **options}), path) == expected


@every_format
@pytest.mark.parametrize("form", SAVED)
def test_resuming(format, form, write, monkeypatch):
    monkeypatch.setattr(byte_stream, "READ_BYTES", 5)
    save, options = SAVED[form]
    assert_resumes(format(**options), write(save(CLEAN[format][0]), form))


@pytest.mark.parametrize("format", [CsvFormat, JsonLinesFormat])
def test_blank_rows_are_skipped(format, write, any_read_size):
    assert records(format(), write("\n" + CLEAN[format][0].replace("\n", "\n \t\r\n\n"))) == ROWS


@every_format
@pytest.mark.parametrize("content", ["", "\ufeff"])
def test_an_empty_file_has_no_records(format, content, write):
    assert records(format(), write(content)) == []


@every_format
def test_sizes_add_up_to_the_file(format, write, any_read_size):
    content = ("title\n" + CLEAN[format][0]).encode("utf-8-sig")
    assert sum(sum(sizes) for _, sizes, _ in pieces(format(skip_rows=1), write(content))) == len(content)


@every_format
def test_only_the_undecodable_row_is_lost(format, write, any_read_size):
    text, expected = CLEAN[format]
    path = write(text.encode("cp1252"))
    error, *rest = items(format(encoding="utf-8"), path)
    assert rest == expected[1:]
    assert isinstance(error, DataLossError)
    assert str(error).startswith(f"{path}, line ") and "pass encoding" in str(error)


@every_format
def test_utf16_asks_for_an_encoding(format, write):
    with pytest.raises((DataLossError, InvalidArgumentError), match=r"pass encoding.*'utf-16'"):
        records(format(encoding="utf-8"), write(CLEAN[format][0].encode("utf-16")))


@every_format
@pytest.mark.parametrize(("compress", "message"), [(gzip.compress, "'GZIP'"), (lzma.compress, "'XZ'")])
def test_compression_is_named(format, compress, message, write):
    with pytest.raises(DataLossError, match=message):
        records(format(), write(compress(CLEAN[format][0].encode())))


@every_format
def test_a_cut_gzip_file_gives_its_rows_and_an_error(format, write):
    text, expected = CLEAN[format]
    *found, error = items(format(encoding="utf-8"), write(gzip.compress(text.encode())[:-4], "cut.gz"))
    assert found == expected
    assert isinstance(error, DataLossError) and "cut.gz, offset" in str(error)


@every_format
def test_a_compression_bomb_is_refused_at_the_row_limit(format, write):
    path = write(gzip.compress(b"x" * (1 << 22)) * 1000, "bomb.gz")
    with allocating_at_most(lines.MAX_ROW_BYTES + (4 << 20)), pytest.raises(DataLossError, match="limit"):
        records(format(), path)


@every_format
@pytest.mark.parametrize(
    "options", [{"encoding": "utf-9"}, {"encoding": "hex"}, {"skip_rows": -1}, {"compression_type": "zip"}]
)
def test_wrong_arguments(format, options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        format(**options)


def test_lines_are_bytes_without_an_encoding(write):
    assert records(TextLineFormat(), write(b"\xef\xbb\xbfa\r\n\xff\0\n")) == [b"a", b"\xff\0"]


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_lines_stay_where_they_were_read(encoding, write):
    (piece,) = TextLineFormat(encoding=encoding).read(File(write(b"a\r\n\nb\n")))
    assert isinstance(piece.records, Records) and piece.records.text == bool(encoding)
    assert piece.records.data.tobytes() == b"a\r\n\nb\n"


@pytest.mark.parametrize("content", [b"\n\r", b"\r\r\n\n\r", b"a\rb\nc\r\n\rd", b"\n\na\r"])
def test_mixed_line_ends(content, write, any_read_size):
    assert records(TextLineFormat(), write(content)) == content.splitlines()


def test_only_line_ends_end_a_line(write):
    line = "a\x0b\x0c\x1c\x85\u2028b"
    assert records(TextLineFormat(encoding="utf-8"), write(line)) == [line]


def test_a_line_longer_than_many_reads(write):
    assert records(TextLineFormat(), write(b"x" * 3_000_000 + b"\ny")) == [b"x" * 3_000_000, b"y"]


def test_json_values_are_kept_as_written(write):
    path = write('{"a": 18446744073709551617, "b": "2024-01-02"}\n{"a": "x", "c": [1, {"d": null}]}\n')
    assert records(JsonLinesFormat(), path) == [
        {"a": 2**64 + 1, "b": "2024-01-02"},
        {"a": "x", "c": [1, {"d": None}]},
    ]
    assert records(JsonLinesFormat(columns=["b"]), path) == [{"b": "2024-01-02"}, {"b": None}]


@pytest.mark.parametrize("line", ['{"a": ', "[1]", '{"a": 1} {"a": 2}', "[" * 5000], ids=range(4))
def test_reading_moves_on_after_a_damaged_json_line(line, write):
    path = write(f'{{"a": 1}}\n\n{line}\n{{"a": 3}}\n')
    first, error, last = items(JsonLinesFormat(), path)
    assert (first, last) == ({"a": 1}, {"a": 3})
    assert str(error).startswith(f"{path}, line 3 (offset 10): the line is not a JSON object")
    assert_resumes(JsonLinesFormat(), path)


def test_one_json_document_is_refused(write):
    with pytest.raises(InvalidArgumentError, match="one JSON document"):
        records(JsonLinesFormat(), write('[\n  {"a": 1},\n  {"a": 2}\n]\n'))
