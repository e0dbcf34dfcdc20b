"""`scan`."""

import base64
import pickle
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.calls import CallSpec
from raydata_stats.engine.context import Context
from raydata_stats.engine.operator import StageLoop
from raydata_stats.engine.pickling import dumps
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.map import Calling


def encoded_state(state: Any) -> str:
    """A pickle as text, since a savepoint is plain data."""
    try:
        return base64.b64encode(dumps(state)).decode()
    except Exception as error:
        raise InvalidArgumentError(f"the state of scan cannot be pickled: {error}") from error


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scan(Calling):
    initial_state: str
    """From `encoded_state`, so that each pass starts from a copy of its own."""

    @property
    def identity(self) -> str:
        return f"Scan({self.detail})"

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def spec(self) -> Any:
        return None

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, encoded = saved or (None, self.initial_state)
        source, state = context.open(position), pickle.loads(base64.b64decode(encoded))
        context.saves(lambda: (source.position(), encoded_state(state)))

        def advance(element: Any) -> Any:
            nonlocal state
            result = self.function(state, element)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("the function of scan must return a pair: (new_state, output)")
            state = result[0]
            return result[1]

        call = CallSpec(advance, context.step.label, context.step.scope, spreads=False)
        with closing(context.mapped(source, call)) as results:
            for _, made in results:
                context.one_each(source, made)
                if not source.has_unused_results:  # else the state is ahead of the position
                    yield
        context.finish(source)
