import json
import sys

import pytest

PIPELINES = """
import os, signal, time
import raydata_stats as rs

print("loading")

def fetch(number):
    time.sleep(0.02)
    return number

def finite():
    return rs.Dataset.range(20).map(fetch)

def endless():
    return rs.Dataset.range(5).repeat().prefetch(8)

def own_aggregator():
    options = rs.Options()
    options.experimental_stats.aggregator = rs.StatsAggregator()
    return finite().with_options(options)

def interrupted():
    def interrupt(number):
        if number == 15:
            raise KeyboardInterrupt
        return number

    options = rs.Options()
    options.placement = "local"
    return finite().map(interrupt).with_options(options)

def no_files():
    return rs.TFRecordDataset("missing/*.tfrecord")

def no_dataset():
    return [1, 2]
"""


@pytest.fixture(autouse=True)
def project(ray_running, tmp_path, monkeypatch):
    (tmp_path / "cli_pipelines.py").write_text(PIPELINES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("cli_pipelines", None)


@pytest.mark.parametrize("target", ["cli_pipelines:finite", "./cli_pipelines.py:own_aggregator"])
def test_it_drains_and_diagnoses(cli, target, tmp_path):
    result = cli("profile", target, "--json", "-o", "report.html")
    assert json.loads(result.stdout)["bottleneck"] == "Map(fetch)"
    assert "loading" in result.stderr
    assert "Map(fetch)" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_limit_ends_an_endless_dataset(cli):
    lines = cli("profile", "cli_pipelines:endless", "-n", 12, "--step", 0.02).stdout.splitlines()
    assert ["Loop", "12"] in [line.split()[:2] for line in lines]
    assert "Repeat" in cli("profile", "cli_pipelines:endless", "--seconds", 0.1).stdout


def test_an_interrupted_run_is_still_diagnosed(cli):
    assert "Slowest stage: Map(fetch)" in cli("profile", "cli_pipelines:interrupted").stdout


def test_a_terminal_gets_a_progress_bar(cli):
    result = cli("profile", "cli_pipelines:finite", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert "/20" in result.stderr


@pytest.mark.parametrize(
    ("target", "code", "message"),
    [
        ("cli_pipelines", 2, "is not module:function"),
        ("cli_pipeline:finite", 2, "there is no module 'cli_pipeline'"),
        ("elsewhere/cli_pipelines.py:finite", 2, "there is no file"),
        ("cli_pipelines:finit", 2, "has no function 'finit'"),
        ("cli_pipelines:fetch", 2, "must take no arguments"),
        ("cli_pipelines:no_dataset", 2, "returned list, not a Dataset"),
        ("cli_pipelines:no_files", 1, "missing/*.tfrecord"),
    ],
)
def test_a_wrong_target_is_explained(cli, target, code, message):
    assert message in cli("profile", target, code=code).stderr
