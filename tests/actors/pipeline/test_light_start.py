"""What processes import and unpickle, and what the first element does not wait for."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import eventually, note, notes, placed

import raydata_stats as rs


def output_of(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.split()


def test_the_package_imports_a_name_when_it_is_first_used():
    code = """
        import sys
        import raydata_stats as rs
        assert not {"ray", "numpy"} & sys.modules.keys()
        assert set(rs.__all__) <= set(dir(rs))
        assert rs.add_scalar and "ray" not in sys.modules
        assert rs.options.Options is rs.Options and rs.errors.Error
        assert not hasattr(rs, "absent") and not hasattr(rs, "absent.too")
        from raydata_stats import *
        assert Dataset is rs.api.dataset.Dataset and set(rs.__all__) <= globals().keys()
    """
    output_of(code)


def test_a_checkout_without_symbolic_links_can_be_imported(tmp_path):
    package, ignore = Path(rs.__file__).parent, shutil.ignore_patterns("actors", "__pycache__")
    shutil.copytree(package, tmp_path / "raydata_stats", ignore=ignore)
    shutil.copytree(package.with_name("actors"), tmp_path / "actors", ignore=ignore)
    (tmp_path / "raydata_stats" / "actors").write_text("../actors")
    code = "import raydata_stats.actors as actors; print(actors.__file__)"
    assert output_of(code, cwd=tmp_path) == [str(tmp_path / "actors" / "__init__.py")]


SCRIPT = """
    import os, sys, warnings
    import ray
    import raydata_stats as rs

    warnings.simplefilter("error")
    stats = rs.StatsAggregator()
    print(stats._client.starting)
    rs.driver.reporting.FINISH_WAIT = 0.3  # less than a start takes, which is no outage
    stats.add_scalar("early", 1)
    modules = lambda: [name for name in sys.modules if name.startswith(WATCHED)]
    WATCHED = ("raydata_stats", "tensorboard", "fsspec", "rich", "prometheus_client", "torch")
    options = rs.Options()
    options.placement = "fused"
    dataset = rs.Dataset.range(1).cache().map(lambda _: modules()).with_options(options)
    print(stats.snapshot().scalars["early"], *next(iter(dataset)))
"""


def test_a_cold_start_does_not_wait_for_the_aggregator_and_its_stages_import_little():
    starting, early, *modules = output_of(SCRIPT, env=os.environ | {"RAY_ADDRESS": "local"})
    assert (starting, early) == ("True", "1.0")
    assert {name.partition(".")[0] for name in modules} == {"raydata_stats"}
    parts = {name.split(".")[1] for name in modules if "." in name}
    assert not parts & {"api", "driver", "plan", "diagnosis", "report", "cli"}
    assert "raydata_stats.operators.shuffle" not in modules


@pytest.mark.parametrize("placement", ["actors", "fused"])
def test_a_function_is_unpickled_only_where_it_is_called(ray_running, tmp_path, placement):
    class Noting:
        def __init__(self, name):
            self.path = tmp_path / name

        def __setstate__(self, state):
            vars(self).update(state)
            note(self.path)

        def __call__(self, x):
            return x

    dataset = rs.Dataset.range(5).map(Noting("parallel"), num_parallel_calls=2).map(Noting("plain"))
    with iter(placed(dataset, placement)) as iterator:
        eventually(lambda: len(notes(tmp_path / "parallel")) >= 2)  # a run starts with its first worker
        assert list(iterator) == list(range(5))
    parallel, plain = notes(tmp_path / "parallel"), notes(tmp_path / "plain")
    assert (len(parallel), len(plain), len({*parallel, *plain})) == (2, 1, 3)
