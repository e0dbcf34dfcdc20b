"""An aggregator's state file: versioned JSON with a checksum, replaced atomically."""

import json
import os
import uuid
import zlib
from contextlib import suppress
from typing import Any

from raydata_stats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from raydata_stats.stats.book import Book
from raydata_stats.stats.protocol import to_text
from raydata_stats.stats.snapshot import Snapshot

FORMAT_VERSION = 1
_FILE_IN_DIRECTORY = "aggregator.json"


def read_snapshot(path: str | os.PathLike[str], tag: str | None = None, rank: int | None = None) -> Snapshot:
    """Reads what an aggregator saved at `path`. It needs no Ray."""
    store = Store(absolute(path))
    book = store.load()
    if book is None:
        raise NotFoundError(f"No aggregator has saved its state at {store.location}")
    return book.read(tag, rank).snapshot()


def absolute(path: str | os.PathLike[str]) -> str:
    """A URL or path that means the same in a process with another working directory."""
    text = os.fspath(path)
    if not isinstance(text, str) or not text:
        raise InvalidArgumentError(f"{path!r} is not a path")
    if "://" in text:
        return text
    return os.path.abspath(os.path.expanduser(text)) + ("/" if text.endswith("/") else "")


class Store:
    """The file at a location, or `aggregator.json` in it if it is a directory."""

    def __init__(self, location: str) -> None:
        import fsspec  # most aggregators have no path

        try:
            self._files, self._path = fsspec.url_to_fs(location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InvalidArgumentError(f"Cannot open {location}: {error}") from error
        if location.endswith("/") or self._files.isdir(self._path):
            location = f"{location.rstrip('/')}/{_FILE_IN_DIRECTORY}"
            self._path = f"{self._path.rstrip('/')}/{_FILE_IN_DIRECTORY}"
        self.location = location
        self._saved: str | None = None

    def load(self) -> Book | None:
        """The saved book, or None if there is no file."""
        try:
            content = self._files.cat_file(self._path)
        except FileNotFoundError:
            return None
        try:
            document = json.loads(content)
            if (version := document["raydata_stats_format"]) > FORMAT_VERSION:
                raise FailedPreconditionError(
                    f"{self.location} has format {version}, and this raydata_stats reads up to format "
                    f"{FORMAT_VERSION}. Upgrade raydata_stats, or use another path. The file is untouched."
                )
            if zlib.crc32(to_text(document["state"]).encode()) != document["crc32"]:
                raise ValueError("its checksum is wrong")
            return Book.from_plain(document["state"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DataLossError(
                f"{self.location} is damaged, or is not an aggregator's state ({type(error).__name__}: "
                f"{error}). Move it away, or use another path. The file is untouched."
            ) from error

    def save(self, state: dict[str, Any]) -> None:
        from fsspec.implementations.local import LocalFileSystem

        self._refuse_foreign_file()
        text = to_text(state).encode()
        content = b'{"raydata_stats_format":%d,"crc32":%d,"state":%s}\n' % (
            FORMAT_VERSION,
            zlib.crc32(text),
            text,
        )
        temporary = f"{self._path}.{uuid.uuid4().hex[:8]}.tmp"
        self._files.makedirs(self._files._parent(self._path), exist_ok=True)
        try:
            with self._files.open(temporary, "wb") as file:
                file.write(content)
                if isinstance(self._files, LocalFileSystem):
                    file.flush()
                    os.fsync(file.fileno())
            self._files.mv(temporary, self._path)
        except Exception:
            with suppress(Exception):
                self._files.rm_file(temporary)
            raise
        self._saved = self._files.ukey(self._path)

    def remove(self) -> None:
        self._refuse_foreign_file()
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path)

    def _refuse_foreign_file(self) -> None:
        """Raises if the file has changed since the last save, into something that we cannot read."""
        with suppress(FileNotFoundError):
            if self._files.ukey(self._path) != self._saved:
                self.load()
