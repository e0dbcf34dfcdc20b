"""CSV files as people have them."""

import csv
import io
import random

import numpy as np
import pytest
from format_reading import assert_resumes, items, records

from raydata_stats.engine.data.blocks import Array, Objects, Records
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats import byte_stream, lines
from raydata_stats.formats.csv import reader as csv_format
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.file import File

QUOTE_ADVICE = "; if quotes are plain text, pass quotechar=None"


def column(write, cells, **options):
    path = write("id,v\n" + "".join(f'{index},"{cell}"\n' for index, cell in enumerate(cells)))
    return [item if isinstance(item, Exception) else item["v"] for item in items(CsvFormat(**options), path)]


def test_quotes_and_empty_cells(write, any_read_size):
    path = write('a,b,c\r\n1,"two\r\n\r\nlines",\r\n,,\r\n,"say ""hi""",0.5\r\n3,5" nail,NA\r\n4,,2')
    assert records(CsvFormat(), path) == [
        {"a": 1, "b": "two\r\n\r\nlines", "c": None},
        {"a": None, "b": 'say "hi"', "c": 0.5},
        {"a": 3, "b": '5" nail', "c": None},
        {"a": 4, "b": None, "c": 2.0},
    ]


@pytest.mark.parametrize("seed", range(8))
def test_reads_what_the_csv_module_writes(seed, write, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(byte_stream, "READ_BYTES", draw.choice([13, 64, 1000]))
    delimiter, quoting = draw.choice(",;\t|"), draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    rows = [
        {name: "".join(draw.sample('x",;\t|\n\r é\\', draw.randint(0, 5))) + "y" for name in "abc"}
        for _ in range(30)
    ]
    writer = csv.DictWriter(text := io.StringIO(), list("abc"), delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert records(CsvFormat(delimiter=delimiter), write(text.getvalue())) == rows


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " -2 ", "+3", "", "n/a"], [1, -2, 3, None, None]),
        (["1", "2.5", "1e3", "-inf", ".5", "+1."], [1.0, 2.5, 1000.0, -np.inf, 0.5, 1.0]),
        (["TRUE", "false", "True"], [True, False, True]),
        (["18446744073709551617", "0"], [2**64 + 1, 0]),
        (["10001", "02134", "94110"], ["10001", "02134", "94110"]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["US", "NA", ""], ["US", "NA", None]),
        (["NA", "NULL"], [None, None]),
        (["2024-01-02", "01/02/2024"], ["2024-01-02", "01/02/2024"]),
        (["113803", "A/5 21171", "373450", "PC 17599"], ["113803", "A/5 21171", "373450", "PC 17599"]),
    ],
)
def test_inferred_types(cells, expected, write):
    assert repr(column(write, cells)) == repr(expected)


@pytest.mark.parametrize("stray", ["#DIV/0!", "Total", "about 5", "1,200", "\u22123", "(3)", "3-"])
def test_a_stray_cell_does_not_turn_numbers_into_text(stray, write):
    first, error, last = column(write, ["1", stray, "3"])
    assert (first, last) == (1, 3)
    assert "line 3" in str(error) and repr(stray) in str(error) and "column_types={'v': str}" in str(error)
    assert column(write, ["1", stray, "3"], column_types={"v": str}) == ["1", stray, "3"]


@pytest.mark.parametrize("cells", [["0,5", "12,25"], ["1,200", "15,000.5"], ["1.200,5", "(3,5)"]])
def test_formatted_numbers_are_not_taken_for_text(cells, write):
    assert [type(item) for item in column(write, cells)] == [DataLossError] * 2


def test_declared_types(write):
    assert repr(column(write, ["007", "1"], column_types={"v": np.float32})) == "[7.0, 1.0]"
    assert repr(column(write, ["0", "true"], column_types={"v": bool})) == "[False, True]"
    seven, error = column(write, ["007", "1.5"], column_types={"v": "int64"})
    assert seven == 7 and str(error).endswith("column 'v' holds '1.5', which cannot be read as int")


def test_a_type_that_changes_a_million_rows_in(write):
    path = write("v\n" + "1\n" * 1_000_000 + "2.5\n3\n")
    *before, error, last = items(CsvFormat(), path)
    assert before == [{"v": 1}] * 1_000_000 and last == {"v": 3}
    assert str(error).startswith(f"{path}, line 1000002 (offset 2000002): column 'v' holds '2.5'")
    assert str(error).endswith("pass column_types={'v': float}")


@pytest.fixture
def short_sample(monkeypatch):
    monkeypatch.setattr(csv_format, "_SAMPLE_ROWS", 2)


@pytest.mark.parametrize(
    ("early", "late"), [("1", "x"), ("1", "007"), ("0.5", "9007199254740993"), ("true", "2"), ("NA", "x")]
)
def test_no_late_cell_is_misread(early, late, write, short_sample):
    *_, error = column(write, [early, early, late])
    assert isinstance(error, DataLossError) and repr(late) in str(error)


@pytest.mark.parametrize("empty", ["", "NA"])
def test_a_column_that_starts_empty(empty, write, short_sample, any_read_size):
    assert column(write, [empty] * 3 + ["1.5", "2"]) == [None, None, None, 1.5, 2.0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2", "expected 2 cells, found 1"),
        ("2,b,c", "expected 2 cells, found 3"),
        ('2,"b', "a quote is not closed where its cell ends"),
        ('2,"b"c', "a quote is not closed where its cell ends"),
    ],
)
@pytest.mark.parametrize("last", ["d", '"d"'])
def test_reading_moves_on_after_a_damaged_row(row, message, last, write, any_read_size):
    path = write(f'id,v\n1,"a\na"\n{row}\n3,c\n4,{last}\n')
    first, error, *rest = items(CsvFormat(), path)
    assert [first, *rest] == [{"id": 1, "v": "a\na"}, {"id": 3, "v": "c"}, {"id": 4, "v": "d"}]
    assert str(error) == f"{path}, line 4 (offset 13): {message}" + QUOTE_ADVICE * ("quote" in message)


def test_resuming_keeps_types_and_line_numbers(write, short_sample, any_read_size):
    path = write('a,b,c\n1,"x\ny",\n2,y,\n\nbad\n3,z,\n4.5,z,\n5,"z,\n6,6,6\n7,7,x\n8,8,8')
    assert_resumes(CsvFormat(), path)


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("a;b\n1;x\n2;y\n", "pass delimiter=';'", {"delimiter": ";"}),
        ("a;b\n1;x,x\n2;y,y\n", "pass delimiter=';'", {"delimiter": ";"}),
        ('"a";"b"\n1;"x"\n2;"y"\n', "pass delimiter=';'", {"delimiter": ";"}),
        ("a\tb\n1\tx\n2\ty\n", r"pass delimiter='\\t'", {"delimiter": "\t"}),
        ("Sales,\na,b\n1,x\n2,y\n", "pass skip_rows=1", {"skip_rows": 1}),
        ("Sales, by day, 2024\na,b\n1,x\n2,y\n", "pass skip_rows=1", {"skip_rows": 1}),
        ("Sales\na;b\n1;x\n2;y\n", "pass delimiter=';'", {"delimiter": ";", "skip_rows": 1}),
        ("1,0.5\n2,1.5\n", "pass column_names", {"column_names": ["a", "b"]}),
        ("a,a\n1,x\n2,y\n", "'a' twice", {"column_names": ["a", "b"], "skip_rows": 1}),
    ],
)
def test_a_missing_argument_is_named(content, message, options, write):
    path = write(content)
    with pytest.raises(InvalidArgumentError, match=message):
        records(CsvFormat(delimiter=","), path)
    assert [row["a"] for row in records(CsvFormat(**options), path)] == [1, 2]


def test_the_limit_holds_for_a_quote_that_never_closes(write, monkeypatch):
    monkeypatch.setattr(byte_stream, "READ_BYTES", 100)
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 1000)
    first, error = items(CsvFormat(), write('a,b\n1,x\n2,"y\n' + "3,z\n" * 1000))
    assert first == {"a": 1, "b": "x"}
    assert "line 3 (offset 8): a row is longer than the limit" in str(error)


def test_one_column_of_text_may_hold_other_delimiters(write):
    assert records(CsvFormat(), write("text\na; b\nc\nd\n")) == [
        {"text": text} for text in ("a; b", "c", "d")
    ]


def test_names(write):
    path = write(", a ,b\n0,1,x\n")
    assert records(CsvFormat(), path) == [{"column_1": 0, "a": 1, "b": "x"}]
    assert [list(row) for row in records(CsvFormat(columns=["b", "a"]), path)] == [["b", "a"]]
    for options in {"columns": ["z"]}, {"column_types": {"z": int}}:
        with pytest.raises(InvalidArgumentError, match="has no column 'z'; its columns are"):
            records(CsvFormat(**options), path)


def test_columns_without_gaps_are_not_boxed(write):
    (piece,) = CsvFormat().read(File(write("i,f,b,s,gap\n1,0.5,true,é,1\n2,1,false,y,\n")))
    assert [type(column) for column in piece.records.columns] == [Array, Array, Array, Records, Objects]


def test_a_header_alone(write):
    assert records(CsvFormat(), write("a,b\n")) == []


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ";;"},
        {"delimiter": '"'},
        {"columns": "a"},
        {"columns": []},
        {"column_types": {"a": list}},
    ],
)
def test_wrong_arguments(options):
    with pytest.raises((InvalidArgumentError, TypeError), match=next(iter(options))):
        CsvFormat(**options)


CLEAN = [{"id": 1, "city": "Oslo", "share": 0.5}, {"id": 2, "city": "Bergen, Vest", "share": 1200.25}]
TABLE = 'id,city,share\n1,Oslo,0.5\n2,"Bergen, Vest",1200.25\n'
NORDIC = "id;city;share\n1;Oslo;0,5\n2;Bergen, Vest;1.200,25\n"


@pytest.mark.parametrize(
    "content",
    [
        f"Sales\n\n{TABLE}",
        f"Sales, 2024\r\n\r\n{TABLE}",
        f"Sales,,\nBy city,,\n,,\n{TABLE}",
        f'"Sales,\nby city"\n\nIn millions\n\n{TABLE}',
        f"sep=,\n{TABLE}",
        TABLE.replace("\n", ",,\n"),
        NORDIC,
        NORDIC.replace("1.200", "1\xa0200"),
        f"\ufeffsep=;\r\n{NORDIC}",
        f'"sep=;"\nSales;;\n;;\n{NORDIC}',
        f"Sales\n\n{NORDIC}",
        f"Sales, 2024;;\r\n;;\r\n{NORDIC}",
        f";;\n;;\n{NORDIC}",
        f'"Sales","",""\n"","",""\n{TABLE}',
        'id, city, share\n1, Oslo, 0.5\n2, "Bergen, Vest", 1200.25\n',
        'id,city,share\n1, "Oslo", 0.5\n2, "Bergen, Vest", 1200.25\n',
        "id | city         | share\n1  | Oslo         | 0.5\n2  | Bergen, Vest | 1200.25\n",
        "id; city; share\n1; Oslo; 0,5\n2; Bergen, Vest; 1200,25\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(content, write, monkeypatch):
    monkeypatch.setattr(byte_stream, "READ_BYTES", 7)
    assert repr(records(CsvFormat(), write(content))) == repr(CLEAN)
    assert_resumes(CsvFormat(), write(content))


def test_spaces_that_not_every_row_has_are_kept(write):
    assert records(CsvFormat(), write("a,b,c\n1, x, y\n2,x, y\n"))[0] == {"a": 1, "b": " x", "c": " y"}
    assert records(CsvFormat(), write("prompt,next\nhello, world\n")) == [
        {"prompt": "hello", "next": " world"}
    ]


def test_a_comma_that_may_not_be_decimal_needs_an_argument(write):
    for content, value in ("id;v\n1;1,200\n", 1.2), ("id\tv\n1\t3,7\n", 3.7):
        with pytest.raises(DataLossError, match="decimal=','"):
            records(CsvFormat(), write(content))
        assert records(CsvFormat(decimal=","), write(content)) == [{"id": 1, "v": value}]
    row = {"a": 0.5, "b": 1.2, "version": 1.5, "date": "01.02.2024"}
    assert records(CsvFormat(), write("a;b;version;date\n0,5;1,200;1.5;01.02.2024\n")) == [row]
    with pytest.raises(DataLossError, match=r"holds '1\.200'"):
        records(CsvFormat(), write("a;b\n0,5;1.200\n"))


@pytest.mark.parametrize(
    "content",
    [
        "a.jpg,3\n",
        "a.jpg,0\nb.jpg,1\n",
        "a.jpg,cat\nb.jpg,dog\n",
        "good,true\nbad,false\n",
        "2024-01-02,up\n2024-01-03,down\n",
        "fine,pos\nnice,pos\ngreat,pos\n",
        "0,1\n1,2\n",
        "NA,3\n1,4\n",
    ],
)
def test_a_first_row_that_looks_like_values_is_not_lost(content, write):
    with pytest.raises(InvalidArgumentError, match=r"line 1 .*pass column_names.*pass header=True"):
        records(CsvFormat(), path := write(content))
    assert len(records(CsvFormat(header=True), path)) == content.count("\n") - 1
    assert len(records(CsvFormat(header=True, column_names=["a", "b"]), path)) == content.count("\n") - 1
    assert [list(row) for row in records(CsvFormat(header=False), path)] == [
        ["column_1", "column_2"]
    ] * content.count("\n")


@pytest.mark.parametrize("content", ["id,2024\n1,5\n", "0,1,2\n3,4,5\n", ",0\n0,7\n", "word,n\nword,1\n"])
def test_a_header_that_shows_itself_needs_no_argument(content, write):
    assert len(records(CsvFormat(), write(content))) == 1


def test_a_late_value_after_the_last_named_column_is_not_lost(write, short_sample):
    path = write("a,b,\n1,x,\n2,y,\n3,z,late\n")
    *_, error = items(CsvFormat(), path)
    assert "'late' lies beyond" in str(error) and "column_types={'column_3': str}" in str(error)
    assert records(CsvFormat(column_types={"column_3": str}), path)[2]["column_3"] == "late"
