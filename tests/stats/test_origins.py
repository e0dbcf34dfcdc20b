"""Each element holds the names of its own records, so its origins can be checked against it."""

import io
import json
import tarfile

import numpy as np
import pytest
from helpers import placed

import raydata_stats as rs
from raydata_stats.driver.collector import StatsCollector


@pytest.fixture
def delivered(monkeypatch):
    """The origins of each item that the loop has taken, as text."""
    seen, add = [], StatsCollector.add

    def recording(self, ledger, *others):
        members = ledger.origins.each() if ledger.origins else [()] * len(ledger)
        seen.extend([str(origin) for origin in each] for each in members)
        add(self, ledger, *others)

    monkeypatch.setattr(StatsCollector, "add", recording)
    return seen


@pytest.fixture
def paths(tmp_path):
    """Files in which each line is its own name."""
    paths = [str(tmp_path / f"{number:02}.txt") for number in range(80)]
    for number, path in enumerate(paths):
        with open(path, "w") as file:
            file.writelines(
                f"{path}, line {line + 1}\n" for line in range(3 + number % 7 if number else 1500)
            )
    return paths


def lines(paths):
    return rs.TextLineDataset(paths, encoding="utf-8")


def named(count, stage="Range"):
    return rs.Dataset.range(count, name=stage).map(lambda n: f"element {n} of {stage}")


def names_in(element):
    return [element] if isinstance(element, str) else [name for part in element for name in names_in(part)]


def fails_at_7(name):
    if name.endswith("7"):
        raise ValueError(name)
    return name


PIPELINES = {
    "filter": lambda p: lines(p).filter(lambda name: name[-1] in "12").skip(3).shard(2, 1),
    "shuffles": lambda p: lines(p).shuffle(50, seed=1).repeat(2).shuffle(700, seed=2).batch(7),
    "whole shuffle": lambda p: named(300).shuffle(1000, seed=1),
    "shuffled batches": lambda p: lines(p).batch(3).shuffle(20, seed=1).unbatch(),
    "batches after elements": lambda p: (
        named(50).map(lambda name: [name]).concatenate(lines(p).batch(2, collate_fn=list)).shuffle(9, seed=1)
    ),
    "mixture": lambda p: rs.Dataset.sample_from_datasets([lines(p), named(900)], seed=1).shuffle(30, seed=1),
    "zip": lambda p: rs.Dataset.zip((lines(p), named(200))).batch(1, collate_fn=list),
    "interleave": lambda p: rs.Dataset.from_tensor_slices(p).interleave(lines, 3, 2),
    "flat_map": lambda p: lines(p[:3]).flat_map(lambda name: rs.Dataset.from_tensor_slices([name] * 2)),
    "errors in batches": lambda p: lines(p).map(fails_at_7).batch(6).ignore_errors(),
    "buckets": lambda p: lines(p).bucket_by_sequence_length(
        lambda name: int(name[-1]), [2, 9], [3, 5, 4], no_padding=True
    ),
    "from_source": lambda p: rs.Dataset.from_source(range(99), shuffle=True, seed=1).map(str),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_origins_go_with_their_elements_also_after_a_resume(name, paths, delivered):
    dataset = placed(PIPELINES[name](paths))
    first = iter(dataset)
    elements = [next(first) for _ in range(40)]
    resumed = dataset.make_initializable_iterator()
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    elements += resumed
    if name == "from_source":
        assert [each[0].split()[:2] for each in delivered[:-1]] == [["index", index] for index in elements]
    else:
        assert delivered == [*map(names_in, elements), []]


@pytest.mark.usefixtures("ray_running")
def test_origins_cross_between_actors(paths, delivered):
    elements = list(placed(lines(paths).shuffle(100).batch(8).prefetch(2), "actors"))
    assert delivered == [*map(names_in, elements), []]


def test_a_packed_row_has_the_origins_of_its_segments(delivered):
    list(placed(rs.Dataset.range(3, name="Texts").map(lambda _: np.ones(3, int)).pack(4)))
    assert [[int(name.split()[1]) for name in row] for row in delivered] == [[0, 1], [1, 2], [2], []]


def test_records_are_named_by_line_or_key(tmp_path, delivered):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n\n{"a": 2}\n')
    (tmp_path / "a.csv").write_text('a,b\n1,"x\ny"\n2,z\n')
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("cats/7.txt"), io.BytesIO())
    for reader, name in (rs.JsonLinesDataset, "a.jsonl"), (rs.CsvDataset, "a.csv"), (rs.TarDataset, "a.tar"):
        list(placed(reader(str(tmp_path / name)).shuffle(1)))
    assert [each[0].removeprefix(f"{tmp_path}/") for each in delivered if each] == [
        "a.jsonl, line 1",
        "a.jsonl, line 3",
        "a.csv, line 2",
        "a.csv, line 4",
        "a.tar, key 'cats/7'",
    ]
