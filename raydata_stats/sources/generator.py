"""`from_generator`."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from raydata_stats.engine.checksums.values import of_element
from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.data.chunk import END, as_items
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.function import function_name
from raydata_stats.engine.history import GeneratorChangedError
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import FailedPreconditionError, StageDiedError
from raydata_stats.stats.run_length import counting


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FromGenerator(Operator):
    """Resumes by running the generator again, and checks that it gives what it gave before."""

    generator: Callable[..., Any]
    args: tuple[Any, ...]
    output_signature: Any
    has_yielded: set[bool] = field(default_factory=set)
    """Holds True once this process has seen it give an element, or give a generator that has ended."""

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
    def data(self) -> Mapping[str, Any]:
        return {f"args[{index}]": value for index, value in enumerate(self.args)} | {
            "len(args)": len(self.args)
        }

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"the function": self.generator, "args": self.args}

    @property
    def calls_function(self) -> bool:
        return True

    def spec(self) -> Any:
        return self.output_signature

    def _elements(self, context: Context) -> Iterator[Any]:
        made = self.generator(*self.args)
        if inspect.isgenerator(made) and inspect.getgeneratorstate(made) == inspect.GEN_CLOSED:
            self.has_yielded.add(True)
        if inspect.iscoroutine(made):
            made.close()
            raise TypeError(f"{function_name(self.generator)} is async, but no generator: it must yield")
        is_async = isinstance(made, AsyncIterable) and not isinstance(made, Iterable)
        yield from context.awaited(made) if is_async else made

    def run(self, context: Context, saved: Any) -> StageLoop:
        """The saved checksum is None if it is not known."""
        wanted, expected = saved or (0, 0)
        elements, made, checksum = self._elements(context), 0, 0
        advance = context.caller(
            lambda _: next(elements, END),
            lambda first, count: context.numbered(counting(made + first, count)),
        )
        try:
            while True:
                context.replaying(replaying := made < wanted)
                calls = min(wanted - made, 1024) if replaying else min(context.room, made + 1)
                results = advance(Objects([None] * calls))
                items, _ = as_items(results.parts)
                count = next((index for index, item in enumerate(items) if item is END), len(items))
                checksums = [
                    checksum := of_element(None if isinstance(item, Failure) else item, checksum)
                    for item in islice(items, count)
                ]
                made += count
                ended = count < len(items)
                if ended and not made and self.has_yielded:
                    raise FailedPreconditionError(
                        f"{context.op.label} at {self.location} is used up: it gave elements before, and "
                        "now none. The function is called for each pass, and must make a new generator or "
                        "iterator each time"
                    )
                if any(not isinstance(item, Failure) for item in islice(items, count)):
                    self.has_yielded.add(True)
                if ended and made < wanted:
                    raise StageDiedError(
                        f"{context.op.label} cannot be replayed to position {wanted}: "
                        f"run again, the generator gave only {made} elements"
                    )
                if (
                    replaying
                    and made == wanted
                    and expected not in (None, checksum)
                    and context.strict_replay
                ):
                    raise GeneratorChangedError.of(context.op.label)
                if not replaying:
                    context.emit_results(results, checksums, context.numbered(counting(made - count, count)))
                if ended:
                    context.keep_call_times(count + 1)
                    return
                if made >= wanted:
                    context.saves(lambda state=(made, checksum): state)  # type: ignore[misc]
                yield
        finally:
            elements.close()  # type: ignore[attr-defined]
