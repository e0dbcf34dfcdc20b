"""A comparison of two runs, in words, tables and plain data."""

from collections.abc import Iterator
from typing import Any

from raydata_stats.diagnosis.comparison import Comparison, Pair
from raydata_stats.report.formatting import duration, figure, printable, times
from raydata_stats.report.tables import Table

_MOST_HOTSPOTS = 8


def headline(comparison: Comparison) -> str:
    before, after = comparison.throughput
    rates = f"from {figure(before)} to {figure(after)} {comparison.unit}s a second"
    ratio = max(before, after) / min(before, after)
    by = times(ratio) if ratio >= 1.95 else f"{ratio - 1:.0%}"
    word, noise = "slower" if after < before else "faster", f"the noise of {comparison.noise:.0%}"
    if comparison.beyond_noise:
        return f"{word.capitalize()} by {by}: {rates}. That is beyond {noise}."
    return f"No clear change: {rates}. {by} {word} is within {noise}."


def waiting(comparison: Comparison) -> str:
    before, after = comparison.waiting
    return f"The loop waited for data {before:.0%} of the time before, and {after:.0%} after."


def timings(comparison: Comparison) -> dict[str, list[Pair]]:
    both = {"Stage": comparison.stages, "Hotspot": comparison.hotspots[:_MOST_HOTSPOTS]}
    return {title: pairs for title, pairs in both.items() if pairs}


def timing_table(title: str, pairs: list[Pair]) -> Table:
    def shown(seconds: float | None) -> str:
        return "-" if seconds is None else duration(seconds)

    return Table(
        [title, "Before", "After", "Change"],
        [[pair.name, shown(pair.before), shown(pair.after), change(pair)] for pair in pairs],
    )


def change(pair: Pair) -> str:
    seconds = (pair.after or 0) - (pair.before or 0)
    return ("-" if seconds < 0 else "+") + duration(abs(seconds))


def origin_table(comparison: Comparison, only_differences: bool) -> Table:
    before, after = comparison.before.total.origin, comparison.after.total.origin
    rows = [[name, before.get(name, "-"), after.get(name, "-")] for name in before | after]
    for name, values in comparison.differences.items():
        rows.append([name, *("-" if value is None else str(value) for value in values)])
    return Table(
        ["Run", "Before", "After"], [row for row in rows if row[1] != row[2] or not only_differences]
    )


def text(comparisons: list[Comparison]) -> str:
    return "\n\n".join(section for each in comparisons for section in _sections(each, len(comparisons) > 1))


def _sections(comparison: Comparison, with_tag: bool) -> Iterator[str]:
    tag = f"[{printable(comparison.after.name)}] " if with_tag else ""
    yield f"{tag}{headline(comparison)}\n{waiting(comparison)}"
    for title, pairs in timings(comparison).items():
        yield str(timing_table(f"{title}, for each {comparison.unit}", pairs))
    if (origins := origin_table(comparison, only_differences=True)).rows:
        yield str(origins)


def plain(comparison: Comparison) -> dict[str, Any]:
    def both(values: tuple[Any, Any]) -> dict[str, Any]:
        return dict(zip(("before", "after"), values, strict=True))

    return {
        "tag": comparison.after.tag,
        "unit": comparison.unit,
        "throughput": both(comparison.throughput),
        "waiting_share": both(comparison.waiting),
        "slower": comparison.slower,
        "noise": comparison.noise,
        "beyond_noise": comparison.beyond_noise,
        "stages": [pair._asdict() for pair in comparison.stages],
        "hotspots": [pair._asdict() for pair in comparison.hotspots],
        "settings": {name: both(values) for name, values in comparison.differences.items()},
        "origin": both((comparison.before.total.origin, comparison.after.total.origin)),
    }
