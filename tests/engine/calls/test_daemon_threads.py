"""Threads that are used again, and waiting for them."""

import itertools
import os
import sys
import threading
import weakref

import pytest
from helpers import eventually

from raydata_stats.engine.calls import daemon_threads
from raydata_stats.engine.calls.daemon_threads import run_in_thread


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_an_idle_thread_is_used_again_and_then_ends(monkeypatch):
    monkeypatch.setattr(daemon_threads, "_idle", [])
    threads = []

    def note_thread(idle_seconds):
        threads.append(threading.current_thread())
        monkeypatch.setattr(daemon_threads, "_IDLE_SECONDS", idle_seconds)

    assert run_in_thread(lambda: note_thread(60))(10)
    assert run_in_thread(lambda: note_thread(0.01))(10)
    assert threads[0] is threads[1]
    eventually(lambda: not threads[0].is_alive())
    assert run_in_thread(lambda: None, keep=lambda: False)(10)


def test_an_idle_thread_keeps_nothing_of_its_last_call():
    class Run:
        def work(self):
            return True

    run = Run()
    join, alive = run_in_thread(run.work, run.work), weakref.ref(run)
    assert join(10)
    del run
    assert alive() is None


def interrupted_at(moment, ends_meanwhile):
    """Whether a wait had so many moments, at the last of which it was interrupted."""

    def interrupt(frame, event, function):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt
        if ends_meanwhile and event == "c_call" and function.__name__ == "acquire":
            release.set()

    release, moments, was_interrupted = threading.Event(), itertools.count(), False
    join = run_in_thread(release.wait)
    try:
        sys.setprofile(interrupt)
        join(10 if ends_meanwhile else 0.001)
        sys.setprofile(None)
    except KeyboardInterrupt:
        was_interrupted = True
    release.set()
    assert run_in_thread(lambda: join(10))(10) and join(0)  # on another thread, in case it hangs
    return was_interrupted


@pytest.mark.parametrize(("ends_meanwhile", "fewest"), [(False, 3), (True, 4)])
def test_an_interrupt_anywhere_in_a_wait_leaves_it_usable(ends_meanwhile, fewest):
    moments = next(moment for moment in itertools.count() if not interrupted_at(moment, ends_meanwhile))
    assert moments >= fewest


def test_a_forked_child_does_not_wait_for_its_parents_threads(release):
    join = run_in_thread(release.wait)
    if not (child := os.fork()):
        os._exit(0 if join(0) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert not join(0)
