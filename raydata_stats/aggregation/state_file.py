"""An aggregator's state file: versioned JSON with a checksum, replaced atomically."""

import json
import os
import zlib
from contextlib import suppress
from typing import Any

from raydata_stats.aggregation.protocol import to_text
from raydata_stats.aggregation.state import AggregatorState
from raydata_stats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from raydata_stats.locations import absolute, written_whole
from raydata_stats.stats.snapshot import Snapshot

FORMAT_VERSION = 1
_FILE_IN_DIRECTORY = "aggregator.json"


def read_snapshot(path: str | os.PathLike[str], tag: str | None = None, rank: int | None = None) -> Snapshot:
    """Reads what an aggregator saved at `path`. It needs no Ray."""
    state_file = StateFile(absolute(path, keep_slash=True))
    state = state_file.load()
    if state is None:
        raise NotFoundError(f"No aggregator has saved its state at {state_file.location}")
    return state.read(tag, rank).snapshot()


class StateFile:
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
        self._saved_fingerprint: str | None = None

    def load(self) -> AggregatorState | None:
        """The saved state, or None if there is no file."""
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
            return AggregatorState.from_plain(document["state"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DataLossError(
                f"{self.location} is damaged, or is not an aggregator's state ({type(error).__name__}: "
                f"{error}). Move it away, or use another path. The file is untouched."
            ) from error

    def save(self, state: dict[str, Any]) -> None:
        self._refuse_foreign_file()
        text = to_text(state).encode()
        content = b'{"raydata_stats_format":%d,"crc32":%d,"state":%s}\n' % (
            FORMAT_VERSION,
            zlib.crc32(text),
            text,
        )
        with written_whole(self._files, self._path) as file:
            file.write(content)
        self._saved_fingerprint = self._files.ukey(self._path)

    def remove(self) -> None:
        self._refuse_foreign_file()
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path)

    def _refuse_foreign_file(self) -> None:
        """Raises if the file has changed since the last save, into something that we cannot read."""
        with suppress(FileNotFoundError):
            if self._files.ukey(self._path) != self._saved_fingerprint:
                self.load()
