"""What a pull returns: items, their ledger, and the snapshots from which they can be made again."""

import pickle
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from raydata_stats.engine.blocks import Block, Objects
from raydata_stats.engine.pickling import dumps
from raydata_stats.errors import OutOfRangeError
from raydata_stats.stats.ledger import Ledger

CHUNK_SECONDS = 0.05
CHUNK_BYTES = 4 << 20
CHUNK_ELEMENTS = 65_536
INNER_CHUNK_ELEMENTS = 8192
"""For Python objects that stay in their process, which are quicker while they fit the processor's cache."""
POLL_SECONDS = 0.1
"""The longest that any wait goes without looking whether it was cancelled."""


class End:
    """The last item of a stream."""

    def __len__(self) -> int:
        return 1

    def __reduce__(self) -> str:
        return "END"


END = End()


class Failure:
    """An item that stands where an element could not be made."""

    def __init__(self, error: Exception, stage: str) -> None:
        if isinstance(error, StopIteration | OutOfRangeError):  # the consumer would take it for the end
            cause, error = error, RuntimeError(f"{stage} raised {error!r}")
            error.__cause__ = cause
        self.error = error
        self.stage = stage
        self.trace = ""

    def __len__(self) -> int:
        return 1

    def exception(self) -> Exception:
        """Gives up the error, with a note that names its stage and where in another process it was raised.

        Once raised it refers to the consumer's frames, and keeping it would keep the iterator alive.
        """
        note = f"Raised in stage {self.stage}" + (f":\n{self.trace}" if self.trace else ".")
        error, self.error = self.error, Exception()
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error

    def __getstate__(self) -> tuple[list[bytes], str, str, str]:
        error = self.error
        forms = []
        for form in (
            error,
            _Rebuilt(type(error), error.args, vars(error)),
            _Rebuilt(type(error), (str(error),), {}),
        ):
            try:
                pickled = dumps(form)
                if form is not error or str(pickle.loads(pickled)) == str(error):
                    forms.append(pickled)
            except Exception:  # the next form asks less of the error
                continue
        trace = self.trace or (
            "".join(traceback.format_exception(error)).rstrip()
            if error.__traceback__ or error.__cause__
            else ""
        )
        return forms, repr(error), self.stage, trace

    def __setstate__(self, state: tuple[list[bytes], str, str, str]) -> None:
        forms, text, self.stage, self.trace = state
        self.error = RuntimeError(text)
        for form in forms:
            try:
                self.error = pickle.loads(form)
                return
            except Exception:  # its class may not exist in this process
                continue


class _Rebuilt:
    """Pickles an exception without calling its constructor, which often takes other arguments than `args`."""

    def __init__(self, kind: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self.parts = (kind, args, attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self.parts


def _rebuild(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class Halt(Exception):
    """The stream cannot go on: the process named `lost` died, or `failure` broke a stage for good."""

    def __init__(self, lost: str = "", failure: Failure | None = None) -> None:
        super().__init__(lost, failure)
        self.lost = lost
        self.failure = failure


class Cancelled(Exception):
    """Nobody wants this stream any more."""


class Token:
    """Cancels the work of a stream and of every stream opened for it."""

    def __init__(self, parent: "Token | None" = None) -> None:
        self._parent = parent
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled
        if self._parent is not None:
            self._parent.check()


class Opening(NamedTuple):
    """What opening a stream passes upstream. With the plan, it fixes every element."""

    seed: int
    """Drawn once per run, for stages that have none."""
    path: tuple[int, ...]
    """The epoch, then the pass of each `repeat` and the element of each `flat_map` on the way."""
    facts: Mapping[str, str]
    """What is known of steps, by their id: which caches are complete, for one."""


class Position(NamedTuple):
    """A place in a stream. To get there, restore the stage from `snapshot` and drop its next `skip` items.

    A stage took a snapshot after item 100 and has made 200 by now. If its taker has used 130 of them:

        Position(used=130, snapshot=<the one after item 100>, skip=30, ended=False)
    """

    used: int
    snapshot: Any
    """None is the stage's start."""
    skip: int
    ended: bool


START = Position(0, None, 0, False)

Part = Block | Failure | End
"""Consecutive items: a block of elements, one failure, or the end."""


@dataclass(slots=True)
class Chunk:
    parts: list[Part] = field(default_factory=list)
    ledger: Ledger = field(default_factory=lambda: Ledger.blank(0))
    before: Any = None
    """A snapshot of the stage, `skipped` items before the first here."""
    skipped: int = 0
    after: Any = None
    """A snapshot after the last item, unless the stage then held entries for the next."""
    ends: bool = False

    def __len__(self) -> int:
        return self.ledger.items

    def position(self, in_stream: int, in_chunk: int) -> Position:
        """The position once `in_chunk` (at least 1) of these items are used, and `in_stream` in all.

        A snapshot does not store the ledger. So if a filter had dropped elements just before `after` and
        was holding their entries for its next output, resuming from there would lose them. `after` is then
        None, and the position starts from `before`, which makes those entries again.
        """
        if in_chunk == self.ledger.items:
            if self.ends:
                return Position(in_stream, None, 0, True)
            if self.after is not None:
                return Position(in_stream, self.after, 0, False)
        return Position(in_stream, self.before, self.skipped + in_chunk, False)


def sliced(parts: Iterable[Part], start: int, stop: int) -> list[Part]:
    """The items from `start` up to `stop`."""
    kept = []
    for part in parts:
        first, last = max(start, 0), min(stop, len(part))
        if first < last:
            kept.append(part.slice(first, last) if isinstance(part, Block) else part)
        start, stop = start - len(part), stop - len(part)
    return kept


def as_items(parts: Iterable[Part]) -> tuple[list[Any], list[int]]:
    """Every item on its own, and the indices of those that are not elements."""
    items, breaks = list[Any](), list[int]()
    for part in parts:
        if isinstance(part, Block):
            items += part.rows()
        else:
            breaks.append(len(items))
            items.append(part)
    return items, breaks


def as_parts(items: list[Any], breaks: Iterable[int]) -> list[Part]:
    """The reverse of `as_items`."""
    parts, start = list[Part](), 0
    for index in breaks:
        if start < index:
            parts.append(Objects(items[start:index]))
        parts.append(items[index])
        start = index + 1
    if start < len(items):
        parts.append(Objects(items[start:] if start else items))
    return parts


class Stream(Protocol):
    def pull(self, wait: bool) -> Chunk:
        """The next chunk, which may be empty. Only with `wait` does it wait for a thread or process."""

    def close(self) -> None: ...
