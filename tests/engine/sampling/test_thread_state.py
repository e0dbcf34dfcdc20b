"""Telling a thread that waits from one that runs."""

import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
from helpers import eventually

from raydata_stats.engine.measuring import meter
from raydata_stats.engine.sampling.thread_state import ThreadStates

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")


def test_threads_that_come_and_go_are_told_apart_and_leave_few_files_open():
    states, before = ThreadStates(), psutil.Process().num_fds()
    assert states.is_running(threading.get_ident())
    for at_once in 1, 1, 50:  # a new thread often gets the id of the last
        released = threading.Event()
        threads = [threading.Thread(target=released.wait) for _ in range(at_once)]
        for thread in threads:
            thread.start()
            eventually(lambda thread=thread: states.is_running(thread.ident) is False)
        released.set()
        for thread in threads:
            thread.join()
    assert psutil.Process().num_fds() < before + 50
    eventually(lambda: states.is_running(threads[-1].ident) is None)


def test_many_brief_waits_for_a_core_are_not_charged_to_a_later_sleep(monkeypatch):
    now = meter.Usage()
    monkeypatch.setattr(meter, "_thread", threading.local())
    monkeypatch.setattr(
        meter, "time", SimpleNamespace(perf_counter=lambda: now.wall, thread_time=lambda: now.cpu)
    )
    monkeypatch.setattr(meter, "runnable_seconds", lambda: now.runnable)
    for step in range(500):
        now = meter.Usage(0.0012 * step, 0.001 * step, 0.0002 * step)
        before = meter.Usage.now()
    now.wall += 0.1
    assert before.runnable > 0.099 and meter.Usage.now().runnable - before.runnable < 0.001
