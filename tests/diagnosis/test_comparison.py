import pytest
from constructed import run, stage

from raydata_stats.diagnosis.comparison import compared
from raydata_stats.diagnosis.job import Job
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import LineTime, TimelinePoint


def comparison(before, after):
    (only,) = compared(*(Job(Snapshot(runs=[each])).verdicts for each in (before, after)))
    return only


def short_run(calls):
    """Of 60 calls, in milliseconds, whose results arrive five at a time."""
    each = sum(calls) / 60
    mapped = stage("Map", out=60, cpu=each, own_time=Histogram([call / 1e3 for call in calls]))
    stats = run(mapped, wait=each, delivered=60)
    stats.consumer.waits, stats.points = Histogram([5 * each / 1e3, 0, 0, 0, 0] * 12), []
    return stats


def long_run(parts):
    """Of 100 elements for each part, which takes so many seconds."""
    stats = run(stage("Map", cpu=sum(parts)), wait=sum(parts))
    ends = [sum(parts[:count]) for count in range(1, 11)]
    stats.points = [TimelinePoint(1 + end, 100 * count, end, 0) for count, end in enumerate(ends, 1)]
    return stats


def test_steady_calls_whose_results_arrive_together_are_not_noise():
    found = comparison(short_run([10] * 60), short_run([12.5] * 60))
    assert found.slower == pytest.approx(0.25) and found.fails(0.1) and not found.fails(0.3)


def test_one_slow_call_in_a_short_run_is_noise():
    found = comparison(short_run([10] * 60), short_run([10] * 59 + [160]))
    assert found.slower == pytest.approx(0.25) and not found.fails(0.1)


def test_a_long_run_fails_if_all_of_it_is_slower_but_not_for_one_stall():
    steady, stalled = long_run([1.25] * 10), long_run([1] * 9 + [3.5])
    found = [comparison(long_run([1] * 10), after) for after in (steady, stalled)]
    assert [each.slower for each in found] == pytest.approx([0.25, 0.25])
    assert [each.fails(0.1) for each in found] == [True, False]


def test_a_line_that_was_seen_only_once_or_twice_is_not_shown():
    def sampled(*seconds):
        lines = [
            LineTime(name, "a.py:1", "", each, each, 0) for name, each in zip("fg", seconds, strict=True)
        ]
        return run(stage("Map", cpu=1, lines=lines, sampled=sum(seconds)), wait=1)

    assert [pair.name for pair in comparison(sampled(0.8, 0.08), sampled(0.04, 0.04)).hotspots] == [
        "f at a.py:1"
    ]
