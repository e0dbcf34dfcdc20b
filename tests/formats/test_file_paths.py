"""From paths, globs and lists to files."""

import glob
import ntpath
import os
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from raydata_stats import locations
from raydata_stats.errors import InvalidArgumentError, NotFoundError
from raydata_stats.formats import file_names, local_listing, paths
from raydata_stats.formats.file import File
from raydata_stats.formats.partitions import partitions_of
from raydata_stats.formats.paths import Finder, with_ranges_expanded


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


def fill(root, names):
    for name in names:
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(b"1")


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_data_file_may_start_with_an_underscore(scheme, tmp_path):
    root, data = f"{scheme}{tmp_path}", ["_a1/b.txt", "_x9YzQ.txt", "c.txt"]
    fill(root, [*data, "_SUCCESS", "_stats.json", "_metadata.txt", "_tmp/d.txt", "e.txt.partial"])
    assert expand(root) == [f"{root}/{name}" for name in data]
    assert expand(f"{root}/*.partial") == [f"{root}/e.txt.partial"]


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt", "**/**/*.txt"])
def test_links_to_folders_give_each_file_once(pattern, write, tmp_path):
    found = [write("", name) for name in ("t/a.txt", "t/v2/b.txt", "outside/c.txt", "beside.txt")]
    links = {"self": ".", "again": ".", "latest": "v2", "v2/up": "..", "top": "..", "x": "../outside"}
    for name, target in (links | {"y": "../outside"}).items():
        (tmp_path / "t" / name).symlink_to(target)
    assert expand(tmp_path / "t" / pattern) == [*found[:2], f"{tmp_path}/t/x/c.txt"]


def test_links_to_files(write, tmp_path):
    write("", "t/a"), write("", "blob")
    for name, target in {"latest": "a", "b": "../blob", "c": "../blob"}.items():
        (tmp_path / "t" / name).symlink_to(target)
    assert expand(tmp_path / "t") == [f"{tmp_path}/t/{name}" for name in "abc"]


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("Delta", "_delta_log/0.json", "k=1"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01"),
        ("Iceberg", "metadata/v1.metadata.json", "data/k=1"),
    ],
)
def test_a_table_is_refused_unless_its_files_are_listed(scheme, kind, log, data, tmp_path):
    lake = f"{scheme}{tmp_path}"
    table = f"{lake}/t"
    fill(lake, [f"t/{log}", f"t/{data}/a.parquet", "plain/data/b.parquet"])
    for pattern in lake, table, f"{table}/**/*.parquet", f"{table}/{data}", f"{table}/{data}/*.parquet":
        with pytest.raises(InvalidArgumentError, match=rf"/t is an? {kind} table.*list of its live files"):
            expand(pattern)
    for pattern in f"{table}/{data}/a.parquet", f"{lake}/plain", f"{table}/{log[:-1]}*":
        assert len(expand([pattern])) == 1


def test_control_characters_in_a_name_reach_no_message(write):
    path = write("", "a\x1b[2J\n\u202e\udcffb")
    assert str(File(path)).endswith(r"/a\x1b[2J\n\u202e\udcffb")
    with pytest.raises(NotFoundError) as raised:
        expand(path + "c")
    assert str(raised.value).isprintable()


def test_brace_ranges():
    assert with_ranges_expanded([r"C:\d\{08..10}.tar", "{a,b}{0..1}", "{x}"]) == [
        *(rf"C:\d\{number}.tar" for number in ("08", "09", "10")),
        *("a0", "a1", "b0", "b1", "{x}"),
    ]
    for pattern in "{0..99999999999}", "{0..9999}{0..9999}":
        with pytest.raises(InvalidArgumentError, match="more than 1,000,000 files"):
            with_ranges_expanded(pattern)


@pytest.fixture
def windows(tmp_path, monkeypatch):
    """Gives the modules that find files Windows' rules for paths, with `tmp_path` as the drive C:."""

    def here(path):
        drive, rest = ntpath.splitdrive(path)
        return f"{tmp_path}/{rest}".replace("\\", "/") if drive == "C:" else f"{tmp_path}/no drive"

    def on_disk(function):
        return lambda path: function(here(path))

    path = SimpleNamespace(**vars(ntpath))
    path.isdir, path.isfile, path.realpath = on_disk(os.path.isdir), on_disk(os.path.isfile), ntpath.normpath
    path.getsize = on_disk(os.path.getsize)
    system = SimpleNamespace(**vars(os) | {"path": path, "scandir": on_disk(os.scandir)})
    globs = SimpleNamespace(
        has_magic=glob.has_magic, glob=lambda pattern, root_dir: glob.glob(pattern, root_dir=here(root_dir))
    )
    for module in paths, local_listing, file_names, locations:
        monkeypatch.setattr(module, "os", system)
    monkeypatch.setattr(local_listing, "glob", globs)


def test_windows_paths(windows, write):
    for name in "data/a.csv", "data/k=1/b.csv", "data/_temporary/c.csv", "d.csv":
        write("1", name)
    for pattern in r"C:\data\*.csv", "C:/data/*.csv", "C://data/*.csv":
        assert expand(pattern) == [r"C:\data\a.csv"]
    assert expand("file:///C:/data/*.csv") == [r"file://C:/data\a.csv"]
    for pattern in r"C:\data", r"C:\data\**\*.csv":
        partitions = partitions_of(Finder().find(pattern))
        assert partitions == {r"C:\data\a.csv": {"k": None}, r"C:\data\k=1\b.csv": {"k": 1}}
    for pattern in r"Q:\data\*.csv", r"\\server\share\data":
        with pytest.raises(NotFoundError, match="does not exist"):
            expand(pattern)


def test_a_link_into_a_table_is_refused_too(write, tmp_path):
    write("", "t/_delta_log/0.json"), write("", "t/day=1/a.parquet")
    (tmp_path / "today").symlink_to(tmp_path / "t/day=1")
    with pytest.raises(InvalidArgumentError, match="is a Delta table"):
        expand(str(tmp_path / "today"))
