"""What release 0.1 pickled names its modules, many of which have moved since."""

import os
import pickle
import signal
import subprocess
import sys
import uuid

import pytest
import ray
from release_elements import SAMPLES, placed
from release_surface import saved_state
from reporters import actor_pid, points

import raydata_stats as rs
from raydata_stats.aggregation.state_folder import read_snapshot
from raydata_stats.report.diagnosis import diagnose
from raydata_stats.stats import telemetry


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((SAMPLES / "objects.pickle").read_bytes())


def test_every_public_name_is_found_at_its_old_place(objects):
    assert objects["public"] == {name: getattr(rs, name) for name in objects["public"]}


def test_pickled_arguments_still_work(objects):
    parsed = rs.parse_single_example(rs.encode_example({"any": [b"a"]}), objects["features"])
    assert (parsed["fixed"].tolist(), parsed["any"].values.tolist()) == ([0, 0], [b"a"])
    assert objects["spec"] == rs.TensorSpec([None, 3], int)
    assert list(placed(rs.Dataset.range(2).with_options(objects["options"]))) == [0, 1]


def test_pickled_results_and_saved_telemetry_give_the_same_diagnosis(objects, tmp_path):
    saved = read_snapshot(saved_state(tmp_path))
    assert objects["snapshot"].runs[0].series == saved.runs[0].series != []
    for diagnosis in (objects["diagnosis"], diagnose(objects["snapshot"]), diagnose(saved)):
        assert str(diagnosis) == objects["text"]
        assert str(diagnosis.advice[0]) in objects["text"]


def test_old_names_cost_nothing_until_a_pickle_asks_for_one():
    code = """
import pickle, sys
import raydata_stats
assert not [name for name in sys.modules if name.startswith(("numpy", "raydata_stats.stats"))]
print(pickle.loads(b"craydata_stats.stats.book\\nBook\\n.").__name__, "ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "AggregatorState False\n"
    assert not hasattr(telemetry, "Absent")
    with pytest.raises(ModuleNotFoundError):
        __import__("raydata_stats.export.absent")


def test_the_released_aggregator_runs_and_restarts_on_this_code(create, tmp_path):
    sample = pickle.loads((SAMPLES / "aggregator_class.pickle").read_bytes())
    if sample["python"] != sys.version_info[:2]:
        pytest.skip("a class pickled by value holds bytecode, which only one version of Python can run")
    name, path = f"test-{uuid.uuid4().hex}", str(saved_state(tmp_path))
    released = ray.remote(**sample["options"])(pickle.loads(sample["class"]))
    released.options(name=name, namespace="raydata_stats", lifetime="detached").remote(path)
    stats = create(name, path=path)
    stats.set_summary_writer(tmp_path / "logs")
    stats.add_to_histogram("h", [1, 2])
    stats.flush(1)
    os.kill(actor_pid(stats), signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="restarted"):
        stats.snapshot()  # unlike the next call, it waits for the restart
        stats.add_to_histogram("h", 3)
        stats.flush(2)
    assert points(tmp_path / "logs", "h")[-2:] == [(1, 2), (2, 3)]
    assert stats.diagnose().bottleneck == "Map(fetch)"
    stats.reset()
    assert stats.get_summary() == b""
