"""Threads that are used again, and waiting for them."""

import os
import signal
import threading
import weakref

import pytest
from helpers import eventually

from raydata_stats.engine import daemon_threads
from raydata_stats.engine.daemon_threads import run_in_thread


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


def test_a_wait_can_be_interrupted_and_taken_up_again(release):
    join = run_in_thread(release.wait)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        join(30)
    assert not join(0) and not join(0.01)
    release.set()
    assert join(10) and join(0)


def test_a_forked_child_does_not_wait_for_its_parents_threads(release):
    join = run_in_thread(release.wait)
    if not (child := os.fork()):
        os._exit(0 if join(0) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert not join(0)
