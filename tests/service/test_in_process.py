"""An aggregator that is no actor."""

import multiprocessing
import subprocess
import sys

import pytest
from helpers import placed, stats_options, summary

import raydata_stats as rs
from raydata_stats.aggregation.state_folder import read_snapshot


def record(stats, count, rank=None):
    iterator = iter(placed(rs.Dataset.range(count).apply(rs.latency_stats("wait"))))
    stats.subscribe(iterator, "train", rank)
    list(iterator)


def test_it_has_the_same_calls(tmp_path):
    stats = rs.StatsAggregator("in-process test", tmp_path / "state.json", in_process=True)
    assert rs.StatsAggregator("in-process test", in_process=True) == stats
    stats.set_summary_writer(tmp_path / "logs")
    record(stats, 7)
    stats.add_scalar("rate", 2)
    stats.flush()
    assert summary(stats)["train_wait"].num == 7 and list((tmp_path / "logs").iterdir())
    assert rs.StatsAggregator(path=tmp_path / "state.json", in_process=True).snapshot().scalars == {"rate": 2}
    stats.reset("train")
    assert not stats.snapshot().histograms
    stats.delete()
    with pytest.raises(rs.errors.NotFoundError):
        stats.snapshot()


def test_it_takes_the_statistics_of_actors(ray_running):
    stats = rs.StatsAggregator(in_process=True)
    list(rs.Dataset.range(9).apply(rs.latency_stats("wait")).with_options(stats_options(stats)))
    assert stats.snapshot().histograms["wait"].count == 9


def test_a_damaged_file_is_refused_and_stays(tmp_path):
    (tmp_path / "state.json").write_text("{")
    with pytest.raises(rs.errors.DataLossError):
        rs.StatsAggregator(path=tmp_path / "state.json", in_process=True)
    assert (tmp_path / "state.json").read_text() == "{"


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_processes_merge_by_rank_in_a_folder(tmp_path, start):
    stats = rs.StatsAggregator(path=tmp_path / "stats", in_process=True)
    record(stats, 3, 0)
    process = multiprocessing.get_context(start).Process(target=record, args=(stats, 5, 1))
    process.start(), process.join()
    stats.flush()
    for snapshot in stats.snapshot(), read_snapshot(tmp_path / "stats"):
        assert snapshot.histograms["train_wait"].count == 8 and not snapshot.gaps
        assert [(run.rank, run.consumer.delivered) for run in snapshot.runs] == [(0, 3), (1, 5)]
    assert stats.snapshot(rank=1).histograms["train_wait"].count == 5
    stats.reset()
    assert not stats.snapshot().runs


def test_watching_imports_no_ray_and_the_state_is_saved_at_exit(tmp_path):
    script = """if True:
        import sys, raydata_stats as rs
        stats = rs.StatsAggregator(path="stats", in_process=True)
        iterator = iter(stats.watch(range(9)))
        next(iterator), next(iterator), str(stats.diagnose())
        assert "ray" not in sys.modules and "tensorboard" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    (run,) = read_snapshot(tmp_path / "stats").runs
    assert run.finished and run.consumer.delivered == 2
    assert {"date", "machine", "python", "raydata_stats", "numpy"} <= run.origin.keys()
