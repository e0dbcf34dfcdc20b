"""Room for actors in the caller's placement group."""

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@pytest.mark.parametrize(("share", "count"), [(1 / 3, 3), (2 / 3, 2), (1 / 7, 5)])
def test_shares_that_ray_cuts_off_still_fit_their_bundles(ray_running, share, count):
    @ray.remote(num_cpus=0)
    def admitted():
        from raydata_stats.actors.cluster.placement_group import callers_group

        actors = [type("Actor", (), {"gone": False})() for _ in range(count)]
        return [callers_group().admits(actor, {"CPU": share}) for actor in actors]

    group = ray.util.placement_group([{"CPU": share}] * count)
    try:
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
        found = ray.get(admitted.options(scheduling_strategy=strategy).remote(), timeout=60)
    finally:
        ray.util.remove_placement_group(group)
    assert found == [True] * count
