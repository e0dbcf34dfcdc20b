"""Snapshots as TensorBoard events, at steps that rise."""

import operator
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from raydata_stats.diagnosis.job import Job
from raydata_stats.diagnosis.runs import active, timed_elements
from raydata_stats.report import overview
from raydata_stats.report.diagnosis import caveats
from raydata_stats.report.event_files import EventFiles
from raydata_stats.report.formatting import printable
from raydata_stats.report.sentences import sentences
from raydata_stats.report.tables import QUANTILES, stage_table
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.summary import encode_summary
from raydata_stats.stats.telemetry import RunStats


class _Progress(NamedTuple):
    """How far a loop has come, without its first element."""

    elements: int = 0
    waiting_seconds: float = 0.0
    active_seconds: float = 0.0
    """Waiting and stepping."""
    tokens: int = 0


class EventWriter:
    """Writes to one log directory, going on from the last step that it finds there.

    `delivered` is the aggregator's count of elements now. After a restart that count is not known until
    the iterators have reported again, and so it is left out.
    """

    def __init__(self, logdir: str, delivered: int | None = None, user_steps: bool = False) -> None:
        self.logdir = logdir
        self.user_steps = user_steps
        self._files = EventFiles(logdir)
        self._step = self._files.last_step
        # The step of an event is this plus the count of delivered elements.
        self._offset = None if delivered is None else max(self._step - delivered, 0)
        self._written: tuple[int, bytes] = (0, b"")
        self._progress: dict[str, _Progress] = {}

    def write(self, snapshot: Snapshot, delivered: int, step: int | None = None) -> None:
        """Writes at the user's `step`. Without one it writes only if there are new elements or totals."""
        counters = Summary(
            value=[
                Summary.Value(tag=f"counters/{name.lstrip('/')}/{label}".rstrip("/"), simple_value=value)
                for name, labels in sorted(snapshot.counters.items())
                for label, value in sorted(labels.items())
            ]
        )
        totals = encode_summary(snapshot) + counters.SerializeToString()  # which parses as one message
        if step is not None:
            self.user_steps = True
        elif (delivered, totals) != self._written:
            step = self._automatic_step(delivered)
        else:
            if self._step >= 0 and any(self._since_last_write(run).elements > 0 for run in snapshot.runs):
                self._append(self._step, Summary(), snapshot)  # the telemetry has come after its totals
            return
        summary = Summary.FromString(totals)
        for value in summary.value:
            if value.HasField("histo"):
                _trim(value.histo)
        for name, histogram in sorted(snapshot.histograms.items()):
            summary.value.extend(_percentiles(name, histogram))
        self._append(step, summary, snapshot)
        self._step, self._written = step, (delivered, totals)

    def _append(self, step: int, summary: Summary, snapshot: Snapshot) -> None:
        summary.value.extend(self._telemetry(snapshot))
        self._files.append(step, summary)
        self._progress = {run.run: _progress(run) for run in snapshot.runs}

    def _automatic_step(self, delivered: int) -> int:
        if self.user_steps:
            return max(self._step, 0)
        if self._offset is None:
            self._offset = max(self._step + 1 - delivered, 0)
        return max(self._offset + delivered, self._step + 1)

    def _telemetry(self, snapshot: Snapshot) -> Iterator[Summary.Value]:
        """For each tag whose loop has gone on: its rates since the last write, percentiles and verdict."""
        by_tag: dict[str, list[RunStats]] = {}
        for run in snapshot.runs:
            by_tag.setdefault(run.tag, []).append(run)
        for tag, runs in by_tag.items():
            moved = [each for each in map(self._since_last_write, runs) if each.active_seconds > 0]
            if not moved:
                continue
            job = Job(Snapshot(runs=runs, tag=tag))
            verdict = job.verdicts[0]
            group = f"input_{tag}" if tag else "input"
            throughput = sum(each.elements / each.active_seconds for each in moved)
            share = sum(max(each.waiting_seconds, 0) for each in moved) / sum(
                each.active_seconds for each in moved
            )
            yield Summary.Value(tag=f"{group}/elements_per_second", simple_value=throughput)
            if tokens := sum(each.tokens / each.active_seconds for each in moved):
                yield Summary.Value(tag=f"{group}/tokens_per_second", simple_value=tokens)
            yield Summary.Value(tag=f"{group}/waiting_share", simple_value=share)
            yield from _percentiles(f"{group}/wait_seconds", verdict.total.consumer.waits)
            for stage in verdict.total.stages:
                yield from _percentiles(f"{group}/{stage.name}/own_seconds", stage.own_time)
            yield _text(f"{group}/verdict", _verdict_text(job, snapshot))

    def _since_last_write(self, run: RunStats) -> _Progress:
        now, before = _progress(run), self._progress.get(run.run, _Progress())
        return _Progress(*map(operator.sub, now, before))


def _progress(run: RunStats) -> _Progress:
    elements, tokens = timed_elements(run), sum(stage.tokens_delivered for stage in run.stages)
    return _Progress(elements if run.consumer.delivered else 0, run.consumer.waiting, active(run), tokens)


def _trim(histo: HistogramProto) -> None:
    """Drops the empty buckets at both ends, which TensorBoard's default loader draws with reversed edges."""
    for end in (0, -1):
        if len(histo.bucket) > 1 and not histo.bucket[end]:
            del histo.bucket[end], histo.bucket_limit[end]


def _percentiles(name: str, histogram: Histogram) -> Iterator[Summary.Value]:
    if histogram.count:
        for suffix, share in QUANTILES.items():
            yield Summary.Value(tag=f"{name}/{suffix}", simple_value=histogram.quantile(share))


def _verdict_text(job: Job, snapshot: Snapshot) -> str:
    verdict = job.verdicts[0]
    lines = [
        overview.headline(job),
        *overview.qualifications(job),
        *sentences(job, verdict),
        *caveats(snapshot),
    ]
    text = "\n".join(map(printable, lines))
    return f"{text}\n\n{stage_table(verdict)}" if verdict.total.stages else text


def _text(name: str, text: str) -> Summary.Value:
    """TensorBoard renders text as Markdown. In an indented block, users' names stay as they are."""
    value = Summary.Value(tag=name)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.tensor_shape.SetInParent()
    value.tensor.string_val.append(textwrap.indent(text, "    ").encode())
    return value
