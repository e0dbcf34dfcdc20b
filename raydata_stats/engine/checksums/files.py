"""Checksums of files, by their content, so that a copy in another folder has the same checksum."""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from raydata_stats.engine.checksums.values import of_bytes, of_scalars
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.locations import is_http, is_hub, is_url, locate, shown, split_url

_NAMED_FILES, _HEAD_BYTES = 16, 32 << 10
_SIZED_FILES = 20_000
_READ_FILES, _READ_BYTES = 1024, 64 << 20
_PIECES = 16  # of a file that is larger than its share of `_READ_BYTES`


class FileList(NamedTuple):
    paths: Sequence[str]
    storage_options: Mapping[str, Any] | None = None

    def checksums(self) -> dict[str, int]:
        """Checksums by their description in a message. An unreadable file has none, so is not compared."""
        paths = [path.removeprefix("file://") for path in self.paths]
        local, found = not any(map(is_url, paths)), dict[str, int]()
        try:
            for number, path in enumerate(_spread(paths, _NAMED_FILES), 1):
                with suppress(FileNotFoundError):
                    name, head = f"the file {base_name(path)}", self._head(path)
                    found[f"{name} ({number})" if name in found else name] = head
            if len(paths) > _NAMED_FILES:
                found["the size of a file"] = of_scalars(self._sizes(_spread(paths, _SIZED_FILES), local))
            if local:
                read = _spread(paths, _READ_FILES)
                contents = [_content(path, _READ_BYTES // len(read)) for path in read]
                found[f"the content of {base_name(paths[0]) if len(paths) == 1 else 'a file'}"] = of_scalars(
                    contents
                )
        except Exception as error:  # whoever reads the files will meet the error again
            pass_on_interrupt(error)
        return found

    def heads(self) -> list[int]:
        """Quicker checksums, of the size and the first bytes of some of the local files."""
        with suppress(OSError):
            return [self._head(path) for path in _spread(self.paths, _NAMED_FILES) if not is_url(path)]
        return []

    def _located(self, url: str) -> tuple[Any, str]:
        """The file system and path, on a new connection, since a stage may be in the middle of a transfer."""
        if "::" in url:  # to look into an archive or through a cache may take downloading it
            raise NotImplementedError
        own = {"skip_instance_cache": True} if url.startswith(("ftp", "sftp", "ssh")) else {}
        # The Hub limits calls, and the listing that found the files answers most of our questions.
        return locate(url, {**(self.storage_options or {}), **own}, keep_listings=is_hub(url))

    def _head(self, path: str) -> int:
        """The checksum of the file's size and its first bytes."""
        if not is_url(path):
            size = _size(path)
            with open(path, "rb") as file:
                return of_bytes(file.read(_HEAD_BYTES), of_scalars(size))
        files, name = self._located(path)
        size, head = int(files.size(name)), b""
        with files.open(name, "rb", block_size=0 if is_http(path) else _HEAD_BYTES) as file:
            while len(head) < min(size, _HEAD_BYTES) and (more := file.read(_HEAD_BYTES - len(head))):
                head += more
        return of_bytes(head, of_scalars(size))

    def _sizes(self, paths: Sequence[str], local: bool) -> list[int]:
        if local:
            return list(map(_size, paths))
        by_folder = {split_url(path)[1].rpartition("/")[0]: path for path in paths}
        if len(by_folder) > _NAMED_FILES or any(map(is_http, paths)):  # a request for each file or folder
            raise NotImplementedError
        sizes = {}
        for folder, path in by_folder.items():
            files, name = self._located(path)
            for entry in files.ls(files._parent(name), detail=True):
                sizes[f"{folder}/{entry['name'].rpartition('/')[2]}"] = int(entry["size"] or 0)
        return [sizes[split_url(path)[1]] for path in paths]


def base_name(path: str) -> str:
    return shown(path).replace(os.sep, "/").rpartition("/")[2]


def _spread(paths: Sequence[str], most: int) -> Sequence[str]:
    return paths if len(paths) <= most else [paths[i * (len(paths) - 1) // (most - 1)] for i in range(most)]


def _size(path: str) -> int:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise FileNotFoundError(path)  # to read a pipe would take its data from the pipeline
    return status.st_size


def _content(path: str, most: int) -> int:
    size, checksum = _size(path), 0
    with open(path, "rb", buffering=0) as file:
        length = -(-min(size, most) // _PIECES) if size > 1 << 20 or size > most else size
        for piece in range(_PIECES if length < size else 1):
            file.seek((size - length) * piece // (_PIECES - 1))
            checksum = of_bytes(file.read(length), checksum)
    return checksum
