"""A folder that release db7d873 wrote with `run --save` opens whole. Its script lies in the folder."""

import json
from pathlib import Path

import pytest

from raydata_stats.aggregation.state_folder import read_snapshot

FOLDER = Path(__file__).parents[1] / "samples" / "run_db7d873"
LOADERS = {
    "Training": (40, {"Fetch(Training)": 160, "Collate(default_collate)": 40}, "train.py:17", 0.71),
    "Validation": (12, {"Fetch(Validation)": 48, "Collate(default_collate)": 12}, "train.py:17", 0.94),
    "Range": (15, {"Map(tokenize)": 60}, "train.py:27", 0.93),
}
"""By tag: each rank's batches and stages' counts, the slow line, and the release's waiting share."""


@pytest.mark.parametrize("tag", LOADERS)
def test_each_rank_has_its_counts(tag):
    batches, counts, *_ = LOADERS[tag]
    snapshot = read_snapshot(FOLDER, tag)
    assert sorted(run.rank for run in snapshot.runs) == [0, 1] and not snapshot.gaps
    for run in snapshot.runs:
        assert run.consumer.delivered == batches
        assert {stage.label: stage.elements_out for stage in run.stages}.items() >= counts.items()


@pytest.mark.parametrize("tag", LOADERS)
def test_the_diagnosis_is_the_releases(cli, tag):
    _, counts, line, share = LOADERS[tag]
    diagnosis = json.loads(cli("diagnose", FOLDER, "--tag", tag, "--json").stdout)
    assert diagnosis["input_bound"] and diagnosis["waiting_share"] == pytest.approx(share, abs=0.01)
    assert (diagnosis["bottleneck"], diagnosis["hotspots"][0]["location"]) == (next(iter(counts)), line)
    assert diagnosis["advice"] and diagnosis["origin"]["script"] == "train.py"


def test_every_command_shows_every_loader(cli, tmp_path):
    cli("report", FOLDER, "-o", report := tmp_path / "report.html")
    compared = cli("compare", FOLDER, FOLDER).stdout
    for text in cli("diagnose", FOLDER).stdout, report.read_text(), compared:
        assert all(tag in text for tag in LOADERS)
    assert "No clear change" in compared
