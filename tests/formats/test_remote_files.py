"""Every format through fsspec, against an FTP server on loopback."""

import gzip
import threading
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_reading import assert_resumes

import raydata_stats as rs
from raydata_stats.formats import byte_stream
from raydata_stats.formats.tfrecord import TFRecordFormat, frame

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It imports asyncore.
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

ROWS = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]


@pytest.fixture
def url(tmp_path):
    """Where the server shows `tmp_path`."""
    users = DummyAuthorizer()
    users.add_user("reader", "word", str(tmp_path), perm="elrwad")
    handler = type("Handler", (FTPHandler,), {"authorizer": users})
    server, done = FTPServer(("127.0.0.1", 0), handler, IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve)
    thread.start()
    yield f"ftp://reader:word@127.0.0.1:{server.address[1]}"
    done.set()
    thread.join()


def read(dataset, placement="local"):
    options = rs.Options()
    options.placement = placement
    return list(dataset.with_options(options))


def test_tables_and_lines(url, write, tmp_path):
    write("id,name\r\n1,a\r\n2,b", "my rows.csv")
    write(gzip.compress(b'{"id": 1, "name": "a"}\n{"id": 2, "name": "b"}\n'), "rows.jsonl.gz")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet", row_group_size=1)
    assert read(rs.CsvDataset(f"{url}/*.csv")) == ROWS
    assert read(rs.JsonLinesDataset(f"{url}/rows.jsonl.gz")) == ROWS
    assert read(rs.ParquetDataset(f"{url}/rows.parquet")) == ROWS
    assert read(rs.TextLineDataset(f"{url}/my rows.csv", skip_rows=1)) == [b"1,a", b"2,b"]


@pytest.mark.parametrize("placement", ["local", "actors"])
def test_records_written_to_the_server_are_read_back(url, placement):
    records = [bytes([n]) * 300_000 for n in range(8)]
    for part in 1, 0:
        with rs.TFRecordWriter(f"{url}/{part}.tfrecord") as writer:
            for record in records[4 * part : 4 * part + 4]:
                writer.write(record)
    assert read(rs.TFRecordDataset(f"{url}/*.tfrecord"), placement) == records


def test_resuming(url, write, monkeypatch):
    monkeypatch.setattr(byte_stream, "READ_BYTES", 20)
    write(frame(b"one") + frame(b"two") + frame(b"three"), "a")
    assert_resumes(TFRecordFormat(), f"{url}/a")


def test_files_that_appear_or_grow_are_seen(url, write):
    write("1\n", "a")
    assert read(rs.TextLineDataset(f"{url}/*")) == [b"1"]
    write("1\n2\n", "a")
    write("3\n", "b")
    assert read(rs.TextLineDataset(f"{url}/*")) == [b"1", b"2", b"3"]


def test_missing_files(url, write, tmp_path):
    for name, message in ("a", "does not exist"), ("*", "no file matches"):
        with pytest.raises(rs.errors.NotFoundError, match=message):
            rs.TextLineDataset(f"{url}/{name}")
    write("1\n", "a")
    dataset = rs.TextLineDataset(f"{url}/a")
    (tmp_path / "a").unlink()
    with pytest.raises(rs.errors.NotFoundError, match="does not exist"):
        read(dataset)
