"""Delimiters, quotes, line ends and compression that the reader finds out or is told."""

import io

import pytest
from format_reading import assert_resumes, items, placed, records

import raydata_stats as rs
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.compression import through_codec
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.text import TextLineFormat
from raydata_stats.formats.tfrecord import TFRecordFormat

TEXTS = [f"t{n}" for n in range(12)]
TEXTS[2], TEXTS[7] = '"opens', 'closes"'
TSV = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(TEXTS))


def test_quotes_as_plain_text(write, any_read_size):
    assert [row["text"] for row in records(CsvFormat(quotechar=None), write(TSV))] == TEXTS


def test_a_quoted_cell_of_whole_rows_gets_a_warning(write):
    with pytest.warns(UserWarning, match=r"line 4 .* runs on to line 9.*quotechar=None"):
        assert len(list(placed(rs.CsvDataset(write(TSV))))) == 7


@pytest.mark.filterwarnings("error::UserWarning")
def test_another_quote_and_an_ordinary_cell_of_two_lines(write):
    dataset = rs.CsvDataset(write("a,b\n1,'x,\n''y'''\n2,\"z\n"), quotechar="'")
    assert list(placed(dataset)) == [{"a": 1, "b": "x,\n'y'"}, {"a": 2, "b": '"z'}]


@pytest.mark.parametrize("delimiter", ";\t|")
def test_the_only_delimiter_that_fits_is_used(delimiter, write, monkeypatch):
    monkeypatch.setattr("raydata_stats.formats.byte_stream.READ_BYTES", 5)
    path = write('"a";b\n1;x,y\n2;"p\nq"\n'.replace(";", delimiter))
    assert records(CsvFormat(), path) == [{"a": 1, "b": "x,y"}, {"a": 2, "b": "p\nq"}]
    assert records(CsvFormat(column_names=["a", "b"], skip_rows=2), path) == [{"a": 2, "b": "p\nq"}]
    assert_resumes(CsvFormat(), path)


@pytest.mark.parametrize("content", ["a;b|c\n1;x|y\n", "a;b;c,d\n1;x;y,z\n"])
def test_two_delimiters_that_fit_are_refused(content, write):
    with pytest.raises(InvalidArgumentError, match="pass delimiter="):
        records(CsvFormat(), write(content))


def test_a_tsv_prefers_tabs(write):
    assert records(CsvFormat(), write("x, y\tn\na, b\t1\n", "a.tsv")) == [{"x, y": "a, b", "n": 1}]
    assert records(CsvFormat(), write("x,n\na,1\n", "b.tsv")) == [{"x": "a", "n": 1}]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("content", [b"a\rb\nc\r\n\n\rd", b"\n\r\n\r", b"a\n"])
def test_newline(newline, content, write, any_read_size):
    end = newline.encode()
    assert records(TextLineFormat(newline=newline), write(content)) == content.removesuffix(end).split(end)


def compressed(content, compression):
    with through_codec(sink := io.BytesIO(), compression, "wb") as file:
        file.write(content)
    return sink.getvalue()


@pytest.mark.parametrize(("compression", "name"), [("ZSTD", "a.zst"), ("BZ2", "a.bz2"), ("XZ", "a.XZ")])
def test_codecs(compression, name, write, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_stats.formats.byte_stream.READ_BYTES", 40)
    lines = [b"line %d" % n for n in range(20)]
    data = compressed(b"\n".join(lines[:9]) + b"\n", compression) + compressed(
        b"\n".join(lines[9:]), compression
    )
    assert records(TextLineFormat(), write(data, name)) == lines
    assert records(TextLineFormat(compression), write(data)) == lines
    assert_resumes(TextLineFormat(), write(data, name))

    *found, error = items(TextLineFormat(), write(data[:-3], name))
    assert found[:9] == lines[:9] and isinstance(error, DataLossError) and "cut short" in str(error)
    with pytest.raises(DataLossError, match="compression_type is wrong"):
        records(TextLineFormat(), write(b"plain text, and enough of it", name))
    for format in TextLineFormat(), TFRecordFormat():
        with pytest.raises(DataLossError, match=f"pass compression_type='{compression}'"):
            records(format, write(data))

    with rs.TFRecordWriter(tmp_path / name) as writer:
        writer.write(b"record")
    assert records(TFRecordFormat(compression), str(tmp_path / name)) == [b"record"]
