"""The checkpoint format. Resuming itself is tested for every operator in test_central_promise.py."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import items, note, notes, placed
from model import OPERATORS, Model, build, random_recipe

import raydata_stats as rs
from raydata_stats.driver.checkpoint import VERSION

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.mark.filterwarnings("ignore:Cache")
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_stored_states_of_every_version_still_resume(version):
    samples = json.loads((SAMPLES / f"checkpoints_v{version}.json").read_text())
    assert {sample["state"]["raydata_stats_checkpoint"] for sample in samples} == {version}
    for sample in samples:
        iterator = placed(build(sample["recipe"])).make_initializable_iterator()
        iterator.load_state_dict(sample["state"])
        expected = list(Model(release=version if version < VERSION else None).run(sample["recipe"]))
        assert items(iterator) == expected[sample["taken"] :]


def test_a_version_1_cache_file_is_still_read(tmp_path):
    shutil.copy(SAMPLES / "cache_v1.tfrecord", tmp_path / "cache")
    assert items(iter(placed(rs.Dataset.range(0).cache(tmp_path / "cache")))) == [[0, 1], [2, 3], [4]]


def test_a_state_from_another_pipeline_is_refused_with_the_difference():
    state = iter(placed(rs.Dataset.range(9).batch(2))).state_dict()
    iterator = iter(placed(rs.Dataset.range(9).batch(3)))
    with pytest.raises(rs.errors.InvalidArgumentError, match=r"- Batch\(2.*\n\+ Batch\(3"):
        iterator.load_state_dict(state)
    assert items(iterator, 1) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"raydata_stats_checkpoint": VERSION + 1}, "upgrade"), ({"position": None}, "damaged")],
)
def test_a_newer_or_damaged_state_is_refused(change, message):
    iterator = iter(placed(rs.Dataset.range(9)))
    with pytest.raises(rs.errors.InvalidArgumentError, match=message):
        iterator.load_state_dict(iterator.state_dict() | change)


def test_an_unseeded_run_resumes_under_other_parallelism_and_goes_on_to_the_next_epoch(ray_running):
    def pipeline(calls, seed=None):
        return rs.Dataset.range(60).shuffle(9, seed).random_map(lambda x, rng: x + rng.random(), seed, calls)

    iterator = iter(pipeline(None))
    items(iterator, 25)
    resumed = iter(pipeline(2))
    resumed.load_state_dict(iterator.state_dict())
    assert list(resumed) == list(iterator)
    first, second = placed(pipeline(None, 1)), placed(pipeline(None, 1))
    iter(second).load_state_dict(first.make_one_shot_iterator(epoch=4).state_dict())
    assert list(second) == list(first)


def test_resuming_files_does_not_redo_the_epoch(tmp_path):
    for part in range(2):
        with rs.TFRecordWriter(tmp_path / f"{part}.tfrecord") as writer:
            for number in range(500):
                writer.write(b"%d" % (part * 500 + number))

    def pipeline(log):
        records = rs.TFRecordDataset(f"{tmp_path}/*.tfrecord")
        return iter(placed(records.map(lambda record: note(log) or int(record)).batch(10), chunk=16))

    iterator = pipeline(tmp_path / "first")
    items(iterator, 90)
    resumed = pipeline(tmp_path / "second")
    resumed.load_state_dict(iterator.state_dict())
    assert [x for batch in resumed for x in batch] == list(range(900, 1000))
    assert len(notes(tmp_path / "second")) < 300


def resumed_after(count, make):
    iterator = iter(placed(make()))
    taken, state = [next(iterator) for _ in range(count)], iterator.state_dict()
    iterator = iter(placed(make()))
    iterator.load_state_dict(state)
    return [*taken, *iterator]


def test_an_inner_shuffle_that_drew_its_own_seed_resumes():
    def make():
        return rs.Dataset.range(1).flat_map(lambda _: rs.Dataset.range(30).shuffle(30, None, False))

    assert sorted(resumed_after(9, make)) == list(range(30))


@pytest.mark.parametrize("wrap", [Path, lambda name: SimpleNamespace(name=name)])
def test_a_generator_of_objects_that_come_in_another_order_is_refused(wrap):
    orders = iter([range(40), range(40)[::-1]])
    with pytest.raises(rs.errors.StageDiedError, match="cannot be replayed"):
        resumed_after(20, lambda: rs.Dataset.from_generator(lambda: [wrap(str(x)) for x in next(orders)]))


def test_a_state_inside_a_cache_file_that_was_since_rebuilt(tmp_path):
    def make():
        (tmp_path / "cache").unlink(missing_ok=True)
        dataset = rs.Dataset.range(20).shuffle(20).cache(tmp_path / "cache")
        list(placed(dataset))
        return dataset

    assert sorted(resumed_after(7, make)) == list(range(20))


if __name__ == "__main__":  # prints the samples of the present version
    made = []
    for operator in OPERATORS:
        recipes = (random_recipe(seed, 3, operator) for seed in range(30))
        recipe = max(recipes, key=lambda recipe: min(len(list(Model().run(recipe))), 20))
        iterator = iter(placed(build(recipe), chunk=3))
        taken = len(items(iterator, 7))
        made.append(json.dumps({"recipe": recipe, "taken": taken, "state": iterator.state_dict()}))
    print("[\n" + ",\n".join(made) + "\n]")
