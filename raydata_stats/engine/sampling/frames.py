"""Reading the stack of a thread that is running.

Python 3.11 may collect garbage in the middle of reading a frame. A finalizer can then let the frame's thread
go on and return from the frame, and the process crashes. So each reading here is made with the collector off.
"""

import dis
import gc
import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, repeat, takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

_OFFSET = operator.attrgetter("f_lasti")
_RETURNS = frozenset(code for name, code in dis.opmap.items() if name in ("RETURN_VALUE", "RETURN_CONST"))


class Frame(NamedTuple):
    """A frame as it was at one moment. Its thread goes on while it is being looked at."""

    live: FrameType
    offset: int

    @property
    def code(self) -> CodeType:
        return self.live.f_code

    @property
    def line(self) -> int | None:
        return next((line for start, stop, line in self.code.co_lines() if start <= self.offset < stop), None)


class Stack(NamedTuple):
    """The innermost frame first."""

    live: list[FrameType]
    offsets: tuple[int, ...]

    def frames(self) -> list[Frame]:
        return list(map(Frame, self.live, self.offsets))


class _ClassName(str):
    """A class's name. Unlike a plain `str`, it can be referred to weakly."""


_class_names = weakref.WeakValueDictionary[int, _ClassName]()  # by the id of a frame, while the frame lives


def stacks(threads: Iterable[int]) -> list[Stack]:
    """Each thread's stack. The stack of a thread that has ended is empty.

    A thread may get the GIL in the middle of a reading, and return from its frames. Those frames would then
    show their last lines, so such a stack is read again.
    """
    seen = dict(zip(wanted := list(threads), _stacks(wanted), strict=True))
    if moved := [thread for thread, stack in seen.items() if _has_returned(stack)]:
        seen.update(zip(moved, _stacks(moved), strict=True))
    return [seen[thread] for thread in wanted]


def _has_returned(stack: Stack) -> bool:
    return bool(stack.live) and stack.live[0].f_code.co_code[stack.offsets[0]] in _RETURNS


def _stacks(threads: list[int]) -> list[Stack]:
    innermost = _uncollected(sys._current_frames)
    try:
        return list(map(frozen, map(innermost.get, threads)))
    finally:
        innermost.clear()  # the dict holds this very frame: a cycle that would keep every frame alive


def thread_ids() -> list[int]:
    """The ids of all threads that are running Python code."""
    innermost = _uncollected(sys._current_frames)
    try:
        return list(innermost)
    finally:
        innermost.clear()


def frozen(innermost: FrameType | None) -> Stack:
    if innermost is None:
        return Stack([], ())
    outwards = takewhile(bool, accumulate(repeat("f_back"), getattr, initial=innermost))
    frames = _uncollected(partial(list, outwards))
    return Stack(frames, tuple(map(_OFFSET, frames)))


def class_of_self(frame: FrameType) -> str:
    """Reads a frame's variables only once. A second reading would free old values, and so run finalizers."""
    code = frame.f_code
    if not {"locals", "vars"}.isdisjoint(code.co_names):  # such code would see the ".class" set below
        return code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    if (name := _class_names.get(id(frame))) is None:
        variables = _uncollected(partial(getattr, frame, "f_locals"))
        name = variables[".class"] = _ClassName(type(variables.get("self")).__name__)
        _class_names[id(frame)] = name
    return str(name)


def _uncollected(read: Callable[[], Any]) -> Any:
    """`read` runs no Python code. So no other thread can run between the three calls."""
    calls = map(operator.call, (gc.disable, read, gc.enable))
    if not gc.isenabled():
        return read()
    try:
        return list(calls)[1]
    except BaseException:
        gc.enable()
        raise
