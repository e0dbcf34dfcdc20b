"""Loading an actor whose job has large arrays, and sending the arrays to a node that lacks them."""

import os
import threading
from concurrent.futures import Future
from typing import Any

from raydata_stats.actors.cluster.machines import node_id
from raydata_stats.actors.shipping.array_files import ArrayFile
from raydata_stats.actors.shipping.plan_serialization import (
    ArraysMissing,
    DriverEnvironment,
    PlanSerializer,
    SerializedValue,
)
from raydata_stats.actors.transport.leased_handle import LeasedHandle
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.streams.stream import CancelToken, StreamAborted

_PIECE_BYTES = 16 << 20


class ReceiverJob:
    """An actor's job while a copy of some files arrives. The actor's real job comes afterwards."""

    label = "Receiving arrays"
    storages = ()

    def __init__(self, names: list[str]) -> None:
        self.token = CancelToken()
        self._files = {name: ArrayFile(name) for name in names}

    def work(self, name: str, piece: bytes) -> None:
        self._files[name].write(piece)

    def read(self) -> None:
        """This job has no telemetry."""

    def close(self) -> bool:
        return True


class ArrayDelivery:
    """Knows which processes of each node have mapped a run's arrays."""

    def __init__(self, serializer: PlanSerializer) -> None:
        self._serializer = serializer
        self._holders = {node_id(): [os.getpid()]}
        self._sending: dict[str, threading.Lock] = {}

    def load(
        self,
        handle: LeasedHandle,
        environment: DriverEnvironment,
        job: Any,
        serialized: SerializedValue,
        *arguments: Any,
    ) -> Future[Any]:
        """Like the actor's own `load`, for a job whose first argument is `serialized`."""
        if not serialized.files:
            return handle.call("load", environment, job, serialized, *arguments)
        loaded: Future[Any] = Future()

        def deliver() -> None:
            try:
                loaded.set_result(self._load(handle, environment, job, serialized, arguments))
            except Exception as error:
                loaded.set_exception(error)

        threading.Thread(target=deliver, name="raydata_stats-arrays", daemon=True).start()
        return loaded

    def _load(
        self,
        handle: LeasedHandle,
        environment: DriverEnvironment,
        job: Any,
        serialized: SerializedValue,
        arguments: tuple[Any, ...],
    ) -> Any:
        def attempt() -> Any:
            holders = {node: list(processes) for node, processes in self._holders.copy().items()}
            return handle.call(
                "load", environment, job, serialized._replace(holders=holders), *arguments
            ).result()

        if (missing := _missing(failure := attempt())) is None:
            return failure
        with self._sending.setdefault(missing.node, threading.Lock()):
            self._holders.setdefault(missing.node, []).append(missing.process)
            names: set[str] = set()  # none, if another actor there has got the files meanwhile
            while (missing := _missing(failure := attempt())) and not names.issuperset(missing.names):
                names.update(missing.names)
                if failure := self._send(handle, environment, sorted(names)):
                    break
            return failure

    def _send(self, handle: LeasedHandle, environment: DriverEnvironment, names: list[str]) -> Failure | None:
        """Sends the files a piece at a time, so that Ray's object store never holds a whole file."""
        if failure := handle.call("load", environment, ReceiverJob, names).result():
            return failure
        for file in [self._serializer.files[name] for name in names]:
            for offset in range(0, file.size, _PIECE_BYTES):
                refusal = handle.call("work", file.name, file.read(offset, _PIECE_BYTES)).result()
                if isinstance(refusal, StreamAborted):
                    if refusal.failure is None:  # the lease has ended
                        raise refusal
                    return refusal.failure
        return None


def _missing(failure: Failure | None) -> ArraysMissing | None:
    return failure.error if failure and isinstance(failure.error, ArraysMissing) else None
