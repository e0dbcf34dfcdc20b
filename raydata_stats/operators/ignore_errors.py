"""`ignore_errors`."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_stats.engine.chunk import CHUNK_ELEMENTS, End, Failure
from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node, Steps
from raydata_stats.errors import StageDiedError
from raydata_stats.stats.ledger import COUNTER, Ledger, Series


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class IgnoreErrors(Node):
    log_warning: bool

    def run(self, context: Context, saved: Any) -> Steps:
        source = context.open(saved)
        context.saves(source.position)
        while not isinstance(got := source.read(CHUNK_ELEMENTS), End):
            if isinstance(got, Failure) and not isinstance(got.error, StageDiedError):
                key = context.key(COUNTER, context.step.name, f"{got.stage}: {type(got.error).__name__}")
                if self.log_warning:
                    logging.getLogger("raydata_stats").warning(
                        "Ignored an error of %s: %r", got.stage, got.error
                    )
                source.use(1, 0, Ledger(np.zeros(1), {key: Series(np.ones(1))}))
            else:
                context.forward(source, got)
            yield
        source.use_end()
