"""From paths, globs and lists to files."""

import re
import sys
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from raydata_stats.errors import InvalidArgumentError, NotFoundError
from raydata_stats.formats.file import File
from raydata_stats.formats.paths import Finder


def expand(patterns):
    return [found.path for found in Finder().find(patterns)]


def test_a_glob_is_sorted_and_a_list_keeps_its_order(write, tmp_path):
    b, a, deep, _ = (write("", name) for name in ("b.txt", "a a.txt", "in.txt/c.txt", ".hidden.txt"))
    assert expand(tmp_path / "*.txt") == [a, b]
    assert expand(tmp_path / "**/*.txt") == [a, b, deep]
    assert expand([Path(b), a.encode(), b]) == [b, a, b]
    assert expand(np.array([b, a])) == [b, a]
    assert expand(f"file://{tmp_path}/b*") == [f"file://{b}"]


def test_relative_paths_are_fixed_when_given(write, tmp_path, monkeypatch):
    path = write("", "a")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand(["a", "~/a"]) == [path, path]


@pytest.mark.parametrize("name", ["run [1]/a", "a [1]", "a::b", "50%20 #1?", "é"])
def test_odd_names(name, write):
    path = write("content", name)
    assert expand(path) == [path]
    with File(path).open() as file:
        assert file.read() == b"content"


def test_a_glob_below_a_folder_with_brackets(write, tmp_path):
    path = write("", "run [1]/a")
    assert expand(tmp_path / "run [1]/*") == [path]


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_folders_and_markers(scheme, tmp_path):
    root, data = f"{scheme}{tmp_path}/t", ["_k=1/b", "a", "x/y/c"]
    for name in [*data, "_SUCCESS", "_metadata", ".a.crc", "_temporary/0/d", "x/_committed_1"]:
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(b"" if name == "_SUCCESS" else b"1")
    for pattern, names in [("", data), ("/", data), ("/x*", data[2:]), ("/**", ["_SUCCESS", *data])]:
        assert expand(root + pattern) == [f"{root}/{name}" for name in names]
    assert expand(f"{root}/_m*") == [f"{root}/_metadata"]


def test_a_relative_file_url(write, tmp_path, monkeypatch):
    path = write("", "in/a.csv")
    monkeypatch.chdir(tmp_path)
    assert expand(["file://./in/*.csv", "file://in/a.csv", "file://."]) == [f"file://{path}"] * 3


def test_a_glob_keeps_a_host_that_is_not_part_of_the_name(monkeypatch):
    """Azure's file system calls `abfss://container@account/a` just `container/a`."""

    class LikeAzure(MemoryFileSystem):
        protocol = "abfss"

        @classmethod
        def _strip_protocol(cls, path):
            return re.sub(r"^abfss://(\w+)@[^/]*", r"/\1", path).rstrip("/")

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "abfss", LikeAzure)
    root = "abfss://box@account.invalid/train"
    LikeAzure().pipe({f"{root}/a.csv": b"", f"{root}/k=1/b.csv": b""})
    assert expand(f"{root}/*.csv") == [f"{root}/a.csv"]
    assert expand(f"{root}/*/*.csv") == [f"{root}/k=1/b.csv"]
    assert expand(root) == [f"{root}/a.csv", f"{root}/k=1/b.csv"]


def test_a_glob_inside_an_archive(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "all.zip", "w") as file:
        file.writestr("in/a.txt", "text")
    for pattern in "in/*.txt", "*/a.txt", "in":
        (path,) = expand(f"zip://{pattern}::{archive}")
        assert path == f"zip://in/a.txt::{archive}"
    with File(path).open() as file:
        assert file.read(100) == b"text"


def test_messages(tmp_path):
    with pytest.raises(NotFoundError, match="missing does not exist"):
        expand(tmp_path / "missing")
    with pytest.raises(NotFoundError, match="no file matches"):
        expand(tmp_path / "*.csv")
    with pytest.raises(NotFoundError, match="holds no data file"):
        expand(tmp_path)
    with pytest.raises(InvalidArgumentError, match="empty"):
        expand([])
    with pytest.raises(TypeError, match="expected a path"):
        expand(3)
