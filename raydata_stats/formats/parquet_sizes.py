"""How large a Parquet row group's rows can become when decoded.

The metadata gives encoded sizes. In those, a value that repeats through a dictionary counts only once.
"""

from collections.abc import Iterator
from typing import Any

from raydata_stats import limits
from raydata_stats.errors import DataLossError
from raydata_stats.formats.tables import arrow

MAX_DECODED_BYTES = 64 << 20  # at once, unless one row is larger


def check_row_bytes(row_bytes: int) -> None:
    if row_bytes > limits.MAX_RECORD_BYTES:
        raise DataLossError(f"rows of {row_bytes:,} bytes are past the limit of {limits.MAX_RECORD_BYTES:,}")


def safe_rows(stream: Any, metadata: Any, group: int, chunks: dict[int, Any], step: int) -> int:
    """How many rows can be decoded at once if each holds the longest values of the group's dictionaries.

    `chunks` are the column chunks to be read, by leaf. `step` rows are safe to read with their values left in
    the dictionaries. Raises if the average row is past the limit.
    """
    rows, fixed, longest = metadata.row_group(group).num_rows, 0, {}
    for leaf, chunk in chunks.items():
        if (kind := chunk.physical_type) == "FIXED_LEN_BYTE_ARRAY":
            fixed += chunk.num_values * metadata.schema.column(leaf).length
        elif kind != "BYTE_ARRAY":
            fixed += chunk.num_values * (1 if kind == "BOOLEAN" else 8 if kind in ("INT64", "DOUBLE") else 4)
        elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
            longest[leaf] = chunk.total_uncompressed_size  # No value can be longer than its chunk.

    def most_bytes() -> int:
        return fixed + sum(length * chunks[leaf].num_values for leaf, length in longest.items())

    def arrays(leaf: int) -> Iterator[Any]:
        return _undecoded(stream, metadata, group, leaf, step)

    compute = arrow("pyarrow.compute" if longest else "pyarrow")
    for leaf in sorted(longest, key=longest.__getitem__, reverse=True):
        if most_bytes() > MAX_DECODED_BYTES:
            words = next(filter(len, (array.dictionary for array in arrays(leaf))), None)
            longest[leaf] = 0 if words is None else compute.max(compute.binary_length(words)).as_py()
    if most_bytes() // rows > limits.MAX_RECORD_BYTES:  # Only the rows themselves can tell whether they are.
        lengths = (
            compute.binary_length(a.dictionary).take(a.indices) for leaf in longest for a in arrays(leaf)
        )
        check_row_bytes((fixed + sum(compute.sum(each).as_py() or 0 for each in lengths)) // rows)
    return max(1, MAX_DECODED_BYTES * rows // (most_bytes() + 1))


def _undecoded(stream: Any, metadata: Any, group: int, leaf: int, step: int) -> Iterator[Any]:
    """The values of one leaf as dictionary arrays, each of which has the chunk's whole dictionary."""
    pa = arrow()
    parquet = arrow("pyarrow.parquet").ParquetFile(
        stream, metadata=metadata, read_dictionary=[leaf], buffer_size=64 << 10, pre_buffer=False
    )
    for batch in parquet.reader.iter_batches(step, [group], column_indices=[leaf], use_threads=False):
        array = batch.column(0)
        while array.type.num_fields or isinstance(array, pa.ExtensionArray):
            if isinstance(array, pa.ExtensionArray):
                array = array.storage
            else:
                array = array.field(0) if pa.types.is_struct(array.type) else array.values
        if pa.types.is_dictionary(array.type):
            yield array
