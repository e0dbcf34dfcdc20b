"""What reporters and an aggregator tell each other.

A detached aggregator keeps running the code that created it, so these cross as plain tuples, beside a
version. Totals and telemetry are JSON text, which the aggregator leaves undecoded until someone reads.
"""

import json
from typing import Any, NamedTuple

PROTOCOL_VERSION = 1

ReportPart = tuple[int, int, str]
"""The last sequence number that it covers, when it arrived (0 if unknown), and `MergeableTotals` as text."""


class Report(NamedTuple):
    """All that one reporter has recorded, so that a lost or repeated report does no harm.

    The totals come in parts: one for all that is acknowledged, and one for each report since. A reset
    falls between two reports, and so between two parts, which keeps even a histogram's `min` exact.
    """

    reporter: str
    sequence: int
    tag: str
    rank: int | None
    parts: list[ReportPart]
    delivered: int = 0
    run: str | None = None
    began: int = 0
    """From the last receipt, so that runs keep their order when the aggregator restarts."""
    final: bool = False


class Receipt(NamedTuple):
    sequence: int
    floor: int
    """Parts up to this sequence number no longer count, and the reporter forgets them."""
    stamps: dict[int, int]
    """When each part arrived."""
    began: int
    refused: int = 0
    """How many of a final report's series were past the limit."""


def to_text(plain: Any) -> str:
    return json.dumps(plain, separators=(",", ":"), default=lambda numpy_scalar: numpy_scalar.item())
