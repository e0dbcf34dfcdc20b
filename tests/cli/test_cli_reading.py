"""The commands that read an aggregator, on a real run."""

import html
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.compat.proto.summary_pb2 import Summary

import raydata_stats as rs

COMMAND = [sys.executable, "-m", "raydata_stats.cli"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
NAME = "cli-digits"

pytestmark = pytest.mark.usefixtures("finished")


def test_list_and_delete(cli):
    rs.StatsAggregator("cli-spare")
    assert {NAME, "cli-spare"} <= set(cli("list").stdout.splitlines())
    assert cli("delete", "cli-spare").stdout == ""
    assert "cli-spare" not in cli("list").stdout.splitlines()


@pytest.mark.parametrize("command", ["summary", "diagnose", "top", "report", "serve", "delete"])
def test_a_wrong_name_lists_the_right_ones_and_creates_nothing(cli, command):
    result = cli(command, "cli-digit", code=1)
    assert NAME in result.stderr and result.stdout == ""
    assert "cli-digit" not in rs.list_aggregators()


def test_a_wrong_tag_or_rank_lists_the_right_ones(cli):
    assert "'train'" in cli("diagnose", NAME, "--tag", "trian", code=1).stderr
    assert "Its ranks: 0." in cli("summary", NAME, "--rank", 3, code=1).stderr


def test_summary_as_a_table_as_json_and_as_bytes(cli, finished, tmp_path):
    rows = [line.split()[:2] for line in cli("summary", NAME).stdout.splitlines()]
    assert ["train_wait", "40"] in rows and ["train_Filter::dropped_elements", "80"] in rows
    summary = json.loads(cli("summary", NAME, "--tag", "train", "--json").stdout)
    assert summary["histograms"]["train_wait"]["count"] == 40
    assert summary["scalars"]["train_Filter::filtered_elements"] == 40
    cli("summary", NAME, "-o", tmp_path / "summary.pb")
    written = (tmp_path / "summary.pb").read_bytes()
    assert written == finished[0].get_summary() == cli("summary", NAME, "-o", "-").stdout_bytes
    assert "train_wait" in {value.tag for value in Summary.FromString(written).value}


def test_diagnose_starts_with_the_answer(cli):
    first, _, second, *_ = cli("diagnose", NAME, "--tag", "train").stdout.splitlines()
    assert first.startswith("Input bound: ") and second.startswith(
        "Slowest stage: Map(fetch) at conftest.py:"
    )
    diagnosis = json.loads(cli("diagnose", NAME, "--json").stdout)
    assert diagnosis["input_bound"] and diagnosis["bottleneck"] == "Map(fetch)"
    assert diagnosis["advice"][0]["setting"] == "num_parallel_calls"


@pytest.mark.parametrize("command", ["summary", "diagnose", "top"])
def test_piped_output_is_plain_and_names_stay_text(cli, command):
    text = cli(command, NAME).stdout
    assert "\x1b" not in text and r"</script>[bold]\x1b[2J" in text


def test_top_redraws_in_a_terminal(cli):
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80", "LINES": "50"}
    text = cli("top", NAME, "-n", 2, "--interval", 0.01, env=terminal).stdout
    assert text.count("Input bound:") >= 2 and "\x1b[" in text and "\x1b[2J" not in text


def test_a_narrow_terminal_gets_fewer_columns_and_a_pipe_all(cli):
    def header(**environment):
        text = cli("diagnose", NAME, "--tag", "train", env={"COLUMNS": "80", **environment}).stdout
        return next(line for line in text.splitlines() if line.startswith("Stage"))

    narrow = header(FORCE_COLOR="1", TERM="xterm")
    assert len(narrow) <= 80 and narrow.endswith("Hand-off")
    assert "p95" in header() and "p95" not in narrow


def test_top_names_a_stage_while_it_is_stuck(cli):
    release, stats, options = threading.Event(), rs.StatsAggregator("cli-stuck"), rs.Options()
    options.placement, options.experimental_stats.aggregator = "local", stats

    def hang(number):
        return release.wait(60)

    loop = threading.Thread(target=list, args=[rs.Dataset.range(1).map(hang).with_options(options)])
    loop.start()
    try:
        frames = (cli("top", "cli-stuck", "-n", 2, "--interval", 0.2).stdout for _ in range(200))
        assert "1 of 1 running" in next(frame for frame in frames if "Stuck: Map(hang)" in frame)
    finally:
        release.set()
        loop.join()
        stats.delete()


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")
def test_the_report_in_a_browser(cli, tmp_path, odd_tag):
    cli("report", NAME, "-o", report := tmp_path / "run.html")
    flags = ["--headless", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [CHROMIUM, *flags, "--dump-dom", report.as_uri()]
    page = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    texts = {html.unescape(text) for text in re.findall(">([^<]+)<", page)}
    assert {"Map(fetch)", "train_wait", "Rank 0", odd_tag.replace("\x1b", r"\x1b")} <= texts
    assert {"Throughput", "Buffer fill", "Latency"} <= set(re.findall('<svg [^>]*aria-label="(.*?)"', page))
    assert "<h2>Input bound: " in page and "<script" not in page


def test_a_file_that_cannot_be_written_is_one_message(cli, tmp_path):
    assert "missing" in cli("report", NAME, "-o", tmp_path / "missing" / "report.html", code=1).stderr


def test_serve_gives_metrics_on_loopback_until_interrupted(finished, odd_tag):
    with subprocess.Popen(
        [*COMMAND, "serve", finished[1], "--port", "0"],
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
                families = list(text_string_to_metric_families(response.read().decode()))
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()
    samples = [sample for family in families for sample in family.samples]
    delivered = {s.labels["tag"]: s.value for s in samples if s.name.endswith("delivered_elements_total")}
    assert delivered == {"train": 40, odd_tag: 3}


def test_serve_names_a_port_that_is_taken(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in cli("serve", NAME, "--port", port, code=1).stderr


@pytest.fixture
def without_ray(tmp_path):
    """Runs a command whose only Ray address is a port at which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = os.environ | {"RAY_ADDRESS": f"127.0.0.1:{closed.getsockname()[1]}"}
        options = {"env": environment, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 120}
        yield lambda *arguments: subprocess.run([*COMMAND, *arguments], **options)


def test_saved_state_is_read_without_ray(cli, finished, without_ray, tmp_path):
    shutil.copy(finished[1], tmp_path / "copy.json")
    done = without_ray("diagnose", "copy.json")
    assert (done.returncode, done.stdout, done.stderr) == (0, cli("diagnose", NAME).stdout, "")


def test_reading_never_starts_ray(without_ray):
    done = without_ray("summary", NAME)
    assert done.returncode == 1 and done.stderr.startswith("Error: No Ray answers at 127.0.0.1:")


def test_another_process_joins_by_address(cli):
    import ray

    address = ray.get_runtime_context().gcs_address
    done = subprocess.run([*COMMAND, "summary", NAME, "--address", address], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, cli("summary", NAME).stdout, "")


def test_a_missing_or_foreign_file_is_one_message(cli, tmp_path):
    assert "No aggregator has saved" in cli("diagnose", tmp_path / "none.json", code=1).stderr
    (tmp_path / "other.json").write_text("[1, 2]")
    assert "is not an aggregator's state" in cli("diagnose", tmp_path / "other.json", code=1).stderr
