"""What each source has given the loop, and whether the ranks' shards of it are alike."""

from dataclasses import dataclass
from typing import NamedTuple

from raydata_stats.diagnosis.runs import active, in_one_pass, label
from raydata_stats.stats.telemetry import RunStats, StageStats

_UNEQUAL = 1.1  # times the smallest shard
_EARLY = 0.9  # of an epoch: a source that runs out later hardly changes the mixture


@dataclass(frozen=True)
class Delivered:
    """What the loop has got of one source, on all ranks."""

    source: str
    elements: int
    passes: int
    """The latest that an element was of, from 1."""
    tokens: int
    """0 without a `pack`."""
    tokens_per_second: float
    ran_out: bool


class UnequalShards(NamedTuple):
    stage: str
    smallest: tuple[int | None, int]
    """A rank, and the records of its shard."""
    largest: tuple[int | None, int]
    """The same, but the shard may be larger still."""


def _by_stage(runs: list[RunStats]) -> list[list[tuple[RunStats, StageStats]]]:
    found: dict[str, list[tuple[RunStats, StageStats]]] = {}
    for run in runs:
        for stage in run.stages:
            found.setdefault(stage.name, []).append((run, stage))
    return list(found.values())


def delivered(runs: list[RunStats]) -> list[Delivered]:
    """`runs` are the ranks of one loader."""
    return [
        Delivered(
            ranks[0][1].source,
            sum(stage.delivered for _, stage in ranks),
            max(stage.pass_delivered for _, stage in ranks),
            sum(stage.tokens_delivered for _, stage in ranks),
            sum(stage.tokens_delivered / active(run) for run, stage in ranks if active(run)),
            any(stage.ran_out for _, stage in ranks),
        )
        for ranks in _by_stage(runs)
        if ranks[0][1].source
    ]


def ran_out_early(runs: list[RunStats]) -> list[str]:
    """The sources without which a mixture has gone on."""
    early = (s.source for run in runs for s in run.stages if 0 < s.ran_out < _EARLY * in_one_pass(run))
    return list(dict.fromkeys(early))


def unequal_shards(runs: list[RunStats]) -> list[UnequalShards]:
    found = []
    for ranks in _by_stage(runs):
        whole = [
            (run.rank, stage.pass_length) for run, stage in ranks if stage.fixed_shard and stage.pass_length
        ]
        read = [
            (run.rank, stage.pass_length or stage.elements_out // max(stage.passes, 1))
            for run, stage in ranks
        ]
        if whole:
            smallest, largest = min(whole, key=lambda each: each[1]), max(read, key=lambda each: each[1])
            if largest[1] > _UNEQUAL * smallest[1] + 1:
                found.append(UnequalShards(label(ranks[0][1]), smallest, largest))
    return found
