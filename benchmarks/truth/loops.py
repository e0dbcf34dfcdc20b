"""Checks the job's verdict and first advice against seeded scripts that time themselves.

\b
share  waiting / (waiting + steps), from the end of the first step. Waiting is all time in iter(), next()
       and dropping an iterator. Checkpoints and time between passes are left out.
gain   the ratio of all wall time after the first step, without the advice and with it

Importing PyTorch takes more CPU time than a script does, and would disturb the scripts beside it. So each
script is forked from a process that has imported PyTorch, and gets the hook and the folder that
`raydata-stats run` would give it. --command starts that command itself for each script.
"""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.testing import CliRunner

from benchmarks.figures import machine, target
from benchmarks.truth.loop_scripts import Script, composed
from raydata_stats import cli
from raydata_stats.diagnosis.verdict import INPUT_BOUND
from raydata_stats.watching import dataloader_hook, whole_script

_SCRIPTS, _AT_ONCE = 100, 3
_POINTS, _GAIN_ERROR = 0.05, 0.25
_TIMEOUT = 120.0


class Result(NamedTuple):
    script: Script
    share: float
    diagnosis: dict[str, Any]
    gain: float | None
    """None without advice, or if the advice could not be followed."""

    @property
    def is_close(self) -> bool:
        return abs(self.diagnosis["waiting_share"] - self.share) <= _POINTS

    @property
    def is_on_wrong_side(self) -> bool:
        is_clear = abs(self.share - INPUT_BOUND) > _POINTS
        return is_clear and self.diagnosis["input_bound"] != (self.share >= INPUT_BOUND)

    @property
    def advice(self) -> dict[str, Any] | None:
        return next(iter(self.diagnosis["advice"]), None)

    @property
    def has_its_gain(self) -> bool:
        if self.advice is None or self.gain is None:
            return False
        return bool(abs(self.gain / self.advice["predicted_speedup"] - 1) <= _GAIN_ERROR)

    def __str__(self) -> str:
        text = f"waits {self.share:4.0%}, judged {self.diagnosis['waiting_share']:4.0%}"
        text += " WRONG SIDE" if self.is_on_wrong_side else " OFF" * (not self.is_close)
        if advice := self.advice:
            gain = "not followed" if self.gain is None else f"{self.gain:.2f}x"
            text += f"; {advice['setting']}={advice['value']}: {gain}"
            text += f", predicted {advice['predicted_speedup']:.2f}x" + " OFF" * (not self.has_its_gain)
        return f"{self.script.seed:3}  {text}  [{self.script}]"


def _run_script(arguments: list[str], folder: str) -> None:
    os.environ[whole_script.FOLDER_VARIABLE] = os.path.join(folder, "")
    dataloader_hook.install()
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def _forked(arguments: list[str], folder: str) -> str:
    os.mkdir(folder)
    fork = multiprocessing.get_context("fork")
    (process := fork.Process(target=_run_script, args=(arguments, folder), name="script")).start()
    process.join(_TIMEOUT)
    if process.exitcode != 0:
        process.kill()
        raise click.ClickException(f"the script {Path(arguments[0]).name} failed")
    return CliRunner().invoke(cli.main, ["diagnose", "--json", folder], catch_exceptions=False).stdout


def _under_command(arguments: list[str]) -> str:
    command = [sys.executable, "-m", "raydata_stats.cli", "run", "--json", *arguments]
    printed = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=True, timeout=_TIMEOUT).stderr
    return printed[printed.rindex("\n{") :]


def _measured(script: Script, uses_command: bool) -> tuple[dict[str, float], dict[str, Any]]:
    """The script's own seconds in each part, and the diagnosis."""
    with tempfile.TemporaryDirectory() as folder:
        path, clock = Path(folder, f"train_{script.seed}.py"), Path(folder, "clock.json")
        path.write_text(script.source())
        arguments = [str(path), str(clock)]
        text = _under_command(arguments) if uses_command else _forked(arguments, f"{folder}/saved")
        return json.loads(clock.read_text()), json.loads(text)


def _tried(seed: int, uses_command: bool) -> Result:
    spent, diagnosis = _measured(script := composed(seed), uses_command)
    result = Result(script, spent["waiting"] / (spent["waiting"] + spent["step"]), diagnosis, None)
    if result.advice and (changed := script.following(result.advice)):
        return result._replace(gain=sum(spent.values()) / sum(_measured(changed, uses_command)[0].values()))
    return result


def run(seeds: tuple[int, ...] = (), at_once: int = _AT_ONCE, uses_command: bool = False) -> None:
    results = []
    # The pool's processes are spawned, since an earlier part may have started threads in this one.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(at_once, spawn, __import__, ("torch.utils.data",)) as pool:
        for result in pool.map(partial(_tried, uses_command=uses_command), seeds or range(_SCRIPTS)):
            print(result, flush=True)
            results.append(result)
    close, wrong = sum(each.is_close for each in results), sum(each.is_on_wrong_side for each in results)
    gains = [each.has_its_gain for each in results if each.advice]
    target("95% of shares within 5 points", f"{close} of {len(results)}", close >= 0.95 * len(results))
    target("none on the wrong side by more than that", str(wrong), not wrong)
    target("90% of gains within 25%", f"{sum(gains)} of {len(gains)}", sum(gains) >= 0.9 * len(gains))


@click.command(help=__doc__)
@click.argument("seeds", nargs=-1, type=int)
@click.option(
    "--at-once", default=_AT_ONCE, type=click.IntRange(1), help="How many scripts run side by side."
)
@click.option("--command", "uses_command", is_flag=True, help="Start `raydata-stats run` for each script.")
@click.option("--show", is_flag=True, help="Print the scripts of SEEDS instead of running them.")
def main(seeds: tuple[int, ...], at_once: int, uses_command: bool, show: bool) -> None:
    if show:
        print(*[composed(seed).source() for seed in seeds], sep="\n\n")
    else:
        print(machine())
        run(seeds, at_once, uses_command)


if __name__ == "__main__":
    main()
