"""Which epoch a stream is of, and all else that fixes its elements."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from raydata_stats.engine.history import History
from raydata_stats.engine.node import Step

# The quirks: how operators behaved in earlier releases.
ERRORS_LOSE_BATCH = "errors lose their batch"
SEEDS_IGNORE_SHARDS = "seeds ignore shards"
SEEDS_IGNORE_INNER_SHARDS = "seeds ignore inner shards"
HELD_GENERATORS_REPEAT = "held generators repeat"


class EpochContext(NamedTuple):
    """What opening a stream passes upstream. With the plan, it fixes every element."""

    seed: int
    """Drawn once per run, for stages that have no seed of their own."""
    path: tuple[int, ...]
    """The epoch, then the pass of each `repeat` and the element of each `flat_map` on the way."""
    facts: Mapping[str, str]
    """What is known of steps, by their id: which caches are complete, for one."""
    history: History = History()
    script_seed: int | None = None
    """The seed for the global generators of actors. With None the generators are left as they are."""
    quirks: tuple[str, ...] = ()
    """Set where the run began under an earlier release, whose elements the run must give to its end."""

    def global_key(self, step: Step) -> tuple[Any, ...] | None:
        """What the global generators are seeded with, where an actor does this pass of `step`."""
        return None if self.script_seed is None else (self.script_seed, step.id, step.shards, self.path)
