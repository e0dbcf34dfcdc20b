"""`from_generator`."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from raydata_stats.engine.calls import Task, function_name
from raydata_stats.engine.chunk import END, Failure
from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.engine.values import is_tensor
from raydata_stats.errors import StageDiedError


def _checksum(value: Any, before: int) -> int:
    """Covers the values that compare by content, and is the same in every process. Checkpoints store it."""
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        if is_tensor(value) or value.dtype.hasobject:
            return _checksum(value.reshape(-1)[:64].tolist(), before)
        return zlib.crc32(value.ravel()[:4096].tobytes(), before)
    if isinstance(value, dict):
        return sum(_checksum(part, before) for part in value.values()) & 0xFFFFFFFF
    if isinstance(value, tuple | list):
        for part in value[:64]:
            before = _checksum(part, before)
        return before
    content = (
        value[:4096] if isinstance(value, bytes | str) else value if isinstance(value, int | float) else None
    )
    return zlib.crc32(ascii(content).encode(), before)


def _detached(value: Any) -> Any:
    """Generators often fill and yield the same array, list or dict again and again."""
    if type(value) is tuple:
        return tuple(map(_detached, value))
    if type(value) is dict:
        return {key: _detached(part) for key, part in value.items()}
    return value.copy() if isinstance(value, np.ndarray | list) else value


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Generator(Node):
    """Resumes by running the generator again, and checks that it gives what it gave before."""

    generator: Callable[..., Any]
    args: tuple[Any, ...]
    output_signature: Any

    @property
    def detail(self) -> str:
        return function_name(self.generator)

    def spec(self) -> Any:
        return self.output_signature

    def _elements(self) -> Iterator[Any]:
        yield from self.generator(*self.args)

    def run(self, context: Context, saved: Any) -> Steps:
        wanted, expected = saved or (0, 0)
        elements, made, checksum = self._elements(), 0, 0
        caller = context.caller(context.describe(lambda _: _detached(next(elements, END))))
        try:
            while True:
                replaying = made < wanted
                results = context.call(
                    caller, Task([None] * (min(wanted - made, 1024) if replaying else context.room))
                )
                count = next(
                    (index for index, item in enumerate(results.items) if item is END), len(results.items)
                )
                for item in islice(results.items, count):
                    checksum = _checksum(None if isinstance(item, Failure) else item, checksum)
                made += count
                ended = count < len(results.items)
                if replaying and (ended or made == wanted) and (made, checksum) != (wanted, expected):
                    raise StageDiedError(
                        f"{context.step.label} cannot be replayed to position {wanted}: "
                        "run again, the generator did not give the same elements"
                    )
                if not replaying:
                    context.output.add(results.items[:count], results.breaks, results.ledger.slice(0, count))
                if ended:
                    context.output.account(results.ledger.slice(count, len(results.items)), 0)
                    return
                if made >= wanted:
                    context.saves(lambda state=(made, checksum): state)  # type: ignore[misc]
                yield
        finally:
            elements.close()  # type: ignore[attr-defined]
