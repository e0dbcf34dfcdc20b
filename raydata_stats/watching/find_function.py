"""`run --loader`: finding the named functions in a script that has not been changed.

Python tells an audit hook of each module that it runs. From the start of a module that has such a function
until its `def` has run, calls are traced, which slows the script's imports a little. After that nothing is.
"""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from raydata_stats.watching.loader_function import time_calls

_NOT_THE_SCRIPTS = Path(inspect.__file__).parent, Path(__file__).parents[1]


class Finder:
    def __init__(self, names: list[str]) -> None:
        """Each name is `function` or `Class.method`, after `module:` unless the script's own code has it."""
        self._names = [name.rpartition(":")[::2] for name in names]
        self._pending: list[tuple[CodeType, CodeType]] = []
        """The code of each function whose `def` is yet to run, after the code that holds the `def`."""
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and type(module := arguments[0]) is CodeType:
            names = [name for where, name in self._names if _is_in(Path(module.co_filename), where)]
            if names and (found := [pair for pair in _definitions(module) if _is_named(pair[1], names)]):
                self._pending += found
                sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        return self._on_line if any(outer is frame.f_code for outer, _ in self._pending) else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        for pair in [pair for pair in self._pending if pair[0] is frame.f_code]:
            last_line = max(line or 0 for _, _, line in pair[1].co_lines())
            if (event == "return" or frame.f_lineno > last_line) and (
                time_calls(pair[1]) or event == "return"
            ):
                self._pending.remove(pair)
        if not self._pending:
            sys.settrace(None)
        return self._on_call(frame)


def _is_in(path: Path, module: str) -> bool:
    if module in ("", "__main__"):
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        return (
            path.suffix == ".py" and not is_installed and not any(map(path.is_relative_to, _NOT_THE_SCRIPTS))
        )
    wanted = tuple(module.removesuffix(".py").replace("/", ".").split("."))
    parts = path.parent.parts if path.stem == "__init__" else path.with_suffix("").parts
    return parts[-len(wanted) :] == wanted


def _definitions(code: CodeType) -> Iterator[tuple[CodeType, CodeType]]:
    for inner in filter(inspect.iscode, code.co_consts):
        yield code, inner
        yield from _definitions(inner)


def _is_named(code: CodeType, names: list[str]) -> bool:
    is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & inspect.CO_COROUTINE
    return bool(is_function) and any(f".{code.co_qualname}".endswith(f".{name}") for name in names)
