"""Files on S3-compatible and SFTP servers, and the credentials for them."""

import io
import os

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_reading import placed
from servers import s3_server, sftp_server
from tensorboard.compat.proto.summary_pb2 import Summary

import raydata_stats as rs
from raydata_stats.actors.cluster import variables
from raydata_stats.aggregation.state import AggregatorState
from raydata_stats.aggregation.state_file import StateFile
from raydata_stats.formats import parquet, remote_reader
from raydata_stats.formats.file import File
from raydata_stats.report.event_files import EventFiles


@pytest.fixture(scope="module")
def s3():
    with s3_server() as served, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        served.files = fsspec.filesystem("s3", **served.options)
        served.files.mkdir("bucket")
        yield served


def upload(s3, name, table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    s3.files.pipe_file(f"bucket/{name}", sink.getvalue())
    return pq.read_metadata(sink)


@pytest.mark.parametrize(
    ("columns", "read_bytes"), [(None, 8 << 20), (["c2", "c7"], 8 << 20), (["c2", "c7"], 50_000)]
)
def test_parquet_fetches_little_more_than_its_columns(s3, columns, read_bytes, monkeypatch):
    monkeypatch.setattr(parquet, "_REMOTE_READ_BYTES", read_bytes)
    table = pa.table({f"c{n}": np.random.default_rng(n).random(40_000) for n in range(10)})
    metadata = upload(s3, "wide.parquet", table, row_group_size=20_000)
    chunks = [metadata.row_group(group).column(n) for group in range(2) for n in range(10)]
    wanted = sum(
        c.total_compressed_size for c in chunks if c.path_in_schema in (columns or table.schema.names)
    )
    dataset, s3.sent = (
        rs.ParquetDataset("s3://bucket/wide.parquet", columns=columns, storage_options=s3.options),
        0,
    )
    (batch,) = placed(dataset.batch(40_000))
    assert np.array_equal(batch["c7"], table["c7"])
    assert wanted <= s3.sent <= 1.2 * wanted


def test_a_partitioned_folder(s3):
    for n, label in enumerate(["cat", "dog"]):
        upload(s3, f"pets/label={label}/part-0.parquet", pa.table({"n": [n]}))
    s3.files.pipe_file("bucket/pets/_SUCCESS", b"")
    for pattern in "pets", "pets/", "pets/*", "pets/**", "pets/label=???/*.parquet":
        dataset = rs.ParquetDataset(f"s3://bucket/{pattern}", storage_options=s3.options)
        assert list(placed(dataset)) == [{"n": 0, "label": "cat"}, {"n": 1, "label": "dog"}]


def test_an_object_replaced_by_one_as_long_is_not_spliced(s3, monkeypatch):
    monkeypatch.setattr(remote_reader, "_FIRST_REQUEST_BYTES", 2)
    s3.files.pipe_file("bucket/replaced", b"aaaa")
    with File("s3://bucket/replaced", s3.options).open() as stream:
        assert stream.read(2) == b"aa"
        s3.files.pipe_file("bucket/replaced", b"bbbb")
        with pytest.raises(rs.errors.FailedPreconditionError, match="changed while"):
            stream.read(2)


def test_the_scripts_credentials_reach_warm_actors(s3, ray_running, monkeypatch):
    with rs.TFRecordWriter("s3://bucket/a.zst", storage_options=s3.options) as writer:
        writer.write(b"record")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3.options["endpoint_url"]})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    dataset = rs.TFRecordDataset(rs.Dataset.from_tensors("s3://bucket/a.zst"))
    for key in "first", "second":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        s3.keys.clear()
        assert list(placed(dataset, "fused")) == [b"record"]
        assert set(s3.keys) == {key}


def test_credentials_leave_the_nodes_own_variables_alone(monkeypatch):
    node = {"AWS_ACCESS_KEY_ID": "node", "AWS_REGION": "node", "RAY_AUTH_TOKEN": "node", "PATH": "node"}
    start = {
        "AWS_ACCESS_KEY_ID": "shell",
        "AWS_SESSION_TOKEN": "shell",
        "HF_TOKEN": "shell",
        "A_KEY": "shell",
    }
    monkeypatch.setattr(variables, "_variables_at_start", lambda: start)
    monkeypatch.setattr(variables, "_changed_by_script", set())
    monkeypatch.setattr(variables, "_adopted", variables._Adopted())
    actor = dict(node)

    def adopted(named=(), **script):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", start | script)
            carried = variables.Variables.here(named)._replace(host="another")
            patch.setattr(os, "environ", actor)
            carried.adopt()
        return actor

    theirs = {"RAY_AUTH_TOKEN": "script", "PATH": "script", "CUDA_VISIBLE_DEVICES": "0"}
    assert adopted(**theirs, SIZE="script") == node | {"HF_TOKEN": "shell", "SIZE": "script"}
    assert adopted(["A_KEY", "PATH"]) == node | {"HF_TOKEN": "shell", "A_KEY": "shell"}
    assert adopted() == node | {"HF_TOKEN": "shell"}
    keys = {"AWS_ACCESS_KEY_ID": "script", "AWS_SESSION_TOKEN": "shell", "HF_TOKEN": "shell"}
    assert adopted(AWS_ACCESS_KEY_ID="script") == node | keys


def test_state_events_caches_and_records_on_sftp(tmp_path, write, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"allow_agent": False, "look_for_keys": False})
    with sftp_server(tmp_path) as url:
        state_file = StateFile(f"{url}/stats/")
        for _ in range(2):
            state_file.save(AggregatorState().to_plain())
        assert StateFile(f"{url}/stats").load() is not None
        write("damaged", "stats/aggregator.json")
        with pytest.raises(
            rs.errors.DataLossError, match=r"^sftp://127\.0\.0\.1:\d+/stats/aggregator\.json is"
        ):
            state_file.load()

        EventFiles(f"{url}/logs").append(7, Summary(value=[Summary.Value(tag="a", simple_value=1)]))
        assert EventFiles(f"{url}/logs").last_step == 7

        write("a\nb", "text/a.txt")
        cached = placed(rs.TextLineDataset(f"{url}/text/*.txt").cache(f"{url}/cache"))
        assert list(cached) == list(cached) == [b"a", b"b"]
        assert (tmp_path / "cache").exists()
        fsspec.url_to_fs(url)[0].client.close()
