"""The points that a run's charts are drawn from."""

from raydata_stats.driver.collector import MOST_POINTS, _Timeline
from raydata_stats.stats.telemetry import ConsumerStats, RunStats, StageStats


def points_after(seconds):
    """Four ticks to a second and a report. Only reports tell of this buffer, which is in an actor."""
    timeline, points = _Timeline(), []
    for tick in range(1, 4 * seconds + 1):
        loop = ConsumerStats(wall=tick / 4, delivered=tick)
        if tick % 4 == 0:
            stage = StageStats("Prefetch", capacity=8, elements_out=tick, fill=tick / 2, memory=tick)
            points = timeline.extended(RunStats("", consumer=loop, stages=[stage]))
        elif timeline.wants_extra_point(loop.wall):
            timeline.add(loop, [])
    return points


def test_every_report_is_a_point_and_a_young_run_has_more():
    points = points_after(60)
    assert [point.wall for point in points if point.fill == {"Prefetch": 0.5}] == list(range(1, 61))
    assert [point.wall for point in points[:4]] == [0.25, 0.5, 0.75, 1]
    assert all(point.memory for point in points[3:])


def test_a_long_runs_points_are_thinned_and_span_all_of_it():
    points = points_after(2000)
    assert len(points) <= MOST_POINTS and points[0].wall < 1 and points[-1].wall > 1900
