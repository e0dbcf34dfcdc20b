"""Delimiters, quotes, line ends and compression that the reader finds out or is told."""

import pytest
from format_reading import assert_resumes, items, placed, records

import raydata_stats as rs
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.compression import compressor
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.text import TextLineFormat
from raydata_stats.formats.tfrecord import TFRecordFormat

TEXTS = [f"t{n}" for n in range(12)]
TEXTS[2], TEXTS[7] = '"opens', 'closes"'
TSV = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(TEXTS))


def test_quotes_as_plain_text(write, any_read_size):
    assert [row["text"] for row in records(CsvFormat(quotechar=None), write(TSV))] == TEXTS


@pytest.mark.parametrize("content", [TSV, TSV.replace("\t", "x\t")], ids=["numbers", "texts"])
def test_a_quoted_cell_of_whole_rows_is_an_error(content, write):
    with pytest.raises(DataLossError, match=r"line 4 .* runs on to line 9.*quotechar=None"):
        records(CsvFormat(), write(content))
    assert len(records(CsvFormat(quotechar='"'), write(content))) == 7


@pytest.mark.parametrize("first", ["1", "pos"])
def test_prose_with_a_comma_on_its_second_line_is_one_cell(first, write):
    assert records(CsvFormat(), write(f'a,b\n{first},"Hi\nyes, you"\n'))[0]["b"] == "Hi\nyes, you"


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
    codec = compressor(compression)
    return codec.compress(content) + codec.flush()


CODECS = {"GZIP": "a.gz", "ZSTD": "a.zst", "BZ2": "a.bz2", "XZ": "a.xz"}


@pytest.mark.parametrize("compression", CODECS)
def test_streams_with_padding_between_them_are_all_read(compression, write, any_read_size):
    data = b"".join(compressed(b"%d\n" % n, compression) + bytes(4 * n) for n in (1, 0, 300))
    assert records(TextLineFormat(), write(data, CODECS[compression])) == [b"1", b"0", b"300"]


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize("at", [0, 1, -6])
def test_a_damaged_later_stream_is_an_error(compression, at, write, any_read_size):
    first, second = compressed(b"one\n", compression), bytearray(compressed(b"two" * 50, compression))
    second[at] ^= 0x55
    one, *_, error = items(TextLineFormat(), write(first + second + first, CODECS[compression]))
    assert one == b"one" and isinstance(error, DataLossError)


def test_zstd_with_a_long_window(write):
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])  # as `zstd --long=31` writes from a pipe
    last_raw_block = (4 << 3 | 1).to_bytes(3, "little") + b"one\n"
    assert records(TextLineFormat(), write(header + last_raw_block, "a.zst")) == [b"one"]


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
