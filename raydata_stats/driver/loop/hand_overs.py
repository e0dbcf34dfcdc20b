"""Telling from a thread's stack that it passes batches to another thread, or waits to be given one."""

import ast
import dis
import functools
import inspect
import linecache
import sys
import threading
from typing import Any

from raydata_stats.engine.sampling import attribution
from raydata_stats.engine.sampling.frames import Stack
from raydata_stats.engine.sampling.users_code import PACKAGE, module_of

HandOver = tuple[str, ...]
"""The names of the calls in which a thread waits to be given a batch."""

_POLL = "poll"
_QUEUE = ("get", _POLL)
_FUTURE = ("result", "wait", "as_completed", "select", _POLL)
_CONDITION = ("wait", "wait_for", "acquire", "select", _POLL)
ENDING = ("join",)
UNKNOWN = (*_QUEUE, *_FUTURE, *_CONDITION)
"""A thread that stores anything may be leaving its batches in a list or a variable, for another to find."""

_PUTS = frozenset({"put", "put_nowait", "_put"})
_SIGNALS = frozenset({"notify", "notify_all", "release", "call_soon_threadsafe", "run_coroutine_threadsafe"})
_APPENDS = frozenset({"append", "appendleft"})
_STORES = frozenset(dis.opmap[f"STORE_{place}"] for place in ("SUBSCR", "ATTR", "DEREF", "GLOBAL"))
_ITERATING = ("__iter__", "__next__", "next")
_CHECKS = frozenset({"len", "empty", "full", "qsize", "done", "is_set", "is_alive"})


def hand_over_of_caller(follows_ended_thread: bool) -> HandOver | None:
    """How the two functions nearest to this `next()` seem to pass batches on, or None.

    A thread that takes over a pass from an ended thread seems to be started for one batch, and then joined.
    """
    is_main, functions, stores = threading.current_thread() is threading.main_thread(), 0, False
    frame: Any = sys._getframe()
    while (frame := frame.f_back) and functions < 2:
        module, code = module_of(frame), frame.f_code
        if module.startswith((PACKAGE, "threading")):
            continue
        if not _PUTS.isdisjoint(code.co_names) or "_put" in code.co_varnames:
            return _QUEUE
        if not is_main and (module == "concurrent.futures.thread" or "set_result" in code.co_names):
            return _FUTURE
        if not is_main and not _SIGNALS.isdisjoint(code.co_names):
            return _CONDITION
        if not is_main:
            stores |= not (_APPENDS.isdisjoint(code.co_names) and _STORES.isdisjoint(code.co_code[::2]))
        functions += code.co_name not in _ITERATING and not code.co_flags & inspect.CO_GENERATOR
    return None if is_main else ENDING if follows_ended_thread else UNKNOWN if stores else None


def blocked_in(stack: Stack) -> list[str]:
    """The standard library's functions for waiting that the thread is in, the innermost first, or a poll."""
    calls = []
    for frame in stack.live:
        if not module_of(frame).startswith(attribution.BLOCKING):
            break
        calls.append(frame.f_code.co_name)
    if not calls and stack.live:
        innermost = stack.frames()[0]
        return [_POLL] * (innermost.line in _polling_lines(innermost.code.co_filename))
    return calls


@functools.lru_cache(maxsize=256)
def _polling_lines(path: str) -> frozenset[int]:
    """The lines of a file that only pass the time until something changes."""
    source = "".join(linecache.getlines(path))
    try:
        nodes = ast.walk(ast.parse(source)) if "while" in source else iter(())
    except SyntaxError:  # the file has been edited since it was loaded
        return frozenset()
    polls = (node for node in nodes if isinstance(node, ast.While | ast.If | ast.ExceptHandler))
    return frozenset(
        line for node in polls if _polls(node) for line in range(node.lineno, node.body[-1].lineno + 1)
    )


def _polls(node: ast.While | ast.If | ast.ExceptHandler) -> bool:
    """As `while not batches: sleep(0.001)` does, or an `if` or `except` that only sleeps and tries again."""
    if not all(isinstance(each, ast.Pass | ast.Continue) or _called(each) == {"sleep"} for each in node.body):
        return False
    if isinstance(node, ast.While):
        return _called(node.test) <= _CHECKS
    return isinstance(node, ast.ExceptHandler) or isinstance(node.body[-1], ast.Continue)


def _called(node: ast.AST) -> set[str]:
    functions = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(function, "attr", None) or getattr(function, "id", "") for function in functions}
