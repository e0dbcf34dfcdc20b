"""The report's sections, in reading order."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from raydata_stats.diagnosis.hotspots import Hotspot
from raydata_stats.diagnosis.runs import label, throughput, waiting_share
from raydata_stats.diagnosis.verdict import Verdict
from raydata_stats.report import markup, tables
from raydata_stats.report.advice import advice_of
from raydata_stats.report.diagnosis import caveats, verdicts
from raydata_stats.report.formatting import duration, figure, times
from raydata_stats.report.html import charts
from raydata_stats.report.html.document import bar_row, document, scrollable, section, tiles
from raydata_stats.report.html.pipeline import pipeline
from raydata_stats.report.markup import el
from raydata_stats.report.sentences import findings, headline, hotspot_detail, notes, obstacle
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats, TimelinePoint

_WALL_COLOURS = ("line5", "hand-off", "starved", "working", "blocked")
_FEW_ELEMENTS = 10
_MOST_HOTSPOTS = 6


def render_report(snapshot: Snapshot, title: str) -> str:
    """The whole HTML document for a snapshot."""
    missing = [el("p", line, class_="note") for line in caveats(snapshot)]
    judged = (part for verdict in verdicts(snapshot) for part in _sections(verdict))
    parts = [*([el("section", *missing)] if missing else []), *judged, *_recorded(snapshot)]
    return document(title, "input pipeline report", parts)


def _sections(verdict: Verdict) -> Iterator[Element]:
    run = verdict.total
    yield _answer(verdict)
    if verdict.bottleneck and verdict.hotspots:
        yield _hotspots(verdict.hotspots, label(verdict.bottleneck))
    if run.stages:
        hint = "How each stage spent its time, and its own time for each element delivered to the loop."
        yield section("Pipeline", hint, *pipeline(verdict))
    yield el("div", *_over_time(verdict), class_="charts")
    timings = [(label(stage), stage.own_time) for stage in run.stages if not stage.prefetches]
    timings += [("The loop's wait", run.consumer.waits), ("The loop's step", run.consumer.steps)]
    if timings := [(name, values) for name, values in timings if values.count]:
        hint = "Each stage's own time for one call or element, without start-up and warm-up."
        yield section("Latency", hint, scrollable(charts.distributions(timings, duration, "Latency")))
    if run.stages:
        yield section(
            "Stages", "Counts include read-ahead.", scrollable(markup.table(tables.stage_table(verdict)))
        )
    title = "Ranks" if len(verdict.runs) > 1 else "Loop"
    yield section(title, tables.wall_time(verdict), scrollable(markup.table(tables.rank_table(verdict))))
    if made := tables.origin_line(verdict):
        yield el("p", made, class_="hint origin")


def _hotspots(spots: list[Hotspot], stage: str) -> Element:
    rows = []
    for spot in spots[:_MOST_HOTSPOTS]:
        name = el(
            "span",
            spot.function,
            el("small", " · ".join(filter(None, [spot.location, hotspot_detail(spot)]))),
        )
        colour = "starved" if (spot.waiting_share or 0) > 0.5 else "working"
        rows.append(bar_row(name, [(spot.share, colour)], f"{spot.share:.0%}"))
    key = charts.legend({"computing": "working", "waiting": "starved"})
    return section("Hotspots", f"Where the time of {stage} goes, by line.", key, *rows)


def _answer(verdict: Verdict) -> Element:
    css_class = "bound" if verdict.input_bound else "free" if verdict.enough_data else ""
    card = el("section", class_=f"verdict {css_class}")
    if verdict.tag:
        card.append(el("p", verdict.tag, class_="tag"))
    card.append(el("h2", headline(verdict)))
    card.extend(
        el("p", line, class_="stack" * line.startswith(" "))
        for line in (*findings(verdict), *obstacle(verdict))
    )
    for advice in advice_of(verdict):
        card.append(
            el("div", el("b", times(advice.predicted_speedup)), el("span", str(advice)), class_="advice")
        )
    card.extend(el("p", note, class_="note") for note in notes(verdict))
    parts = tables.wall_parts(verdict)
    figures = {
        "elements delivered": f"{verdict.total.consumer.delivered:,}",
        "elements a second": figure(sum(map(throughput, verdict.runs))),
        "waiting for data": f"{waiting_share(verdict.total):.0%}",
        "wall time": duration(sum(parts.values())),
    }
    card.append(tiles(figures))
    bar, colours = el("div", class_="bar"), {}
    for (name, seconds), colour in zip(parts.items(), _WALL_COLOURS, strict=True):
        if seconds:
            bar.append(
                el("div", style=f"width:{seconds / sum(parts.values()):.2%};background:var(--{colour})")
            )
            colours[f"{name} {duration(seconds)}"] = colour
    card.extend([bar, charts.legend(colours)])
    return card


def _over_time(verdict: Verdict) -> Iterator[Element]:
    rates: dict[str, charts.Points] = {}
    waits: dict[str, charts.Points] = {}
    fills: dict[str, charts.Points] = {}
    memory: dict[str, charts.Points] = {}
    for index, run in enumerate(sorted(verdict.runs, key=lambda run: not verdict.is_straggler(run))):
        name = tables.rank_name(verdict, run)
        owners = {stage.memory_owner: label(stage) for stage in run.stages if not stage.prefetches}
        for before, now in _intervals(run):
            for owner in (owner for owner in owners if owner in now.memory and not index):
                memory.setdefault(owners[owner], []).append((now.wall, now.memory[owner]))
            waited = now.waiting - before.waiting
            spent = waited + now.stepping - before.stepping
            if spent > 0:
                rates.setdefault(name, []).append((now.wall, (now.delivered - before.delivered) / spent))
                waits.setdefault(name, []).append((now.wall, waited / spent))
            for stage, fill in now.fill.items():
                fills.setdefault(f"{name}: {stage}" if len(verdict.runs) > 1 else stage, []).append(
                    (now.wall, fill)
                )
    for title, hint, series, top in (
        ("Throughput", "Elements a second.", rates, 0),
        ("Waiting", "The share of the loop's time.", waits, 1),
        ("Buffer fill", "Counts the element being taken.", fills, 1),
        ("Memory", "Bytes in each process, by its last stage.", memory, 0),
    ):
        if any(len(points) > 1 for points in series.values()):
            if len(series) > charts.MOST_LINES:
                hint += f" {charts.MOST_LINES} of {len(series):,} are shown."
            yield section(title, hint, *charts.lines(title, series, "{:.0%}".format if top else _short, top))


def _intervals(run: RunStats) -> Iterator[tuple[TimelinePoint, TimelinePoint]]:
    """Each long enough to hold several elements, so that a slow loop's rate does not jump about."""
    before = TimelinePoint(0.0, 0, 0.0, 0.0)
    for now in run.series:
        if (
            now.delivered - before.delivered >= _FEW_ELEMENTS
            or now.wall - before.wall >= run.consumer.wall / 20
        ):
            yield before, now
            before = now


def _short(value: float) -> str:
    for unit, length in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if length <= abs(value) < 1e3 * length:
            return f"{value / length:.3g}{unit}"
    return f"{value:.3g}"


def _recorded(snapshot: Snapshot) -> Iterator[Element]:
    if snapshot.histograms:
        drawn = [
            (name, each) for name, each in sorted(snapshot.histograms.items()) if each.count and each.min >= 0
        ]
        content = [charts.distributions(drawn, _short, "Recorded histograms")] if drawn else []
        content.append(markup.table(tables.histogram_table(snapshot)))
        hint = "Exact totals of all runs. Latencies are in µs, execution times in ns and sizes in bytes."
        yield section("Recorded histograms", hint, *map(scrollable, content))
    counts = [each for each in (tables.scalar_table(snapshot), tables.counter_table(snapshot)) if each.rows]
    yield el("div", *(el("section", scrollable(markup.table(each))) for each in counts), class_="charts")
