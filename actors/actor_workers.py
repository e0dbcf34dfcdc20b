"""The worker actors of a parallel map, as its stage sees them."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from raydata_stats.actors.leased_handle import LeasedHandle
from raydata_stats.actors.transport import Transport
from raydata_stats.actors.unix_rpc import CallError
from raydata_stats.engine.calls import Outcome, Task
from raydata_stats.engine.chunk import Chunk
from raydata_stats.engine.failure import Failure
from raydata_stats.engine.serialization import deserialize, serialize
from raydata_stats.engine.stream import StreamAborted
from raydata_stats.engine.workers import WorkerLost


class ActorWorker:
    def __init__(self, handle: LeasedHandle, label: str) -> None:
        self.lost = False
        self.transport = Transport(handle)
        self._label = label
        self._handoff = 0.0

    def submit(self, task: Task) -> Future[Any]:
        began = time.thread_time()
        future = self.transport.call("work", serialize(Chunk([task.block]), self._label), *task[1:])
        self._handoff += time.thread_time() - began
        return future

    def collect(self, finished: Future[Any]) -> Outcome:
        began = time.thread_time()
        if isinstance(error := finished.exception(), CallError):  # the worker itself is alive
            raise StreamAborted(failure=Failure(error, self._label))
        if finished.exception() is not None:
            self.lost = True
            raise WorkerLost
        if isinstance(answer := finished.result(), StreamAborted):
            raise answer
        serialized, outcome = answer
        results, handoff, self._handoff = deserialize(serialized), self._handoff, 0.0
        return outcome._replace(results=results, handoff=handoff + time.thread_time() - began)


class ActorWorkerPool:
    """It serves every pass of its stage. The consumer's process adds its workers, and replaces the dead."""

    def __init__(self, label: str) -> None:
        self.size = 0
        self._label = label
        self._workers: list[ActorWorker] = []

    def add(self, handles: Sequence[LeasedHandle], size: int) -> None:
        self._workers = self._alive() + [ActorWorker(handle, self._label) for handle in handles]
        self.size = size

    def _alive(self) -> list[ActorWorker]:
        return [worker for worker in self._workers if not worker.lost]

    def workers(self) -> Sequence[ActorWorker]:
        return self._alive()[: self.size]

    def end_pass(self) -> None:
        """A pass has ended, and the workers stay."""

    def close(self) -> None:
        for worker in self._workers:
            worker.transport.close()
