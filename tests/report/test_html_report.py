"""The report of constructed snapshots. tests/cli opens that of a real run in a browser."""

from collections import Counter
from html.parser import HTMLParser

import pytest
from constructed import hostile_snapshot, run, slow_map, stage

from raydata_stats.report.html.page import render_report
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_holds_every_part_and_loads_nothing():
    runs = [slow_map(wait=0.1, step=19.9, rank=0), slow_map(rank=1)]
    page = Page(render_report(Snapshot({"record_bytes": Histogram([10, 2000])}, runs=runs), "digits"))
    assert (
        "Input bound: the loop waited for data 40% of the time over 2 ranks, and 80% on rank 1." in page.texts
    )
    assert {"Map(decode)", "Rank 1 (straggler)", "record_bytes", "Working: 100%"} <= set(page.texts)
    drawings = {value for name, value in page.attributes if name == "aria-label"}
    assert {"Throughput", "Waiting", "Buffer fill", "Latency", "Recorded histograms"} < drawings
    assert page.tags["polyline"] == 6
    assert not {"src", "href"} & {name for name, _ in page.attributes}


def test_names_stay_text():
    snapshot = hostile_snapshot()
    page = Page(render_report(snapshot, snapshot.tags[0]))
    assert not page.tags["script"] and not page.tags["img"]
    assert any(text.startswith("Slowest stage: </text></td></title><script>") for text in page.texts)


@pytest.mark.parametrize(
    "snapshot",
    [
        Snapshot(),
        Snapshot(runs=[RunStats("just begun")]),
        Snapshot(runs=[run(stage("Range", out=0), wait=0, delivered=0)]),
        Snapshot(runs=[run(wait=1, step=1, rank=rank) for rank in range(40)]),
        Snapshot({"none": Histogram(), "zero": Histogram([0]), "below": Histogram([-1])}),
        Snapshot({"vast": Histogram([1e-300, 1e300])}, {"odd": float("inf")}),
    ],
)
def test_odd_snapshots_give_sound_drawings(snapshot):
    page = Page(render_report(snapshot, "odd"))
    assert page.tags["section"]
    assert not [value for _, value in page.attributes if "nan" in value or "inf" in value]
