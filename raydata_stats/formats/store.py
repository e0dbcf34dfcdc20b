"""Asking a remote file system about one URL, and asking again after a failure that may pass."""

import errno
import random
import re
import time
import zlib
from collections.abc import Callable, Mapping
from tarfile import TarError
from typing import Any, TypeVar
from zipfile import BadZipFile

from raydata_stats.engine.data.failure import error_status
from raydata_stats.errors import Error, NotFoundError
from raydata_stats.locations import is_http, is_hub, locate, scrubbed, shown

PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0)
"""The most seconds before each retry."""

_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, Error)
_BAD_ARCHIVE = (BadZipFile, TarError, zlib.error)
_MISUSE = (ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError)
_REFUSED_LOGIN = re.compile("Credential|Authentication|error_perm")  # each client has classes of its own
_JITTER = random.SystemRandom()  # which leaves the user's seeded `random` alone

Answer = TypeVar("Answer")


class Store:
    """The Hub allows few API calls, so its listings are kept until something fails or a folder is listed."""

    def __init__(
        self, url: str, options: Mapping[str, Any] | None, on_retry: Callable[[], None] = lambda: None
    ) -> None:
        self.url = url
        self._options = options
        self._on_retry = on_retry
        self._located: tuple[Any, str] | None = None

    def ask(self, request: Callable[[Any, str], Answer]) -> Answer:
        """Returns `request(file system, name)`. What it raises shows no password or query."""
        pauses = iter(PAUSES)
        while True:
            try:
                self._located = self._located or locate(self.url, self._options, is_hub(self.url))
                return request(*self._located)
            except Exception as caught:
                error = caught
            if self._located and is_hub(self.url):
                self._located[0].invalidate_cache()
            # Over HTTP any failure comes as a missing file, and from the Hub a refusal does.
            is_masked = is_http(self.url) or error_status(error.__cause__) in (401, 403)
            if is_masked and isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
                error = error.__cause__
            if lasting := self._lasting(error):
                raise lasting
            if (pause := next(pauses, None)) is None:
                raise ConnectionError(
                    f"{shown(self.url)} could not be reached in {len(PAUSES) + 1} tries: {self._told(error)}"
                )
            if self._located and not self._located[0].async_impl:  # Its one connection may be dead.
                self._located[0].clear_instance_cache()
            self._located = None
            self._on_retry()
            time.sleep(pause * _JITTER.uniform(0.5, 1))

    def _lasting(self, error: Exception) -> Exception | None:
        """What to raise for an error that would only come again."""
        status, url = error_status(error), shown(self.url)
        if isinstance(error, FileNotFoundError) or status in (404, 410):
            return NotFoundError(f"{url} does not exist")
        if (
            isinstance(error, PermissionError)
            or status in (401, 403)
            or _REFUSED_LOGIN.search(type(error).__name__)
        ):
            return PermissionError(f"access to {url} was refused: {self._told(error)}")
        refused = 400 <= status < 500 and status not in (408, 429)
        if not refused and not isinstance(error, _LASTING + _BAD_ARCHIVE + _MISUSE):
            return None
        if refused or (url != self.url and not isinstance(error, Error | ImportError)):
            return OSError(errno.EIO, f"{url}: {self._told(error)}")
        return error

    def _told(self, error: Exception) -> str:
        return f"{type(error).__name__}: {scrubbed(str(error), self.url)}"
