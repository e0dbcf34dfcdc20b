"""Streams of chunks: what opens them, and what ends them early."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from raydata_stats.engine.chunk import Chunk
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.history import History
from raydata_stats.engine.node import Step

POLL_SECONDS = 0.1
"""The longest that any wait goes without looking whether it was cancelled."""

# The quirks: how operators behaved in earlier releases.
ERRORS_LOSE_BATCH = "errors lose their batch"
SEEDS_IGNORE_SHARDS = "seeds ignore shards"
SEEDS_IGNORE_INNER_SHARDS = "seeds ignore inner shards"


class StreamAborted(Exception):
    """The stream cannot go on: the process named `lost` died, or `failure` broke a stage for good."""

    def __init__(self, lost: str = "", failure: Failure | None = None) -> None:
        super().__init__(lost, failure)
        self.lost = lost
        self.failure = failure


class Cancelled(Exception):
    """Nobody wants this stream any more."""


class CancelToken:
    """Cancels the work of a stream and of every stream opened for it."""

    def __init__(self, parent: "CancelToken | None" = None) -> None:
        self._cancelled: list[bool] = []  # a flag that its descendants share: it is set by filling it
        self._flags: tuple[list[bool], ...] = (self._cancelled, *(parent._flags if parent else ()))

    def cancel(self) -> None:
        self._cancelled[:] = [True]

    def check(self) -> None:
        if any(self._flags):
            raise Cancelled


class EpochContext(NamedTuple):
    """What opening a stream passes upstream. With the plan, it fixes every element."""

    seed: int
    """Drawn once per run, for stages that have none."""
    path: tuple[int, ...]
    """The epoch, then the pass of each `repeat` and the element of each `flat_map` on the way."""
    facts: Mapping[str, str]
    """What is known of steps, by their id: which caches are complete, for one."""
    history: History = History()
    script_seed: int | None = None
    """For the global generators of actors. With None they are left as they are."""
    quirks: tuple[str, ...] = ()
    """Set where the run began under an earlier release, whose elements it must give until it ends."""

    def global_key(self, step: Step) -> tuple[Any, ...] | None:
        """What the global generators are seeded with, where an actor does this pass of `step`."""
        return None if self.script_seed is None else (self.script_seed, step.id, step.shards, self.path)


class Stream(Protocol):
    def pull(self, wait: bool) -> Chunk:
        """The next chunk, which may be empty. Only with `wait` does it wait for a thread or process."""

    def close(self) -> None: ...
