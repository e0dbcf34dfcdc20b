"""Event files as TensorBoard's own reader sees them."""

import shutil
import uuid
from xml.etree import ElementTree

import fsspec
import pytest
from reporters import points, read_events, telemetry
from tensorboard import plugin_util

from raydata_stats.report import event_files
from raydata_stats.report.events import EventWriter
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.snapshot import Snapshot


def counted(count, *runs):
    return Snapshot({"h": Histogram(range(1, count + 1))}, {"s": count / 2}, runs=list(runs))


def scalars(events, name):
    return {event.step: event.value for event in events.Scalars(name)}


def test_histograms_scalars_and_percentiles_are_written_by_step(tmp_path):
    writer = EventWriter(str(tmp_path), 0)
    for count in (100, 1000):
        writer.write(counted(count), count)
    events = read_events(tmp_path)
    histogram = events.Histograms("h")[-1].histogram_value
    assert (histogram.num, histogram.sum, sum(histogram.bucket)) == (1000, 500_500, 1000)
    assert histogram.bucket[0] and histogram.bucket[-1]
    assert scalars(events, "s") == {100: 50, 1000: 500}
    for name, share in (("p50", 0.5), ("p95", 0.95), ("p99", 0.99)):
        assert scalars(events, f"h/{name}") == pytest.approx({100: 100 * share, 1000: 1000 * share}, rel=0.1)


def test_rates_cover_the_time_since_the_last_step_and_end_with_their_run(tmp_path):
    writer = EventWriter(str(tmp_path), 0)
    ranks = [telemetry(100, 3, 1, run=str(rank), tag="train", rank=rank) for rank in (0, 1)]
    writer.write(counted(1, *ranks), 200)
    ranks = [telemetry(200, 3.25, 1.75, run=str(rank), tag="train", rank=rank) for rank in (0, 1)]
    writer.write(counted(2, *ranks), 400)
    writer.write(counted(3, *ranks, telemetry(10, 1, 1)), 410)
    events = read_events(tmp_path)
    assert scalars(events, "input_train/elements_per_second") == {200: 50, 400: 200}
    assert scalars(events, "input_train/waiting_share") == {200: 0.75, 400: 0.25}
    assert scalars(events, "input/wait_seconds/p95") == pytest.approx({410: 0.1})
    assert scalars(events, "input/Map/own_seconds/p50") == pytest.approx({410: 0.2})


def test_telemetry_that_comes_after_its_totals_is_written_at_their_step(tmp_path):
    writer = EventWriter(str(tmp_path), 0)
    for runs in [], [telemetry(100, 3, 1)], [telemetry(100, 3, 1)]:
        writer.write(counted(1, *runs), 100)
    events = read_events(tmp_path)
    assert [[each.step for each in events.Scalars(name)] for name in ("s", "input/waiting_share")] == [
        [100]
    ] * 2


def test_the_verdict_is_text_and_users_names_stay_text(tmp_path):
    label = "Map(<img src=x> **b** [a](http://a) ```\n\n# title)"
    EventWriter(str(tmp_path), 0).write(counted(1, telemetry(100, 3, 1, label=label)), 100)
    (event,) = read_events(tmp_path).Tensors("input/verdict")
    page = ElementTree.fromstring(plugin_util.markdown_to_safe_html(event.tensor_proto.string_val[0]))
    assert [element.tag for element in page.iter()] == ["pre", "code"]
    text = "".join(page.itertext())
    assert text.startswith("Input bound: the loop waited for data 75% of the time.")
    assert label.replace("\n", r"\n") in text


def test_a_step_is_never_used_twice_and_nothing_new_is_not_written(tmp_path):
    writer = EventWriter(str(tmp_path), 0)
    for count, delivered in ((1, 10), (1, 10), (2, 10), (3, 20)):
        writer.write(counted(count), delivered)
    assert points(tmp_path, "h") == [(10, 1), (11, 2), (20, 3)]


def test_steps_go_on_from_an_earlier_writers(tmp_path):
    EventWriter(str(tmp_path), 0).write(counted(1), 100)
    EventWriter(str(tmp_path), 0)  # it wrote no step
    EventWriter(str(tmp_path), 0).write(counted(2), 30)  # a new aggregator
    restarted = EventWriter(str(tmp_path))
    restarted.write(counted(3), 20)
    restarted.write(counted(4), 25)
    assert [step for step, _ in points(tmp_path, "h")] == [100, 130, 131, 136]


def test_steps_go_on_after_a_file_that_was_cut(tmp_path):
    writer = EventWriter(str(tmp_path), 0)
    writer.write(counted(1), 100)
    writer.write(counted(2), 200)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-10])
    EventWriter(str(tmp_path), 0).write(counted(3), 5)
    assert points(tmp_path, "h") == [(100, 1), (105, 3)]


def test_once_a_user_gives_steps_only_theirs_are_used(tmp_path):
    writer = EventWriter(str(tmp_path), 0)
    writer.write(counted(1), 320, step=10)
    writer.write(counted(1), 320, step=20)
    writer.write(counted(2), 999)
    assert points(tmp_path, "h") == [(10, 1), (20, 1), (20, 2)]


def test_a_removed_directory_is_made_again(tmp_path):
    writer = EventWriter(str(tmp_path / "logs"), 0)
    shutil.rmtree(tmp_path / "logs")
    writer.write(counted(1), 1)
    assert points(tmp_path / "logs", "h") == [(1, 1)]


def test_a_store_that_cannot_append_gets_files_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "_REMOTE_FILE_BYTES", 1000)
    logdir = f"memory://{uuid.uuid4().hex}/logs"
    for _ in range(2):
        writer = EventWriter(logdir, 0)
        for count in range(1, 11):
            writer.write(counted(count), count)
    for name, content in fsspec.get_mapper(logdir).items():
        assert len(content) < 2000
        (tmp_path / name).write_bytes(content)
    assert [step for step, _ in points(tmp_path, "h")] == list(range(1, 21))
