"""One file that is being read, wherever it lies."""

import errno
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from raydata_stats.errors import NotFoundError
from raydata_stats.formats.local_reader import LocalReader
from raydata_stats.formats.remote_reader import RemoteReader
from raydata_stats.formats.store import Store
from raydata_stats.locations import escaped, is_url, shown, split_url


@dataclass(repr=False, slots=True)
class File:
    """`str()` gives the path without any password or query. Glob characters in `path` mean nothing."""

    path: str
    storage_options: Mapping[str, Any] | None = None
    partition: Mapping[str, Any] | None = None
    """The columns that the names of the file's folders give."""
    warnings: list[str] = field(default_factory=list)
    retries: int = 0
    """The source that runs the format reports `warnings` and `retries`, and clears them."""

    def __str__(self) -> str:
        return shown(self.path)

    @property
    def is_local(self) -> bool:
        """Whether the operating system understands the path as it is, with no need of fsspec."""
        return not is_url(self.path)

    @property
    def extensions(self) -> list[str]:
        """The parts of the file's name after each dot, in lower case."""
        path = self.path if self.is_local else split_url(self.path)[1]
        return os.path.basename(path).lower().split(".")[1:]

    def open(self, open_local: Callable[[str, str], Any] = LocalReader) -> Any:
        if not self.is_local:
            return RemoteReader(Store(self.path, self.storage_options, self._count_retry))
        try:
            return open_local(self.path, "rb")
        except FileNotFoundError:
            raise NotFoundError(f"{self} does not exist") from None
        except OSError as error:  # pyarrow's message would show the path with its control characters
            cause = os.strerror(error.errno) if error.errno else escaped(str(error))
            raise OSError(error.errno or errno.EIO, cause, self.path) from None

    def _count_retry(self) -> None:
        self.retries += 1
