"""Files on an HTTP server that sometimes fails."""

import bz2
import gzip
import io
import os
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_reading import placed
from servers import http_server

import raydata_stats as rs
from raydata_stats.formats import parquet, remote_reader, store
from raydata_stats.locations import shown

LINES = [b"%d" % n for n in range(3000)]
TEXT = b"\n".join(LINES)


def parquet_bytes():
    pq.write_table(pa.table({"n": LINES}), sink := io.BytesIO(), row_group_size=1000)
    return sink.getvalue()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(store, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(parquet, "_TAIL_BYTES", 2000)
    monkeypatch.setattr(remote_reader, "_FIRST_REQUEST_BYTES", 500)
    monkeypatch.setattr("raydata_stats.formats.byte_stream.READ_BYTES", 500)
    with http_server() as served:
        served.files |= {"/a": TEXT, "/a.gz": gzip.compress(TEXT), "/a.bz2": bz2.compress(TEXT)}
        served.files["/a.parquet"] = parquet_bytes()
        yield served


def reading(url):
    if "parquet" in url:
        return rs.ParquetDataset(url).map(lambda row: row["n"])
    return rs.TextLineDataset(url)


def read(dataset):
    return list(iter(placed(dataset)))


@pytest.mark.parametrize("name", ["a", "a.gz?signature=x", "a.bz2", "a.parquet"])
@pytest.mark.parametrize("fault", [503, "cut"])
def test_a_failure_at_any_request_loses_nothing(server, name, fault):
    url = f"{server.url}/{name}"
    assert read(reading(url)) == LINES
    for sound in range(len(server.requests)):
        server.faults = [None] * sound + [fault] * 2
        assert read(reading(url)) == LINES


@pytest.mark.parametrize("name", ["a", "a.parquet"])
@pytest.mark.parametrize("ranges", [False, None])
def test_a_server_without_ranges_is_read_again_up_to_the_same_byte(server, ranges, name):
    server.ranges, url = ranges, f"{server.url}/{name}"
    assert read(reading(url)) == LINES
    for sound in range(len(server.requests)):
        server.faults = [None] * sound + ["cut"]
        assert read(reading(url)) == LINES


def test_retries_are_counted(server, stats):
    dataset = rs.TextLineDataset(f"{server.url}/a").apply(rs.set_stats_aggregator(stats, "t"))
    server.faults = [None, None, 503, None, "cut"]
    assert read(dataset) == LINES
    (counter,) = stats.snapshot().counters.values()
    assert counter == {"bytes_read": len(TEXT), "records_read": len(LINES), "read_retries": 2}


@pytest.mark.parametrize("name", ["a", "a.gz", "a.bz2", "a.parquet"])
def test_a_lasting_failure_is_neither_damage_nor_a_missing_file(server, name):
    dataset = reading(url := f"{server.url}/{name}")
    server.faults = [None] * (1 if "bz2" in name else 2) + [503] * 100  # bz2 reads this file at once
    with (
        pytest.warns(UserWarning, match="rest of a file"),
        pytest.raises(ConnectionError, match=r"4 tries.*503"),
    ):
        read(dataset)
    with pytest.raises(ConnectionError):
        reading(url)


def test_a_file_that_changes_between_tries_is_refused(server):
    reader = remote_reader.RemoteReader(store.Store(f"{server.url}/a", None))
    server.files["/a"], server.faults = TEXT * 2, [503]
    with pytest.raises(rs.errors.FailedPreconditionError, match="changed while"):
        reader.read(10)


@pytest.mark.filterwarnings("ignore:The rest of a file")
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (403, PermissionError),
        (404, FileNotFoundError),
        (400, OSError),
        (503, ConnectionError),
        (None, OSError),
    ],
)
def test_no_error_shows_a_password_or_a_query(server, fault, kind):
    url = server.url.replace("//", "//me:hunter2@") + "/a?signature=hunter2"
    dataset, server.faults = rs.TFRecordDataset(url), [fault] * 100
    with pytest.raises(kind) as raised:
        read(dataset)
    told = "".join(traceback.format_exception(raised.value))
    assert f"{server.url}/a" in told and "hunter2" not in told


@pytest.mark.parametrize("reads", [None, 2])
def test_no_label_or_state_holds_a_query(server, stats, reads):
    url = f"{server.url}/a?signature=hunter2/hunter2"
    for filenames in url, [url, url]:
        dataset = rs.TextLineDataset(filenames, num_parallel_reads=reads)
        with iter(placed(dataset.apply(rs.set_stats_aggregator(stats, "t")))) as iterator:
            assert next(iterator) == LINES[0]
            assert "hunter2" not in repr((dataset, iterator.state_dict(), stats.snapshot().runs))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://token@host/a@b.gz?x#y", "https://host/a@b.gz"),
        ("sftp://me:p@s?s@host:22/a", "sftp://host:22/a"),
        ("ftp://me:p/w@host/a", "ftp://host/a"),
        ("ftp://host:21/a@b", "ftp://host:21/a@b"),
        ("abfss://box@account/part-?.csv?sig=x", "abfss://box@account/part-?.csv"),
        ("simplecache::zip://a::https://me:pw@host/b.zip?x=1", "simplecache::zip://a::https://host/b.zip"),
        ("/local/a?b=c", "/local/a?b=c"),
    ],
)
def test_what_is_shown_of_a_url(url, expected):
    assert shown(url) == expected


def test_a_shard_asks_only_for_its_own_urls(server):
    server.files |= {f"/{n}": b"%d" % n for n in range(200)}
    dataset = rs.TextLineDataset([f"{server.url}/{n}?s=1" for n in range(200)], shard=(100, 3))
    assert read(dataset) == [b"3", b"103"]
    assert set(server.requests) == {"/3?s=1", "/103?s=1"}


def test_storage_options_go_with_every_request(server):
    options = {"headers": {"Authorization": "dummy"}}
    names = rs.Dataset.list_files(f"{server.url}/a", storage_options=options)
    assert read(rs.TextLineDataset(names, storage_options=options)) == LINES
    assert {headers["Authorization"] for headers in server.headers} == {"dummy"}


@pytest.mark.parametrize("sign", ["ETag", "Last-Modified", "longer", "shorter", "none"])
def test_a_file_that_is_replaced_between_two_requests_is_refused(server, sign):
    server.sent = {sign: "old"}
    reader = remote_reader.RemoteReader(store.Store(f"{server.url}/a", None))
    assert reader.read(500) == TEXT[:500]
    server.files["/a"] = {"longer": TEXT * 2, "shorter": TEXT[:-1]}.get(sign, TEXT[::-1])
    server.sent = {sign: "new"}
    with pytest.raises(rs.errors.FailedPreconditionError, match="changed while"):
        reader.read(1)


def test_a_file_that_is_replaced_in_another_store_is_refused(server, write):
    reader = remote_reader.RemoteReader(store.Store(f"file://{write(TEXT)}", None))
    assert reader.read(500) == TEXT[:500]
    os.utime(write(TEXT[::-1]), (1, 1))
    with pytest.raises(rs.errors.FailedPreconditionError, match="changed while"):
        reader.read(1)


class CodedError(Exception):
    code = 401


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o\nno access"), CodedError()])
def test_a_refusal_in_the_manner_of_gcsfs_is_not_retried(error):
    def refuse(files, name):
        raise error

    with pytest.raises(PermissionError):
        store.Store("memory://a", None, on_retry=pytest.fail).ask(refuse)
