"""The `run` command: runs a script as it is, in a process of its own, with every loader measured."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from raydata_stats.watching.ending import HELD

_FOLDER_VARIABLE = "RAYDATA_STATS_RUN"  # `watching.whole_script` reads it, and is too slow to import here
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_WITNESS_SECONDS, _POLL_SECONDS, _OTHER_RANKS_SECONDS = 0.3, 0.2, 3.0


def command_of(words: Sequence[str], is_module: bool) -> list[str]:
    """A file is run by this Python. Anything else must be a program, such as torchrun."""
    if is_module:
        return [sys.executable, "-m", *words]
    if os.path.isfile(words[0]) and (words[0].endswith(".py") or not os.access(words[0], os.X_OK)):
        return [sys.executable, *words]
    beside_python = os.path.dirname(sys.executable)
    if program := shutil.which(words[0]) or shutil.which(words[0], path=beside_python):
        return [program, *words[1:]]
    raise click.BadParameter(f"there is no file or program {words[0]!r}", param_hint="SCRIPT")


def emptied(folder: str) -> str:
    """Removes an earlier run's states from the folder, and returns the folder's absolute path."""
    os.makedirs(folder, exist_ok=True)
    digit = "[0-9a-f]"
    for pattern in (
        f"process-[0-9]*-{digit * 12}.json",
        f"batches-{digit * 16}",
        "raydata_stats-l*.json*",
        f"{HELD}*",
    ):
        for earlier in Path(folder).glob(pattern):
            earlier.unlink(missing_ok=True)
    return os.path.abspath(folder)


def run(command: list[str], folder: str, **settings: object) -> int:
    """Returns the exit code, as a shell gives it. The script reads `settings` from its environment."""
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        _FOLDER_VARIABLE: os.path.join(folder, ""),
        **{f"RAYDATA_STATS_{name.upper()}": str(value) for name, value in settings.items() if value},
    }
    witness = _witness()
    script = subprocess.Popen(command, env=environment, close_fds=False)

    def forward(number: int, _: object) -> None:
        nonlocal witness
        try:
            witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            script.send_signal(number)
        else:
            witness = _witness()

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    before = {
        each: signal.signal(each, forward) for each in numbers if signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        code = _wait_or_end(script, folder)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        witness.communicate()
    return code if code >= 0 else 128 - code


def _wait_or_end(script: "subprocess.Popen[bytes]", folder: str) -> int:
    """A script whose loop is being held is killed, once its other ranks have had a moment to get as far."""
    deadline = math.inf
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return script.wait(_POLL_SECONDS)
        if held := len(held_results(folder)):
            is_everyone = held >= len(list(Path(folder).glob("process-*.json")))
            deadline = min(deadline, time.monotonic() + _OTHER_RANKS_SECONDS * (not is_everyone))
    import psutil

    with suppress(psutil.Error):
        for process in [parent := psutil.Process(script.pid), *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
    script.wait()
    return 0


def held_results(folder: str) -> list[str]:
    """One for each process whose loop is being held."""
    return [path.read_text(encoding="utf-8") for path in Path(folder).glob(f"{HELD}*")]


def _witness() -> "subprocess.Popen[bytes]":
    """A process that any signal ends. Ctrl-C goes to the whole group, and must not reach the script twice."""
    command = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
