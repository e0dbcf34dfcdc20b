"""Calling a function on a run of elements: timed, with its errors and its entries kept in place."""

import math
import operator
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count, groupby, islice, starmap
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.engine.calls.bulk import BulkCalls
from raydata_stats.engine.data.blocks import Array, Block, Objects
from raydata_stats.engine.data.chunk import CHUNK_BYTES, CHUNK_SECONDS, Chunk, as_parts
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.ownership import SCALARS, detached, taken
from raydata_stats.engine.data.size_estimates import estimated_size
from raydata_stats.engine.data.values import are_ints
from raydata_stats.engine.entropy import CallEntropy
from raydata_stats.engine.function import CallSpec
from raydata_stats.engine.global_rng import CallSeeder, DrawWatch, build
from raydata_stats.engine.history import ReplayPlan
from raydata_stats.engine.interrupts import pass_on_interrupt
from raydata_stats.engine.measuring.meter import Usage
from raydata_stats.engine.recording import Recorder
from raydata_stats.engine.sampling.sampler import Profile, working
from raydata_stats.engine.streams.stream import CancelToken
from raydata_stats.stats.ledger import Ledger
from raydata_stats.stats.run_length import Numbers, RunLength, as_array
from raydata_stats.stats.telemetry import LineTime

QUICK_CALL = 5e-6
"""Calls quicker than this are timed in runs. Timing each would make the `tiny` workload 3 times as slow."""
LONGEST_RUN = 128


class Task(NamedTuple):
    block: Block
    first: int = 0
    """The position of the first item in its stream."""
    entropy: CallEntropy | None = None
    """If set, each call is also given a generator seeded by this entropy and the call's position."""
    replay_plan: ReplayPlan | None = None
    """Set if these calls have been made before."""
    global_key: tuple[Any, ...] | None = None
    """If set, a worker actor seeds its global generators by this key and each call's position."""
    sampled: bool = False
    """Whether an aggregator wants to know where the time goes."""


class Outcome(NamedTuple):
    """What a worker made of a task."""

    results: Chunk
    usage: Usage
    startup: float = 0.0
    warming: bool = False
    handoff: float = 0.0
    process_cpu: float = 0.0
    draws: bool = False
    lines: Sequence[LineTime] = ()
    """The sampled lines. Only a worker actor gives `lines` and `memory`."""
    memory: int = 0
    goes_on: bool = False
    """Whether the worker is still doing the rest of the task. If not, any rest is given out again."""


class Caller:
    """Makes one worker's calls."""

    def __init__(
        self, call: CallSpec, token: CancelToken, draws: DrawWatch | CallSeeder, run_length: int = 1
    ) -> None:
        """Only a caller that has its process to itself may seed the global generators. Others watch."""
        seeder = draws if isinstance(draws, CallSeeder) else None
        self.run_length = run_length
        self._seeder = seeder
        self._call = call
        self._token = token
        self._function = call.function if call.storage is None else None
        self._warming = True
        self._in_call: tuple[int, list[Any]] | None = None  # a task's first position, and its results so far
        self._watch = draws if isinstance(draws, DrawWatch) and call.users_code else None
        self._bulk = BulkCalls(call.function, seeder) if call.in_bulk else None

    def prepare(self) -> float:
        """Takes or builds this worker's instance. Returns the seconds that took."""
        if self._function is not None or self._call.storage is None:
            return 0.0
        began = time.perf_counter()
        try:
            self._function = self._call.storage.contents.pop()
        except IndexError:
            self._function = build(self._call.function, self._call.storage)
        return time.perf_counter() - began

    def close(self) -> None:
        self._in_call = None
        if self._function is not None and self._call.storage is not None:
            self._call.storage.contents.append(self._function)
            self._function = None

    def calls_in_hand(self) -> range | None:
        """The positions of the calls being made. Telemetry calls this from another thread."""
        if (in_call := self._in_call) is None:
            return self._bulk.in_hand if self._bulk else None
        position = in_call[0] + len(in_call[1])
        return range(position, position + 1)

    def work(self, task: Task, profile: Profile) -> Outcome:
        """Does a task, or only the first items of a task that turns out far slower or larger than a chunk."""
        self._token.check()
        if self._seeder and task.global_key:
            self._seeder.begin(task.global_key, task.first)
        startup = self.prepare()
        began = Usage.now()
        working[threading.get_ident()] = profile
        try:
            results = self.call(task, began.wall + 4 * CHUNK_SECONDS, CHUNK_BYTES)
        finally:
            working.pop(threading.get_ident(), None)
        usage, warming, self._warming = Usage().plus(began, Usage.now()), self._warming, False
        return Outcome(results, usage, startup, warming, draws=bool(self._seeder and self._seeder.has_drawn))

    def call(self, task: Task, deadline: float = math.inf, room: float = math.inf) -> Chunk:
        """A result for each item, or for the first items that fit before `deadline` and in `room` bytes."""
        if self._watch is None or not task.sampled:
            return self._results(task, deadline, room)
        generators = self._watch.before()
        results = self._results(task, deadline, room)
        self._watch.after(generators)
        return results

    def _results(self, task: Task, deadline: float, room: float) -> Chunk:
        plan, size = task.replay_plan, len(task.block)
        wanted = plan.unwanted.are_wanted(task.first, task.first + size) if plan and plan.unwanted else None
        if plan and wanted is not None and not plan.failures and not wanted.any():
            return Chunk([Objects([None] * size)], Ledger.blank(size))
        if self._bulk is not None and plan is None:
            if made := self._bulk.results(task.block, task.first, deadline, room, self._token.check):
                return made
            task = task._replace(block=task.block.slice(0, self._bulk.singly(len(task.block))))
        results, breaks = list[Any](), list[int]()
        outputs, total, after_call = self._outputs(task), len(task.block), self._call.after_call
        length, done = 1 if after_call else self.run_length, 0
        ends, seconds, was_quick = list[int](), list[float](), False
        then, self._in_call = time.perf_counter(), (task.first, results)
        with Recorder(results) as recorder:
            while done < total:
                try:
                    self._take(islice(outputs, length), results)
                    if len(results) < done + length and len(results) < total:
                        raise StopIteration  # the function raised this, and `islice` took it for the end
                except Exception as error:
                    breaks.append(len(results))
                    results.append(Failure(error, self._call.label))
                now = time.perf_counter()
                took, then = now - then, now
                is_quick, done = took < QUICK_CALL * (len(results) - done), len(results)
                if is_quick and was_quick:  # one entry serves both runs, since later stages work on each
                    ends[-1], seconds[-1] = done, seconds[-1] + took
                else:
                    ends.append(done)
                    seconds.append(took)
                was_quick = is_quick
                if after_call is not None:
                    self._token.check()
                    if not after_call(results):
                        break
                    then = time.perf_counter()
                elif is_quick:  # so quick a call cannot have filled much memory
                    length = 2 * length if length < LONGEST_RUN else length
                else:
                    self._token.check()
                    length, room = 1, room - estimated_size(results[-1])
                if now > deadline or room <= 0:
                    break
        self.run_length, self._in_call = length, None
        ledger = Ledger(_cost(seconds, ends))
        if wanted is not None:
            ledger.cost = as_array(ledger.cost) * wanted[: len(ledger)]
        recorder.write(ledger, self._call.scope)
        return Chunk(as_parts(results, breaks), ledger)

    def _take(self, outputs: Iterator[Any], results: list[Any]) -> None:
        """Adds each result before the next call is made, so the results from before an error are kept.

        `groupby` checks the results' types without running Python, which would add 15% to the `tiny`
        workload.
        """
        for kind, group in groupby(outputs, type):
            if kind in SCALARS or not self._call.users_code:
                results.extend(group)
            else:
                while holder := [*islice(group, 1)]:
                    results.append(taken(holder))

    def _outputs(self, task: Task) -> Iterator[Any]:
        """The function's results, lazily. The iterator goes on after an error."""
        function: Any = self._function
        if task.replay_plan is not None:
            function = _as_before(function, task, task.replay_plan)
        elif task.entropy is not None:
            function = with_generators(function, task.entropy, task.first)
        if self._seeder and task.global_key:
            function = self._seeder.seeded(function, task.first)
        elements = self._call.arguments(task.block)
        if not self._call.spreads or isinstance(task.block, Array) or are_ints(elements):
            return map(function, elements)
        if (kinds := set(map(type, elements))) == {tuple}:
            return starmap(function, elements)
        if tuple not in kinds:
            return map(function, elements)
        return map(lambda each: function(*each) if type(each) is tuple else function(each), elements)


def _cost(seconds: list[float], ends: list[int]) -> Numbers:
    """The time of each call, from the time of each run of calls and where the run ends."""
    lengths = map(operator.sub, ends, [0, *ends])
    runs = RunLength(list(map(operator.truediv, seconds, lengths)), ends)
    return as_array(runs) if len(ends) > 1 and ends[-1] < 8 * len(ends) else runs


def _as_before(function: Any, task: Task, replay_plan: ReplayPlan) -> Callable[..., Any]:
    """`function` for a replay: it fails without a call where it failed before, and retries elsewhere."""
    positions = count(task.first)

    def once(position: int, parts: tuple[Any, ...]) -> Any:
        return (function if task.entropy is None else with_generators(function, task.entropy, position))(
            *parts
        )

    def call(*parts: Any) -> Any:
        if (position := next(positions)) in replay_plan.failures:
            raise replay_plan.error(position)
        if replay_plan.spares(position):
            return None
        for delay in replay_plan.delays if position < replay_plan.until else ():
            try:
                return once(position, tuple(map(detached, parts)))  # a failed try may have changed `parts`
            except Exception as error:
                pass_on_interrupt(error)
            time.sleep(delay)
        return once(position, parts)

    return call


def with_generators(function: Any, entropy: CallEntropy, first: int) -> Callable[..., Any]:
    positions = count(first)
    return lambda *parts: function(*parts, _rng_for_random_map(entropy, next(positions)))


def _rng_for_random_map(entropy: CallEntropy, position: int) -> np.random.Generator:
    return np.random.default_rng(entropy.at(position))
