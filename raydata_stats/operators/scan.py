"""`scan`."""

import base64
import pickle
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.pickling import dumps
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.operator import StageLoop
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.map import Calling

PICKLE = "pickle"
"""The key under which a savepoint holds the state. Loading a checkpoint vets whatever is under this key."""


def encoded_state(state: Any) -> str:
    """A pickle as text, since a savepoint is plain data."""
    try:
        return base64.b64encode(dumps(state)).decode()
    except Exception as error:
        raise InvalidArgumentError(f"the state of scan cannot be pickled: {error}") from error


def _decoded(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scan(Calling):
    initial_state: str
    """From `encoded_state`, so that each pass starts from a copy of its own."""

    @property
    def identity(self) -> str:
        return f"Scan({self.detail})"

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**super().settings, "initial_state": _decoded(self.initial_state)}

    def cardinality(self) -> int:
        return self.inputs[0].cardinality()

    def spec(self) -> Any:
        return None

    def run(self, context: Context, saved: Any) -> StageLoop:
        position, encoded = saved or (None, {PICKLE: self.initial_state})
        source, state = context.open(position), _decoded(encoded[PICKLE])
        context.saves(lambda: (source.position(), {PICKLE: encoded_state(state)}))

        def advance(element: Any) -> Any:
            nonlocal state
            result = self.function(state, element)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("the function of scan must return a pair: (new_state, output)")
            state = result[0]
            return result[1]

        call = CallSpec(advance, context.op.label, context.op.scope, spreads=False)
        with closing(context.mapped(source, call)) as results:
            for _, made in results:
                context.one_each(source, made)
                if not source.has_unused_results:  # else the state is ahead of the position
                    yield
        context.finish(source)
