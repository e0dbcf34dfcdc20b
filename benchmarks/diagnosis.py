"""Diagnoses pipelines with a planted cause, follows the first advice, and measures again.

Then it compares AUTOTUNE with a sweep. Rates and wall time are read from the loop's own clock.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click
import numpy as np

import raydata_stats as rs
from benchmarks.figures import machine, target
from benchmarks.planted import CAUSES, Case, planted
from raydata_stats.report.diagnosis import Diagnosis

SWEEPS = {
    "cpu-map": ("num_parallel_calls", (1, 2, 3, 4)),
    "waiting-map": ("num_parallel_calls", (2, 4, 8, 16)),
    "bursts": ("buffer_size", (8, 32, 128)),
}
_SETTLING = 1.0  # seconds after the first element that stay out of a rate, while workers start
_TUNING = 10.0


class Run(NamedTuple):
    rate: float
    diagnosis: Diagnosis
    wall_error: float
    """How far the sum of the parts of wall time is from the loop's own reading, as a share of it."""


class Outcome(NamedTuple):
    named: bool
    falsely_input_bound: bool
    prediction_error: float | None
    wall_error: float


def _loop(
    case: Case, rank: int, stats: rs.StatsAggregator, skip: float, seconds: float
) -> tuple[float, float]:
    """The rate over `seconds` that begin `skip` after the first element, and the wall time."""
    dataset, began = case.dataset(rank), time.perf_counter()
    with iter(dataset) as iterator:
        stats.subscribe(iterator, rank=rank if case.ranks > 1 else None)
        times: list[float] = []
        for _ in iterator:
            times.append(time.perf_counter())
            if times[-1] - times[0] >= skip + seconds:
                break
            if case.step:
                time.sleep(case.step)
    timed = [moment for moment in times if moment - times[0] >= skip]
    count = (len(timed) - 1) // case.cycle * case.cycle or len(timed) - 1
    return count / (timed[count] - timed[0]), times[-1] - began


def run(case: Case, stats: rs.StatsAggregator, seconds: float, skip: float = _SETTLING) -> Run:
    """With several ranks, the rate and the wall time are the slow one's."""
    stats.reset()
    with ThreadPoolExecutor(case.ranks) as threads:
        loops = list(threads.map(lambda rank: _loop(case, rank, stats, skip, seconds), range(case.ranks)))
    rate, wall = loops[case.slow_rank]
    (loop,) = (each.consumer for each in stats.snapshot().runs if each.rank in (None, case.slow_rank))
    parts = loop.startup + loop.warmup + loop.waiting + loop.stepping + loop.paused
    return Run(rate, stats.diagnose(), abs(parts / wall - 1))


def trial(cause: str, seed: int, stats: rs.StatsAggregator, seconds: float, verbose: bool) -> Outcome:
    case = planted(cause, seed)
    before = run(case, stats, seconds)
    diagnosis, error, reports = before.diagnosis, None, [before.diagnosis]
    named = case.is_named_by(diagnosis)
    line = f"{cause:14} {seed:2} {case.placement:7} {'named' if named else 'WRONG'}  "
    if diagnosis.advice:
        advice = diagnosis.advice[0]
        after = run(case.following(advice), stats, seconds)
        speedup = after.rate / before.rate
        error = abs(advice.predicted_speedup / speedup - 1)
        line += f"{f'{advice.setting}={advice.value}':22} predicted {advice.predicted_speedup:5.2f}x, "
        line += f"measured {speedup:5.2f}x, off by {error:.0%}"
        reports.append(after.diagnosis)
    else:
        line += "no advice"
    print(line, flush=True)
    if verbose or not named:
        print("", *reports, sep="\n\n", end="\n\n")
    return Outcome(named, cause == "slow-consumer" and diagnosis.input_bound, error, before.wall_error)


def autotune(cause: str, seed: int, stats: rs.StatsAggregator, seconds: float) -> None:
    case, (setting, values) = planted(cause, seed), SWEEPS[cause]
    stage = case.stages[-1].name if setting == "buffer_size" else case.culprit
    swept = {value: run(case.changed(stage, setting, value), stats, seconds).rate for value in values}
    best = max(swept, key=swept.__getitem__)
    tuned = run(case.changed(stage, setting, rs.AUTOTUNE), stats, seconds, max(_TUNING - seconds, 0)).rate
    (last,) = (each for each in stats.snapshot().stages if each.name == stage)
    chosen = last.capacity if setting == "buffer_size" else last.parallelism
    found = f"{tuned / swept[best]:.0%}, with {setting}={chosen} against {best}"
    target(f"{cause} {seed}, AUTOTUNE at 90% of the best within 10 s", found, tuned >= 0.9 * swept[best])


def judge(outcomes: list[Outcome]) -> None:
    named = sum(outcome.named for outcome in outcomes)
    target("the cause is named in 95%", f"{named} of {len(outcomes)}", named >= 0.95 * len(outcomes))
    blamed = sum(outcome.falsely_input_bound for outcome in outcomes)
    target("no slow consumer is called input bound", f"{blamed} were", not blamed)
    errors = [outcome.prediction_error for outcome in outcomes if outcome.prediction_error is not None]
    for percentile, most in ((50, 0.15), (90, 0.35)) if errors else ():
        error = float(np.percentile(errors, percentile))
        claim = f"predictions within {most:.0%} at the {percentile}th percentile"
        target(claim, f"{error:.1%}, over {len(errors)}", error <= most)
    worst = max(outcome.wall_error for outcome in outcomes)
    target("the parts of wall time add up to within 2%", f"{worst:.2%} at worst", worst <= 0.02)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["advice", "autotune"]))
@click.option("-c", "--cause", "causes", multiple=True, type=click.Choice(CAUSES), help="Default: all.")
@click.option(
    "-s", "--seed", "seeds", multiple=True, type=int, help="Default: 0 to 3, and for AUTOTUNE 0 and 1."
)
@click.option("--seconds", type=click.FloatRange(0.5), default=2.5, show_default=True, help="For one rate.")
@click.option("-v", "--verbose", is_flag=True, help="Print every diagnosis, and not only the wrong ones.")
def main(
    parts: tuple[str, ...], causes: tuple[str, ...], seeds: tuple[int, ...], seconds: float, verbose: bool
) -> None:
    print(machine())
    stats, causes = rs.StatsAggregator(), causes or tuple(CAUSES)
    if not parts or "advice" in parts:
        judge([trial(cause, seed, stats, seconds, verbose) for seed in seeds or range(4) for cause in causes])
    if not parts or "autotune" in parts:
        for cause in filter(SWEEPS.__contains__, causes):
            for seed in seeds or range(2):
                autotune(cause, seed, stats, seconds)


if __name__ == "__main__":
    main()
