"""The checkpoints (format 2) and cache files (format 1) that release db7d873 saved are still read."""

import json
import shutil
import sys

import pytest
from later_pipelines import cached, checkpointed, write_tar
from release_elements import LATER_SAMPLES, fingerprint, items, placed, resumed, sample_lines
from release_inputs import write_inputs

pytestmark = pytest.mark.filterwarnings("ignore:Cache")
CHECKPOINTS = {sample["case"]: sample for sample in sample_lines("checkpoints.jsonl", LATER_SAMPLES)}
CACHES = {sample["case"]: sample for sample in sample_lines("caches.jsonl", LATER_SAMPLES)}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    write_inputs(folder)
    write_tar(folder)
    return checkpointed(folder)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints_resume_and_can_be_saved_again(cases, name):
    def load(state):
        return resumed(placed(cases[name].build()), state, trusted=name == "scan of a class")

    for each in CHECKPOINTS[name]["saved"]:
        state, taken = CHECKPOINTS[name]["shared"] | each["state"], []
        for count in 2, 5, 10_000:
            with load(state) as iterator:
                taken += items(iterator, count)
                state = json.loads(json.dumps(iterator.state_dict()))
        assert fingerprint(taken) == each["rest"], each


@pytest.mark.parametrize("name", CACHES)
def test_cache_files_are_served_and_resumed(tmp_path, name):
    sample = CACHES[name]
    if name == "class_by_value" and list(sys.version_info[:2]) != sample["python"]:
        pytest.skip("a class pickled by value holds bytecode, which only one version of Python can run")
    dataset = placed(cached()[name].cache(shutil.copy(LATER_SAMPLES / f"{name}.cache", tmp_path)))
    assert items(iter(dataset)) == sample["elements"]
    assert items(resumed(dataset, sample["state"])) == sample["elements"][sample["taken"] :]
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.cache"]
