"""The pipelines behind the samples. Checkpoints hold the names of their functions and files."""

import inspect
import os
import tempfile
from collections import namedtuple
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from release_inputs import LONG, ROW_GROUP

import raydata_stats as rs

Dataset = rs.Dataset
Pair = namedtuple("Pair", "left right")
FEATURES = {
    "id": rs.FixedLenFeature([], np.int64),
    "point": rs.FixedLenFeature([2], np.float32),
    "name": rs.FixedLenFeature([], bytes),
    "label": rs.FixedLenFeature([], np.int32, default_value=-1),
    "words": rs.VarLenFeature(bytes),
    "counts": rs.VarLenFeature(np.int64),
}


class Case(NamedTuple):
    build: Callable[[], Dataset]
    positions: tuple[int, ...] = ()
    """Where it is saved. By default at the start, after one item, twice between, and at the end."""
    small_chunk: int = 3
    """It is also saved with chunks this small, which puts its stages in other states."""
    placement: str = "local"
    """Where it runs while it is saved."""


class Squares:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"index": index, "square": np.int32(index * index)}


class Doubler:
    def __call__(self, x):
        return 2 * x


def mixed():
    for n in range(30):
        yield {"int": n, "float": n / 2, "scalar": np.float32(n), "array": np.full(2, n, np.uint8), "s": "é"}


def counting(count):
    yield from range(count)


def triple(x):
    return 3 * x


def odd(x):
    return x % 2 == 1


def fails_on_sevens(x):
    return x // (x % 7)


def ragged(x):
    return np.arange(x % 5, dtype=np.int16)


def run_of(x):
    return Dataset.range(100 * x, 100 * x + x * 5 % 7)


def shuffled_run_of(x):
    return run_of(x).shuffle(4, seed=2)


def noisy(x, rng):
    return x, rng.random(), rng.integers(1000)


def numbers(count=40):
    return Dataset.range(count)


def table(count=40):
    ids = np.arange(count)
    return {
        "x": (ids[:, None] / [3, 7]).astype(np.float32),
        "y": ids.astype(np.int16),
        "flag": ids % 2 == 0,
        "pair": Pair(ids.astype(np.uint8), np.array([b"%d" % n for n in ids], object)),
    }


def sources():
    slices = Dataset.from_tensor_slices
    signature = rs.TensorSpec([], np.int32)
    return {
        "range": Case(lambda: Dataset.range(50, -40, -3)),
        "range, named": Case(lambda: Dataset.range(20, name="ids").map(triple, name="tripled")),
        "from_tensors": Case(lambda: Dataset.from_tensors({"a": np.eye(2), "b": (1, "x")}), (0, 1, 2)),
        "slices of an array": Case(lambda: slices(np.arange(30, dtype=np.float32))),
        "slices of a structure": Case(lambda: slices(table())),
        "slices of lists": Case(lambda: slices(([*range(20)], [f"s{n}" for n in range(20)], [0.5] * 20))),
        "slices of fixed-width text": Case(lambda: slices(np.array([f"s{n}" for n in range(20)]))),
        "generator": Case(lambda: Dataset.from_generator(mixed)),
        "generator, typed": Case(
            lambda: Dataset.from_generator(counting, args=[30], output_signature=signature)
        ),
        "source": Case(lambda: Dataset.from_source(Squares())),
        "source, shuffled shard": Case(lambda: Dataset.from_source(Squares(), True, 3, shard=(3, 1))),
        "source, unseeded": Case(lambda: Dataset.from_source(list(range(30)), True)),
        "source, parallel": Case(lambda: Dataset.from_source(np.eye(20), True, 3, 2, workers="threads")),
    }


def operators():
    def rows():
        return Dataset.from_tensor_slices(table())

    def three():
        return [numbers(9), Dataset.range(100, 130), Dataset.range(200, 215)]

    threads = {"num_parallel_calls": 2, "workers": "threads"}
    phases = (0, 1, 5, 23, 30, 35, 39, 40, 41)  # filling, full, draining and ended, for a buffer of 10
    return {
        "map": Case(lambda: numbers().map(triple)),
        "map, lambda": Case(lambda: numbers().map(lambda x: (x, str(x)))),
        "map, class": Case(lambda: numbers().map(Doubler)),
        "map, parallel": Case(lambda: numbers().map(triple, **threads)),
        "map, on worker actors": Case(
            lambda: numbers().shuffle(9, 1).map(lambda x: -x, 2).batch(3), placement="actors"
        ),
        "map, in a fused actor": Case(
            lambda: numbers().map(lambda x: -x).batch(3).prefetch(2), placement="fused"
        ),
        "map, failing": Case(lambda: numbers().map(fails_on_sevens), (1, 7, 8, 20)),
        "random_map": Case(lambda: numbers().random_map(noisy, 5)),
        "random_map, unseeded": Case(lambda: numbers().random_map(noisy, **threads)),
        "filter": Case(lambda: numbers().filter(odd)),
        "flat_map": Case(lambda: numbers(12).flat_map(run_of)),
        "flat_map of shuffles": Case(lambda: numbers(12).flat_map(shuffled_run_of)),
        "interleave": Case(lambda: numbers(12).interleave(run_of, 3, 2), (0, 1, 2, 3, 7, 16, 25, 33, 99)),
        "interleave, defaults": Case(lambda: numbers(20).interleave(run_of)),
        "interleave, parallel": Case(lambda: numbers(12).interleave(shuffled_run_of, 4, 3, 2)),
        "interleave, wide": Case(lambda: numbers(90).shuffle(9, 1).interleave(run_of, 40), (20, 61, 200)),
        "interleave, nested": Case(lambda: numbers(9).interleave(lambda x: numbers(x).flat_map(run_of), 2)),
        "batch": Case(lambda: numbers().batch(6)),
        "batch of a structure": Case(lambda: rows().batch(6, drop_remainder=True)),
        "batch of objects": Case(lambda: Dataset.from_generator(mixed).batch(4)),
        "batch, twice": Case(lambda: rows().batch(2).batch(3)),
        "batch, collated": Case(lambda: rows().batch(6, collate_fn=tuple)),
        "batch, failing": Case(lambda: numbers().map(fails_on_sevens).batch(4)),
        "padded_batch": Case(lambda: numbers().map(ragged).padded_batch(3)),
        "padded_batch, fixed": Case(lambda: numbers().map(ragged).padded_batch(3, [6], -1, True)),
        "unbatch": Case(lambda: numbers().batch(7).unbatch()),
        "unbatch of a structure": Case(lambda: rows().batch(7).unbatch()),
        "map_and_batch": Case(lambda: numbers().apply(rs.map_and_batch(triple, 6, **threads))),
        "map and batch, fused": Case(
            lambda: numbers().map(triple).batch(6).apply(rs.optimize(["map_and_batch_fusion"]))
        ),
        "shuffle": Case(lambda: numbers().shuffle(10, 1), phases),
        "shuffle, unseeded": Case(lambda: numbers().shuffle(10)),
        "shuffle, unseeded and fixed": Case(lambda: numbers().shuffle(10, None, False).repeat(2)),
        "shuffle of all": Case(lambda: rows().shuffle(rs.UNKNOWN_CARDINALITY, 1)),
        # An error passes a shuffle at once, so these are saved while the buffer is partly filled.
        "shuffle, filling": Case(lambda: numbers().map(fails_on_sevens).shuffle(20, 1), (1, 2, 3, 4, 12, 30)),
        "shuffle, large": Case(lambda: numbers(25_000).shuffle(10_000, 1).batch(500), (1, 17, 31, 45), 700),
        "repeat": Case(lambda: numbers(10).shuffle(4, 1).repeat(3), (0, 9, 10, 11, 25, 30, 31)),
        "repeat, endless": Case(lambda: numbers(7).repeat().take(30)),
        "take": Case(lambda: numbers().take(25)),
        "skip": Case(lambda: numbers().skip(13)),
        "steps that do nothing": Case(lambda: numbers().take(-1).skip(0).repeat(1).shard(1, 0).prefetch(0)),
        "shard": Case(lambda: numbers().shard(3, 1)),
        "enumerate": Case(lambda: rows().enumerate(5)),
        "concatenate": Case(lambda: numbers(10).concatenate(Dataset.range(50, 60)), (0, 4, 10, 11, 20, 21)),
        "zip": Case(lambda: Dataset.zip(numbers(), rows().skip(9))),
        "zip of a dict": Case(lambda: Dataset.zip({"b": numbers().filter(odd), "a": numbers().batch(2)})),
        "sample": Case(lambda: Dataset.sample_from_datasets(three(), [3, 1, 2], 4)),
        "sample, stopping": Case(lambda: Dataset.sample_from_datasets(three(), None, 4, True)),
        "sample, unseeded": Case(lambda: Dataset.sample_from_datasets(three())),
        "cache": Case(lambda: numbers(12).shuffle(12, 1).cache().repeat(3), (0, 5, 12, 13, 30, 36, 37)),
        "prefetch": Case(lambda: numbers().prefetch(5).map(triple).prefetch(rs.AUTOTUNE)),
        "ignore_errors": Case(lambda: numbers().map(fails_on_sevens).ignore_errors()),
        "watchers": Case(
            lambda: (
                numbers()
                .apply(rs.assert_next(["LatencyStats", "Map"]))
                .map(triple)
                .apply(rs.latency_stats("wait"))
                .apply(rs.bytes_produced_stats("bytes"))
                .apply(rs.optimize(["latency_all_edges"]))
            )
        ),
    }


def readers(folder):
    def long(reader, file, positions=(0, 300, 1000, LONG - 1), **options):
        return Case(lambda: reader(folder / file, **options), positions, 170)

    def short(reader, file, positions=(), **options):
        return Case(lambda: reader(f"{folder}/{file}", **options), positions)

    def files(suffix, shuffle=False, seed=None):
        return Dataset.list_files(f"{folder}/short-*.{suffix}", shuffle, seed)

    def features(**options):
        return Case(lambda: rs.make_batched_features_dataset(examples, 4, FEATURES, **options).take(30))

    def common(reader, suffix):
        name, pattern = reader.__name__, f"short-*.{suffix}"
        return {
            f"{name}, several files": short(reader, pattern, (0, 5, 11, 12, 40, 56, 57)),
            f"{name}, shard by file": short(reader, pattern, (4, 20, 40), shard=(2, 0)),
            f"{name}, shard by record": short(reader, pattern, (1, 3, 6), shard=(7, 2)),
            f"{name}, parallel reads": short(reader, pattern, (2, 17, 45), num_parallel_reads=3),
            f"{name}, dataset of paths": Case(lambda: reader(files(suffix, True, 1)), (2, 17, 45)),
            f"{name}, dataset of paths in parallel": Case(
                lambda: reader(files(suffix), num_parallel_reads=rs.AUTOTUNE, shard=(2, 0)), (2, 17, 45)
            ),
            f"{name}, long shard by record": long(reader, f"long.{suffix}", (100, 450), shard=(3, 1)),
        }

    records, lines, csv = rs.TFRecordDataset, rs.TextLineDataset, rs.CsvDataset
    jsonl, parquet = rs.JsonLinesDataset, rs.ParquetDataset
    examples = f"{folder}/short-*.examples"
    groups = (0, 500, 1024, 1100, ROW_GROUP, ROW_GROUP + 1030, 2 * ROW_GROUP + 7)
    odd_csv = {
        "delimiter": ";",
        "encoding": "latin-1",
        "skip_rows": 2,
        "column_names": ["a", "b", "c", "d"],
        "column_types": {"a": float, "c": str},
        "columns": ["d", "a", "c"],
    }
    return {
        "TFRecord": long(records, "long.tfrecord"),
        "TFRecord, gzip": long(records, "long.tfrecord.gz"),
        "TFRecord, zlib": short(records, "zlib.tfrecord.z", compression_type="ZLIB", name="records"),
        "TFRecord, damaged": short(records, "damaged.tfrecord", (5, 6, 7, 22, 23)),
        "TFRecord, shuffled batches": Case(
            lambda: records(folder / "long.tfrecord").shuffle(200, 1).batch(64), (1, 12, 22), 170
        ),
        "TextLine, bytes": long(lines, "long.txt"),
        "TextLine, str": long(lines, "long.txt", encoding="utf-8", skip_rows=3, compression_type=""),
        "TextLine, gzip": long(lines, "long.txt.gz", (300, 1000), compression_type="GZIP"),
        "TextLine, UTF-16": long(lines, "wide.txt", (300, 1400), encoding="utf-16"),
        "TextLine, batches": Case(lambda: lines(f"{folder}/short-*.txt", encoding="utf-8").batch(5)),
        "Csv": long(csv, "long.csv"),
        "Csv, gzip": long(csv, "long.csv.gz", (300, 1000), columns=["score", "id"]),
        "Csv, options": short(csv, "odd.csv", **odd_csv),
        "Csv, damaged": short(csv, "damaged.csv", (9, 10, 11, 20)),
        "Csv, batches": Case(lambda: csv(f"{folder}/short-*.csv", columns=["id", "flag", "text"]).batch(5)),
        "JsonLines": long(jsonl, "long.jsonl"),
        "JsonLines, gzip": long(jsonl, "long.jsonl.gz", (300, 1000), columns=["tags", "absent"]),
        "JsonLines, options": short(jsonl, "odd.jsonl", encoding="latin-1", skip_rows=1),
        "JsonLines, damaged": short(jsonl, "damaged.jsonl", (9, 10, 11, 20)),
        "Parquet": long(parquet, "long.parquet", groups),
        "Parquet, columns": long(parquet, "long.parquet", (1100, 2400), columns=["ratio", "id"]),
        "Parquet, batches": Case(
            lambda: parquet(
                folder / "long.parquet", columns=["id", "small", "ratio", "flag", "text", "raw"]
            ).batch(500),
            (1, 3, 5),
            170,
        ),
        **common(records, "tfrecord"),
        **common(lines, "txt"),
        **common(csv, "csv"),
        **common(jsonl, "jsonl"),
        **common(parquet, "parquet"),
        "list_files": Case(lambda: files("txt").map(os.path.basename)),
        "list_files, unseeded": Case(lambda: files("txt", None).map(os.path.basename)),
        "list_files, interleaved": Case(lambda: files("txt", True, 2).interleave(lines, 3, 2)),
        "cache, filling a file": Case(
            lambda: numbers(12).shuffle(12, 1).cache(f"{tempfile.mkdtemp(dir=folder)}/rows").repeat(2),
            (0, 5, 12, 13, 20),
        ),
        "parse_example": Case(lambda: records(examples).batch(5).apply(rs.parse_example_dataset(FEATURES))),
        "batched features": features(shuffle_seed=1, num_epochs=3),
        "batched features, in order": features(shuffle=False, num_epochs=1, parser_num_threads=1),
        "batched features, options": features(
            reader=records,
            reader_args=[""],
            label_key="label",
            num_epochs=2,
            shuffle_buffer_size=7,
            shuffle_seed=1,
            reader_num_threads=2,
            drop_final_batch=True,
        ),
    }


def checkpointed(folder):
    return sources() | operators() | readers(folder)


def seeded(folder):
    """Every seeded operator alone, under `repeat` and inside `flat_map`; and then the large ones."""

    def mixture(count, **options):
        parts = [numbers(count // 4), Dataset.range(-count, 0), Dataset.range(count, 2 * count)]
        return Dataset.sample_from_datasets(parts, seed=4, **options)

    def features():
        return rs.make_batched_features_dataset(
            f"{folder}/short-*.examples", 8, FEATURES, num_epochs=2, shuffle_buffer_size=9, shuffle_seed=6
        )

    small = {
        "shuffle": lambda: numbers(100).shuffle(16, 1),
        "shuffle, seed 0": lambda: numbers(100).shuffle(100, 0),
        "shuffle, large seed": lambda: numbers(100).shuffle(1000, 2**62 + 1),
        "shuffle, fixed": lambda: numbers(100).shuffle(16, 1, False),
        "shuffle, twice": lambda: numbers(100).shuffle(16, 1).shuffle(16, 1),
        "shuffle of slices, unbatched": lambda: Dataset.from_tensor_slices(table()).shuffle(16, 1),
        "shuffle of batches": lambda: Dataset.from_tensor_slices(table()).batch(3).shuffle(5, 1),
        "shuffle of slices": lambda: Dataset.from_tensor_slices(table()).shuffle(40, 1).batch(8),
        "shuffle of objects": lambda: Dataset.from_generator(mixed).shuffle(8, 1),
        "shuffle with errors": lambda: numbers().map(fails_on_sevens).shuffle(8, 1),
        "shuffle of repeats": lambda: numbers(20).repeat(3).shuffle(16, 1),
        "shuffle, cached": lambda: numbers().shuffle(16, 1).cache(),
        "shuffles, zipped": lambda: Dataset.zip(numbers().shuffle(9, 1), numbers().shuffle(9, 1)),
        "shuffles, joined": lambda: numbers().shuffle(9, 1).concatenate(numbers().shuffle(9, 1)),
        "shuffles, interleaved": lambda: numbers(12).interleave(shuffled_run_of, 3, 2, 2),
        "random_map": lambda: numbers().random_map(noisy, 2),
        "random_map, parallel": lambda: numbers().filter(odd).random_map(noisy, 2, 2, workers="threads"),
        "random_map with errors": lambda: numbers().map(fails_on_sevens).random_map(noisy, 2),
        "source": lambda: Dataset.from_source(Squares(), True, 3),
        "source, shard": lambda: Dataset.from_source(Squares(), True, 3, shard=(3, 2)),
        "sample": lambda: mixture(40),
        "sample, weighted": lambda: mixture(40, weights=[0.2, 0, 0.8], stop_on_empty_dataset=True),
        "list_files": lambda: Dataset.list_files(f"{folder}/short-*", seed=5).map(os.path.basename),
        "batched features": features,
    }
    large = {
        "shuffle": lambda: numbers(150_000).shuffle(70_000, 1),
        "shuffle, small buffer": lambda: numbers(80_000).shuffle(100, 1),
        "shuffle of all slices": lambda: Dataset.from_tensor_slices(np.arange(70_000)).shuffle(70_000, 1),
        "shuffle of rows": lambda: rs.ParquetDataset(folder / "long.parquet", columns=["id"]).shuffle(
            2000, 1
        ),
        "shuffle of records": lambda: rs.TFRecordDataset(folder / "long.tfrecord").shuffle(900, 1),
        "random_map": lambda: numbers(9000).random_map(lambda _, rng: rng.random(), 2),
        "source": lambda: Dataset.from_source(range(20_000), True, 3),
        "sample": lambda: mixture(9000, weights=[1, 2, 3]),
    }
    builders = {f"{name}, large": lambda b=build: b().batch(1000) for name, build in large.items()}
    for name, build in small.items():
        builders[name] = build
        builders[f"{name}, under repeat"] = lambda b=build: b().repeat(2)
        builders[f"{name}, inside flat_map"] = lambda b=build: numbers(2).flat_map(lambda _: b())
    return builders


class Point:
    """The cache samples name this class and its module."""

    def __init__(self, x):
        self.x = x

    def doubled(self):
        return 2 * self.x


def cached():
    """What each cache file was filled from."""

    def sparse(n):
        return {
            "numbers": rs.SparseTensor([[0, n]], np.array([n / 2], np.float32), [2, 9]),
            "words": rs.SparseTensor([[0], [n + 1]], [b"a", b"%d" % n], [10]),
        }

    # A script's own class is pickled by value, with the name of its file.
    script = {"__name__": "__main__"}
    exec(compile(inspect.getsource(Point), "train.py", "exec"), script)

    return {
        "sparse": numbers(8).map(sparse),
        "importable_class": numbers(8).map(Point),
        "class_by_value": numbers(8).map(lambda x: script["Point"](x)),
        "structures": Dataset.from_tensor_slices(table(8)).enumerate(),
    }
