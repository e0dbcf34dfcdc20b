"""Parquet files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from raydata_stats import limits
from raydata_stats.errors import DataLossError
from raydata_stats.sources.blocks import BLOCK_BYTES
from raydata_stats.sources.format import Piece
from raydata_stats.sources.paths import open_file
from raydata_stats.sources.tables import arrow, checked_names, require_columns

_PIECE_ROWS = 1024


@dataclass(frozen=True)
class ParquetFormat:
    """Yields a dict for each row. The cursor is a row group, and the rows already read in it."""

    kind: ClassVar[str] = "Parquet"

    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        arrow()
        object.__setattr__(self, "columns", checked_names("columns", self.columns))

    @property
    def spec(self) -> None:
        return None

    def read(self, path: str, cursor: Any = None) -> Iterator[Piece]:
        first_group, done = cursor or (0, 0)
        with open_file(path) as stream:
            try:
                file = arrow("pyarrow.parquet").ParquetFile(
                    stream, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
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
        batch_size = max(1, min(_PIECE_ROWS, BLOCK_BYTES // (row_bytes + 1)))
        read, done = 0, skip
        try:
            if row_bytes > limits.MAX_RECORD_BYTES:
                raise DataLossError(
                    f"rows of {row_bytes:,} bytes are past the limit of {limits.MAX_RECORD_BYTES:,}"
                )
            columns = self.columns and list(self.columns)
            for batch in file.iter_batches(batch_size, [group], columns, use_threads=False):
                read += len(batch)
                if read > done:
                    records = batch.slice(len(batch) - (read - done)).to_pylist()
                    sizes = np.diff(np.arange(done, read + 1) * stored // rows).tolist()  # an even share
                    done = read
                    yield Piece(records, sizes, [group, done])
            if done < rows:
                raise DataLossError("its data ends early")
        except Exception as error:
            if not _is_damage(error):
                raise
            offset = min(chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
            message = (
                f"{path}, row group {group} (offset {offset}): {rows - done} rows cannot be read: {error}"
            )
            yield Piece(DataLossError(message), [stored - done * stored // rows], [group + 1, 0])

    def _reads(self, leaf: str) -> bool:
        return self.columns is None or any(f"{leaf}.".startswith(f"{name}.") for name in self.columns)


def _is_damage(error: Exception) -> bool:
    """Tells bad data, which pyarrow often reports as a bare OSError, from a failing disk or network."""
    if isinstance(error, OSError):
        return type(error) in (OSError, DataLossError) and error.errno is None
    return isinstance(error, arrow().ArrowInvalid | UnicodeError | OverflowError | NotImplementedError)
