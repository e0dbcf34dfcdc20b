"""`from_source` over a source that has `__getitems__`."""

import numpy as np
import pytest
import torch
from helpers import items, note, notes, placed

import raydata_stats as rs
from raydata_stats.driver import script_seed


def source(one, many=None, length=300):
    members = {"__len__": lambda _: length, "__getitem__": lambda _, index: one(index)}
    members["__getitems__"] = lambda _, indices: many(indices) if many else list(map(one, indices))
    return type("Source", (), members)()


@pytest.mark.parametrize("calls", [None, 2])
def test_it_fetches_in_groups_and_an_error_takes_one_element(placement, tmp_path, calls):
    def many(indices):
        note(tmp_path / "groups", len(indices))
        return [1 // (index - 150) for index in indices]

    dataset = rs.Dataset.from_source(source(lambda index: 1 // (index - 150), many), num_parallel_calls=calls)
    assert (
        items(iter(placed(dataset, placement)))
        == [-1] * 150 + [{"error": "ZeroDivisionError"}, 1] + [0] * 148
    )
    assert max(map(int, notes(tmp_path / "groups"))) > 10


def test_what_it_records_counts_by_element(stats):
    iterator = iter(
        placed(rs.Dataset.from_source(source(lambda i: i > 20 and rs.increment_counter("c", "l"))))
    )
    stats.subscribe(iterator)
    items(iterator, 30)
    assert stats.snapshot().counters["/tensorflow/c"] == {"l": 9}


def test_a_seeded_script_repeats_on_worker_actors(ray_running):
    def drawn():
        script_seed._rebuilds.clear()  # as in a new process
        np.random.seed(1)
        torch.manual_seed(1)
        return list(rs.Dataset.from_source(source(lambda _: np.random.random()), num_parallel_calls=2))

    assert (first := drawn()) == drawn() and len(set(first)) == 300


def test_one_that_means_something_else_is_not_used():
    class Doubled(type(source(int))):
        def __getitem__(self, index):
            return 2 * index

    assert list(placed(rs.Dataset.from_source(Doubled()))) == list(range(0, 600, 2))
    collating = source(int, lambda indices: [np.array(indices), np.array(indices)])
    assert list(placed(rs.Dataset.from_source(collating))) == list(range(300))


def test_a_subset_is_fetched_as_its_dataset_would_be():
    doubled = type("Doubled", (type(source(int)),), {"__getitem__": lambda _, index: 2 * index})()
    subset = torch.utils.data.Subset(doubled, range(50))
    assert list(placed(rs.Dataset.from_source(subset))) == list(range(0, 100, 2))


def test_an_item_does_not_depend_on_its_group():
    def padded(indices):
        longest = max(index % 7 for index in indices)
        return [[index] * (index % 7) + [0] * (longest - index % 7) for index in indices]

    dataset = rs.Dataset.from_source(source(lambda index: padded([index])[0], padded))
    assert list(placed(dataset)) == [[index] * (index % 7) for index in range(300)]
