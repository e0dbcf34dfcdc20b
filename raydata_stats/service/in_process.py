"""An aggregator in the script's own process. Another process that gets the handle has its own aggregator."""

import json
import multiprocessing.util
import os
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from raydata_stats import errors, exit_hooks, ranks
from raydata_stats.aggregation import state_folder
from raydata_stats.aggregation.encoded_snapshot import EncodedSnapshot
from raydata_stats.aggregation.protocol import PROTOCOL_VERSION, Reply, Report
from raydata_stats.aggregation.state import AggregatorState
from raydata_stats.locations import shown
from raydata_stats.service.client import IN_PROCESS, AggregatorClient, Answer, PendingAnswer, client_at
from raydata_stats.service.server import Server

_lasting: dict[str, "Client"] = {}
"""By address, the aggregators that have a name or write files, and so last as long as the process."""


class _FolderServer(Server):
    """Saves this process's part, and reads what every process has saved in the folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        super().__init__(state_folder.new_file(folder))

    def _read(
        self, tag: str | None = None, rank: int | None = None, telemetry: bool = True
    ) -> EncodedSnapshot:
        merged = state_folder.merged(self._folder, without=self._path) or AggregatorState()
        with self._lock:
            merged.absorb(self._state)
        encoded = merged.read(tag, rank, telemetry)
        encoded.gaps += list(self._failures.values())
        return encoded

    def _do_reset(self, tag: str | None) -> None:
        super()._do_reset(tag)
        state_folder.reset(self._folder, tag, without=self._path)

    def _do_delete(self) -> None:
        super()._do_delete()
        state_folder.reset(self._folder, None)


class Client(AggregatorClient):
    def __init__(self, address: str) -> None:
        self._creator, _, name, self.path, self._is_folder = json.loads(address.removeprefix(IN_PROCESS))
        super().__init__(address, name)
        self._server: Server | None = None
        self._pid = 0
        self._deleted = False
        self._lock = threading.RLock()

    def submit(self, operation: str, *arguments: Any, reports: Sequence[Report] = ()) -> PendingAnswer:
        call: PendingAnswer = Future()
        try:
            if self._deleted:
                raise errors.NotFoundError(f"{self.title} is gone: it was deleted")
            server = self._own_server()
            call.set_result(
                server.call(PROTOCOL_VERSION, [each.to_plain() for each in reports], operation, *arguments)
            )
            if operation == "set_writer":
                self._keep(server)
        except Exception as error:
            call = Future()
            call.set_exception(error)
        return call

    def answer(self, call: PendingAnswer, timeout: float) -> Answer:
        try:
            return self._opened(Reply.from_plain(call.result()))
        except errors.Error:
            raise
        except Exception as error:
            raise errors.FailedPreconditionError(f"{self.title} failed: {error}") from error

    def delete(self) -> None:
        self.submit("delete")
        self.close()

    def close(self) -> None:
        """Ends the aggregator, and leaves its files."""
        if self._server is not None:
            self._server.stop_writing()
        self._deleted, self.has_storage = True, False
        _lasting.pop(self.address, None)

    def _own_server(self) -> Server:
        with self._lock:
            if self._server is None or self._pid != os.getpid():
                is_creator = self._creator == os.getpid()
                if not self._is_folder and not is_creator:
                    self.warn(
                        f"{self.title} is in another process, so what this one records stays here. To merge "
                        "them, give it a folder as its path.",
                        topic="process",
                    )
                self._server = (
                    _FolderServer(self.path) if self._is_folder else Server(self.path if is_creator else None)
                )
                self._pid = os.getpid()
                if self.path is not None:
                    self._keep(self._server)
            return self._server

    def _keep(self, server: Server) -> None:
        self.has_storage, _lasting[self.address] = True, self
        server.keep_writing()
        if multiprocessing.parent_process() is not None:  # a forked process runs no exit hook of Python's
            multiprocessing.util.Finalize(None, exit_hooks.run, exitpriority=1)

    def after_fork(self) -> None:
        self._lock, self.has_storage = threading.RLock(), False


def find_or_create(name: str | None, path: str | None) -> Client:
    for known in list(_lasting.values()):
        if name is not None and known.name == name:
            if path not in (None, known.path):
                raise errors.FailedPreconditionError(
                    f"{known.title} exists already, with path={known.path and shown(known.path)!r} and not "
                    f"{shown(str(path))!r}. Leave the path out, use another name, or delete it first."
                )
            return known
        if path is not None and known.path == path:  # the new aggregator starts from all that the old one has
            known.submit("flush", None)
    is_folder = path is not None and state_folder.is_folder(path)
    client: Client = client_at(
        IN_PROCESS + json.dumps([os.getpid(), uuid.uuid4().hex, name, path, is_folder])
    )
    try:
        client.answer(client.submit("describe"), 0)
    except errors.Error:
        client.close()
        raise
    if name is not None:
        _lasting[client.address] = client
    if path is not None and not is_folder and ranks.one_of_several():
        client.warn(f"Each rank will overwrite {shown(path)}. Give a folder as the path.", "ranks")
    return client


def _after_fork() -> None:
    for client in _lasting.values():
        client.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
