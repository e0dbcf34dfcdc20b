"""Blocks never show: what the loop gets is its own, and a stage opens nothing that it only passes on."""

import hashlib
import itertools
import mmap
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import note, notes, placed

import raydata_stats as rs
from raydata_stats.operators.seekable_rng import SeekableRng

TENSORS_PASSING = """
import pathlib, sys
import psutil
import raydata_stats as rs

def tensors(x):
    import torch

    ragged = {"ragged": torch.arange(x % 5), "half": torch.ones(2, dtype=torch.bfloat16)}
    return ragged if x < 0 else (torch.full((3, 4), float(x)), x)

def with_torch():
    found = 0
    for child in psutil.Process().children(recursive=True):
        try:
            found += "libtorch" in pathlib.Path(f"/proc/{child.pid}/maps").read_text()
        except OSError:
            pass
    return found

with iter(rs.Dataset.range(500).map(tensors).shuffle(50, seed=1).repeat(2).batch(8).prefetch(2)) as batches:
    for values, labels in batches:
        assert type(values).__name__ == "Tensor" and values[:, 0, 0].tolist() == labels.tolist()
        loaded = with_torch() if 499 in labels else None
        assert loaded in (None, 1), loaded
before = with_torch()
ragged = list(rs.Dataset.range(-200, 0).map(tensors).shuffle(50).repeat(2).prefetch(2))
assert sorted(len(row["ragged"]) for row in ragged) == sorted(list(range(5)) * 80)
assert with_torch() <= before + 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_stage_that_makes_tensors_loads_pytorch():
    subprocess.run([sys.executable, "-c", TENSORS_PASSING], check=True, timeout=180)


@pytest.mark.parametrize("transport", ["shared_memory", "socket", "ray"])
def test_tensors_arrive_the_same_by_every_transport(ray_running, monkeypatch, transport):
    import torch

    monkeypatch.setenv("RAYDATA_STATS_TRANSPORT", transport)
    source = {"x": torch.arange(64 * 9000.0).reshape(64, -1), "y": torch.arange(64).to(torch.bfloat16)}
    batches = list(placed(rs.Dataset.from_tensor_slices(source).batch(8).prefetch(2), "actors"))
    for name, whole in source.items():
        torch.testing.assert_close(torch.cat([batch[name] for batch in batches]), whole, rtol=0, atol=0)


@pytest.mark.parametrize("batch", [1, 16, 700])
def test_a_loop_may_keep_and_overwrite_every_batch(placement, batch):
    source = np.arange(1400 * 700, dtype=np.float64).reshape(1400, 700)
    expected = source.copy()
    dataset = placed(rs.Dataset.from_tensor_slices({"x": source}).batch(batch).cache().prefetch(2), placement)
    for _ in range(3):
        kept = []
        for number, each in enumerate(dataset):
            np.testing.assert_array_equal(each["x"], expected[number * batch : (number + 1) * batch])
            each["x"][:] = -number
            kept.append(each["x"])
        assert [(array.min(), array.max()) for array in kept] == [(-n, -n) for n in range(len(kept))]
    np.testing.assert_array_equal(source, expected)


def test_a_small_row_that_is_kept_does_not_keep_its_block(placement):
    rows = list(placed(rs.Dataset.from_tensor_slices(np.ones((3000, 200))).take(2900), placement))
    assert all(row.base is None or row.base.nbytes <= 2 * row.nbytes for row in rows)


def test_what_a_filter_writes_to_an_element_stays_written():
    def marks(row):
        row["seen"] = True
        row["x"] += 1
        return True

    rows = list(placed(rs.Dataset.from_tensor_slices({"x": np.zeros((40, 2))}).filter(marks)))
    assert [(row["seen"], row["x"].tolist()) for row in rows] == [(True, [1, 1])] * 40


def test_an_element_that_cannot_be_pickled_fails_alone(ray_running):
    dataset = rs.Dataset.range(60).map(lambda x: {"x": x, "hash": hashlib.md5() if x == 40 else None})
    assert [row["x"] for row in dataset.ignore_errors()] == [*range(40), *range(41, 60)]


def test_resuming_an_interleave_replays_its_input_once(tmp_path):
    def noted(x):
        note(tmp_path / "calls", x)
        return x

    dataset = rs.Dataset.range(300).map(noted).shuffle(300, seed=1)
    dataset = placed(dataset.interleave(lambda x: rs.Dataset.range(x, x + 3), 50))
    unbroken = list(dataset.make_one_shot_iterator(0))
    iterator = dataset.make_one_shot_iterator(0)
    first, state = list(itertools.islice(iterator, 400)), iterator.state_dict()
    (tmp_path / "calls").unlink()
    iterator.load_state_dict(state)
    assert first + list(iterator) == unbroken
    assert len(calls := notes(tmp_path / "calls")) == len(set(calls)) > 0


@pytest.mark.parametrize(("cycle", "block"), [(1, 1), (3, 1), (3, 5), (4, 100), (40, 2)])
def test_interleaving_long_datasets(cycle, block):
    lengths = [700, 0, 3000, 90, 1, 1500, 260]
    waiting = [iter(range(n * 10_000, n * 10_000 + length)) for n, length in enumerate(lengths)]
    slots, expected = [None] * cycle, []
    for turn in itertools.cycle(range(cycle)):
        if not waiting and not any(slots):
            break
        if slots[turn] is None and waiting:
            slots[turn] = waiting.pop(0)
        expected += (taken := list(itertools.islice(slots[turn] or (), block)))
        slots[turn] = slots[turn] if len(taken) == block else None
    dataset = rs.Dataset.range(len(lengths)).interleave(
        lambda n: rs.Dataset.range(n * 10_000, n * 10_000 + lengths[n]), cycle, block
    )
    assert list(placed(dataset)) == expected


def test_a_permutation_is_the_stable_order_of_its_draws_even_where_they_nearly_tie():
    class Close(SeekableRng):
        def raw(self, start, count):
            return super().raw(start, count) >> np.uint64(48)

    for rng in SeekableRng((1,)), Close((1,)):
        assert rng.permutation(3, 5000).tolist() == rng.raw(3, 5000).argsort(kind="stable").tolist()


@pytest.mark.parametrize("size", [1, 2, 300, 1000, 5000])
def test_a_shuffle_of_borrowed_rows_gives_the_order_of_any_other_and_leaves_the_source_alone(size):
    values, numbers = mapped(np.arange(3000).reshape(1000, 3)), mapped(np.arange(1000))
    expected = [3 * number for number in placed(rs.Dataset.range(1000).shuffle(size, seed=1))]
    halves = rs.Dataset.from_tensor_slices(values[:400]), rs.Dataset.from_tensor_slices(values[400:].copy())
    for rows in (
        rs.Dataset.from_tensor_slices(values),
        rs.Dataset.from_tensor_slices(np.asfortranarray(values)),
        halves[0].concatenate(halves[1]),
    ):
        got = list(placed(rows.shuffle(size, seed=1)))
        assert [row[0] for row in got] == expected
        got[0][:] = -1
    columns = rs.Dataset.from_tensor_slices({"values": values, "empty": values[:, :0], "number": numbers})
    got = list(placed(columns.shuffle(size, seed=1)))
    assert [row["values"][0] for row in got] == [3 * row["number"] for row in got] == expected
    assert values.ravel().tolist() == list(range(3000))


def mapped(values):
    """As an actor has the arrays of its pipeline."""
    (memory := mmap.mmap(-1, values.nbytes)).write(values.tobytes())
    return np.frombuffer(memory, values.dtype).reshape(values.shape)


def test_the_loops_writes_to_an_array_do_not_reach_the_rows_in_a_shuffle():
    next(iterator := iter(placed(rs.Dataset.from_tensor_slices(values := np.ones((1000, 3))).shuffle(1000))))
    values[:] = 0
    assert np.all(list(iterator))


def test_a_full_shuffle_does_not_copy_a_shipped_array():
    values = mapped(np.zeros((20_000, 2000), np.uint8))
    tracemalloc.start()
    try:
        next(iter(placed(rs.Dataset.from_tensor_slices(values).shuffle(len(values)))))
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 4
    finally:
        tracemalloc.stop()
