"""The worker actors of a parallel map, as its stage sees them."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from raydata_stats.actors.post import Line, Post
from raydata_stats.actors.unix_rpc import CallError
from raydata_stats.engine.calls import Outcome, Task
from raydata_stats.engine.chunk import Chunk, Failure, Halt
from raydata_stats.engine.crew import WorkerLost
from raydata_stats.engine.wire import pack, unpack


class ActorWorker:
    def __init__(self, post: Post, label: str) -> None:
        self.lost = False
        self.line = Line(post)
        self._label = label
        self._handoff = 0.0

    def submit(self, task: Task) -> Future[Any]:
        began = time.thread_time()
        future = self.line.call("work", pack(Chunk([task.block]), self._label), task.first, task.entropy)
        self._handoff += time.thread_time() - began
        return future

    def collect(self, finished: Future[Any]) -> Outcome:
        began = time.thread_time()
        if isinstance(error := finished.exception(), CallError):  # the worker itself is alive
            raise Halt(failure=Failure(error, self._label))
        if finished.exception() is not None:
            self.lost = True
            raise WorkerLost
        if isinstance(answer := finished.result(), Halt):
            raise answer
        parcel, outcome = answer
        results, handoff, self._handoff = unpack(parcel), self._handoff, 0.0
        return outcome._replace(results=results, handoff=handoff + time.thread_time() - began)


class ActorCrew:
    """It serves every pass of its stage. The consumer's process hires its workers, and replaces the dead."""

    def __init__(self, label: str) -> None:
        self.size = 0
        self._label = label
        self._workers: list[ActorWorker] = []

    def hire(self, posts: Sequence[Post], size: int) -> None:
        self._workers = self._alive() + [ActorWorker(post, self._label) for post in posts]
        self.size = size

    def _alive(self) -> list[ActorWorker]:
        return [worker for worker in self._workers if not worker.lost]

    def workers(self) -> Sequence[ActorWorker]:
        return self._alive()[: self.size]

    def close(self) -> None:
        """A pass has ended, and the workers stay."""

    def dismiss(self) -> None:
        for worker in self._workers:
            worker.line.close()
