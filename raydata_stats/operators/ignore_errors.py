"""`ignore_errors`."""

import logging
from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.chunk import CHUNK_ELEMENTS, End
from raydata_stats.engine.context import Context
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.errors import StageDiedError


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class IgnoreErrors(Operator):
    checks_replay = True

    log_warning: bool

    @property
    def identity(self) -> str:
        return "IgnoreErrors()"

    def run(self, context: Context, saved: Any) -> StageLoop:
        source = context.open(saved)
        context.saves(source.position)
        while not isinstance(got := source.read(CHUNK_ELEMENTS), End):
            if isinstance(got, Failure) and not isinstance(got.error, StageDiedError):
                if self.log_warning:
                    logging.getLogger("raydata_stats").warning(
                        "Ignored an error of %s: %r", got.stage, got.error
                    )
                entries = context.replaced(source, 1)
                entries.count(f"{got.stage}: {type(got.error).__name__}")
                entries.dropped_error()
            else:
                context.one_each(source, got)
            yield
        context.finish(source)
