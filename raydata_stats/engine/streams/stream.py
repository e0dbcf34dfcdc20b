"""Streams of chunks: what opens them, and what ends them early."""

from typing import Protocol

from raydata_stats.engine.data.chunk import Chunk
from raydata_stats.engine.data.failure import Failure

POLL_SECONDS = 0.1
"""The longest that any wait goes without looking whether it was cancelled."""


class StreamAborted(Exception):
    """The stream cannot go on: the process named `lost` died, or `failure` broke a stage for good."""

    def __init__(self, lost: str = "", failure: Failure | None = None) -> None:
        super().__init__(lost, failure)
        self.lost = lost
        self.failure = failure


class Cancelled(Exception):
    """Nobody wants this stream any more."""


class CancelToken:
    """Cancels the work of a stream and of every stream opened for it."""

    def __init__(self, parent: "CancelToken | None" = None) -> None:
        self._cancelled: list[bool] = []  # a flag that child tokens share, set by filling the list
        self._flags: tuple[list[bool], ...] = (self._cancelled, *(parent._flags if parent else ()))

    def cancel(self) -> None:
        self._cancelled[:] = [True]

    def check(self) -> None:
        if any(self._flags):
            raise Cancelled


class Stream(Protocol):
    def pull(self, wait: bool) -> Chunk:
        """The next chunk, which may be empty. Only with `wait` does the call wait for a thread or process."""

    def close(self) -> None: ...
