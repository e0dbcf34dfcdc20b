"""The source that reads files of any format."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.errors import NotFoundError
from raydata_stats.sources.format import Format, Piece
from raydata_stats.sources.paths import checksum_of_names
from raydata_stats.stats.ledger import COUNTER, Ledger, Series


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Files(Node):
    paths: tuple[str, ...]
    format: Format
    pattern: str
    """What the user wrote, for labels."""
    stride: tuple[int, int] = (1, 0)
    """Keeps each count-th record from the index-th, where there are too few files to share out."""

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

    def _pieces(self, path: str, cursor: Any, machine: str) -> Iterator[Piece]:
        try:
            yield from self.format.read(path, cursor)
        except NotFoundError as error:
            reason = (
                f"{error}. It was there for the process that built the dataset, but not for this stage, on "
                f"{machine}. Either it was removed, or only the driver can see that path: on a cluster, "
                "use a shared folder or an object store"
            )
            yield Piece.failed(NotFoundError(reason), 0, None)
        except Exception as error:
            yield Piece.failed(error, 0, None)

    def run(self, context: Context, saved: Any) -> Steps:
        """Saves the cursor before the piece in hand, and how much of that piece has gone out."""
        file, cursor, done, seen = saved or (0, None, 0, 0)
        context.saves(lambda: (file, cursor, done, seen))
        while file < len(self.paths):
            with closing(self._pieces(self.paths[file], cursor, context.meter.stats.node)) as pieces:  # type: ignore[type-var]
                for records, listed, following in pieces:
                    sizes = np.asarray(listed, np.int64)
                    while done < len(sizes):
                        stop = min(done + context.room * self.stride[0], len(sizes))
                        notes = self._notes(context, sizes[done:stop], not isinstance(records, Exception))
                        if isinstance(records, Exception):
                            context.emit(context.failure(records), notes)
                        else:
                            self._emit(context, records.slice(done, stop).rows(), notes, seen)
                            seen += stop - done
                        done = stop
                        if done < len(sizes):
                            yield
                    if following is None:
                        break
                    cursor, done = following, 0
                    yield
            file, cursor, done = file + 1, None, 0
            yield

    def _notes(self, context: Context, sizes: np.ndarray, whole: bool) -> Ledger:
        context.meter.stats.bytes_read += int(sizes.sum())
        notes, name = Ledger.blank(len(sizes)), context.step.name
        notes.add(context.key(COUNTER, name, "bytes_read"), Series(sizes))
        if whole:
            notes.add(context.key(COUNTER, name, "records_read"), Series(np.ones(len(sizes), np.uint8)))
        return notes

    def _emit(self, context: Context, records: list[Any], notes: Ledger, seen: int) -> None:
        count, index = self.stride
        ahead = (index - seen) % count
        context.output.account(notes, None if count == 1 else -((ahead - np.arange(len(records))) // count))
        context.emit(records[ahead::count])
