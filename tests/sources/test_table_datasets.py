"""What the table readers add to their files: partition columns, filled nulls, dtypes and a length."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from format_reading import placed

import raydata_stats as rs
from raydata_stats.formats.parquet import ParquetFormat

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAVE = {
    rs.ParquetDataset: lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    rs.CsvDataset: lambda rows, path: pyarrow.csv.write_csv(pa.Table.from_pylist(rows), path),
    rs.JsonLinesDataset: lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
}
every_reader = pytest.mark.parametrize("reader", SAVE, ids=lambda reader: reader.__name__)


def save(reader, rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    SAVE[reader](rows, path)
    return path


@every_reader
def test_partition_columns(reader, tmp_path, write):
    root = tmp_path / "run=1"
    save(reader, [{"n": 0}, {"n": 1}], root / "year=2024/zip=02134/part-0")
    save(reader, [{"n": 2}], root / "year=2025/zip=a%2Fb/part-0")
    save(reader, [{"n": 3}], root / "year=2026/zip=__HIVE_DEFAULT_PARTITION__/part-0")
    write("", "run=1/_SUCCESS")
    places = [(2024, "02134"), (2024, "02134"), (2025, "a/b"), (2026, None)]
    rows = [{"n": n, "year": year, "zip": code} for n, (year, code) in enumerate(places)]
    for pattern in root, root / "*", root / "**", root / "year=*/*/part-*":
        assert list(placed(reader(pattern))) == rows
    assert sorted(placed(reader(root, num_parallel_reads=2)), key=lambda row: row["n"]) == rows
    assert list(placed(reader(root, shard=(3, 1)))) == rows[2:3]
    assert list(placed(reader(root, columns=["year"]))) == [{"year": year} for year, _ in places]
    assert [list(row) for row in placed(reader(root, columns=["zip", "n"]))] == [["zip", "n"]] * 4
    assert next(iter(placed(reader(root).batch(3))))["zip"].tolist() == ["02134", "02134", "a/b"]
    assert list(placed(reader(root / "year=2025/*/*"))) == [{"n": 2, "zip": "a/b"}]


GAPS = [{"i": 1, "f": 0.5, "s": "a"}, {"i": None, "f": None, "s": None}, {"i": 3, "f": 1.5, "s": "c"}]
GAPS = [row | {"id": n} for n, row in enumerate(GAPS)]


@every_reader
def test_a_null_among_numbers_warns_once_for_each_column(reader, tmp_path):
    dataset = placed(reader([save(reader, GAPS, tmp_path / name) for name in "ab"]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert list(dataset) == list(dataset) == GAPS * 2
    told = [str(each.message) for each in caught if each.category is UserWarning]
    assert sorted(message.split()[1] for message in told) == ["'f'", "'i'"] and "fill_nulls=" in told[0]


@every_reader
@pytest.mark.parametrize(
    ("fill", "row"),
    [
        (-1, {"i": -1, "f": -1.0, "s": None}),
        ({"i": np.int64(0), "f": np.nan, "s": "?"}, {"i": 0, "f": np.nan, "s": "?"}),
        ({"i": None, "f": None}, {"i": None, "f": None, "s": None}),
    ],
)
def test_fill_nulls(reader, fill, row, tmp_path):
    rows = list(placed(reader(save(reader, GAPS, tmp_path / "a"), fill_nulls=fill)))
    assert repr(rows) == repr([GAPS[0], row | {"id": 1}, GAPS[2]])


@every_reader
@pytest.mark.parametrize("fill", [0.5, np.nan, {"i": "x", "f": 0}])
def test_a_fill_is_never_rounded(reader, fill, tmp_path):
    with pytest.raises(rs.errors.InvalidArgumentError, match="for column 'i', which holds int"):
        list(placed(reader(save(reader, GAPS, tmp_path / "a"), fill_nulls=fill)))


@every_reader
def test_a_column_of_nothing_but_nulls_is_filled(reader, tmp_path):
    path = save(reader, [{"id": 1, "v": None}], tmp_path / "a")
    for fill, value in (None, None), (0, 0), ({"v": "?"}, "?"):
        assert list(placed(reader(path, fill_nulls=fill))) == [{"id": 1, "v": value}]


def test_a_damaged_csv_row_is_not_a_null(write):
    assert list(placed(rs.CsvDataset(write("a,b\n1,2\nx\n3,4\n")).ignore_errors())) == [
        {"a": 1, "b": 2},
        {"a": 3, "b": 4},
    ]


ARRAYS = {
    **{
        dtype: np.arange(4).astype(dtype)
        for dtype in ("?", "i4", "u8", "f2", "f4", "M8[ns]", "m8[us]", "M8[D]")
    },
    "tensor": np.arange(24, dtype="f4").reshape(4, 2, 3),
    "fixed": np.arange(8, dtype="i2").reshape(4, 2),
    "list": np.arange(12, dtype="f4").reshape(4, 3),
}


@pytest.mark.parametrize("placement", ["local", "actors"])
def test_keep_dtypes(placement, tmp_path, request):
    columns = ARRAYS | {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(ARRAYS["tensor"]),
        "fixed": pa.FixedSizeListArray.from_arrays(ARRAYS["fixed"].ravel(), 2),
        "list": list(ARRAYS["list"]),
        "gap": pa.array([1, None, 3, 4], "float32"),
        "box": pa.StructArray.from_arrays([ARRAYS["i4"]], ["x"]),
        "text": list("abcd"),
    }
    pq.write_table(pa.table(columns), tmp_path / "a")
    dataset = rs.ParquetDataset(tmp_path / "a", keep_dtypes=True, fill_nulls=0)
    (batch,), rows = placed(dataset.batch(4), placement), list(placed(dataset, placement))
    for name, array in (ARRAYS | {"gap": np.array([1, 0, 3, 4], "f4")}).items():
        np.testing.assert_array_equal(batch[name], array, strict=True)
        np.testing.assert_array_equal(rows[3][name], array[3], strict=True)
    assert rows[1]["text"] == "b" and rows[1]["box"]["x"].dtype == np.int32
    assert all(rows[0][name].flags.writeable for name in ("tensor", "fixed", "list"))


def test_keep_dtypes_gives_tensors_their_shape(tmp_path):
    values = np.arange(3000 * 6, dtype="f4").reshape(-1, 2, 3)
    masks = pa.FixedSizeListArray.from_arrays(values.ravel() % 4 == 0, 6)
    columns = {
        "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(values.transpose(0, 2, 1)),
        "mask": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.bool_(), [2, 3]), masks),
    }
    of_ray = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2, 3]"}
    field = pa.field("ray", pa.large_list(pa.float32()), metadata=of_ray)
    table = pa.table(columns).append_column(field, pa.array(list(values.reshape(-1, 6)), field.type))
    pq.write_table(table, tmp_path / "a")
    (batch,) = placed(rs.ParquetDataset(tmp_path / "a", keep_dtypes=True).batch(3000))
    for name, array in {"turned": values.transpose(0, 2, 1), "mask": values % 4 == 0, "ray": values}.items():
        np.testing.assert_array_equal(batch[name], array, strict=True)


def test_keep_dtypes_with_gaps_and_empty_lists(tmp_path):
    pq.write_table(pa.table({"v": pa.array([[1], None, [], [2, 3]], pa.list_(pa.int32()))}), tmp_path / "a")
    values = [row["v"] for row in placed(rs.ParquetDataset(tmp_path / "a", keep_dtypes=True))]
    assert repr(values) == repr([np.array([1], "i4"), None, np.array([], "i4"), np.array([2, 3], "i4")])


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """The names of the files whose footers were read to count rows, of files with 3, 4, 5 and 6."""
    for n in range(4):
        save(rs.ParquetDataset, [{"n": n}] * (n + 3), tmp_path / str(n))
    names, count = [], ParquetFormat.count
    monkeypatch.setattr(
        ParquetFormat, "count", lambda self, file: names.append(file.path[-1]) or count(self, file)
    )
    return names


@pytest.mark.parametrize("reads", [None, 2])
@pytest.mark.parametrize("shard", [None, (2, 1), (5, 0), (5, 4)])
def test_the_length_is_the_number_of_rows(counted, tmp_path, shard, reads):
    dataset = placed(rs.ParquetDataset(tmp_path, shard=shard, num_parallel_reads=reads))
    rows = sum(1 for _ in dataset)
    assert not counted
    assert len(dataset) == rows and len(dataset.batch(2).repeat(3)) == (rows + 1) // 2 * 3
    assert counted == list("13" if shard == (2, 1) else "0123")


def test_footers_are_read_only_as_far_as_they_matter(counted, tmp_path):
    dataset = rs.ParquetDataset(tmp_path)
    assert dataset.filter(bool).cardinality() == rs.UNKNOWN_CARDINALITY
    assert len(list(placed(rs.Dataset.list_files(tmp_path).flat_map(rs.ParquetDataset)))) == 18
    assert not counted
    assert len(dataset.take(5)) == 5 and dataset.repeat().cardinality() == rs.INFINITE_CARDINALITY
    assert counted == ["0", "1"]


def test_a_damaged_file_has_no_length(counted, tmp_path, write):
    write("damaged", "2")
    dataset = rs.ParquetDataset(tmp_path)
    assert dataset.cardinality() == rs.UNKNOWN_CARDINALITY
    assert len(list(placed(dataset.ignore_errors()))) == 13


@pytest.mark.parametrize("reads", [None, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_a_csv_column_has_one_type_in_all_files(write, reads, order):
    paths = [write("code,x,y\n1000,1,NA\n", "a"), write("code,x,y\nBR7,0.5,2\n1000,2,3\n", "b")][::order]
    rows = [("1000", 1.0, 0), ("1000", 2.0, 3), ("BR7", 0.5, 2)]

    def values(filenames, **options):
        dataset = rs.CsvDataset(filenames, num_parallel_reads=reads, fill_nulls=0, **options)
        return [tuple(row.values()) for row in placed(dataset)]

    for found in (
        values(paths),
        values(rs.Dataset.list_files(paths)),
        values(paths, shard=(2, 0)) + values(paths, shard=(2, 1)),
    ):
        assert repr(sorted(found)) == repr(rows)


@pytest.mark.parametrize("calls", [None, 2])
@pytest.mark.parametrize("read", [rs.CsvDataset, lambda path: rs.CsvDataset(path).take(5)])
def test_csv_files_that_an_interleave_reads_one_by_one_share_their_types(write, read, calls):
    paths = [write("code\n1000\n", "a.csv"), write("code\nBR7\n1000\n", "b.csv")]
    files = rs.Dataset.list_files(paths, seed=0)
    for shares in [files], [files.shard(2, 0), files.shard(2, 1)]:
        rows = [row for share in shares for row in placed(share.interleave(read, num_parallel_calls=calls))]
        assert sorted(row["code"] for row in rows) == ["1000", "1000", "BR7"]


def test_a_csv_file_that_was_not_sampled_keeps_the_datasets_types(write):
    paths = [write("code\nBR7\nBR8\n" if n == 1 else "code\n1000\n", f"{n:02}") for n in range(20)]
    for filenames in paths, rs.Dataset.from_tensor_slices(paths).map(str):
        with pytest.raises(rs.errors.DataLossError, match=r"'BR7'.*column_types=\{'code': str\}"):
            list(placed(rs.CsvDataset(filenames)))


def test_csv_files_whose_paths_a_function_makes_share_their_types(write):
    paths = [write("code\nBR7\n", "a.csv"), write("code\n1000\n", "b.csv")]
    rows = rs.Dataset.range(2).map(paths.__getitem__).interleave(rs.CsvDataset)
    assert [row["code"] for row in placed(rows)] == ["BR7", "1000"]
    with pytest.raises(rs.errors.DataLossError, match="column_types"):
        list(placed(rs.Dataset.range(2).flat_map(lambda n: rs.CsvDataset(paths[1 - n]))))
