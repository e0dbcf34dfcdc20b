"""Paths and URLs that mean the same in every process and show no secret, and files that appear only whole."""

import io
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from raydata_stats.errors import InvalidArgumentError

# Outside HTTP a "?" may be a glob's, and a name before an "@" with no password may be a container's.
_HTTP_QUERY, _QUERY = re.compile(r"\?"), re.compile(r"\?[\w.~%-]+=")
_LOGIN = re.compile(r"(?<=://)[^/:@]*:(?!\d*/)[^@]*@([^/]*@)?|(?<=http://)[^/]*@|(?<=https://)[^/]*@")
_URL_IN_TEXT = re.compile(r"""\w+://[^\s'"]+""")
# What a terminal acts on, what reorders the text around it, and bytes of a name that are not UTF-8.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def is_url(path: str) -> bool:
    return "://" in path and path[1] != ":"  # `C://data` is on a drive


def is_hub(url: str) -> bool:
    """Whether the URL is on the Hugging Face Hub."""
    return url.startswith("hf://")


def is_http(url: str) -> bool:
    return "http://" in url or "https://" in url


def split_url(url: str) -> tuple[str, str, str]:
    """Three parts of a URL, of which the middle one ends with the file's name.

    The outer parts are a query, and the other links of a chain such as
    `simplecache::zip://a.csv::s3://bucket/b.zip`.
    """
    if not is_url(url):
        return "", url, ""
    start = url.rfind(":", 0, url.index("://")) + 1
    link = url[start:].partition("::")[0]
    login = _LOGIN.search(link)
    query = (_HTTP_QUERY if is_http(link) else _QUERY).search(link, login.end() if login else 0)
    stop = start + (query.start() if query else len(link))
    return url[:start], url[start:stop], url[stop:]


def appended(path: str, text: str) -> str:
    """The path with `text` added to the file's name."""
    before, link, after = split_url(path)
    return before + link + text + after


def escaped(text: str) -> str:
    """The text with each control character spelled as in a Python string."""
    return text if text.isprintable() else _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def shown(path: str) -> str:
    """The path as messages, labels and saved statistics have it."""
    return escaped(without_secrets(path))


def without_secrets(path: str) -> str:
    """The path without any login or query."""
    if not is_url(path):
        return path
    before, link, after = split_url(path)
    outer = after.partition("::")[2]
    chained = f"::{without_secrets(outer)}" if is_url(outer) or after[:2] == "::" else ""
    return before + _LOGIN.sub("", link, 1) + chained


def scrubbed(message: str, path: str = "") -> str:
    """A library's message about `path`, without the login or query of that or any other URL."""
    if query := split_url(path)[2].partition("::")[0]:
        message = message.replace(query, "")
    return escaped(_URL_IN_TEXT.sub(lambda url: shown(url[0]), message.replace(path, shown(path))))


def locate(
    path: str, storage_options: Mapping[str, Any] | None = None, keep_listings: bool = False
) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the name that the file has there."""
    import fsspec

    if not is_url(path):
        return fsspec.filesystem("file"), path
    files, name = fsspec.url_to_fs(path, **(storage_options or {}))
    if not keep_listings:  # An old listing would hide new files, and cut short those that grew.
        files.invalidate_cache()
    return files, name


def absolute(path: Any, keep_slash: bool = False) -> str:
    """A URL as it is, or a local path that does not depend on the working directory or the user.

    `keep_slash` is for arguments in which a final slash means a folder that may not exist yet.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or a URL, not {path!r}")
    if not (name := os.fsdecode(path)):
        raise InvalidArgumentError(f"{path!r} is not a path")
    if is_url(name):
        if name.startswith("file://") and not name.startswith("file:///"):
            return "file://" + absolute(name.removeprefix("file://") or ".", keep_slash)
        return name
    slash = "/" if keep_slash and name.endswith(("/", os.path.sep)) else ""
    return os.path.abspath(os.path.expanduser(name)) + slash


@contextmanager
def written_whole(files: Any, path: str, final: Callable[[], str] | None = None) -> Iterator[IO[bytes]]:
    """Opens a file that becomes `path` at the end of the `with` block, and is removed after an error.

    `files` is an fsspec file system. A writer that is killed leaves a `.partial` file beside `path`.
    `final` gives another path to use instead, where that is known only at the end.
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
        files.mv(draft, final() if final else path)
    except BaseException:
        with suppress(Exception):
            files.rm_file(draft)
        raise
