"""Seeded functions of five lines. One is planted to take about 35% to 70% of the time."""

import random
import tempfile
from statistics import median
from typing import Any

import numpy as np
import torch

import raydata_stats as rs
from benchmarks.figures import target
from benchmarks.truth.lines import KINDS, Work

CASES = 60
_SECONDS = 2.5  # of work in each case
_PLACES = ("stage", "dataloader fork", "worker actors", "dataloader spawn", "local", "dataloader", "threads")


def _loader(place: str, work: Work, stats: rs.StatsAggregator) -> Any:
    if place.startswith("dataloader"):
        start = place.partition(" ")[2] or None
        return stats.watch(
            torch.utils.data.DataLoader(work, 4, num_workers=int(bool(start)), multiprocessing_context=start)
        )
    options = rs.Options()
    options.placement, options.experimental_stats.aggregator = (
        "local" if place == "local" else "actors",
        stats,
    )
    calls = {"worker actors": (2, "actors"), "threads": (1, "threads")}.get(place, (None, "actors"))
    return (
        rs.Dataset.from_source(work, num_parallel_calls=calls[0], workers=calls[1])
        .batch(4)
        .with_options(options)
    )


def run() -> None:
    stats, names = rs.StatsAggregator(in_process=True), [kind.__name__ for kind in KINDS]
    first, errors, states = 0, [], []
    with tempfile.NamedTemporaryFile() as file:
        file.write(bytes(2_000_000))
        file.flush()
        alone = Work(dict.fromkeys(names, 1), file.name)
        each = dict(zip(names, np.median([alone[n] for n in range(30)], axis=0), strict=True))
        for seed in range(CASES):
            rng, planted, place = random.Random(seed), names[seed % len(names)], _PLACES[seed % len(_PLACES)]
            share, seconds = rng.uniform(0.35, 0.7), rng.uniform(0.01, 0.025)
            shares = dict.fromkeys(
                rng.sample([name for name in names if name != planted], 4), (1 - share) / 4
            )
            order = rng.sample([*shares.items(), (planted, share)], 5)
            repeats = {name: max(round(part * seconds / each[name]), 1) for name, part in order}
            length = int(_SECONDS / sum(each[name] * count for name, count in repeats.items()))
            timed = np.concatenate(list(_loader(place, Work(repeats, file.name, length), stats)))
            true = np.median(timed, axis=0)[list(repeats).index(planted)] / np.median(timed, axis=0).sum()
            spots = stats.diagnose().hotspots
            spot = next((spot for spot in spots if spot.function == planted), None)
            first += bool(spots) and spot is spots[0]
            errors.append(abs((spot.share if spot else 0) - true))
            states.append(bool(spot) and ((spot.waiting_share or 0) > 0.5) == (planted == "sleep"))
            seen = (
                f"{spot.share:.0%} in {spot.call}, waiting {spot.waiting_share or 0:.0%}"
                if spot
                else "nothing"
            )
            print(
                f"{seed:2} {place:17}{planted:18} true {true:.0%}, "
                f"seen {seen}{'' if spots[:1] == [spot] else ', NOT FIRST'}",
                flush=True,
            )
    target("the planted line is first in 57 of 60", f"{first} of {CASES}", first >= 57)
    measured = f"{100 * median(errors):.1f} points, and {100 * max(errors):.1f} at most"
    target("its share is within 10 points at the median", measured, median(errors) <= 0.1)
    print(f"        waiting was told from computing in {sum(states)} of {CASES}")
