"""The base of every source and transformation that runs."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.node import Node

StageLoop = Generator[None, None, None]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Operator(Node):
    def run(self, context: Context, saved: Any) -> StageLoop:
        """Makes the stream: from the start, or from `saved`, a value it once gave to `context.saves`.

        The generator yields after each small piece of work, at a point where its state can be saved, and
        returns at the end. Saved values are plain data, and checkpoints store them.
        """
        raise NotImplementedError
