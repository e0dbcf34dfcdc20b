"""The source that reads files of any format."""

import os
import sys
import time
from bisect import bisect_left
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from stat import S_ISREG
from typing import Any

import numpy as np

from raydata_stats.engine.checksums.files import FileList
from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.emitter import Entries
from raydata_stats.engine.history import Progress
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.engine.node import Contents
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import NotFoundError
from raydata_stats.formats.custom import CustomFormat
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Format, Piece
from raydata_stats.formats.paths import checksum_of_names
from raydata_stats.formats.text import TextLineFormat
from raydata_stats.locations import is_url, shown
from raydata_stats.operators.shard import every_nth
from raydata_stats.stats.origins import Origins, Reading
from raydata_stats.stats.run_length import counting
from raydata_stats.stats.traits import Trait

_SMALL_FILE_BYTES = 64 << 10


@dataclass(slots=True)
class _Place:
    file: int = 0
    cursor: Any = None
    """The format's own, from before the piece in hand."""
    done: int = 0
    """The records after `cursor` that have gone out."""
    seen: int = 0
    """The records so far, in all files."""
    record: int | None = None
    """The number in its file of the next record. None inside a file that an old checkpoint has resumed."""

    @property
    def position(self) -> int:
        return self.seen + self.file


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Files(Operator):
    traits = frozenset({Trait.PARALLEL_READS})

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

    @property
    def data(self) -> Mapping[str, Any]:
        return {"the list of files": FileList(self.paths, self.storage_options)}

    @property
    def settings(self) -> Mapping[str, Any]:
        return reading_settings(self.format, self.partitions)

    @property
    def runs_users_code(self) -> bool:
        return isinstance(self.format, CustomFormat)

    def spec(self) -> Any:
        return self.format.spec

    @property
    def may_be_small(self) -> bool:
        """A user's own reader is not tried, since it would then be called twice for some files."""
        alone = len(self.paths) == self.stride[0] == 1 and not is_url(self.paths[0])
        return alone and not self.runs_users_code

    def read_if_small(self) -> Contents | None:
        file = self._file(self.paths[0])
        try:
            status = os.stat(file.path)
            if not S_ISREG(status.st_mode) or not 0 < status.st_size <= _SMALL_FILE_BYTES:
                return None
            if isinstance(self.format, TextLineFormat) and (
                lines := self.format.read_small(file, status.st_size)
            ):
                return Contents(*lines, status.st_size, str(file), counting(1, len(lines[0])))
            pieces = list(islice(self.format.read(file, None), 2))
        except Exception as error:  # its stage will come upon the same
            pass_on_interrupt(error)
            return None
        if len(pieces) != 1 or file.warnings:
            return None
        records, sizes, _, names = pieces[0]
        return (
            Contents(records, sizes.tolist(), records.nbytes, str(file), names)
            if isinstance(records, Block) and records
            else None
        )

    def _file(self, path: str) -> File:
        return File(path, self.storage_options, self.partitions and self.partitions.get(path))

    def _pieces(self, path: str, cursor: Any, context: Context) -> Generator[Piece, None, None]:
        file = self._file(path)
        try:
            for piece in self.format.read(file, cursor):
                _pass_on(file, context)
                yield piece
        except Exception as error:
            _pass_on(file, context)
            if isinstance(error, NotFoundError):
                raise _not_here(error, context) from None
            raise
        _pass_on(file, context)

    def run(self, context: Context, saved: Any) -> StageLoop:
        """An error that is raised ends its file, and takes up a position as each record does."""
        at, progress = _Place(*saved or (0, None, 0, 0, 0)), context.progress()
        context.saves(lambda: (at.file, at.cursor, at.done, at.seen, at.record))
        replay_plan, tries = progress.replay_plan, 0
        failed_before = sorted(replay_plan.failures)
        while at.file < len(self.paths):
            following = bisect_left(failed_before, at.position)
            end = failed_before[following] if following < len(failed_before) else sys.maxsize
            began, error = at.position, None
            try:
                yield from self._read(context, at, progress, end)
            except Exception as raised:
                error = raised
            tries = tries + 1 if at.position == began else 1
            if at.position == end:
                error = replay_plan.error(end)
            elif error is not None and at.position < replay_plan.until and tries <= len(replay_plan.delays):
                time.sleep(replay_plan.delays[tries - 1])
                continue
            if isinstance(error, ConnectionError):  # `ignore_errors` would count all that is lost as one
                context.warn(f"The rest of a file was not read: {error}")
            if error is not None:
                entries = context.emit(failure := context.failure(error))
                entries.count("bytes_read", np.zeros(1, np.int64))
                entries.reached(progress, at.position, failure)
            at.file, at.cursor, at.done, at.record, tries = at.file + 1, None, 0, 0, 0
            yield

    def _read(self, context: Context, at: _Place, progress: Progress, end: int) -> StageLoop:
        """The rest of one file, but no further than the position `end`."""
        if at.position == end:
            return
        step, path, unit = context.step, self.paths[at.file], "" if at.record is None else "record"
        reading = Reading(step.id, step.label, context.epoch_context.path, at.file, shown(path), unit)
        with closing(self._pieces(path, at.cursor, context)) as pieces:
            for records, sizes, cursor, names in pieces:
                while (start := at.done) < len(sizes):
                    if isinstance(records, Exception):
                        origins = Origins.consecutive(reading, at.record or 0, 1)
                        entries, at.done = context.emit(context.failure(records), origins), 1
                    elif at.position == end:
                        return
                    else:
                        count = min(context.room * self.stride[0], len(sizes) - start, end - at.position)
                        named = None if names is None else names[start : start + count]
                        origins = Origins.consecutive(reading, at.record or 0, count, named)
                        entries = self._emit(context, records.slice(start, start + count), origins, at.seen)
                        entries.count("records_read")
                        entries.reached(progress, at.position)
                        at.done, at.seen = start + count, at.seen + count
                    if at.record is not None:
                        at.record += at.done - start
                    entries.count("bytes_read", sizes[start : at.done])
                    context.count_read(int(sizes[start : at.done].sum()))
                    if at.done < len(sizes):
                        yield
                # If this piece is smaller than the one that was saved, the rest of `done` is in the next.
                at.cursor, at.done = cursor, at.done - len(sizes)
                if context.room < len(sizes) // self.stride[0]:  # rather than cut the next piece in two
                    context.cut()
                yield

    def _emit(self, context: Context, records: Block, origins: Origins, seen: int) -> Entries:
        count, index = self.stride
        if count == 1:
            return context.emit(records, origins)
        return context.selected(origins, records, every_nth(len(records), count, (index - seen) % count))


def reading_settings(format: Format, partitions: Mapping[str, Any] | None) -> dict[str, Any]:
    """What decides the records of given files, besides the format's identity."""
    function = format.function if isinstance(format, CustomFormat) else None
    return {"the function": function, "the partitions": list((partitions or {}).values())}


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
