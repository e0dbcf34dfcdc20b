"""A file that is being written, and has a `.partial` name unless its writer got to the end."""

import os
from contextlib import suppress

from raydata_stats.errors import NotFoundError
from raydata_stats.formats.file import File
from raydata_stats.formats.store import Store

PARTIAL = ".partial"


class OutputFile:
    """A local file starts under the `.partial` name, so that a writer that is killed leaves it there.

    A remote file gets that name only after a failure, since an object store renames by copying.
    """

    def __init__(self, file: File) -> None:
        self._store = None if file.is_local else Store(file.path, file.storage_options)
        self._path = self._partial = self._current = file.path
        if file.is_local and (os.path.isfile(file.path) or not os.path.exists(file.path)):  # not a pipe
            self._path = os.path.realpath(file.path)
            self._partial = self._current = self._path + PARTIAL
        try:
            if self._store:
                self.stream = self._store.ask(lambda files, name: files.open(name, "wb"))
            else:
                self.stream = open(self._current, "wb")  # noqa: SIM115
        except FileNotFoundError as error:
            raise NotFoundError(f"the directory of {file} does not exist") from error

    def flush(self) -> None:
        """Lets readers find what has been written, under the file's own name."""
        self.stream.flush()
        with suppress(PermissionError):  # Windows does not rename an open file.
            self._rename(self._path)

    def close(self, ending: bytes, is_whole: bool) -> None:
        try:
            with self.stream:
                self.stream.write(ending)
        except BaseException:
            with suppress(OSError):
                self._set_aside()
            raise
        if is_whole:
            self._rename(self._path)
        else:
            self._set_aside()

    def _set_aside(self) -> None:
        if self._store:
            self._store.ask(lambda files, name: files.mv(name, name + PARTIAL))
        self._rename(self._partial)

    def _rename(self, path: str) -> None:
        if path != self._current:
            os.replace(self._current, path)
            self._current = path
