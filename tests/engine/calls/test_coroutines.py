import asyncio
import functools
import threading
import time

import numpy as np
import pytest
from helpers import eventually, items, placed

import raydata_stats as rs

numbers = rs.Dataset.range


@pytest.fixture
def in_process():
    return rs.StatsAggregator(in_process=True)


async def doubled(x):
    await asyncio.sleep(0.001 * (x * 7 % 5))
    return 2 * x


@pytest.mark.parametrize("calls", [None, 1, 64, rs.AUTOTUNE])
def test_results_keep_their_order(calls):
    assert list(placed(numbers(100).map(doubled, calls))) == list(range(0, 200, 2))


@pytest.mark.parametrize("calls", [None, 3, 3000])
def test_exactly_so_many_calls_are_in_flight(calls):
    now, most, wanted = set(), [0], calls or 1

    async def meets(x):
        now.add(x)
        most[0] = max(most[0], len(now))
        while most[0] < wanted:
            await asyncio.sleep(0.1)
        await asyncio.sleep(0)
        now.remove(x)
        return x

    assert list(placed(numbers(3 * wanted).map(meets, calls), timeout=60)) == list(range(3 * wanted))
    assert most == [wanted]


def test_errors_and_recorded_values_belong_to_their_elements(in_process):
    async def record(x):
        rs.increment_counter("seen", "part")
        await asyncio.sleep(0.001 * (x % 3))

    async def picky(x):
        await asyncio.gather(record(x), asyncio.to_thread(rs.add_to_histogram, "sizes", x))
        rs.add_scalar("last", x)
        if x == 3:
            raise KeyError(x)
        if x == 5:
            raise asyncio.CancelledError
        return x

    with iter(placed(numbers(500).map(picky, 50))) as iterator:
        in_process.subscribe(iterator)
        assert items(iterator, 7) == [0, 1, 2, {"error": "KeyError"}, 4, {"error": "RuntimeError"}, 6]
        snapshot = in_process.snapshot()
    assert snapshot.histograms["sizes"].sum == sum(range(7)) and snapshot.scalars["last"] == 6
    assert [labels for name, labels in snapshot.counters.items() if "seen" in name] == [{"part": 7}]


def test_a_call_that_hangs_holds_back_no_earlier_result_and_is_cancelled():
    cancelled = []

    async def hangs(x):
        try:
            await asyncio.sleep(1000 * (x in (777, 900)))
        except asyncio.CancelledError:
            cancelled.append(x)
            raise
        return x

    with iter(placed(numbers(2000).map(hangs, 100), timeout=60)) as iterator:
        assert items(iterator, 777) == list(range(777))
    assert 777 in cancelled
    eventually(lambda: "raydata_stats-events" not in [each.name for each in threading.enumerate()])


def test_a_class_is_built_once_and_keeps_its_loop():
    built = []

    class Client:
        def __init__(self, offset):
            self.offset, self.loop = offset, asyncio.get_running_loop()
            built.append(offset)

        async def __call__(self, x, y):
            assert asyncio.get_running_loop() is self.loop
            return x + y + self.offset

    dataset = placed(numbers(3).enumerate().map(functools.partial(Client, 1), 8).repeat(2))
    assert list(dataset) == list(dataset) == [1, 3, 5] * 2 and built == [1]


class Session:
    def __init__(self, log):
        self.log, self.is_open = log, False

    async def __aenter__(self):
        self.is_open = True
        self.log.append("open")

    async def __aexit__(self, *error):
        await asyncio.sleep(0)
        self.log.append("close")

    def __len__(self):
        return 3

    async def __call__(self, x):
        return x if self.is_open else None

    __getitem__ = __call__


@pytest.mark.parametrize(
    "make",
    [
        lambda log: numbers(3).map(functools.partial(Session, log), 2),
        lambda log: numbers(3).map(Session(log)),
        lambda log: rs.Dataset.from_source(Session(log), num_parallel_calls=2),
        lambda log: numbers(1).flat_map(lambda _: rs.Dataset.from_source(Session(log))),
    ],
)
def test_a_context_manager_is_open_for_each_pass(make):
    log = []
    assert list(placed(make(log).repeat(2))) == [0, 1, 2] * 2
    assert log == ["open", "close"] * 2


def test_an_error_in_building_ends_the_run():
    class Broken:
        def __init__(self):
            raise OSError("no route")

        async def __call__(self, x): ...

    with pytest.raises(OSError, match="no route"):
        list(placed(numbers(3).map(Broken, 2)))


def test_a_reused_buffer_is_copied():
    buffer = np.zeros(3)

    async def refills(x):
        await asyncio.sleep(0)
        buffer.fill(x)
        return buffer

    assert [each[0] for each in placed(numbers(20).map(refills, 4))] == list(range(20))


def test_a_coroutine_never_becomes_an_element():
    with pytest.raises(TypeError, match="only a map's function"):
        numbers(3).filter(doubled)
    for dataset in numbers(3).map(lambda x: doubled(x)), numbers(3).filter(lambda x: doubled(x)):
        with pytest.raises(TypeError, match=r"returned the coroutine doubled\(\)"):
            next(iter(placed(dataset)))
    numbers(3).map(doubled, 16_384)
    with pytest.raises(rs.errors.InvalidArgumentError, match="from 1 to 16384"):
        numbers(3).map(doubled, 16_385)


def test_an_async_generator_records_resumes_and_is_closed(in_process):
    closed = []

    async def pages(count):
        task = asyncio.current_task()
        try:
            for page in range(count):
                await asyncio.sleep(0)
                assert asyncio.current_task() is task
                rs.add_scalar("page", page)
                yield page
            raise KeyError
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    dataset = placed(rs.Dataset.from_generator(pages, args=[100]))
    with iter(dataset) as iterator:
        in_process.subscribe(iterator)
        assert items(iterator, 4) == [0, 1, 2, 3] and in_process.snapshot().scalars["page"] == 3
        state = iterator.state_dict()
    assert closed == [True]
    with iter(dataset) as iterator:
        iterator.load_state_dict(state)
        assert items(iterator) == [*range(4, 100), {"error": "KeyError"}]


async def downloads(x):
    await asyncio.sleep(0.001)
    await asyncio.sleep(0.05)  # the slow line
    return x


async def blocks(x):
    await asyncio.sleep(0.001)
    time.sleep(0.01)  # the slow line
    return x


async def listing():
    while True:
        await asyncio.sleep(0.02)  # the slow line
        yield 0


@pytest.mark.parametrize(
    ("dataset", "call", "advised"),
    [
        (numbers(10**9).map(downloads, 4), "asyncio.sleep", True),
        (numbers(10**9).map(blocks, 8), "time.sleep", False),
        (rs.Dataset.from_generator(listing), "asyncio.sleep", False),
    ],
    ids=["awaiting", "blocking", "generator"],
)
def test_the_diagnosis_names_the_line(in_process, dataset, call, advised):
    with iter(placed(dataset)) as iterator:
        in_process.subscribe(iterator)
        items(iterator, 100)
        diagnosis = in_process.diagnose()
    assert diagnosis.hotspots[0].source.endswith("# the slow line") and diagnosis.hotspots[0].call == call
    assert ("num_parallel_calls" in [each.setting for each in diagnosis.advice]) == advised
    assert ("event loop is busy" in str(diagnosis)) == (call == "time.sleep")


def test_a_stuck_call_shows_its_await(in_process):
    async def forever(x):
        await asyncio.sleep(1000 * (x == 5))

    def stack():
        return [line for stage in in_process.snapshot().stages for line in stage.stack]

    with iter(placed(numbers(9).map(forever, 4).prefetch(9))) as iterator:
        in_process.subscribe(iterator)
        next(iterator)
        assert eventually(stack)[0].startswith("forever at test_coroutines.py")
