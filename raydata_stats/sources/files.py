"""The source that reads files of any format."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.blocks import Block
from raydata_stats.engine.context import Context
from raydata_stats.engine.emitter import Entries
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import NotFoundError
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Format, Piece
from raydata_stats.formats.paths import checksum_of_names
from raydata_stats.operators.shard import every_nth


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Files(Operator):
    paths: tuple[str, ...]
    format: Format
    pattern: str
    """What the user wrote, for labels."""
    stride: tuple[int, int] = (1, 0)
    """Keeps each count-th record from the index-th, where there are too few files to share out."""
    storage_options: Mapping[str, Any] | None = None
    partitions: Mapping[str, Mapping[str, Any]] | None = None
    """By path, the columns that the names of a file's folders give."""

    @property
    def kind(self) -> str:
        return self.format.kind

    @property
    def detail(self) -> str:
        return self.pattern

    @property
    def identity(self) -> str:
        files = f"{len(self.paths)} files, checksum {checksum_of_names(self.paths)}"
        return f"{self.format.identity} of {files}, stride={self.stride}"

    def spec(self) -> Any:
        return self.format.spec

    def _pieces(self, path: str, cursor: Any, context: Context) -> Generator[Piece, None, None]:
        file = File(path, self.storage_options, self.partitions and self.partitions.get(path))
        try:
            for piece in self.format.read(file, cursor):
                _pass_on(file, context)
                yield piece
        except Exception as error:
            if isinstance(error, ConnectionError):  # `ignore_errors` would count all that is lost as one
                file.warnings.append(f"The rest of a file was not read: {error}")
            _pass_on(file, context)
            failure = _not_here(error, context) if isinstance(error, NotFoundError) else error
            yield Piece(failure, np.zeros(1, np.int64), None)
        else:
            _pass_on(file, context)

    def run(self, context: Context, saved: Any) -> StageLoop:
        """Saves the cursor before the piece in hand, and how many records after it have gone out."""
        file, cursor, done, seen = saved or (0, None, 0, 0)
        context.saves(lambda: (file, cursor, done, seen))
        while file < len(self.paths):
            with closing(self._pieces(self.paths[file], cursor, context)) as pieces:
                for records, sizes, following in pieces:
                    while done < len(sizes):
                        stop = min(done + context.room * self.stride[0], len(sizes))
                        if isinstance(records, Exception):
                            entries = context.emit(context.failure(records))
                        else:
                            entries = self._emit(context, records.slice(done, stop), seen)
                            entries.count("records_read")
                            seen += stop - done
                        entries.count("bytes_read", sizes[done:stop])
                        context.count_read(int(sizes[done:stop].sum()))
                        done = stop
                        if done < len(sizes):
                            yield
                    if following is None:
                        break
                    # If this piece is smaller than the one that was saved, the rest of `done` is in the next.
                    cursor, done = following, done - len(sizes)
                    if context.room < len(sizes) // self.stride[0]:  # rather than cut the next piece in two
                        context.cut()
                    yield
            file, cursor, done = file + 1, None, 0
            yield

    def _emit(self, context: Context, records: Block, seen: int) -> Entries:
        count, index = self.stride
        if count == 1:
            return context.emit(records)
        return context.selected(None, records, every_nth(len(records), count, (index - seen) % count))


def _pass_on(file: File, context: Context) -> None:
    while file.warnings:
        context.warn(file.warnings.pop(0))
    if file.retries:
        context.count("read_retries", file.retries)
        file.retries = 0


def _not_here(error: NotFoundError, context: Context) -> NotFoundError:
    return NotFoundError(
        f"{error}. It was there for the process that built the dataset, but not for this stage, on "
        f"{context.machine}. Either it was removed, or only the driver can see that path: on a cluster, "
        "use a shared folder or an object store"
    )
