"""Which line a thread's time is charged to, given its stack."""

import dis
import functools
import linecache
import operator
import os
import re
import sys
from collections.abc import Callable
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

from raydata_stats.engine.sampling import users_code
from raydata_stats.engine.sampling.frames import Frame, Stack, class_of_self, frozen
from raydata_stats.engine.sampling.users_code import PACKAGE, module_of, path_of

_OUTERMOST = {
    ("engine.running.stage", "pull"),
    ("engine.calls.caller", "work"),
    ("engine.calls.coroutine_workers", "_work"),
    ("engine.calls.async_iterators", "_work"),
    ("engine.calls.event_loop", "_run"),
    ("watching.fetch_meter", "fetch"),
    ("watching.fetch_meter", "sample"),
}
"""Frames above these functions belong to the loop or to the actor, and not to the stage."""
_CALLERS = (
    "engine.calls.caller",
    "engine.calls.coroutine_workers",
    "engine.calls.async_iterators",
    "engine.global_rng",
    "watching.",
    "formats.custom",
    "operators.batch",
    "operators.scan",
    "sources.async_fetch",
    "sources.generator",
    "sources.indexed",
)
"""The modules that call a user's function, which may be a library's."""
_METERS = ("engine.measuring.meter", "engine.sampling.thread_state")  # their system calls attract samples
_WATCHING = PACKAGE + "watching.timed_iterator"
_KERAS = "keras.src.trainers.epoch_iterator"
BLOCKING = ("threading", "queue", "concurrent.futures.", "multiprocessing.", "selectors")
_LOADERS = ("concurrent", "datasets", "grain", "keras", "multiprocessing", "ray", "tensorflow")
_NATIVE = re.compile(
    r"tensorflow\.python\.(ops\.gen_|eager\.)|ray\._"
)  # Python that only calls into a runtime
_CHAINS = ("Compose.__call__", "Compose.forward", "Sequential.forward")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_FETCHER = "torch.utils.data._utils.fetch"
_MAY_WAIT = ("CACHE", "FOR_ITER", "BEFORE_WITH", "BINARY_SUBSCR", "SEND")
_CALLS = frozenset(code for name, code in dis.opmap.items() if "CALL" in name or name in _MAY_WAIT)
_BINARY_OP = dis.opmap["BINARY_OP"]
_SUBSCRIPT = {each.opcode: each.arg for each in dis.get_instructions(lambda a, b: a[b])}.get(_BINARY_OP)
"""From Python 3.14 on, a subscript is a `BINARY_OP` with this argument."""
_CODE = operator.attrgetter("f_code")
_SECRET = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?=[\w+-]*\d)(?=[\w+-]*[a-z])(?<![\w+.-])[\w+-]{24,}", re.IGNORECASE
)
_LONGEST_SOURCE = 160
_MOST_FRAMES = 12
_MOST_STACKS = 1024


class Line(NamedTuple):
    function: str
    location: str
    call: str = ""
    """The library's function that the line was in."""
    path: str = ""
    source: str = ""


_NO_LINE = Line("", "")


class _Charge(NamedTuple):
    line: Line | None
    method_at: int | None = None
    """The place on the stack of the method, if any, whose object's class is the line's `function`."""


_known: dict[tuple[object, ...], tuple[_Charge, list[CodeType]]] = {}
"""Charges by the offsets and ids of a stack's code objects. The code is kept so that its ids stay unique."""


def charged_line(stack: Stack) -> Line | None:
    """The deepest line of the user's code, else the outermost line of a library, else one of this package."""
    return _remembered(_charge, stack)


def loop_line(stack: Stack) -> Line | None:
    """The deepest line of the user's code on the whole stack of a thread that is working for no stage."""
    return _remembered(_charge_loop, stack)


def is_in_loader(stack: Stack) -> bool:
    """Whether a loop's thread is inside a watched loader that has no stages of its own."""
    modules = [module_of(frame) for frame in stack.live]
    return _WATCHING in modules and ("torch.utils.data.dataloader" not in modules or _KERAS in modules)


def working_for_loader(stack: Stack, runs: bool | None, others: dict[int, Stack]) -> dict[int | None, Line]:
    """The lines that work for the loader in which `stack` waits, by thread. None stands for its own thread.

    A line without a function says that no Python code works for the loader.
    """
    own = _remembered(_charge_loader, stack) or _NO_LINE
    inside = list(takewhile(lambda frame: module_of(frame) != _WATCHING, stack.live))
    is_users = bool(users_code.among(inside[::-1]))
    if is_users and not _is_blocked(stack):
        return {None: own}
    helping: dict[int | None, Line] = {
        thread: line
        for thread, other in others.items()
        if not _is_blocked(other)
        and (_is_blocked(stack) or _is_in_library(other))
        and (line := loop_line(other))
    }
    is_native = not inside or _NATIVE.match(module_of(inside[0])) or _is_blocked(stack) or runs is False
    return helping or {None: own if is_users or not is_native else _NO_LINE}


def _is_blocked(stack: Stack) -> bool:
    return not stack.live or module_of(stack.live[0]).startswith(BLOCKING)


def _is_in_library(stack: Stack) -> bool:
    """Whether a library has called the user's code on this thread, and not the script itself."""
    outer = (module_of(frame) for frame in stack.live[::-1])
    first = next((module for module in outer if module != "threading"), "")
    return first.partition(".")[0] in _LOADERS


def _charge_loader(whole: list[Frame]) -> _Charge:
    """The deepest line of the user's code inside the loader, or else the deepest line of a library."""
    inside = list(takewhile(lambda frame: _module(frame) != _WATCHING, whole))
    if _users(inside[::-1]):
        return _charge_loop(inside)
    charged = next((frame for frame in inside if not _module(frame).startswith(PACKAGE)), None)
    return _Charge(
        _line(_called(charged), charged, _callee(charged.code, charged.offset)) if charged else None
    )


def _remembered(charge: Callable[[list[Frame]], _Charge], stack: Stack) -> Line | None:
    codes = list(map(_CODE, stack.live))
    key = (charge, len(users_code.adopted), *stack.offsets, *map(id, codes))
    if (known := _known.get(key)) is None:
        if len(_known) >= _MOST_STACKS:
            _known.clear()
        known = _known[key] = charge(stack.frames()), codes
    line, at = known[0]
    return line if line is None or at is None else Line(class_of_self(stack.live[at]), *line[1:])


def _charge(whole: list[Frame]) -> _Charge:
    if not (frames := _of_stage(whole)):
        return _Charge(None)
    own = [frame for frame in frames if _module(frame).startswith(PACKAGE)]
    foreign = frames[frames.index(own[-1]) + 1 :]
    outside_loader = [each for each in foreign if not _module(each).startswith("torch.utils.data")]
    calls_users = _module(own[-1]).removeprefix(PACKAGE).startswith(_CALLERS)
    entry, link = _link_of_chain(frames)
    if calls_users and outside_loader and not _users(frames):
        for given in (outside_loader[0], link or outside_loader[0]):
            users_code.adopt(_module(given))
    if users := _users(frames):
        charged = users[-1]
    elif _module(own[-1]).removeprefix(PACKAGE) in _METERS:
        return _Charge(None)
    elif not foreign or own[-1].code.co_name == "_rng_for_random_map" or not calls_users:
        return _Charge(Line(_function(own[-1].code), _location(own[-1], own[-1].code.co_firstlineno)))
    else:
        outside_fetcher = [each for each in foreign if _module(each) != _FETCHER]
        charged = (outside_loader or outside_fetcher or foreign)[0]
    named, below = charged, frames[frames.index(charged) + 1 :]
    if link is not None and link in below:  # a library's transform, so show the call that the transform makes
        named, library = link, _module(link).partition(".")[0]
        below = below[below.index(link) :]
        others = [each for each in below if _module(each).partition(".")[0] not in (library, "torch")]
        below = others or below[-1:]
    call = _called(below[0]) if below else _callee(charged.code, charged.offset)
    line = _line(_function(named.code), charged, call)
    is_method = entry and named is link and entry.code.co_varnames[:1] == ("self",)
    return _Charge(line, whole.index(entry) if entry and is_method else None)


def _charge_loop(whole: list[Frame]) -> _Charge:
    frames = list(takewhile(lambda frame: _is_of_this_process(frame.live), whole))[::-1]
    if not (users := _users(frames)):
        return _Charge(None)
    charged = users[-1]
    below = [each for each in frames[frames.index(charged) + 1 :] if not _module(each).startswith(PACKAGE)]
    call = _called(below[0]) if below else _callee(charged.code, charged.offset)
    return _Charge(_line(_function(charged.code), charged, call))


def users_stack() -> tuple[tuple[str, str, int], ...]:
    """The path, function and line of each frame of the user's code on this thread, the innermost first."""
    frames = list(takewhile(_is_of_this_process, frozen(sys._getframe(1)).live))
    users = users_code.among(frames[::-1])
    return tuple([(path_of(each), _function(each.f_code), each.f_lineno) for each in reversed(users)])


def _is_of_this_process(frame: FrameType) -> bool:
    """False for the frame above which a forked process has its parent's frames."""
    return frame.f_code.co_qualname != "BaseProcess._bootstrap"


def _users(frames: list[Frame]) -> list[Frame]:
    users = users_code.among([frame.live for frame in frames])
    return [frame for frame in frames if frame.live in users]


def is_in_call(stack: Stack) -> bool:
    """Whether the stack's thread is calling something, as a thread must be in order to wait."""
    if not stack.live:
        return False
    code, at = stack.live[0].f_code.co_code, stack.offsets[0]
    return code[at] in _CALLS or (code[at] == _BINARY_OP and code[at + 1] == _SUBSCRIPT)


def described(stack: Stack) -> list[str]:
    """The stage's frames, the innermost last, from the first frame that is not the engine's."""
    frames = _of_stage(stack.frames())
    first = next(
        (i for i, frame in enumerate(frames) if not _module(frame).startswith((PACKAGE, _FETCHER))), 0
    )
    lines = [f"{_function(each.code)} at {_location(each, each.line)}" for each in frames[first:]]
    half = _MOST_FRAMES // 2
    return lines if len(lines) <= _MOST_FRAMES else [*lines[:half], "...", *lines[-half:]]


def _of_stage(whole: list[Frame]) -> list[Frame]:
    """The stage's frames, the outermost first. Empty if the thread is not in a stage."""
    frames = []
    for frame in whole:
        frames.append(frame)
        if (_module(frame).removeprefix(PACKAGE), frame.code.co_name) in _OUTERMOST:
            return frames[::-1]
    return []


def _link_of_chain(frames: list[Frame]) -> tuple[Frame, Frame] | tuple[None, None]:
    """The frame that the innermost `Compose` has called, and the frame of that transform's own code."""
    chains = [index for index, frame in enumerate(frames) if frame.code.co_qualname.endswith(_CHAINS)]
    if not chains or not (called := frames[chains[-1] + 1 :]):
        return None, None
    inside = (frame for frame in called if _module(frame) != "torch.nn.modules.module")
    return called[0], next(inside, called[0])


def _module(frame: Frame) -> str:
    return module_of(frame.live)


def _function(code: CodeType) -> str:
    """A comprehension counts as the function that it is in."""
    *outer, name = code.co_qualname.split(".<locals>.")
    return outer[-1] if outer and name.endswith(("comp>", "<genexpr>")) else name


def _line(function: str, frame: Frame, call: str) -> Line:
    """Reports get shared, so what looks like a key or a password is taken out of the source."""
    path = path_of(frame.live)
    source = _SECRET.sub("...", linecache.getline(path, frame.line or 0).strip())
    return Line(function, _location(frame, frame.line), call, path, source[:_LONGEST_SOURCE])


def _location(frame: Frame, line: int | None) -> str:
    return f"{os.path.basename(path_of(frame.live))}:{line or frame.code.co_firstlineno}"


def _called(frame: Frame) -> str:
    name = _function(frame.code)
    return name if "." in name else f"{_module(frame).partition('.')[0]}.{name}"


@functools.lru_cache(maxsize=_MOST_STACKS)
def _callee(code: CodeType, offset: int) -> str:
    """A C function has no frame, so it is named as the line spells it, such as `time.sleep`."""
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    if not before or "CALL" not in before[-1].opname or (call := before[-1].positions) is None:
        return ""
    names = [
        each.argval
        for each in before
        if each.opname.startswith(_NAME_LOADS) and isinstance(each.argval, str) and (place := each.positions)
        if (place.lineno, place.col_offset) == (call.lineno, call.col_offset)
    ]
    return ".".join(names[-2:])
