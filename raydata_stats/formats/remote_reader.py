"""A remote file, open for reading, that goes on from the same byte after a failure."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from raydata_stats.errors import FailedPreconditionError
from raydata_stats.formats.store import Store
from raydata_stats.locations import is_http, shown

_FIRST_REQUEST_BYTES, _MOST_REQUEST_BYTES = 8 << 20, 32 << 20


class RemoteReader(io.RawIOBase):
    """It reads ahead, until `hold` has told it which bytes will be wanted."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stream: Any = None
        self._size: int | None = None
        self._etag: str | None = None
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
        self._held |= {start: self._fetch(start, stop - start) for start, stop in ranges if start < stop}

    def close(self) -> None:
        self._drop_stream()
        self._held = {}
        super().close()

    def _part(self, size: int) -> bytes:
        position = self._position
        for start, data in self._held.items():
            if start <= position < start + len(data):
                return data[position - start : position - start + size]
        if not self._ahead:
            return self._fetch(position, min([size, *(at - position for at in self._held if at > position)]))
        self._held = {position: self._fetch(position, max(size, self._ahead))}
        self._ahead = min(2 * self._ahead, _MOST_REQUEST_BYTES)
        return self._held[position][:size]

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
        chained = "::" in self._store.url  # such as a cache on disk, which has its own way to read ahead
        options: dict[str, Any] = {} if chained else {"cache_type": "none"}
        stream = files.open(name, "rb", **(options if self._by_ranges else {"block_size": 0}))
        if (size := getattr(stream, "size", None)) is None:
            size = files.size(name)
        details = getattr(stream, "details", {})
        etag = details.get("ETag") or details.get("etag")
        if _differ(size, self._size) or _differ(etag, self._etag):
            stream.close()
            raise FailedPreconditionError(f"{shown(self._store.url)} changed while it was being read")
        self._stream, self._size = stream, self._size if size is None else size
        self._etag = etag or self._etag

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with suppress(Exception):  # its connection may be gone
                stream.close()


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other
