"""Sending totals and telemetry to an aggregator, without ever holding up the elements."""

import dataclasses
import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from raydata_stats import exit_hooks
from raydata_stats.aggregation.mergeable_totals import MergeableTotals
from raydata_stats.aggregation.protocol import Receipt, Report, ReportPart, to_text
from raydata_stats.errors import Error, InvalidArgumentError
from raydata_stats.limits import MAX_STATISTICS
from raydata_stats.service.client import AggregatorClient, PendingAnswer, all_clients
from raydata_stats.stats.telemetry import RunStats
from raydata_stats.stats.totals import Totals

FINISH_WAIT = 2.0
READ_WAIT = 30.0
_STALLED_AFTER = 5.0
_TOO_MANY_STATISTICS = f"One tag holds at most {MAX_STATISTICS:,} histograms, scalars and counter labels"

_serial_numbers = itertools.count()


@dataclasses.dataclass
class _Part:
    """A `ReportPart` on the reporter's side. `text` is the encoded `content`, or empty if out of date."""

    sequence: int
    content: MergeableTotals
    stamp: int = 0
    text: str = ""


class Reporter:
    """Reports the totals of one pass, or telemetry, under one tag and rank. Any thread may call."""

    def __init__(self, client: AggregatorClient, tag: str, rank: int | None) -> None:
        self._client, self._tag, self._rank = client, tag, rank
        self._id = os.urandom(8).hex()
        self._serial_number = next(_serial_numbers)
        self._lock = threading.RLock()
        self._unsent = MergeableTotals()
        self._parts: list[_Part] = []
        self._run: str | None = None
        self._sequence = self._delivered = self._began = 0
        self._finished = False
        self._call: PendingAnswer | None = None
        self._final_call: PendingAnswer | None = None
        self._called_at = 0.0

    def add(self, delta: Totals, delivered: int) -> None:
        """Takes what was committed, and counts the elements delivered, since the last `add`."""
        with self._lock:
            self._unsent.merge(MergeableTotals(delta))
            self._delivered += delivered

    def set_telemetry(self, runs: list[RunStats]) -> None:
        own = (dataclasses.replace(run, tag=self._tag, rank=self._rank) for run in runs)
        self._run = to_text([run.to_plain() for run in own])

    def send(self) -> None:
        """Sends everything so far, unless the last report is still on its way. Never waits or raises."""
        with self._lock, _errors_as_warnings(self._client):
            if self._finished:
                return
            if self._call:
                early = self._client.starting or time.monotonic() - self._called_at < _STALLED_AFTER
                if early and not self._call.done():
                    return
                # Ray retries every passing fault, so a failure is final. The error is raised here each
                # time, before `_report` could add another part.
                (receipt,) = self._client.answer(self._call, 0).receipts
                self._acknowledge(receipt)
            self._call = self._client.submit("report", reports=[self._report(telemetry=True)])
            self._called_at = time.monotonic()

    def send_final(self) -> None:
        """Sends the final report, once. Never waits or raises."""
        with _errors_as_warnings(self._client):
            with self._lock:
                if self._finished:
                    return
                self._finished = True
                report = self._report(telemetry=True)
            self._final_call = self._client.submit("report", reports=[report])

    def finish(self) -> None:
        """Sends the final report, and waits a little for its receipt. Never raises."""
        self.send_final()
        call, self._final_call = self._final_call, None
        if call is None:
            return
        with _errors_as_warnings(self._client):
            (receipt,) = _wait_for_receipts(self._client, call, FINISH_WAIT)
            if receipt.refused:
                self._warn_of_limit()

    def _report(self, telemetry: bool) -> Report:
        with self._lock:
            self._sequence += 1
            if len(self._unsent.totals):
                self._parts.append(_Part(self._sequence, self._unsent))
                self._unsent = MergeableTotals()
            for part in self._parts:
                part.text = part.text or part.content.to_text()
                if part.content.refused:
                    self._warn_of_limit()
            return Report(
                self._id,
                self._sequence,
                self._tag,
                self._rank,
                [ReportPart(part.sequence, part.stamp, part.text) for part in self._parts],
                self._delivered,
                self._run if telemetry or self._finished else None,
                self._began,
                self._finished,
            )

    def _acknowledge(self, receipt: Receipt) -> None:
        """Forgets the parts that a reset has wiped, and joins the acknowledged parts into one."""
        with self._lock:
            self._began = receipt.began
            parts = self._parts = [part for part in self._parts if part.sequence > receipt.floor]
            if not parts or not (parts[0].stamp or parts[0].sequence in receipt.stamps):
                return
            first = parts[0]
            if not first.stamp:
                first.stamp, first.text = receipt.stamps[first.sequence], ""
                first.content.written = dict.fromkeys(first.content.totals.scalars, first.stamp)
            while len(parts) > 1 and parts[1].sequence in receipt.stamps:
                part = parts.pop(1)
                first.sequence, first.stamp, first.text = part.sequence, receipt.stamps[part.sequence], ""
                first.content.merge(part.content, first.stamp)

    def _warn_of_limit(self) -> None:
        self._client.warn(f"{_TOO_MANY_STATISTICS}; further ones are left out.", topic="limit")


class Collector(Protocol):
    def collect(self, telemetry: bool) -> list[Reporter]:
        """Pushes everything up to this instant into the collector's reporters, and returns them."""


_collectors: "weakref.WeakSet[Collector]" = weakref.WeakSet()
_collectors_lock = threading.RLock()


def register(collector: Collector) -> None:
    """From now on, whatever this process reads from an aggregator includes the collector's totals."""
    with _collectors_lock:
        _collectors.add(collector)


def unregister(collector: Collector) -> None:
    with _collectors_lock:
        _collectors.discard(collector)


def ask(client: AggregatorClient, operation: str, *arguments: Any, telemetry: bool = False) -> Any:
    """Delivers this process's reports and makes a call, in one round trip."""
    reporters = _collect(client, telemetry)
    call = client.submit(
        operation, *arguments, reports=[reporter._report(telemetry) for reporter in reporters]
    )
    receipts, result = client.answer(call, READ_WAIT)
    _acknowledge(reporters, receipts)
    return result


def record(client: AggregatorClient, delta: Totals) -> None:
    """Adds `delta` to the untagged totals, after whatever this process's iterators have committed."""
    receipts = []
    ordered = delta.scalars and not client.stalled_for()  # only for scalars does the order matter
    reporters = _collect(client, telemetry=False) if ordered else []
    with _errors_as_warnings(client):
        part = ReportPart(sequence=1, stamp=0, totals=MergeableTotals(delta).to_text())
        own = Report(os.urandom(8).hex(), 1, "", None, [part], final=True)
        call = client.submit(
            "report", reports=[*(reporter._report(telemetry=False) for reporter in reporters), own]
        )
        receipts = _wait_for_receipts(client, call, FINISH_WAIT)
        _acknowledge(reporters, receipts)
    if receipts and receipts[-1].refused:
        raise InvalidArgumentError(_TOO_MANY_STATISTICS)


def flush(client: AggregatorClient, step: int | None, wait: float = READ_WAIT) -> None:
    reporters = _collect(client, telemetry=True)
    with _errors_as_warnings(client):
        call = client.submit(
            "flush", step, reports=[reporter._report(telemetry=True) for reporter in reporters]
        )
        _acknowledge(reporters, _wait_for_receipts(client, call, wait))


def _collect(client: AggregatorClient | None, telemetry: bool) -> list[Reporter]:
    """The live reporters to one aggregator, or to all, oldest first."""
    with _collectors_lock:
        collectors = list(_collectors)
    reporters = {reporter for collector in collectors for reporter in collector.collect(telemetry)}
    return sorted(
        (each for each in reporters if client in (None, each._client)), key=lambda each: each._serial_number
    )


def _acknowledge(reporters: Sequence[Reporter], receipts: Sequence[Receipt]) -> None:
    for reporter, receipt in zip(reporters, receipts, strict=False):
        reporter._acknowledge(receipt)


def _wait_for_receipts(client: AggregatorClient, call: PendingAnswer, wait: float) -> list[Receipt]:
    """Waits for the receipts, unless such a wait was already in vain. The call stays on its way."""
    return client.answer(call, 0 if client.stalled_for() >= wait else wait).receipts


@contextmanager
def _errors_as_warnings(client: AggregatorClient) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if not client.was_shut_down:
            client.warn(f"{error}. The run goes on without it.")


@exit_hooks.register
def _finish_all() -> None:
    """Keeps the statistics of a script that ends in mid-run, and saves them before Ray shuts down."""
    with suppress(Exception):
        if clients := [client for client in all_clients() if not client.was_shut_down]:
            for reporter in _collect(None, telemetry=True):
                reporter.finish()
        for client in clients:
            if client.has_storage and not client.stalled_for():
                flush(client, None)


def _after_fork() -> None:
    """The parent reports its runs itself."""
    global _collectors, _collectors_lock
    _collectors, _collectors_lock = weakref.WeakSet(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
