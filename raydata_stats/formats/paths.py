"""From what a user calls their files to paths that any process can open."""

import glob
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.errors import InvalidArgumentError, NotFoundError
from raydata_stats.formats.store import Store
from raydata_stats.locations import absolute, is_http, is_url, shown, split_url

# What Spark, Hadoop and their kin leave beside the data.
_MARKER = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_[^/]*|\.[^/]*\.crc|[^/]*_\$folder\$)$"
    r"|(^|/)_(temporary|delta_log|spark_metadata)/"
)
_HIDDEN = re.compile(r"(^|/)(\.|_[^/=]*(/|$)|_[^/]*$)|_\$folder\$$")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_IN_A_RANGE = 1_000_000


class Found(NamedTuple):
    path: str
    below: str = ""
    """Its path below the folder, or the fixed part of the glob, that led to it."""


class _Entry(NamedTuple):
    below: str
    is_folder: bool


class Finder(NamedTuple):
    storage_options: Mapping[str, Any] | None = None
    keep_empty_markers: bool = True
    """Whether an empty marker that a glob matches stays. It has no records, but has a place in the shards."""

    def find(self, patterns: Any) -> list[Found]:
        """The files that a path, a folder, a glob or a list names: sorted, but a list keeps its order."""
        return self.share(patterns, 1, 0)[0]

    def share(self, patterns: Any, count: int, index: int) -> tuple[list[Found], list[Found]]:
        """A shard's files, or none if there are too few to share out, and all the files that are known.

        A plain URL is taken for one file, and only its own shard asks about it. If it proves to be a folder,
        all of that is this shard's.
        """
        if type(patterns) is str and count == 1:  # as for each file of an interleave
            found = self._matches(absolute(patterns))
            return found, found
        if isinstance(patterns, np.ndarray):
            patterns = patterns.tolist()
        if not isinstance(patterns, list | tuple):
            patterns = [patterns]
        if not patterns:
            raise InvalidArgumentError("the list of files is empty")
        entries: list[Any] = []
        for pattern in map(absolute, patterns):
            entries += [pattern] if _is_plain_url(pattern) else self._matches(pattern)
        if len(entries) < count:
            entries = self._checked(entries)
            return (entries[index::count] if len(entries) >= count else []), entries
        own = self._checked(entries[index::count])
        return own, own if count == 1 else [*own, *(each for each in entries if isinstance(each, Found))]

    def _checked(self, entries: list[Any]) -> list[Found]:
        return [
            found for each in entries for found in (self._matches(each) if isinstance(each, str) else [each])
        ]

    def _matches(self, pattern: str) -> list[Found]:
        if pattern.startswith("file://"):
            return [
                Found("file://" + path, below) for path, below in self._matches(pattern[len("file://") :])
            ]
        if not is_url(pattern) and os.path.isfile(pattern):
            return [Found(pattern)]
        place = _Remote(pattern, self.storage_options) if is_url(pattern) else _Local(pattern)
        kind = place.kind()
        if kind == "file":
            return [Found(pattern)]
        if kind == "directory":
            names, missing = _visible(place.walk("")), f"the folder {shown(pattern)} holds no data file"
        elif _is_glob(pattern):
            names, missing = self._globbed(place, pattern), f"no file matches {shown(pattern)}"
        else:
            raise NotFoundError(f"{shown(pattern)} does not exist")
        if not names:
            raise NotFoundError(missing)
        return sorted(Found(place.path(name), name) for name in names)

    def _globbed(self, place: "_Local | _Remote", pattern: str) -> list[str]:
        """The files that match, or if there are none, those in the folders that do."""
        entries = place.glob()
        names = [entry.below for entry in entries if not entry.is_folder]
        asked_for = split_url(pattern)[1].rpartition("/")[2].startswith(("_", "."))
        markers = set() if asked_for else set(filter(_MARKER.search, names))
        if len(markers) == len(names):
            folders = [entry.below for entry in entries if entry.is_folder]
            if inside := _visible({name for folder in folders for name in place.walk(folder)}):
                return inside
        if self.keep_empty_markers:
            markers = set(filter(place.size, markers))
        return [name for name in names if name not in markers]


def with_ranges_expanded(patterns: Any) -> Any:
    """`a-{08..10}.tar` becomes a list of `a-08.tar`, `a-09.tar` and `a-10.tar`."""
    if isinstance(patterns, list | tuple):
        expanded = map(with_ranges_expanded, patterns)
        return [name for each in expanded for name in (each if isinstance(each, list) else [each])]
    if not isinstance(patterns, str | os.PathLike) or not (
        found := _RANGE.search(text := os.fsdecode(patterns))
    ):
        return patterns
    first, last = found.groups()
    if not 0 <= int(last) - int(first) < _MOST_IN_A_RANGE:
        raise InvalidArgumentError(
            f"the range {found[0]} must rise, and name at most {_MOST_IN_A_RANGE:,} files"
        )
    numbers = range(int(first), int(last) + 1)
    return with_ranges_expanded(
        [f"{text[: found.start()]}{n:0{len(first)}}{text[found.end() :]}" for n in numbers]
    )


def checksum_of_names(paths: Iterable[str]) -> str:
    """For checkpoints. Only the files' own names count: a folder may move, and a URL may hold a login."""
    names = "\n".join(path.partition("?")[0].rpartition("/")[2] for path in paths)
    return f"{zlib.crc32(names.encode(errors='backslashreplace')):08x}"


def _is_glob(pattern: str) -> bool:
    return glob.has_magic(shown(split_url(pattern)[1]))


def _is_plain_url(pattern: str) -> bool:
    if not is_url(pattern) or pattern.startswith("file://"):
        return False
    return not _is_glob(pattern) and not split_url(pattern)[1].endswith("/")


def _visible(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _HIDDEN.search(name)]


class _Local:
    """Its root is the deepest directory that exists as written. It globs as a shell does."""

    def __init__(self, pattern: str) -> None:
        self._pattern = self._root = pattern
        while not os.path.isdir(self._root):
            self._root = os.path.dirname(self._root)

    def kind(self) -> str | None:
        return "directory" if self._root == self._pattern else None

    def path(self, below: str) -> str:
        return os.path.join(self._root, below)

    def size(self, below: str) -> int:
        return os.path.getsize(self.path(below))

    def glob(self) -> list[_Entry]:
        names = glob.glob(self._pattern[len(self._root) :].lstrip("/"), root_dir=self._root, recursive=True)
        return [_Entry(name, os.path.isdir(self.path(name))) for name in names]

    def walk(self, below: str) -> list[str]:
        """Unlike a glob, it does not pass over a folder that cannot be read."""
        names = []
        for name in _visible(os.path.join(below, name, "") for name in os.listdir(self.path(below))):
            names += self.walk(name) if os.path.isdir(self.path(name)) else [name[:-1]]
        return names


class _Remote:
    """Its root is the folder itself, or the part of a glob before the first name with a glob character."""

    def __init__(self, pattern: str, storage_options: Mapping[str, Any] | None) -> None:
        self._store = Store(pattern, storage_options)
        self._globbed = 0  # how many names of the pattern lie below the root
        self._sizes: dict[str, int] = {}

    def kind(self) -> str | None:
        url = self._store.url
        if _is_glob(url):
            return self._store.ask(lambda files, name: "file" if files.isfile(name) else None)
        try:
            info = self._store.ask(lambda files, name: files.info(name))
        except NotFoundError:
            return None
        is_index = info.get("mimetype") == "text/html" and url.endswith("/")
        return "directory" if is_index or info["type"] == "directory" else "file"

    def path(self, below: str) -> str:
        """It keeps the pattern's own scheme, host, login, query and outer URLs."""
        before, link, after = split_url(self._store.url)
        scheme, _, rest = link.partition("://")
        names = rest.rstrip("/").split("/")
        return f"{before}{scheme}://{'/'.join([*names[: len(names) - self._globbed], below])}{after}"

    def size(self, below: str) -> int:
        return self._sizes[below]

    def glob(self) -> list[_Entry]:
        def matches(files: Any, name: str) -> list[_Entry]:
            name = split_url(name)[1] if is_http(name) else name
            names = _names(name)
            fixed = next((index for index, each in enumerate(names) if glob.has_magic(each)), len(names))
            self._globbed = len(names) - fixed
            return self._entries(files.glob(name, detail=True), fixed)

        return self._store.ask(matches)

    def walk(self, below: str) -> list[str]:
        def inside(files: Any, name: str) -> list[_Entry]:
            root = name.rstrip("/").rsplit("/", self._globbed)[0]
            folder = f"{root}/{below}" if below else name
            return self._entries(files.find(folder, detail=True), len(_names(root)))

        return [entry.below for entry in self._store.ask(inside) if not entry.is_folder]

    def _entries(self, found: Mapping[str, Any], fixed: int) -> list[_Entry]:
        entries = []
        for name, info in found.items():
            below = "/".join(_names(name)[fixed:])
            self._sizes[below] = info.get("size") or 0
            if below and not (is_http(name) and "?" in below):  # an index page's links that sort it
                entries.append(_Entry(below, info["type"] == "directory" or name.endswith("/")))
        return entries


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]
