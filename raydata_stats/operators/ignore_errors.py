"""`ignore_errors`."""

import logging
from dataclasses import dataclass
from typing import Any, cast

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.chunk import CHUNK_ELEMENTS, Chunk, End, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.input import Input
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import StageDiedError


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class IgnoreErrors(Operator):
    checks_replay = passes_unwanted = True

    log_warning: bool
    raise_after: int | None

    @property
    def identity(self) -> str:
        return "IgnoreErrors()"

    def run(self, context: Context, saved: Any) -> StageLoop:
        """The state is the input's position, paired with the number of errors just before that, if any."""
        position, in_a_row = saved if saved and len(saved) == 2 else (saved, 0)
        guess = context.sparing.guess(position, lambda outputs, _: None if outputs.by_skip else outputs, None)
        epoch_context = context.epoch_context._replace(errors_ignored=True)
        source, is_first = context.open(position, 0, epoch_context, guess), True
        context.saves(lambda: (source.position(), in_a_row) if in_a_row else source.position())
        limit = self.raise_after
        while not isinstance(got := source.read(CHUNK_ELEMENTS), End):
            if not isinstance(got, Failure) or isinstance(got.error, StageDiedError):
                if isinstance(got, Failure):
                    context.sparing.failing(source.count)
                context.one_each(source, got)
                in_a_row = 0 if got else in_a_row
            elif limit is not None and in_a_row + 1 >= limit:
                got.error.add_note(
                    f"{context.op.label} raises this error because it is the last of {limit:,} in a row. "
                    "Its argument raise_after sets that number."
                )
                context.sparing.failing(source.count)
                context.one_each(source, got)
                in_a_row = 0
            else:
                self._drop(context, source, got, reports=is_first and limit is not None)
                in_a_row, is_first = in_a_row + 1, False
            yield
        context.finish(source)

    def _drop(self, context: Context, source: Input, failure: Failure, reports: bool) -> None:
        if self.log_warning:
            sample = failure.sample and f" ({failure.sample})"
            logging.getLogger("raydata_stats").warning(
                "Ignored an error of %s: %r%s", failure.stage, failure.error, sample
            )
        context.list_dropped(failure)
        entries = context.replaced(source, 1)
        entries.count(f"{failure.stage}: {type(failure.error).__name__}")
        entries.dropped_error(failure if reports else None)


def error_of_empty_epoch(before: Position, chunk: Chunk) -> Failure | None:
    """An error that was dropped, if `chunk` holds only the end of an epoch that gave the loop nothing."""
    if before.used or len(chunk) > 1 or not chunk.ends:
        return None
    return cast(Failure | None, chunk.ledger.ignored_error())


def raised_for_empty_epoch(failure: Failure) -> Exception:
    error = failure.exception()
    error.add_note(
        "ignore_errors raises this error because the epoch gave nothing else. "
        "With raise_after=None it would end quietly."
    )
    return error
