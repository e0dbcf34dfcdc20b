"""Parquet files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from raydata_stats import limits
from raydata_stats.engine.blocks import Block, Columns, Objects
from raydata_stats.errors import DataLossError
from raydata_stats.formats.byte_stream import READ_BYTES
from raydata_stats.formats.format import Piece
from raydata_stats.formats.paths import open_file
from raydata_stats.formats.tables import arrow, checked_names, column_block, require_columns

# A piece is a whole number of steps, and damage loses the rest of its row group from the step that holds it.
_STEP_ROWS = 1024  # fewer where rows are large
_PIECE_BYTES, _MOST_STEPS = 3 << 20, 64
_BOXING = 8  # about how many times larger values are as Python objects


@dataclass(frozen=True)
class ParquetFormat:
    """Yields a dict for each row. The cursor is a row group, and the rows already read in it."""

    kind: ClassVar[str] = "Parquet"

    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        arrow()
        object.__setattr__(self, "columns", checked_names("columns", self.columns))

    @property
    def identity(self) -> str:
        return f"ParquetFormat(columns={self.columns!r})"

    @property
    def spec(self) -> None:
        return None

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        first_group, done = cursor or (0, 0)
        with open_file(path) as stream:
            try:
                file = arrow("pyarrow.parquet").ParquetFile(
                    stream, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True
                )
            except Exception as error:
                if not _is_damage(error):
                    raise
                raise DataLossError(f"{path} is not a Parquet file, or is damaged: {error}") from None
            require_columns(path, self.columns or (), file.schema_arrow.names)
            for group in range(first_group, file.num_row_groups):
                yield from self._read_group(path, file, group, done)
                done = 0

    def _read_group(self, path: str, file: Any, group: int, skip: int) -> Iterator[Piece]:
        metadata = file.metadata.row_group(group)
        if skip >= (rows := metadata.num_rows):
            return
        chunks = [
            c for c in map(metadata.column, range(metadata.num_columns)) if self._reads(c.path_in_schema)
        ]
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        row_bytes = sum(chunk.total_uncompressed_size for chunk in chunks) // rows
        step = max(1, min(_STEP_ROWS, READ_BYTES // (row_bytes + 1)))
        done = skip
        try:
            if row_bytes > limits.MAX_RECORD_BYTES:
                raise DataLossError(
                    f"rows of {row_bytes:,} bytes are past the limit of {limits.MAX_RECORD_BYTES:,}"
                )
            for block in self._blocks(file, group, skip, step, _MOST_STEPS):
                shares = np.arange(done, done + len(block) + 1) * stored // rows  # even, for each row
                done += len(block)
                yield Piece(block, shares[1:] - shares[:-1], [group, done])
            if done < rows:
                raise DataLossError("its data ends early")
        except Exception as error:
            if not _is_damage(error):
                raise
            offset = min(chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
            message = (
                f"{path}, row group {group} (offset {offset}): {rows - done} rows cannot be read: {error}"
            )
            yield Piece.failed(DataLossError(message), stored - done * stored // rows, [group + 1, 0])

    def _blocks(self, file: Any, group: int, skip: int, step: int, most_steps: int) -> Iterator[Block]:
        """The rows of a group after the first `skip`. The size of each block says how long the next may be.

        The metadata cannot say that, since a dictionary hides how large the values are.
        """
        read, steps, columns = 0, 1, self.columns and list(self.columns)
        try:
            for batch in file.iter_batches(step, [group], columns, use_threads=False):
                read += len(batch)
                size = batch.get_total_buffer_size()
                if read > skip:
                    block = _block(batch.slice(len(batch) - (read - skip)))
                    size *= _BOXING if block.boxed else 1
                    skip = read
                    yield block
                steps = max(1, min(most_steps, _PIECE_BYTES * len(batch) // (step * size + 1)))
                file.reader.set_batch_size(steps * step)
        except Exception as error:
            if steps == 1 or not _is_damage(error):
                raise
            yield from self._blocks(file, group, skip, step, 1)  # for the steps before the damage

    def _reads(self, leaf: str) -> bool:
        return self.columns is None or any(f"{leaf}.".startswith(f"{name}.") for name in self.columns)


def _block(batch: Any) -> Block:
    if not batch.num_columns:
        return Objects(batch.to_pylist())
    return Columns.named(dict(zip(batch.schema.names, map(column_block, batch.columns), strict=True)))


def _is_damage(error: Exception) -> bool:
    """Tells bad data, which pyarrow often reports as a bare OSError, from a failing disk or network."""
    if isinstance(error, OSError):
        return type(error) in (OSError, DataLossError) and error.errno is None
    return isinstance(error, arrow().ArrowInvalid | UnicodeError | OverflowError | NotImplementedError)
