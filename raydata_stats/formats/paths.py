"""From what a user calls their files to paths that any process can open."""

import glob
import heapq
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import bracex
import numpy as np

from raydata_stats.errors import InvalidArgumentError, NotFoundError
from raydata_stats.formats import table_folders
from raydata_stats.formats.output_file import PARTIAL
from raydata_stats.formats.store import Store
from raydata_stats.locations import absolute, is_http, is_hub, is_url, shown, split_url

# What Spark, Hadoop and their kin leave beside the data, and what a writer did not finish.
_MARKER = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_[^/.]*|\.[^/]*\.crc|[^/]*_\$folder\$)$"
    r"|(^|/)_(temporary|delta_log|spark_metadata)/|\.partial$"
)
# What a folder does not stand for, besides the markers.
_HIDDEN = re.compile(
    r"(^|/)(\.|_+(success|metadata|manifest|schema|logs|te?mp|(\w+_)?staging|checkpoints?|pycache__)(\.|/|$))",
    re.IGNORECASE,
)
_UNDERSCORED = re.compile(r"(^|/)_[^/=]*(/|$)")
_MOST_IN_A_RANGE = 1_000_000
_MOST_TABLE_QUESTIONS = 24  # requests that look for a table's log around one remote pattern


class Found(NamedTuple):
    path: str
    below: str = ""
    """The file's path below the folder, or the fixed part of the glob, that led to it. `/` divides it."""


class _Entry(NamedTuple):
    below: str
    is_folder: bool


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
            local = pattern.removeprefix("file://")
            if os.path.splitdrive(local[1:])[0].endswith(":"):  # file:///C:/data
                local = local[1:]
            return [Found("file://" + path, below) for path, below in self._matches(local)]
        if not is_url(pattern) and os.path.isfile(pattern):
            return [Found(pattern)]
        place = _Remote(pattern, self.storage_options) if is_url(pattern) else _Local(pattern)
        kind = place.kind()
        if kind == "file":
            return [Found(pattern)]
        if kind == "directory":
            names, missing = _data_files(place.walk("")), f"the folder {shown(pattern)} holds no data file"
        elif _is_glob(pattern):
            names, missing = self._globbed(place, pattern), f"no file matches {shown(pattern)}"
        else:
            raise NotFoundError(f"{shown(pattern)} does not exist")
        if not names:
            raise NotFoundError(missing)
        files = sorted(Found(place.path(name), name) for name in names)
        place.refuse_tables([file.path for file in files])
        return files

    def _globbed(self, place: "_Local | _Remote", pattern: str) -> list[str]:
        """The files that match, or if there are none, those in the folders that do."""
        entries = place.glob()
        names = [entry.below for entry in entries if not entry.is_folder]
        last = os.path.basename(split_url(pattern)[1])
        asked_for = last.startswith(("_", ".")) or last.endswith(PARTIAL)
        markers = set() if asked_for else set(filter(_MARKER.search, names))
        if len(markers) == len(names):
            folders = [entry.below for entry in entries if entry.is_folder]
            if inside := _data_files(place.walk(*folders)):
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


def _is_glob(pattern: str) -> bool:
    return glob.has_magic(shown(split_url(pattern)[1]))


def _is_plain_url(pattern: str) -> bool:
    if not is_url(pattern) or pattern.startswith("file://"):
        return False
    return not _is_glob(pattern) and not split_url(pattern)[1].endswith("/")


def _is_hidden(name: str) -> bool:
    return bool(_HIDDEN.search(name) or _MARKER.search(name))


def _data_files(names: Iterable[str]) -> list[str]:
    """The files that a folder stands for.

    A name that starts with `_` may be a tool's note or a random id. It is taken for a note if the folder's
    other files all have other extensions.
    """
    extensions = {name: os.path.splitext(name)[1].lower() for name in names if not _is_hidden(name)}
    usual = {extension for name, extension in extensions.items() if not _UNDERSCORED.search(name)}
    return [name for name, extension in extensions.items() if extension in usual or not usual]


class _Local:
    """A pattern on this machine. Its root is the deepest directory that exists as written.

    It globs as a shell does, but finds a file only once, however many links lead to the file's folder.
    """

    def __init__(self, pattern: str) -> None:
        self._root, self._parts = pattern, list[str]()
        while not os.path.isdir(self._root):
            self._root, part = os.path.split(self._root)
            if not part:  # a drive that is not there
                raise NotFoundError(f"{shown(pattern)} does not exist")
            self._parts.insert(0, part)
        self._real = cache(lambda below: os.path.realpath(self.path(below)))

    def kind(self) -> str | None:
        return None if self._parts else "directory"

    def path(self, below: str) -> str:
        return os.path.join(self._root, *below.split("/"))

    def size(self, below: str) -> int:
        return os.path.getsize(self.path(below))

    def glob(self) -> list[_Entry]:
        *parents, last = [*self._parts, "*"] if self._parts[-1] == "**" else self._parts
        folders = [""]
        for part in parents:
            if part == "**":
                folders = [folder for folder, _ in self._tree(folders, lambda name: "/." in f"/{name}")]
            else:
                folders = [f"{entry.below}/" for entry in self._matching(folders, part) if entry.is_folder]
        by_real_path = {
            self._real(folder): folder for folder in sorted(folders, key=self._rank, reverse=True)
        }
        return self._matching(by_real_path.values(), last)

    def walk(self, *folders: str) -> list[str]:
        """The files below these folders, but for links to others of them."""
        starts = [folder and f"{folder}/" for folder in folders]
        files = {
            folder + entry.name: entry.is_symlink()
            for folder, entries in self._tree(starts, _is_hidden, strict=True)
            for entry in entries
        }
        if not any(files.values()):
            return list(files)
        parts = (name.rpartition("/") for name in _data_files(files) if not files[name])
        plain = {os.path.join(self._real(folder), name) for folder, _, name in parts}
        return [name for name, is_link in files.items() if not is_link or self._real(name) not in plain]

    def refuse_tables(self, paths: list[str]) -> None:
        for folder, marker in table_folders.suspects(paths):
            if glob.glob(marker, root_dir=folder):
                raise table_folders.refusal(folder, marker)

    def _matching(self, folders: Iterable[str], part: str) -> list[_Entry]:
        names = [folder + name for folder in folders for name in glob.glob(part, root_dir=self.path(folder))]
        return [_Entry(name, os.path.isdir(self.path(name))) for name in names]

    def _rank(self, folder: str) -> tuple[bool, str]:
        """Of several names for one folder, the name without links comes first."""
        return self._real(folder) != os.path.join(self._real(""), *_names(folder)), folder

    def _tree(
        self, starts: list[str], is_skipped: Callable[[str], bool], strict: bool = False
    ) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        """Each folder from `starts` down, once, with its files. Unless `strict`, unreadable ones are left."""
        waiting, seen = [self._rank(folder) for folder in starts], set[str]()
        heapq.heapify(waiting)
        while waiting:
            _, folder = heapq.heappop(waiting)
            real = os.path.join(self._real(folder), "")
            leads_up = folder and os.path.join(self._real(""), "").startswith(real)
            if real in seen or leads_up:
                continue
            seen.add(real)
            with suppress(*([] if strict else [OSError])), os.scandir(self.path(folder)) as listing:
                files = []
                for entry in listing:
                    if not os.path.isdir(entry.path) if entry.is_symlink() else not entry.is_dir():
                        files.append(entry)
                    elif not is_skipped(f"{entry.name}/"):
                        heapq.heappush(waiting, self._rank(f"{folder}{entry.name}/"))
                yield folder, files


class _Remote:
    """A URL. Its root is the folder itself, or the names of a glob before the first with a glob character."""

    def __init__(self, pattern: str, storage_options: Mapping[str, Any] | None) -> None:
        self._store, self._storage_options = Store(pattern, storage_options), storage_options
        self._globbed = 0  # how many names of the pattern lie below the root
        self._sizes: dict[str, int] = {}

    def kind(self) -> str | None:
        url = self._store.url
        if _is_glob(url):
            return self._store.ask(lambda files, name: "file" if files.isfile(name) else None)
        for _ in range(2 if is_hub(url) else 1):  # The Hub's first answer may come from an old listing.
            with suppress(NotFoundError):
                info = self._store.ask(lambda files, name: files.info(name))
                is_index = info.get("mimetype") == "text/html" and url.endswith("/")
                return "directory" if is_index or info["type"] == "directory" else "file"
        return None

    def path(self, below: str) -> str:
        """A URL with the pattern's own scheme, host, login, query and outer URLs."""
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
            files.invalidate_cache()
            return self._entries(files.glob(name, detail=True), fixed)

        return self._store.ask(matches)

    def walk(self, *folders: str) -> list[str]:
        def inside(files: Any, name: str) -> list[_Entry]:
            root = name.rstrip("/").rsplit("/", self._globbed)[0]
            files.invalidate_cache()
            found = (files.find(f"{root}/{below}" if below else name, detail=True) for below in folders)
            return [entry for each in found for entry in self._entries(each, len(_names(root)))]

        return [entry.below for entry in self._store.ask(inside) if not entry.is_folder]

    def refuse_tables(self, paths: list[str]) -> None:
        """Looks through the names that were listed, and asks about the shallowest other folders."""
        if is_http(self._store.url):  # Some servers answer to any name.
            return
        before, _, after = split_url(self._store.url)
        suspects = table_folders.suspects([split_url(path)[1] for path in paths])
        if suspects and (found := next(filter(None, map(table_folders.split, self._sizes)), None)):
            raise table_folders.refusal(self.path(found[0]).removesuffix("/"), found[1])
        for folder, marker in suspects[:_MOST_TABLE_QUESTIONS]:
            store = Store(f"{before}{folder}/{marker}{after}", self._storage_options)
            if store.ask(_is_there):
                raise table_folders.refusal(before + folder + after, marker)

    def _entries(self, found: Mapping[str, Any], fixed: int) -> list[_Entry]:
        entries = []
        for name, info in found.items():
            below = "/".join(_names(name)[fixed:])
            self._sizes[below] = info.get("size") or 0
            if below and not (is_http(name) and "?" in below):  # an index page's links that sort it
                entries.append(_Entry(below, info["type"] == "directory" or name.endswith("/")))
        return entries


def _is_there(files: Any, name: str) -> bool:
    try:
        return bool(files.glob(name) if "/*" in name else files.exists(name))
    except Exception:  # The user may have no access to the folders above their own.
        return False


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]
