"""A pipeline that gives no element says why."""

import os
import signal
import threading
import time

import pytest
from helpers import eventually, items, note, notes, placed

import raydata_stats as rs
from raydata_stats.driver import stall


def waits_for(gate, at):
    def fetch(x):
        while x == at and not gate.exists():
            time.sleep(0.01)
        return x

    return fetch


def test_a_long_wait_is_warned_of_once_with_the_stage_and_its_place(monkeypatch, recwarn):
    def fetch(x):
        if x == 3:
            eventually(lambda: len(recwarn))
        time.sleep(0.9 * (x == 30))
        return x

    monkeypatch.setattr(stall, "WARN_SECONDS", 0.2)
    assert list(placed(rs.Dataset.range(40).map(fetch).batch(40).unbatch())) == list(range(40))
    (warning,) = recwarn
    assert f"no element for 0.2 s: Map(fetch) at {os.path.basename(__file__)}:" in str(warning.message)
    assert "options.timeout" in str(warning.message)


@pytest.mark.parametrize(("placement", "calls"), [("local", None), ("actors", None), ("fused", 2)])
def test_a_timeout_names_the_stage_and_loses_nothing(ray_running, tmp_path, placement, calls):
    dataset = rs.Dataset.range(9).map(waits_for(tmp_path / "gate", 0), calls).batch(1)
    iterator = iter(placed(dataset, placement, timeout=0.4))

    def message():
        with pytest.raises(rs.errors.DeadlineExceededError) as caught:
            next(iterator)
        return str(caught.value)

    eventually(lambda: "Map(fetch) at " in (text := message()) and "stuck" in text)
    (tmp_path / "gate").touch()
    assert [x for x in items(iterator) if x != {"error": "DeadlineExceededError"}] == [[x] for x in range(9)]


def test_a_filter_that_drops_everything_is_named():
    dataset = rs.Dataset.range(9).repeat().filter(lambda _: False).batch(2)

    def cause():
        with pytest.raises(TimeoutError) as raised:
            next(iterator)
        return str(raised.value).split(":")[1]

    with iter(placed(dataset, timeout=0.3)) as iterator:
        eventually(lambda: "Filter" in cause())


@pytest.mark.parametrize("stage", ["Shuffle", "Generator"])
def test_a_replay_is_said_to_be_one(tmp_path, stage):
    fetch = waits_for(gate := tmp_path / "gate", 5)
    if stage == "Shuffle":
        dataset = rs.Dataset.range(99).map(fetch).shuffle(50, seed=1)  # 5 is not among the first ten
    else:
        dataset = rs.Dataset.from_generator(lambda: map(fetch, range(99)))
    gate.touch()
    with iter(placed(dataset, chunk=2)) as iterator:
        items(iterator, 10)
        state = iterator.state_dict()
    gate.unlink()
    with placed(dataset, timeout=0.3).make_initializable_iterator() as iterator:
        iterator.load_state_dict(state)
        with pytest.raises(rs.errors.DeadlineExceededError, match=rf"{stage}.* is replaying"):
            next(iterator)
        gate.touch()


def test_a_frozen_actor_is_reported_as_stuck(stats, tmp_path):
    def freezes(x):
        if x == 3:
            note(tmp_path / "pid")
            signal.raise_signal(signal.SIGSTOP)  # after `os.kill` this thread could run on for a moment
        return x

    iterator = iter(rs.Dataset.range(9).map(freezes).batch(9))
    stats.subscribe(iterator)
    seen = []
    loop = threading.Thread(target=lambda: seen.extend(items(iterator)))
    loop.start()
    pid = int(eventually(lambda: notes(tmp_path / "pid"))[0])
    try:
        eventually(lambda: "Stuck: Map(freezes)" in str(stats.diagnose()))
    finally:
        os.kill(pid, signal.SIGCONT)
    loop.join()
    assert seen == [list(range(9))]


@pytest.mark.parametrize("seconds", [0, -1, float("nan")])
def test_a_timeout_must_be_positive(seconds):
    with pytest.raises(rs.errors.InvalidArgumentError, match="timeout must be above 0"):
        rs.Options().timeout = seconds
