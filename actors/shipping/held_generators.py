"""Pickling the random generators that a function or source holds, so that each actor seeds its copy."""

from collections import deque
from typing import Any

import cloudpickle

from raydata_stats.actors.shipping.rebuilds import Rebuilds
from raydata_stats.engine.global_rng import Held, Key, global_generators, hold, state_digest

_rebuilds = Rebuilds()
_counted: deque[Any] = deque(maxlen=1000)  # so that no other generator takes a counted generator's id


class HeldGenerators:
    """The generators of one run.

    The script's generator does not advance as the actors draw. So the datasets that began this epoch with
    that generator are counted, which gives each dataset other numbers.
    """

    def __init__(self, dataset: Any, epoch: int) -> None:
        self._dataset, self._epoch = dataset, epoch
        self._reduced: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def reduce(self, generator: Any) -> tuple[Any, ...]:
        for name, own in global_generators().items():
            if generator is own:  # as after `from random import choice`
                return _global_generator, (name,)
        if id(generator) not in self._reduced:
            _counted.append(generator)
            digest = state_digest(generator)
            base = digest, _rebuilds.count((id(generator), digest, self._epoch), self._dataset)
            arguments = len(self._reduced), base, cloudpickle.dumps(generator)
            self._reduced[id(generator)] = generator, arguments
        return _held_generator, self._reduced[id(generator)][1]


def _global_generator(name: str) -> Any:
    if name == "torch":
        import torch  # noqa: F401
    return global_generators()[name]


def _held_generator(number: int, base: Key, pickled: bytes) -> Any:
    """Wherever a job refers to one generator of the script, the job gets the same copy."""
    return hold(("script", number), Held(cloudpickle.loads(pickled), base))
