"""The source of a reader that has several files open at once."""

from dataclasses import dataclass
from typing import Any

from raydata_stats.engine.context import Context
from raydata_stats.engine.data.blocks import Objects
from raydata_stats.engine.operator import StageLoop
from raydata_stats.options import UNKNOWN_CARDINALITY
from raydata_stats.sources.files import Files
from raydata_stats.sources.memory import FileNames
from raydata_stats.stats.run_length import counting


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FilesToRead(FileNames):
    """The paths that `files` would read one after another. Where it would read parts, pairs of both."""

    files: Files

    @property
    def identity(self) -> str:
        return super().identity + self.files.shuffling

    @property
    def unseeded(self) -> bool:
        return self.files.unseeded

    @property
    def reshuffles(self) -> bool:
        return self.files.reshuffles

    def cardinality(self) -> int:
        return UNKNOWN_CARDINALITY if self.files.dealing else self.length

    def run(self, context: Context, saved: Any) -> StageLoop:
        paths, parts = self.files.to_read(context, saved)
        if parts is None:
            yield from super().run(context, saved)
            return
        done, progress = saved or 0, context.progress()
        context.saves(lambda: done)
        while some := parts[done : done + context.room]:
            entries = context.emit(Objects([(paths[part.unit], part) for part in some]))
            entries.read_up_to(progress, counting(done + 1, len(some)))
            done += len(some)
            yield
