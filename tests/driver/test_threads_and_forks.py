"""An iterator that other threads read or close, and one that a forked child inherits."""

import itertools
import os
import pickle
import signal
import sqlite3
import sys
import threading
from contextlib import closing

import pytest
from helpers import eventually, items, note, notes, placed, summary

import raydata_stats as rs
from raydata_stats.driver.supervisor import Supervisor


def test_a_snapshot_that_is_overtaken_by_the_end_of_the_run(stats, monkeypatch):
    stages, reading, ended = Supervisor.stages, threading.Event(), threading.Event()

    def held_up(supervisor, fresh):
        if threading.current_thread() is reader:
            reading.set()
            ended.wait(20)
        return stages(supervisor, fresh)

    snapshots = []
    reader = threading.Thread(target=lambda: snapshots.append(stats.snapshot()))
    monkeypatch.setattr(Supervisor, "stages", held_up)
    iterator = iter(placed(rs.Dataset.range(9).apply(rs.latency_stats("t"))))
    stats.subscribe(iterator)
    reader.start()
    assert reading.wait(20)
    list(iterator)
    ended.set()
    reader.join()
    assert snapshots[0].histograms["t"].count == 9
    assert stats.snapshot().runs[0].finished


def close_at(iterator, call):
    """Takes three elements. Another thread closes the iterator before call number `call` in the driver."""
    calls, closer = itertools.count(), threading.Thread(target=iterator.close)

    def pause(frame, event, _):
        in_run = frame.f_code.co_filename.endswith("run.py")
        if event in ("call", "c_return") and in_run and next(calls) == call:
            closer.start()
            eventually(lambda: iterator._run._closed)

    sys.setprofile(pause)
    try:
        return items(iterator, 3), closer
    finally:
        sys.setprofile(None)


def test_closing_from_another_thread_holds_wherever_the_loop_is(stats):
    dataset, delivered = placed(rs.Dataset.range(99).apply(rs.latency_stats("t"))), 0
    for call in itertools.count():
        iterator = iter(dataset)
        stats.subscribe(iterator)
        taken, closer = close_at(iterator, call)
        delivered += len(taken)
        if closer.ident is None:
            break
        closer.join()
        assert list(iterator) == [], call
    iterator.close()
    assert call > 30
    assert delivered - call <= summary(stats)["t"].num <= delivered  # one may be in flight at each close


@pytest.mark.parametrize(
    ("placement", "transport", "prefetch"),
    [("local", "", 0), ("local", "", 2), ("actors", "", 0), ("actors", "ray", 0), ("fused", "", 0)],
)
def test_a_generator_is_closed_on_its_own_thread(
    ray_running, tmp_path, monkeypatch, placement, transport, prefetch
):
    def rows():
        with closing(sqlite3.connect(":memory:")) as database:
            try:
                while True:
                    yield database.execute("select 1").fetchone()[0]
            finally:
                note(tmp_path / "closed", database.execute("select 'on its thread'").fetchone()[0])

    monkeypatch.setenv("RAYDATA_STATS_TRANSPORT", transport)
    dataset = rs.Dataset.from_generator(rows).map(abs)
    for _ in placed(dataset.prefetch(prefetch) if prefetch else dataset, placement):
        break
    assert eventually(lambda: notes(tmp_path / "closed"), 10) == ["on its thread"]


def in_forked_child(function, tmp_path):
    """What it returns or raises."""
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            try:
                result = function()
            except Exception as error:
                result = error
            (tmp_path / "result").write_bytes(pickle.dumps(result))
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    return pickle.loads((tmp_path / "result").read_bytes())


def test_a_forked_child_is_told_that_the_actors_are_its_parents(ray_running, tmp_path):
    iterator = iter(rs.Dataset.range(99))
    items(iterator, 3)
    error = in_forked_child(lambda: list(iterator), tmp_path)
    assert isinstance(error, rs.errors.FailedPreconditionError) and "forked" in str(error)
    assert list(iterator) == list(range(3, 99))


@pytest.mark.parametrize("threads", [False, True])
def test_a_local_iterator_goes_on_in_both_processes(tmp_path, write, threads):
    path = write("".join(f"{number:999}\n" for number in range(6000)))
    dataset = rs.TextLineDataset(path).map(int, num_parallel_calls=2 if threads else None)
    iterator = iter(placed(dataset.prefetch(2) if threads else dataset))
    items(iterator, 3)
    assert in_forked_child(lambda: list(iterator), tmp_path) == list(range(3, 6000))
    assert list(iterator) == list(range(3, 6000))
