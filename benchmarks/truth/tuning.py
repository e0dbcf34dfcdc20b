"""Whether `raydata-stats tune` finds what a full sweep finds, on seeded scripts that mostly sleep.

python -m benchmarks.truth.tuning [SCRIPTS]
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.figures import target

_AT_ONCE = 4  # scripts
_PAIRS = 3
_SCRIPT = """
import json, random, sys, time, warnings, torch
warnings.simplefilter("ignore")

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return {batches}
    def __getitem__(self, index):
        time.sleep({fetch} * random.Random(index).lognormvariate(0, {spread}))
        return index

def train(**settings):
    loader = torch.utils.data.DataLoader(Rows(), **settings)
    began = time.perf_counter()
    for epoch in range({epochs}):
        for step, _ in enumerate(loader, 1):
            if step % {at_once} == 0:
                time.sleep({step} * {at_once})
    return {batches} * {epochs} / (time.perf_counter() - began)

print(json.dumps([train(**each) for each in json.loads(sys.argv[1])]))
"""


def _shape(seed: int) -> dict[str, float]:
    chance = random.Random(seed)
    step = chance.uniform(0.015, 0.03)
    shape = {"step": step, "fetch": step * chance.uniform(0.5, 5), "spread": 0.0, "at_once": 1}
    return (
        shape
        | [
            {"batches": 80, "epochs": 1},
            {"batches": 16, "epochs": 6},
            {"batches": 96, "epochs": 1, "at_once": 16},
            {"batches": 80, "epochs": 1, "spread": 0.7},
        ][seed % 4]
    )


def _sweep(has_epochs: bool) -> list[dict[str, int]]:
    every = itertools.product((2, 3, 4, 6, 8, 12), (2, 8), (False, True)[: 1 + has_epochs])
    return [
        dict(zip(("num_workers", "prefetch_factor", "persistent_workers"), each, strict=True))
        for each in every
    ]


def _trial(seed: int) -> tuple[float, float]:
    """The seconds that `tune` took, and its setting's real rate as a share of the sweep's best."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(_SCRIPT.format(**(shape := _shape(seed))))
        began, tune = time.monotonic(), [sys.executable, "-m", "raydata_stats.cli", "tune", "--json"]
        found = json.loads(subprocess.check_output([*tune, script, "[{}]"], stderr=subprocess.DEVNULL))[
            "setting"
        ]
        seconds = time.monotonic() - began
        sweep = _sweep(shape["epochs"] > 1)
        _, best = max(zip(_rates(script, sweep), sweep, strict=True), key=lambda each: each[0])
        # The highest of many noisy rates is too high, so the best setting is run again beside the chosen one.
        rates = _rates(script, [found if found["num_workers"] else {}, best] * _PAIRS)
    share = median(rates[::2]) / median(rates[1::2])
    print(f"{seed:3}  {seconds:4.0f} s  {share:4.0%}  {found}, against {best}", flush=True)
    return seconds, share


def _rates(script: Path, settings: list[dict[str, int]]) -> list[float]:
    return list(json.loads(subprocess.check_output([sys.executable, script, json.dumps(settings)])))


def run(count: int = 20) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        seconds, shares = zip(*pool.map(_trial, range(count)), strict=True)
    good = sum(share >= 0.9 for share in shares)
    target("tune takes under a minute", f"at most {max(seconds):.0f} s", max(seconds) < 60)
    target("its setting gives 90% of the best in 19 of 20", f"{good} of {count}", good >= 0.95 * count)


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
