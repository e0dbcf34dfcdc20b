import pytest

import raydata_stats as rs


@pytest.fixture(scope="session")
def two_aggregators(ray_running):
    return rs.StatsAggregator(), rs.StatsAggregator()


@pytest.fixture
def stats(two_aggregators):
    two_aggregators[0].reset()
    return two_aggregators[0]


@pytest.fixture
def other_stats(two_aggregators):
    two_aggregators[1].reset()
    return two_aggregators[1]


@pytest.fixture(params=["actors", "fused", "local"])
def placement(request, ray_running):
    return request.param
