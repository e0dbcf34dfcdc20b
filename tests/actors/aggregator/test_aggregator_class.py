import subprocess
import sys

import pytest
from ray import cloudpickle

import raydata_stats as rs
from raydata_stats.actors.aggregator.actor import Aggregator


def test_any_version_of_the_package_can_unpickle_the_actors_class():
    """Ray does so in each process that looks an aggregator up. Where that fails, no call can be made."""
    code = "import pickle, sys; sys.modules['raydata_stats'] = None\n"
    code += "print(pickle.load(sys.stdin.buffer).__name__)"
    pickled = cloudpickle.dumps(Aggregator.__ray_metadata__.modified_class)
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled).strip() == b"Aggregator"


FIRST_RELEASE = """
import os, ray, gone

@ray.remote(num_cpus=0, runtime_env={"env_vars": {"PYTHONPATH": os.getcwd()}})
class Aggregator:
    def call(self, *arguments):
        return (gone.PROTOCOL,)

    storage_call = call

ray.init()
ray.get(Aggregator.options(name="old", namespace="raydata_stats", lifetime="detached").remote().call.remote())
"""


def test_an_aggregator_whose_class_names_a_module_that_is_gone_is_to_be_deleted(same_ray, tmp_path):
    (tmp_path / "gone.py").write_text("PROTOCOL = 1")
    on_loopback = same_ray | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run([sys.executable, "-c", FIRST_RELEASE], cwd=tmp_path, env=on_loopback, check=True)
    with pytest.raises(rs.errors.FailedPreconditionError, match=r"another version.*raydata-stats delete old"):
        rs.StatsAggregator("old")
    subprocess.run([sys.executable, "-m", "raydata_stats.cli", "delete", "old"], env=same_ray, check=True)
    assert "old" not in rs.list_aggregators()
