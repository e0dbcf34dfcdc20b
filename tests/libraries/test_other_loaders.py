"""`raydata-stats run` on the real tf.data, Keras, Grain, Ray Data and Hugging Face's streaming datasets."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from raydata_stats.aggregation.state_folder import read_snapshot
from raydata_stats.report.diagnosis import diagnose

SCRIPT = Path(__file__).with_name("other_loaders.py")
RUN = [sys.executable, "-m", "raydata_stats.cli", "run"]


def measured(folder, *arguments):
    """The script's own waiting shares, and the diagnosis of each loader that gave batches."""
    command = [*RUN, "--save", folder, SCRIPT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "stopped measuring" not in done.stderr, done.stderr
    tags = [run.tag for run in read_snapshot(folder).runs if run.consumer.delivered]
    return json.loads(done.stdout.splitlines()[-1]), {
        tag: diagnose(read_snapshot(folder, tag)) for tag in tags
    }


@pytest.mark.parametrize(
    ("loops", "tags"),
    [("tf_data", ["tf.data", "tf.data_2"]), ("grain_and_hugging_face", ["Grain", "HuggingFace"])],
)
def test_a_loop_gets_its_share_and_the_line_that_works_for_it(tmp_path, loops, tags):
    shares, found = measured(tmp_path, loops)
    assert sorted(found) == tags
    for tag, share in zip(tags, shares, strict=True):
        assert found[tag].waiting_share == pytest.approx(share, abs=0.05) and found[tag].input_bound
        assert (found[tag].loops[0].delivered, found[tag].hotspots[0].function) == (40, "load")


def test_ray_data_works_in_other_processes(tmp_path):
    (share,), found = measured(tmp_path, "ray_data")
    assert list(found) == ["RayData"] and found["RayData"].waiting_share == pytest.approx(share, abs=0.05)
    assert "in native code or in another process" in str(found["RayData"])


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_fit(tmp_path, backend):
    ((least, most),), found = measured(tmp_path, "fit", backend)
    assert list(found) == ["Keras"] and least - 0.05 < found["Keras"].waiting_share < most + 0.05
    assert found["Keras"].hotspots[0].function == "pairs"


def test_fit_takes_a_watched_dataset_which_run_sees_too(tmp_path):
    ((least, most), watched), found = measured(tmp_path, "fit_watched")
    assert all(least - 0.05 < share < most + 0.05 for share in (watched, found["mine"].waiting_share))


def test_steps_ends_a_fit_that_takes_several_batches_in_one_graph():
    command = [*RUN, "--steps", "14", "--json", SCRIPT, "fit_in_graph"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    diagnosis = json.loads(done.stderr[done.stderr.index("{\n") :])
    assert not done.stdout and diagnosis["loops"][0]["delivered"] == 14
    assert diagnosis["hotspots"][0]["function"] == "pairs"
