"""The points that a run's charts and the verdict on its last minute are drawn from."""

from itertools import pairwise

from raydata_stats.driver.loop.points import MOST_POINTS, Points
from raydata_stats.stats.telemetry import ConsumerStats, StageStats


def points_after(seconds):
    points = Points()
    for wall in range(1, seconds + 1):
        stage = StageStats("Prefetch", capacity=8, elements_out=wall, fill=wall / 2, memory=wall % 2)
        points.add(wall, ConsumerStats(delivered=wall), 0.0, [stage])
    return points.points


def test_every_report_of_a_young_run_is_a_point():
    points = points_after(60)
    assert [point.wall for point in points if point.fill == {"Prefetch": 0.5}] == list(range(1, 61))
    assert all(point.memory for point in points)


def test_a_long_runs_points_span_all_of_it_and_are_closest_at_its_end():
    walls = [point.wall for point in points_after(10_000)]
    assert len(walls) == MOST_POINTS and (walls[0], walls[-1]) == (1, 10_000)
    assert max(later - earlier for earlier, later in pairwise(walls) if later > 9940) <= 20
    assert max(later - earlier for earlier, later in pairwise(walls)) < 1000
