"""Listing the files of a folder or a glob behind a URL."""

import glob
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raydata_stats.errors import NotFoundError
from raydata_stats.formats import table_folders
from raydata_stats.formats.file_names import Entry, is_glob, path_parts
from raydata_stats.formats.store import Store
from raydata_stats.locations import is_http, is_hub, split_url

_MOST_TABLE_QUESTIONS = 24  # requests that look for a table's log around one remote pattern


class RemoteListing:
    """A URL. Its root is the folder itself, or the names of a glob before the first with a glob character."""

    def __init__(self, pattern: str, storage_options: Mapping[str, Any] | None) -> None:
        self._store, self._storage_options = Store(pattern, storage_options), storage_options
        self._globbed = 0  # how many names of the pattern lie below the root
        self._sizes: dict[str, int] = {}

    def kind(self) -> str | None:
        url = self._store.url
        if is_glob(url):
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

    def glob(self) -> list[Entry]:
        def matches(files: Any, name: str) -> list[Entry]:
            name = split_url(name)[1] if is_http(name) else name
            names = path_parts(name)
            fixed = next((index for index, each in enumerate(names) if glob.has_magic(each)), len(names))
            self._globbed = len(names) - fixed
            files.invalidate_cache()
            return self._entries(files.glob(name, detail=True), fixed)

        return self._store.ask(matches)

    def walk(self, *folders: str) -> list[str]:
        def inside(files: Any, name: str) -> list[Entry]:
            root = name.rstrip("/").rsplit("/", self._globbed)[0]
            files.invalidate_cache()
            found = (files.find(f"{root}/{below}" if below else name, detail=True) for below in folders)
            return [entry for each in found for entry in self._entries(each, len(path_parts(root)))]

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

    def _entries(self, found: Mapping[str, Any], fixed: int) -> list[Entry]:
        entries = []
        for name, info in found.items():
            below = "/".join(path_parts(name)[fixed:])
            self._sizes[below] = info.get("size") or 0
            if below and not (is_http(name) and "?" in below):  # an index page's links that sort it
                entries.append(Entry(below, info["type"] == "directory" or name.endswith("/")))
        return entries


def _is_there(files: Any, name: str) -> bool:
    try:
        return bool(files.glob(name) if "/*" in name else files.exists(name))
    except Exception:  # The user may have no access to the folders above their own.
        return False
