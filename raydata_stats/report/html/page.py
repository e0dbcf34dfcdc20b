"""The report's sections, in reading order."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from raydata_stats.diagnosis.hotspots import Hotspot
from raydata_stats.diagnosis.job import Job, Loop
from raydata_stats.diagnosis.runs import label, observed_rate, unit
from raydata_stats.diagnosis.verdict import Verdict
from raydata_stats.report import markup, overview, tables
from raydata_stats.report.advice import advice_of
from raydata_stats.report.diagnosis import MOST_LOOPS, caveats
from raydata_stats.report.formatting import duration, figure, one, plural, times
from raydata_stats.report.html import charts
from raydata_stats.report.html.document import bar_row, document, scrollable, section, tiles
from raydata_stats.report.html.pipeline import pipeline
from raydata_stats.report.html.stall import worst_stall
from raydata_stats.report.markup import el
from raydata_stats.report.sentences import findings, hotspot_detail, most_gain, notes, obstacle
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.telemetry import RunStats, TimelinePoint

_WALL_COLOURS = ("line5", "starved", "working", "blocked")
_FEW_ELEMENTS = 10
_MOST_HOTSPOTS = 6


def render_report(snapshot: Snapshot, title: str) -> str:
    """The whole HTML document for a snapshot."""
    job, missing = Job(snapshot), [el("p", line, class_="note") for line in caveats(snapshot)]
    parts = [*([el("section", *missing)] if missing else []), *([_overview(job)] if job.loops else [])]
    for loop in job.loops[:MOST_LOOPS]:
        for verdict in loop.verdicts[:MOST_LOOPS]:
            parts += _sections(job, loop, verdict)
    return document(title, "input pipeline report", [*parts, *_recorded(snapshot)])


def _sections(job: Job, loop: Loop, verdict: Verdict) -> Iterator[Element]:
    run = verdict.total
    if len(job.verdicts) > 1:
        built = [el("small", f"built at {place}") for place in run.site[:1]]
        yield el("h1", verdict.name or "untagged", *built, class_="loader")
        if said := list(_said(job, verdict)):
            yield el("section", *said)
    if verdict.hotspots:
        whose = label(verdict.bottleneck) if verdict.bottleneck else "the waiting"
        yield _hotspots("Hotspots", verdict.hotspots, f"Where the time of {whose} goes, by line.")
    if verdict is loop.verdicts[0] and overview.own_time(loop):
        each = f"{duration(overview.step_seconds(loop))} {one(unit(run))}"
        yield _hotspots("The step", loop.step_hotspots, f"Where the loop's own time of {each} goes, by line.")
    if verdict is loop.verdicts[0]:
        yield from worst_stall(loop)
    if run.stages:
        hint = f"How each stage spent its time, and its own time for each {unit(run)} delivered to the loop."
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
    if (sources := tables.source_table(verdict)).rows:
        yield section("Sources", "What the loop has got of each.", scrollable(markup.table(sources)))
    title = "Ranks" if len(verdict.runs) > 1 else "Loop"
    yield section(
        title, "All passes, without start-up.", scrollable(markup.table(tables.rank_table(verdict)))
    )
    if made := tables.origin_line(verdict):
        yield el("p", made, class_="hint origin")


def _hotspots(title: str, spots: list[Hotspot], hint: str) -> Element:
    rows = []
    for spot in spots[:_MOST_HOTSPOTS]:
        name = el(
            "span",
            spot.function,
            el("small", " · ".join(filter(None, [spot.location, hotspot_detail(spot)]))),
            *[el("code", spot.source)] * bool(spot.source),
            *[el("small", spot.path)] * bool(spot.path),
        )
        colour = "starved" if (spot.waiting_share or 0) > 0.5 else "working"
        rows.append(bar_row(name, [(spot.share, colour)], f"{spot.share:.0%}"))
    key = charts.legend({"computing": "working", "waiting": "starved"})
    return section(title, hint, key, *rows)


def _said(job: Job, verdict: Verdict) -> Iterator[Element]:
    for line in (*findings(verdict), *obstacle(verdict), *most_gain(job, verdict)):
        yield el("p", line, class_="stack" * line.startswith(" "))
    for advice in (advice_of(verdict, change) for change in verdict.changes):
        yield el("div", el("b", times(advice.predicted_speedup)), el("span", str(advice)), class_="advice")
    yield from (el("p", note, class_="stack" if note.startswith(" ") else "note") for note in notes(verdict))


def _overview(job: Job) -> Element:
    css_class = "bound" if job.input_bound else "free" if job.enough_data else ""
    card, parts, lead = (
        el("section", class_=f"verdict {css_class}"),
        overview.wall_parts(job),
        job.verdicts[0],
    )
    figures = {
        "wall time": duration(sum(parts.values())),
        "waiting for data": f"{job.parts.waiting_share:.0%}",
    }
    if is_alone := len(job.verdicts) == 1:
        card.extend([el("p", lead.tag, class_="tag")] * bool(lead.tag))
        word = plural(unit(lead.total))
        figures |= {
            word: f"{lead.total.consumer.delivered:,}",
            f"{word} a second": figure(observed_rate(lead.runs)),
        }
    card.append(el("h2", overview.headline(job)))
    card.extend([*(el("p", line) for line in overview.qualifications(job)), tiles(figures)])
    bar, colours = el("div", class_="bar"), {}
    for (name, seconds), colour in zip(parts.items(), _WALL_COLOURS, strict=True):
        if seconds:
            bar.append(
                el("div", style=f"width:{seconds / sum(parts.values()):.2%};background:var(--{colour})")
            )
            colours[f"{name} {duration(seconds)}"] = colour
    card.extend([bar, charts.legend(colours)])
    card.extend(_said(job, lead) if is_alone else [scrollable(markup.table(overview.loop_table(job)))])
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
                waits.setdefault(name, []).append((now.wall, min(max(waited / spent, 0), 1)))
            for stage, fill in now.fill.items():
                fills.setdefault(f"{name}: {stage}" if len(verdict.runs) > 1 else stage, []).append(
                    (now.wall, fill)
                )
    for title, hint, curves, top in (
        ("Throughput", f"{plural(unit(verdict.total)).capitalize()} a second.", rates, 0),
        ("Waiting", "The share of the loop's time.", waits, 1),
        ("Buffer fill", "Counts the element being taken.", fills, 1),
        ("Memory", "Bytes in each process, by its last stage.", memory, 0),
    ):
        if any(len(points) > 1 for points in curves.values()):
            if len(curves) > charts.MOST_LINES:
                hint += f" {charts.MOST_LINES} of {len(curves):,} are shown."
            yield section(title, hint, *charts.lines(title, curves, "{:.0%}".format if top else _short, top))


def _intervals(run: RunStats) -> Iterator[tuple[TimelinePoint, TimelinePoint]]:
    """Each long enough to hold several elements, so that a slow loop's rate does not jump about."""
    before = TimelinePoint(0.0, 0, 0.0, 0.0)
    for now in run.points:
        if (
            now.delivered - before.delivered >= _FEW_ELEMENTS
            or now.wall - before.wall >= (run.points[-1].wall - run.consumer.startup) / 20
        ):
            yield before, now
            before = now


def _short(value: float) -> str:
    for suffix, length in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if length <= abs(value) < 1e3 * length:
            return f"{value / length:.3g}{suffix}"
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
