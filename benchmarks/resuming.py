"""Resumes a mixture of two corpora early and late in its run, and measures checkpoints of many kinds."""

import itertools
import json
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any

import click
import numpy as np

import raydata_stats as rs
from benchmarks.figures import machine, target

_BUFFER, _BATCH, _FILES = 20_000, 100, 8
_SPLIT_BUFFER, _ROW = 5000, 256
_calls = itertools.count()


def _tokenize(line: bytes) -> int:
    next(_calls)
    return len(line)


def _pipeline(folder: Path) -> rs.Dataset:
    corpora = [
        rs.TextLineDataset(str(folder / f"{name}*")).repeat().map(_tokenize) for name in ("web", "code")
    ]
    mixture = rs.Dataset.sample_from_datasets(corpora, [0.7, 0.3], seed=1)
    return _local(mixture.shuffle(_BUFFER, seed=1).batch(_BATCH))


def _local(dataset: rs.Dataset) -> rs.Dataset:
    options = rs.Options()
    options.placement = "local"
    return dataset.with_options(options)


def _holding(folder: Path, shard: tuple[int, int]) -> dict[str, tuple[rs.Dataset, int]]:
    """Pipelines, each with the elements in its buffer. Their records come in a random order."""
    pattern, lengths = str(folder / "web*"), np.random.default_rng(0).lognormal(4, 1, 9973).astype(int) + 1
    lines = rs.TextLineDataset(pattern, shard=shard, shuffle=True, seed=1)
    names = rs.Dataset.list_files(pattern, seed=1).shard(*shard)
    numbers = rs.Dataset.from_source(range(500_000), shuffle=True, seed=1, shard=shard)
    documents = rs.Dataset.range(500_000).shard(*shard).map(lambda n: np.ones(lengths[n % len(lengths)], int))
    chunks = numbers.flat_map(lambda n: rs.Dataset.range(1 + n % 7))
    return {
        "lines": (lines, _BUFFER),
        "an interleave of files": (names.interleave(rs.TextLineDataset, 2), _BUFFER),
        "from_source": (numbers, _BUFFER),
        "packed rows": (documents.pack(_ROW), _SPLIT_BUFFER),
        "flat_map's chunks": (chunks, _SPLIT_BUFFER),
    }


def _sizes(folder: Path, name: str) -> tuple[int, list[int]]:
    """A buffer's size, and the bytes of the largest state: on 2 ranks, and then after going on with 3."""
    states, sizes, buffer = list[Any](), [], 0
    for ranks in 2, 3:
        before, states = states, []
        for rank in range(ranks):
            dataset, buffer = _holding(folder, (ranks, rank))[name]
            with _local(dataset.shuffle(buffer).batch(_BATCH)).make_initializable_iterator() as iterator:
                iterator.load_state_dict(before) if before else iterator.initialize()
                deque(itertools.islice(iterator, 2 * buffer // _BATCH), 0)
                states.append(iterator.state_dict())
        sizes.append(max(len(json.dumps(state)) for state in states))
    return buffer, sizes


def _resume(dataset: rs.Dataset, state: str) -> tuple[float, int]:
    """The seconds and the calls up to the first batch."""
    began, before = time.perf_counter(), next(_calls)
    with dataset.make_initializable_iterator() as iterator:
        iterator.load_state_dict(json.loads(state))
        next(iterator)
        return time.perf_counter() - began, next(_calls) - before - 1


@click.command(help=__doc__)
@click.option("--records", default=10_000_000, show_default=True, help="Late; early is after a tenth.")
@click.option("--repeats", default=3, show_default=True)
def main(records: int, repeats: int) -> None:
    print(machine())
    states: dict[int, Any] = {}
    with tempfile.TemporaryDirectory() as name:
        for corpus, number in itertools.product(("web", "code"), range(_FILES)):
            Path(name, f"{corpus}{number}").write_bytes(b"some text\n" * (records // _FILES // 2))
        dataset, taken = _pipeline(Path(name)), 0
        with iter(dataset) as iterator:
            for stop in records // 10, records:
                deque(itertools.islice(iterator, (stop - taken) // _BATCH), 0)
                states[taken := stop] = json.dumps(iterator.state_dict())
        resumes = {
            stop: min(_resume(dataset, state) for _ in range(repeats)) for stop, state in states.items()
        }
        held = {kind: _sizes(Path(name), kind) for kind in _holding(Path(name), (1, 0))}
    for stop, (seconds, calls) in resumes.items():
        print(f"after {stop:,} records: {seconds:.2f} s, {calls:,} calls, {len(states[stop]):,} bytes")
    ratio, size = resumes[records][0] / resumes[records // 10][0], max(map(len, states.values()))
    target("the late resume takes at most twice as long", f"{ratio:.2f}", ratio <= 2)
    target(
        "a checkpoint is at most 16 bytes an element, plus 50 kB", f"{size:,}", size <= 16 * _BUFFER + 50_000
    )
    for kind, (buffer, sizes) in held.items():
        shown = f"{sizes[0]:,} on 2 ranks, then {sizes[1]:,} on 3"
        target(
            f"so is that of a shuffle of {buffer:,} after {kind}", shown, max(sizes) <= 16 * buffer + 50_000
        )


if __name__ == "__main__":
    main()
