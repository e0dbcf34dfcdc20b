"""`raydata-stats run --steps` and `raydata-stats tune`, which end the script from inside its loop."""

import json
import subprocess
import sys

import psutil
import pytest

SCRIPT = """
import atexit, os, sys, time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2000
    def __getitem__(self, index):
        time.sleep(0.06)
        return index

class Unsharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(2000))

print(os.getpid(), file=open("pid", "w"), flush=True)
atexit.register(lambda: open("model", "w").close())
loader = torch.utils.data.DataLoader(globals()[sys.argv[1]](), num_workers=1)
try:
    for batch in loader:
        print("step", int(batch))
        time.sleep(0.022)
finally:
    open("model", "w").close()
"""


def ended(folder, *words):
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "raydata_stats.cli", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert not (folder / "model").exists() and not psutil.pid_exists(int((folder / "pid").read_text()))
    steps = [line for line in done.stdout.splitlines() if line.startswith("step")]
    assert steps == [f"step {number}" for number in range(len(steps))]  # and so of no trial's batch
    return len(steps), done.stdout.removeprefix("".join(f"{line}\n" for line in steps)), done.stderr


def test_steps_ends_the_script_and_nothing_after_its_loop_runs(tmp_path):
    steps, _, diagnosis = ended(
        tmp_path, "run", "--steps", "12", "--json", "--trace", "t.json", "train.py", "Rows"
    )
    assert steps == 12 and json.loads(diagnosis.removesuffix("Wrote t.json\n"))["loops"][0]["delivered"] == 12
    assert (
        sum(each["name"] == "step" for each in json.loads((tmp_path / "t.json").read_text())["traceEvents"])
        == 12
    )


def test_tune_finds_the_least_setting_that_keeps_up(tmp_path):
    _, printed, progress = ended(tmp_path, "tune", "--json", "train.py", "Rows")
    found = json.loads(printed)
    assert found["setting"]["num_workers"] in (3, 4, 6) and found["location"].endswith("train.py:17")
    assert found["rate"] > 2 * found["present_rate"] and found["rate_without_input"] == pytest.approx(
        44, rel=0.3
    )
    assert progress.count("Trial ") == len(found["trials"])


def test_tune_adds_no_workers_that_would_repeat_the_data(tmp_path):
    _, printed, _ = ended(tmp_path, "tune", "train.py", "Unsharded")
    assert "Keep num_workers=1" in printed and "Each worker would give the same data" in printed


def test_tune_says_when_it_found_no_loop(tmp_path):
    (tmp_path / "empty.py").write_text("")
    command = [sys.executable, "-m", "raydata_stats.cli", "tune", "empty.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "before its step time was known" in done.stderr
