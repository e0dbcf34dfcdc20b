"""A snapshot as Prometheus metrics. Users' names go in labels, never in a metric's name."""

from collections.abc import Callable, Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from raydata_stats.diagnosis.runs import label, waiting_share
from raydata_stats.report.diagnosis import verdicts
from raydata_stats.stats.histogram import LIMITS, Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats

_PREFIX = "raydata_stats_"

# Prometheus wants few bounds that never change. These are among our own, so their counts are exact.
_BOUNDS = LIMITS[(LIMITS > 1e-6) & (LIMITS < 1e12)][::8]


class SnapshotCollector(Collector):
    """Calls `read` at every scrape. If that gives None, the only metric is `raydata_stats_up 0`."""

    def __init__(self, read: Callable[[], Snapshot | None]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        snapshot = self._read()
        yield GaugeMetricFamily(_PREFIX + "up", "Whether the statistics could be read.", snapshot is not None)
        if snapshot is not None:
            yield GaugeMetricFamily(
                _PREFIX + "gaps", "Reasons why figures may be missing.", len(snapshot.gaps)
            )
            yield from _recorded(snapshot)
            yield from _loops(snapshot.runs)
            yield from _stages(snapshot.runs)
            yield from _verdicts(snapshot)


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(_PREFIX + name, meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)


def _histogram(name: str, meaning: str, *labels: str) -> HistogramMetricFamily:
    return HistogramMetricFamily(_PREFIX + name, meaning, labels=labels)


def _add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    limits, counts = histogram.buckets()
    below = np.cumsum([0, *counts])[np.searchsorted(limits, _BOUNDS, side="right")]
    buckets = [(repr(bound), count) for bound, count in zip(_BOUNDS.tolist(), below.tolist(), strict=True)]
    family.add_metric(labels, [*buckets, ("+Inf", histogram.count)], histogram.sum)


def _run_labels(run: RunStats) -> list[str]:
    return [run.tag, "" if run.rank is None else str(run.rank)]


def _recorded(snapshot: Snapshot) -> list[Metric]:
    histograms = _histogram("histogram", "The summary's histograms, each in its own unit.", "name")
    scalars = _gauge("scalar", "The summary's scalars.", "name")
    counters = _counter("counter", "The aggregator's counters.", "name", "label")
    for name, histogram in snapshot.histograms.items():
        _add_histogram(histograms, [name], histogram)
    for name, value in snapshot.scalars.items():
        scalars.add_metric([name], value)
    for name, labels in snapshot.counters.items():
        for counter_label, value in labels.items():
            counters.add_metric([name, counter_label], value)
    return [histograms, scalars, counters]


def _loops(runs: list[RunStats]) -> list[Metric]:
    delivered = _counter("delivered_elements", "Elements handed to the loop.", "tag", "rank")
    seconds = _counter("loop_seconds", "The parts of the loop's wall time.", "tag", "rank", "part")
    waits = _histogram("wait_seconds", "The loop's wait for each element.", "tag", "rank")
    restarts = _counter("restarts", "Recoveries from a dead process.", "tag", "rank")
    for run in runs:
        delivered.add_metric(_run_labels(run), run.consumer.delivered)
        restarts.add_metric(_run_labels(run), run.restarts)
        _add_histogram(waits, _run_labels(run), run.consumer.waits)
        for part in ("startup", "warmup", "waiting", "stepping", "paused"):
            seconds.add_metric([*_run_labels(run), part], getattr(run.consumer, part))
    return [delivered, seconds, waits, restarts]


def _stages(runs: list[RunStats]) -> list[Metric]:
    labels = ("tag", "rank", "stage")
    elements = _counter("stage_elements", "Elements a stage has made, read-ahead included.", *labels)
    made = _counter("stage_bytes", "Their estimated size.", *labels)
    seconds = _counter("stage_seconds", "A stage's time in each state.", *labels, "state")
    cpu = _counter("stage_cpu_seconds", "The CPU time of a stage's work.", *labels)
    calls = _gauge("stage_parallel_calls", "The parallel calls in force.", *labels)
    stuck = _gauge("stage_stuck_seconds", "How long the work in hand has lasted.", *labels)
    for run in runs:
        for stage in run.stages:
            stage_labels = [*_run_labels(run), stage.name]
            elements.add_metric(stage_labels, stage.elements_out)
            made.add_metric(stage_labels, stage.bytes_out)
            cpu.add_metric(stage_labels, stage.cpu)
            calls.add_metric(stage_labels, stage.parallelism)
            stuck.add_metric(stage_labels, stage.stuck)
            for state in ("work", "starved", "blocked", "handoff"):
                seconds.add_metric([*stage_labels, state], getattr(stage, state))
    return [elements, made, seconds, cpu, calls, stuck]


def _verdicts(snapshot: Snapshot) -> list[Metric]:
    share = _gauge("waiting_share", "The share of the loop's time spent waiting for data.", "tag")
    bound = _gauge("input_bound", "1 if the diagnosis is input bound.", "tag")
    bottleneck = _gauge("bottleneck", "1 for the stage that the loop waits for.", "tag", "stage", "label")
    for verdict in verdicts(snapshot):
        share.add_metric([verdict.tag], waiting_share(verdict.total))
        bound.add_metric([verdict.tag], verdict.input_bound)
        if verdict.bottleneck:
            bottleneck.add_metric([verdict.tag, verdict.bottleneck.name, label(verdict.bottleneck)], 1)
    return [share, bound, bottleneck]
