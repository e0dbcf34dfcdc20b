"""A snapshot as Prometheus metrics. Users' names go in labels, never in a metric's name."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from raydata_stats.diagnosis.job import Job
from raydata_stats.diagnosis.runs import label
from raydata_stats.stats.histogram import LIMITS, Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats

_PREFIX = "raydata_stats_"

# Prometheus wants few bounds that never change. These are among our own, so their counts are exact.
_BOUNDS = LIMITS[(LIMITS > 1e-6) & (LIMITS < 1e12)][::8]
_MOST_RUNS = 4096


class _RisingTotals:
    """Sums over all runs that have been seen, which never fall.

    A rerun replaces a run, and a run's own figure may fall a little, as when a step turns out to have been
    a checkpoint. Prometheus would take either for a restart, and count the whole value again.
    """

    def __init__(self) -> None:
        self._totals: dict[str, dict[tuple[str, ...], Any]] = {}
        self._highest: dict[str, dict[tuple[str, ...], Any]] = {}

    def add(self, name: str, run: RunStats, value: Any, *more_labels: str) -> None:
        labels, totals = (*_run_labels(run), *more_labels), self._totals.setdefault(name, {})
        self._highest[run.run] = highest = self._highest.pop(run.run, {})
        earlier = highest.get((name, *labels), 0)
        highest[name, *labels] = np.maximum(value, earlier)
        totals[labels] = totals.get(labels, 0) + highest[name, *labels] - earlier
        if len(self._highest) > _MOST_RUNS:
            del self._highest[next(iter(self._highest))]

    def of(self, name: str) -> list[tuple[list[str], Any]]:
        return [(list(labels), total) for labels, total in self._totals.get(name, {}).items()]

    def counter(self, name: str, meaning: str, *more_labels: str) -> CounterMetricFamily:
        family = _counter(name, meaning, "tag", "rank", *more_labels)
        for labels, total in self.of(name):
            family.add_metric(labels, float(total))
        return family


class SnapshotCollector(Collector):
    """Calls `read` at every scrape. If that gives None, the only metric is `raydata_stats_up 0`."""

    def __init__(self, read: Callable[[], Snapshot | None]) -> None:
        self._read = read
        self._totals = _RisingTotals()
        self._lock = threading.Lock()  # scrapes may overlap

    def collect(self) -> Iterator[Metric]:
        snapshot = self._read()
        yield GaugeMetricFamily(_PREFIX + "up", "Whether the statistics could be read.", snapshot is not None)
        if snapshot is not None:
            yield GaugeMetricFamily(
                _PREFIX + "gaps", "Reasons why figures may be missing.", len(snapshot.gaps)
            )
            yield from _recorded(snapshot)
            with self._lock:
                counted = [*_loops(snapshot.runs, self._totals), *_stages(snapshot.runs, self._totals)]
            yield from counted
            yield from _verdicts(snapshot)


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(_PREFIX + name, meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)


def _histogram(name: str, meaning: str, *labels: str) -> HistogramMetricFamily:
    return HistogramMetricFamily(_PREFIX + name, meaning, labels=labels)


def _figures(histogram: Histogram) -> np.ndarray:
    """The count at or below each bound, then the whole count and the sum."""
    limits, counts = histogram.buckets()
    below = np.cumsum([0, *counts])[np.searchsorted(limits, _BOUNDS, side="right")]
    return np.append(below, [histogram.count, histogram.sum])


def _add_histogram(family: HistogramMetricFamily, labels: list[str], figures: np.ndarray) -> None:
    *counts, total = figures.tolist()
    family.add_metric(labels, list(zip([*map(repr, _BOUNDS.tolist()), "+Inf"], counts, strict=True)), total)


def _run_labels(run: RunStats) -> list[str]:
    return [run.tag, "" if run.rank is None else str(run.rank)]


def _recorded(snapshot: Snapshot) -> list[Metric]:
    histograms = _histogram("histogram", "The summary's histograms, each in its own unit.", "name")
    scalars = _gauge("scalar", "The summary's scalars.", "name")
    counters = _counter("counter", "The aggregator's counters.", "name", "label")
    for name, histogram in snapshot.histograms.items():
        _add_histogram(histograms, [name], _figures(histogram))
    for name, value in snapshot.scalars.items():
        scalars.add_metric([name], value)
    for name, labels in snapshot.counters.items():
        for counter_label, value in labels.items():
            counters.add_metric([name, counter_label], value)
    return [histograms, scalars, counters]


def _loops(runs: list[RunStats], totals: _RisingTotals) -> list[Metric]:
    for run in runs:
        totals.add("delivered_elements", run, run.consumer.delivered)
        totals.add("restarts", run, run.restarts)
        totals.add("wait_seconds", run, _figures(run.consumer.waits))
        for part in ("startup", "warmup", "waiting", "stepping", "paused"):
            totals.add("loop_seconds", run, getattr(run.consumer, part), part)
    waits = _histogram("wait_seconds", "The loop's wait for each element.", "tag", "rank")
    for labels, figures in totals.of("wait_seconds"):
        _add_histogram(waits, labels, figures)
    return [
        totals.counter("delivered_elements", "Elements handed to the loop."),
        totals.counter("loop_seconds", "The parts of the loop's wall time.", "part"),
        waits,
        totals.counter("restarts", "Recoveries from a dead process."),
    ]


def _stages(runs: list[RunStats], totals: _RisingTotals) -> list[Metric]:
    calls = _gauge("stage_parallel_calls", "The parallel calls in force.", "tag", "rank", "stage")
    stuck = _gauge("stage_stuck_seconds", "How long the work in hand has lasted.", "tag", "rank", "stage")
    for run in runs:
        for stage in run.stages:
            totals.add("stage_elements", run, stage.elements_out, stage.name)
            totals.add("stage_bytes", run, stage.bytes_out, stage.name)
            totals.add("stage_cpu_seconds", run, stage.cpu, stage.name)
            for state in ("work", "starved", "blocked", "handoff"):
                totals.add("stage_seconds", run, getattr(stage, state), stage.name, state)
    latest = {(*_run_labels(run), stage.name): stage for run in runs for stage in run.stages}
    for labels, stage in latest.items():
        calls.add_metric(labels, stage.parallelism)
        stuck.add_metric(labels, stage.stuck)
    return [
        totals.counter("stage_elements", "Elements a stage has made, read-ahead included.", "stage"),
        totals.counter("stage_bytes", "Their estimated size.", "stage"),
        totals.counter("stage_seconds", "A stage's time in each state.", "stage", "state"),
        totals.counter("stage_cpu_seconds", "The CPU time of a stage's work.", "stage"),
        calls,
        stuck,
    ]


def _verdicts(snapshot: Snapshot) -> list[Metric]:
    share = _gauge("waiting_share", "The share of the loop's time spent waiting for data.", "tag")
    bound = _gauge("input_bound", "1 if the diagnosis of this tag is input bound.", "tag")
    bottleneck = _gauge("bottleneck", "1 for the stage that the loop waits for.", "tag", "stage", "label")
    for tag in dict.fromkeys(run.tag for run in snapshot.runs):
        job = Job(Snapshot(runs=[run for run in snapshot.runs if run.tag == tag], tag=tag))
        share.add_metric([tag], job.parts.waiting_share)
        bound.add_metric([tag], job.input_bound)
        if job.lead and (stage := job.lead.bottleneck):
            bottleneck.add_metric([tag, stage.name, label(stage)], 1)
    job = Job(snapshot)
    return [
        share,
        bound,
        bottleneck,
        GaugeMetricFamily(
            _PREFIX + "job_waiting_share", "The whole job's waiting share.", job.parts.waiting_share
        ),
        GaugeMetricFamily(_PREFIX + "job_input_bound", "1 if the whole job is input bound.", job.input_bound),
    ]
