"""`from_generator`."""

import os
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from typing import Any

import numpy as np

from raydata_stats.engine.blocks import Objects
from raydata_stats.engine.calls import function_name
from raydata_stats.engine.chunk import END, as_items
from raydata_stats.engine.context import Context
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.replay import GeneratorChangedError
from raydata_stats.engine.values import is_sparse, is_tensor
from raydata_stats.errors import StageDiedError


def _checksum(value: Any, before: int, depth: int = 8) -> int:
    """Covers the start of each part's content, and is the same in every process. Checkpoints store it."""
    content: Any = None
    if isinstance(value, int | float):
        content = value
    elif isinstance(value, bytes | bytearray | str | os.PathLike):
        content = (os.fspath(value) if isinstance(value, os.PathLike) else value)[:4096]
    elif not depth:
        pass
    elif is_sparse(value):
        content = tuple(value.shape)
    elif is_tensor(value) or (isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject):
        return _checksum(value.reshape(-1)[:64].tolist(), before, depth - 1)
    elif isinstance(value, np.ndarray | np.generic):
        return zlib.crc32(value.ravel()[:4096].tobytes(), before)
    elif isinstance(value, tuple | list):
        for part in value[:64]:
            before = _checksum(part, before, depth - 1)
        return before
    elif parts := _named_parts(value):
        return sum(_checksum(part, before, depth - 1) for part in islice(parts, 64)) & 0xFFFFFFFF
    return zlib.crc32(ascii(content).encode(), before)


def _named_parts(value: Any) -> Collection[Any]:
    """Of an object that is no dict or dataclass only plain attributes count: the rest may be anything."""
    if isinstance(value, Mapping):
        return value.values()
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return [
        part for part in getattr(value, "__dict__", {}).values() if isinstance(part, int | str | np.ndarray)
    ]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FromGenerator(Operator):
    """Resumes by running the generator again, and checks that it gives what it gave before."""

    generator: Callable[..., Any]
    args: tuple[Any, ...]
    output_signature: Any

    @property
    def kind(self) -> str:
        return "Generator"

    @property
    def detail(self) -> str:
        return function_name(self.generator)

    @property
    def identity(self) -> str:
        return f"Generator({function_name(self.generator)})"

    @property
    def calls_function(self) -> bool:
        return True

    def spec(self) -> Any:
        return self.output_signature

    def _elements(self) -> Iterator[Any]:
        yield from self.generator(*self.args)

    def run(self, context: Context, saved: Any) -> StageLoop:
        wanted, expected = saved or (0, 0)
        elements, made, checksum = self._elements(), 0, 0
        advance = context.caller(lambda _: next(elements, END))
        try:
            while True:
                context.replaying(replaying := made < wanted)
                calls = min(wanted - made, 1024) if replaying else min(context.room, made + 1)
                results = advance(Objects([None] * calls))
                items, _ = as_items(results.parts)
                count = next((index for index, item in enumerate(items) if item is END), len(items))
                checksums = [
                    checksum := _checksum(None if isinstance(item, Failure) else item, checksum)
                    for item in islice(items, count)
                ]
                made += count
                ended = count < len(items)
                if ended and made < wanted:
                    raise StageDiedError(
                        f"{context.step.label} cannot be replayed to position {wanted}: "
                        f"run again, the generator gave only {made} elements"
                    )
                if replaying and made == wanted and checksum != expected and context.strict_replay:
                    raise GeneratorChangedError.of(context.step.label)
                if not replaying:
                    context.emit_results(results, checksums)
                if ended:
                    return
                if made >= wanted:
                    context.saves(lambda state=(made, checksum): state)  # type: ignore[misc]
                yield
        finally:
            elements.close()  # type: ignore[attr-defined]
