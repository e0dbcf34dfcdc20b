import pytest
from hypothesis import HealthCheck, Phase, settings

from raydata_stats.actors.start import ensure_ray

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ray_running():
    ensure_ray()
