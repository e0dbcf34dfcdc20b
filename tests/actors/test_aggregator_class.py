import subprocess
import sys

from ray import cloudpickle

from raydata_stats.actors.aggregator import Aggregator


def test_any_version_of_the_package_can_unpickle_the_actors_class():
    """Ray does so in each process that looks an aggregator up. Where that fails, no call can be made."""
    code = "import pickle, sys; sys.modules['raydata_stats'] = None\n"
    code += "print(pickle.load(sys.stdin.buffer).__name__)"
    pickled = cloudpickle.dumps(Aggregator.__ray_metadata__.modified_class)
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled).strip() == b"Aggregator"
