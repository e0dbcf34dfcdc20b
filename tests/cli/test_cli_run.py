"""`raydata-stats run` and `compare`."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner
from constructed import HOSTILE, hostile_snapshot
from helpers import placed

import raydata_stats as rs
from raydata_stats.cli import main
from raydata_stats.diagnosis.comparison import compared
from raydata_stats.diagnosis.job import Job
from raydata_stats.report.html.comparison import render_comparison

RUN = [sys.executable, "-m", "raydata_stats.cli", "run"]
TRAIN = """
import os, subprocess, sys, time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.tensor([index, torch.rand(1)])

if __name__ == "__main__":
    os.environ.setdefault("RANK", "0"), os.environ.setdefault("WORLD_SIZE", "2")
    if sys.argv[1:] == ["-o", "two words"]:
        quiet = subprocess.DEVNULL
        other = subprocess.Popen([sys.executable, __file__], env=os.environ | {"RANK": "1"}, stdout=quiet)
    torch.manual_seed(0)
    for epoch in range(2):
        print(sys.argv, sys.path[0], list(torch.utils.data.DataLoader(Slow(), 4, True, num_workers=1)))
    sys.exit(other.wait() + 7 if sys.argv[1:] else 0)
"""


def test_a_script_runs_as_it_is_and_its_ranks_are_diagnosed(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in ["init"], ["commit", "--allow-empty", "-m", "x"]:
        subprocess.run([*git, *arguments], cwd=tmp_path, check=True, capture_output=True)
    plain, measured = (
        subprocess.run(
            [*command, "train.py", "-o", "two words"], cwd=tmp_path, capture_output=True, text=True
        )
        for command in ([sys.executable], [*RUN, "-o", "report.html", "--save", "saved"])
    )
    assert (measured.returncode, measured.stdout) == (7, plain.stdout), measured.stderr
    assert "over 2 ranks" in measured.stderr and "Slow.__getitem__ at train.py:8, " in measured.stderr
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()
    assert all(text in (tmp_path / "report.html").read_text() for text in ("train.py:8", commit))
    read = json.loads(CliRunner().invoke(main, ["diagnose", "--json", str(tmp_path / "saved")]).stdout)
    assert read["throughput"] > 0 and read["stages"][0]["own_seconds"] > 0.04
    assert read["hotspots"][0]["location"] == "train.py:8"
    rows = [line for line in measured.stderr.splitlines() if line.startswith("Rank ")]
    assert [row.replace("(straggler)", "").split()[2] for row in rows] == ["12", "12"]


OURS = """
import sys, time, raydata_stats as rs
options = rs.Options()
options.placement = "local"
iterator = iter(rs.Dataset.range(10**6).map(lambda x: time.sleep(0.01) or x).with_options(options))
(own := rs.StatsAggregator(in_process=True)).subscribe(iterator)
try:
    for x in iterator:
        if x == 30:
            print("running", flush=True)
except KeyboardInterrupt:
    time.sleep(1)  # a second Ctrl-C would land here
    print(own.diagnose().bottleneck)
    sys.exit(5)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_reaches_the_script_once_and_the_diagnosis_follows(tmp_path, send):
    (tmp_path / "ours.py").write_text(OURS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, "-m", "ours"], cwd=tmp_path, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "running\n"
        send(process.pid, signal.SIGINT)
        printed, diagnosis = process.communicate(timeout=60)
    assert (process.returncode, printed) == (
        5,
        "Map(<lambda>)\n",
    ) and "Slowest stage: Map(<lambda>)" in diagnosis


def test_a_script_without_loaders_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 1")
    (tmp_path / "a.py").write_text(
        "import os, sitecustomize; print(sitecustomize.MINE, flush=True); os.abort()"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*RUN, "a.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (128 + signal.SIGABRT, "1\n") and "No data" in done.stderr
    assert CliRunner().invoke(main, ["run", "no-such-script.py"]).exit_code == 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    for name, seconds, count in ("quick", 0.01, 60), ("slow", 0.05, 24), ("short", 0, 2):

        def load(x, seconds=seconds):
            time.sleep(seconds)

        stats = rs.StatsAggregator(path=folder / name, in_process=True)
        stats.subscribe(iterator := iter(placed(rs.Dataset.range(count).map(load), chunk=1)))
        list(iterator)
        stats.flush()
    return lambda *words: CliRunner().invoke(
        main, ["compare", *(str(folder / w) for w in words[:2]), *words[2:]]
    )


def test_compare_shows_what_changed(saved, tmp_path):
    done = saved("slow", "quick", "--fail-if-slower", "10%", "-o", tmp_path / "page.html")
    assert done.exit_code == 0 and done.stdout.startswith("Faster by ") and "beyond the noise" in done.stdout
    for shown in done.stdout, (tmp_path / "page.html").read_text():
        assert "Map(load)" in shown and "load at test_cli_run.py" in shown
    assert saved("slow", "slow").stdout.startswith("No clear change")


def test_the_gate_and_the_json(saved):
    done = saved("quick", "slow", "--fail-if-slower", "10%", "--json")
    (tag,) = json.loads(done.stdout)["tags"]
    assert done.exit_code == 3 and tag["slower"] > 1 and tag["beyond_noise"]
    assert tag["hotspots"][0]["after"] > 2 * tag["hotspots"][0]["before"]
    assert (
        saved("quick", "slow", "--fail-if-slower", "900%").exit_code == saved("quick", "slow").exit_code == 0
    )
    assert saved("quick", "slow", "--fail-if-slower", "0.1").exit_code == 2
    assert (
        saved("quick", "short", "--fail-if-slower", "10%").exit_code == saved("quick", "none").exit_code == 1
    )


def test_names_stay_text_in_the_page():
    page = render_comparison(compared(*[Job(hostile_snapshot()).verdicts] * 2), HOSTILE, HOSTILE)
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page


PRELUDE = """
import os, signal, sys, time, torch
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index

def loader(count, seconds, size=1):
    return DataLoader(Rows(count, seconds), size)

def steps(batches, seconds=0.005):
    for _ in batches:
        time.sleep(seconds)
"""


def measured(folder, script, *arguments, save="saved"):
    (folder / "train.py").write_text(PRELUDE + script)
    command = [*RUN, "--json", "--save", save, "train.py", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return json.loads(done.stderr[done.stderr.index("{\n") :])


def test_a_script_that_is_killed_keeps_its_count(tmp_path):
    script = """
for step, _ in enumerate(loader(400, 0.01), 1):
    if step == 76:
        os.kill(os.getpid(), signal.SIGTERM)
"""
    diagnosis = measured(tmp_path, script)
    assert diagnosis["input_bound"] and diagnosis["loops"][0]["delivered"] == 76


def test_a_subclass_that_keeps_one_iterator_counts_each_batch_once(tmp_path):
    script = """
class MultiEpochs(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, num_workers=1)
        self.iterator = super().__iter__()
    def __iter__(self):
        for _ in range(20):
            yield next(self.iterator)

train = MultiEpochs(Rows(1000, 0.02))
for epoch in range(3):
    steps(train)
"""
    diagnosis = measured(tmp_path, script)
    assert [loop["delivered"] for loop in diagnosis["loops"]] == [60] and diagnosis[
        "bottleneck"
    ] == "Fetch(Rows)"


def test_loaders_that_one_line_builds_are_told_apart(tmp_path):
    script = """
steps(zip(*[iter(loader(20, seconds)) for seconds in (0.001, 0.01)]))
parts = [DataLoader(part) for part in torch.utils.data.random_split(Rows(30, 0.01), [24, 6])]
for epoch in range(2):
    for part in parts:
        steps(part)
for epoch in range(3):
    steps(loader(5, 0.01))
"""
    loops = measured(tmp_path, script)["loops"]
    assert {loop["delivered"]: len(loop["tags"]) for loop in loops} == {20: 2, 48: 1, 12: 1, 15: 1}


def test_ranks_agree_on_their_loaders_whatever_each_uses_first(tmp_path):
    script = """
def main(rank):
    if rank == 0:
        steps(loader(8, 0.04))
    train, validation = [loader(count, 0.02) for count in (30, 5)]
    if rank == 0:
        steps(validation)
    steps(train)

other = torch.multiprocessing.get_context("fork").Process(target=main, args=(1,))
os.environ.update(WORLD_SIZE="2", RANK="1")
other.start()
os.environ.update(RANK="0")
main(0)
other.join()
"""
    diagnosis = measured(tmp_path, script)
    assert sorted(loop["delivered"] for loop in diagnosis["loops"]) == [5, 8, 60]
    assert diagnosis["straggler"] is None


def test_compare_pairs_loaders_by_where_they_were_built_and_counts_samples(tmp_path):
    script = """
train = loader(144, 0.001, int(sys.argv[1]))
validation = loader(10, 0.02)
if sys.argv[1] == "12":
    steps(validation)
steps(train, 0.04)
steps(validation)
"""
    measured(tmp_path, script, "4", "--api-key", "abc", save="before")
    measured(tmp_path, "\n\n" + script, "12", "--token=abc", save="after")
    folders = [str(tmp_path / name) for name in ("before", "after")]
    done = CliRunner().invoke(main, ["compare", *folders, "--json", "--fail-if-slower", "50%"])
    train, validation = json.loads(done.stdout)["tags"]
    assert done.exit_code == 0 and train["slower"] < -0.25 and train["unit"] == "sample"
    assert train["settings"] == {"batch_size": {"before": 4, "after": 12}} and not validation["settings"]
    text = CliRunner().invoke(main, ["compare", *folders]).stdout
    assert (
        "samples a second" in text
        and "4 --api-key hidden" in text
        and "abc" not in text.replace(train["origin"]["after"]["machine"], "")
    )
