"""Datasets of the records in files."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydata_stats.api import arguments
from raydata_stats.api.dataset import DEFAULT_CYCLE_LENGTH, Dataset
from raydata_stats.api.transformations import parse_example_dataset
from raydata_stats.engine.node import Node
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats import paths
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.format import Format
from raydata_stats.formats.jsonl import JsonLinesFormat
from raydata_stats.formats.parquet import ParquetFormat
from raydata_stats.formats.text import TextLineFormat
from raydata_stats.formats.tfrecord import TFRecordFormat
from raydata_stats.locations import absolute
from raydata_stats.operators.stacking import objects
from raydata_stats.options import AUTOTUNE
from raydata_stats.sources.files import Files

Shard = tuple[int, int] | None


def _reading(filenames: Any, format: Format, reads: int | None, shard: Shard, name: str | None) -> Node:
    """With enough files a shard is some of them, and otherwise some of the records of each."""
    count, index = arguments.shard_of(shard)
    reads = 1 if reads is None else arguments.parallel_calls("num_parallel_reads", reads)
    fields = {"format": format, **arguments.common(name)}
    if isinstance(filenames, Dataset):
        names = filenames.shard(count, index) if count > 1 else filenames
        fields["pattern"] = ""
    else:
        files = paths.expand(filenames)
        fields["pattern"] = _shown(filenames, files)
        if len(files) >= count:
            files = files[index::count]
        else:
            fields["stride"] = (count, index)
        if reads == 1:
            return Files(paths=tuple(files), shard=(count, index), **fields)
        names = Dataset(replace(Dataset.from_tensor_slices(objects(files))._node, shard=(count, index)))
    read = functools.partial(read_file, fields)
    if reads == 1:
        return names.flat_map(read, output_signature=format.spec)._node
    cycle = DEFAULT_CYCLE_LENGTH if reads == AUTOTUNE else reads
    return names.interleave(read, cycle, num_parallel_calls=reads, output_signature=format.spec)._node


# Checkpoints hold the name of this function, so it cannot be renamed.
def read_file(fields: dict[str, Any], path: Any) -> Dataset:
    return Dataset(Files(paths=(absolute(path),), **fields))


def _shown(filenames: Any, files: list[str]) -> str:
    if not isinstance(filenames, str | bytes | os.PathLike):
        return os.path.basename(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    *folders, base = os.fsdecode(filenames).split("/")
    return (
        base if "://" in os.fsdecode(filenames) else "/".join([*folders[-1:], base])
    )  # a URL may hold a login


class TFRecordDataset(Dataset):
    """The records of TFRecord files, as bytes, with both checksums verified.

    Here and in the other readers, `filenames` is a path, a URL, a glob, a list of them or a dataset of paths.
    `num_parallel_reads` reads that many files at once, and their records alternate. `shard=(count, index)`
    splits before reading. `buffer_size` is there for code from tf.data, and has no effect.
    """

    def __init__(
        self,
        filenames: Any,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        num_parallel_reads: int | None = None,
        name: str | None = None,
        *,
        shard: Shard = None,
    ) -> None:
        super().__init__(
            _reading(filenames, TFRecordFormat(compression_type), num_parallel_reads, shard, name)
        )


class TextLineDataset(Dataset):
    """The lines of text files, without their ends: bytes, or strings if `encoding` is given."""

    def __init__(
        self,
        filenames: Any,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        num_parallel_reads: int | None = None,
        name: str | None = None,
        *,
        shard: Shard = None,
        **reading: Any,
    ) -> None:
        format = TextLineFormat(compression_type=compression_type, **reading)
        super().__init__(_reading(filenames, format, num_parallel_reads, shard, name))


class _TableDataset(Dataset):
    _format: Callable[..., Format]

    def __init__(
        self,
        filenames: Any,
        *,
        num_parallel_reads: int | None = None,
        shard: Shard = None,
        name: str | None = None,
        **reading: Any,
    ) -> None:
        super().__init__(_reading(filenames, self._format(**reading), num_parallel_reads, shard, name))


class CsvDataset(_TableDataset):
    """A dict for each row of CSV files. It needs pyarrow."""

    _format = CsvFormat


class JsonLinesDataset(_TableDataset):
    """A dict for each line of JSON Lines files."""

    _format = JsonLinesFormat


class ParquetDataset(_TableDataset):
    """A dict for each row of Parquet files. It needs pyarrow."""

    _format = ParquetFormat


def make_batched_features_dataset(
    file_pattern: Any,
    batch_size: int,
    features: Mapping[str, Any],
    reader: Callable[..., Dataset] | None = None,
    label_key: str | None = None,
    reader_args: Sequence[Any] | None = None,
    num_epochs: int | None = None,
    shuffle: bool = True,
    shuffle_buffer_size: int = 10_000,
    shuffle_seed: int | None = None,
    prefetch_buffer_size: int | None = None,
    reader_num_threads: int | None = None,
    parser_num_threads: int | None = None,
    sloppy_ordering: bool = False,
    drop_final_batch: bool = False,
) -> Dataset:
    """Reads, shuffles, repeats, batches, parses and prefetches Examples. With `label_key`, gives pairs."""
    if label_key is not None and label_key not in features:
        raise InvalidArgumentError(f"label_key {label_key!r} is not among the features")
    read = functools.partial(read_records, reader or TFRecordDataset, tuple(reader_args or ()))
    files = Dataset.list_files(file_pattern, shuffle, shuffle_seed)
    if reader_num_threads in (None, 1):
        dataset = files.flat_map(read)
    else:
        dataset = files.interleave(read, reader_num_threads, num_parallel_calls=reader_num_threads)
    if shuffle:
        dataset = dataset.shuffle(shuffle_buffer_size, shuffle_seed)
    if num_epochs != 1:
        dataset = dataset.repeat(num_epochs)
    dataset = dataset.batch(batch_size, drop_final_batch or num_epochs is None)
    dataset = dataset.apply(parse_example_dataset(features, parser_num_threads or 2))
    if label_key is not None:
        dataset = dataset.map(functools.partial(split_label, label_key))
    return dataset.prefetch(AUTOTUNE if prefetch_buffer_size is None else prefetch_buffer_size)


# Checkpoints hold the names of these two functions, so they cannot be renamed.
def read_records(reader: Callable[..., Dataset], reader_args: tuple[Any, ...], path: str) -> Dataset:
    return reader(path, *reader_args)


def split_label(label_key: str, parsed: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    return parsed, parsed.pop(label_key)
