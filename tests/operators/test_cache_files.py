"""A cache file serves only the pipeline and the shard that wrote it."""

import errno
import functools
import pickle
import shutil
import time
from datetime import datetime
from types import SimpleNamespace

import fsspec.implementations.local
import numpy as np
import pytest
import torch
from helpers import items, placed

import raydata_stats as rs
from raydata_stats.operators import cache_file

Dataset = rs.Dataset
Refused = rs.errors.FailedPreconditionError


def numbers():
    return Dataset.range(6)


def scaled(x, factor):
    return x * factor


def script(text, **variables):
    exec(text, namespace := {"__name__": "__main__", **variables})
    return namespace["f"]


class Shifted:
    def __init__(self, by, note=""):
        self.by, self.note, self.calls = by, note, 0

    def __call__(self, x):
        self.calls += 1
        return self.shift(x)

    def shift(self, x):
        return x + self.by

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.shift(index)


# For each, what makes it of a number, and the words that must name the difference between two numbers.
VARIANTS = {
    "stage": (lambda n: numbers().skip(n), r"- Skip\(1\)(.|\n)*\+ Skip\(2\)"),
    "code": (lambda n: numbers().map(script(f"f = lambda x: x + {n}")), "the function"),
    "closure": (lambda n: numbers().map(lambda x: x + n), "the variable n"),
    "global": (lambda n: numbers().map(script("def f(x): return x * SIZE", SIZE=n)), "the variable SIZE"),
    "helper": (
        lambda n: numbers().map(script(f"def g(x): return x + {n}\ndef f(x): return [g(y) for y in [x]]")),
        "the variable g",
    ),
    "default": (lambda n: numbers().map(lambda x, by=n: x + by), "the function"),
    "partial": (lambda n: numbers().map(functools.partial(scaled, factor=n)), "the function"),
    "attribute": (
        lambda n: numbers().map(script("f = lambda x: x * args.size", args=SimpleNamespace(size=n))),
        "the variable args.size",
    ),
    "instance": (lambda n: numbers().map(Shifted(n)), "the variable self.shift"),
    "built class": (lambda n: numbers().map(functools.partial(Shifted, n)), "the function"),
    "table": (lambda n: numbers().map(dict.fromkeys(range(6), n).get), "the function"),
    "module": (
        lambda n: numbers().map(float).map(torch.tensor).map(torch.nn.Threshold(9, n)).map(float),
        "function",
    ),
    "array": (lambda n: Dataset.from_tensor_slices(np.arange(6) * n), "array 1"),
    "source": (lambda n: Dataset.from_source(Shifted(n)), "self.shift"),
    "generator": (lambda n: Dataset.from_generator(range, args=[n]), r"args\[0\]"),
    "scan": (lambda n: numbers().scan(n, lambda total, x: (total + x, total)), "initial_state"),
    "padding": (lambda n: numbers().map(np.arange).padded_batch(3, padding_values=n), "padding_values"),
    "inner": (lambda n: numbers().flat_map(lambda x: Dataset.range(n)), "the variable n"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_another_pipelines_file_is_refused_with_the_difference(tmp_path, name):
    build, difference = VARIANTS[name]

    def run(n, **arguments):
        return items(iter(placed(build(n).cache(tmp_path / "cache", **arguments))))

    first = run(1)
    written = (tmp_path / "cache").read_bytes()
    assert run(1) == first
    with pytest.raises(Refused, match=difference):
        run(2)
    assert run(2, verify=False) == first and (tmp_path / "cache").read_bytes() == written


@pytest.mark.parametrize(
    "read",
    [
        rs.TextLineDataset,
        lambda path: rs.TextLineDataset(path, num_parallel_reads=2),
        lambda path: Dataset.list_files(path, False).interleave(rs.TextLineDataset),
    ],
)
def test_a_changed_file_is_refused_and_a_copy_is_not(write, tmp_path, read):
    def run(path):
        return list(placed(read(path).cache(tmp_path / "cache")))

    assert run(write("a\nb\n", "v1/part.txt")) == run(write("a\nb\n", "copy/part.txt")) == [b"a", b"b"]
    with pytest.raises(Refused, match=r"the file part\.txt is not the same"):
        run(write("a\nc\n", "v1/part.txt"))


def test_what_does_not_bear_on_the_elements_does_not_count(tmp_path):
    calls, counts, model, args = [], {"n": 0}, None, SimpleNamespace(size=2, rate=0.1)
    shifted = Shifted(1)

    def load():
        nonlocal model
        model = model or {"loaded": np.random.random()}

    def function(x):
        load()
        calls.append(x)
        counts["n"] += 1
        return x * args.size * len(model)

    first = list(placed(numbers().map(function).map(shifted).cache(tmp_path / "cache")))
    args.rate, shifted.note = 0.2, "changed"
    again = numbers().prefetch(2).map(function, 2, name="f").apply(rs.latency_stats("t")).map(shifted)
    assert list(placed(again.cache(tmp_path / "cache"))) == first and len(calls) == 6


def test_comments_and_line_numbers_do_not_count(tmp_path):
    for text in "def f(x):\n  return x + 1", '\n\ndef f(y):\n  "Adds."\n  # one\n  return y + 1':
        assert list(placed(numbers().map(script(text)).cache(tmp_path / "cache"))) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("cycle", [1, 3])
def test_one_path_for_all_inner_datasets_is_refused(tmp_path, cycle):
    def build(path):
        return placed(
            Dataset.range(3)
            .interleave(lambda x: Dataset.range(x, x + 2).cache(path(x)), cycle)
            .ignore_errors()
        )

    dataset = build(lambda _: tmp_path / "cache")
    with pytest.raises(Refused, match="each inner dataset a path of its own"):
        assert sorted(dataset) == sorted(dataset) == [0, 1, 1, 2, 2, 3]
    dataset = build(lambda x: tmp_path / f"cache{x}")
    assert sorted(dataset) == sorted(dataset) == [0, 1, 1, 2, 2, 3]


def inner(*shard):
    return Dataset.range(0, 12, 4).flat_map(lambda x: Dataset.range(x, x + 4).shard(*shard))


@pytest.mark.parametrize(
    "build",
    [
        lambda rank: Dataset.range(12).shard(2, rank),
        lambda rank: Dataset.from_source(range(12), shard=(2, rank)),
        lambda rank: inner(2, rank),
        lambda rank: inner("auto"),
        lambda rank: inner(2, rank).shuffle(4, 1).cache(),
        lambda rank: Dataset.range(1).flat_map(lambda _: inner(2, rank)),
        lambda rank: Dataset.from_tensors(-1).concatenate(inner(2, rank)),
    ],
)
def test_each_shard_has_its_own_file(tmp_path, monkeypatch, build):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in 0, 1, 0, 1:
        monkeypatch.setenv("RANK", str(rank))
        dataset = placed(build(rank).cache(tmp_path / "cache"))
        assert sorted(set(dataset) - {-1}) == sorted(set(dataset) - {-1}) == list(range(rank, 12, 2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache.0-of-2", "cache.1-of-2"]


@pytest.mark.parametrize("placement", ["local", "fused"], indirect=True)
def test_an_inner_shards_file_spares_the_work_and_resumes(tmp_path, placement):
    log = tmp_path / "log"

    def build():
        def noted(x):
            with open(log, "a") as file:
                file.write(".")
            return x

        dataset = Dataset.range(0, 400, 4).flat_map(lambda x: Dataset.range(x, x + 4).shard(2, 1))
        return placed(dataset.map(noted).cache(tmp_path / "cache").repeat(2), placement, 2)

    whole = list(range(1, 400, 2)) * 2
    assert list(build()) == whole
    log.write_text("")
    with iter(build()) as iterator, build().make_initializable_iterator() as resumed:
        first = items(iterator, 250)
        resumed.load_state_dict(iterator.state_dict())
        assert first + list(resumed) == whole
    assert len(log.read_text()) < 50


def test_one_ranks_file_is_not_served_to_two(tmp_path, monkeypatch):
    assert len(list(placed(inner("auto").cache(tmp_path / "cache")))) == 12
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert list(placed(inner("auto").cache(tmp_path / "cache"))) == list(range(1, 12, 2))


def test_rows_of_one_tensor_are_stored_once(tmp_path):
    table = torch.zeros(400, 100)
    dataset = placed(Dataset.range(400).map(lambda row: table[row]).cache(tmp_path / "cache"))
    assert len(list(dataset)) == len(list(dataset)) == 400
    assert (tmp_path / "cache").stat().st_size < 2 * table.nbytes


@pytest.mark.parametrize("failing", ["_open", "write", "flush"])
def test_a_full_disk_costs_only_the_cache(tmp_path, monkeypatch, failing):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    dataset = placed(Dataset.range(100).cache(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(fsspec.implementations.local.LocalFileOpener, failing, full)
        with pytest.warns(UserWarning, match="could not write its file.*No space"):
            assert list(dataset) == list(range(100))
    assert not list(tmp_path.iterdir())
    (tmp_path / "cache.pending").touch()
    assert list(dataset) == list(range(100))
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_public_names_are_found_wherever_a_release_had_them():
    assert cache_file._loads(b"craydata_stats.sources.features\nFixedLenFeature\n.") is rs.FixedLenFeature
    assert cache_file._loads(pickle.dumps(rs.errors.DataLossError)) is rs.errors.DataLossError


def test_a_file_of_format_2_is_read(tmp_path, request):
    shutil.copy(request.config.rootpath / "tests/samples/cache_v2.tfrecord", tmp_path / "cache")
    table = Dataset.from_tensor_slices({"x": np.arange(5), "name": list("abcde")})
    assert [row["x"] for row in placed(table.cache(tmp_path / "cache"))] == [0, 1, 2, 3, 4]
    with pytest.raises(Refused):
        list(placed(Dataset.range(5).cache(tmp_path / "cache")))


def test_only_the_keys_that_a_function_reads_of_a_dict_count(tmp_path):
    def run(rate, size):
        config = {"rate": rate, "data": {"size": size, "workers": rate}}
        return list(placed(numbers().map(lambda x: x * config["data"]["size"]).cache(tmp_path / "cache")))

    assert run(1, 2) == run(5, 2)
    with pytest.raises(Refused, match=r"config\['data'\]\['size'\]"):
        run(1, 3)


COUNTING = """
def count(step, counter):
    counter[0] += step
def shift(row, table):
    row[0] += table[0]
def f(x):
    count(1 + 0 * x, state.calls), shift(row := [x], TABLE), STARTED
    return row[0]
"""


@pytest.mark.parametrize("clock", [time.time, time.perf_counter, datetime.now])
def test_a_start_time_and_a_counter_that_a_helper_changes_do_not_count(tmp_path, clock):
    state = SimpleNamespace(calls=[0])

    def run(by, started):
        function = script(COUNTING, state=state, TABLE=[by], STARTED=started)
        return list(placed(numbers().map(function).cache(tmp_path / "cache")))

    assert run(1, clock()) == run(1, clock()) and state.calls == [6]
    with pytest.raises(Refused, match="TABLE"):
        run(2, clock())
    with pytest.raises(Refused, match="STARTED"):
        run(1, 1_700_000_000.123456)
