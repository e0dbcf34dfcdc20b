"""WebDataset shards: tar files in which neighbouring members with one name before the dot are a sample."""

import tarfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raydata_stats import limits
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.errors import DataLossError
from raydata_stats.formats.byte_stream import read_bytes
from raydata_stats.formats.compression import check_compression, compression_shown_by
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.forward_reader import ForwardReader

_PIECE_BYTES = 1 << 20
_KEY = "__key__"
_PADDING = bytes(tarfile.BLOCKSIZE)
MAX_HEADER_BYTES = 1 << 20  # of one member, with its long name, PAX records and sparse map


class _Sample(NamedTuple):
    content: dict[str, Any] | Exception
    stop: int
    """The offset after the sample's last member."""
    size: int
    """The size of the content, which for a sparse member is more than the archive holds."""


class _Member(NamedTuple):
    header: tarfile.TarInfo
    stop: int
    read: Callable[[], bytes]


@dataclass(frozen=True)
class TarFormat:
    """The cursor is an offset in the decompressed file."""

    kind: ClassVar[str] = "Tar"
    spec: ClassVar[None] = None

    compression_type: str | None = None

    def __post_init__(self) -> None:
        check_compression(self.compression_type)

    @property
    def identity(self) -> str:
        return f"TarFormat(compression_type={self.compression_type!r})"

    def read(self, file: File, cursor: Any = None) -> Iterator[Piece]:
        samples, offsets, held = list[Any](), [cursor or 0], 0

        def gathered() -> Iterator[Piece]:
            nonlocal samples, offsets, held
            if samples:
                keys = np.array([sample[_KEY] for sample in samples], object)
                yield Piece(Objects(samples), np.diff(offsets), offsets[-1], keys)
            samples, offsets, held = [], offsets[-1:], 0

        with closing(read_bytes(file, self.compression_type, offsets[0])) as buffers:
            try:
                for content, stop, size in _samples(buffers, offsets[0], file):
                    if isinstance(content, Exception):
                        yield from gathered()
                        yield Piece.failed(content, stop - offsets[0], stop)
                        offsets = [stop]
                        continue
                    samples.append(content)
                    offsets.append(stop)
                    held += size
                    if max(held, stop - offsets[0]) >= _PIECE_BYTES:
                        yield from gathered()
            except Exception:
                yield from gathered()
                raise
        yield from gathered()


def _samples(buffers: Iterator[bytes], offset: int, file: File) -> Iterator[_Sample]:
    """A sample is known to be whole only once the next has begun, or the archive has ended."""
    sample: dict[str, Any] = {}
    fault, stop, size = "", offset, 0
    seen: dict[int, set[int]] = {}  # hashes of the extensions so far, by the hash of their key
    for member in chain(_members(buffers, offset, file), [None]):
        key, extension = _split(member.header.name) if member else ("", "")
        if member and not extension:
            continue
        if sample and key != sample[_KEY]:
            extensions = set(map(hash, sample.keys() - {_KEY}))
            if extensions and seen.setdefault(hash(sample[_KEY]), extensions).isdisjoint(extensions):
                fault = "has files that do not lie together; write the shards with tar --sort=name"
            error = fault and DataLossError(
                f"{file}, offset {stop}: the sample {sample[_KEY]!r:.200} {fault}"
            )
            yield _Sample(error or sample, stop, size)
            sample, fault, size = {}, "", 0
        if member is None:
            return
        if size + member.header.size > limits.MAX_RECORD_BYTES:
            raise DataLossError(
                f"{file}, offset {member.header.offset}: with {member.header.name!r:.200}, a sample is past "
                f"the limit of {limits.MAX_RECORD_BYTES:,} bytes"
            )
        if not member.header.isreg():
            fault = f"has a link in place of {member.header.name!r:.200}; use tar -h --hard-dereference"
        elif extension in sample:
            fault = f"has {extension!r:.200} twice"
        sample |= {_KEY: key, extension: member.read()}
        stop, size = member.stop, size + member.header.size + len(extension)


def _split(name: str) -> tuple[str, str]:
    """The key and the extension. A file that is in no sample, such as macOS's `._a.jpg`, has no extension."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    top = name.partition("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__")
    return folder + slash + stem, extension.lower() if stem and not is_metadata else ""


def _members(buffers: Iterator[bytes], offset: int, file: File) -> Iterator[_Member]:
    """Each file or link. Archives that were joined are read as one."""
    first = next(filter(None, buffers), b"")
    if not offset and (compression := compression_shown_by(first)):
        raise DataLossError(
            f"{file}, offset 0: the file is compressed; pass compression_type={compression!r}"
        )
    stream = _HeaderLimit(chain([first], buffers), offset)

    def content(header: tarfile.TarInfo) -> bytes:
        if not header.isreg():
            return b""
        stream.allowed = header.size
        with suppress(tarfile.TarError):
            part = archive.extractfile(header) if header.issparse() else stream
            if part and len(data := part.read(header.size)) == header.size:
                return data
        raise DataLossError(f"{file}, offset {stream.tell()}: the file ends inside {header.name!r:.200}")

    try:
        with tarfile.TarFile(fileobj=stream, tarinfo=_strict_headers(), ignore_zeros=True) as archive:
            while header := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                archive.pax_headers = {}  # Global records would pile up.
                if header.isreg() or header.islnk() or header.issym():
                    yield _Member(header, archive.offset, partial(content, header))
                stream.allowed = MAX_HEADER_BYTES
    except (tarfile.TarError, RecursionError) as error:  # `tarfile` recurses for each extended header.
        cause = error if isinstance(error, tarfile.TarError) else "a member has too many extended headers"
        raise DataLossError(f"{file}, offset {stream.tell()}: {cause}") from None


class _HeaderLimit(ForwardReader):
    """`tarfile` would read an extended header whole, whatever size that header claims."""

    allowed = MAX_HEADER_BYTES

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= self.allowed:
            raise tarfile.ReadError(f"a member's headers are past the limit of {MAX_HEADER_BYTES:,} bytes")
        data = super().read(size)
        if data != _PADDING:
            self.allowed -= size
        return data


def _strict_headers() -> type[tarfile.TarInfo]:
    """`tarfile` takes a damaged header, or a file cut between two members, for the end of the archive."""
    after_end_mark = False

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal after_end_mark
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                problem = type(error).__name__
                after_end_mark |= problem == "EOFHeaderError"
                if problem in ("EOFHeaderError", "EmptyHeaderError") and after_end_mark:
                    raise
                if problem in ("EmptyHeaderError", "TruncatedHeaderError"):
                    raise tarfile.ReadError("the file is cut short, or is not a tar file") from None
                raise tarfile.ReadError("a header is damaged, or this is not a tar file") from None
            after_end_mark = False
            return header

    return Header
