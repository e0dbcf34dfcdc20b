"""From what a user calls their files to paths that any process can open."""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import bracex
import numpy as np

from raydata_stats.errors import InvalidArgumentError, NotFoundError
from raydata_stats.formats.file_names import MARKER, data_files, is_glob
from raydata_stats.formats.local_listing import LocalListing
from raydata_stats.formats.output_file import PARTIAL
from raydata_stats.formats.remote_listing import RemoteListing
from raydata_stats.locations import absolute, is_url, shown, split_url

_MOST_IN_A_RANGE = 1_000_000
_MOST_ASKED_ABOUT = 64


class Found(NamedTuple):
    path: str
    below: str = ""
    """The file's path below the folder, or the fixed part of the glob, that led to it. `/` divides it."""


class Finder(NamedTuple):
    storage_options: Mapping[str, Any] | None = None
    keep_empty_markers: bool = True
    """Whether a glob keeps an empty marker, which has no records but has a place in the shards."""

    def find(self, patterns: Any) -> list[Found]:
        """The files that a path, a folder, a glob or a list names: sorted, but a list keeps its order."""
        return self.share(patterns, 1, 0)[0]

    def share(self, patterns: Any, count: int, index: int) -> tuple[list[Found], list[Found]]:
        """A shard's files, or none if there are too few to share out, and all the files that are known.

        A plain URL is taken for one file, and only its own shard asks about it. If the URL proves to be a
        folder, the whole folder is this shard's.
        """
        if type(patterns) is str and count == 1:  # as for each file of an interleave
            found = self._matches(absolute(patterns))
            return found, found
        entries = self._entries(patterns)
        if len(entries) < count:
            entries = self._checked(entries)
            return (entries[index::count] if len(entries) >= count else []), entries
        own = self._checked(entries[index::count])
        return own, own if count == 1 else [*own, *(each for each in entries if isinstance(each, Found))]

    def every(self, patterns: Any) -> list[Found]:
        """Like `find`, but many plain URLs are taken for files, or each rank would ask about all."""
        entries = self._entries(patterns)
        if sum(isinstance(each, str) for each in entries) <= _MOST_ASKED_ABOUT:
            return self._checked(entries)
        return [Found(each) if isinstance(each, str) else each for each in entries]

    def _entries(self, patterns: Any) -> list[Any]:
        """The files that are found, and plain URLs as they are."""
        if isinstance(patterns, np.ndarray):
            patterns = patterns.tolist()
        if not isinstance(patterns, list | tuple):
            patterns = [patterns]
        if not patterns:
            raise InvalidArgumentError("the list of files is empty")
        entries: list[Any] = []
        for pattern in map(absolute, patterns):
            entries += [pattern] if _is_plain_url(pattern) else self._matches(pattern)
        return entries

    def _checked(self, entries: list[Any]) -> list[Found]:
        return [
            found for each in entries for found in (self._matches(each) if isinstance(each, str) else [each])
        ]

    def _matches(self, pattern: str) -> list[Found]:
        if pattern.startswith("file://"):
            local = pattern.removeprefix("file://")
            if os.path.splitdrive(local[1:])[0].endswith(":"):  # file:///C:/data
                local = local[1:]
            return [Found("file://" + path, below) for path, below in self._matches(local)]
        if not is_url(pattern) and os.path.isfile(pattern):
            return [Found(pattern)]
        place = RemoteListing(pattern, self.storage_options) if is_url(pattern) else LocalListing(pattern)
        kind = place.kind()
        if kind == "file":
            return [Found(pattern)]
        if kind == "directory":
            names, missing = data_files(place.walk("")), f"the folder {shown(pattern)} holds no data file"
        elif is_glob(pattern):
            names, missing = self._globbed(place, pattern), f"no file matches {shown(pattern)}"
        else:
            raise NotFoundError(f"{shown(pattern)} does not exist")
        if not names:
            raise NotFoundError(missing)
        files = sorted(Found(place.path(name), name) for name in names)
        place.refuse_tables([file.path for file in files])
        return files

    def _globbed(self, place: LocalListing | RemoteListing, pattern: str) -> list[str]:
        """The files that match, or if there are none, those in the folders that do."""
        entries = place.glob()
        names = [entry.below for entry in entries if not entry.is_folder]
        last = os.path.basename(split_url(pattern)[1])
        asked_for = last.startswith(("_", ".")) or last.endswith(PARTIAL)
        markers = set() if asked_for else set(filter(MARKER.search, names))
        if len(markers) == len(names):
            folders = [entry.below for entry in entries if entry.is_folder]
            if inside := data_files(place.walk(*folders)):
                return inside
        if self.keep_empty_markers:
            markers = {name for name in markers if name.endswith(PARTIAL) or place.size(name)}
        return [name for name in names if name not in markers]


def with_ranges_expanded(patterns: Any) -> Any:
    """`a-{08..10}.tar` becomes a list of `a-08.tar`, `a-09.tar` and `a-10.tar`, as in a shell."""
    if isinstance(patterns, list | tuple):
        expanded = map(with_ranges_expanded, patterns)
        return [name for each in expanded for name in (each if isinstance(each, list) else [each])]
    text = os.fsdecode(patterns) if isinstance(patterns, str | os.PathLike) else ""
    if "{" not in text or os.path.exists(text):
        return patterns
    try:
        return bracex.expand(text.replace("\\", "\\\\"), limit=_MOST_IN_A_RANGE)
    except bracex.ExpansionLimitException:
        raise InvalidArgumentError(f"{shown(text)} names more than {_MOST_IN_A_RANGE:,} files") from None


def checksum_of_names(paths: Iterable[str]) -> str:
    """For checkpoints. Only the files' own names count: a folder may move, and a URL may hold a login."""
    names = "\n".join(path.partition("?")[0].rpartition("/")[2] for path in paths)
    return f"{zlib.crc32(names.encode(errors='backslashreplace')):08x}"


def _is_plain_url(pattern: str) -> bool:
    if not is_url(pattern) or pattern.startswith("file://"):
        return False
    return not is_glob(pattern) and not split_url(pattern)[1].endswith("/")
