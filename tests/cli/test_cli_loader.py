"""`raydata-stats run` on scripts whose batches come from a plain function."""

import json
import subprocess
import sys

import pytest

DATA = """
import time

class Shards:
    def next_batch(self, size=3):
        time.sleep(0.02)
        return size
"""
TRAIN = """
import inspect, sys, time
from data import Shards

def get_batch(split, *, size=2):
    time.sleep(0.02)
    return size

def main():
    size = 4
    def nested():
        time.sleep(0.02)
        return size
    def batches():
        while True:
            time.sleep(0.02)
            yield 5
    calls = {"get_batch": lambda: get_batch("train"), "Shards.next_batch": Shards().next_batch}
    call = (calls | {"nested": nested, "batches": batches().__next__})[sys.argv[1]]
    total, times = 0, []
    for step in range(30):
        total += call()
        times.append(time.perf_counter())
        time.sleep(0.01)
        times.append(time.perf_counter())
    stepped = sum(times[3::2]) - sum(times[2::2])
    print(1 - stepped / (times[-1] - times[1]), file=open("share", "w"), flush=True)
    print(total, inspect.signature(get_batch), sys.gettrace())

main()
"""


def run(folder, *words):
    (folder / "train.py").write_text(TRAIN)
    (folder / "data.py").write_text(DATA)
    command = [sys.executable, "-m", "raydata_stats.cli", "run", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "total"), [("get_batch", 60), ("data:Shards.next_batch", 90), ("nested", 120), ("batches", 150)]
)
def test_the_calls_of_a_function_are_waiting(tmp_path, name, total):
    function = name.rpartition(":")[2]
    done = run(tmp_path, "--json", "--loader", name, "train.py", function)
    assert done.stdout == f"{total} (split, *, size=2) None\n", done.stderr
    diagnosis = json.loads(done.stderr)
    assert diagnosis["waiting_share"] == pytest.approx(float((tmp_path / "share").read_text()), abs=0.1)
    assert diagnosis["loops"][0]["delivered"] == 30
    assert (diagnosis["hotspots"][0]["function"], diagnosis["hotspots"][0]["source"]) == (
        function,
        "time.sleep(0.02)",
    )


def test_without_a_loader_the_scripts_lines_and_the_option_are_shown(tmp_path):
    first, *lines, last = run(tmp_path, "train.py", "get_batch").stderr.splitlines()
    assert first.startswith("No data") and "get_batch at train.py:6" in "".join(lines) and "--loader" in last
    assert "never called get_data" in run(tmp_path, "--loader", "get_data", "train.py", "nested").stderr
    assert run(tmp_path, "--loader", "a b", "train.py").returncode == 2
