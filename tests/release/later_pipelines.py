"""The pipelines behind the samples of release db7d873: those of the first release, and what it added."""

import io
import tarfile
import tempfile
from collections import Counter, deque

import numpy as np
import release_pipelines as first
from release_pipelines import Case, Dataset, Point, counting, fails_on_sevens, mixed, noisy, numbers, run_of

import raydata_stats as rs


def write_tar(folder):
    with tarfile.open(folder / "samples.tar", "w") as archive:
        for number in range(20):
            member = tarfile.TarInfo(f"{number:03}.txt")
            member.size = len(content := b"sample %d" % number)
            archive.addfile(member, io.BytesIO(content))


def words(file):
    for line in file:
        yield from line.split()[:2]


def summed(total, x):
    return total + x, total + x


def tallied(state, x):
    state["seen"][x % 3] += 1
    state["last"].append(np.float32(x))
    state["sums"] += x
    return state, (sorted(state["seen"].items()), list(state["last"]), state["sums"])


def moved(point, x):
    return Point(point.x + x), point.x


def tokens(x):
    return list(range(x, x + x % 9))


def sharded_run_of(x):
    return run_of(x).shard(2, 1)


def checkpointed(folder):
    def tally():
        return {"seen": Counter(), "last": deque(maxlen=2), "sums": np.zeros(2)}

    def cache_path():
        return f"{tempfile.mkdtemp(dir=folder)}/rows"

    cache_phases = (0, 3, 6, 7, 14)
    return first.checkpointed(folder) | {
        "scan": Case(lambda: numbers().scan(0, summed)),
        "scan of containers and arrays": Case(lambda: numbers().scan(tally(), tallied)),
        "scan of a class": Case(lambda: numbers().scan(Point(0), moved)),
        "scan, shuffled": Case(lambda: numbers().scan(0, summed).shuffle(8, 1).batch(2)),
        "scan, inside interleave": Case(
            lambda: numbers(9).interleave(lambda x: run_of(x).scan(x, summed), 3)
        ),
        "take_while": Case(lambda: numbers().take_while(lambda x: x < 30)),
        "pack": Case(lambda: numbers().map(tokens).pack(11)),
        "pack, whole": Case(lambda: numbers().map(tokens).pack(11, split=False)),
        "buckets": Case(lambda: numbers().map(tokens).bucket_by_sequence_length(len, [3, 6], [4, 3, 2])),
        "generator, shuffled": Case(lambda: Dataset.from_generator(mixed).shuffle(8, 1)),
        "generator, inside interleave": Case(
            lambda: numbers(9).interleave(lambda x: Dataset.from_generator(counting, args=[x]), 3)
        ),
        "generator, cached": Case(
            lambda: Dataset.from_generator(counting, args=[6]).cache().repeat(3), cache_phases
        ),
        "flat_map, interleaved": Case(
            lambda: numbers(9).flat_map(run_of).interleave(lambda x: numbers(x % 5), 4)
        ),
        "source, even shard": Case(lambda: Dataset.from_source(range(31), True, 3, shard=(4, 3), even="pad")),
        "source, auto shard": Case(lambda: Dataset.from_source(range(31), True, 3, shard="auto").batch(2)),
        "random_map after a shard": Case(lambda: numbers().shard(2, 1).random_map(noisy, 5)),
        "random_map after an inner shard": Case(
            lambda: numbers(20).flat_map(sharded_run_of).random_map(noisy, 5)
        ),
        "cache of a random_map after a shard": Case(
            lambda: numbers(12).shard(2, 1).random_map(noisy, 5).cache().repeat(3), cache_phases
        ),
        "cache file after a shard": Case(
            lambda: numbers(12).shard(2, 1).cache(cache_path()).repeat(3), cache_phases
        ),
        "cache after ignore_errors": Case(
            lambda: numbers(7).map(fails_on_sevens).ignore_errors().cache().repeat(3), cache_phases
        ),
        "cache, inside flat_map": Case(lambda: numbers(6).flat_map(lambda x: run_of(x).cache().repeat(2))),
        "Tar": Case(lambda: rs.TarDataset(folder / "samples.tar")),
        "File": Case(lambda: rs.FileDataset(f"{folder}/short-*.txt", words)),
    }


def cached():
    """What each cache file was filled from."""
    import torch

    return first.cached() | {
        "shard": numbers(16).shard(2, 1),
        "tensors": Dataset.from_tensor_slices(torch.arange(16).reshape(8, 2)),
    }
