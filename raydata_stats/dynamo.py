"""Keeping `torch.compile` out of this package's code, without importing PyTorch."""

import functools
import sys
from collections.abc import Callable
from typing import TypeVar

_Self = TypeVar("_Self")
_Result = TypeVar("_Result")


def never_compiled(method: Callable[[_Self], _Result]) -> Callable[[_Self], _Result]:
    """Does what `torch.compiler.disable` does, for a function of one argument, such as `__next__`.

    The attribute makes Dynamo break its graph at the call. Dynamo then passes over the wrapper's own frame,
    which holds no tensor, and is switched off for the frames beneath.
    """
    modules = sys.modules

    @functools.wraps(method)
    def iterate(self: _Self) -> _Result:
        if "torch._dynamo" not in modules or (callback := _set_callback(None)) is None:
            return method(self)
        try:
            return method(self)
        finally:
            _set_callback(callback)

    iterate._torchdynamo_disable = True  # type: ignore[attr-defined]
    return iterate


def _set_callback(callback: object) -> object:
    """Sets what Dynamo does with each new frame of this thread, and returns the earlier setting.

    The first call puts PyTorch's own function in this one's place. Without that function, nothing is set.
    """
    found = getattr(sys.modules.get("torch._C._dynamo.eval_frame"), "set_eval_frame", lambda _: None)
    globals()["_set_callback"] = found
    return found(callback)
