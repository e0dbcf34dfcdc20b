"""Parquet files."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import NoneType
from typing import Any, ClassVar, Self

import numpy as np

from raydata_stats.engine.data.blocks import Block, Columns, Objects
from raydata_stats.errors import DataLossError, InvalidArgumentError
from raydata_stats.formats.arrow_columns import column_block, number_type, typed_block, with_shape
from raydata_stats.formats.byte_stream import READ_BYTES
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Piece
from raydata_stats.formats.nulls import (
    checked_fill,
    fill_identity,
    filled,
    filled_partition,
    filler,
    misfit,
    named_columns,
)
from raydata_stats.formats.parquet_sizes import check_row_bytes, chunk_offset, safe_rows
from raydata_stats.formats.partitions import with_partition
from raydata_stats.formats.tables import arrow, checked_names, repeated, require_columns
from raydata_stats.locations import escaped

# A piece is a whole number of units, and damage loses the rest of its row group from the unit that holds it.
_UNIT_ROWS = 1024  # fewer where rows are large
_PIECE_BYTES, _MOST_UNITS = 6 << 20, 64
_BOXING = 8  # about how many times larger values are as Python objects
_TAIL_BYTES = 64 << 10  # what pyarrow reads first, in the hope that it holds the footer
_LOCAL_READ_BYTES = 64 << 10  # a page that is larger is read without a copy through this buffer
_REMOTE_READ_BYTES = 8 << 20  # of one column


@dataclass(frozen=True)
class ParquetFormat:
    """Yields a dict for each row. The cursor is a row group, and the rows already read in it."""

    kind: ClassVar[str] = "Parquet"

    columns: Sequence[str] | None = None
    keep_dtypes: bool = False
    fill_nulls: Any = None

    def __post_init__(self) -> None:
        arrow()
        object.__setattr__(self, "columns", checked_names("columns", self.columns))
        object.__setattr__(self, "fill_nulls", checked_fill(self.fill_nulls))

    @property
    def identity(self) -> str:
        keep_dtypes = ", keep_dtypes=True" if self.keep_dtypes else ""
        return f"ParquetFormat(columns={self.columns!r}{keep_dtypes}{fill_identity(self.fill_nulls)})"

    @property
    def spec(self) -> None:
        return None

    def count(self, file: File) -> int:
        """The number of rows, from the footer."""
        with _Reader(file) as reader:
            return int(reader.parquet.metadata.num_rows)

    def group_sizes(self, file: File) -> list[int]:
        with _Reader(file) as reader:
            return reader.group_sizes()

    def read(self, file: File, cursor: Any = None, first_from: Callable[[int], int] = int) -> Iterator[Piece]:
        """`first_from(n)` is the first wanted row from the nth on. Groups with none are not fetched."""
        first_group, done = cursor or (0, 0)
        with _Reader(file) as reader:
            named = [*(self.columns or ()), *named_columns(self.fill_nulls)]
            require_columns(file, named, reader.names)
            _refuse_repeated(file, [f for f in reader.parquet.schema_arrow if self._reads(f.name)])
            starts = [0, *accumulate(reader.group_sizes())]
            for group in range(first_group, reader.parquet.num_row_groups):
                if first_from(starts[group] + done) < starts[group + 1]:
                    yield from self._read_group(reader, group, done, starts[group])
                done = 0

    def _read_group(self, reader: "_Reader", group: int, skip: int, start: int) -> Iterator[Piece]:
        metadata = reader.parquet.metadata.row_group(group)
        if skip >= (rows := metadata.num_rows):
            return
        every_chunk = enumerate(map(metadata.column, range(metadata.num_columns)))
        by_leaf = {leaf: chunk for leaf, chunk in every_chunk if self._reads(chunk.path_in_schema)}
        chunks = list(by_leaf.values())
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        row_bytes = sum(chunk.total_uncompressed_size for chunk in chunks) // rows
        unit = max(1, min(_UNIT_ROWS, READ_BYTES // (row_bytes + 1)))
        done = skip
        try:
            check_row_bytes(row_bytes)
            reader.fetch(chunks)
            most_rows = safe_rows(reader.stream, reader.parquet.metadata, group, by_leaf, unit)
            unit = min(unit, most_rows)
            for block in self._blocks(reader, group, skip, unit, min(_MOST_UNITS, most_rows // unit)):
                shares = np.arange(done, done + len(block) + 1) * stored // rows  # even, for each row
                done += len(block)
                yield Piece(
                    block,
                    shares[1:] - shares[:-1],
                    [group, done],
                    numbers=range(start + done - len(block), start + done),
                )
            if done < rows:
                raise DataLossError("its data ends early")
        except Exception as error:
            if not _is_damage(error):
                raise
            offset = min(map(chunk_offset, chunks), default=0)
            place = f"{reader.file}, row group {group} (offset {offset})"
            message = f"{place}: {rows - done} rows cannot be read: {escaped(str(error))}"
            yield Piece.failed(
                DataLossError(message),
                stored - done * stored // rows,
                [group + 1, 0],
                range(start + done, start + rows),
            )

    def _blocks(
        self, reader: "_Reader", group: int, skip: int, unit: int, most_units: int
    ) -> Iterator[Block]:
        """The rows of a group after the first `skip`. The size of each block says how long the next may be.

        The metadata cannot say how long, since a dictionary hides how large the values are.
        """
        read, units = 0, 1
        columns = self.columns and [name for name in self.columns if name in reader.names]
        try:
            for batch in reader.parquet.iter_batches(unit, [group], columns, use_threads=False):
                read += len(batch)
                size = batch.get_total_buffer_size()
                if read > skip:
                    block = self._block(reader.file, batch.slice(len(batch) - (read - skip)))
                    size *= _BOXING if block.boxed else 1
                    skip = read
                    yield block
                units = max(1, min(most_units, _PIECE_BYTES * len(batch) // (unit * size + 1)))
                reader.parquet.reader.set_batch_size(units * unit)
        except Exception as error:
            if units == 1 or not _is_damage(error):
                raise
            yield from self._blocks(reader, group, skip, unit, 1)  # for the units before the damage

    def _reads(self, leaf: str) -> bool:
        return self.columns is None or any(f"{leaf}.".startswith(f"{name}.") for name in self.columns)

    def _block(self, file: File, batch: Any) -> Block:
        names, arrays = batch.schema.names, batch.columns
        if self.keep_dtypes:
            arrays = list(map(with_shape, batch.schema, arrays))
        columns = {name: self._column(file, name, column) for name, column in zip(names, arrays, strict=True)}
        if file.partition:
            columns = with_partition(
                columns, filled_partition(self.fill_nulls, file), self.columns, len(batch)
            )
        return Columns.named(columns) if columns else Objects(batch.to_pylist())

    def _column(self, file: File, name: str, column: Any) -> Block:
        as_block = typed_block if self.keep_dtypes else column_block
        if not column.null_count:
            return as_block(column)
        number = NoneType if arrow().types.is_null(column.type) else number_type(column.type)
        if (value := filler(self.fill_nulls, file, name, number)) is None:
            return as_block(column)
        if number in (None, NoneType):
            return Objects(filled(as_block(column).rows(), value))
        try:
            scalar = arrow().scalar(value, column.type)
        except (ValueError, TypeError, OverflowError):
            raise misfit(file, name, column.type, value) from None
        return as_block(column.fill_null(scalar))


class _Reader:
    """An open Parquet file. Of a remote file it fetches the footer and the wanted columns, each byte once."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.stream = file.open(_native_file)
        try:
            if not file.is_local:
                size = self.stream.seek(0, io.SEEK_END)
                self._tail = max(size - _TAIL_BYTES, 0)
                self.stream.hold([(self._tail, size)], size)
            self.parquet = arrow("pyarrow.parquet").ParquetFile(
                self.stream,
                buffer_size=_LOCAL_READ_BYTES if file.is_local else _REMOTE_READ_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self.names = self.parquet.schema_arrow.names
        except Exception as error:
            self.stream.close()
            if not _is_damage(error):
                raise
            raise DataLossError(
                f"{file} is not a Parquet file, or is damaged: {escaped(str(error))}"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stream.close()

    def group_sizes(self) -> list[int]:
        metadata = self.parquet.metadata
        return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]

    def fetch(self, chunks: list[Any]) -> None:
        """Gets neighbouring column chunks in one request. Large chunks are left to be read as they are used.

        pyarrow's `pre_buffer` would hold a whole row group, however large.
        """
        if self.file.is_local:
            return
        ranges: list[tuple[int, int]] = []
        for start, size in sorted((chunk_offset(chunk), chunk.total_compressed_size) for chunk in chunks):
            if size <= _REMOTE_READ_BYTES:
                near = ranges and start - ranges[-1][1] <= size // 10
                ranges.append((ranges.pop()[0] if near else start, min(start + size, self._tail)))
        self.stream.hold(ranges, self._tail)


def _refuse_repeated(file: File, fields: list[Any], parent: str = "") -> None:
    """A dict would keep only one of two columns, or of two fields of a struct, that share a name."""
    if twice := repeated(field.name for field in fields):
        raise InvalidArgumentError(
            f"{file} has two columns named {parent + twice[0]!r}; rename one, or leave both out of columns"
        )
    for field in fields:
        if count := field.type.num_fields:
            _refuse_repeated(file, list(map(field.type.field, range(count))), f"{parent}{field.name}.")


def _native_file(path: str, mode: str) -> Any:
    """pyarrow reads such a file without calling back into Python."""
    return arrow().OSFile(os.fsencode(path), mode)


def _is_damage(error: Exception) -> bool:
    """Tells bad data, which pyarrow often reports as a bare OSError, from a failing disk or network."""
    if isinstance(error, OSError):
        return type(error) in (OSError, DataLossError) and error.errno is None
    return isinstance(error, arrow().ArrowInvalid | UnicodeError | OverflowError | NotImplementedError)
