"""Scripts that find, or start, a Ray of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest
import uv
from reporters import output_of, points, start_script

from raydata_stats.actors.cluster.start import START_COMMAND
from raydata_stats.aggregation.state_folder import read_snapshot


@pytest.fixture
def fresh_machine():
    """The environment of a user who has never run Ray. Ray's sockets need a short path."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        yield kept | {"HOME": home, "RAY_TMPDIR": home}


def test_an_embedded_ray_is_quiet_stays_on_loopback_and_saves_on_ctrl_c(fresh_machine, tmp_path):
    code = """
        import json, os
        from reporters import Loop
        before = dict(os.environ)
        stats = StatsAggregator("laptop", path=sys.argv[1] + "/state.json")
        stats.set_summary_writer(sys.argv[1] + "/logs")
        loop = Loop(stats).deliver(1, 2, 3)
        print(json.dumps([name for name in before if before[name] != os.environ.get(name)]), flush=True)
        try:
            sys.stdin.read()
        except KeyboardInterrupt:
            pass
    """
    script = start_script(code, tmp_path, env=fresh_machine)
    try:
        assert json.loads(script.stdout.readline()) == []
        family = [parent := psutil.Process(script.pid), *parent.children(recursive=True)]
        hosts = {each.laddr.ip for process in family for each in connections(process)}
        assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        assert not any("dashboard.py" in word for process in family for word in process.cmdline())
    finally:
        script.send_signal(signal.SIGINT)
    assert output_of(script) == ""
    assert read_snapshot(tmp_path / "state.json").histograms["h"].count == 3
    assert read_snapshot(tmp_path / "state.json").gaps == []
    assert points(tmp_path / "logs", "h") == [(3, 3)]

    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:  # Ray has to outlive the thread that first needed it
            stats = pool.submit(StatsAggregator, "laptop", sys.argv[1] + "/state.json").result()
        stats.set_summary_writer(sys.argv[1] + "/logs")
        stats.add_to_histogram("h", 4)
        print(stats.snapshot().histograms["h"].sum)
    """
    assert output_of(start_script(code, tmp_path, env=fresh_machine)) == "10.0"
    assert points(tmp_path / "logs", "h")[-1][1] == 4
    steps = [step for step, _ in points(tmp_path / "logs", "h")]
    assert steps == sorted(set(steps))


def connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def test_without_a_cluster_nothing_is_joined_or_started_unasked(ray_running, fresh_machine):
    code = """
        import os, ray
        print(list_aggregators(), ray.is_initialized())
        for name, value in (("TORCHELASTIC_RUN_ID", "none"), ("RAY_ADDRESS", sys.argv[1])):
            os.environ[name] = value
            try:
                StatsAggregator("train")
            except Exception as error:
                print(type(error).__name__, error)
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        listed, torchrun, absent = output_of(start_script(code, address, env=fresh_machine)).splitlines()
    assert listed == "[] False"  # although the tests' own Ray is running
    assert torchrun.startswith("FailedPreconditionError") and torchrun.endswith(START_COMMAND)
    assert absent == f"NotFoundError No Ray answers at {address}"


def test_a_cluster_that_is_joined_keeps_its_messages(same_ray):
    code = """
        import logging, threading
        import ray
        logging.getLogger("ray").setLevel(logging.WARNING)
        StatsAggregator().snapshot()
        listens = any(thread.name == "ray_listen_error_messages" for thread in threading.enumerate())
        print(logging.getLogger("ray").level == logging.WARNING, listens)
    """
    assert output_of(start_script(code, env=same_ray)).splitlines()[-1] == "True True"


def test_under_uv_run_nothing_is_uploaded_and_a_missing_cluster_is_warned_of(fresh_machine, tmp_path):
    with open(tmp_path / "data.bin", "wb") as data:
        data.truncate(600 << 20)
    (tmp_path / "train.py").write_text(
        "import ray, raydata_stats as rs\n"
        "print(list(rs.Dataset.range(3)), ray.get_runtime_context().runtime_env)\n"
    )
    command = [uv.find_uv_bin(), "run", "--offline", "--no-project", "--python", sys.executable, "train.py"]
    environment = fresh_machine | {"RAY_ADDRESS": "auto"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)
    assert done.stdout == "[0, 1, 2] {}\n", done.stderr
    assert "RAY_ADDRESS is 'auto', but no Ray cluster was found" in done.stderr


@pytest.fixture
def remove_worker(fresh_machine):
    """Runs a head without CPUs and a worker node. Like `ray start`, it leaves its address for scripts."""
    code = """
        from ray.cluster_utils import Cluster
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False)
            worker = cluster.add_node(num_cpus=1)
            print("started", flush=True)
            if sys.stdin.readline():
                cluster.remove_node(worker, allow_graceful=False)
                print("removed", flush=True)
                sys.stdin.read()
        finally:
            cluster.shutdown()
    """
    with open(f"{fresh_machine['HOME']}/ray_bootstrap_config.yaml", "w") as file:
        file.write("provider: {type: local}")  # or Ray asks the clouds' metadata addresses where it is
    env = fresh_machine | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    script = start_script(code, env=env)

    def remove_worker():
        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "removed\n"

    try:
        assert script.stdout.readline() == "started\n"
        yield remove_worker
    finally:
        script.communicate(timeout=120)


def test_an_aggregator_outlives_its_job_and_the_node_that_created_it(remove_worker, fresh_machine):
    first = """
        import ray
        assert list_aggregators() == []

        @ray.remote(num_cpus=1)
        def rank():
            StatsAggregator("shared").add_to_histogram("h", [1, 2, 3])

        ray.get(rank.remote())
    """
    second = """
        print(list_aggregators())
        snapshot = StatsAggregator("shared").snapshot()
        print(snapshot.histograms["h"].count, snapshot.gaps)
    """
    assert output_of(start_script(first, env=fresh_machine)) == ""
    remove_worker()
    under_torchrun = fresh_machine | {"TORCHELASTIC_RUN_ID": "none"}
    assert output_of(start_script(second, env=under_torchrun)).splitlines() == ["['shared']", "3 []"]
