"""Live measurements of one loader. All are cumulative over its passes, and times are in seconds.

Unlike the ledger, these include read-ahead. Each duration is read from one process's monotonic clock.
"""

import time
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.traits import Trait

TO_DATE = time.time() - time.perf_counter()
"""Added to a `perf_counter` time, it gives seconds since 1970, the clock that processes share."""
DATALOADER = "dataloader"
"""The placement of a watched DataLoader."""
SAMPLER, FETCH, COLLATE = "Sampler", "Fetch", "Collate"
"""The stages of a DataLoader. Its sampler is one only if that takes a notable time."""
CUDA, TRACKED, UNSEEN = "cuda", "tracked", "unseen"
"""How a device that is in use was judged: by events, by `track`, or not at all."""


MOST_SLOW_CALLS, _MOST_DROPPED = 5, 10
_AS_THEY_ARE = frozenset({bool, int, float, str, dict})


class _Plain:
    """Converts a dataclass to and from JSON-like data. Unknown fields are ignored, missing ones default."""

    def to_plain(self) -> dict[str, Any]:
        return {
            name: value if type(value) in _AS_THEY_ARE else _encoded(value)
            for name, value in vars(self).items()
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        known = (item for item in fields(cls) if item.name in plain)  # type: ignore[arg-type]
        return cls(**{item.name: _decoded(item.type, plain[item.name]) for item in known})

    def __copy__(self) -> Self:
        same = object.__new__(type(self))
        vars(same).update(vars(self))
        return same


def _encoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_encoded(item) for item in value]
    return value.to_plain() if isinstance(value, _Plain | Histogram) else value


def _decoded(annotation: Any, value: Any) -> Any:
    if isinstance(value, list) and annotation is not Any:
        return [_decoded(annotation.__args__[0], item) for item in value]
    return annotation.from_plain(value) if hasattr(annotation, "from_plain") else value


@dataclass
class LineTime(_Plain):
    """The seconds that samples found a stage in one line and call. Some may be neither of the last two."""

    function: str
    location: str
    call: str
    seconds: float
    computing: float
    waiting: float
    path: str = ""
    source: str = ""
    """The text of the line."""

    def plus(self, other: "LineTime", sign: int = 1) -> "LineTime":
        names = ("seconds", "computing", "waiting")
        return replace(self, **{name: getattr(self, name) + sign * getattr(other, name) for name in names})


@dataclass
class SlowCall(_Plain):
    """One of a stage's slowest calls."""

    seconds: float
    began: float
    """In seconds since 1970."""
    what: str
    """The call's sample, such as `index 37`."""


@dataclass
class DroppedError(_Plain):
    """An error that `ignore_errors` dropped."""

    at: float
    """In seconds since 1970."""
    what: str
    """Its sample, if that is known."""
    stage: str
    error: str


def slowest_of(calls: list[SlowCall]) -> list[SlowCall]:
    """The slowest first. A sample that is slow in every epoch is listed once."""
    by_sample = {call.what: call for call in sorted(calls, key=lambda call: call.seconds)}
    return sorted(by_sample.values(), key=lambda call: -call.seconds)[:MOST_SLOW_CALLS]


def latest_of(errors: list[DroppedError]) -> list[DroppedError]:
    """The latest first. A sample that fails in every epoch is listed once."""
    by_sample = {each.what or each.error: each for each in sorted(errors, key=lambda each: each.at)}
    return sorted(by_sample.values(), key=lambda each: -each.at)[:_MOST_DROPPED]


@dataclass
class StageStats(_Plain):
    """One source or transformation."""

    name: str
    """Unique in its run: `Map`, `Filter_2`, the user's `name=`; `Interleave/Map` in an inner dataset."""
    kind: str = ""
    """`Map`, `ParallelMap`, `MapAndBatch`, `Interleave`, `ParallelInterleaveV2`, `Prefetch`, `TFRecord`..."""
    label: str = ""
    """The name with its function or files: `Map(decode_jpeg)`."""
    location: str = ""
    """Where the user's function is defined, or else where the stage was added: `train.py:41`."""
    inputs: list[str] = field(default_factory=list)
    parent: str = ""
    """For a stage of an inner dataset, the `flat_map` or `interleave` stage that runs it."""
    process: str = ""
    """`consumer`, or a name that the stages of one actor share."""
    node: str = ""
    """The machine: its host name and the start of its Ray node id."""
    parallelism: int = 1
    workers: str = ""
    """`actors`, `threads` or `coroutines` if it makes parallel calls, or `workers` for a DataLoader's."""
    most_workers: int = 0
    """If it asks for resources, how many such actors the cluster has room for."""
    worker_nodes: dict[str, int] = field(default_factory=dict)
    """How many of its worker actors each machine runs."""
    workers_waiting: int = 0
    """The worker actors that cannot start yet, for lack of the resources that they ask for."""
    capacity: int = 0
    """A prefetch's buffer size, in elements."""
    autotuned: bool = False
    passes: int = 0
    """How many times the stage was opened: `repeat` and `flat_map` open theirs again and again."""
    cardinality: int = -2
    """Elements in one pass: -1 if endless, -2 if unknown."""
    used: dict[str, int] = field(default_factory=dict)
    """Items used from each input and from the last stage of an inner dataset, by that stage's name."""
    elements_in: int = 0
    elements_out: int = 0
    errors: int = 0
    bytes_out: int = 0
    """Estimated from a sample of each chunk."""
    bytes_read: int = 0
    """From files."""
    chunks: int = 0
    work: float = 0.0
    """Own wall time, without upstream's or an inner dataset's. Parallel calls add up."""
    cpu: float = 0.0
    """The CPU time of `work`."""
    runnable: float = 0.0
    """The part of `work` spent ready to run but without a core, where the system tells (Linux)."""
    starved: float = 0.0
    """Waiting for an input, or running it if it is in the same process."""
    blocked: float = 0.0
    """Waiting to be pulled again."""
    handoff: float = 0.0
    """Packing, sending and unpacking this stage's chunks and its workers' tasks."""
    process_cpu: float = 0.0
    """On an actor's last stage, all CPU time of that actor; plus, on any stage, that of its worker actors."""
    startup: float = 0.0
    """Starting the stage's actor and building its function."""
    warmup: float = 0.0
    """Own time spent on the first element. It is left out of `work`, `cpu` and `own_time`."""
    own_time: Histogram = field(default_factory=Histogram)
    """Own time per call where the stage calls a function, else per output element."""
    stuck: float = 0.0
    """How long the piece of work now in hand has lasted, or the stage's actor has not answered."""
    stuck_on: str = ""
    """The sample or the file of that work, once it has lasted a while."""
    replaying: bool = False
    """Whether the stage is running its input again, to get back to where it was."""
    fill: float = 0.0
    """A prefetch's buffer fill (0 to 1), summed over `elements_out` elements."""
    restarts: int = 0
    traits: list[str] = field(default_factory=list)
    """The values of its operator's `Trait`s."""
    lines: list[LineTime] = field(default_factory=list)
    """The lines that took longest."""
    sampled: float = 0.0
    """The seconds of all lines, also those left out."""
    stack: list[str] = field(default_factory=list)
    """While it is stuck, where: the innermost call is last."""
    draws: bool = False
    """Whether the stage's function has been seen to draw from a global random generator."""
    memory: int = 0
    """The bytes that its process holds, or its workers if they are processes."""
    reorder_bytes: int = 0
    """The most that a parallel stage lets wait for an earlier result."""
    reorder_elements: int = 0
    """The most results that have waited so at one time."""
    held_up: float = 0.0
    """How long all of its workers were idle as `reorder_bytes` was used up. Half of them count half."""
    loop_busy: float = 0.0
    """The time for which its coroutines kept their event loop from waiting."""
    has_float_images: bool = False
    """Whether a DataLoader's batches hold colour images as float32."""
    tensors: int = 0
    """How many tensors a DataLoader's first batch holds."""
    pass_length: int = 0
    """The items of its longest whole pass, or 0 before one has ended."""
    fixed_shard: bool = False
    """Whether it gives a rank's shard of some files, which is the same in every pass."""
    source: str = ""
    """What to call it, if it is a source of a pipeline that mixes or packs. The next four are then set."""
    delivered: int = 0
    """Its elements that the loop has got."""
    tokens_delivered: int = 0
    pass_delivered: int = 0
    """The latest of its passes in this epoch that the loop has got an element of, from 1."""
    ran_out: int = 0
    """If it has ended in its mixture, how many items the loop had got of that epoch by then."""
    slowest: list[SlowCall] = field(default_factory=list)
    """The slowest first."""
    slowest_files: list[SlowCall] = field(default_factory=list)
    files_read: int = 0
    file_seconds: float = 0.0
    """The time for reading those files."""
    dropped: list[DroppedError] = field(default_factory=list)
    """The latest first."""
    tasks: list[Any] = field(default_factory=list)
    """Some `spans.Task`s: the first, the longest and the latest. The loader takes them out."""

    @property
    def workers_present(self) -> int:
        """The stage's parallel calls, less those of the workers that are waiting for resources."""
        return sum(self.worker_nodes.values()) if self.workers_waiting else self.parallelism

    @property
    def has_worker_processes(self) -> bool:
        return self.workers in ("actors", "workers")

    @property
    def memory_owner(self) -> str:
        """The same for stages that share their `memory`."""
        return f"workers of {self.name}" if self.workers == "actors" else self.process

    @property
    def prefetches(self) -> bool:
        return Trait.PREFETCHES in self.traits


@dataclass
class ConsumerStats(_Plain):
    """The loop that takes a loader's elements. The first five parts add up to `wall`."""

    startup: float = 0.0
    """The first `iter()`, which may start Ray or workers, and the first step, which may compile."""
    warmup: float = 0.0
    """Waiting for the very first element."""
    waiting: float = 0.0
    """Inside this loader's `iter()` and `next()` after start-up, unless a device was still busy."""
    stepping: float = 0.0
    """The rest of the loop: its steps, and its waits for other loaders that take turns with this one."""
    paused: float = 0.0
    """Inside `paused()`, and steps far longer than their neighbours."""
    restarting: float = 0.0
    """The part of `waiting` that went to ending a pass, and to starting the next up to its first element."""
    delivered: int = 0
    untimed: int = 0
    """The delivered elements whose wait is not in `waiting`, such as the very first."""
    passes: int = 1
    """The passes that gave an element."""
    cpu: float = 0.0
    """CPU time of the consumer's whole process during `waiting` and `stepping`."""
    waits: Histogram = field(default_factory=Histogram)
    steps: Histogram = field(default_factory=Histogram)
    device: str = ""
    failed: bool = False
    """Whether the latest wait ended in an error or an interrupt."""

    @property
    def wall(self) -> float:
        return self.startup + self.warmup + self.waiting + self.stepping + self.paused


@dataclass
class TimelinePoint(_Plain):
    """The consumer's cumulative figures at one moment, and each prefetch's mean fill since the last."""

    wall: float
    """Seconds since `RunStats.began`."""
    delivered: int
    waiting: float
    stepping: float
    fill: dict[str, float] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    """By `StageStats.memory_owner`."""
    open_wait: float = 0.0
    """The part of `waiting` that is for an element which has not come yet."""


@dataclass
class RunStats(_Plain):
    """All passes over one loader on one rank. Of watched loaders, only a DataLoader has stages."""

    run: str
    """A random id."""
    tag: str = ""
    rank: int | None = None
    placement: str = ""
    cores: float = 1.0
    """The cores that the run's processes can use: the cluster's, or under `local` the machine's."""
    machine_cores: float = 1.0
    """The cores of the consumer's machine, which bound what threads can do."""
    idle_cores: float | None = None
    """How many cores of the consumer's machine were unused while the loop ran, if the system tells."""
    memory: int = 0
    """Bytes available on the consumer's machine when the run began."""
    length: int = -2
    """The elements of a whole pass: -1 if endless, -2 while unknown."""
    finished: bool = False
    """Whether no pass is going on."""
    restarts: int = 0
    consumer: ConsumerStats = field(default_factory=ConsumerStats)
    stages: list[StageStats] = field(default_factory=list)
    """Each stage comes after its inputs and its inner datasets' stages; the last feeds the consumer."""
    points: list[TimelinePoint] = field(default_factory=list)
    origin: dict[str, str] = field(default_factory=dict)
    """The date, the machine, the versions, and the script's arguments and commit."""
    settings: dict[str, Any] = field(default_factory=dict)
    """A DataLoader's arguments, or a pipeline's placement, parallel calls and buffers."""
    worker_batches: list[int] = field(default_factory=list)
    """How many batches each of a DataLoader's workers has made."""
    epoch: int | None = None
    """The epoch of a pipeline's latest pass."""

    site: list[str] = field(default_factory=list)
    """The user's lines that built the loader, such as `train.py:30`, the innermost first."""
    variables: str = ""
    """The names that the lines of `site` assign to, which last when an edit moves the lines."""
    automatic_tag: bool = False
    iterated_at: list[str] = field(default_factory=list)
    """The user's function and line that began the latest pass."""
    step_lines: list[LineTime] = field(default_factory=list)
    wait_lines: list[LineTime] = field(default_factory=list)
    """The code that worked for a loader without stages while the loop waited. A line without a function
    stands for the samples that found none."""
    spans: str = ""
    """`Spans` as text."""

    process: str = ""
    """A random id, which the loaders of one process share."""
    loop: str = ""
    """A random id, which loaders that take turns in one step share."""
    inside: str = ""
    """The `run` of the loader in whose `next()` this one is drawn on."""
    background: bool = False
    """Whether the loader's loop runs on a thread other than the main one."""
    fed: bool = False
    """Whether a thread passes its elements on, so that `waiting` is that of the thread which takes them."""
    began: float = 0.0
    """This and the next two are seconds since 1970, or 0 if unknown."""
    pass_began: float = 0.0
    ended: float = 0.0
    recent: list["RunStats"] = field(default_factory=list)
    """The last minute alone, if the loop waited far more in it than before."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        run = super().from_plain(plain | {"recent": []})
        run.recent = list(map(RunStats.from_plain, plain.get("recent", ())))
        return run
