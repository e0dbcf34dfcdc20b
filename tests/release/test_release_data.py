"""What release 0.1 saved is still read, and its seeded orders still come."""

import shutil
import sys

import numpy as np
import pytest
from release_elements import SAMPLES, described, fingerprint, items, placed, resumed, sample_lines
from release_inputs import write_inputs
from release_pipelines import Point, cached, checkpointed, seeded

import raydata_stats as rs

CHECKPOINTS = {sample["case"]: sample for sample in sample_lines("checkpoints.jsonl")}
ORDERS = {sample["case"]: sample["epochs"] for sample in sample_lines("seeded.jsonl")}
CACHES = {sample["case"]: sample for sample in sample_lines("caches.jsonl")}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    write_inputs(folder)
    return folder


def saved(name):
    """Each checkpoint of a case, with the fingerprint of what must follow it."""
    sample = CHECKPOINTS[name]
    return [(sample["shared"] | each["state"], each["rest"]) for each in sample["saved"]]


def halfway(name):
    return saved(name)[len(saved(name)) // 2]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints_resume(inputs, name):
    build = checkpointed(inputs)[name].build
    for state, rest in saved(name):
        assert fingerprint(items(resumed(placed(build()), state))) == rest, state


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_resumed_iterator_can_be_saved_again(inputs, name):
    build, (state, rest) = checkpointed(inputs)[name].build, halfway(name)
    with resumed(placed(build()), state) as iterator:
        taken, state = items(iterator, 2), iterator.state_dict()
    assert fingerprint(taken + items(resumed(placed(build()), state))) == rest


@pytest.mark.parametrize("placement", ["actors", "fused"])
@pytest.mark.parametrize("name", ["Parquet, batches", "shuffle of all", "map, in a fused actor"])
def test_checkpoints_resume_on_actors(inputs, name, placement):
    state, rest = halfway(name)
    assert fingerprint(items(resumed(placed(checkpointed(inputs)[name].build(), placement), state))) == rest


@pytest.mark.parametrize("name", ORDERS)
def test_seeded_orders_are_the_same(inputs, name):
    dataset = placed(seeded(inputs)[name]())
    assert [fingerprint(items(iter(dataset))) for _ in range(2)] == ORDERS[name]


def cache_copy(name, folder):
    if name == "class_by_value" and list(sys.version_info[:2]) != CACHES[name]["python"]:
        pytest.skip("a class pickled by value holds bytecode, which only one version of Python can run")
    return shutil.copy(SAMPLES / f"{name}.cache", folder)


def from_cache(name, folder):
    """The input is empty, so whatever comes is from the file."""
    return placed(rs.Dataset.range(0).cache(cache_copy(name, folder)))


@pytest.mark.parametrize("name", CACHES)
def test_cache_files_are_read(tmp_path, name):
    assert items(iter(from_cache(name, tmp_path))) == CACHES[name]["elements"]


@pytest.mark.parametrize("name", CACHES)
def test_a_checkpoint_inside_a_cache_file_resumes(tmp_path, name):
    sample = CACHES[name]
    dataset = placed(cached()[name].cache(cache_copy(name, tmp_path)))
    assert items(resumed(dataset, sample["state"])) == sample["elements"][sample["taken"] :]


def test_cached_instances_have_their_classes(tmp_path):
    assert {type(point) for point in from_cache("importable_class", tmp_path)} == {Point}
    assert next(iter(from_cache("sparse", tmp_path)))["words"].to_dense()[:2].tolist() == [b"a", b"0"]


def test_a_class_cached_by_value_is_one_class_with_its_methods(tmp_path):
    scripted = list(from_cache("class_by_value", tmp_path))
    assert len({type(each) for each in scripted}) == 1
    assert [each.doubled() for each in scripted] == list(range(0, 16, 2))


def test_descriptions_tell_types_apart():
    alike = [1, 1.0, True, np.int64(1), np.int32(1), np.array(1), np.array([1]), np.array([1], object)]
    alike += [[1], (1,), [np.int64(1)], "1", b"1", np.str_("1"), {"a": 1, "b": 1}, {"b": 1, "a": 1}]
    assert len(set(map(described, alike))) == len(alike)
