"""Line charts and distributions, as SVG."""

import math
from collections.abc import Callable
from xml.etree.ElementTree import Element

import numpy as np

from raydata_stats.report.formatting import duration, printable
from raydata_stats.report.markup import el
from raydata_stats.stats.histogram import Histogram

WIDTH = 1000
MOST_LINES = 6
Points = list[tuple[float, float]]


def svg(width: float, height: float, description: str) -> Element:
    return el("svg", viewBox=f"0 0 {width} {height}", role="img", aria_label=description)


def text(words: str, x: float, y: float, style: str = "", anchor: str = "start", room: int = 80) -> Element:
    """Words that do not fit in `room` characters are cut, and shown whole under the pointer."""
    words = printable(words)
    parts = [words] if len(words) <= room else [words[: room - 1] + "…", el("title", words)]
    return el("text", *parts, x=x, y=y, class_=style, text_anchor=anchor)


def legend(colours: dict[str, str]) -> Element:
    keys = (
        el("span", el("i", style=f"background:var(--{colour})"), name) for name, colour in colours.items()
    )
    return el("div", *keys, class_="legend")


def lines(
    title: str, curves: dict[str, Points], show: Callable[[float], str], top: float = 0
) -> list[Element]:
    """Values against seconds, from zero to `top` or to a round number above them all."""
    left, right, high, low = 46, 300, 12, 142
    curves = dict(list(curves.items())[:MOST_LINES])
    end = max(x for points in curves.values() for x, _ in points) or 1.0
    top = top or _round_up(max(y for points in curves.values() for _, y in points))
    chart = svg(right + 4, low + 22, title)
    for part, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        y = low - part * (low - high)
        chart.append(el("line", x1=left, x2=right, y1=y, y2=y, class_="grid"))
        chart.append(text(show(part * top), left - 6, y + 4, "soft", "end"))
        chart.append(text(duration(part * end), left + part * (right - left), low + 18, "soft", anchor))
    colours = {name: f"line{index}" for index, name in enumerate(curves)}
    for name, points in curves.items():
        path = " ".join(
            f"{left + x / end * (right - left):.1f},{low - y / top * (low - high):.1f}" for x, y in points
        )
        style = f"fill:none;stroke:var(--{colours[name]});stroke-width:1.8;stroke-linejoin:round"
        chart.append(el("polyline", el("title", name), points=path, style=style))
    return [chart, legend(colours)] if len(curves) > 1 else [chart]


def distributions(
    histograms: list[tuple[str, Histogram]], show: Callable[[float], str], title: str
) -> Element:
    """A row for each histogram, on one logarithmic axis. Values at or below zero join the first bar."""
    left, right, row, bars = 300, 820, 38, 87
    positive = [
        value for _, each in histograms for value in (each.quantile(0.01), each.max) if value > 0
    ] or [1]
    last = math.floor(math.log10(min(max(positive), 1e20))) + 1
    first = min(max(math.floor(math.log10(min(positive))), last - 12), last - 1)
    bottom = row * len(histograms) + 4
    chart = svg(WIDTH, bottom + 22, title)
    for power in range(first, last + 1, 1 + (last - first) // 8):
        x = left + (power - first) / (last - first) * (right - left)
        chart.append(el("line", x1=x, x2=x, y1=0, y2=bottom, class_="grid"))
        chart.append(text(show(10.0**power), x, bottom + 16, "soft", "middle"))
    bars = min(bars, 12 * (last - first))  # no narrower than two of the histogram's own buckets
    width = (right - left) / bars
    for index, (name, histogram) in enumerate(histograms):
        base = row * (index + 1)
        limits, counts = histogram.buckets()
        values = np.clip(np.minimum(limits, histogram.max), 10.0**first, 10.0**last)
        heights, edges = np.histogram(np.log10(values), bars, (first, last), weights=counts)
        for bar in np.flatnonzero(heights):
            height = max(heights[bar] / heights.max() * (row - 8), 2)
            hint = el("title", f"{heights[bar]:,} up to {show(10 ** edges[bar + 1])}")
            place = {"x": left + bar * width, "y": base - height, "width": width - 1, "height": height}
            chart.append(el("rect", hint, style="fill:var(--working)", **place))
        middle = f"p50 {show(histogram.quantile(0.5))} · p99 {show(histogram.quantile(0.99))}"
        chart.append(el("line", x1=0, x2=WIDTH, y1=base, y2=base, class_="grid"))
        chart.extend([text(name, 0, base - 10, room=38), text(middle, WIDTH, base - 10, "soft", "end")])
    return chart


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * unit >= value)
