"""What the command line tells each part."""

from typing import NamedTuple


class Settings(NamedTuple):
    placement: str
    rounds: int
    scale: float
    workloads: tuple[str, ...]
    """Empty for all that the part has."""

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    def chosen(self, *names: str) -> list[str]:
        return [name for name in names if name in (self.workloads or names)]
