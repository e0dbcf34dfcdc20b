"""Datasets of the records in files."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_stats.api import arguments
from raydata_stats.api.dataset import DEFAULT_CYCLE_LENGTH, Dataset
from raydata_stats.api.transformations import parse_example_dataset
from raydata_stats.engine.checksums.pipelines import STANDS_FOR
from raydata_stats.engine.data.lazy_length import LazyLength
from raydata_stats.engine.node import Node, Sharding
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.formats.csv.reader import CsvFormat
from raydata_stats.formats.custom import CustomFormat
from raydata_stats.formats.file import File
from raydata_stats.formats.format import Format
from raydata_stats.formats.jsonl import JsonLinesFormat
from raydata_stats.formats.parquet import ParquetFormat
from raydata_stats.formats.partitions import partitions_of
from raydata_stats.formats.paths import Finder, Found, with_ranges_expanded
from raydata_stats.formats.tar import TarFormat
from raydata_stats.formats.text import TextLineFormat
from raydata_stats.formats.tfrecord import TFRecordFormat
from raydata_stats.locations import absolute, is_url, shown
from raydata_stats.options import AUTOTUNE
from raydata_stats.plan.shards import check_shardable
from raydata_stats.ranks import own_shard
from raydata_stats.sources.csv_types import listed_paths
from raydata_stats.sources.dealing import Dealing, row_groups_of
from raydata_stats.sources.files import Files, reading_settings
from raydata_stats.sources.parallel_reads import FilesToRead
from raydata_stats.sources.parts import Part

Shard = tuple[int, int] | str | None
StorageOptions = Mapping[str, Any] | None
Resources = Mapping[str, float] | None

_TABLES = CsvFormat, JsonLinesFormat, ParquetFormat


def _reading(
    filenames: Any,
    format: Format,
    *,
    reads: int | None,
    shard: Shard,
    shuffle: bool,
    seed: int | None,
    name: str | None,
    storage_options: StorageOptions,
    num_cpus: float | None,
    resources: Resources,
) -> Node:
    sharding = arguments.sharding(shard)
    asked = arguments.amounts(num_cpus, None, resources)
    reads = 1 if reads is None else arguments.parallel_calls("num_parallel_reads", reads)
    options = arguments.storage_options(storage_options)
    fields = {"format": format, "storage_options": options, **arguments.common(name)}
    if shuffle:
        if isinstance(filenames, Dataset):
            raise InvalidArgumentError(
                "shuffle=True takes paths, and not a dataset of them. Pass the paths, or shuffle that dataset"
            )
        found = Finder(options, keep_empty_markers=False).every(filenames)
        paths = tuple(each.path for each in found)
        fields |= _about_files(filenames, paths, found, format, options)
        dealing = Dealing(arguments.optional_seed(seed), row_groups_of(format, paths, options))
        deal = functools.partial(_dealt, paths, reads, fields, dealing, asked)
        node = deal(sharding.shard)
        check_shardable(node, sharding.shard[0])
        return node if shard is None else replace(node, sharding=sharding._replace(rebuild=deal))
    if shard is None or isinstance(filenames, Dataset):
        return _reserving(_share(filenames, reads, fields, sharding), asked)
    if sharding.auto:  # the likely rank, so that no other's files are asked about
        sharding = sharding._replace(shard=own_shard() or (1, 0))
    shares = _Shares(filenames, reads, fields, sharding.shard, asked)
    return replace(shares(sharding.shard), sharding=sharding._replace(rebuild=shares))


def _reserving(reader: Node, resources: Mapping[str, float]) -> Node:
    return replace(reader, workers=replace(reader.workers, resources=resources)) if resources else reader


class _Shares:
    """Makes any rank's reader, and remembers it: a folder is listed once, and not in each epoch."""

    def __init__(
        self,
        filenames: Any,
        reads: int,
        fields: dict[str, Any],
        first: tuple[int, int],
        resources: Mapping[str, float],
    ) -> None:
        self._made = {first: _share(filenames, reads, fields, Sharding(first))}
        self._reads, self._fields, self._resources = reads, fields, resources
        self._filenames = _absolute(filenames)

    def __call__(self, shard: tuple[int, int]) -> Node:
        if shard not in self._made:
            self._made[shard] = _share(self._filenames, self._reads, self._fields, Sharding(shard))
        return _reserving(self._made[shard], self._resources)


def _share(filenames: Any, reads: int, fields: dict[str, Any], sharding: Sharding) -> Node:
    """With enough files a shard is some of them, and otherwise some of the records of each."""
    count, index = sharding.shard
    format, options = fields["format"], fields["storage_options"]
    if isinstance(filenames, Dataset):
        names = filenames.shard(count, index) if count > 1 else filenames
        names = filenames.shard("auto") if sharding.auto else names
        fields = {**fields, "pattern": ""}
        if isinstance(format, CsvFormat) and (listed := listed_paths(filenames._node)):
            fields["format"] = format.typed_by(listed, options)
        return _reading_each(names, reads, fields, format)
    is_parquet, length = isinstance(format, ParquetFormat), None
    finder = Finder(options, keep_empty_markers=not is_parquet)
    own, known = finder.share(filenames, count, index)
    paths, stride = tuple([found.path for found in own or known]), (1, 0) if own else (count, index)
    fields = {**fields, "stride": stride, **_about_files(filenames, paths, known, format, options)}
    if is_parquet:  # files that are read at once each have the stride to themselves
        of_each, of_all = ((1, 0), stride) if reads == 1 else (stride, (1, 0))
        length = LazyLength(paths, functools.partial(_rows_in, format, options, of_each), of_all)
    find_all = functools.partial(finder.every, _absolute(filenames)) if own and count > 1 else None
    files = Files(paths=paths, lazy_length=length, shard=(count, index), find_all=find_all, **fields)
    return _reading_all(files, reads, fields, format)


def _dealt(
    paths: tuple[str, ...],
    reads: int,
    fields: dict[str, Any],
    dealing: Dealing,
    resources: Mapping[str, float],
    shard: tuple[int, int],
) -> Node:
    """A shard that is dealt afresh in each pass."""
    length = None
    if dealing.row_groups is not None:
        length = LazyLength.known(sum(part.size for part in dealing.row_groups), shard)
    files = Files(paths=paths, lazy_length=length, shard=shard, dealing=dealing, **fields)
    return _reserving(_reading_all(files, reads, fields, fields["format"]), resources)


def _about_files(
    filenames: Any, paths: tuple[str, ...], known: list[Found], format: Format, options: StorageOptions
) -> dict[str, Any]:
    """The fields that depend on which files there are. `known` may hold other shards' too."""
    fields: dict[str, Any] = {"pattern": _shown(filenames, paths)}
    if isinstance(format, _TABLES):
        fields["partitions"] = partitions_of(known)
    if isinstance(format, CsvFormat):  # Every shard looks at the same files, to find the same types.
        given = map(absolute, filenames) if isinstance(filenames, list | tuple | np.ndarray) else ()
        if len(every := sorted({*(found.path for found in known), *filter(is_url, given)})) > 1:
            fields["format"] = format.typed_by(every, options)
    return fields


def _reading_all(files: Files, reads: int, fields: dict[str, Any], format: Format) -> Node:
    if reads == 1:
        return files
    names = FilesToRead.of(
        files.paths, files.storage_options, files=files, shard=files.shard, **arguments.common(None)
    )
    return replace(_reading_each(Dataset(names), reads, fields, format), lazy_length=files.lazy_length)


def _reading_each(names: Dataset, reads: int, fields: dict[str, Any], format: Format) -> Node:
    read = functools.partial(read_file, fields)
    settings = format.identity, fields.get("stride"), reading_settings(format, fields.get("partitions"))
    setattr(read, STANDS_FOR, settings)  # the other fields hold lines, folders and credentials
    if reads == 1:
        return names.flat_map(read, output_signature=format.spec)._node
    cycle = DEFAULT_CYCLE_LENGTH if reads == AUTOTUNE else reads
    return names.interleave(read, cycle, num_parallel_calls=reads, output_signature=format.spec)._node


def _absolute(filenames: Any) -> Any:
    """The working directory may change."""
    many = isinstance(filenames, list | tuple | np.ndarray)
    return list(map(absolute, filenames)) if many else absolute(filenames)


def _rows_in(format: Any, storage_options: StorageOptions, stride: tuple[int, int], path: str) -> int:
    return len(range(stride[1], format.count(File(path, storage_options)), stride[0]))


# Checkpoints hold the name of this function, so it cannot be renamed.
def read_file(fields: dict[str, Any], path: Any, part: Part | None = None) -> Dataset:
    return Dataset(Files(paths=(absolute(path),), part=part, **fields))


def _shown(filenames: Any, files: Sequence[str]) -> str:
    if not isinstance(filenames, str | bytes | os.PathLike):
        return os.path.basename(shown(files[0])) + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    pattern = os.fsdecode(filenames)
    last = shown(pattern).replace(os.sep, "/").rstrip("/").rsplit("/", 2)
    return "/".join(last[-1 if is_url(pattern) else -2 :])


class TFRecordDataset(Dataset):
    """The records of TFRecord files, as bytes, with both checksums verified.

    Here and in the other readers, `filenames` is a path, a URL, a folder, a glob, a list of them or a dataset
    of paths. `num_parallel_reads` reads that many files at once, and their records alternate.
    `shard=(count, index)` splits before reading. With `shuffle`, each pass has the files in a new order, and
    deals them out to the shards afresh. `storage_options` go to fsspec's file system.
    `num_cpus` and `resources` are reserved for the reading stage, and so decide on which node it runs.
    `buffer_size` is there for code from tf.data, and has no effect.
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
        shuffle: bool = False,
        seed: int | None = None,
        storage_options: StorageOptions = None,
        num_cpus: float | None = None,
        resources: Resources = None,
    ) -> None:
        super().__init__(
            _reading(
                filenames,
                TFRecordFormat(compression_type),
                reads=num_parallel_reads,
                shard=shard,
                shuffle=shuffle,
                seed=seed,
                name=name,
                storage_options=storage_options,
                num_cpus=num_cpus,
                resources=resources,
            )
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
        shuffle: bool = False,
        seed: int | None = None,
        storage_options: StorageOptions = None,
        num_cpus: float | None = None,
        resources: Resources = None,
        **reading: Any,
    ) -> None:
        format = TextLineFormat(compression_type=compression_type, **reading)
        super().__init__(
            _reading(
                filenames,
                format,
                reads=num_parallel_reads,
                shard=shard,
                shuffle=shuffle,
                seed=seed,
                name=name,
                storage_options=storage_options,
                num_cpus=num_cpus,
                resources=resources,
            )
        )


class TarDataset(Dataset):
    """The samples of WebDataset shards: dicts of `__key__`, and of the bytes under each extension.

    A name may hold a range of numbers, as in `train-{000..127}.tar`.
    """

    def __init__(
        self,
        filenames: Any,
        compression_type: str | None = None,
        *,
        num_parallel_reads: int | None = None,
        shard: Shard = None,
        shuffle: bool = False,
        seed: int | None = None,
        storage_options: StorageOptions = None,
        num_cpus: float | None = None,
        resources: Resources = None,
        name: str | None = None,
    ) -> None:
        format, filenames = TarFormat(compression_type), with_ranges_expanded(filenames)
        super().__init__(
            _reading(
                filenames,
                format,
                reads=num_parallel_reads,
                shard=shard,
                shuffle=shuffle,
                seed=seed,
                name=name,
                storage_options=storage_options,
                num_cpus=num_cpus,
                resources=resources,
            )
        )


class FileDataset(Dataset):
    """What `read(file)` yields for each file, which it is given open, in binary and decompressed.

    To report a damaged record and go on, it yields an exception in the record's place.
    """

    def __init__(
        self,
        filenames: Any,
        read: Callable[[Any], Iterable[Any]],
        compression_type: str | None = None,
        *,
        output_signature: Any = None,
        num_parallel_reads: int | None = None,
        shard: Shard = None,
        shuffle: bool = False,
        seed: int | None = None,
        storage_options: StorageOptions = None,
        num_cpus: float | None = None,
        resources: Resources = None,
        name: str | None = None,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function from a file to its records, not {read!r}")
        format = CustomFormat(read, compression_type, arguments.signature(output_signature))
        super().__init__(
            _reading(
                filenames,
                format,
                reads=num_parallel_reads,
                shard=shard,
                shuffle=shuffle,
                seed=seed,
                name=name,
                storage_options=storage_options,
                num_cpus=num_cpus,
                resources=resources,
            )
        )


class _TableDataset(Dataset):
    _format: Callable[..., Format]

    def __init__(
        self,
        filenames: Any,
        *,
        num_parallel_reads: int | None = None,
        shard: Shard = None,
        shuffle: bool = False,
        seed: int | None = None,
        storage_options: StorageOptions = None,
        num_cpus: float | None = None,
        resources: Resources = None,
        name: str | None = None,
        **reading: Any,
    ) -> None:
        super().__init__(
            _reading(
                filenames,
                self._format(**reading),
                reads=num_parallel_reads,
                shard=shard,
                shuffle=shuffle,
                seed=seed,
                name=name,
                storage_options=storage_options,
                num_cpus=num_cpus,
                resources=resources,
            )
        )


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
