"""Which epoch a stream is of, and all else that fixes its elements."""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from raydata_stats.engine.history import History
from raydata_stats.engine.node import PlannedOp
from raydata_stats.engine.unwanted import Unwanted

CARRIED = "carried"
"""The fact that counts how often this epoch has gone on from other ranks, or from another pipeline."""


def carried_name(op: str, path: tuple[int, ...]) -> str:
    return f"{op} {CARRIED} {path}"


def carried_plain(fact: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(fact)))


def carried_fact(op: str, path: tuple[int, ...], plain: Any) -> dict[str, str]:
    """What one pass of one op is to know in such an epoch."""
    packed = zlib.compress(json.dumps(plain, separators=(",", ":")).encode())
    return {carried_name(op, path): base64.b64encode(packed).decode()}


class EpochContext(NamedTuple):
    """What opening a stream passes upstream. With the plan, it fixes every element."""

    seed: int
    """Drawn once per run, for stages that have no seed of their own."""
    path: tuple[int, ...]
    """The epoch, then the pass of each `repeat` and the element of each `flat_map` on the way."""
    facts: Mapping[str, str]
    """What is known of ops, by their id: which caches are complete, for one."""
    history: History = History()
    script_seed: int | None = None
    """The seed for the global generators of actors. With None the generators are left as they are."""
    quirks: tuple[str, ...] = ()
    """Set if the epoch began under an earlier release. Only `old_checkpoints` reads the names."""
    unwanted: Unwanted | None = None
    """The items of this one stream that its reader will drop unseen."""
    errors_ignored: bool = False
    """Whether a later stage drops failures. A call that is spared would then hide that it fails."""

    @property
    def may_spare_calls(self) -> bool:
        """False if the history may lack failures, as from an upgraded checkpoint or another rank's state."""
        return not self.quirks and (bool(self.history.marks) or not self.errors_ignored)

    def carried(self, op: str) -> Any:
        """What `carried_fact` was given for this pass of the op with this id, or None."""
        fact = self.facts.get(carried_name(op, self.path)) if CARRIED in self.facts else None
        return fact and carried_plain(fact)

    def entropy(
        self, op: str, seed: int | None, per_epoch: bool = True, has_inputs: bool = False
    ) -> tuple[int, ...]:
        """A stage with inputs that starts anew in the middle of an epoch must not draw the same again."""
        base = (self.seed, zlib.crc32(op.encode())) if seed is None else (seed % 2**64,)
        path = self.path if per_epoch else ()
        is_anew = has_inputs and per_epoch and CARRIED in self.facts
        return (*base, len(path), *path, *([int(self.facts[CARRIED])] if is_anew else ()))

    def global_key(self, op: PlannedOp) -> tuple[Any, ...] | None:
        """What the global generators are seeded with, where an actor does this pass of `op`."""
        return None if self.script_seed is None else (self.script_seed, op.id, op.shards, self.path)
