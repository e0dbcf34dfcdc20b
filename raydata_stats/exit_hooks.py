"""What must run as the script exits, before Ray shuts down. The last to be registered runs first."""

import atexit
from collections.abc import Callable

_hooks: list[Callable[[], None]] = []


def register(hook: Callable[[], None]) -> Callable[[], None]:
    _hooks.append(hook)
    return hook


def run() -> None:
    for hook in reversed(_hooks):
        hook()


def go_first() -> None:
    """Puts these hooks before every `atexit` hook so far. Ray adds such a hook when it is imported."""
    atexit.unregister(run)
    atexit.register(run)


go_first()
