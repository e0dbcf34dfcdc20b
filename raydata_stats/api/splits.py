"""Refusing a split by `take` and `skip` whose two sides would not see the same order."""

import threading
import weakref
from collections import deque
from dataclasses import dataclass, replace

from raydata_stats.engine.checksums.pipelines import data_checksums
from raydata_stats.engine.node import Node
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.interleave import Interleave
from raydata_stats.operators.shuffle import Shuffle
from raydata_stats.operators.take import SPLIT_REMEDY, Cut
from raydata_stats.operators.watchers import Watcher
from raydata_stats.plan.randomness import new_orders, without_repeats


@dataclass
class _Side:
    """A `take` or a `skip`. Its data is described, since a script may build it once for each side."""

    kind: type
    count: int
    stages: tuple[str, ...]
    """The identities up to the last stage that may decide the order."""
    locations: tuple[str, ...]
    drawn_seeds: tuple[int, ...]
    cut: "weakref.ref[Node]"
    is_direct: bool
    """Whether the `take` or `skip` cuts that stage's own elements."""
    has_partner: bool = False

    def splits_with(self, other: "_Side") -> bool:
        """A `take` that only looked at the data has another count than a `skip`, and is gone by then."""
        if other.kind is self.kind or other.stages != self.stages:
            return False
        same_code, both_exist = other.locations == self.locations, other.cut() is not None
        if other.count == self.count:
            return same_code or both_exist
        take, skip = sorted((self, other), key=lambda side: side.kind.__name__ != "Take")
        return (
            same_code and both_exist and (take.count < skip.count or not (take.is_direct and skip.is_direct))
        )

    def reads_other_data(self, other: "_Side") -> bool:
        """As where one function builds the training and the test data. False once either cut is gone."""
        ours, theirs = self.cut(), other.cut()
        if ours is None or theirs is None:
            return False
        sources = [[each for each in cut.walk() if not each.inputs] for cut in (ours, theirs)]
        return any(
            one is not another and data_checksums(one) != data_checksums(another)
            for one, another in zip(*sources, strict=False)
        )


_sides: deque[_Side] = deque(maxlen=256)
_noting = threading.Lock()


def checked_cut(cut: Cut) -> Node:
    """Raises if the cut and an earlier one split data whose order changes. Either alone is no split."""
    upstream, changing = without_repeats(cut), new_orders(cut)
    unseeded = [
        each for each in upstream if isinstance(each, Shuffle) and each.unseeded and not each.reshuffle
    ]
    suspects = [*changing, *unseeded, *(each for each in upstream if isinstance(each, Interleave))]
    if cut.count <= 0 or not suspects:
        return cut
    source = cut.inputs[0]
    while len(source.inputs) == 1 and source not in suspects and not isinstance(source, Cut):
        source = source.inputs[0]
    stages = [each for each in source.walk() if not isinstance(each, Watcher)]
    side = _Side(
        type(cut),
        cut.count,
        tuple(each.identity for each in stages),
        tuple(each.location for each in stages),
        tuple(each.drawn_seed for each in unseeded),
        weakref.ref(cut),
        source is cut.inputs[0],
    )
    with _noting:
        others = [other for other in _sides if side.splits_with(other) and not side.reads_other_data(other)]
        partners = [other for other in others if other.drawn_seeds == side.drawn_seeds]
        if others and changing:
            kind = "shuffle" if changing[0].internal else changing[0].kind
            raise InvalidArgumentError(
                f"take and skip split data to which the {kind} at {changing[0].location} gives "
                "a new order in each epoch, so the same elements would turn up on both sides. " + SPLIT_REMEDY
            )
        if not partners and not all(other.has_partner for other in others):
            raise InvalidArgumentError(
                f"take and skip split data that was built twice, and the shuffle at {unseeded[0].location} "
                "has no seed, so the same elements would turn up on both sides. Give it a seed"
            )
        if partners:  # only running it shows whether its inner datasets are shuffled
            side.cut = weakref.ref(cut := replace(cut, splits=True))
            for each in side, *partners:
                each.has_partner = True
        _sides.append(side)
    return cut
