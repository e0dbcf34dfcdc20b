"""The worker actors of a parallel map, as the map's stage sees them."""

import functools
import pickle
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, cast

from raydata_stats.actors.transport.leased_handle import LeasedHandle
from raydata_stats.actors.transport.references import Reference, Stored, fetched, is_lost, stored_in
from raydata_stats.actors.transport.routes import Transport
from raydata_stats.actors.transport.unix_rpc import CallError
from raydata_stats.engine.calls.caller import Outcome, Task
from raydata_stats.engine.calls.process_workers import WorkerLost
from raydata_stats.engine.data.chunk import Chunk
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.data.serialization import deserialize, serialize
from raydata_stats.engine.streams.stream import StreamAborted

_ANSWER_SECONDS = 0.3


class ActorWorker:
    def __init__(self, handle: LeasedHandle, name: str, label: str, keeps: bool) -> None:
        """With `keeps`, a worker on another machine leaves large results in the object store there."""
        self.lost = False
        self.transport = Transport(handle)
        self._handle = handle
        self._last: Future[Any] | None = None
        self._name, self._label, self._keeps = name, label, keeps
        self._kept: weakref.WeakKeyDictionary[Future[Any], Reference] = weakref.WeakKeyDictionary()
        self._handoff = 0.0

    def submit(self, task: Task) -> Future[Any]:
        began = time.thread_time()
        future = self._last = self._send(task)
        self._handoff += time.thread_time() - began
        return future

    def _send(self, task: Task) -> Future[Any]:
        block = task.block
        given = block.reference if isinstance(block, Stored) else None
        if (given or self._keeps) and self.transport.goes_through_ray:
            arguments = given and given.object_ref, self._keeps, serialize(Chunk([block]), self._label)
            future, kept = self._handle.call_and_leave("work_by_reference", *arguments, *task[1:])
            self._kept[future] = Reference(kept, self._name)
            return future
        if given and isinstance(block, Stored):  # the worker is on this machine, where the elements must come
            block = block.opened(fetched([given])[given.id])
        return self.transport.call("work", serialize(Chunk([block]), self._label), *task[1:])

    def collect(self, finished: Future[Any]) -> Outcome:
        began = time.thread_time()
        if isinstance(error := finished.exception(), CallError):  # the worker itself is alive
            raise StreamAborted(failure=Failure(error, self._label))
        if error is not None and is_lost(error):  # the task's elements, which an earlier map had stored
            raise StreamAborted(lost=self._name)
        if error is not None:
            self.dismiss()  # the worker's process may be alive, with only the socket broken
            raise WorkerLost
        if isinstance(answer := finished.result(), StreamAborted):
            raise answer
        serialized, outcome = answer
        results, handoff, self._handoff = deserialize(serialized), self._handoff, 0.0
        if kept := self._kept.pop(finished, None):
            for block in stored_in(results.parts):
                block.id, block.reference = kept.id, kept
        return outcome._replace(results=results, handoff=handoff + time.thread_time() - began)

    def calls_in_hand(self) -> range | None:
        with suppress(Exception):  # the worker is frozen, dead, or has another job by now
            return cast(range | None, pickle.loads(self._handle.call("read").result(_ANSWER_SECONDS)).calls)
        return None

    @property
    def idle(self) -> bool:
        return self._last is None or self._last.done()

    def dismiss(self) -> None:
        """Ends the worker's lease. The consumer then ends the actor, and replaces it if need be."""
        if not self.lost:
            self.lost = True
            self.transport.close()
            self._handle.call("stop", False)


class ActorWorkerPool:
    """The workers of one stage, for all of its passes. The consumer's process picks the workers."""

    def __init__(self, name: str, label: str, keeps: bool) -> None:
        self._new_worker = functools.partial(ActorWorker, name=name, label=label, keeps=keeps)
        self._serving: dict[str, ActorWorker] = {}  # by the name of their endpoint
        self._leaving: list[ActorWorker] = []
        self._lock = threading.Lock()

    def assign(self, handles: Sequence[LeasedHandle]) -> None:
        """From now on only these workers get tasks. The rest are dismissed once their tasks are done."""
        with self._lock:
            known, self._serving = self._serving, {}
            for handle in handles:
                name = handle.endpoint.name
                self._serving[name] = known.pop(name) if name in known else self._new_worker(handle)
            self._leaving += known.values()

    def workers(self) -> Sequence[ActorWorker]:
        with self._lock:
            for worker in [worker for worker in self._leaving if worker.idle]:
                self._leaving.remove(worker)
                worker.dismiss()
            return [worker for worker in self._serving.values() if not worker.lost]

    def close(self) -> None:
        for worker in [*self._serving.values(), *self._leaving]:
            worker.transport.close()
