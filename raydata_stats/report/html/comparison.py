"""The page that `compare` writes."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from raydata_stats.diagnosis.comparison import Comparison, Pair
from raydata_stats.report import comparison as words
from raydata_stats.report import markup
from raydata_stats.report.formatting import duration, figure
from raydata_stats.report.html.charts import legend
from raydata_stats.report.html.document import bar_row, document, scrollable, section, tiles
from raydata_stats.report.markup import el

_COLOURS = {"before": "line5", "after": "working"}


def render_comparison(comparisons: list[Comparison], before: str, after: str) -> str:
    sections = (part for each in comparisons for part in _sections(each))
    return document(f"{before} → {after}", "comparison", sections)


def _sections(comparison: Comparison) -> Iterator[Element]:
    mood = "" if not comparison.beyond_noise else "bound" if comparison.slower > 0 else "free"
    card = el("section", class_=f"verdict {mood}")
    if comparison.after.tag:
        card.append(el("p", comparison.after.tag, class_="tag"))
    figures = {
        f"{comparison.unit}s a second": " → ".join(map(figure, comparison.throughput)),
        "waiting for data": " → ".join(map("{:.0%}".format, comparison.waiting)),
    }
    first, _, rest = words.headline(comparison).partition(". ")
    card.extend([el("h2", f"{first}."), el("p", rest), tiles(figures)])
    yield card
    hint = f"Own time for each {comparison.unit} delivered to the loop, divided among parallel calls."
    for title, pairs in words.timings(comparison).items():
        longest = max(seconds or 0 for pair in pairs for seconds in pair[1:]) or 1
        yield section(f"{title}s", hint, legend(_COLOURS), *(_row(pair, longest) for pair in pairs))
    if (origins := words.origin_table(comparison, only_differences=False)).rows:
        yield section(
            "Runs",
            "When and how they were made, and the settings that differ.",
            scrollable(markup.table(origins)),
        )


def _row(pair: Pair, longest: float) -> Element:
    both = pair.before, pair.after
    bars = [
        ((seconds or 0) / longest, colour) for seconds, colour in zip(both, _COLOURS.values(), strict=True)
    ]
    return bar_row(
        el("span", pair.name), bars, " → ".join("-" if each is None else duration(each) for each in both)
    )
