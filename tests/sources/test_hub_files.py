"""`hf://` through huggingface_hub, against a stand-in for the Hub on loopback."""

import json

import pytest
from format_reading import placed
from servers import http_server

import raydata_stats as rs
from raydata_stats.formats import remote_reader, store

FOLDER = "hf://datasets/me/corpus/train"


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    with http_server() as served:

        def upload(contents):
            tree = [
                {"type": "file", "path": f"train/{name}", "size": len(content), "oid": "0"}
                for name, content in contents.items()
            ]
            served.files["/api/datasets/me/corpus"] = b'{"id": "me/corpus"}'
            served.files["/api/datasets/me/corpus/tree/main/train"] = json.dumps(tree).encode()
            served.files["/api/datasets/me/corpus/tree/main"] = (
                b'[{"type": "directory", "path": "train", "oid": "0"}]'
            )
            for name, content in contents.items():
                served.files[f"/datasets/me/corpus/resolve/main/train/{name}"] = content

        served.upload, served.options = upload, {"endpoint": served.url, "token": False}
        yield served


def lines(hub, filenames):
    return placed(rs.TextLineDataset(filenames, storage_options=hub.options))


@pytest.mark.parametrize(
    "filenames", [FOLDER, f"{FOLDER}/*.txt", [f"{FOLDER}/{n:02}.txt" for n in range(20)]]
)
def test_many_files_take_few_api_calls(hub, filenames):
    hub.upload({f"{n:02}.txt": b"%d" % n for n in range(20)})
    assert list(lines(hub, filenames)) == [b"%d" % n for n in range(20)]
    assert sum(request.startswith("/api/") for request in hub.requests) <= 6


def test_files_that_appear_or_grow_are_seen(hub):
    hub.upload({"a": b"1"})
    dataset = lines(hub, FOLDER)
    assert list(dataset) == [b"1"]
    hub.upload({"a": b"1\n2", "b": b"3"})
    assert list(dataset) == [b"1", b"2"]
    assert list(lines(hub, f"{FOLDER}/b")) == [b"3"]


def test_a_file_that_is_replaced_while_it_is_read_is_refused(hub, monkeypatch):
    monkeypatch.setattr(remote_reader, "_FIRST_REQUEST_BYTES", 2)
    hub.upload({"a": b"1234"})
    hub.sent = {"ETag": "old"}
    reader = remote_reader.RemoteReader(store.Store(f"{FOLDER}/a", hub.options))
    assert reader.read(2) == b"12"
    hub.sent = {"ETag": "new"}
    with pytest.raises(rs.errors.FailedPreconditionError, match="changed while"):
        reader.read(2)


def test_a_refusal_is_not_retried(hub, monkeypatch):
    monkeypatch.setattr(store, "PAUSES", ())
    hub.upload({"a": b"1"})
    dataset, hub.faults = lines(hub, FOLDER), [403] * 100
    with pytest.raises(PermissionError):
        list(dataset)
    with pytest.raises(PermissionError):
        lines(hub, f"{FOLDER}/*")
