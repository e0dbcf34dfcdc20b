"""`run --loader`: finding the named functions in a script that has not been changed.

Python tells an audit hook of each module that it runs. From a module that defines such a function until that
function is first called, calls are traced, which slows the script's start a little. After that nothing is.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import CodeType, FrameType
from typing import Any


class Finder:
    def __init__(self, names: list[str]) -> None:
        """Each name is `function` or `Class.method`, after `module:` unless the script's own code has it."""
        self._names = [name.rpartition(":")[::2] for name in names]
        self._found: list[CodeType] = []
        self._wanted: set[int] = set()
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and type(module := arguments[0]) is CodeType:
            path = Path(module.co_filename)
            names = [name for where, name in self._names if _is_in(path, where)]
            if names and (found := [code for code in _inside(module) if _is_named(code, names)]):
                self._found += found
                self._wanted.update(map(id, found))
                self._trace_with(self._trace)

    def _trace(self, frame: FrameType, *_: object) -> None:
        if id(frame.f_code) in self._wanted:
            found, self._found, self._wanted = self._found, [], set()
            self._trace_with(None)
            try:
                import_module("raydata_stats.watching.loader_function").time_calls(found, frame.f_code)
            except Exception as error:
                print(f"raydata-stats cannot measure {frame.f_code.co_name}: {error!r}", file=sys.stderr)
        elif not self._wanted:
            sys.settrace(None)

    def _trace_with(self, function: Any) -> None:
        sys.settrace(function)
        threading.settrace(function)


def _is_in(path: Path, module: str) -> bool:
    if module in ("", "__main__"):
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        return (
            not is_installed
            and path.suffix == ".py"
            and not path.is_relative_to(Path(inspect.__file__).parent)
        )
    wanted = tuple(module.removesuffix(".py").replace("/", ".").split("."))
    parts = path.parent.parts if path.stem == "__init__" else path.with_suffix("").parts
    return parts[-len(wanted) :] == wanted


def _inside(code: CodeType) -> Iterator[CodeType]:
    for inner in filter(inspect.iscode, code.co_consts):
        yield inner
        yield from _inside(inner)


def _is_named(code: CodeType, names: list[str]) -> bool:
    is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & inspect.CO_COROUTINE
    return bool(is_function) and any(f".{code.co_qualname}".endswith(f".{name}") for name in names)
