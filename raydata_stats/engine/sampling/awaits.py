"""The stack of a coroutine that is waiting, which no thread has."""

import gc
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from raydata_stats.engine.sampling.frames import Stack

_ATTRIBUTES: dict[type, tuple[str, str]] = {
    CoroutineType: ("cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
}


def awaiting_stack(coroutine: Any) -> Stack:
    """Only the thread of the coroutine's event loop may call this."""
    frames = []
    while coroutine is not None:
        if type(coroutine) in _ATTRIBUTES:
            frame, coroutine = (getattr(coroutine, name) for name in _ATTRIBUTES[type(coroutine)])
            frames += [frame] if frame else []
        elif type(coroutine).__module__ == "builtins":  # the wrappers that `anext` and `__await__` make
            coroutine = next(
                (each for each in gc.get_referents(coroutine) if type(each) in _ATTRIBUTES), None
            )
        else:
            break
    return Stack(frames[::-1], tuple([frame.f_lasti for frame in frames[::-1]]))
