"""Large elements, which cross between processes in shared memory."""

import json

import numpy as np
import pytest
from helpers import placed

import raydata_stats as rs
from raydata_stats.engine.data.chunk import CHUNK_BYTES
from raydata_stats.engine.streams.chunk_size import ChunkSize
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
    expected = [*range(205), *range(206, COUNT)]
    with iter(dataset) as iterator:
        first = [number for _ in range(7) for number in numbers_in(next(iterator))]
        state = json.dumps(iterator.state_dict())
    with iter(dataset) as iterator:
        iterator.load_state_dict(json.loads(state))
        assert first + [number for batch in iterator for number in numbers_in(batch)] == expected


@pytest.mark.parametrize(("workers", "count"), [("threads", 2), ("actors", 2), ("threads", 8)])
def test_a_tasks_results_fit_its_room(workers, count):
    size, stage = ChunkSize(lambda *_: 8192), StageStats("Map", workers=workers, parallelism=count)
    elements = size.next_task(stage, 1000, 100, 150_000, 1e-5)
    assert 0 < elements * 150_000 < CHUNK_BYTES * 2 / count


def test_writing_to_a_batch_of_one_does_not_reach_what_the_function_returned():
    data = np.zeros((3, 1 << 20), np.uint8)
    for batch in placed(rs.Dataset.range(3).map(lambda index: data[index]).batch(1).take(2)):
        batch[...] = 7
    assert not data.any()
