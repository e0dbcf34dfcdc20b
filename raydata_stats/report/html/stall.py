"""The worst stall of a loop, drawn with what each stage and worker was doing meanwhile."""

from collections.abc import Iterator
from datetime import datetime
from xml.etree.ElementTree import Element

from raydata_stats.diagnosis.job import Loop
from raydata_stats.report import trace
from raydata_stats.report.formatting import duration
from raydata_stats.report.html.charts import WIDTH, legend, svg, text
from raydata_stats.report.html.document import scrollable, section
from raydata_stats.report.markup import el
from raydata_stats.stats.spans import Spans

_LEFT, _ROW, _MOST_ROWS = 300, 22, 24
_SHORTEST = 1e-3  # seconds, for a wait to be worth a picture
_COLOURS = {trace.WAIT: "starved", trace.STEP: "line2", trace.WORK: "working"}


def worst_stall(loop: Loop) -> Iterator[Element]:
    kept = [(run, Spans.from_text(run.spans)) for run in loop.runs if not run.fed]
    stalls = [
        (run, spans, wait) for run, spans in kept for wait in spans.waits if [wait.number] == spans.stalls[:1]
    ]
    run, spans, stall = max(stalls, key=lambda each: each[2].stop - each[2].start, default=(None, None, None))
    if run is None or spans is None or stall is None or (seconds := stall.stop - stall.start) < _SHORTEST:
        return
    around = [wait for wait in spans.waits if abs(wait.number - stall.number) <= 4]
    begin, end = (
        max(around[0].start, stall.start - 4 * seconds),
        min(around[-1].stop, stall.stop + 4 * seconds),
    )
    rows = trace.rows(loop, run.rank)
    rows = (rows if len(rows) <= _MOST_ROWS else [row for row in rows if not row.is_worker])[:_MOST_ROWS]

    def x(time: float) -> float:
        return _LEFT + (min(max(time, begin), end) - begin) / (end - begin) * (WIDTH - _LEFT)

    bottom = _ROW * len(rows)
    drawing = svg(WIDTH, bottom + 22, "The worst stall")
    band = {"x": x(stall.start), "y": 0, "width": x(stall.stop) - x(stall.start), "height": bottom}
    drawing.append(el("rect", style="fill:var(--tint)", **band))
    for place, row in enumerate(rows):
        name = row.name[row.name.rindex("worker") :] if row.is_worker else row.name
        drawing.append(text(name, 18 * row.is_worker, _ROW * place + 16, "soft" * row.is_worker, room=38))
        for each in (
            each for each in row.slices if each.kind in _COLOURS and each.stop > begin and each.start < end
        ):
            box = {
                "x": x(each.start),
                "y": _ROW * place + 4,
                "width": max(x(each.stop) - x(each.start) - 1, 0.7),
            }
            hint = el("title", f"{each.name}: {duration(each.stop - each.start)}")
            drawing.append(
                el("rect", hint, height=_ROW - 8, style=f"fill:var(--{_COLOURS[each.kind]})", **box)
            )
    drawing.extend(
        [
            text("0 s", _LEFT, bottom + 16, "soft"),
            text(duration(end - begin), WIDTH, bottom + 16, "soft", "end"),
        ]
    )
    when = f"{datetime.fromtimestamp(stall.start):%H:%M:%S}" + (
        "" if run.rank is None else f" on rank {run.rank}"
    )
    key = legend(
        {"waiting": _COLOURS[trace.WAIT], "step": _COLOURS[trace.STEP], "working": _COLOURS[trace.WORK]}
    )
    yield section(
        "The worst stall", f"The loop waited {duration(seconds)} at {when}.", key, scrollable(drawing)
    )
