"""Real kills, stalls, deletions and storage faults."""

import os
import signal
import threading
import warnings

import psutil
import pytest
from helpers import eventually
from reporters import Loop, actor_pid, output_of, points, start_script

from raydata_stats.actors.aggregator import client as aggregator_client
from raydata_stats.aggregation.state_folder import read_snapshot
from raydata_stats.api.aggregator import StatsAggregator, list_aggregators
from raydata_stats.driver import reporting
from raydata_stats.errors import DataLossError, FailedPreconditionError, NotFoundError


@pytest.fixture
def warned():
    """The aggregators' warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is RuntimeWarning]


def kill(stats):
    os.kill(actor_pid(stats), signal.SIGKILL)


def test_a_killed_aggregator_gets_live_totals_back_and_names_the_gap(create, warned, tmp_path):
    stats = create()
    stats.set_summary_writer(tmp_path)
    Loop(stats, "ended").deliver(*range(100), name="ended").finish()
    loop = Loop(stats, "live").deliver(-1)
    stats.reset("live")
    loop.deliver(1, 2)
    stats.flush()
    kill(stats)
    loop.deliver(3)
    snapshot = stats.snapshot()
    assert {name: (h.count, h.sum) for name, h in snapshot.histograms.items()} == {"h": (3, 6)}
    assert "restarted" in snapshot.gaps[0]
    assert "Gap: The aggregator was restarted" in str(stats.diagnose())
    stats.flush()
    steps, counts = zip(*points(tmp_path, "h"), strict=True)
    assert (list(steps), counts[-1]) == (sorted(set(steps)), 3)
    assert len(warned()) == 1 and "died and was restarted" in warned()[0]


def test_with_a_path_totals_stay_exact_through_kills_in_mid_run(create, warned, tmp_path):
    stats = create(path=tmp_path / "state.json")
    stats.set_summary_writer(tmp_path / "logs")
    Loop(stats).deliver(*range(100), name="ended").finish()
    loops, stop, rounds = [Loop(stats, rank=rank) for rank in range(4)], threading.Event(), []

    def run():
        while not stop.wait(0.005):
            rounds.append([loop.deliver(1).reporter.send() for loop in loops])

    thread = threading.Thread(target=run)
    thread.start()
    try:
        for step in (1, 2):
            stats.flush(step)
            kill(stats)
    finally:
        stop.set()
        thread.join()
    stats.snapshot()  # waits for the restart, which a last report does only for a moment
    for loop in loops:
        loop.finish()
    stats.flush(3)
    for snapshot in (stats.snapshot(), read_snapshot(tmp_path / "state.json")):
        assert {name: h.count for name, h in snapshot.histograms.items()} == {
            "ended": 100,
            "h": 4 * len(rounds),
        }
    assert [step for step, _ in points(tmp_path / "logs", "ended")][-3:] == [1, 2, 3]
    assert len(warned()) == 1


def test_a_stalled_aggregator_holds_up_no_loop_and_loses_nothing(create, warned, monkeypatch):
    stats = create()
    process = psutil.Process(actor_pid(stats))
    monkeypatch.setattr(reporting, "_STALLED_AFTER", 0.1)
    monkeypatch.setattr(reporting, "READ_WAIT", 0.1)
    process.suspend()
    try:
        loop, sent = Loop(stats), []
        eventually(lambda: sent.append(loop.deliver(1).reporter.send()) or warned())
        loop.finish()
        stats.add_to_histogram("h", 1)
        with pytest.raises(FailedPreconditionError, match="not answering"):
            stats.get_summary()
    finally:
        process.resume()
    monkeypatch.undo()
    assert stats.snapshot().histograms["h"].count == len(sent) + 1
    assert len(warned()) == 1 and "not answering. The run goes on" in warned()[0]


def test_deleting_is_final_for_a_running_loop_and_frees_the_name_and_the_path(create, warned, tmp_path):
    stats = create(path=tmp_path)
    loop = Loop(stats).deliver(1)
    stats.flush()
    stats.delete()
    assert stats.name not in list_aggregators()
    assert not list(tmp_path.iterdir())
    again = create(stats.name, path=tmp_path)
    eventually(lambda: loop.deliver(1).reporter.send() or warned())
    held = len(loop.reporter._parts)
    for _ in range(20):
        loop.deliver(1).reporter.send()
    assert len(loop.reporter._parts) == held
    loop.finish()
    stats.add_scalar("s", 1)
    with pytest.raises(NotFoundError, match="deleted"):
        stats.get_summary()
    assert again.get_summary() == b""
    assert len(warned()) == 1 and "deleted" in warned()[0]


def test_four_processes_that_create_a_deleted_name_at_once_get_the_same_empty_one(create, same_ray):
    code = """
        stale = StatsAggregator(sys.argv[1])
        print(flush=True)
        sys.stdin.readline()
        stale.delete()
        stats = StatsAggregator(sys.argv[1])
        stats.increment_counter("processes", "")
        print(stats._address, stats.get_summary())
    """
    old = create()
    old.add_scalar("old", 1)
    scripts = [start_script(code, old.name, env=same_ray) for _ in range(4)]
    for script in scripts:
        script.stdout.readline()
    for script in scripts:
        print(file=script.stdin, flush=True)
    outputs = set(map(output_of, scripts))
    new = create(old.name)
    assert outputs == {f"{new._address} b''"}
    assert new.snapshot().counters == {"/tensorflow/processes": {"": 4}}


def test_another_protocol_version_is_told_what_to_do_and_can_delete(create, monkeypatch):
    name = create().name
    monkeypatch.setattr(aggregator_client, "PROTOCOL_VERSION", 3)
    with pytest.raises(
        FailedPreconditionError, match=f"protocol 2, .* speaks 3.*raydata-stats delete {name}"
    ):
        StatsAggregator(name)
    assert name in list_aggregators()
    StatsAggregator._existing(name).delete()
    assert name not in list_aggregators()


def test_a_damaged_state_is_refused_at_creation_and_keeps_no_name(ray_running, tmp_path):
    (path := tmp_path / "state.json").write_text("{")
    with pytest.raises(DataLossError, match="damaged"):
        StatsAggregator("test-damaged", path=path)
    assert (path.read_text(), "test-damaged" in list_aggregators()) == ("{", False)


def test_a_state_damaged_before_a_restart_costs_a_warning(create, warned, tmp_path):
    stats = create(path=(path := tmp_path / "state.json"))
    loop = Loop(stats).deliver(1)
    stats.flush()
    process = psutil.Process(actor_pid(stats))
    process.suspend()
    path.write_text("{")
    process.kill()
    loop.deliver(2)
    stats.flush()
    assert (stats.snapshot().histograms["h"].count, path.read_text()) == (2, "{")
    assert any("no longer saves" in text for text in warned())
    assert any("damaged" in gap for gap in stats.snapshot().gaps)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux's prlimit")
def test_storage_that_takes_no_more_costs_a_warning_and_is_used_again_later(create, warned, tmp_path):
    stats = create(path=tmp_path / "state.json")
    stats.set_summary_writer(tmp_path / "logs")
    loop = Loop(stats).deliver(1)
    stats.flush(1)
    process = psutil.Process(actor_pid(stats))
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (100_000, limits[1]))  # writes now stop half-way, as on a full disk
    for n in range(300):
        loop.deliver(n, name=f"{n:01000}")
    stats.flush(2)
    stats.flush(3)
    assert read_snapshot(tmp_path / "state.json").histograms.keys() == {"h"}
    assert len(stats.snapshot().histograms) == 301
    assert sorted(warned()) == sorted(stats.snapshot().gaps) and len(warned()) == 2
    process.rlimit(psutil.RLIMIT_FSIZE, limits)
    stats.flush(4)
    assert len(read_snapshot(tmp_path / "state.json").histograms) == 301
    assert (points(tmp_path / "logs", "h")[-2:], stats.snapshot().gaps) == ([(1, 1), (4, 1)], [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "state.json"]
