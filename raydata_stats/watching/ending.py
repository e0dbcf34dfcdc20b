"""Ending a script from inside its loop, so that nothing after the loop runs: no `finally`, no exit hook.

The loop is held, and a file tells the command, which then kills all the script's processes.
"""

import os
import sys
import time
from contextlib import suppress
from typing import NoReturn

from raydata_stats import exit_hooks

HELD = "raydata_stats-held-"
"""How that file's name begins. The file may hold a result."""
_LONGEST_HOLD = 120.0  # seconds, in case the command itself has gone


def is_tuned() -> bool:
    """Whether the command is `tune`."""
    return "RAYDATA_STATS_TUNE" in os.environ


def end_script(folder: str, result: str = "", tells_command: bool = True) -> NoReturn:
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()
    try:
        exit_hooks.run()
        if tells_command:
            with open(
                partial := os.path.join(folder, f".{HELD}{os.getpid()}"), "w", encoding="utf-8"
            ) as file:
                file.write(result)
            os.replace(partial, os.path.join(folder, f"{HELD}{os.getpid()}"))
        time.sleep(_LONGEST_HOLD)
    finally:
        os._exit(0)
