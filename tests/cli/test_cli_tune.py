"""`raydata-stats run --steps` and `raydata-stats tune`, which end the script from inside its loop."""

import contextlib
import json
import re
import subprocess
import sys

import psutil
import pytest

from raydata_stats.diagnosis.trials import Setting, Trial, chosen, settings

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
        return map(Rows().__getitem__, torch.randperm(2000))

class Interrupted(Rows):
    def __getitem__(self, index):
        if not torch.utils.data.get_worker_info():  # as in the trial with no workers
            raise KeyboardInterrupt
        return super().__getitem__(index)

torch.multiprocessing.set_start_method("fork")
print(os.getpid(), file=open("pid", "w"), flush=True)
atexit.register(lambda: open("model", "w").close())
loader = torch.utils.data.DataLoader(globals()[sys.argv[1]](), num_workers=1)
if "mean" in sys.argv:
    mean = sum(torch.utils.data.DataLoader(range(400))) / 400
if "spawn" in sys.argv:
    loader = torch.utils.data.DataLoader(Rows())
    torch.multiprocessing.set_start_method("spawn", force=True)
try:
    for step, batch in enumerate(loader):
        print("step", step if sys.argv[1] == "Unsharded" else int(batch))
        torch.ones(1, requires_grad=True).backward()
        time.sleep(0.022)
finally:
    open("model", "w").close()
"""


def ended(folder, *words, code=0):
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "raydata_stats.cli", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stderr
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
    _, printed, progress = ended(tmp_path, "tune", "--json", "train.py", "Rows", "mean")
    found = json.loads(printed)
    best = max(trial["rate"] for trial in found["trials"])
    least = min(trial["num_workers"] for trial in found["trials"] if trial["rate"] >= 0.95 * best)
    assert found["setting"]["num_workers"] == least > 1 and found["location"].endswith("train.py:24")
    assert found["present_rate"] < 1 / 0.06 and found["rate_without_input"] < 1 / 0.02
    assert progress.count("Trial ") == len(found["trials"])


def test_tune_adds_no_workers_that_would_repeat_the_data(tmp_path):
    _, printed, progress = ended(tmp_path, "tune", "train.py", "Unsharded")
    assert set(re.findall(r"num_workers=(\d+)", progress)) == {"0", "1"}
    assert "Each worker would repeat all the data" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [(["Rows", "spawn"], "would run the script again"), (["Interrupted"], "interrupted")],
)
def test_trials_that_cannot_go_on_save_no_model(tmp_path, words, message):
    assert message in ended(tmp_path, "tune", "train.py", *words, code=1)[2]


def test_workers_that_are_slow_to_start_are_tried_once_without_lasting():
    asked, done = settings(Setting(0), 16, 40.0, 1), []
    with contextlib.suppress(StopIteration):
        while setting := asked.send(done[-1] if done else None):
            restarts = setting.num_workers and not setting.persistent_workers
            done.append(Trial(setting, 5 if restarts else min(10 + 10 * setting[0], 40), 0, 0.5 * restarts))
    assert chosen(done).setting == (3, 2, True)
    assert [each.setting.num_workers for each in done if not each.setting.persistent_workers] == [0, 1]


def test_tune_says_when_it_found_no_loop(tmp_path):
    (tmp_path / "empty.py").write_text("")
    command = [sys.executable, "-m", "raydata_stats.cli", "tune", "empty.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "before its step time was known" in done.stderr
