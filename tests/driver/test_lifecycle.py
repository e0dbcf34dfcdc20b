"""Actors, threads and memory over an iterator's life, and how errors reach the user."""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
from helpers import eventually, items, note, notes, placed, summary

import raydata_stats as rs
from raydata_stats.actors.cluster.machines import Cluster
from raydata_stats.actors.pipeline.jobs import StageJob
from raydata_stats.actors.pipeline.pool import POOL, ActorRequest
from raydata_stats.actors.shipping.plan_serialization import DriverEnvironment, PlanSerializer
from raydata_stats.engine.data.chunk import START
from raydata_stats.engine.data.serialization import deserialize
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.running.executor import Settings
from raydata_stats.engine.streams.chunk_size import GROWTH
from raydata_stats.engine.streams.stream import StreamAborted
from raydata_stats.plan.ops import compile_inner, compile_plan


def living_actors():
    table = ray._private.state.actors()
    return {
        key
        for key, actor in table.items()
        if actor["State"] != "DEAD" and "Pipeline" in actor["ActorClassName"]
    }


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("raydata_stats")]


def with_pid(pids):
    return [*pids, os.getpid()]


@pytest.mark.parametrize(("placement", "processes"), [("actors", 4), ("fused", 2), ("local", 1)])
def test_where_stages_run(ray_running, placement, processes):
    dataset = rs.Dataset.from_generator(lambda: [[os.getpid()]]).map(with_pid).apply(rs.latency_stats("t"))
    (pids,) = placed(dataset.map(with_pid).map(with_pid, workers="consumer").map(with_pid), placement)
    assert len(set(pids)) == processes
    assert pids[-2:] == [os.getpid()] * 2


def test_a_thread_that_reads_ahead_may_start_many_others():
    wide = rs.Dataset.range(50).map(abs, 20, workers="threads").repeat(3)
    nested = rs.Dataset.range(40).interleave(rs.Dataset.from_tensors, 4, num_parallel_calls=2)
    assert list(placed(wide.prefetch(2))) == list(range(50)) * 3
    assert list(placed(nested.prefetch(2))) == list(range(40))


def test_leaving_early_twenty_times_leaves_no_more_than_once(stats):
    dataset = (
        rs.Dataset.range(9)
        .repeat()
        .map(lambda x: time.sleep(0.01), num_parallel_calls=2)
        .batch(2)
        .prefetch(2)
    )

    def leave_early():
        for _ in dataset.apply(rs.set_stats_aggregator(stats)):
            break

    leave_early()
    actors, threads = living_actors(), len(our_threads())
    for _ in range(20):
        leave_early()
    assert living_actors() <= actors
    eventually(lambda: len(our_threads()) <= threads)  # the sampler stays for a moment


def test_a_slow_consumer_bounds_what_is_read_ahead(placement, tmp_path):
    def megabyte(_):
        note(tmp_path / "made")
        return np.zeros(1 << 20, np.uint8)

    with iter(
        placed(rs.Dataset.range(1).repeat().map(megabyte).map(lambda x: x).prefetch(3), placement)
    ) as iterator:
        items_taken = len([next(iterator) for _ in range(30)])
        time.sleep(1)
        assert items_taken + 3 <= len(notes(tmp_path / "made")) < items_taken + 60


class Particular(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def picky(x):
    if x == 1:
        raise Particular(7, reason="no ones")
    return x


@pytest.mark.parametrize("calls", [None, 2])
def test_a_users_exception_arrives_as_itself_and_iteration_goes_on(placement, calls):
    iterator = iter(placed(rs.Dataset.range(3).map(picky, calls).prefetch(1), placement))
    assert next(iterator) == 0
    with pytest.raises(Particular, match=r"(?s)7: no ones.*Map\(picky\)") as caught:
        next(iterator)
    assert caught.value.code == 7
    assert placement == "local" or "in picky" in caught.value.__notes__[0]
    assert list(iterator) == [2]


@pytest.mark.parametrize("error", [StopIteration, rs.errors.OutOfRangeError])
def test_a_function_cannot_end_an_epoch_quietly(placement, error):
    def stops(x):
        if x == 1:
            raise error
        return x

    assert items(iter(placed(rs.Dataset.range(3).map(stops), placement))) == [0, {"error": "RuntimeError"}, 2]


def test_what_cannot_be_pickled_is_named(ray_running):
    lock = threading.Lock()

    def locked(x):
        with lock:
            return x

    with pytest.raises(rs.errors.InvalidArgumentError, match=r"Map\(locked\) cannot be pickled"):
        iter(rs.Dataset.range(3).map(locked).batch(2))
    with pytest.raises(rs.errors.InvalidArgumentError, match="element cannot be pickled"):
        list(rs.Dataset.range(3).map(lambda _: threading.Lock()))


def test_missing_files_are_named(tmp_path):
    with pytest.raises(rs.errors.NotFoundError, match=r"absent\.tfrecord does not exist"):
        rs.TFRecordDataset(tmp_path / "absent.tfrecord")
    with pytest.raises(rs.errors.NotFoundError, match="no file matches"):
        rs.Dataset.list_files(f"{tmp_path}/*.tfrecord")


@pytest.mark.parametrize("calls", [None, 2])
def test_a_class_that_cannot_be_built_ends_the_run_with_its_error(placement, calls):
    class Broken:
        def __init__(self):
            raise KeyError("no model")

        def __call__(self, x):
            return x

    iterator = iter(placed(rs.Dataset.range(3).map(Broken, calls).ignore_errors(), placement))
    for _ in range(2):
        with pytest.raises(KeyError, match="no model"):
            next(iterator)


def test_functions_may_refer_to_rays_objects(ray_running):
    table = ray.put({1: "one"})
    assert list(rs.Dataset.range(1, 2).map(lambda x: ray.get(table)[x], num_parallel_calls=1)) == ["one"]


def test_threads_share_an_iterator(stats):
    iterator = iter(rs.Dataset.range(20_000).apply(rs.latency_stats("t")))
    stats.subscribe(iterator)
    with ThreadPoolExecutor(4) as threads:
        parts = list(threads.map(list, [iterator] * 4))
    assert sorted(x for part in parts for x in part) == list(range(20_000))
    assert summary(stats)["t"].num == 20_000


def test_closing_from_another_thread_ends_a_wait(ray_running, tmp_path):
    iterator = iter(rs.Dataset.range(3).map(lambda _: (note(tmp_path / "began"), time.sleep(60))))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(list, iterator)
        eventually(lambda: notes(tmp_path / "began"))
        iterator.close()
        assert waiting.result(20) == []


def test_ctrl_c_loses_nothing(stats, placement, tmp_path):
    driver = os.getpid()

    def interrupts_once(x):
        if x == 20 and not notes(tmp_path / "sent"):
            note(tmp_path / "sent")
            time.sleep(0.3)
            os.kill(driver, signal.SIGINT)
            time.sleep(0.3)
        return x

    iterator = iter(placed(rs.Dataset.range(50).map(interrupts_once).apply(rs.latency_stats("t")), placement))
    stats.subscribe(iterator)
    seen = []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    assert summary(stats)["t"].num == len(seen)
    assert [*seen, *iterator] == list(range(50))
    assert summary(stats)["t"].num == 50


def test_a_collected_iterator_sends_its_last_statistics(stats):
    iterator = iter(rs.Dataset.range(9).apply(rs.latency_stats("t")))
    stats.subscribe(iterator)
    next(iterator)
    cycle = [iterator]
    cycle.append(cycle)
    del iterator, cycle
    gc.collect()
    assert stats.snapshot().runs[0].finished and summary(stats)["t"].num == 1


def test_a_dataset_is_a_picklable_printable_value(stats):
    dataset = rs.Dataset.range(-3, 0).map(abs).batch(2).apply(rs.set_stats_aggregator(stats))
    copy = pickle.loads(pickle.dumps(dataset))
    assert repr(copy) == "<Dataset Range -> Map(abs) -> Batch(2) -> SetStatsAggregator>"
    assert items(iter(copy)) == [[3, 2], [1]]


def test_a_repeated_pull_does_not_advance_and_a_stale_one_is_refused(ray_running):
    op = compile_plan(rs.Dataset.range(100)._node).op
    (actor,) = POOL.lease([ActorRequest(Cluster().near({}), "")])
    handle, start = actor.handle, (EpochContext(0, (0,), {}), START)
    handle.call(
        "load",
        DriverEnvironment.here(),
        StageJob,
        PlanSerializer().serialize(op, [op]),
        Settings(compile_inner),
        {},
        {},
    ).result()
    pulled = [
        handle.call("pull", *call).result().content
        for call in [(2, 0, start), (2, 0, start), (2, 1), (1, 0, start)]
    ]
    assert [deserialize(serialized).parts[0].rows() for serialized in pulled[:3]] == [
        [0],
        [0],
        list(range(1, 1 + GROWTH)),
    ]
    assert isinstance(pulled[3], StreamAborted)
    handle.call("stop", False).result()
    assert isinstance(handle.call("pull", 2, 2).result().content, StreamAborted)
    POOL.release([actor])


SCRIPT = """
import os, sys, time, warnings
import raydata_stats as rs

class Own(Exception):
    pass

def talks(x):
    print("printed in", os.getpid())
    warnings.warn("warned there")
    raise Own

iterator = iter(rs.Dataset.range(1).map(talks))
try:
    next(iterator)
except Own:
    print("caught")
time.sleep(100)
"""


def test_prints_reach_the_driver_and_its_death_leaves_no_actor(ray_running, tmp_path):
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "PYTHONUNBUFFERED": "1"}
    with open(tmp_path / "output", "w") as output:
        driver = subprocess.Popen(
            [sys.executable, "-c", SCRIPT], env=environment, stdout=output, stderr=output
        )
    try:
        wanted = ("caught", "printed in", "warned there")
        eventually(lambda: all(text in (tmp_path / "output").read_text() for text in wanted), 60)
    finally:
        driver.kill()
        driver.wait()
    pid = int((tmp_path / "output").read_text().split("printed in ")[1].split()[0])
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def test_an_error_that_leaves_the_loop_frees_the_iterator_and_its_dataset(placement):
    dataset = placed(rs.Dataset.range(99).map(picky), placement)
    alive = weakref.ref(dataset)
    with contextlib.suppress(Particular):
        list(dataset)
    del dataset
    gc.collect()
    assert alive() is None


def test_a_dropped_dataset_gives_up_its_resources(ray_running):
    class Model:
        def __call__(self, x):
            return x

    cores = ray.cluster_resources()["CPU"]
    for _ in range(2):
        assert list(placed(rs.Dataset.range(2).map(Model, num_cpus=cores), "fused")) == [0, 1]


def test_a_forked_process_is_told_that_it_cannot_use_ray(ray_running):
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            iter(rs.Dataset.range(3))
        finally:
            os._exit(7 if "spawn" in str(sys.exception()) else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
