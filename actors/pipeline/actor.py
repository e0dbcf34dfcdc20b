"""The one kind of actor that pipelines run on. Each lease gives an actor a job, and actors are reused."""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from typing import Any

import ray

from raydata_stats.actors.cluster.machines import machine_name
from raydata_stats.actors.pipeline.jobs import Replies
from raydata_stats.actors.shipping.array_files import release_mappings
from raydata_stats.actors.shipping.plan_serialization import DriverEnvironment, forget_script_values
from raydata_stats.actors.transport.edge import PullReply
from raydata_stats.actors.transport.leased_handle import LeasedHandle
from raydata_stats.actors.transport.memory_maps import keep_freed_memory
from raydata_stats.actors.transport.references import Reference
from raydata_stats.actors.transport.routes import Transport, socket_scope
from raydata_stats.actors.transport.slabs import wait_for_forwarded
from raydata_stats.actors.transport.unix_rpc import Endpoint, Server
from raydata_stats.engine.data.chunk import Position
from raydata_stats.engine.data.dataset_storage import DatasetStorage
from raydata_stats.engine.data.failure import Failure
from raydata_stats.engine.epoch import EpochContext
from raydata_stats.engine.global_rng import begin_job, hold_built
from raydata_stats.engine.streams.stream import Cancelled, CancelToken, StreamAborted

_OPTIONS: dict[str, Any] = {"concurrency_groups": {"control": 1, "hold": 1}, "enable_task_events": False}
_REFUSED = PullReply(StreamAborted(lost="a stream that is closed"), True)


class _Stream:
    def __init__(self, number: int, token: CancelToken) -> None:
        self.number = number
        self.token = token
        self.replies: Replies | None = None
        self.index = -1
        self.reply = _REFUSED
        self.held_back: dict[int, Sequence[Reference]] = {}
        """By a reply's index, the references that the receiver has yet to ask for."""
        self.thread = threading.get_ident()

    def close(self) -> None:
        self.token.cancel()
        replies, self.replies = self.replies, None
        if replies is not None:
            replies.close()


@ray.remote(**_OPTIONS)
class PipelineActor:
    """`load`, `pull` and `work` run one at a time. Other calls are answered even while a job is stuck."""

    def __init__(self, variables: dict[str, str]) -> None:
        """`variables` hold for every job, whatever the script's variables are."""
        self._variables = variables
        self._job: Any = None
        self._lease = self._stopped = self._cancelled = 0
        self._stream = _Stream(0, CancelToken())
        self._storages: dict[str, DatasetStorage] = {}
        self._endpoint = Endpoint()
        self._socket_thread = 0
        self._busy = threading.Lock()
        self._changed = threading.Condition()
        keep_freed_memory()

    def __repr__(self) -> str:
        """Ray puts this text before the lines that users print."""
        return "raydata_stats"

    def listen(self, lease: int, endpoint: Endpoint) -> None:
        """From now on, also takes calls through a Unix socket."""
        self._endpoint = endpoint
        with suppress(OSError):  # callers then go through Ray
            Server(endpoint, socket_scope(), self._dispatch)

    def _dispatch(self, method: str, *arguments: Any) -> Any:
        self._socket_thread = threading.get_ident()
        try:
            result = getattr(self, method)(*arguments)
            if isinstance(result, PullReply) and result.references:
                self._stream.held_back[self._stream.index] = result.references
                return result._replace(references=None)
            return result
        except SystemExit:  # a function's `sys.exit()` ends the actor, as in a Ray call
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def load(
        self, lease: int, environment: DriverEnvironment, make: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Returns None, or a `Failure` if the job cannot be made here."""
        with self._busy:
            try:
                environment.adopt()
                os.environ.update(self._variables)
                begin_job()
                job = make(*arguments)
            except Exception as error:
                return Failure(error, "")
            for storage in filter(None, job.storages):
                self._storages[storage.id] = storage
                hold_built(storage)
            with self._changed:
                if self._stopped < lease:
                    self._job, self._lease, self._cancelled = job, lease, 0
        return None

    def pull(
        self, lease: int, number: int, index: int, start: tuple[EpochContext, Position] | None = None
    ) -> PullReply:
        """Chunk `index` of stream `number`. Asked for again, the last reply is repeated."""
        with self._busy:
            if not self._holds(lease):
                return _REFUSED
            if start is not None and number > self._stream.number:
                self._stream.close()
                self._stream = _Stream(number, CancelToken(self._job.token))
            stream = self._stream
            if number != stream.number or number <= self._cancelled:
                return _REFUSED
            if index == stream.index + 1 and not (index and stream.reply.last):
                stream.index, reply = index, self._attempt(self._next, stream, start)
                stream.reply = PullReply(reply, True) if isinstance(reply, StreamAborted) else reply
                if isinstance(stream.reply.content, StreamAborted):
                    self._attempt(stream.close)  # on the thread that ran the stream's stages
            return stream.reply if index == stream.index else _REFUSED

    def _next(self, stream: _Stream, start: tuple[EpochContext, Position]) -> PullReply:
        stream.replies = stream.replies or self._job.open(*start, stream.token)
        return stream.replies.next()

    def close_stream(self, lease: int) -> None:
        with self._busy:
            self._stream.close()

    def _close_on_its_thread(self, lease: int) -> None:
        """Closes the stream on its own thread: a generator may hold a thread-bound sqlite connection."""
        with self._busy:
            stream = self._stream
        if stream.replies is not None and not stream.reply.last:
            kind = "socket" if stream.thread == self._socket_thread else "ray"
            itself = LeasedHandle(ray.get_runtime_context().current_actor, lease, self._endpoint, kind)
            with closing(Transport(itself)) as transport:
                transport.call("close_stream").result()

    def work(self, lease: int, *task: Any) -> Any:
        with self._busy:
            return self._attempt(self._job.work, *task) if self._holds(lease) else _REFUSED.content

    @ray.method(num_returns=2)
    def work_by_reference(self, lease: int, *task: Any) -> tuple[Any, Any]:
        """What `work` returns, and then the results' large blocks, which the caller does not fetch."""
        with self._busy:
            done: Any = (
                self._attempt(self._job.work_by_reference, *task) if self._holds(lease) else _REFUSED.content
            )
            return (done, None) if isinstance(done, StreamAborted) else done

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Cancelled:
            return _REFUSED.content
        except StreamAborted as aborted:  # made anew, since a traceback would keep chunks alive
            return StreamAborted(aborted.lost, aborted.failure)
        except Exception as error:
            return StreamAborted(failure=Failure(error, self._job.label))

    def _holds(self, lease: int) -> bool:
        return self._stopped < lease == self._lease

    @ray.method(concurrency_group="control")
    def machine(self, lease: int) -> str:
        return machine_name()

    @ray.method(concurrency_group="control")
    def references(self, lease: int, number: int, index: int) -> Sequence[Reference]:
        """The references of a reply that went through the socket. Empty once its stream has been replaced."""
        stream = self._stream
        return stream.held_back.pop(index, ()) if self._holds(lease) and stream.number == number else ()

    @ray.method(concurrency_group="control")
    def cancel(self, lease: int, number: int) -> None:
        if self._holds(lease):
            self._cancelled = max(self._cancelled, number)
            if (stream := self._stream).number <= number:
                stream.token.cancel()

    @ray.method(concurrency_group="control")
    def read(self, lease: int) -> bytes | None:
        return self._telemetry(lease)

    def _telemetry(self, lease: int) -> bytes | None:
        """A pickled `ActorTelemetry`. Ray would take a millisecond longer to pickle the object."""
        return pickle.dumps(self._job.read()) if self._holds(lease) else None

    @ray.method(concurrency_group="control")
    def tune(self, lease: int, *changes: Any) -> None:
        if self._holds(lease):
            self._job.tune(*changes)

    @ray.method(concurrency_group="control")
    def sample(self, lease: int) -> None:
        if self._holds(lease):
            self._job.sample()

    @ray.method(concurrency_group="control")
    def stop(self, lease: int, read: bool) -> bytes | None:
        """Ends a lease. With `read`, returns the job's last telemetry."""
        with self._changed:
            telemetry = self._telemetry(lease) if read else None
            if self._holds(lease):
                self._job.token.cancel()
            self._stopped = max(self._stopped, lease)
            self._changed.notify_all()
        return telemetry

    @ray.method(concurrency_group="control")
    def retain(self, lease: int, storages: Collection[str]) -> None:
        """Lets go of caches and built functions whose datasets are gone."""
        if lease == self._stopped >= self._lease:
            self._storages = {
                identity: storage for identity, storage in self._storages.items() if identity in storages
            }
            release_mappings()

    @ray.method(concurrency_group="hold")
    def hold(self, lease: int) -> bool:
        """Returns once the lease has ended, with whether the actor is fit for another lease.

        This call's failure is how the owner hears at once of the actor's death.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._stopped >= lease)
        self._close_on_its_thread(lease)
        with self._busy:
            self._stream.close()
            self._stream = _Stream(0, CancelToken())
        wait_for_forwarded()
        with self._busy:
            job, self._job = self._job, None
            sys.stdout.flush()
            fit = job is None or bool(job.close())
            del job
            forget_script_values()
            release_mappings()
            return fit
