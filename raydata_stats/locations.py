"""Paths and URLs that mean the same in every process, and files that appear there only when whole."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from raydata_stats.errors import InvalidArgumentError


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: Any, keep_slash: bool = False) -> str:
    """A URL as it is, or a local path that does not depend on the working directory or the user.

    `keep_slash` is for arguments in which a final slash means a folder that may not exist yet.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or a URL, not {path!r}")
    if not (name := os.fsdecode(path)):
        raise InvalidArgumentError(f"{path!r} is not a path")
    if is_url(name):
        return name
    return os.path.abspath(os.path.expanduser(name)) + ("/" if keep_slash and name.endswith("/") else "")


@contextmanager
def written_whole(files: Any, path: str) -> Iterator[IO[bytes]]:
    """Opens a file that becomes `path` at the end of the `with` block, and is removed after an error.

    `files` is an fsspec file system. A writer that is killed leaves a `.partial` file beside `path`.
    """
    draft = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    files.makedirs(files._parent(path), exist_ok=True)
    try:
        with files.open(draft, "wb") as file:
            yield file
            with suppress(io.UnsupportedOperation, AttributeError):  # only a local file has a descriptor
                descriptor = file.fileno()
                file.flush()
                os.fsync(descriptor)
        files.mv(draft, path)
    except BaseException:
        with suppress(Exception):
            files.rm_file(draft)
        raise
