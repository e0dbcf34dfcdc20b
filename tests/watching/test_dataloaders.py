"""What is said of DataLoaders as people use them, and that watching them changes nothing."""

import copy
import pickle
import queue
import re
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import raydata_stats as rs

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def stats():
    return rs.StatsAggregator(in_process=True)


class Rows:
    def __init__(self, count, seconds=0.0, hangs_at=None):
        self.count, self.seconds, self.hangs_at = count, seconds, hangs_at

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.hangs_at:
            threading.Event().wait()
        time.sleep(self.seconds)
        return index


def train(loader, step):
    for _ in loader:
        time.sleep(step)


def test_a_slow_sampler_is_named_and_bounds_the_gain(stats):
    def batches():
        for index in range(25):
            time.sleep(0.03)
            yield [index]

    train(stats.watch(DataLoader(Rows(25, 0.016), batch_sampler=batches())), 0.005)
    diagnosis = stats.diagnose()
    assert diagnosis.bottleneck == "Sampler(generator)" and diagnosis.hotspots[0].function == "batches"
    assert [each.predicted_speedup for each in diagnosis.advice] == [pytest.approx(1.4, abs=0.2)]


def test_workers_without_a_shard_are_named_and_no_more_are_advised(stats):
    class OneShard(IterableDataset):
        def __iter__(self):
            return map(Rows(20, 0.03).__getitem__, range(20 * (get_worker_info().id == 0)))

    train(stats.watch(DataLoader(OneShard(), num_workers=4)), 0.002)
    diagnosis = stats.diagnose()
    assert "3 of 4 workers produced nothing" in str(diagnosis) and diagnosis.bottleneck == "Fetch(OneShard)"
    assert [(each.setting, each.value) for each in diagnosis.advice] == [("shards", 4)]


def test_batches_taken_at_once_need_a_larger_prefetch(stats):
    for step, _ in enumerate(stats.watch(DataLoader(Rows(128, 0.016), num_workers=2)), 1):
        time.sleep(0.34 * (step % 32 == 0))
    advice = stats.diagnose().advice
    assert (advice[0].setting, advice[0].value) == ("prefetch_factor", 16)
    assert "persistent_workers" not in [each.setting for each in advice]


def test_workers_that_start_for_each_epoch_should_last(stats):
    loader = stats.watch(DataLoader(Rows(4), num_workers=2, worker_init_fn=lambda _: time.sleep(0.1)))
    for _ in range(4):
        train(loader, 0.01)
    assert stats.diagnose().advice[0].setting == "persistent_workers"


def test_the_last_fetches_of_persistent_workers_count(stats):
    loader = stats.watch(DataLoader(Rows(16), 4, num_workers=2, persistent_workers=True))
    for epoch in range(1, 4):
        list(loader)
        assert [stage.elements_out for stage in stats.snapshot().stages] == [16 * epoch, 4 * epoch]


def test_the_line_of_a_worker_that_hangs_outlasts_the_timeout(stats):
    with pytest.raises(RuntimeError, match="timed out"):
        list(stats.watch(DataLoader(Rows(9, hangs_at=6), num_workers=1, timeout=1.2)))
    diagnosis = stats.diagnose()
    assert diagnosis.bottleneck == "Fetch(Rows)" and diagnosis.stack[0].startswith("Rows.__getitem__ at")


def test_the_line_that_takes_most_of_a_step_is_named(stats):
    def prepare():
        time.sleep(0.04)

    for _ in stats.watch(DataLoader(Rows(25))):
        prepare()
        time.sleep(0.002)
    diagnosis = stats.diagnose()
    assert not diagnosis.input_bound and diagnosis.step_hotspots[0].function == "prepare"
    assert "prepare at test_dataloaders.py" in str(diagnosis)


def through_a_queue(loader):
    handed = queue.Queue(100)

    def feed():
        for batch in loader:
            handed.put(batch)
        handed.put(None)

    threading.Thread(target=feed).start()
    while (batch := handed.get()) is not None:
        yield batch


def through_futures(loader):
    iterator = iter(loader)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, iterator, None)
        while (batch := future.result()) is not None:
            future = pool.submit(next, iterator, None)
            yield batch


def through_a_thread_each(loader):
    iterator = iter(loader)
    batches = [next(iterator)]
    while (batch := batches.pop()) is not None:
        (thread := threading.Thread(target=lambda: batches.append(next(iterator, None)))).start()
        yield batch
        thread.join()


def through_an_event(loader):
    handed, has_come = {}, threading.Event()

    def feed():
        for number, batch in enumerate(loader):
            handed[number] = batch
            has_come.set()

    threading.Thread(target=feed).start()
    for number in range(len(loader)):
        while number not in handed:
            has_come.wait()
            has_come.clear()
        yield handed.pop(number)


def through_a_polled_list(loader):
    handed = []

    def feed():
        for batch in loader:
            while len(handed) > 3:
                time.sleep(0.001)
            handed.append(batch)
        handed.append(None)

    threading.Thread(target=feed).start()
    while True:
        if not handed:
            time.sleep(0.001)
            continue
        if (batch := handed.pop(0)) is None:
            return
        yield batch


@pytest.mark.parametrize(
    "fed", [through_a_queue, through_futures, through_a_thread_each, through_an_event, through_a_polled_list]
)
@pytest.mark.parametrize(("step", "share"), [(0.05, 0.0), (0.016, 0.6)])
def test_a_thread_that_passes_batches_on_is_no_loop(stats, fed, step, share):
    train(fed(stats.watch(DataLoader(Rows(25, 0.04)))), step)
    diagnosis = stats.diagnose()
    assert diagnosis.waiting_share == pytest.approx(share, abs=0.14) and diagnosis.input_bound == bool(share)


def test_a_thread_may_pass_on_the_epochs_of_our_own_pipeline(stats):
    options = rs.Options()
    options.placement, options.experimental_stats.aggregator = "local", stats
    dataset = rs.Dataset.range(12).map(lambda x: time.sleep(0.03) or x).with_options(options)
    for _ in range(2):
        train(through_a_queue(dataset), 0.05)
    assert not stats.diagnose().input_bound


def test_threads_that_take_turns_to_feed_count_the_time_once(stats):
    iterator = iter(stats.watch(DataLoader(Rows(24, 0.03))))
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        train((pool.submit(next, iterator).result() for pool in [first, second] * 12), 0.01)
    assert stats.diagnose().waiting_share == pytest.approx(0.75, abs=0.14)


def test_a_feeding_threads_first_batch_is_start_up(stats):
    loader = (time.sleep(0.02 if batch else 1) or batch for batch in range(30))
    train(through_a_queue(stats.watch(loader)), 0.04)
    assert not stats.diagnose().input_bound


def test_what_a_thread_loads_during_a_checkpoint_is_no_step(stats):
    for number, _ in enumerate(through_a_queue(stats.watch(DataLoader(Rows(50, 0.03))))):
        time.sleep(0.5 if number == 12 else 0.008)
    assert stats.diagnose().waiting_share == pytest.approx(0.6, abs=0.14)  # 0.4 with the checkpoint


def test_a_thread_that_loads_only_when_asked_hides_nothing(stats):
    iterator = iter(stats.watch(DataLoader(Rows(25, 0.03))))
    with ThreadPoolExecutor(1) as pool:
        train(iter(lambda: pool.submit(next, iterator, None).result() is None, True), 0.02)
    assert stats.diagnose().advice[0].predicted_speedup == pytest.approx(2.5, rel=0.25)


def test_a_loop_on_a_thread_that_reports_through_a_queue_is_a_loop(stats):
    losses = queue.Queue()

    def run():
        for batch in stats.watch(DataLoader(Rows(20, 0.03))):
            time.sleep(0.01)
            losses.put(batch)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert stats.diagnose().waiting_share == pytest.approx(0.75, abs=0.14)


def test_a_thread_that_drains_a_loader_feeds_nobody(stats):
    (thread := threading.Thread(target=lambda: list(stats.watch(DataLoader(Rows(20, 0.02)))))).start()
    time.sleep(0.5)
    thread.join()
    assert stats.diagnose().waiting_share > 0.9


def test_the_iterator_is_the_loaders_own_to_the_script(stats):
    iterator = iter(stats.watch(DataLoader(Rows(6))))
    assert isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter) and len(iterator) == 6
    iterator._sampler_iter = iter([[4], [5]])  # as scripts do to resume
    assert [int(batch) for batch in iterator] == [4, 5]
    next(numbers := iter(stats.watch([1, 2, 3])))
    assert list(copy.copy(numbers)) == list(pickle.loads(pickle.dumps(numbers))) == list(numbers) == [2, 3]


ENTRANCES = re.compile(
    "iterate|timed|start|get_iterator|next_index|sample|fetch|collate|_sharing|_rs_drop|__(next|del|iter)__"
)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failure_at_any_call_of_the_measuring_only_warns(workers):
    """The functions that stand between the script and its loader are entered, and all they call fails."""

    def epochs(fails_at):
        stats, calls = rs.StatsAggregator(in_process=True), {}
        loader = stats.watch(DataLoader(Rows(4), 2, num_workers=workers))

        def trace(frame, event, _):
            code, module = frame.f_code, frame.f_globals.get("__name__", "")
            is_plain = not ENTRANCES.fullmatch(code.co_name) and not code.co_flags & 0x20  # not a generator
            if module.startswith("raydata_stats.") and is_plain and "fork" not in code.co_name:
                calls[place := (code, frame.f_back.f_code, frame.f_back.f_lineno)] = None
                if place == fails_at:
                    raise MemoryError("planted")

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sys.settrace(trace)
            try:
                batches = [batch.tolist() for _ in range(2) for batch in loader]
                next(iter(loader))
            finally:
                sys.settrace(None)
            str(stats.diagnose())
        assert batches == [[0, 1], [2, 3]] * 2, fails_at
        assert sum("stopped measuring" in str(each.message) for each in caught) <= 1, fails_at
        return calls, any("planted" in str(each.message) for each in caught)

    calls = list(epochs(None)[0])
    if workers:  # only the calls that differ, since each pass starts a process
        calls = [place for place in calls if "Workers" in place[0].co_qualname + place[1].co_qualname]
    assert sum(epochs(place)[1] for place in calls) > len(calls) / 2
    train((stats := rs.StatsAggregator(in_process=True)).watch(range(10)), 0.01)
    assert stats.diagnose().wall_time["stepping"] > 0.05  # later loaders are measured as usual
