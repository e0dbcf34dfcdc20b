"""From paths, globs and lists to files."""

from pathlib import Path

import numpy as np
import pytest

from raydata_stats.errors import InvalidArgumentError, NotFoundError
from raydata_stats.formats.paths import expand, open_file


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
    with open_file(path) as file:
        assert file.read() == b"content"


def test_a_glob_below_a_folder_with_brackets(write, tmp_path):
    path = write("", "run [1]/a")
    assert expand(tmp_path / "run [1]/*") == [path]


def test_messages(tmp_path):
    with pytest.raises(NotFoundError, match="missing does not exist"):
        expand(tmp_path / "missing")
    with pytest.raises(NotFoundError, match="no file matches"):
        expand(tmp_path / "*.csv")
    with pytest.raises(InvalidArgumentError, match="is a directory; name its files with a glob"):
        expand(tmp_path)
    with pytest.raises(InvalidArgumentError, match="empty"):
        expand([])
    with pytest.raises(TypeError, match="expected a path"):
        expand(3)
