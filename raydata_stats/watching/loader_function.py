"""`run --loader`: counting the calls of one of the script's functions as waiting.

The function's code is swapped, so that every reference to it is timed: a method, a nested function, a name
that another module has imported. `find_function.py` finds it at its first call.
"""

import gc
import inspect
from types import CodeType, FunctionType
from typing import Any

from raydata_stats.watching.timed_calls import TimedCalls
from raydata_stats.watching.timed_iterator import Watch

_PLACEHOLDER = "the timed function"


class _Timed:
    def __init__(self, function: FunctionType) -> None:
        self.original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__annotations__ = function.__annotations__
        self._watch = Watch(None, function.__name__)
        self._calls: TimedCalls | None = None

    def calls(self) -> TimedCalls:
        self._calls = self._calls or TimedCalls(self._watch, self)
        return self._calls

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if inspect.isgeneratorfunction(self.original):
            return self._watch.timed(self, lambda: self.original(*arguments, **named))
        return self.calls()(lambda: self.original(*arguments, **named))

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that gets the function's code by value gets it untimed."""
        return next, (iter([self.original]),)


def time_calls(codes: list[CodeType], called: CodeType) -> None:
    """Of every function that has one of `codes`. The call of `called` that is under way counts as a batch."""
    for function in gc.get_referrers(*codes):
        if type(function) is FunctionType and any(function.__code__ is code for code in codes):
            timed, is_called = _Timed(function), function.__code__ is called
            vars(function).setdefault("__wrapped__", timed.original)  # for `inspect.signature`
            function.__code__ = _calling(timed, function.__code__)
            if is_called:
                timed.calls()(object)


def _calling(timed: _Timed, like: CodeType) -> CodeType:
    """Code that only calls `timed`. It must have as many free variables as the code that it replaces."""
    free = "".join(f"free{number}, " for number in range(len(like.co_freevars)))
    source = f"def outer({free}):\n def inner(*a, **k):\n  ({free}) if 0 else 0\n  f = {_PLACEHOLDER!r}\n  return f(*a, **k)"
    (outer,) = filter(inspect.iscode, compile(source, "<frozen raydata_stats>", "exec").co_consts)
    (inner,) = filter(inspect.iscode, outer.co_consts)
    constants = tuple(timed if each == _PLACEHOLDER else each for each in inner.co_consts)
    return inner.replace(co_consts=constants, co_name=like.co_name, co_qualname=like.co_qualname)
