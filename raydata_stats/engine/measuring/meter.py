"""Where a stage's time goes."""

import copy
import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from raydata_stats.engine.data.blocks import Block
from raydata_stats.engine.global_rng import DrawWatch
from raydata_stats.engine.measuring.sizes import SizeCorrection, process_memory
from raydata_stats.engine.sampling.sampler import Profile, working
from raydata_stats.engine.sampling.thread_state import runnable_seconds
from raydata_stats.stats import run_length
from raydata_stats.stats.run_length import Numbers
from raydata_stats.stats.spans import Task
from raydata_stats.stats.telemetry import (
    MOST_SLOW_CALLS,
    TO_DATE,
    DroppedError,
    SlowCall,
    StageStats,
    latest_of,
    slowest_of,
)

WORKING, STARVED, BLOCKED, DELEGATING = "working", "starved", "blocked", "delegating"
_TOO_SHORT_TO_READ = 3e-4  # seconds; reading takes two system calls, at which a thread may lose its core
_MOST_LINES = 24
_FIRST_TASKS, _LONGEST_TASKS, _LATEST_TASKS = 16, 8, 64
_SAMPLE_AFTER = 0.1  # seconds on one piece of work
_STACK_AFTER = 1.0  # seconds on one piece of work
_MOST_PENDING = 256  # sequences of times; adding to a histogram has a fixed cost, which the sequences share

_thread = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_thread).clear())  # `_thread` is the parent's


@dataclass(slots=True)
class Usage:
    """Seconds of one thread: elapsed, on a core, and waiting for a core."""

    wall: float = 0.0
    cpu: float = 0.0
    runnable: float = 0.0
    ended: float = 0.0
    """For a sum of phases: when the last phase ended, in seconds since 1970."""
    thread: int = 0
    """For a sum of phases: the system's id of the thread that did the last phase."""

    @classmethod
    def now(cls) -> "Usage":
        """This thread's clocks. Right after another reading, the thread is assumed to have kept its core."""
        wall, last = time.perf_counter(), getattr(_thread, "usage", None)
        if last is not None and wall - last.wall < _TOO_SHORT_TO_READ:
            return cls(wall, last.cpu + wall - last.wall, last.runnable)
        cpu, read = time.thread_time(), getattr(_thread, "read", None)
        if read is not None and wall - read.wall - (cpu - read.cpu) < _TOO_SHORT_TO_READ:
            usage = cls(wall, cpu, read.runnable)  # the thread has hardly left its core since `read`
        else:
            runnable = runnable_seconds()
            usage = _thread.read = cls(time.perf_counter(), time.thread_time(), runnable)
        _thread.usage = usage
        return usage

    def plus(self, start: "Usage", stop: "Usage") -> "Usage":
        return Usage(
            self.wall + stop.wall - start.wall,
            self.cpu + stop.cpu - start.cpu,
            self.runnable + stop.runnable - start.runnable,
            stop.wall + TO_DATE,
            _thread_id(),
        )


def _thread_id() -> int:
    try:
        return _thread.id
    except AttributeError:  # asking is a system call
        _thread.id = getattr(threading, "get_native_id", threading.get_ident)()
        return _thread.id


class Meter:
    """The telemetry of one stage, shared by all its passes in a run."""

    def __init__(self, stats: StageStats, users_code: bool) -> None:
        self.stats = stats
        self.run_length = 1
        """Calls between two readings of the clock."""
        self.calls_function = False
        self.stopwatches: set[Stopwatch] = set()
        self.profile = Profile(users_code)
        self.draws = DrawWatch()
        self.workers_memory = 0
        self._sizes = SizeCorrection()
        self._boxed_bytes = 0
        self.profile.add(stats.lines)
        self._times: list[Numbers] = []
        self._first_tasks: list[Task] = []
        self._latest_tasks: deque[Task] = deque(maxlen=_LATEST_TASKS)
        self._longest_tasks: list[tuple[float, Task]] = [(0.0, (0.0, 0.0, 0))] * _LONGEST_TASKS  # a heap
        self._lock = threading.Lock()

    def count_work(self, usage: Usage, warming: bool) -> None:
        if self.stats.workers != "actors":  # worker actors sample themselves
            self.profile.count_work(usage.wall)
        with self._lock:
            if usage.ended:
                task = usage.ended - usage.wall, usage.wall, usage.thread
                (self._latest_tasks if len(self._first_tasks) == _FIRST_TASKS else self._first_tasks).append(
                    task
                )
                heapq.heappushpop(self._longest_tasks, (usage.wall, task))
            if warming:
                self.stats.warmup += usage.wall
                if not self.stats.work:
                    self.profile.take()
            else:
                self.stats.work += usage.wall
                self.stats.cpu += usage.cpu
                self.stats.runnable += min(usage.runnable, max(usage.wall - usage.cpu, 0.0))

    def is_slow(self, seconds: float) -> bool:
        """Whether a call that took so long is among the slowest."""
        return len(slowest := self.stats.slowest) < MOST_SLOW_CALLS or seconds > slowest[-1].seconds

    def count_slow_call(self, call: SlowCall) -> None:
        with self._lock:
            self.stats.slowest = slowest_of([*self.stats.slowest, call])

    def count_file(self, name: str, seconds: float) -> None:
        """Notes that reading a file took `seconds`."""
        with self._lock:
            stats = self.stats
            stats.files_read += 1
            stats.file_seconds += seconds
            if len(stats.slowest_files) < MOST_SLOW_CALLS or seconds > stats.slowest_files[-1].seconds:
                read = SlowCall(seconds, time.time() - seconds, name)
                stats.slowest_files = slowest_of([*stats.slowest_files, read])

    def count_dropped(self, dropped: DroppedError) -> None:
        with self._lock:
            self.stats.dropped = latest_of([*self.stats.dropped, dropped])

    def count_times(self, seconds: Numbers) -> None:
        with self._lock:
            self._times.append(seconds)
            if len(self._times) >= _MOST_PENDING:
                self._add_times()

    def _add_times(self) -> None:
        times, self._times = self._times, []
        for seconds, counts in run_length.weighted(times):
            made = seconds > 0  # a call that a replay was spared takes no time
            self.stats.own_time.add(seconds[made], counts if isinstance(counts, int) else counts[made])

    def count_outcome(self, usage: Usage, calls: Numbers, warming: bool) -> None:
        """Counts a worker's task."""
        self.count_work(usage, warming)
        if not warming:
            self.count_times(calls)

    def count_boxed(self, block: Block, size: int) -> None:
        """`size` bytes of the output are the rough estimate for Python objects like those of `block`."""
        if block and self.profile.is_on:
            self._sizes.sample(block)
            self._boxed_bytes += size

    def count_blocks(self, blocks: list[Block], errors: int, size: int) -> None:
        if boxed := [block for block in blocks if block.boxed]:
            self.count_boxed(
                boxed[0], size if len(boxed) == len(blocks) else sum(each.nbytes for each in boxed)
            )
        self.count_chunk(sum(map(len, blocks)), errors, size)

    def count_chunk(self, elements: int, errors: int, size: int) -> None:
        with self._lock:
            self.stats.elements_out += elements
            self.stats.errors += errors
            self.stats.bytes_out += size
            self.stats.chunks += 1

    def read(self) -> StageStats:
        """A copy of the telemetry that includes what is going on now."""
        with self._lock:
            self._add_times()
            stats = copy.copy(self.stats)
            stats.used, stats.own_time = stats.used.copy(), copy.copy(stats.own_time)
            longest = (task for seconds, task in self._longest_tasks if seconds)
            stats.tasks = [*self._first_tasks, *longest, *self._latest_tasks]
        now = time.perf_counter()
        stats.elements_in = sum(stats.used.values())
        stats.stuck = 0.0
        sample_in_hand: Callable[[], str] = str
        for stopwatch in tuple(self.stopwatches):
            phase, elapsed = stopwatch.phase, max(now - stopwatch.since, 0.0)
            stats.starved += elapsed * (phase == STARVED)
            stats.blocked += elapsed * (phase == BLOCKED)
            delegated = stopwatch.delegated_at()
            stuck = max(elapsed * (phase == WORKING), 0.0 if delegated is None else now - delegated)
            if stuck > stats.stuck:
                stats.stuck, sample_in_hand = stuck, stopwatch.sample_in_hand
        stats.stuck_on = sample_in_hand() if stats.stuck >= _SAMPLE_AFTER else ""
        if stats.stuck >= _STACK_AFTER and stats.workers != "actors":
            self.profile.count_work(stats.stuck)  # a stage that stalls early has not been sampled yet
        lines = sorted(self.profile.lines(), key=lambda line: -line.seconds)
        stats.lines, stats.sampled = lines[:_MOST_LINES], sum(line.seconds for line in lines)
        stats.stack = self.profile.stack() if stats.stuck >= _STACK_AFTER else []
        stats.bytes_out += int(self._boxed_bytes * (self._sizes.factor - 1))
        stats.draws |= self.draws.seen
        if self.profile.is_on:
            self.stats.memory = self.workers_memory if stats.workers == "actors" else process_memory()
        stats.memory = self.stats.memory
        return stats


class Stopwatch:
    """Divides the life of one pass of a stage into phases."""

    def __init__(self, meter: Meter) -> None:
        self.phase = BLOCKED
        self.since = time.perf_counter()
        self.delegated_at = _never
        """Gives the time at which the oldest unfinished parallel task began."""
        self.sample_in_hand: Callable[[], str] = str
        """Names the sample or the file that the pass has been working on longest."""
        self._meter = meter
        self._began = self._worked = Usage()
        self._thread = 0
        meter.stopwatches.add(self)

    def switch(self, phase: str) -> float:
        """Begins `phase`. Returns the present time."""
        return self._switch(phase, Usage.now() if WORKING in (phase, self.phase) else None)

    def hand_over(self, phase: str, other: "Stopwatch") -> None:
        """This thread stops working for this stage, which goes into `phase`, and works for `other`."""
        self._switch(phase, usage := Usage.now())
        other._switch(WORKING, usage)

    def _switch(self, phase: str, usage: Usage | None) -> float:
        now = time.perf_counter() if usage is None else usage.wall
        elapsed, self.since = now - self.since, now
        if self.phase == STARVED:
            self._meter.stats.starved += elapsed
        elif self.phase == BLOCKED:
            self._meter.stats.blocked += elapsed
        if usage is not None:
            if self.phase == WORKING:
                self._worked = self._worked.plus(self._began, usage)
                working.pop(self._thread, None)
            if phase == WORKING:
                self._began, self._thread = usage, threading.get_ident()
                working[self._thread] = self._meter.profile
        self.phase = phase
        return now

    def exclude(self, seconds: float) -> float:
        """Leaves the working phase so far out of the work, if it was `seconds` of starting up."""
        if seconds:
            self._began = Usage.now()
        return seconds

    def take_work(self) -> Usage:
        """The work of the phases that ended since the last call."""
        worked, self._worked = self._worked, Usage()
        return worked

    def stop(self) -> None:
        self._meter.stopwatches.discard(self)
        if self.phase == WORKING and working.get(self._thread) is self._meter.profile:
            working.pop(self._thread, None)
        self.delegated_at, self.sample_in_hand = _never, str


def _never() -> float | None:
    return None
