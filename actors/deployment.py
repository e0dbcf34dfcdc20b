"""The actors of one attempt at a run: starting, staffing, reading and stopping them."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from raydata_stats.actors.array_delivery import ArrayDelivery
from raydata_stats.actors.cluster import Cluster, shortage
from raydata_stats.actors.edge import Source
from raydata_stats.actors.jobs import Reading, RelayJob, StageJob, WorkerJob
from raydata_stats.actors.pool import POOL, Member, Wish
from raydata_stats.actors.post import SHUT_DOWN
from raydata_stats.actors.shipping import Packer, Surroundings, without_workers_functions
from raydata_stats.actors.start import ray_session
from raydata_stats.engine.chunk import POLL_SECONDS, Halt, Token
from raydata_stats.engine.host import Settings
from raydata_stats.engine.node import Step
from raydata_stats.errors import FailedPreconditionError
from raydata_stats.plan.placement import Layout, Unit

_READ_SECONDS = 1.0
_RESERVED = "Another Dataset in this process keeps actors with resources, until it is deleted. "


class Cargo:
    """A layout's functions, pickled once so that every attempt runs the same ones."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        units = layout.actors.values()
        self.packer = packer = Packer()
        self.units = {
            name: packer.pack(without_workers_functions(unit.steps[-1]), unit.steps)
            for name, unit in layout.actors.items()
        }
        self.delegating = {step.name: step for unit in units for step in unit.delegating}
        self.calls = {
            name: packer.pack(step.node.call(step), [step])  # type: ignore[attr-defined]
            for name, step in self.delegating.items()
        }
        packer.finish()


@dataclass(eq=False)
class _Seat:
    """An actor in its place."""

    step: Step
    member: Member
    loading: futures.Future[Any]
    hired: bool = True
    reading: futures.Future[Any] | None = None
    last_reading: Reading | None = None


class Deployment:
    def __init__(self, cargo: Cargo, settings: Settings, cluster: Cluster, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when `staff` has something to do."""
        self._cargo, self._settings, self._cluster, self._wake = cargo, settings, cluster, wake
        self._surroundings = Surroundings.here()
        self._delivery = ArrayDelivery(cargo.packer)
        self._session = ray_session()
        self._hosts: dict[str, _Seat] = {}
        self._relays: dict[str, _Seat] = {}
        self._workers: dict[str, list[_Seat]] = {name: [] for name in cargo.delegating}
        self._sizes = {name: settings.parallelism(step) for name, step in cargo.delegating.items()}
        self._untold: dict[str, int] = {}
        self._seated = 0
        self._lock = threading.RLock()
        self._stopped = False
        self.startup: dict[str, float] = {}

    def start(self, deadline: float, token: Token) -> dict[str, Source]:
        """Returns the consumer's sources once every actor is ready. `Halt` means that one died meanwhile."""
        began, layout = time.monotonic(), self._cargo.layout
        with self._lock:
            token.check()
            self._load_all()
        waiting = {seat.loading: seat for seat in self._seats()}
        while waiting:
            for loading in futures.wait(waiting, POLL_SECONDS, futures.FIRST_COMPLETED).done:
                seat = waiting.pop(loading)
                self.startup[seat.step.name] = time.monotonic() - began
                _check_loaded(seat)
            token.check()
            if time.monotonic() - began > POLL_SECONDS:
                with self._lock:
                    for seat in self._seats():
                        seat.member.watch()
            if ray_session() != self._session:
                raise FailedPreconditionError(SHUT_DOWN)
            if waiting and time.monotonic() > deadline:
                seat = max(waiting.values(), key=lambda seat: seat.member.need.resources)
                raise FailedPreconditionError(
                    f"{seat.step.label} did not start in time: {shortage(seat.member.need)}. "
                    f"{_RESERVED * POOL.reserves_resources()}To wait longer, as for an autoscaler, raise "
                    "options.startup_timeout."
                )
        if any(seat.member.dead for seat in self._seats()):  # before any element, which is thus not to blame
            raise Halt
        return self._sources(layout.consumer)

    def _load_all(self) -> None:
        """Workers come first, then each actor after those that it pulls from."""
        layout = self._cargo.layout
        workers = [self._cargo.delegating[name] for name, size in self._sizes.items() for _ in range(size)]
        ways = [way for unit in (*layout.actors.values(), layout.consumer) for way in unit.ways]
        relays = {way.name: way.relay for way in ways if way.relay}
        wishes = [self._worker_wish(step) for step in workers]
        for name, unit in layout.actors.items():
            keeps = [step.node.keep for step in unit.steps if step.node.keep and step.name not in self._sizes]
            wishes.append(Wish(self._cluster.near(unit.resources), unit.steps[-1].label, keeps))
            wishes += [Wish(self._cluster.near({}), "relay")] * (name in relays)
        members = iter(POOL.lease(wishes))
        for step in workers:
            self._add_worker(step, next(members))
        for name, unit in layout.actors.items():
            crews = {
                step.name: [seat.member.post for seat in self._workers[step.name]] for step in unit.delegating
            }
            job = (StageJob, self._cargo.units[name], self._settings, self._sources(unit), crews)
            self._hosts[name] = host = self._seat(unit.steps[-1], next(members), *job)
            if relay := relays.get(name):
                member, source = next(members), Source(host.member.post, name)
                loading = member.post.call(
                    "load", self._surroundings, RelayJob, relay.label, self._settings, source
                )
                self._relays[name] = _Seat(relay, member, loading)

    def _seat(self, step: Step, member: Member, *job: Any) -> _Seat:
        return _Seat(step, member, self._delivery.load(member.post, self._surroundings, *job))

    def _worker_wish(self, step: Step) -> Wish:
        need, self._seated = self._cluster.spread(step.node.workers.resources, self._seated), self._seated + 1
        return Wish(need, f"worker of {step.label}", [step.node.keep] if step.node.keep else [])

    def _add_worker(self, step: Step, member: Member) -> _Seat:
        seat = self._seat(step, member, WorkerJob, self._cargo.calls[step.name])
        self._workers[step.name].append(seat)
        wake = self._wake
        member.watch().add_done_callback(lambda _: wake())
        return seat

    def _sources(self, unit: Unit) -> dict[str, Source]:
        seats = [(way, (self._relays if way.relay else self._hosts)[way.name]) for way in unit.ways]
        return {way.name: Source(seat.member.post, seat.step.name) for way, seat in seats}

    def _seats(self) -> list[_Seat]:
        workers = [seat for seats in self._workers.values() for seat in seats]
        return [*self._hosts.values(), *self._relays.values(), *workers]

    @property
    def changing(self) -> bool:
        """Whether a tuned value still waits for its workers."""
        return bool(self._untold)

    def tune(self, values: Mapping[str, int]) -> None:
        with self._lock:
            self._untold.update(values)
            self._sizes.update({name: values[name] for name in values.keys() & self._sizes.keys()})
        self.staff()

    def staff(self) -> None:
        """Starts workers where some have died or more are wanted, and hands over those that are ready."""
        with self._lock:
            if self._stopped or ray_session() != self._session:
                return
            hired = {name: self._staffed(name) for name in self._workers}
            starting = {
                name for name, seats in self._workers.items() if not all(seat.hired for seat in seats)
            }
            values = {name: self._untold.pop(name) for name in self._untold.keys() - starting}
            if values or any(hired.values()):
                for host in self._hosts.values():
                    host.member.post.call("tune", values, hired)

    def _staffed(self, name: str) -> list[Any]:
        step = self._cargo.delegating[name]
        seats = self._workers[name] = [seat for seat in self._workers[name] if not seat.member.dead]
        if (missing := self._sizes[name] - len(seats)) > 0:
            self._cluster, wake = Cluster(), self._wake
            for member in POOL.lease([self._worker_wish(step) for _ in range(missing)]):
                seat = self._add_worker(step, member)
                seat.hired = False
                seat.loading.add_done_callback(lambda _: wake())
        ready = [seat for seat in seats if not seat.hired and _answer(seat.loading, False) is None]
        for seat in ready:
            seat.hired = True
        return [seat.member.post for seat in ready]

    def read(self, fresh: bool) -> list[Reading]:
        """Each actor's telemetry: the last that it gave, unless `fresh` and it answers in time."""
        with self._lock:
            seats = [*self._hosts.values(), *self._relays.values()]
            asked = []
            for seat in seats if fresh and not self._stopped else ():
                if seat.reading is None or seat.reading.done():
                    seat.reading = seat.member.post.call("read")
                asked.append(seat.reading)
        futures.wait(asked, _READ_SECONDS)
        for seat in seats:
            seat.last_reading = (seat.reading and _answer(seat.reading, None)) or seat.last_reading
        return [seat.last_reading for seat in seats if seat.last_reading]

    def stop(self, read: bool) -> None:
        """Gives the actors back. With `read`, first takes their last telemetry."""
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            reporting = [*self._hosts.values(), *self._relays.values()] if read else []
            seats = self._seats()[::-1]
            for seat in seats:
                seat.member.watch()
                seat.reading = seat.member.post.call("stop", seat in reporting)
                if seat.member.need.resources and not seat.loading.done():  # they may never come
                    seat.member.kill()
            POOL.release([seat.member for seat in seats])
        futures.wait([seat.reading for seat in reporting if seat.reading], _READ_SECONDS)

    def cause_of_death(self, name: str) -> str:
        """What Ray says of the death of a stage's actor."""
        errors = [
            seat.member.hold.exception()
            for seat in self._seats()
            if seat.step.name == name and seat.member.dead
        ]
        return str(errors[0]).splitlines()[-1].partition(" Some common causes")[0] if errors else ""


def _answer(call: futures.Future[Any], default: Any) -> Any:
    return call.result() if call.done() and call.exception() is None else default


def _check_loaded(seat: _Seat) -> None:
    if seat.loading.exception() is not None:
        raise Halt(lost=seat.step.name if seat.member.post.lease == 1 else "") from seat.loading.exception()
    if failure := seat.loading.result():
        failure.stage = seat.step.label
        raise FailedPreconditionError(
            f"{seat.step.label} could not be loaded in its actor: {failure.error!r}. Every node must be "
            "able to import what its function refers to: install it there, or ship it in a working_dir."
        ) from failure.exception()
