"""The pipeline drawn from its sources down to the loop, with each stage's shares of time."""

from typing import NamedTuple
from xml.etree.ElementTree import Element

from raydata_stats.diagnosis.runs import label, timed_elements, unit, waiting_share
from raydata_stats.diagnosis.verdict import TimeShares, Verdict, time_shares
from raydata_stats.report.formatting import counted, duration
from raydata_stats.report.html.charts import WIDTH, legend, svg, text
from raydata_stats.report.markup import el
from raydata_stats.report.tables import SHARES
from raydata_stats.stats.telemetry import StageStats

_ROW, _INDENT, _BAR_LEFT, _BAR_WIDTH = 44, 16, 420, 450


class _Point(NamedTuple):
    x: float
    y: float


def pipeline(verdict: Verdict) -> list[Element]:
    run = verdict.total
    takers = {stage.name: stage.parent for stage in run.stages}
    takers |= {source: stage.name for stage in run.stages for source in stage.inputs}
    places = _places(run.stages, takers)
    loop = _Point(18.0, _ROW * (len(run.stages) + 0.5))
    left = max(x for x, _ in places.values()) + 20
    drawing = svg(WIDTH, _ROW * (len(run.stages) + 1), "The pipeline's stages and their shares of time")
    slowest = verdict.bottleneck.name if verdict.bottleneck else None
    if slowest in places:
        y = places[slowest].y - _ROW / 2
        drawing.append(el("rect", x=0, y=y, width=WIDTH, height=_ROW, rx=8, style="fill:var(--tint)"))
    for stage in run.stages:
        (x, y), (to_x, to_y) = places[stage.name], places.get(takers[stage.name], loop)
        path = f"M{x},{y} V{to_y - _ROW * 0.7} C{x},{to_y - 12} {to_x},{to_y - 24} {to_x},{to_y}"
        dashes = "3 3" if stage.parent else "none"
        drawing.append(el("path", d=path, style="fill:none;stroke:var(--soft)", stroke_dasharray=dashes))
    for stage in run.stages:
        own, shares = verdict.model.loads[stage.name].own, time_shares(run, verdict.model, stage)
        row = (label(stage), _details(stage), shares, own)
        drawing.extend(_row(places[stage.name], left, *row, slowest=stage.name == slowest))
    waiting, step = waiting_share(run), run.consumer.stepping / timed_elements(run)
    taken = counted(run.consumer.delivered, unit(run))
    drawing.extend(
        _row(loop, left, "Your loop", taken, TimeShares(1 - waiting, waiting, 0, 0), step, slowest=False)
    )
    return [legend({name: name.lower() for name in SHARES}), el("div", drawing, class_="wide")]


def _places(stages: list[StageStats], takers: dict[str, str]) -> dict[str, _Point]:
    """A stage sits above the one that takes from it; later inputs and inner datasets branch to the right."""
    by_name = {stage.name: stage for stage in stages}
    depths: dict[str, int] = {}
    for stage in reversed(stages):
        taker = by_name.get(takers[stage.name])
        branches = taker is not None and taker.inputs[:1] != [stage.name]
        depths[stage.name] = depths.get(takers[stage.name], 0) + branches
    return {
        s.name: _Point(18.0 + _INDENT * min(depths[s.name], 6), _ROW * (i + 0.5))
        for i, s in enumerate(stages)
    }


def _details(stage: StageStats) -> str:
    details = [stage.location]
    if stage.workers:
        details.append(counted(stage.parallelism, stage.workers.removesuffix("s")))
    if stage.prefetches:
        details.append(f"buffer of {stage.capacity:,}")
    if stage.autotuned:
        details.append("autotuned")
    return " · ".join(filter(None, details))


def _row(
    place: _Point,
    left: float,
    name: str,
    details: str,
    shares: TimeShares,
    own: float,
    slowest: bool,
) -> list[Element]:
    x, y = place
    room = int((_BAR_LEFT - left) / 8.4)
    row = [
        el("circle", cx=x, cy=y, r=6, style=f"fill:var(--{'bad' if slowest else 'soft'})"),
        text(name, left, y - 2 if details else y + 5, "slowest" * slowest, room=room),
        text(details, left, y + 14, "soft", room=room + 8),
        text(duration(own), WIDTH - 12, y + 5, "slowest" * slowest, "end"),
        el("rect", x=_BAR_LEFT, y=y - 9, width=_BAR_WIDTH, height=18, style="fill:var(--page)"),
    ]
    start, scale = float(_BAR_LEFT), _BAR_WIDTH / max(sum(shares), 1)
    for state, share in zip(SHARES, shares, strict=True):
        hint, style = el("title", f"{state}: {share:.0%}"), f"fill:var(--{state.lower()})"
        row.append(el("rect", hint, x=start, y=y - 9, width=share * scale, height=18, style=style))
        start += share * scale
    return [*row, text(f"{shares.working:.0%}", _BAR_LEFT + _BAR_WIDTH + 38, y + 4, "soft", "end")]
