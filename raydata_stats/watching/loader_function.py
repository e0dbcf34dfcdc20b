"""`run --loader`: counting the calls of one of the script's functions as waiting.

The function's code is swapped, so that every reference to it is timed: a method, a nested function, a name
that another module has imported. `find_function.py` finds it as it is defined.
"""

import functools
import gc
import inspect
from types import CodeType, FunctionType
from typing import Any

_PLACEHOLDER = "the timed function"
_SOURCE = """
def outer({free}):
    def inner(*arguments, **named):
        ({free}) if False else None
        timed = {timed!r}
        return timed(*arguments, **named)
"""


class _Timed:
    def __init__(self, function: FunctionType) -> None:
        self.original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__annotations__ = function.__annotations__
        self._watch: Any = None
        self._calls: Any = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if self._watch is None:
            # These import NumPy, which must wait until the script has set OMP_NUM_THREADS and the like.
            from raydata_stats.watching import timed_calls, timed_iterator

            self._watch = timed_iterator.Watch(None, self.original.__name__)
            if not inspect.isgeneratorfunction(self.original):
                self._calls = timed_calls.TimedCalls(self._watch, self)
        call = functools.partial(self.original, *arguments, **named)
        return self._calls(call) if self._calls else self._watch.timed(self, call)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that gets the function's code by value gets it untimed."""
        return next, (iter([self.original]),)


def time_calls(code: CodeType) -> bool:
    """Returns whether there is a function with this code yet."""
    functions = [
        each for each in gc.get_referrers(code) if type(each) is FunctionType and each.__code__ is code
    ]
    for function in functions:
        timed = _Timed(function)
        vars(function).setdefault("__wrapped__", timed.original)  # for `inspect.signature`
        function.__code__ = _calling(timed, code)
    return bool(functions)


def _calling(timed: _Timed, like: CodeType) -> CodeType:
    """Code that only calls `timed`. It must have as many free variables as the code that it replaces."""
    free = "".join(f"free{number}, " for number in range(len(like.co_freevars)))
    source = _SOURCE.format(free=free, timed=_PLACEHOLDER)
    (outer,) = filter(inspect.iscode, compile(source, "<frozen raydata_stats>", "exec").co_consts)
    (inner,) = filter(inspect.iscode, outer.co_consts)
    constants = tuple(timed if each == _PLACEHOLDER else each for each in inner.co_consts)
    return inner.replace(co_consts=constants, co_name=like.co_name, co_qualname=like.co_qualname)
