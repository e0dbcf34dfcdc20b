import json
import uuid
from pathlib import Path

import pytest
from reporters import values

from raydata_stats.aggregation.mergeable_totals import MergeableTotals
from raydata_stats.aggregation.protocol import Report
from raydata_stats.aggregation.state import AggregatorState
from raydata_stats.aggregation.state_file import StateFile
from raydata_stats.aggregation.state_folder import read_snapshot
from raydata_stats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError

SAMPLE = Path(__file__).parents[1] / "samples" / "aggregator_state_v1.json"


def state(*numbers):
    state = AggregatorState()
    state.receive(Report("a", 1, "", None, [(1, 0, MergeableTotals(values(*numbers)).to_text())], final=True))
    return state.to_plain()


def test_a_file_of_format_1_still_opens():
    snapshot = read_snapshot(SAMPLE)
    histogram = snapshot.histograms["train_bytes"]
    assert (histogram.count, histogram.sum, histogram.min, histogram.max) == (5, 150, 10, 50)
    assert histogram.quantile(0.5) == pytest.approx(30, rel=0.1)
    assert snapshot.scalars == {"learning_rate": 0.25, "train_Filter::filtered_elements": 5}
    assert snapshot.counters == {"/tensorflow/files": {"opened": 2}}
    assert [(run.tag, run.rank, run.consumer.delivered) for run in snapshot.runs] == [
        ("train", 0, 3),
        ("train", 1, 2),
    ]
    assert snapshot.stages[0].label == "Map(decode)"
    assert read_snapshot(SAMPLE, "train", 1).histograms["train_bytes"].sum == 90
    (gap,) = snapshot.gaps  # rank 1 was still running
    assert "rank 1" in gap


@pytest.mark.parametrize("form", ["{tmp}/new/state.json", "{tmp}", "{tmp}/new/", "memory://{id}/state.json"])
def test_what_was_saved_last_is_read(tmp_path, form):
    location = form.format(tmp=tmp_path, id=uuid.uuid4().hex)
    with pytest.raises(NotFoundError, match="No aggregator has saved"):
        read_snapshot(location)
    state_file = StateFile(location)
    state_file.save(state(1))
    state_file.save(state(1, 2))
    assert read_snapshot(location).histograms["h"].count == 2
    assert not list(tmp_path.rglob("*.tmp"))
    state_file.remove()
    assert state_file.load() is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda text: "", DataLossError, "damaged"),
        (lambda text: text[: len(text) // 2], DataLossError, "damaged"),
        (lambda text: text.replace('"delivered":5', '"delivered":6'), DataLossError, "checksum"),
        (lambda text: json.dumps({"some": "other file"}), DataLossError, "not an aggregator's state"),
        (lambda text: "[" * 100_000, DataLossError, "damaged"),
        (lambda text: text.replace('_format":1', '_format":3'), FailedPreconditionError, "Upgrade"),
    ],
    ids=["empty", "cut", "changed", "foreign", "nested", "newer"],
)
def test_a_damaged_or_newer_file_is_reported_and_left_alone(tmp_path, change, error, message):
    path = tmp_path / "state.json"
    state_file = StateFile(str(path))
    state_file.save(state(1))
    path.write_text(content := change(SAMPLE.read_text()))
    for action in (state_file.load, lambda: state_file.save(state(1)), state_file.remove):
        with pytest.raises(error, match=message):
            action()
    assert path.read_text() == content


def test_an_unknown_kind_of_location_is_named():
    with pytest.raises(InvalidArgumentError, match="nosuchfs://"):
        read_snapshot("nosuchfs://bucket/state.json")
