"""A bounded record of single waits and tasks: the start of a run, its end, and its worst stalls."""

import base64
import json
import zlib
from typing import NamedTuple, Self

Task = tuple[float, float, int]
"""A piece of a stage's work: its start in seconds since 1970, its seconds, and a number for its worker."""

NO_WORKER = 0
"""In place of a worker's id, for the work of a stage's own thread."""


class Wait(NamedTuple):
    number: int
    """The wait's place among all of the loader's waits. A gap in the numbers means waits were left out."""
    start: float
    stop: float
    what: str
    """`batch`, `iter`, `end` or `error`."""


class Spans(NamedTuple):
    """Times are in seconds since 1970."""

    waits: list[Wait]
    stalls: list[int]
    """The numbers of the longest waits after start-up, the longest first."""
    tasks: dict[str, list[Task]]
    """By the stage's name."""

    def to_text(self) -> str:
        """In whole microseconds from the first wait, which takes a fifth of the room."""
        zero = self.waits[0].start if self.waits else 0.0
        waits = [
            (n, round((start - zero) * 1e6), round((stop - start) * 1e6), what)
            for n, start, stop, what in self.waits
        ]
        tasks = {
            name: [
                (round((start - zero) * 1e6), round(seconds * 1e6), worker) for start, seconds, worker in own
            ]
            for name, own in self.tasks.items()
        }
        plain = json.dumps([zero, waits, self.stalls, tasks], separators=(",", ":"))
        return base64.b64encode(zlib.compress(plain.encode(), 1)).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        zero, waits, stalls, tasks = (
            json.loads(zlib.decompress(base64.b64decode(text))) if text else (0, [], [], {})
        )
        return cls(
            [
                Wait(n, zero + start / 1e6, zero + (start + length) / 1e6, what)
                for n, start, length, what in waits
            ],
            stalls,
            {
                name: [(zero + start / 1e6, length / 1e6, worker) for start, length, worker in own]
                for name, own in tasks.items()
            },
        )
