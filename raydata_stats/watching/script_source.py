"""What `tune` reads from the script's source."""

import ast
import linecache
import os
import sys
import textwrap
import threading
import traceback
from collections.abc import Iterable


def _parsed(path: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):  # the file has been edited since
        return ast.parse("")


def _holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def call_at(path: str, line: int) -> list[str]:
    """The source lines of the call that begins on `line`."""
    calls = (each for each in ast.walk(_parsed(path)) if isinstance(each, ast.Call) and each.lineno == line)
    last = max((each.end_lineno or line for each in calls), default=line)
    return textwrap.dedent("".join(linecache.getlines(path)[line - 1 : last])).splitlines()


def calls_backward(paths: Iterable[str]) -> bool:
    return any(
        isinstance(node, ast.Attribute) and node.attr == "backward"
        for path in set(paths)
        for node in ast.walk(_parsed(path))
    )


def runs_again_when_imported() -> bool:
    """Whether the main module's present line lies outside an `if __name__ == "__main__":`."""
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(
        _holds(each, line) and not (isinstance(each, ast.If) and "__name__" in ast.unparse(each.test))
        for frame, line in frames
        if (frame.f_code.co_name, frame.f_globals.get("__name__")) == ("<module>", "__main__")
        and os.path.basename(frame.f_code.co_filename) != "__main__.py"  # which no worker imports
        for each in _parsed(frame.f_code.co_filename).body
    )
