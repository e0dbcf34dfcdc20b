import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


class Cluster:
    """A head without CPUs, and the nodes "a" and "b" with two each. Every node has a resource of its name."""

    def __init__(self, home):
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")  # or Ray asks the clouds
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.home = home
        self.holder = self.start(HERE / "cluster_nodes.py")
        self.env["RAY_ADDRESS"] = self.holder.stdout.readline().strip()
        assert self.env["RAY_ADDRESS"], "the cluster did not start"

    def start(self, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, *arguments], env=self.env, cwd=self.home, text=True, **pipes)

    def run(self, *arguments):
        """The output of a Python process, which must succeed."""
        with self.start(*arguments) as process:
            try:
                output, _ = process.communicate(timeout=400)
            finally:
                process.kill()
        assert process.returncode == 0, output
        return output

    def run_changing(self, *arguments):
        """Runs a Python process that has nodes added and removed, by printing lines for cluster_nodes.py."""
        with self.start(*arguments) as job:
            try:
                for line in job.stdout:
                    if line.startswith(("add ", "remove ")):
                        print(line, end="", file=self.holder.stdin, flush=True)
                        assert self.holder.stdout.readline() == "done\n"
                        print(file=job.stdin, flush=True)
                assert job.wait(60) == 0
            finally:
                job.kill()


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # tmp_path is too long for a socket
        cluster = Cluster(Path(home))
        yield cluster
        cluster.holder.communicate(timeout=120)
