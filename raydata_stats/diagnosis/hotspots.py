"""The lines that the time of a stage, a step or a wait went to."""

from dataclasses import dataclass

from raydata_stats.stats.telemetry import LineTime, StageStats

_SMALLEST = 0.01
_MOST = 10


@dataclass(frozen=True)
class Hotspot:
    function: str
    """For a transform in a `Compose`, its class."""
    location: str
    share: float
    """The line's share of the stage's or the step's own time, from 0 to 1."""
    call: str | None
    """The library's function beneath the line, if most of its time went there."""
    waiting_share: float | None
    """How much of the line's time was waiting, and not computing. None where the system does not tell."""
    path: str = ""
    source: str = ""
    """The text of the line."""


def hotspots(stage: StageStats) -> list[Hotspot]:
    return hotspots_among(stage.lines, stage.sampled)


def hotspots_among(lines: list[LineTime], sampled: float = 0.0) -> list[Hotspot]:
    """The largest first. `sampled` includes the seconds of any lines that were left out."""
    sampled = max(sampled, sum(line.seconds for line in lines), 1e-9)
    by_line: dict[tuple[str, str], list[LineTime]] = {}
    for line in lines:
        by_line.setdefault((line.function, line.location), []).append(line)
    found = []
    for (function, location), calls in by_line.items():
        seconds, longest = sum(each.seconds for each in calls), max(calls, key=lambda each: each.seconds)
        waiting, computing = sum(each.waiting for each in calls), sum(each.computing for each in calls)
        call = longest.call if longest.call and longest.seconds > seconds / 2 else None
        known = waiting / (waiting + computing) if waiting + computing > seconds / 2 else None
        found.append(
            Hotspot(function, location, seconds / sampled, call, known, longest.path, longest.source)
        )
    return [each for each in sorted(found, key=lambda each: -each.share)[:_MOST] if each.share >= _SMALLEST]
