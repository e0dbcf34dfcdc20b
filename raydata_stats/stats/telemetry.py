"""Live measurements of one run. All are cumulative since the run began, and times are in seconds.

Unlike the ledger, these include read-ahead. Each duration is read from one process's monotonic clock.
"""

from dataclasses import MISSING, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

from raydata_stats import released_names
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.traits import Trait

DATALOADER = "dataloader"
"""The placement of a watched DataLoader."""
CUDA, TRACKED, UNSEEN = "cuda", "tracked", "unseen"
"""How a device that is in use was judged: by events, by `track`, or not at all."""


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks the newer fields."""
        vars(self).update(state)
        for item in fields(self) if len(state) < len(type(self).__annotations__) else ():  # type: ignore[arg-type]
            if item.name not in state and item.default_factory is not MISSING:
                setattr(self, item.name, item.default_factory())


def _encoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_encoded(item) for item in value]
    return value.to_plain() if isinstance(value, _Plain | Histogram) else value


def _decoded(annotation: Any, value: Any) -> Any:
    if isinstance(value, list):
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

    def plus(self, other: "LineTime") -> "LineTime":
        names = ("seconds", "computing", "waiting")
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})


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
    """`actors` or `threads` if the stage makes parallel calls, or `workers` for a DataLoader's."""
    most_workers: int = 0
    """If it asks for resources, how many such actors the cluster had room for when the run began."""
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
    replaying: bool = False
    """Whether it is running its input again, to get back to where it was."""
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
    """Whether its function has been seen to draw from a global random generator."""
    memory: int = 0
    """The bytes that its process holds, or its workers if they are processes."""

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

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        return super().from_plain(_with_traits(plain))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_with_traits(state))


# Release 0.1 saved and sent only a stage's kind. No later operator belongs in this table.
_RELEASED_KINDS = {
    Trait.PREFETCHES: ("Prefetch",),
    Trait.RUNS_DOWNSTREAM: ("Prefetch", "Indices"),
    Trait.PARALLEL_CALLS: ("Map", "ParallelMap", "MapAndBatch", "RandomMap", "ParseExample", "Source"),
    Trait.PARALLEL_READS: ("TFRecord", "TextLine", "Csv", "JsonLines", "Parquet"),
    Trait.PARALLEL_DATASETS: ("Interleave", "ParallelInterleaveV2"),
    Trait.SHUFFLES: ("Shuffle",),
    Trait.FILTERS: ("Filter",),
    Trait.CACHES: ("Cache",),
    Trait.UNCACHEABLE: ("Shuffle", "RandomMap", "Repeat"),
}


def _with_traits(stage: dict[str, Any]) -> dict[str, Any]:
    if "traits" in stage:
        return stage
    traits = sorted(trait.value for trait, kinds in _RELEASED_KINDS.items() if stage.get("kind") in kinds)
    return stage | {"traits": traits}


@dataclass
class ConsumerStats(_Plain):
    """The loop that takes the elements. The five parts add up to `wall`."""

    wall: float = 0.0
    startup: float = 0.0
    """Starting Ray and the actors."""
    warmup: float = 0.0
    """Waiting for the first element, once started."""
    waiting: float = 0.0
    """Inside `next()`, from the second element on, unless a device was still busy."""
    stepping: float = 0.0
    """Outside `next()`, or while the device was busy."""
    paused: float = 0.0
    delivered: int = 0
    cpu: float = 0.0
    """CPU time of the consumer's whole process since the first element, outside pauses."""
    waits: Histogram = field(default_factory=Histogram)
    steps: Histogram = field(default_factory=Histogram)
    device: str = ""
    passes: int = 1
    """More where runs have been added up."""


@dataclass
class TimelinePoint(_Plain):
    """The consumer's cumulative figures at one moment, and each prefetch's mean fill since the last."""

    wall: float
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
    """One pass of an iterator, or of a loader given to `watch`. Of those, only a DataLoader has stages."""

    run: str
    """A random id."""
    tag: str = ""
    rank: int | None = None
    placement: str = ""
    cores: float = 1.0
    """The cores that the run's processes can use: the cluster's, or under `local` the machine's."""
    machine_cores: float = 1.0
    """The cores of the consumer's machine, which bound what threads can do."""
    memory: int = 0
    """Bytes available on the consumer's machine when the run began."""
    length: int = -2
    """The elements of the whole pass: -1 if endless, -2 while unknown."""
    finished: bool = False
    restarts: int = 0
    consumer: ConsumerStats = field(default_factory=ConsumerStats)
    stages: list[StageStats] = field(default_factory=list)
    """Each stage comes after its inputs and its inner datasets' stages; the last feeds the consumer."""
    series: list[TimelinePoint] = field(default_factory=list)
    persistent_workers: bool = False
    iterable_dataset: bool = False
    """These two describe a DataLoader."""
    origin: dict[str, str] = field(default_factory=dict)
    """The date, the machine, the versions and the script's commit."""


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = released_names.module_getattr(__name__)
