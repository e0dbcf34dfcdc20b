"""An aggregator's state file: versioned JSON with a checksum, replaced atomically."""

import json
import zlib
from contextlib import suppress
from typing import Any

from raydata_stats.aggregation.protocol import to_text
from raydata_stats.aggregation.state import AggregatorState
from raydata_stats.aggregation.upgrade import upgraded
from raydata_stats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from raydata_stats.locations import locate, scrubbed, shown, split_url, written_whole

FORMAT_VERSION = 2
FILE_IN_FOLDER = "aggregator.json"


def located(location: str) -> tuple[Any, str]:
    try:
        return locate(location)
    except (ImportError, ValueError) as error:
        raise InvalidArgumentError(
            f"Cannot open {shown(location)}: {scrubbed(str(error), location)}"
        ) from None


class StateFile:
    """The file at a location, or `aggregator.json` in it if it is a directory."""

    def __init__(self, location: str) -> None:
        self._files, self._path = located(location)
        self.is_in_folder = split_url(location)[1].endswith("/") or self._files.isdir(self._path)
        location = shown(location)
        if self.is_in_folder:
            location = f"{location.rstrip('/')}/{FILE_IN_FOLDER}"
            self._path = f"{self._path.rstrip('/')}/{FILE_IN_FOLDER}"
        self.location = location
        """For messages."""
        self._saved_fingerprint: str | None = None

    def load(self) -> AggregatorState | None:
        """The saved state, or None if there is no file."""
        self._files.invalidate_cache()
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
            return AggregatorState.from_plain(upgraded(document["state"], version))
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
        self._files.invalidate_cache()
        self._saved_fingerprint = self._files.ukey(self._path)

    def remove(self) -> None:
        self._refuse_foreign_file()
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path)

    def _refuse_foreign_file(self) -> None:
        """Raises if the file has changed since the last save, into something that we cannot read."""
        self._files.invalidate_cache()
        with suppress(FileNotFoundError):
            if self._files.ukey(self._path) != self._saved_fingerprint:
                self.load()
