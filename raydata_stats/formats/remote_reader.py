"""A remote file, open for reading, that goes on from the same byte after a failure."""

import importlib
import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from raydata_stats.errors import FailedPreconditionError
from raydata_stats.formats.store import Store
from raydata_stats.locations import is_http, is_hub, shown

_FIRST_REQUEST_BYTES, _MOST_REQUEST_BYTES = 2 << 20, 32 << 20
_COMPARED_BYTES = 4096
# The keys of fsspec's `info` that change with a file's content, the surest first.
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "last_modified", "mtime", "modify")


class RemoteReader(io.RawIOBase):
    """Reads ahead, until `hold` says which bytes will be wanted. Refuses a file that changes meanwhile."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stream: Any = None
        self._size: int | None = None
        self._version: object = None
        self._is_chained = "::" in store.url  # such as a cache on disk, or an archive
        self._is_http = is_http(store.url) and not self._is_chained
        self._fetches = 0
        self._last_bytes = 0, b""  # with their offset
        self._by_ranges = True
        self._position = 0
        self._ahead = _FIRST_REQUEST_BYTES
        self._held: dict[int, bytes] = {}  # by offset
        store.ask(self._open)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            if self._size is None:
                raise FailedPreconditionError(
                    f"the server does not tell the size of {shown(self._store.url)}"
                )
            offset += self._size
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        parts = []
        while size and (part := self._part(size)):
            parts.append(part)
            self._position += len(part)
            size -= len(part)
        return b"".join(parts)

    def hold(self, ranges: Iterable[tuple[int, int]], keep_from: int) -> None:
        """Fetches each range in one request, and drops what it held before the offset `keep_from`."""
        self._ahead = 0
        self._held = {start: data for start, data in self._held.items() if start >= keep_from}
        if fetched := {start: self._fetch(start, stop - start) for start, stop in ranges if start < stop}:
            self._check_unchanged(*max(fetched.items()))
            self._held |= fetched

    def close(self) -> None:
        self._drop_stream()
        self._held = {}
        super().close()

    def _part(self, size: int) -> bytes:
        position = self._position
        for start, data in self._held.items():
            if start <= position < start + len(data):
                return data[position - start : position - start + size]
        if self._ahead:
            data = self._fetch(position, max(size, self._ahead))
        else:
            data = self._fetch(position, min([size, *(at - position for at in self._held if at > position)]))
        if data:
            self._check_unchanged(position, data)
        if self._ahead:
            self._held, self._ahead = {position: data}, min(4 * self._ahead, _MOST_REQUEST_BYTES)
        return data[:size]

    def _fetch(self, start: int, size: int) -> bytes:
        """`size` bytes, or fewer only where the file ends."""
        stop = start + size if self._size is None else min(start + size, self._size)
        parts = []
        while start < stop and (part := self._store.ask(lambda *place: self._request(place, start, stop))):  # noqa: B023
            parts.append(part)
            start += len(part)
        return b"".join(parts)

    def _request(self, place: tuple[Any, ...], start: int, stop: int) -> bytes:
        try:
            if self._stream is None or not self._moved_to(start):
                self._open(*place)
                self._moved_to(start)
            data = self._stream.read(stop - start)
            if not data and self._size is not None:
                raise EOFError(f"the answer ended at byte {start:,} of {self._size:,}")
            return data
        except Exception as error:
            self._drop_stream()
            if isinstance(error, ValueError) and self._by_ranges and is_http(place[1]):
                self._by_ranges = False  # The server ignores them, so the file must come in one answer.
                return self._request(place, start, stop)
            raise

    def _moved_to(self, offset: int) -> bool:
        try:
            self._stream.seek(offset)
        except ValueError:  # a stream that only goes forward
            while (gap := offset - self._stream.tell()) > 0:
                if not self._stream.read(min(gap, _FIRST_REQUEST_BYTES)):
                    raise EOFError(f"the answer ended before byte {offset:,}") from None
        return self._stream.tell() == offset

    def _open(self, files: Any, name: str) -> None:
        self._drop_stream()
        options: dict[str, Any] = {} if self._is_chained else {"cache_type": "none"}
        if not self._by_ranges:
            options = {"block_size": 0}
        if self._is_http:
            options["raise_for_status"] = self._check_answer
        elif is_hub(self._store.url):
            self._note(_fresh_info(files, name))
            options["size"] = self._size
        self._stream = stream = files.open(name, "rb", **options)
        if (size := getattr(stream, "size", None)) is None and not self._is_http:
            size = files.size(name)
        if is_hub(self._store.url) or self._is_http or self._is_chained:
            self._note({"size": size})
        else:
            self._note({**(getattr(stream, "details", None) or files.info(name)), "size": size})

    async def _check_answer(self, answer: Any) -> None:
        """aiohttp calls this with each answer, whose headers fsspec would not show."""
        headers = answer.headers
        if answer.status in (200, 206, 416) and headers.get("Content-Encoding", "identity") == "identity":
            size = headers.get("Content-Range", "").partition("/")[2]
            if not size and answer.status == 200 and "Range" not in answer.request_info.headers:
                size = headers.get("Content-Length", "")
            etag = headers.get("ETag", "").removeprefix("W/")
            size = int(size) if size.isdecimal() else None
            self._note({"size": size, "ETag": etag, "Last-Modified": headers.get("Last-Modified")})

    def _check_unchanged(self, start: int, data: bytes) -> None:
        """Asks about the file again, before bytes from a later request are joined to the earlier ones.

        `data` has just been fetched from `start`. Where a server tells no version, the end of the request
        before it is fetched again.
        """
        if self._is_http and self._version is None and self._by_ranges:
            (at, earlier), last = self._last_bytes, data[-_COMPARED_BYTES:]
            if earlier and self._fetch(at, len(earlier)) != earlier:
                raise self._changed()
            self._last_bytes = start + len(data) - len(last), last
        self._fetches += 1
        is_checked = self._is_http or hasattr(self._stream, "req_kw")  # s3fs sends If-Match itself
        if self._fetches > 1 and not is_checked and not self._is_chained:
            self._note(self._store.ask(_fresh_info))

    def _note(self, info: Mapping[str, Any]) -> None:
        size, version = info.get("size"), next(filter(None, map(info.get, _VERSION_KEYS)), None)
        if _differ(size, self._size) or _differ(version, self._version):
            raise self._changed()
        self._size, self._version = self._size if size is None else size, version or self._version

    def _changed(self) -> Exception:
        return FailedPreconditionError(f"{shown(self._store.url)} changed while it was being read")

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with suppress(Exception):  # its connection may be gone
                stream.close()


def _fresh_info(files: Any, name: str) -> Mapping[str, Any]:
    if files.protocol == "hf":  # The headers of a download do not count as one of the Hub's API calls.
        hub = importlib.import_module("huggingface_hub")
        found = hub.get_hf_file_metadata(files.url(name), token=files.token)
        return {"size": found.size, "etag": found.etag}
    files.invalidate_cache()
    return files.info(name)


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other
