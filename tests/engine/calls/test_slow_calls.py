"""A slow call holds up delivery, but no worker."""

import asyncio
import threading
import time

import numpy as np
import pytest
from helpers import eventually, items, note, notes, placed

import raydata_stats as rs

numbers = rs.Dataset.range


class Gate:
    """Element 20 waits for so many calls. With a `size`, it then waits until calls have stopped coming."""

    def __init__(self, enough, size=0):
        self.enough, self.size, self.calls, self.seen = enough, size, [], []

    def _is_open(self):
        before, self.seen[:] = self.seen[-5:], [*self.seen, len(self.calls)]
        has_settled = not self.size or before == [len(self.calls)] * 5
        return (len(self.calls) >= self.enough and has_settled) or len(self.seen) > 300

    def __len__(self):
        return 10**9

    def __getitem__(self, x):
        self.calls.append(x)
        while x == 20 and not self._is_open():
            time.sleep(0.1)
        return np.full(self.size // 8 + 1, x)

    async def awaited(self, x):
        self.calls.append(x)
        while x == 20 and not self._is_open():
            await asyncio.sleep(0.1)
        return np.full(self.size // 8 + 1, x)

    def long_dataset(self, first):
        return numbers(first, 10**9, 4).map(self.__getitem__)

    def short_dataset(self, x):
        return numbers(x, x + 1).map(self.__getitem__)


WAYS = {
    "threads": lambda gate: numbers(10**9).map(gate.__getitem__, 4, workers="threads"),
    "coroutines": lambda gate: numbers(10**9).map(gate.awaited, 4),
    "source": lambda gate: rs.Dataset.from_source(gate, num_parallel_calls=4, workers="threads"),
    "long datasets": lambda gate: numbers(4).interleave(gate.long_dataset, 4, 1, 4),
    "short datasets": lambda gate: numbers(10**9).interleave(gate.short_dataset, 4, 1, 4),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_other_workers_go_on(way):
    gate = Gate(300)
    with iter(placed(WAYS[way](gate), chunk=2)) as iterator:
        assert items(iterator, 400) == [[x] for x in range(400)]
    assert gate.seen[-1] >= 300


@pytest.mark.parametrize("way", WAYS)
def test_results_wait_only_up_to_the_budget(way):
    gate, stats = Gate(90, 100_000), rs.StatsAggregator(in_process=True)
    with iter(placed(WAYS[way](gate), chunk=2, reorder_buffer_bytes=10_000_000)) as iterator:
        stats.subscribe(iterator)
        assert [next(iterator)[0] for _ in range(21)] == list(range(21))
        (stage,) = (each for each in stats.snapshot().stages if each.workers)
    assert 70 <= gate.seen[-1] - 20 <= 110
    assert stage.held_up > 0.1 and 60 <= stage.reorder_elements <= 220


@pytest.mark.parametrize("way", WAYS)
def test_a_slow_loop_is_no_reason_to_work_ahead(way):
    gate = Gate(0)
    with iter(placed(WAYS[way](gate), chunk=2)) as iterator:
        items(iterator, 30)
        ahead = len(gate.calls) - 30
        for _ in range(300):
            next(iterator)
            time.sleep(0.001)
        assert len(gate.calls) - 330 < ahead + 200


def test_the_workers_go_on_while_a_later_map_has_a_slow_call_too():
    gate = Gate(300)

    def later(x):
        if x == 19:
            eventually(lambda: len(gate.calls) >= 300)
        return x

    with iter(placed(WAYS["threads"](gate).map(later, 4, workers="threads"), chunk=2)) as iterator:
        assert items(iterator, 30) == [[x] for x in range(30)]


def test_the_workers_get_tasks_while_the_results_that_waited_go_out():
    calls = []

    def fetch(x):
        calls.append(x)
        time.sleep(0.02)
        if x == 300:
            eventually(lambda: len(calls) > 700)
        return x

    with iter(placed(numbers(10**9).map(fetch, 16, workers="threads"))) as iterator:
        items(iterator, 301)
        before = len(calls)
        for _ in range(300):
            next(iterator)
            time.sleep(0.002)
        eventually(lambda: len(calls) > before + 80)


def test_the_other_actors_go_on(tmp_path):
    def waits_for_others(x):
        note(tmp_path / "calls")
        if x == 5:
            eventually(lambda: len(notes(tmp_path / "calls")) > 100)
        return x

    assert list(placed(numbers(150).map(waits_for_others, 2), "fused", 2)) == list(range(150))


def test_hundreds_of_threads_all_work_at_once():
    barrier = threading.Barrier(200)

    def meets(x):
        barrier.wait(30)
        return x

    assert list(placed(numbers(200).map(meets, 200, workers="threads"))) == list(range(200))


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
def test_the_budget_is_a_number_of_bytes(value):
    with pytest.raises(rs.errors.InvalidArgumentError, match="number of bytes"):
        rs.Options().reorder_buffer_bytes = value
