import os
import uuid

import pytest
import ray

from raydata_stats.aggregator import StatsAggregator


@pytest.fixture
def create(ray_running):
    """Makes named aggregators, and deletes them afterwards."""
    made = []

    def create(name=None, **arguments):
        made.append(StatsAggregator(name or f"test-{uuid.uuid4().hex}", **arguments))
        return made[-1]

    yield create
    for stats in made:
        stats.delete()


@pytest.fixture
def same_ray(ray_running):
    """The environment of a script that joins the tests' Ray."""
    return os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
