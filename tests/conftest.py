import multiprocessing
import os
import signal
import uuid

import pytest
import ray
from hypothesis import HealthCheck, Phase, settings

import raydata_stats as rs
from raydata_stats.actors.cluster.start import ensure_ray
from raydata_stats.formats import byte_stream

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_handled():
    """A shell starts background jobs with SIGINT ignored. Python keeps it so, also in child processes."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session", autouse=True)
def workers_are_forked():
    """From Python 3.14 on, that is not the default. A test of another start method names it."""
    multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(scope="session")
def ray_running():
    ensure_ray()


@pytest.fixture
def create(ray_running):
    """Makes named aggregators, and deletes them afterwards."""
    made = []

    def create(name=None, **arguments):
        made.append(rs.StatsAggregator(name or f"test-{uuid.uuid4().hex}", **arguments))
        return made[-1]

    yield create
    for stats in made:
        stats.delete()


@pytest.fixture
def same_ray(ray_running):
    """The environment of a script that joins the tests' Ray."""
    return os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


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


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file, and returns its path."""

    def write(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(params=[1, 7, byte_stream.READ_BYTES], ids="reads_of_{}".format)
def any_read_size(request, monkeypatch):
    """Puts the ends of reads inside every header, character, line end and quote."""
    monkeypatch.setattr(byte_stream, "READ_BYTES", request.param)
