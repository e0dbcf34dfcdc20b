"""Daemon threads that are used again. An executor's threads would keep the interpreter from exiting."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_Jobs = SimpleQueue[tuple[Callable[[], None], threading.Event]]
_idle: list[_Jobs] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(job: Callable[[], None]) -> threading.Event:
    """Runs `job` on an idle thread if there is one. Returns an event that is set at its end.

    Each new thread would get a malloc arena of its own, and leave some chunks' worth of memory in it.
    """
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_run_jobs, args=(jobs,), name="raydata_stats-socket", daemon=True).start()
    jobs.put((job, ended := threading.Event()))
    return ended


def _run_jobs(jobs: _Jobs) -> None:
    while True:
        job, ended = jobs.get()
        job()
        del job
        _idle.append(jobs)
        ended.set()
