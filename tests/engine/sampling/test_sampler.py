"""Sampling a loop's thread, and telling the user's code from a library's."""

import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from helpers import eventually, placed

import raydata_stats as rs
from raydata_stats.engine.sampling import attribution, sampler


@contextmanager
def followed():
    samples = []
    sampler.follow(threading.get_ident(), lambda *sample: samples.append(sample))
    try:
        yield samples
    finally:
        sampler.unfollow(threading.get_ident())


def wait_for_queue(samples, count=4):
    while len(samples) < count:
        with suppress(queue.Empty):
            queue.Queue().get(timeout=0.1)


def test_a_followed_thread_is_sampled_at_the_users_line_with_its_call():
    with followed() as samples:
        wait_for_queue(samples)
    seen = {(line.function, line.call, running) for _, line, _, running in samples}
    assert ("wait_for_queue", "Queue.get", False) in seen
    assert all(0 < seconds < now <= time.perf_counter() for now, _, seconds, _ in samples)


def test_a_stages_work_is_not_the_loops():
    def load(x):
        time.sleep(0.05)

    with followed() as samples:
        list(placed(rs.Dataset.range(10).map(load)))
    assert "load" not in {line.function for _, line, _, _ in samples}


def test_more_passes_from_one_line_do_not_shorten_the_period(monkeypatch):
    ages = []
    for _ in range(2):
        monkeypatch.setattr(sampler, "_worked", 50.0)
        with followed():
            (profile := sampler.Profile()).start()
            profile.stop()
            ages.append(sampler._worked)
    assert ages[0] < 50 <= ages[1]


def test_a_thread_that_has_ended_is_dropped():
    (thread := threading.Thread(target=lambda: sampler.follow(threading.get_ident(), print))).start()
    thread.join()
    eventually(lambda: thread.ident not in sampler._followed)


def test_sampling_needs_no_pread(monkeypatch):
    monkeypatch.delattr(os, "pread")
    with followed() as samples:
        wait_for_queue(samples)
    assert None in {running for *_, running in samples}


def test_a_subscript_may_wait():
    class Slow(dict):
        __missing__ = staticmethod(time.sleep)

    with followed() as samples:
        while len(samples) < 4:
            Slow()[0.1]
    assert False in {running for *_, running in samples}


def test_the_users_stack_ends_where_the_process_began():
    def inner(results):
        results.put(attribution.users_stack())

    inner(here := queue.Queue())
    assert [function for _, function, _ in here.get()[:2]] == ["inner", sys._getframe().f_code.co_name]
    fork = multiprocessing.get_context("fork")
    (child := fork.Process(target=inner, args=(there := fork.SimpleQueue(),))).start()
    child.join()
    assert there.get() == ((__file__, "inner", inner.__code__.co_firstlineno + 1),)


PROJECT = {
    "__init__.py": "",
    "decoding.py": "import queue\ndef decode():\n    try:\n        queue.Queue().get(timeout=0.02)\n"
    "    except queue.Empty:\n        pass\n",
    "data.py": "from project.decoding import decode\ndef load(x):\n    return decode()\n",
    "train.py": """
import raydata_stats as rs
from project import data
def main(function):
    options = rs.Options()
    options.placement, stats = "local", rs.StatsAggregator(in_process=True)
    stats.subscribe(iterator := iter(rs.Dataset.range(30).map(function).with_options(options)))
    list(iterator)
    first = stats.diagnose().hotspots[0]
    print(first.location, first.call)
if __name__ == "__main__":
    main(lambda x: data.load(x))
""",
}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["-m", "project.train"], "decoding.py:4 Queue.get"),
        (["-c", "from project import data, train; train.main(data.load)"], "decoding.py:4 Queue.get"),
        (
            ["-c", "from project import data, train; train.main(lambda x: data.load(x))"],
            "<string>:1 project.load",
        ),
    ],
    ids=["has the script", "has the function", "is a library"],
)
def test_an_installed_project_is_the_users_code(tmp_path, command, expected):
    (package := tmp_path / "site-packages" / "project").mkdir(parents=True)
    for name, text in PROJECT.items():
        (package / name).write_text(text)
    paths = os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")])
    output = subprocess.check_output([sys.executable, *command], env=os.environ | {"PYTHONPATH": paths})
    assert output.decode().strip() == expected
