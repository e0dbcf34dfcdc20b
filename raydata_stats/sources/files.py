"""The source that reads files of any format."""

import os
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from stat import S_ISREG
from typing import Any

import numpy as np

from raydata_stats.engine.checksums.files import FileList
from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.emitter import Entries
from raydata_stats.engine.history import DAMAGED, Progress
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.engine.node import Contents
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import NotFoundError
from raydata_stats.formats.custom import CustomFormat
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Format, Piece
from raydata_stats.formats.parquet import ParquetFormat
from raydata_stats.formats.paths import Found, checksum_of_names
from raydata_stats.formats.text import TextLineFormat
from raydata_stats.locations import is_url, shown
from raydata_stats.operators.shard import every_nth
from raydata_stats.sources.backlog import backlog_of
from raydata_stats.sources.dealing import Dealing
from raydata_stats.sources.parts import OPEN, Part
from raydata_stats.stats.origins import RECORD_BITS, Origins, Reading
from raydata_stats.stats.run_length import counting
from raydata_stats.stats.traits import Trait

_SMALL_FILE_BYTES = 64 << 10
_line_numbers = lru_cache(maxsize=256)(partial(counting, 1))


@dataclass(slots=True)
class _Place:
    file: int = 0
    """Or the part, where it reads parts."""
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
    dealing: Dealing | None = None
    """With this, `paths` are those of all shards."""
    find_all: Callable[[], list[Found]] | None = None
    """Gives the files of all shards, where `paths` are only this one's."""
    part: Part | None = None
    """What to read of its one file, for a reader that has several open."""

    @cached_property
    def all_paths(self) -> tuple[str, ...]:
        return tuple(found.path for found in self.find_all()) if self.find_all else self.paths

    @property
    def kind(self) -> str:
        return self.format.kind

    @property
    def detail(self) -> str:
        return self.pattern

    @property
    def identity(self) -> str:
        files = f"{len(self.paths)} files, checksum {checksum_of_names(self.paths)}"
        return f"{self.format.identity} of {files}, stride={self.stride}{self.shuffling}"

    @property
    def shuffling(self) -> str:
        return f", shuffle=True, seed={self.dealing.seed}, shard={self.shard}" if self.dealing else ""

    @property
    def unseeded(self) -> bool:
        return self.dealing is not None and self.dealing.seed is None

    @property
    def reshuffles(self) -> bool:
        return self.dealing is not None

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
        return alone and not (self.runs_users_code or self.dealing or self.part)

    def read_if_small(self) -> Contents | None:
        file = self._file(self.paths[0])
        try:
            status = os.stat(file.path)
            if not S_ISREG(status.st_mode) or not 0 < status.st_size <= _SMALL_FILE_BYTES:
                return None
            if isinstance(self.format, TextLineFormat) and (
                lines := self.format.read_small(file, status.st_size)
            ):
                return Contents(*lines, status.st_size, str(file), _line_numbers(len(lines[0])))
            pieces = list(islice(self.format.read(file, None), 2))
        except Exception as error:  # its stage will come upon the same
            pass_on_interrupt(error)
            return None
        if len(pieces) != 1 or file.warnings:
            return None
        records, sizes, _, names, _ = pieces[0]
        return (
            Contents(records, sizes.tolist(), records.nbytes, str(file), names)
            if isinstance(records, Block) and records
            else None
        )

    def _file(self, path: str) -> File:
        return File(path, self.storage_options, self.partitions and self.partitions.get(path))

    def count_records(self, path: str) -> int:
        if isinstance(self.format, ParquetFormat):
            return self.format.count(self._file(path))
        return sum(len(piece.sizes) for piece in self.format.read(self._file(path), None))

    def to_read(self, context: Context, saved: Any) -> tuple[Sequence[str], list[Part] | None]:
        """The parts of this pass, and the paths that they refer to. Without parts, it reads those paths."""
        if (parts := backlog_of(context, saved)) is not None:
            return self.all_paths, parts
        if self.dealing:
            return self.paths, self.dealing.share(
                len(self.paths), self.shard, context.entropy(self.dealing.seed)
            )
        return self.paths, None if self.part is None else [replace(self.part, unit=0)]

    def _pieces(
        self, path: str, part: Part | None, cursor: Any, context: Context
    ) -> Generator[Piece, None, None]:
        file, format = self._file(path), self.format
        try:
            skips = part is not None and isinstance(format, ParquetFormat)
            for piece in format.read(file, cursor, *[part.first_from] if part and skips else ()):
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
        paths, parts = self.to_read(context, saved)
        while at.file < len(paths if parts is None else parts):
            part = None if parts is None else parts[at.file]
            following = bisect_left(failed_before, at.position)
            end = failed_before[following] if following < len(failed_before) else sys.maxsize
            began, error = at.position, None
            try:
                yield from self._read(context, paths[part.unit if part else at.file], part, at, progress, end)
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
                context.mark(DAMAGED)
                entries = context.emit(failure := context.failure(error))
                failure.sample = shown(paths[part.unit if part else at.file])
                entries.read_up_to(progress, counting(at.file + 1 << RECORD_BITS, 1))
                entries.count("bytes_read", np.zeros(1, np.int64))
                entries.reached(progress, at.position, failure)
            at.file, at.cursor, at.done, at.record, tries = at.file + 1, None, 0, 0, 0
            yield

    def _read(
        self, context: Context, path: str, part: Part | None, at: _Place, progress: Progress, end: int
    ) -> StageLoop:
        """The rest of one file or part, but no further than the position `end`."""
        if at.position == end:
            return
        op, unit = context.op, "" if at.record is None else "record"
        reading = Reading(op.id, op.label, context.epoch_context.path, at.file, shown(path), unit)
        spread = self.stride[0] if part is None else part.spread
        with closing(self._pieces(path, part, at.cursor, context)) as pieces:
            for records, sizes, cursor, names, numbers in context.timed_file(reading.file_name, pieces):
                while (start := at.done) < len(sizes):
                    first = numbers.start + start if numbers else at.record or 0
                    if isinstance(records, Exception):
                        following, at.done = numbers.stop if numbers else first + 1, 1
                        entries = self._fail(context, records, reading, range(first, following), part)
                    elif at.position == end:
                        return
                    else:
                        count = min(context.room * spread, len(sizes) - start, end - at.position)
                        named = None if names is None else names[start : start + count]
                        origins = Origins.consecutive(reading, first, count, named)
                        block, following = records.slice(start, start + count), first + count
                        entries = self._emit(context, block, origins, self._mask(part, first, count, at.seen))
                        entries.count("records_read")
                        entries.reached(progress, at.position)
                        at.done, at.seen = start + count, at.seen + count
                    if entries is not None:
                        entries.count("bytes_read", sizes[start : at.done])
                    if at.record is not None:
                        at.record, used = following, at.done - start
                        if entries is not None:
                            place = (at.file << RECORD_BITS) + following - used + 1
                            entries.read_up_to(progress, counting(place, used))
                    context.count_read(int(sizes[start : at.done].sum()))
                    if at.done < len(sizes):
                        yield
                if part is not None and part.first_from(at.record or 0) == OPEN:
                    return
                # If this piece is smaller than the one that was saved, the rest of `done` is in the next.
                at.cursor, at.done = cursor, at.done - len(sizes)
                if context.room < len(sizes) // spread:  # rather than cut the next piece in two
                    context.cut()
                yield

    def _fail(
        self, context: Context, error: Exception, reading: Reading, lost: range, part: Part | None
    ) -> Entries | None:
        """Outputs the error, unless the records that it has lost are all other ranks'."""
        if part is not None and part.first_from(lost.start) >= lost.stop:
            return None
        context.mark(DAMAGED)
        return context.emit(context.failure(error), Origins.consecutive(reading, lost.start, 1))

    def _mask(self, part: Part | None, first: int, count: int, seen: int) -> np.ndarray | None:
        """Which of these records of the file to keep. None for all."""
        if part is not None:
            return None if part.is_whole else part.mask(first, count)
        every, index = self.stride
        return None if every == 1 else every_nth(count, every, (index - seen) % every)

    def _emit(self, context: Context, records: Block, origins: Origins, mask: np.ndarray | None) -> Entries:
        if mask is None or mask.all():
            return context.emit(records, origins)
        return context.selected(origins, records, mask)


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
