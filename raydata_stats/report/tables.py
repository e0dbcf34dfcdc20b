"""Figures as rows of text, for the terminal and for HTML."""

from collections import Counter
from typing import NamedTuple

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from raydata_stats.diagnosis.runs import label, throughput, timed_elements, unit, waiting_share
from raydata_stats.diagnosis.sources import delivered
from raydata_stats.diagnosis.verdict import Verdict, time_shares
from raydata_stats.report.formatting import counted, duration, figure, plural, printable, size
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats

QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
SHARES = ("Working", "Starved", "Blocked", "Hand-off")
_GAP = 2
_EXPENDABLE = (
    "p95",
    "Wait p95",
    "Bytes",
    "In",
    "p99",
    "p50",
    "Out",
    "Blocked",
    "Memory",
    "Mean",
    "Min",
    "Wait p99",
    "Passes",
    "Time",
)


class Table(NamedTuple):
    """The first column names a row; the others are figures."""

    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        """Cells go to rich as `Text`, so that it reads nothing in a name as markup."""
        table = rich.table.Table(box=None, padding=(0, 0, 0, _GAP), pad_edge=False)
        for index, name in enumerate(self.header):
            table.add_column(Text(name), justify="right" if index else "left", no_wrap=True)
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console = Console(width=self._width(), force_terminal=False, legacy_windows=False)
        lines = "".join(segment.text for segment in console.render(table)).splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def _width(self) -> int:
        columns = zip(self.header, *self.rows, strict=True)
        widths = [max(cell_len(printable(cell)) for cell in column) for column in columns]
        return sum(widths) + _GAP * (len(widths) - 1)

    def fitted(self, width: float) -> "Table":
        """Without its least telling columns, as far as that is needed to fit in `width`."""
        table = self
        for name in _EXPENDABLE:
            if name in table.header and table._width() > width:
                at = table.header.index(name)
                header, *rows = (row[:at] + row[at + 1 :] for row in (table.header, *table.rows))
                table = Table(header, rows)
        return table


def stage_table(verdict: Verdict) -> Table:
    run = verdict.total
    nodes: dict[str, Counter[str]] = {}  # the workers on each machine, or 0 where the stage itself works
    for stage in (stage for each in verdict.runs for stage in each.stages if stage.node):
        nodes.setdefault(stage.name, Counter()).update(stage.worker_nodes or {stage.node: 0})
    on_cluster = len(set().union(*nodes.values())) > 1 or run.cores > run.machine_cores
    rows, has_memory = [], any(stage.memory for stage in run.stages)
    for stage in run.stages:
        load = verdict.model.loads[stage.name]
        row = [
            label(stage) + (f" x{load.parallelism}" if load.workers else ""),
            f"{stage.elements_in:,}" if stage.inputs else "-",
            f"{stage.elements_out:,}",
            size(stage.bytes_out),
            *[size(stage.memory) if stage.memory else "-"] * has_memory,
            duration(load.own),
            *("-" if stage.prefetches else duration(stage.own_time.quantile(q)) for q in QUANTILES.values()),
            *(f"{share:.0%}" for share in time_shares(run, verdict.model, stage)),
        ]
        if on_cluster:
            places = [
                node + f" x{workers}" * bool(workers)
                for node, workers in sorted(nodes.get(stage.name, Counter()).items())
            ]
            row.append(", ".join(places) if len(places) < 3 else counted(len(places), "node"))
        rows.append(row)
    header = ["Stage", "In", "Out", "Bytes", *["Memory"] * has_memory, "Own/delivered", *QUANTILES, *SHARES]
    return Table(header + ["Node"] * on_cluster, rows)


def rank_table(verdict: Verdict) -> Table:
    def row(name: str, run: RunStats, rate: float) -> list[str]:
        loop = run.consumer
        waits = (duration(loop.waits.quantile(q)) for q in QUANTILES.values())
        step = duration(loop.stepping / timed_elements(run))
        return [name, f"{loop.delivered:,}", figure(rate), f"{waiting_share(run):.0%}", *waits, step]

    rows = [row(rank_name(verdict, run), run, throughput(run)) for run in verdict.runs]
    if len(rows) > 1:
        rows.append(row("All", verdict.total, sum(map(throughput, verdict.runs))))
    waits = (f"Wait {name}" for name in QUANTILES)
    return Table(
        ["", plural(unit(verdict.total)).capitalize(), "Per second", "Waiting", *waits, "Step"], rows
    )


def source_table(verdict: Verdict) -> Table:
    """Without rows, unless the pipeline mixes or packs."""
    sources = delivered(verdict.runs)
    elements, tokens = (sum(getattr(each, name) for each in sources) for name in ("elements", "tokens"))
    rows = []
    for each in sources:
        row = [each.source + " (ran out)" * each.ran_out, f"{each.elements:,}"]
        row += [f"{each.elements / max(elements, 1):.1%}", f"{each.passes:,}"]
        if tokens:
            row += [f"{each.tokens:,}", f"{each.tokens / tokens:.1%}", figure(each.tokens_per_second)]
        rows.append(row)
    return Table(
        ["Source", "Delivered", "Share", "Pass", *["Tokens", "Of tokens", "Tokens/s"] * bool(tokens)], rows
    )


def rank_name(verdict: Verdict, run: RunStats) -> str:
    name = "Loop" if run.rank is None else f"Rank {run.rank}"
    return f"{name} (straggler)" if verdict.is_straggler(run) else name


def origin_line(verdict: Verdict) -> str:
    first = ("date", "machine", "script", "arguments")
    return "; ".join(
        text if name in first else f"{name} {text}" for name, text in verdict.total.origin.items()
    )


def histogram_table(snapshot: Snapshot) -> Table:
    rows = []
    for name, values in sorted(snapshot.histograms.items()):
        figures = (values.mean, *map(values.quantile, (0, *QUANTILES.values(), 1)))
        rows.append([name, f"{values.count:,}", *map(figure, figures)])
    return Table(["Histogram", "Count", "Mean", "Min", *QUANTILES, "Max"], rows)


def scalar_table(snapshot: Snapshot) -> Table:
    return Table(["Scalar", "Value"], [[name, f"{v:,.15g}"] for name, v in sorted(snapshot.scalars.items())])


def counter_table(snapshot: Snapshot) -> Table:
    rows = [
        [f"{name} {counter_label}".rstrip(), f"{value:,.15g}"]
        for name, labels in sorted(snapshot.counters.items())
        for counter_label, value in sorted(labels.items())
    ]
    return Table(["Counter", "Value"], rows)
