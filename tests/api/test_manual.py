"""The manual's code runs, and its reference is complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray

import raydata_stats as rs

ROOT = Path(__file__).parent.parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/statistics.md", "docs/reliability.md"])
def test_a_pages_code_runs(ray_running, page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert blocks and done.returncode == 0, done.stderr
    if page == "README.md":
        assert "Slowest stage: Map(fetch)" in done.stdout
        rs.StatsAggregator("demo").delete()


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    members = [
        name
        for kind in (rs.Dataset, rs.Iterator, rs.StatsAggregator)
        for name in vars(kind)
        if name[0] != "_"
    ]
    assert [name for name in [*rs.__all__, *members] if not re.search(rf"[`.]{name}\b", reference)] == []
