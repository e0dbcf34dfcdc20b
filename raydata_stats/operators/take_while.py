"""`take_while`."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.operator import StageLoop
from raydata_stats.operators.filter import masks
from raydata_stats.operators.map import Calling


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TakeWhile(Calling):
    checks_replay = True

    @property
    def identity(self) -> str:
        return f"TakeWhile({self.detail})"

    def run(self, context: Context, saved: Any) -> StageLoop:
        source = context.open(saved)
        context.saves(source.position)
        with closing(context.mapped(source, self.call(context.op))) as results:
            for given, answers in results:
                for block, mask in masks(context, given, answers):
                    if isinstance(mask, Failure):
                        context.one_each(source, mask)
                    elif mask.all():
                        context.one_each(source, block)
                    else:
                        context.one_each(source, block.slice(0, int(mask.argmin())))
                        context.replaced(source, 1)
                        return
                yield
        context.finish(source)
