"""The handle to an aggregator: where iterators' statistics meet, and where anyone reads them."""

import os
from collections.abc import Iterable
from typing import Any, Self

from numpy.typing import ArrayLike

from raydata_stats.aggregation.encoded_snapshot import EncodedSnapshot
from raydata_stats.driver import reporting, tags
from raydata_stats.errors import InvalidArgumentError, whole_number
from raydata_stats.limits import checked_name
from raydata_stats.locations import absolute, locate, written_whole
from raydata_stats.ranks import default_rank
from raydata_stats.service.client import AggregatorClient, client_at, kind_of_client
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.totals import Totals, counter_name


class StatsAggregator:
    """Collects the statistics of any number of iterators, in any number of processes.

    With a `name` it finds or creates an actor that lasts as long as the Ray cluster, and is the same for
    every process there. Without one it is private, and goes away with the last handle, dataset or iterator
    that refers to it in this process. With a `path` (any fsspec location) it saves its state there, and
    starts from what is there. The handle is picklable.

    With `in_process` it is no actor, and needs no Ray. Given a folder as its `path`, each process then saves
    its own state there, and reading merges them.
    """

    def __init__(
        self, name: str | None = None, path: str | os.PathLike[str] | None = None, *, in_process: bool = False
    ) -> None:
        if name is not None and not checked_name("name", name):
            raise InvalidArgumentError("name must not be empty; leave it out for a private aggregator")
        kind = kind_of_client(in_process)
        location = None if path is None else absolute(path, keep_slash=True)
        self._client: AggregatorClient = kind.find_or_create(name, location)

    @property
    def name(self) -> str | None:
        return self._client.name

    def subscribe(self, iterator: Any, tag: str = "", rank: int | None = None) -> None:
        """Collects the iterator's statistics from its next element on, with `tag` before their names.

        Equal tags merge. `rank` keeps each one's share readable, and defaults to Ray Train's or torchrun's.
        """
        if not hasattr(iterator, "_subscribe"):
            raise TypeError(
                f"subscribe takes an iterator of a Dataset, as from iter(dataset), not a "
                f"{type(iterator).__name__}. For any other loader there is watch()."
            )
        rank = default_rank() if rank is None else whole_number("rank", rank, 0)
        iterator._subscribe(self, checked_name("tag", tag), rank)

    def watch(self, iterable: Iterable[Any], tag: str = "") -> Any:
        """Wraps any other loader, to measure how long the loop waits for it."""
        from raydata_stats.watching.watch import watched

        return watched(iterable, self, checked_name("tag", tag))

    def get_summary(self) -> bytes:
        """All histograms and scalars, as a serialized TensorBoard `Summary`."""
        summary: bytes = reporting.ask(self._connected(), "summary")
        return summary

    def snapshot(self, tag: str | None = None, rank: int | None = None) -> Snapshot:
        """The totals and telemetry of one tag or of all, and of one rank or of all."""
        rank = None if rank is None else whole_number("rank", rank, 0)
        plain = reporting.ask(self._connected(), "snapshot", _optional_tag(tag), rank, telemetry=True)
        return EncodedSnapshot.from_plain(plain).snapshot()

    def diagnose(self, tag: str | None = None) -> Any:
        """Whether the job, or one tag's loop, waits for data, which stage is slow, and what to change."""
        from raydata_stats.report.diagnosis import diagnose

        return diagnose(self.snapshot(tag))

    def metrics(self) -> dict[str, float]:
        """The figures of the last minute as a flat dict, for `wandb.log`, MLflow or a trainer's logger."""
        from raydata_stats.report.metrics import metrics

        return metrics(self.snapshot())

    def report(self, tag: str | None = None) -> str:
        """The HTML report, as text that a notebook shows as the page."""
        from raydata_stats.report.html.page import render_report

        return render_report(self.snapshot(tag), self.name or "Input pipeline")

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the start, the end and the worst stalls of each loop in Chrome's trace format."""
        from raydata_stats.report.trace import chrome_trace

        trace = chrome_trace(self.snapshot()).encode()
        with written_whole(*locate(absolute(path))) as file:
            file.write(trace)

    def add_to_histogram(self, name: str, values: ArrayLike) -> None:
        """Adds a number, or an array of them."""
        delta = Totals()
        histogram = delta.histogram(checked_name("name", name))
        histogram.add(values)
        if histogram.count or histogram.non_finite:
            reporting.record(self._connected(), delta)

    def add_scalar(self, name: str, value: float) -> None:
        reporting.record(self._connected(), Totals(scalars={checked_name("name", name): _number(value)}))

    def increment_counter(self, name: str, label: str, value: float = 1) -> None:
        """Adds to `snapshot().counters["/tensorflow/<name>"][label]`."""
        delta = Totals()
        delta.increment(
            counter_name("", checked_name("name", name)), checked_name("label", label), _number(value)
        )
        reporting.record(self._connected(), delta)

    def set_summary_writer(self, logdir: str | os.PathLike[str]) -> None:
        """Has the aggregator write TensorBoard event files in `logdir` as runs go."""
        reporting.ask(self._connected(), "set_writer", absolute(logdir, keep_slash=True))
        self._client.has_storage = True

    def flush(self, step: int | None = None) -> None:
        """Returns once the state is saved and the event files are up to date, or warns that they are not.

        The step of an event counts the elements delivered, until a `step` is given here.
        """
        if step is not None and whole_number("step", step, 0) >= 1 << 63:
            raise InvalidArgumentError(f"step must be below 2**63, not {step}")
        reporting.flush(self._connected(), None if step is None else int(step))

    def reset(self, tag: str | None = None) -> None:
        """Forgets what one tag, or every tag, has recorded so far. Running iterators count on from zero."""
        tags.forget(self._connected(), _optional_tag(tag))
        reporting.ask(self._connected(), "reset", tag)

    def delete(self) -> None:
        """Ends the aggregator, removes its saved state and frees its name. Event files stay."""
        self._connected().delete()

    @property
    def _address(self) -> str:
        """Where to report to. Whoever reports needs Ray, also if nothing else in the process does."""
        return self._connected().address

    @classmethod
    def _existing(cls, name: str) -> Self:
        from raydata_stats.actors.aggregator import client as aggregator_client

        handle = cls.__new__(cls)
        handle._client = aggregator_client.find_existing(checked_name("name", name))
        return handle

    def _connected(self) -> AggregatorClient:
        self._client.connect()
        return self._client

    def __getstate__(self) -> str:
        self._client.wait_for_start()  # other processes would take its silence for an outage
        return self._client.address

    def __setstate__(self, address: str) -> None:
        self._client = client_at(address)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StatsAggregator) and other._client.address == self._client.address

    def __hash__(self) -> int:
        return hash(self._client.address)

    def __repr__(self) -> str:
        return f"StatsAggregator({'' if self.name is None else repr(self.name)})"


def list_aggregators() -> list[str]:
    """The names of the aggregators on the cluster, sorted. It never starts Ray."""
    from raydata_stats.actors.aggregator import client as aggregator_client

    return aggregator_client.names()


def _optional_tag(tag: str | None) -> str | None:
    return None if tag is None else checked_name("tag", tag)


def _number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"value must be a number, not {value!r}")
    return float(value)
