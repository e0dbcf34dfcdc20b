"""How large a Parquet row group's rows can become when decoded.

The metadata gives encoded sizes. In those, a value that repeats through a dictionary counts only once.
"""

import re
from collections.abc import Iterator
from typing import Any

from raydata_stats import limits
from raydata_stats.errors import DataLossError
from raydata_stats.formats.tables import arrow

MAX_DECODED_BYTES = 64 << 20  # at once, unless one row is larger
_VARINT = rb"[\x80-\xff]*[\0-\x7f]"
# A dictionary page's Thrift header: its type, two sizes, perhaps a checksum, and the number of values.
_DICTIONARY_HEADER = re.compile(rb"\x15\x04(?:\x15%b){2,3}[\x3c\x4c]\x15(%b)" % (_VARINT, _VARINT))


def chunk_offset(chunk: Any) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)


def check_row_bytes(row_bytes: int) -> None:
    if row_bytes > limits.MAX_RECORD_BYTES:
        raise DataLossError(f"rows of {row_bytes:,} bytes are past the limit of {limits.MAX_RECORD_BYTES:,}")


def safe_rows(stream: Any, metadata: Any, group: int, chunks: dict[int, Any], unit: int) -> int:
    """How many rows can be decoded at once if each holds the longest values of the group's dictionaries.

    `chunks` are the column chunks to be read, by leaf. `unit` rows are safe to read with their values left in
    the dictionaries. Raises if the average row is past the limit.
    """
    rows, fixed, repeating = metadata.row_group(group).num_rows, 0, {}
    for leaf, chunk in chunks.items():
        if (kind := chunk.physical_type) == "FIXED_LEN_BYTE_ARRAY":
            fixed += chunk.num_values * metadata.schema.column(leaf).length
        elif kind != "BYTE_ARRAY":
            fixed += chunk.num_values * (1 if kind == "BOOLEAN" else 8 if kind in ("INT64", "DOUBLE") else 4)
        elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
            # No value is longer than its chunk, so this is the most that repeats can add.
            repeating[leaf] = chunk.total_uncompressed_size * _repeats(stream, chunk)
    if sum(repeating.values()) <= MAX_DECODED_BYTES:
        repeating = {}

    def arrays(leaf: int) -> Iterator[Any]:
        return _undecoded(stream, metadata, group, leaf, unit)

    compute, most_bytes = arrow("pyarrow.compute" if repeating else "pyarrow"), fixed
    for leaf in filter(repeating.get, repeating):
        if words := next(filter(len, (array.dictionary for array in arrays(leaf))), None):
            most_bytes += compute.max(compute.binary_length(words)).as_py() * chunks[leaf].num_values
    if most_bytes // rows > limits.MAX_RECORD_BYTES:  # Only the rows themselves can tell whether they are.
        lengths = (
            compute.binary_length(a.dictionary).take(a.indices) for leaf in repeating for a in arrays(leaf)
        )
        check_row_bytes((fixed + sum(compute.sum(each).as_py() or 0 for each in lengths)) // rows)
    return max(1, MAX_DECODED_BYTES * rows // (most_bytes + 1))


def _repeats(stream: Any, chunk: Any) -> int:
    """At most how many of the chunk's values repeat a value of its dictionary.

    This spares decoding the dictionary twice, which makes a file of images take 1.7 times the CPU time.
    """
    stream.seek(chunk_offset(chunk))
    found = _DICTIONARY_HEADER.match(stream.read(32))
    distinct = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1] if found else b"")) // 2
    return int(max(chunk.num_values - distinct, 0))


def _undecoded(stream: Any, metadata: Any, group: int, leaf: int, unit: int) -> Iterator[Any]:
    """The values of one leaf as dictionary arrays, each of which has the chunk's whole dictionary."""
    pa = arrow()
    parquet = arrow("pyarrow.parquet").ParquetFile(
        stream, metadata=metadata, read_dictionary=[leaf], buffer_size=64 << 10, pre_buffer=False
    )
    for batch in parquet.reader.iter_batches(unit, [group], column_indices=[leaf], use_threads=False):
        array = batch.column(0)
        while array.type.num_fields or isinstance(array, pa.ExtensionArray):
            if isinstance(array, pa.ExtensionArray):
                array = array.storage
            else:
                array = array.field(0) if pa.types.is_struct(array.type) else array.values
        if pa.types.is_dictionary(array.type):
            yield array
