"""Large elements take short cuts: chunks that end with a batch, gathered buffers, and reused memory."""

import gc
import json
import threading
import time

import numpy as np
import pytest
from helpers import eventually, placed

import raydata_stats as rs
from raydata_stats.engine import recycling
from raydata_stats.engine.chunk import CHUNK_BYTES
from raydata_stats.engine.chunk_size import ChunkSize
from raydata_stats.stats.telemetry import StageStats

COUNT, SIZE = 400, 16


def image(number):
    if number == 205:
        raise ValueError(number)
    return np.full((100, 300), number, ">f4").T  # neither contiguous nor in the machine's byte order


def labelled(number):
    return {"x": np.full((100, 300), number, np.int32), "y": number}


def numbers_in(batch):
    assert (batch == batch[:, :1, :1]).all()
    return batch[:, 0, 0].astype(int).tolist()


@pytest.mark.parametrize(
    ("where", "transport"),
    [("local", ""), ("fused", ""), ("actors", ""), ("actors", "socket"), ("actors", "ray")],
)
@pytest.mark.parametrize("calls", [None, 2])
def test_batches_that_are_kept_or_overwritten_stay_right(ray_running, where, transport, calls, monkeypatch):
    monkeypatch.setenv("RAYDATA_STATS_TRANSPORT", transport)
    dataset = rs.Dataset.range(COUNT).map(labelled, calls, workers="threads").batch(SIZE).prefetch(2)
    kept = {}
    for index, batch in enumerate(placed(dataset, where)):
        assert numbers_in(batch["x"]) == batch["y"].tolist() == list(range(index * SIZE, (index + 1) * SIZE))
        if index % 2:
            batch["x"][:] = -1
        if index % 3 == 0:
            kept[index] = batch["x"][3:5]
    for index, rows in kept.items():
        assert numbers_in(rows) == ([-1, -1] if index % 2 else [index * SIZE + 3, index * SIZE + 4])


def test_a_failure_and_a_checkpoint_among_large_batches(placement):
    dataset = rs.Dataset.range(COUNT).map(image, 2, workers="threads").batch(SIZE).ignore_errors()
    dataset = placed(dataset, placement)
    expected = [*range(192), *range(206, COUNT)]
    with iter(dataset) as iterator:
        first = [number for _ in range(7) for number in numbers_in(next(iterator))]
        state = json.dumps(iterator.state_dict())
    with iter(dataset) as iterator:
        iterator.load_state_dict(json.loads(state))
        assert first + [number for batch in iterator for number in numbers_in(batch)] == expected


@pytest.mark.parametrize("made", [1, 17, 32, 100, 1000])
def test_a_chunk_of_large_arrays_ends_with_a_batch(made):
    size = ChunkSize(lambda *_: 8192, 32)
    size.follow(32, 32 * 150_000, 0.032, True, made)
    assert (made + size.elements) % 32 == 0 and 0 < size.elements <= 128
    size.follow(32, 32 * 150_000, 3.2, True, made)
    assert 0 < size.elements <= 32
    size.follow(32, 32 * 100, 0.032, True, made)
    assert not size.ends_with_batch


@pytest.mark.parametrize(("workers", "count"), [("threads", 2), ("actors", 2), ("threads", 8)])
def test_a_tasks_results_fit_its_room(workers, count):
    size, stage = ChunkSize(lambda *_: 8192, 32), StageStats("Map", workers=workers, parallelism=count)
    size.follow(32, 32 * 150_000, 0.032, True, 32)
    elements = size.next_task(stage, 1000, 100, 150_000, 1e-5)
    assert size.task_scale == (2 if workers == "threads" else 1)
    assert 0 < elements * 150_000 < size.task_scale * CHUNK_BYTES * 2 / count


def test_work_that_threads_give_back_at_the_end_is_done_once():
    def noted(number):
        calls.append(number)
        time.sleep(0.001)
        return number

    for count in (30, 97, 200):
        calls = []
        dataset = rs.Dataset.range(count).map(noted, 3, workers="threads")
        assert list(placed(dataset)) == sorted(calls) == list(range(count))


def test_a_buffer_is_used_again_only_when_no_view_is_left(monkeypatch):
    monkeypatch.setattr(recycling, "_KEPT_SECONDS", 0.01)
    size = 31_000_001
    array = recycling.empty(size)
    address, view = array.ctypes.data, memoryview(array[10:20].view(np.int16))
    del array
    gc.collect()
    other = recycling.empty(size)
    assert other.ctypes.data != address
    del view
    assert recycling.empty(size).ctypes.data == address
    recycling.forget_soon()
    eventually(lambda: not recycling._unused)
    del other
    assert not recycling._unused


def test_writing_to_a_batch_of_one_does_not_reach_what_the_function_returned():
    data = np.zeros((3, 1 << 20), np.uint8)
    for batch in placed(rs.Dataset.range(3).map(lambda index: data[index]).batch(1).take(2)):
        batch[...] = 7
    assert not data.any()


def test_epochs_of_large_batches_run_on_the_same_threads():
    def noted(number):
        threads.add(threading.current_thread())
        return np.full((100, 300), number, np.int32)

    threads = set()
    dataset = placed(rs.Dataset.range(COUNT).map(noted, 2, workers="threads").batch(SIZE).prefetch(2))
    for _ in range(8):
        assert [number for batch in dataset for number in numbers_in(batch)] == list(range(COUNT))
    assert len(threads) <= 3
