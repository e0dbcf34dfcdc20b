"""What answers an aggregator's calls: its state behind a lock, and a thread that writes its files."""

import os
import threading
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raydata_stats import errors
from raydata_stats.aggregation.encoded_snapshot import EncodedSnapshot
from raydata_stats.aggregation.protocol import PROTOCOL_VERSION, Reply, Report
from raydata_stats.aggregation.state import AggregatorState
from raydata_stats.aggregation.state_file import StateFile
from raydata_stats.locations import scrubbed

if TYPE_CHECKING:
    from raydata_stats.report.events import EventWriter

_WRITE_INTERVAL = 4.0  # seconds that the writing thread waits after its rest, unless a run ends first
_REST_FACTOR = 10  # it rests this many times as long as it worked
_SHORTEST_REST = 1.0


class Server:
    _where = ""

    def __init__(self, path: str | None) -> None:
        self._incarnation = uuid.uuid4().hex
        self._path = path
        self._state = AggregatorState()
        self._state_file: StateFile | None = None
        self._events: EventWriter | None = None
        self._failures: dict[str, str] = {}
        self._load_error: errors.Error | None = None
        self._changed = True
        self._events_due = False
        self._lock = threading.Lock()
        self._storage_lock = threading.RLock()
        self._wake = threading.Event()
        self._load()
        self._writing = False

    def keep_writing(self) -> None:
        if not self._writing:
            self._writing = True
            threading.Thread(target=self._keep_writing, name="raydata_stats-writer", daemon=True).start()

    def stop_writing(self) -> None:
        self._writing = False
        self._wake.set()

    def call(
        self, version: int, reports: list[tuple[Any, ...]], operation: str, *arguments: Any
    ) -> tuple[Any, ...]:
        """Takes the reports, then calls the method `_do_<operation>`. Returns a `Reply` as a plain tuple."""
        if version != PROTOCOL_VERSION:
            return (PROTOCOL_VERSION,)
        received = [Report(*report) for report in reports]
        with self._lock:
            receipts = [tuple(self._state.receive(report)) for report in received]
            if received:
                self._changed = self._events_due = True
        if any(report.final and report.delivered for report in received):
            self._wake.set()
        result = error = None
        try:
            result = getattr(self, f"_do_{operation}")(*arguments)
        except errors.Error as raised:
            error = type(raised).__name__, str(raised)
        failures = list(self._failures.values())
        return tuple(Reply(PROTOCOL_VERSION, self._incarnation, failures, receipts, result, error))

    def shut_down(self) -> None:
        self._do_flush(None)

    def _do_report(self) -> None:
        """`call` has taken the reports already."""

    def _do_describe(self) -> dict[str, Any]:
        if self._load_error:
            raise self._load_error
        return {"path": self._path, "pid": os.getpid()}

    def _do_summary(self) -> bytes:
        from raydata_stats.stats.summary import encode_summary  # TensorBoard is slow to import

        return encode_summary(self._read(telemetry=False).snapshot())

    def _do_snapshot(self, tag: str | None, rank: int | None) -> dict[str, Any]:
        return self._read(tag, rank).to_plain()

    def _do_reset(self, tag: str | None) -> None:
        with self._lock:
            self._state.reset(tag)
            self._changed = True
        self._wake.set()

    def _do_set_writer(self, logdir: str) -> None:
        with self._storage_lock:
            if self._events and self._events.logdir == logdir:
                return
            try:
                self._open_events(logdir, delivered=self._state.delivered)
            except Exception as error:  # each file system has errors of its own
                raise errors.InvalidArgumentError(
                    scrubbed(
                        f"The aggregator{self._where} cannot write event files in {logdir}: {error}",
                        logdir,
                    )
                ) from None

    def _do_flush(self, step: int | None) -> None:
        with self._storage_lock:
            self._save()
            self._write_events(step)

    def _do_delete(self) -> None:
        with self._storage_lock:
            state_file, self._state_file, self._events = self._state_file, None, None
            if state_file:
                self._attempt(f"remove {state_file.location}", state_file.remove)

    def _read(
        self, tag: str | None = None, rank: int | None = None, telemetry: bool = True
    ) -> EncodedSnapshot:
        with self._lock:
            encoded = self._state.read(tag, rank, telemetry)
        encoded.gaps += list(self._failures.values())
        return encoded

    def _load(self) -> None:
        if self._path is None:
            return
        try:
            state_file = StateFile(self._path)
            self._state = state_file.load() or self._state
            self._state_file = state_file
        except errors.Error as error:
            self._load_error = error
        except Exception as error:  # each file system has errors of its own
            self._load_error = errors.FailedPreconditionError(
                scrubbed(f"Cannot read {self._path}: {error}", self._path)
            )

    def _keep_writing(self) -> None:
        while self._writing:
            self._wake.wait(_WRITE_INTERVAL)
            self._wake.clear()
            began = time.thread_time()
            with self._lock:
                self._state.fold_silent()
            with self._storage_lock:
                self._save()
                if self._events_due and self._events and not self._events.user_steps:
                    self._write_events(None)
            time.sleep(max(_REST_FACTOR * (time.thread_time() - began), _SHORTEST_REST))

    def _save(self) -> None:
        with self._lock:
            state_file = self._state_file if self._changed or self._failures else None
            self._changed = False
            plain = self._state.to_plain() if state_file else {}
        if state_file:
            self._attempt(f"save its state to {state_file.location}", lambda: state_file.save(plain))

    def _open_events(self, logdir: str, **arguments: Any) -> None:
        from raydata_stats.report.events import EventWriter  # most aggregators never need it

        self._events = EventWriter(logdir, **arguments)
        self._remember_events(logdir, self._events.user_steps)

    def _write_events(self, step: int | None) -> None:
        def write(events: "EventWriter") -> None:
            with self._lock:
                encoded, delivered = self._state.read(), self._state.delivered
                self._events_due = False
            if step is not None and not events.user_steps:
                self._remember_events(events.logdir, user_steps=True)
            events.write(encoded.snapshot(points=False), delivered, step)

        if events := self._events:
            self._attempt("write event files", lambda: write(events))

    def _remember_events(self, logdir: str, user_steps: bool) -> None:
        """Keeps what it would take to go on writing after a restart."""

    def _attempt(self, what: str, action: Callable[[], None]) -> None:
        """A failure, such as a full disk, is passed on with every answer until `action` works again."""
        try:
            action()
        except Exception as error:
            reason = getattr(error, "strerror", None) or error
            self._failures[what] = scrubbed(f"The aggregator could not {what}: {reason}", self._path or "")
        else:
            self._failures.pop(what, None)
