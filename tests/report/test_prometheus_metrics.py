import numpy as np
from constructed import HOSTILE, hostile_snapshot, slow_map
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from raydata_stats.report.prometheus import SnapshotCollector
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.snapshot import Snapshot


def scraped(snapshot):
    registry = CollectorRegistry()
    registry.register(SnapshotCollector(lambda: snapshot))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return [sample for family in families for sample in family.samples]


def value(samples, metric, **labels):
    (found,) = (
        s for s in samples if s.name == f"raydata_stats_{metric}" and labels.items() <= s.labels.items()
    )
    return found.value


def test_buckets_are_exact_and_the_same_for_every_histogram():
    values = np.append(np.random.default_rng(0).lognormal(3, 6, 2000), [0, -4, 1e15])
    samples = scraped(Snapshot({"wide": Histogram(values), "empty": Histogram()}))
    wide, empty = (
        {s.labels["le"]: s.value for s in samples if "le" in s.labels and s.labels["name"] == name}
        for name in ("wide", "empty")
    )
    assert wide == {bound: (values <= float(bound)).sum() for bound in empty}
    assert value(samples, "histogram_count", name="wide") == 2003


def test_telemetry_and_the_verdict():
    samples = scraped(Snapshot(runs=[slow_map(tag="train", rank=0), slow_map(tag="train", rank=1)]))
    assert value(samples, "delivered_elements_total", tag="train", rank="1") == 1000
    assert value(samples, "loop_seconds_total", rank="0", part="waiting") == 16
    assert value(samples, "stage_seconds_total", rank="0", stage="Map", state="work") == 20
    assert value(samples, "waiting_share", tag="train") == 0.8
    assert value(samples, "input_bound") == value(samples, "bottleneck", label="Map(decode)") == 1
    assert len({(s.name, *s.labels.items()) for s in samples}) == len(samples)


def test_names_survive_as_labels():
    samples = scraped(hostile_snapshot())
    assert value(samples, "scalar", name=HOSTILE) == 1.5
    assert value(samples, "counter_total", name=HOSTILE, label=HOSTILE) == 2
    assert value(samples, "stage_elements_total", tag=HOSTILE, stage=HOSTILE) == 1000


def test_an_unreadable_source_is_down():
    assert [(sample.name, sample.value) for sample in scraped(None)] == [("raydata_stats_up", 0)]
