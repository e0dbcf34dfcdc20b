"""The report's sections, in reading order."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from raydata_stats.diagnosis.runs import label, throughput, waiting_share
from raydata_stats.diagnosis.verdict import Verdict
from raydata_stats.report import markup, tables
from raydata_stats.report.advice import advice_of
from raydata_stats.report.diagnosis import caveats, verdicts
from raydata_stats.report.formatting import duration, figure, times
from raydata_stats.report.html import charts
from raydata_stats.report.html.pipeline import pipeline
from raydata_stats.report.html.style import STYLE
from raydata_stats.report.markup import el
from raydata_stats.report.sentences import findings, headline, notes
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats, TimelinePoint

_WALL_COLOURS = ("line5", "hand-off", "starved", "working", "blocked")
_FEW_ELEMENTS = 10


def render_report(snapshot: Snapshot, title: str) -> str:
    """The whole HTML document for a snapshot."""
    main = el("main", el("h1", title, el("small", "input pipeline report")))
    if missing := caveats(snapshot):
        main.append(el("section", *(el("p", line, class_="note") for line in missing)))
    for verdict in verdicts(snapshot):
        main.extend(_sections(verdict))
    main.extend(_recorded(snapshot))
    style = Element("style")
    style.text = STYLE
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        el("title", f"{title}: input pipeline report"),
        style,
    )
    return f"<!DOCTYPE html>\n{markup.html(el('html', head, el('body', main), lang='en'))}\n"


def _section(title: str, hint: str, *content: Element) -> Element:
    return el("section", el("h3", title), el("p", hint, class_="hint"), *content)


def _scrollable(content: Element) -> Element:
    return el("div", content, class_="wide")


def _sections(verdict: Verdict) -> Iterator[Element]:
    run = verdict.total
    yield _answer(verdict)
    if run.stages:
        hint = "How each stage spent its time, and its own time for each element delivered to the loop."
        yield _section("Pipeline", hint, *pipeline(verdict))
    yield el("div", *_over_time(verdict), class_="charts")
    timings = [(label(stage), stage.own_time) for stage in run.stages if not stage.prefetches]
    timings += [("The loop's wait", run.consumer.waits), ("The loop's step", run.consumer.steps)]
    if timings := [(name, values) for name, values in timings if values.count]:
        hint = "Each stage's own time for one call or element, without start-up and warm-up."
        yield _section("Latency", hint, _scrollable(charts.distributions(timings, duration, "Latency")))
    if run.stages:
        yield _section(
            "Stages", "Counts include read-ahead.", _scrollable(markup.table(tables.stage_table(verdict)))
        )
    title = "Ranks" if len(verdict.runs) > 1 else "Loop"
    yield _section(title, tables.wall_time(verdict), _scrollable(markup.table(tables.rank_table(verdict))))


def _answer(verdict: Verdict) -> Element:
    css_class = "bound" if verdict.input_bound else "free" if verdict.enough_data else ""
    card = el("section", class_=f"verdict {css_class}")
    if verdict.tag:
        card.append(el("p", verdict.tag, class_="tag"))
    card.append(el("h2", headline(verdict)))
    card.extend(el("p", finding) for finding in findings(verdict))
    for advice in advice_of(verdict):
        card.append(
            el("div", el("b", times(advice.predicted_speedup)), el("span", str(advice)), class_="advice")
        )
    card.extend(el("p", note, class_="note") for note in notes(verdict))
    parts = tables.wall_parts(verdict)
    tiles = {
        "elements delivered": f"{verdict.total.consumer.delivered:,}",
        "elements a second": figure(sum(map(throughput, verdict.runs))),
        "waiting for data": f"{waiting_share(verdict.total):.0%}",
        "wall time": duration(sum(parts.values())),
    }
    figures = (el("div", el("b", value), el("span", name), class_="tile") for name, value in tiles.items())
    card.append(el("div", *figures, class_="tiles"))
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
    for run in sorted(verdict.runs, key=lambda run: not verdict.is_straggler(run)):
        name = tables.rank_name(verdict, run)
        for before, now in _intervals(run):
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
    ):
        if any(len(points) > 1 for points in series.values()):
            if len(series) > charts.MOST_LINES:
                hint += f" {charts.MOST_LINES} of {len(series):,} are shown."
            yield _section(title, hint, *charts.lines(title, series, "{:.0%}".format if top else _short, top))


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
        yield _section("Recorded histograms", hint, *map(_scrollable, content))
    counts = [each for each in (tables.scalar_table(snapshot), tables.counter_table(snapshot)) if each.rows]
    yield el("div", *(el("section", _scrollable(markup.table(each))) for each in counts), class_="charts")
