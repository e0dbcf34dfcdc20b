"""From what a user calls their files to paths that any process can open."""

import glob
import os
import zlib
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from raydata_stats.errors import InvalidArgumentError, NotFoundError
from raydata_stats.locations import absolute, is_url


def expand(patterns: Any) -> list[str]:
    """The files that a path, a glob or a list of them names. A list keeps its order; a glob's is sorted."""
    if isinstance(patterns, np.ndarray):
        patterns = patterns.tolist()
    if not isinstance(patterns, list | tuple):
        patterns = [patterns]
    if not patterns:
        raise InvalidArgumentError("the list of files is empty")
    return [path for pattern in patterns for path in _matches(absolute(pattern))]


def checksum_of_names(paths: Iterable[str]) -> str:
    """For checkpoints. Only the files' own names count: a folder may move, and a URL may hold a login."""
    names = "\n".join(path.partition("?")[0].rpartition("/")[2] for path in paths)
    return f"{zlib.crc32(names.encode(errors='backslashreplace')):08x}"


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    """Opens one file. Glob characters in `path` mean nothing here."""
    try:
        if is_local(path):
            return open(path, mode)
        filesystem, name = _locate(path)
        return filesystem.open(name, mode)
    except FileNotFoundError as error:
        missing = path if "r" in mode else f"the directory of {path}"
        raise NotFoundError(f"{missing} does not exist") from error


def is_local(path: str) -> bool:
    """Whether the operating system understands it as it is, with no need of fsspec."""
    return os.path.isabs(path) and not is_url(path)


def _locate(path: str) -> tuple[Any, str]:
    import fsspec

    if not is_url(path):
        return fsspec.filesystem("file"), path
    filesystem, name = fsspec.url_to_fs(path)
    filesystem.invalidate_cache()  # An old listing would hide new files, and cut short those that grew.
    return filesystem, name


def _matches(pattern: str) -> list[str]:
    filesystem, name = _locate(pattern) if is_url(pattern) else (os.path, pattern)  # both have these tests
    if filesystem.isfile(name):
        return [pattern]
    if filesystem.isdir(name):
        example = pattern.rstrip("/") + "/*"
        raise InvalidArgumentError(f"{pattern} is a directory; name its files with a glob, as in {example!r}")
    if not glob.has_magic(name):
        raise NotFoundError(f"{pattern} does not exist")
    if is_url(pattern):
        found = filesystem.glob(name, detail=True)
        files = [_url_of(match, pattern, name) for match, info in found.items() if info["type"] == "file"]
    else:
        files = _local_matches(pattern)
    if not files:
        raise NotFoundError(f"no file matches {pattern}")
    return sorted(files)


def _local_matches(pattern: str) -> list[str]:
    """Globs as a shell does, without hidden files, below the deepest directory that exists as written."""
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    matches = glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True)
    return [match for match in matches if not os.path.isdir(match)]


def _url_of(match: str, pattern: str, name: str) -> str:
    """Gives `match` the scheme, host, login and outer URLs that `pattern` has around `name`."""
    before, _, after = pattern.partition(name.lstrip("/"))
    return before + match.lstrip("/") + after
