"""WebDataset shards: tar files in which neighbouring members with one name before the dot are a sample."""

import tarfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raydata_stats import limits
from raydata_stats.engine.blocks import Objects
from raydata_stats.errors import DataLossError
from raydata_stats.formats.byte_stream import read_bytes
from raydata_stats.formats.compression import check_compression, compression_shown_by
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.forward_reader import ForwardReader

_PIECE_BYTES = 1 << 20
_KEY = "__key__"


class _Sample(NamedTuple):
    content: dict[str, Any] | Exception
    stop: int
    """The offset after its last member."""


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
        samples, offsets = list[Any](), [cursor or 0]

        def gathered() -> Iterator[Piece]:
            nonlocal samples, offsets
            if samples:
                yield Piece(Objects(samples), np.diff(offsets), offsets[-1])
            samples, offsets = [], offsets[-1:]

        with closing(read_bytes(file, self.compression_type, offsets[0])) as buffers:
            try:
                for content, stop in _samples(buffers, offsets[0], file):
                    if isinstance(content, Exception):
                        yield from gathered()
                        yield Piece.failed(content, stop - offsets[0], stop)
                        offsets = [stop]
                        continue
                    samples.append(content)
                    offsets.append(stop)
                    if stop - offsets[0] >= _PIECE_BYTES:
                        yield from gathered()
            except Exception:
                yield from gathered()
                raise
        yield from gathered()


def _samples(buffers: Iterator[bytes], offset: int, file: File) -> Iterator[_Sample]:
    """A sample is known to be whole only once the next has begun, or the archive has ended."""
    sample: dict[str, Any] = {}
    fault, stop, keys = "", offset, set[str]()
    for member, content, end in chain(_members(buffers, offset, file), [(None, b"", 0)]):
        key, extension = _split(member.name) if member else ("", "")
        if member and not extension:
            continue
        if sample and key != sample[_KEY]:
            error = fault and DataLossError(f"{file}, offset {stop}: the sample {sample[_KEY]!r} {fault}")
            yield _Sample(error or sample, stop)
            sample, fault = {}, ""
        if member is None:
            return
        if not sample and key in keys:
            file.warnings.append(
                f"In {file}, the files of one sample do not lie together, so each part is a sample of its "
                "own. Write the shards with tar --sort=name."
            )
        if not member.isreg():
            fault = f"has a link in place of {member.name!r}; use tar -h --hard-dereference"
        elif extension in sample:
            fault = f"has {extension!r} twice"
        keys.add(key)
        sample |= {_KEY: key, extension: content}
        stop = end


def _split(name: str) -> tuple[str, str]:
    """The key and the extension. That is empty for what is in no sample, such as macOS's `._` files."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    top = name.partition("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__")
    return folder + slash + stem, extension.lower() if stem and not is_metadata else ""


def _members(buffers: Iterator[bytes], offset: int, file: File) -> Iterator[tuple[Any, bytes, int]]:
    """Each file or link, its content and the offset after it. Archives that were joined are read as one."""
    first = next(filter(None, buffers), b"")
    if not offset and (compression := compression_shown_by(first)):
        raise DataLossError(
            f"{file}, offset 0: the file is compressed; pass compression_type={compression!r}"
        )
    stream = ForwardReader(chain([first], buffers), offset)
    try:
        with tarfile.TarFile(fileobj=stream, tarinfo=_strict_headers(), ignore_zeros=True) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.size > limits.MAX_RECORD_BYTES:
                    raise tarfile.ReadError(
                        f"{member.name!r} is past the limit of {limits.MAX_RECORD_BYTES:,} bytes"
                    )
                if member.isreg() or member.islnk() or member.issym():
                    part = archive.extractfile(member) if member.issparse() else stream
                    content = part.read(member.size) if part and member.isreg() else b""
                    if member.isreg() and len(content) < member.size:
                        raise tarfile.ReadError(f"the file ends inside {member.name!r}")
                    yield member, content, archive.offset
    except tarfile.TarError as error:
        raise DataLossError(f"{file}, offset {stream.tell()}: {error}") from None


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
