"""`raydata-stats tune`, inside the script: once its step time is known, the loop is held for the trials."""

import copy
import json
import math
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raydata_stats.diagnosis import dataloader, trials
from raydata_stats.diagnosis.runs import active, batch_size, since, timed_elements
from raydata_stats.driver.loop import timeline
from raydata_stats.driver.loop.loader import Loader
from raydata_stats.engine.sampling.attribution import users_stack
from raydata_stats.errors import Error
from raydata_stats.ranks import default_rank
from raydata_stats.stats.telemetry import DATALOADER, RunStats
from raydata_stats.watching import script_source
from raydata_stats.watching.dataloader_probe import Probe
from raydata_stats.watching.ending import end_script
from raydata_stats.watching.trials import Copies, OutOfMemory, StandIn, room

_CHECK_SECONDS = 0.1
_ENOUGH_BATCHES, _ENOUGH_SECONDS = 16, 1.0
_FEWEST_BATCHES, _LONGEST_SECONDS = 4, 15.0
_TRIAL_SECONDS = 40.0  # after which no further trial begins
_UNGUARDED = 'each worker would run the script again: put its training under `if __name__ == "__main__":`'


class Tuner:
    def __init__(self, folder: str, folder_variable: str) -> None:
        self._folder, self._folder_variable = folder, folder_variable
        self._checked_at = 0.0
        self._lengths: dict[str, int | None] = {}
        self._before_training: dict[str, RunStats] = {}
        """What each loader did in a pass that trained nothing, such as one that finds the data's mean."""
        self._awaits_backward = False
        if "torch" in sys.modules and script_source.calls_backward(path for path, _, _ in users_stack()):
            self._await_backward(sys.modules["torch"].autograd)

    def _await_backward(self, autograd: Any) -> None:
        def backward(*arguments: Any, **named: Any) -> Any:
            self._awaits_backward, autograd.backward = False, own
            return own(*arguments, **named)

        own, autograd.backward, self._awaits_backward = autograd.backward, backward, True

    def before_wait(self, loader: Loader, batches: int) -> None:
        """`batches` is how many the loader has given so far."""
        is_last = batches >= _FEWEST_BATCHES and batches == self._length(loader)  # the script may end next
        if not is_last and time.perf_counter() - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = time.perf_counter()
        timeline.account()
        run, torch = loader.read(fresh=False), sys.modules.get("torch")
        is_training = not self._awaits_backward and (torch is None or torch.is_grad_enabled())
        if self._awaits_backward and active(run) < _LONGEST_SECONDS:
            self._before_training[loader.id] = run
        elif (is_training or active(run) > _LONGEST_SECONDS) and (
            is_last or _is_step_known(self._in_training(run))
        ):
            try:
                result = self._tune(list(loader.loop.loaders))
            except Exception as error:
                result = {
                    "error": str(error) if isinstance(error, Error) else f"a trial failed: {_cause(error)}"
                }
            except BaseException:  # such as Ctrl-C, after which the script would save its model
                result = {"error": "the trials were interrupted"}
            end_script(self._folder, json.dumps(result), tells_command=not default_rank())

    def _in_training(self, run: RunStats) -> RunStats:
        if self._awaits_backward or not (before := self._before_training.get(run.run)):
            return run
        run, steps = since(before, run), copy.copy(run.consumer.steps)
        for name in "count", "sum", "sum_squares":
            setattr(steps, name, getattr(steps, name) - getattr(before.consumer.steps, name))
        return replace(run, consumer=replace(run.consumer, steps=steps))

    def _length(self, loader: Loader) -> int | None:
        if loader.id not in self._lengths:
            self._lengths[loader.id] = None
            with suppress(Exception):
                self._lengths[loader.id] = len(_dataloader(loader))
        return self._lengths[loader.id]

    def _tune(self, loop: list[Loader]) -> dict[str, Any]:
        read = [
            (self._in_training(each.read()), each)
            for each in loop
            if each.description.placement == DATALOADER
        ]
        if not read:
            return {"error": "the script's loop takes its batches from no DataLoader"}
        run, loader = max(read, key=lambda each: each[0].consumer.waiting)
        step, present = (
            _stand_in(run),
            trials.Setting(*(run.settings.get(name, default) for name, default in _DEFAULTS)),
        )
        del os.environ[self._folder_variable]  # the copies are not measured
        copies = Copies(_dataloader(loader), step)
        if copies.workers_rerun_script():
            return {"error": _UNGUARDED}
        repeats, site = copies.workers_repeat_each_other(), loader.identity.site if loader.identity else ()
        most = max(present.num_workers, 1) if repeats else max(4 * int(run.machine_cores), 16)
        batch_bytes = run.stages[-1].bytes_out / max(run.stages[-1].elements_out, 1) if run.stages else 0.0
        done, left_out = _run_trials(
            copies, trials.settings(present, most, 1 / step.seconds, step.at_once), batch_bytes
        )
        return {
            "trials": done,
            "left_out": left_out,
            "step": step.seconds,
            "batch_size": batch_size(run),
            "site": site[:1],
            "source": script_source.call_at(site[0][0], site[0][2]) if site else [],
            "run": loader.id,
            "workers_repeat": repeats,
        }


_DEFAULTS = (("num_workers", 0), ("prefetch_factor", 2), ("persistent_workers", False))


def _cause(error: Exception) -> str:
    """A worker's error holds its traceback, which ends with the cause."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[-1]


def _dataloader(loader: Loader) -> Any:
    return next(each.dataloader for each in loader.sources if isinstance(each, Probe))


def _is_step_known(run: RunStats) -> bool:
    """A loop that accumulates gradients may take many batches before its first real step."""
    batches, seconds = timed_elements(run), active(run)
    has_stepped = run.consumer.stepping > 0.02 * seconds and batches >= 2 * dataloader.batches_at_once(run)
    is_enough = batches >= _ENOUGH_BATCHES and seconds >= _ENOUGH_SECONDS and (has_stepped or batches > 128)
    return is_enough or (batches >= _FEWEST_BATCHES and seconds > _LONGEST_SECONDS)


def _stand_in(run: RunStats) -> StandIn:
    loop, at_once = run.consumer, dataloader.batches_at_once(run)
    stepped = max(timed_elements(run) + 1, at_once) // at_once * at_once - 1 or 1  # the rest await their step
    inline = (
        sum(stage.cpu for stage in run.stages if not stage.workers) * timed_elements(run) / loop.delivered
    )
    cores = min(max(loop.cpu - inline, 0.0) / max(loop.stepping, 1e-9), run.machine_cores)
    return StandIn(max(loop.stepping / stepped, 1e-6), cores * (cores > 0.25), at_once)


def _run_trials(copies: Copies, settings: Any, batch_bytes: float) -> tuple[list[trials.Trial], str]:
    """The trials that were done, and the reason why any other trial was left out."""
    done: list[trials.Trial] = []
    deadline, left_out, trial = time.monotonic() + _TRIAL_SECONDS, "", None
    with suppress(StopIteration):
        while setting := settings.send(trial):
            if len(done) > 2 and time.monotonic() > deadline:
                return done, "time"
            each = max(
                (one.memory / one.setting.num_workers for one in done if one.setting.num_workers), default=0
            )
            needed, trial = setting.num_workers * (each + setting.prefetch_factor * batch_bytes), None
            try:
                if needed < (room() if done else math.inf):
                    done.append(trial := copies.trial(setting))
            except OutOfMemory:
                if not done:
                    raise
            except Exception as error:
                raise Error(f"the loader fails with {trials.spelled(setting)}: {_cause(error)}") from error
            left_out = left_out if trial else "memory"
            if not default_rank():
                outcome = f"{trial.rate:.3g} batches a second" if trial else "too little memory"
                print(f"Trial {len(done)}: {trials.spelled(setting)}: {outcome}", file=sys.stderr, flush=True)
    return done, left_out
