"""Going on from the states of all ranks, on other ranks or with another pipeline.

The new pipeline starts from nothing. What was left of each source is dealt out, and a rank reads its share
in place of the pass that the ranks had got to. Later passes are ordinary passes.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from raydata_stats.driver.leftovers import Held, Left, Leftovers
from raydata_stats.driver.saved_state import Checkpoint, SavedSource, SavedState, SavedTake
from raydata_stats.engine.begun import WHOLE, Rest, begun_fact
from raydata_stats.engine.checksums.pipelines import data_checksums, differing
from raydata_stats.engine.data.chunk import START
from raydata_stats.engine.epoch import CARRIED, EpochContext, carried_fact
from raydata_stats.engine.history import OVERTAKEN
from raydata_stats.engine.node import Node, PlannedOp, Shard
from raydata_stats.formats.paths import checksum_of_names
from raydata_stats.operators.repeat import Repeat
from raydata_stats.operators.take import Take
from raydata_stats.options import UNKNOWN_CARDINALITY
from raydata_stats.plan.sources import CannotCarryError, Source, sources_of
from raydata_stats.sources.backlog import Backlog
from raydata_stats.sources.indexed import Indices
from raydata_stats.sources.memory import Range
from raydata_stats.sources.parts import Part, interleaved, share_by_count, share_by_size
from raydata_stats.stats.undelivered import Record

LENGTH = "length"
"""The fact that says how many elements this rank has left, or `UNKNOWN_CARDINALITY`."""
_MOST_SHARED = 32  # files of unknown length in a pass of which every rank reads a share, for even shards
_WHOLE_AGAIN = "Pass allow_changes=True to have such records come again whole"


def carried_over(
    op: PlannedOp, states: Sequence[SavedState], is_same: bool, allow_changes: bool
) -> Checkpoint:
    """`is_same` says whether the pipeline equals the saved pipeline, but for its shards."""
    states, sources = _one_for_each_rank(states), sources_of(op)
    first, shard = states[0], _shard_of([SavedSource.of(source) for source in sources])
    lefts = _left_of(sources, states, is_same, allow_changes)
    facts, epoch, lengths = op.facts(), first.checkpoint.epoch, dict[str, int]()
    facts[CARRIED] = str(int(first.checkpoint.epoch_context.facts.get(CARRIED, 0)) + 1)
    begun = dict[Record, Rest]()
    for source, left, repeated in lefts:
        repeat = source.repeat and _first_pass(source.repeat, lefts)
        path: tuple[int, ...] = (epoch,) if repeat is None else (epoch, cast(int, repeat))
        rests, layers = _dealt(left, shard, getattr(source.op.node, "even", None))
        backlog = Backlog(layers, 0 if shard[1] else repeated)
        facts |= carried_fact(source.op.id, path, backlog.to_plain())
        if source.sharder:
            facts |= carried_fact(source.sharder.id, path, True)
        if source.repeat:
            facts |= carried_fact(source.repeat.id, (epoch,), repeat)
        owner = int((source.reader or source.op).id)
        begun |= {Record(owner, cast(int, repeat or 0), *place): rest for place, rest in rests.items()}
        is_known = not any(part.is_open for part in backlog.parts)
        size = sum(part.size for part in backlog.parts) if is_known else UNKNOWN_CARDINALITY
        lengths[(source.sharder or source.reader or source.op).id] = size
    facts |= begun_fact(epoch, begun)
    if take := SavedTake.of(sources[0]):
        facts |= carried_fact(str(take.op), (epoch,), _left_to_take(take, states))
    epoch_context = EpochContext(first.checkpoint.epoch_context.seed, (epoch,), facts)
    facts[LENGTH] = str(_shortened(op, epoch_context, lengths).cardinality())
    return Checkpoint(epoch_context, START)


def _shard_of(sources: Sequence[SavedSource]) -> Shard:
    """The shard that all these sources take."""
    most = max(sources, key=lambda source: source.shard[0])
    for source in sources:
        if source.shard != most.shard:
            raise CannotCarryError(
                f"{source.label} has the shard {source.shard} and {most.label} has {most.shard}. Give every "
                "source the same shard="
            )
    return most.shard


def _one_for_each_rank(states: Sequence[SavedState]) -> list[SavedState]:
    """Ranks that share a shard, as with tensor parallelism, count once."""
    by_shard = dict[Shard, SavedState]()
    for state in states:
        if state.layout.refusal:
            raise CannotCarryError(state.layout.refusal)
        shard = _shard_of(state.layout.sources)
        if shard[0] == 1 and len(states) > 1:
            raise CannotCarryError(
                "its sources have no shard, so which records were each rank's is not known. Give them shard="
            )
        twin, position = by_shard.setdefault(shard, state), state.checkpoint.position
        if twin.checkpoint.position.used != position.used:
            raise CannotCarryError(f"the list has two different states of rank {shard[1]}")
        if any(name.endswith(OVERTAKEN) and value for name, value in position.marks.items()):
            raise CannotCarryError(f"rank {shard[1]} saved right after an error, in the middle of a batch")
    if len(counts := {count for count, _ in by_shard}) > 1:
        raise CannotCarryError(f"the list has states of runs on different numbers of ranks: {sorted(counts)}")
    (count,) = counts
    if missing := [index for index in range(count) if (count, index) not in by_shard]:
        raise CannotCarryError(
            f"that takes a list of the states of all {count} ranks, and rank {missing[0]}'s is missing"
        )
    if (
        len({(len(state.pipeline), state.checkpoint.epoch_context.facts.get(CARRIED)) for state in states})
        > 1
    ):
        raise CannotCarryError("the states in the list are not of one run")
    return [by_shard[count, index] for index in range(count)]


def _left_of(
    sources: list[Source], states: list[SavedState], is_same: bool, allow_changes: bool
) -> list[tuple[Source, Left, int]]:
    """For each source that the states know: what is left, and how many of those records come again."""
    saved, matches = states[0].layout.sources, _matched(sources, states, allow_changes)
    leftovers = {
        index: Leftovers(source, [(state, state.layout.sources[index]) for state in states])
        for index, source in matches.items()
    }
    if any({record.op for record in state.rests} - {each.owner for each in saved} for state in states):
        raise CannotCarryError(
            "a stage holds elements of which it is not known what records they are made of"
        )
    lefts = []
    for index, source in matches.items():
        together = [each for at, each in leftovers.items() if saved[at].repeat == saved[index].repeat]
        left = leftovers[index].left(max(each.last_pass for each in together))
        reason, opening = saved[index].scatters, saved[index].opening
        if draws := leftovers[index].draws_inside():
            reason = reason or "the inner datasets draw random numbers, and would not give the same elements"
        before = left.held
        if reason or not is_same:  # a file still goes on at its record, if the same functions read it
            keeps = bool(opening) and opening == source.opening and not draws
            left.held = [each._replace(rest=Rest(each.rest.pieces) if keeps else WHOLE) for each in before]
        repeated = sum(
            len(old.rest.inside) if new.rest != WHOLE else 1
            for old, new in zip(before, left.held, strict=True)
            if old != new
        )
        if "joined" in reason and len(saved[index].splitters) > 1:  # a piece may be taken for a whole record
            repeated = max(repeated, len(before))
        if repeated and not allow_changes:
            raise CannotCarryError(f"{reason}. {_WHOLE_AGAIN}")
        if repeated:
            warnings.warn(
                f"Up to {repeated:,} records of {source.label} had been delivered in part, and come again "
                "whole.",
                stacklevel=6,
            )
        lefts.append((source, left, repeated))
    return lefts


def _matched(sources: list[Source], states: list[SavedState], allow_changes: bool) -> dict[int, Source]:
    """By the index of each saved source, the present source that reads the same data."""
    saved, matches, added = states[0].layout.sources, dict[int, Source](), list[Source]()
    for source in sources:
        free = (index for index in range(len(saved)) if index not in matches)
        if (index := next((at for at in free if _reads_the_same(source, states, at)), None)) is None:
            added.append(source)
        else:
            matches[index] = source
    removed = [each.label for index, each in enumerate(saved) if index not in matches]
    for source in added:
        if not allow_changes or (source.files and source.label in removed):
            raise CannotCarryError(f"{source.label} has other data than it was saved on")
    if added and removed:
        warnings.warn(
            f"The state knows nothing of the data of {', '.join(each.label for each in added)}, which starts "
            f"from its beginning, and nothing reads that of {', '.join(removed)}.",
            stacklevel=7,
        )
    return matches


def _reads_the_same(source: Source, states: list[SavedState], index: int) -> bool:
    """Compares the names of all ranks' files, and the content of rank 0's."""
    ours, theirs = SavedSource.of(source), states[0].layout.sources[index]
    if ours.kind != theirs.kind:
        return False
    if (files := source.files) is None:
        holder = int(isinstance(source.op.node, Indices))  # the op after `Indices` has the data
        own = data_checksums((source.op, *source.later)[holder].node)
        return ours.contents == theirs.contents and not differing(states[0].data[theirs.op + holder], own)
    count, paths = len(states), files.all_paths
    is_all = theirs.shuffle or theirs.sharder or len(paths) < count
    shares = [paths] if is_all else [paths[rank::count] for rank in range(count)]
    for share, state in zip(shares, states, strict=False):
        if checksum_of_names(share) != state.layout.sources[index].contents:
            return False
    return not differing(states[0].data[theirs.op], data_checksums(replace(files, paths=shares[0])))


def _first_pass(repeat: PlannedOp, lefts: list[tuple[Source, Left, int]]) -> int:
    latest = max(left.last_pass for source, left, _ in lefts if source.repeat is repeat)
    count = cast(Repeat, repeat.node).count
    return latest if count < 0 else max(min(latest, count - 1), 0)


def _dealt(
    left: Left, shard: Shard, even: str | None
) -> tuple[dict[tuple[int, int], Rest], list[list[Part]]]:
    """A shard's share, of which the first layer is held records. By part and number, the rests of those."""
    count, index = shard
    held = sorted(left.held, key=lambda each: each[:2])
    rests, layers, turn = dict[tuple[int, int], Rest](), [list[Part]()], len(held)
    for part in share_by_size([Part((), (range(turn),))], shard):
        for place, (unit, records) in enumerate(_in_parts([held[at] for at in part.ranges[0]])):
            layers[0].append(Part(unit, (), tuple(records)))
            rests |= {(place, number): rest for number, rest in records.items() if rest != WHOLE}
    for layer in left.layers:
        known, unknown = ([part for part in layer if part.is_open == wanted] for wanted in (False, True))
        own, turn = share_by_size(known, shard, turn % count), turn + sum(part.size for part in known)
        if len(unknown) > _MOST_SHARED:
            own += share_by_count(unknown, shard)
        else:
            own += [interleaved(part, count, [(index - at) % count]) for at, part in enumerate(unknown, turn)]
        layers.append(own)
    if even and turn % count:
        if even == "drop" and index < turn % count:
            last = next(filter(None, reversed(layers)))
            last[-1:] = _first(last[-1], last[-1].size - 1)
        elif even == "pad" and index >= turn % count:
            first = Part(held[0].unit, (), (held[0].number,)) if held else left.layers[0][0]
            layers[-1] += _first(first, 1)
    return rests, layers


def _in_parts(held: list[Held]) -> list[tuple[Any, dict[int, Rest]]]:
    """One part for each unit, so that a file is read once, and more for a record of several passes."""
    parts, seen = dict[tuple[Any, int], dict[int, Rest]](), Counter[tuple[Any, int]]()
    for unit, number, rest in held:
        parts.setdefault((unit, seen[unit, number]), {})[number] = rest
        seen[unit, number] += 1
    return [(unit, records) for (unit, _), records in parts.items()]


def _first(part: Part, count: int) -> list[Part]:
    (numbers,) = part.ranges or [part.listed]
    if not (some := numbers[:count]):
        return []
    return [Part(part.unit, (some,)) if isinstance(some, range) else Part(part.unit, (), some)]


def _left_to_take(take: SavedTake, states: list[SavedState]) -> int:
    """The same share of the `take` as was left, rounded up to whole batches, and equal on all ranks."""
    if (theirs := states[0].layout.take) is None or not theirs.length:
        return take.length
    lefts = []
    for epoch_context, position, errors, _ in (state.checkpoint for state in states):
        before = epoch_context.carried(str(theirs.op))
        before = theirs.length if before is None else before
        lefts.append(0 if position.ended else max(before - (position.used - errors) * theirs.per_output, 0))
    outputs = -(-min(lefts) * take.length // (theirs.length * take.per_output))
    return min(outputs * take.per_output, take.length)


def _shortened(op: Any, epoch_context: EpochContext, lengths: dict[str, int]) -> Node:
    """A node with as many elements as the op has left. `lengths` has each source's backlog length."""
    if op.id in lengths:
        return _of_length(lengths[op.id])
    inputs = tuple(_shortened(each, epoch_context, lengths) for each in op.inputs)
    node: Node = replace(op.node, inputs=inputs)
    if isinstance(node, Take) and (left := epoch_context.carried(op.id)) is not None:
        return replace(node, count=left)
    if isinstance(node, Repeat) and node.count > 0 and (first := epoch_context.carried(op.id)) is not None:
        rest, each = inputs[0].cardinality(), op.inputs[0].cardinality
        return _of_length(
            rest + each * (node.count - first - 1) if min(rest, each) >= 0 else UNKNOWN_CARDINALITY
        )
    return node


def _of_length(length: int) -> Node:
    return Node() if length < 0 else Range(numbers=range(length))
