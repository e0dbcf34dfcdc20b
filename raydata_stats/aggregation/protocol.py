"""What reporters and an aggregator tell each other.

A detached aggregator keeps running the code that created it, so these cross as plain tuples, beside a
version. Totals and telemetry are JSON text, which the aggregator leaves undecoded until someone reads.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

PROTOCOL_VERSION = 2


class ReportPart(NamedTuple):
    """What a reporter recorded between two of its reports."""

    sequence: int
    """The sequence number of the last report that this part covers."""
    stamp: int
    """When the part first reached the aggregator, in µs by the aggregator's clock. 0 if not known yet."""
    totals: str
    """`MergeableTotals` as text."""


class Report(NamedTuple):
    """All that one reporter has recorded, so that a lost or repeated report does no harm.

    The totals come in parts: one for all that is acknowledged, and one for each report since. A reset
    falls between two reports, and so between two parts, which keeps even a histogram's `min` exact.
    """

    reporter: str
    sequence: int
    """1 for the reporter's first report, 2 for the next, and so on."""
    tag: str
    rank: int | None
    parts: list[ReportPart]
    delivered: int = 0
    run: str | None = None
    """A list of `RunStats` as text: the loaders of this process under the tag and rank."""
    began: int = 0
    """From the last receipt, so that runs keep their order when the aggregator restarts."""
    final: bool = False

    def to_plain(self) -> tuple[Any, ...]:
        return tuple(self._replace(parts=[tuple(part) for part in self.parts]))  # type: ignore[misc]


class Receipt(NamedTuple):
    sequence: int
    floor: int
    """Parts up to this sequence number no longer count, and the reporter forgets them."""
    stamps: dict[int, int]
    """Each part's stamp, by its sequence number."""
    began: int
    """When the reporter's first report arrived."""
    refused: int = 0
    """How many of a final report's statistics were past the limit."""


class Reply(NamedTuple):
    """What the actor returns from any call. To a caller with another protocol it gives only its version."""

    version: int
    incarnation: str = ""
    """A random id, which is new after each restart."""
    failures: Sequence[str] = ()
    """A sentence for each thing that it is failing to read or write."""
    receipts: Sequence[tuple[Any, ...]] = ()
    result: Any = None
    error: tuple[str, str] | None = None
    """The name of a class in `errors`, and the message."""

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> "Reply":
        version, *rest = plain
        return cls(version, *rest) if version == PROTOCOL_VERSION else cls(version)


def to_text(plain: Any) -> str:
    return json.dumps(plain, separators=(",", ":"), default=lambda numpy_scalar: numpy_scalar.item())
