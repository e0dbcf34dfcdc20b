"""A replay gives the unbroken run or an error, and a cache keeps no pass with a hole in it unannounced."""

import itertools
import json
import os
import random
import signal

import pytest
import torch
from helpers import items, placed

import raydata_stats as rs
from raydata_stats.engine import history
from raydata_stats.formats.text import TextLineFormat


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(history, "_RETRY_SECONDS", (0.0, 0.0, 0.0))


class Download:
    """Fails for a number as many times as there are files named after it."""

    def __init__(self, folder):
        self.folder = folder

    def fail(self, number, times=1):
        for time in range(times):
            (self.folder / f"{number}-{time}").touch()

    def __call__(self, number):
        if number % 100 == 7:
            for path in self.folder.glob(f"{number}-*"):
                path.unlink()
                raise ConnectionError(number)
        return number


@pytest.fixture
def download(tmp_path):
    return Download(tmp_path)


def stopped(dataset, count):
    with dataset.make_one_shot_iterator(0) as iterator:
        return items(iterator, count), json.loads(json.dumps(iterator.state_dict()))


def held(delivered):
    """Numbers that can be made to fail, and that a shuffle of 500 has in its buffer."""
    return sorted(set(range(7, len(delivered) + 499, 100)) - set(delivered))


def resumed(dataset, state):
    iterator = dataset.make_initializable_iterator()
    iterator.load_state_dict(state)
    return iterator


@pytest.mark.parametrize("calls", [None, 2])
def test_a_call_that_fails_only_on_replay_is_tried_again(download, placement, calls):
    dataset = placed(rs.Dataset.range(4000).map(download, calls).shuffle(500, seed=1), placement)
    unbroken, (first, state) = list(dataset.make_one_shot_iterator(0)), stopped(dataset, 2000)
    download.fail(held(first)[0]), download.fail(held(first)[1], 2)
    assert first + list(resumed(dataset, state)) == unbroken


def test_one_that_keeps_failing_ends_the_run_with_its_error(download):
    dataset = placed(rs.Dataset.range(4000).map(download).ignore_errors().shuffle(500, seed=1))
    first, state = stopped(dataset, 2000)
    download.fail(number := held(first)[0], 9)
    iterator = resumed(dataset, state)
    for _ in range(2):
        with pytest.raises(ConnectionError, match=str(number)):
            next(iterator)


def test_an_error_after_the_saved_position_is_not_hidden(download):
    dataset = placed(rs.Dataset.range(400).map(download))
    _, state = stopped(dataset, 107)
    download.fail(107)
    assert items(resumed(dataset, state), 2) == [{"error": "ConnectionError"}, 108]


@pytest.mark.parametrize("inner", [False, True])
def test_a_call_that_failed_before_the_save_fails_again_without_being_made(download, placement, inner):
    dataset = rs.Dataset.range(4000).map(download)
    if inner:
        dataset = rs.Dataset.range(0, 4000, 50).interleave(
            lambda n: rs.Dataset.range(n, n + 50).map(download)
        )
    dataset = placed(dataset.ignore_errors().shuffle(500, seed=1), placement)
    download.fail(2107)
    unbroken = list(dataset.make_one_shot_iterator(0))
    download.fail(2107)
    first, state = stopped(dataset, 2000)
    download.fail(1907)
    assert first + list(resumed(dataset, state)) == unbroken and 2107 not in unbroken


def test_a_recovery_repeats_the_failures_and_only_those(download, stats):
    def with_pid(number):
        return download(number), os.getpid()

    download.fail(1107)
    dataset = rs.Dataset.range(3000).map(with_pid).ignore_errors().shuffle(500).prefetch(2)
    iterator = iter(placed(dataset, "actors", 50))
    stats.subscribe(iterator)
    rows = list(itertools.islice(iterator, 1000))
    download.fail(1207)
    os.kill(rows[0][1], signal.SIGKILL)
    assert sorted(number for number, _ in [*rows, *iterator]) == [n for n in range(3000) if n != 1107]
    assert stats.snapshot().runs[0].restarts == 1


@pytest.mark.parametrize("when", ["before the save", "on replay"])
def test_a_read_that_fails_once(tmp_path, monkeypatch, when):
    for file in range(3):
        (tmp_path / f"{file}.txt").write_text("".join(f"{file} {line}\n" for line in range(200)))
    dataset = placed(rs.TextLineDataset(tmp_path / "*.txt").ignore_errors().shuffle(300, seed=1))
    read, failing = TextLineFormat.read, []

    def flaky(self, file, cursor=None):
        if file.path.endswith("1.txt") and failing:
            raise failing.pop()
        return read(self, file, cursor)

    monkeypatch.setattr(TextLineFormat, "read", flaky)
    failing += [TimeoutError()] * (when == "before the save")
    unbroken = items(dataset.make_one_shot_iterator(0))
    failing += [TimeoutError()] * (when == "before the save")
    first, state = stopped(dataset, 60)
    failing += [TimeoutError()] * (when == "on replay")
    assert first + items(resumed(dataset, state)) == unbroken and not failing


@pytest.mark.parametrize(
    ("add", "name"),
    [
        (lambda numbers: numbers.filter(lambda _: random.random() < 0.5), "Filter"),
        (lambda numbers: numbers.map(lambda _: random.random()).filter(lambda x: x < 0.5), "Filter"),
        (lambda numbers: numbers.flat_map(lambda _: rs.Dataset.range(random.randrange(3))), "FlatMap"),
        (lambda numbers: numbers.map(lambda _: [0] * random.randrange(1, 4)).unbatch(), "Unbatch"),
    ],
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_random_choice_of_elements_is_named(add, name, shuffled):
    dataset = add(rs.Dataset.range(4000)).batch(2)
    dataset = placed(dataset.shuffle(100, seed=1) if shuffled else dataset)
    _, state = stopped(dataset, 600)
    with pytest.raises(rs.errors.StageDiedError, match=f"{name}.* gave other elements.*random_map"):
        next(resumed(dataset, state))


def test_a_file_that_got_shorter_is_noticed(tmp_path):
    (path := tmp_path / "lines.txt").write_text("line\n" * 1000)
    dataset = placed(rs.TextLineDataset(path).shuffle(500))
    _, state = stopped(dataset, 300)
    path.write_text("line\n" * 600)
    with pytest.raises(rs.errors.InvalidArgumentError, match=r"lines\.txt is not the same"):
        next(resumed(dataset, state))


def test_a_checkpoint_holds_only_the_failures_that_a_replay_could_reach():
    def fails(x):
        return 1 // (x % 10)

    dataset = placed(rs.Dataset.range(30_000).map(fails).ignore_errors().shuffle(50).repeat(), chunk=100)
    _, state = stopped(dataset, 50_000)
    assert 0 < len(state["failures"]) < 200
    assert len(items(resumed(dataset, state), 5)) == 5


@pytest.mark.parametrize("in_file", [False, True])
def test_a_pass_with_an_error_is_not_cached(download, placement, tmp_path, in_file):
    dataset = placed(
        rs.Dataset.range(200).map(download).cache(tmp_path / "cache" if in_file else ""), placement
    )
    download.fail(107)
    with pytest.warns(UserWarning, match="did not keep this pass, since 1 error came"):
        assert {"error": "ConnectionError"} in items(iter(dataset))
    assert list(dataset) == list(range(200))
    download.fail(107)
    assert list(dataset) == list(range(200))


def test_a_cache_after_ignore_errors_says_how_many_it_lacks_and_is_refilled_alike(download):
    def build():
        return placed(rs.Dataset.range(300).map(download).ignore_errors().cache())

    download.fail(7), download.fail(107)
    with pytest.warns(UserWarning, match="dropped 2 errors"):
        kept = list(dataset := build())
    iterator = iter(dataset)
    first, state = items(iterator, 150), iterator.state_dict()
    download.fail(207)
    assert first + list(resumed(build(), state)) == kept == [n for n in range(300) if n not in (7, 107)]


@pytest.mark.parametrize("placements", [("actors", "local"), ("local", "actors")])
def test_another_kind_of_block_is_not_taken_for_a_change(ray_running, placements):
    dataset = rs.Dataset.range(200).map(abs).batch(2).shuffle(20, 1)
    first, state = stopped(placed(dataset, placements[0], 3), 30)
    assert first + items(resumed(placed(dataset, placements[1]), state)) == stopped(placed(dataset), None)[0]


@pytest.mark.filterwarnings("ignore:Lists of tensors")
def test_nor_is_a_warning_that_comes_at_other_places():
    numbers = rs.Dataset.range(200)
    pairs = rs.Dataset.zip(numbers, numbers.map(lambda _: [torch.zeros(1)]))
    dataset = pairs.batch(2).map(lambda number, _: number).shuffle(20, 1)
    first, state = stopped(placed(dataset, chunk=3), 30)
    assert first + items(resumed(placed(dataset), state)) == stopped(placed(dataset), None)[0]
