"""Where a script's time goes, which `run` shows if it finds no loader. It imports nothing heavy."""

import _thread
import atexit
import json
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from raydata_stats.engine.sampling import attribution
from raydata_stats.engine.sampling.frames import stacks

PREFIX = "raydata_stats-lines-"
_PERIOD, _SAVE_EVERY = 0.02, 100
_MOST_LINES = 5


class ScriptLines:
    """Samples the main thread, except while it imports, until a loader is measured."""

    def __init__(self, folder: str) -> None:
        self._path, self._pid = os.path.join(folder, f"{PREFIX}{os.getpid()}.json"), os.getpid()
        self._samples = Counter[str]()
        self._is_wanted = True
        atexit.register(self._save)
        _thread.start_new_thread(self._keep_sampling, (_thread.get_ident(),))  # `threading` does not list it

    def stop(self) -> None:
        self._is_wanted = False
        with suppress(OSError):
            os.remove(self._path)

    def _keep_sampling(self, main: int) -> None:
        with suppress(Exception):
            while self._is_wanted:
                for _ in range(_SAVE_EVERY):
                    time.sleep(_PERIOD)
                    self._sample(main)
                self._save()

    def _sample(self, main: int) -> None:
        (stack,) = stacks([main])
        is_importing = any(frame.f_code.co_name == "_find_and_load" for frame in stack.live)
        if self._is_wanted and not is_importing and (line := attribution.loop_line(stack)):
            self._samples[f"{line.function} at {line.location}" + f", in {line.call}" * bool(line.call)] += 1

    def _save(self) -> None:
        if self._is_wanted and self._samples and self._pid == os.getpid():
            with suppress(OSError), open(self._path, "w", encoding="utf-8") as file:
                json.dump(self._samples.copy(), file)


_running: list[ScriptLines] = []


def start(folder: str) -> None:
    _running.append(ScriptLines(folder))


def most_sampled(folder: str) -> list[tuple[str, float]]:
    """The lines that all the script's processes have saved, each with its share of their time."""
    samples = Counter[str]()
    for path in Path(folder).glob(f"{PREFIX}*.json"):
        with suppress(ValueError):  # the process was killed while it wrote
            samples.update(json.loads(path.read_bytes()))
    return [(line, count / samples.total()) for line, count in samples.most_common(_MOST_LINES)]


def stop() -> None:
    while _running:
        _running.pop().stop()
