"""Resumes a mixture of two corpora early and late in its run, and measures the checkpoints."""

import itertools
import json
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any

import click

import raydata_stats as rs
from benchmarks.figures import machine, target

_BUFFER, _BATCH, _FILES = 20_000, 100, 8
_calls = itertools.count()


def _tokenize(line: bytes) -> int:
    next(_calls)
    return len(line)


def _pipeline(folder: Path) -> rs.Dataset:
    corpora = [
        rs.TextLineDataset(str(folder / f"{name}*")).repeat().map(_tokenize) for name in ("web", "code")
    ]
    options = rs.Options()
    options.placement = "local"
    mixture = rs.Dataset.sample_from_datasets(corpora, [0.7, 0.3], seed=1)
    return mixture.shuffle(_BUFFER, seed=1).batch(_BATCH).with_options(options)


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
    for stop, (seconds, calls) in resumes.items():
        print(f"after {stop:,} records: {seconds:.2f} s, {calls:,} calls, {len(states[stop]):,} bytes")
    ratio, size = resumes[records][0] / resumes[records // 10][0], max(map(len, states.values()))
    target("the late resume takes at most twice as long", f"{ratio:.2f}", ratio <= 2)
    target(
        "a checkpoint is at most 16 bytes an element, plus 50 kB", f"{size:,}", size <= 16 * _BUFFER + 50_000
    )


if __name__ == "__main__":
    main()
