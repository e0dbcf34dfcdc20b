"""`Dataset.sample_from_datasets`."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import EMPTY, Block
from raydata_stats.engine.data.chunk import START, End, Position
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.function import function_name
from raydata_stats.engine.guess import Guess
from raydata_stats.engine.history import RAN_OUT
from raydata_stats.engine.input import Input
from raydata_stats.engine.operator import Operator, StageLoop
from raydata_stats.engine.unwanted import NO_NUMBERS
from raydata_stats.errors import InvalidArgumentError
from raydata_stats.operators.concatenate import common_spec, total_cardinality
from raydata_stats.operators.seekable_rng import SeekableRng
from raydata_stats.operators.shard import EMPTY_SHARD_REMEDY
from raydata_stats.options import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY

_WORTH_GATHERING = 16  # fewer ready elements than this are quicker taken one by one
_MEASURED_AT_ONCE = 256
_DRAWN_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SampleFromDatasets(Operator):
    passes_unwanted: ClassVar[bool] = True

    weights: tuple[float, ...]
    seed: int | None
    stop_on_empty_dataset: bool
    corpus_shards: tuple[str, ...] = ()
    """For each input that is a shard of a corpus, and so must not be empty, which shard. Else ""."""

    @property
    def kind(self) -> str:
        return "Sample"

    @property
    def identity(self) -> str:
        stops = f"stop_on_empty_dataset={self.stop_on_empty_dataset}"
        return f"Sample({list(self.weights)}, seed={self.seed}, {stops})"

    @property
    def unseeded(self) -> bool:
        return self.seed is None

    @property
    def reshuffles(self) -> bool:
        return len(self.weights) > 1

    def cardinality(self) -> int:
        endless = all(node.cardinality() == INFINITE_CARDINALITY for node in self.inputs)
        return (
            UNKNOWN_CARDINALITY
            if self.stop_on_empty_dataset and not endless
            else total_cardinality(self.inputs)
        )

    def spec(self) -> Any:
        return common_spec(self.inputs)

    def run(self, context: Context, saved: Any) -> StageLoop:
        drawn, positions = saved or (0, [None] * len(self.weights))
        rng = SeekableRng(context.entropy(self.seed))
        guesses = self._guesses(context, rng, drawn, [Position(*each or START) for each in positions])
        sources = [context.open(at, index, unwanted=guesses[index]) for index, at in enumerate(positions)]
        context.saves(lambda: (drawn, [source.position() for source in sources]))
        while not all(source.ended for source in sources):
            ready = min(sum(source.available for source in sources), context.room)
            picks = self._picks([source.ended for source in sources], rng.fractions(drawn, ready + 1))
            count = _gather(context, sources, picks[:-1]) if ready >= _WORTH_GATHERING else 0
            drawn += count
            source = sources[picks[count]]
            got = source.read(1)
            if isinstance(got, End):
                self._finish(context, source, picks[count])
                if self.stop_on_empty_dataset:
                    return
            else:
                context.one_each(source, got)
            drawn += bool(got)
            yield

    def _picks(self, ended: list[bool], fractions: np.ndarray) -> np.ndarray:
        bounds = np.cumsum(
            [0.0 if gone else weight for gone, weight in zip(ended, self.weights, strict=True)]
        )
        return np.searchsorted(bounds / bounds[-1], fractions, side="right")

    def _guesses(
        self, context: Context, rng: SeekableRng, drawn: int, positions: list[Position]
    ) -> list[Guess]:
        """Draws ahead, to see which items of each input go to unwanted outputs."""
        guesses = [context.sparing.for_input(index) for index in range(len(positions))]
        unwanted, number = context.sparing.unwanted, context.sparing.number
        if unwanted is None or number >= unwanted.until:
            return guesses
        used, ended = [each.used for each in positions], [each.ended for each in positions]
        wanted = [[NO_NUMBERS] for _ in positions]
        while number < unwanted.until and not all(ended):
            picks = self._picks(ended, rng.fractions(drawn, min(unwanted.until - number, _DRAWN_AT_ONCE)))
            places = [(picks == index).nonzero()[0] for index in range(len(positions))]
            ends = [
                (int(places[index][guess.length - used[index]]), index)
                for index, guess in enumerate(guesses)
                if guess.length is not None and 0 <= guess.length - used[index] < len(places[index])
            ]
            count, ending = min(ends, default=(len(picks), None))
            mask = unwanted.are_wanted(number, number + count)
            for index, own in enumerate(places):
                wanted[index].append(mask[own[own < count]].nonzero()[0] + used[index])
                used[index] += int((own < count).sum())
            number, drawn = number + count, drawn + count
            if ending is not None:
                ended[ending], drawn = True, drawn + 1
                if self.stop_on_empty_dataset:
                    break
        for guess, until, numbers in zip(guesses, used, wanted, strict=True):
            guess.unwanted = unwanted._replace(until=until, wanted=np.concatenate(numbers))
        return guesses

    def _finish(self, context: Context, source: Input, index: int) -> None:
        if not source.count and not context.is_carried_over and (shard := self.corpus_shards[index]):
            raise InvalidArgumentError(
                f"{shard} is empty, so this rank's mixture would lack it. {EMPTY_SHARD_REMEDY}"
            )
        context.mark(f"{index} {RAN_OUT}")
        context.finish(source)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SampleBySize(SampleFromDatasets):
    """Takes each element from the input that is furthest behind its weight, so nothing is left to chance."""

    checks_replay = measures_elements = True
    passes_unwanted = False

    function: Callable[..., Any]

    @property
    def detail(self) -> str:
        return function_name(self.function)

    @property
    def identity(self) -> str:
        stops = f"stop_on_empty_dataset={self.stop_on_empty_dataset}"
        return f"Sample({list(self.weights)}, size_func={self.detail}, {stops})"

    @property
    def unseeded(self) -> bool:
        return False

    @property
    def reshuffles(self) -> bool:
        return False

    @property
    def runs_users_code(self) -> bool:
        return True

    def run(self, context: Context, saved: Any) -> StageLoop:
        totals, positions = saved or ([0.0] * len(self.weights), [None] * len(self.weights))
        totals = list(totals)  # for each input, the size that it has given, over its weight
        inputs = [_Measured(context, context.open(at, i), self.function) for i, at in enumerate(positions)]
        sources = [each.source for each in inputs]
        context.saves(lambda: (list(totals), [source.position() for source in sources]))
        while running := [index for index, source in enumerate(sources) if not source.ended]:
            picks, room = list[int](), context.room
            while (
                len(picks) < room and (behind := inputs[index := min(running, key=totals.__getitem__)]).ready
            ):
                totals[index] += behind.sizes.popleft() / self.weights[index]
                picks.append(index)
            if picks:
                blocks = [each.take(picks.count(i)) for i, each in enumerate(inputs)]
                context.gathered(sources, blocks, np.array(picks))
            elif behind.sizes:
                behind.take(1)
                context.one_each(behind.source, behind.sizes.popleft())
            elif isinstance(got := behind.measure(), End):
                self._finish(context, behind.source, index)
                if self.stop_on_empty_dataset:
                    return
            elif got is not None:
                context.one_each(behind.source, got)
            yield


class _Measured:
    """The elements of one input that are read and not yet used, and the sizes of the first of them."""

    def __init__(self, context: Context, source: Input, function: Callable[..., Any]) -> None:
        self.source = source
        self.sizes: deque[Any] = deque()
        """Each is a number, or the failure to get one."""
        self._context, self._call = (
            context,
            context.caller(function, lambda first, count: source.origins(source.count + first, count)),
        )
        self._block: Block = EMPTY

    @property
    def ready(self) -> bool:
        return bool(self.sizes) and not isinstance(self.sizes[0], Failure)

    def take(self, count: int) -> Block:
        taken, self._block = self._block.slice(0, count), self._block.slice(count, len(self._block))
        return taken

    def measure(self) -> Failure | End | None:
        """Finds more sizes, or else returns what the input has in place of an element."""
        if not self._block:
            if not isinstance(got := self.source.read(_MEASURED_AT_ONCE), Block):
                return got
            self._block = got
        if self._block:
            results = self._call(self._block)
            self.source.annotate(results.ledger)
            for part in results.parts:
                self.sizes.extend(map(self._checked, part.rows()) if isinstance(part, Block) else [part])
        return None

    def _checked(self, size: Any) -> float | Failure:
        size = size.item() if getattr(size, "shape", None) == () else size
        if isinstance(size, Real) and 0 <= float(size) < math.inf:
            return float(size)
        shown = size if isinstance(size, Real) else f"a {type(size).__name__}"
        reason = f"size_func must return a finite number that is not negative, not {shown}"
        return self._context.failure(InvalidArgumentError(reason))


def _gather(context: Context, sources: list[Input], picks: np.ndarray) -> int:
    """Outputs an element of `sources[pick]` for each pick, while they are ready. Returns how many."""
    for index, source in enumerate(sources):
        (places,) = (picks == index).nonzero()
        if len(places) > source.available:
            picks = picks[: places[source.available]]
    if len(picks):
        counts = np.bincount(picks, minlength=len(sources)).tolist()
        blocks: list[Any] = [
            s.read(count) if count else EMPTY for s, count in zip(sources, counts, strict=True)
        ]
        context.gathered(sources, blocks, picks)
    return len(picks)
