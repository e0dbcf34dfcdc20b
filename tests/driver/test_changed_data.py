"""A checkpoint resumes only on the data that it was saved on."""

import json
import random
import uuid
from dataclasses import dataclass

import fsspec
import numpy as np
import pytest
import torch
from helpers import items, placed

import raydata_stats as rs
from raydata_stats.engine.checksums import files as file_checksums

Dataset = rs.Dataset


def resumed(before, after, count=5, chunk=0):
    """What follows `count` elements of `before()`, when their state is loaded into `after()`."""
    with iter(placed(before(), chunk=chunk)) as iterator:
        items(iterator, count)
        state = json.loads(json.dumps(iterator.state_dict()))
    with placed(after()).make_initializable_iterator() as iterator:
        iterator.load_state_dict(state)
        return [*iterator]


def refused(match):
    return pytest.raises(rs.errors.InvalidArgumentError, match=f"saved on other data.*{match}")


READERS = {
    "glob": lambda folder: rs.TextLineDataset(f"{folder}/part-*"),
    "parallel": lambda folder: rs.TextLineDataset(f"{folder}/part-*", num_parallel_reads=2),
    "shard": lambda folder: rs.TextLineDataset(f"{folder}/part-*", shard=(2, 1)),
    "listed": lambda folder: Dataset.list_files(f"{folder}/part-*", seed=1).interleave(rs.TextLineDataset),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_other_files_are_refused_and_copies_are_not(tmp_path, name, remote):
    def folder(version, letter):
        root = f"memory://{tmp_path}/{version}" if remote else tmp_path / version
        for part in range(4):
            with fsspec.open(f"{root}/part-{part}", "w", auto_mkdir=True) as file:
                file.write("".join(f"{letter if part == 3 else 'a'}{part}{line}\n" for line in range(9)))
        return lambda: READERS[name](root)

    first = folder("v1", "a")
    assert resumed(first, folder("copy", "a")) == list(placed(first()))[5:]
    with refused("the file part-3"):
        resumed(first, folder("v2", "b"))
    with refused("the file part-3"):
        resumed(first, lambda: folder("v1", "c")())


@pytest.mark.parametrize("change", ["a byte", "the length"])
def test_a_change_anywhere_in_one_of_many_files_is_seen(write, monkeypatch, change):
    monkeypatch.setattr(file_checksums, "_READ_FILES", 1024 if change == "a byte" else 2)
    paths = [write("line\n" * 20_000, f"{number}.txt") for number in range(40)]

    def changed():
        write("line\n" * 15_000 + "lime\n" + "line\n" * (4999 if change == "a byte" else 9), "1.txt")
        return rs.TextLineDataset(paths)

    with refused("a file"):
        resumed(lambda: rs.TextLineDataset(paths), changed)


def test_the_file_of_an_open_inner_dataset_is_checked(write, tmp_path):
    def reading(letter):
        write(f"{letter}\n" * 50_000, f"{letter}/0.txt")
        return lambda: Dataset.range(1).flat_map(
            lambda part: rs.TextLineDataset(tmp_path / f"{letter}/{part}.txt")
        )

    with pytest.raises(rs.errors.StageDiedError, match=r"FlatMap.* cannot be replayed"):
        resumed(reading("a"), reading("b"), 17, 1)


class Rows:
    def __init__(self, values, root):
        self.values, self.files, self.seen, self.root = values, [f"{root}/a.jpg"], [], root

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        self.seen.append(index)
        return self.values[index]


@pytest.mark.parametrize(
    "source",
    [
        Dataset.from_tensor_slices,
        lambda values: Dataset.from_tensor_slices({"a": np.arange(20), "b": torch.tensor(values)}),
        lambda values: (
            Dataset.from_tensor_slices([f"text {x}" for x in values]).enumerate().map(lambda i, _: i)
        ),
        lambda values: Dataset.from_tensors(values).unbatch(),
        lambda values: Dataset.from_generator(iter, args=[values]),
        lambda values: Dataset.from_source(values.tolist()),
        lambda values: Dataset.from_source(torch.utils.data.TensorDataset(torch.tensor(values))),
        lambda values: Dataset.from_source(torch.utils.data.Subset(range(99), values.tolist())),
        lambda values: Dataset.from_source(Rows(values, f"/{uuid.uuid4()}")),
    ],
)
def test_other_values_are_refused(source):
    values = np.arange(20)
    assert len(resumed(lambda: source(values), lambda: source(values.copy()))) == 15
    with pytest.raises(rs.errors.InvalidArgumentError, match=r"other data|different pipeline"):
        resumed(lambda: source(values), lambda: source(np.where(values == 17, 0, values)))


def test_an_edited_function_still_loads():
    numbers = Dataset.from_tensor_slices(np.arange(8))
    assert resumed(lambda: numbers.map(lambda x: x), lambda: numbers.map(lambda x: -x)) == [-5, -6, -7]


def test_ranks_that_were_each_given_their_own_arrays_load_rank_0s_state(monkeypatch):
    def own(rank):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        return Dataset.from_tensor_slices(np.arange(rank, 14, 2))

    assert resumed(lambda: own(0), lambda: own(1)) == [11, 13]


@dataclass(slots=True)
class Sample:
    pixels: object


def bordered(number, make=np.zeros):
    image = make((128, 128))
    image[64, 64] = number
    return image


FORMS = {
    "UUID": lambda number: uuid.UUID(int=number),
    "image": bordered,
    "tensor": lambda number: Sample(bordered(number, torch.zeros)),
    "tokens": lambda number: {"ids": [0] * 100 + [number]},
    "text": lambda number: " " * 5000 + str(number),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_generator_or_flat_map_in_another_order_is_refused(form, inner, shuffled):
    def build(seed):
        def elements(first=0, count=60):
            return [FORMS[form](x) for x in random.Random(seed).sample(range(first, first + count), count)]

        dataset = Dataset.from_generator(elements)
        if inner:
            dataset = Dataset.range(0, 60, 12).flat_map(lambda x: Dataset.from_source(elements(x, 12)))
        return lambda: dataset.shuffle(30, 1) if shuffled else dataset

    for chunk in 0, 1:
        assert len(resumed(build(1), build(1), 17, chunk)) == 43
        with pytest.raises(rs.errors.StageDiedError, match="cannot be replayed"):
            resumed(build(1), build(2), 17, chunk)


def test_an_order_that_an_inner_function_holds_is_checked():
    calls = []

    def build(seed):
        def rows(_):
            order = np.random.default_rng(seed).permutation(60)
            return Dataset.range(60).map(lambda index: calls.append(index) or order[index])

        return lambda: Dataset.range(1).flat_map(rows)

    assert len(resumed(build(1), build(1), 17)) == 43
    with pytest.raises(rs.errors.StageDiedError, match="cannot be replayed"):
        resumed(build(1), build(2), 17)


def test_a_cache_that_is_resumed_twice_while_filling_remembers_its_failures():
    def build():
        return placed(Dataset.range(8).map(lambda x: x + 0 // (x % 7)).ignore_errors().cache().repeat(3))

    found, state = [], iter(build()).state_dict()
    with pytest.warns(UserWarning, match="kept a pass"):
        for count in 2, 5, 20:
            with build().make_initializable_iterator() as iterator:
                iterator.load_state_dict(state)
                found, state = found + items(iterator, count), iterator.state_dict()
    assert found == [1, 2, 3, 4, 5, 6] * 3
