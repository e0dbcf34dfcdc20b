"""Getting the results of many calls at once, from a function that can give them."""

import time
from collections.abc import Callable
from typing import Any, cast

from raydata_stats.engine.checksums.values import of_element
from raydata_stats.engine.data.blocks import Block, concatenate
from raydata_stats.engine.data.chunk import CHUNK_SECONDS, Chunk
from raydata_stats.engine.global_rng import CallSeeder, DrawWatch
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.engine.recording import Recorder
from raydata_stats.stats.ledger import Ledger
from raydata_stats.stats.run_length import RunLength

_MOST = 1024
_GROWTH = 4


class BulkCalls:
    """Calls `function.many` on groups of elements.

    Errors, statistics and random numbers belong to single elements, and groups are cut by timing. So a group
    that fails is left to single calls. Once a group has recorded a statistic or drawn a number, so is every
    later element. The same goes once an element has come out differently in a group than alone.
    """

    def __init__(self, function: Any, seeder: CallSeeder | None) -> None:
        self.in_hand: range | None = None
        """The positions of the group that is being fetched."""
        self._function = function
        self._seeder = seeder
        self._size = 1  # of the next group; 0 for no more groups
        self._compared = 1  # the size of the largest group that was compared with single elements
        self._failed = 0  # the size of the group that has just failed

    def results(
        self, block: Block, first: int, deadline: float, room: float, check: Callable[[], None]
    ) -> Chunk:
        """The results, perhaps none, for the first elements of `block`, which begins at position `first`."""
        groups, ends, times = list[Block](), list[int](), list[float]()
        done, then = 0, time.perf_counter()
        while self._size and not self._failed and done < len(block):
            group = self._group(block.slice(done, min(done + self._size, len(block))).rows(), first + done)
            if not group:
                break
            groups.append(group)
            now, size = time.perf_counter(), max(group.nbytes / len(group), 1)
            ends.append(done := done + len(group))
            times.append(max(now - then, 1e-9) / len(group))
            fitting = int(min(CHUNK_SECONDS / times[-1], room / size))
            self._size = max(min(self._size * _GROWTH, _MOST, fitting), 1)
            room, then = room - size * len(group), now
            check()
            if now > deadline or room <= 0:
                break
        return Chunk([concatenate(groups)], Ledger(RunLength(times, ends))) if groups else Chunk()

    def singly(self, count: int) -> int:
        """How many of the next `count` elements need a call each, after `results` gave none."""
        failed, self._failed = self._failed, 0
        return min(failed, count) or count

    def _group(self, elements: list[Any], first: int) -> Block | None:
        seeder = self._seeder if self._seeder and self._seeder.has_begun else None
        if seeder:
            seeder.seed_all(first)
        self.in_hand = range(first, first + len(elements))
        try:
            with Recorder(()) as recorded:
                group = self._many(elements)
        except Exception as error:
            pass_on_interrupt(error)
            self._size, self._failed = max(len(elements) // _GROWTH, 1), len(elements)
            return None
        finally:
            self.in_hand = None
        if group is None or recorded or (seeder and seeder.drew()):
            self._size = 0
            return None
        return group

    def _many(self, elements: list[Any]) -> Block | None:
        """As groups grow, the two ends of a few are fetched again alone. None if they differ then."""
        if len(elements) < 2 * self._compared:
            return cast(Block | None, self._function.many(elements))
        self._compared, draws = len(elements), DrawWatch()
        before = draws.before()
        group: Block | None = self._function.many(elements)
        draws.after(before)
        for at in (0, len(elements) - 1) if group and not draws.seen else ():
            alone = self._function.many(elements[at : at + 1])
            if not (group and alone) or _checksum(group, at) != _checksum(alone, 0):
                return None
        return group


def _checksum(block: Block, at: int) -> int:
    return of_element(block.slice(at, at + 1).rows()[0], 0)
