"""A length that takes reading to find."""

from collections.abc import Callable, Sequence


class LazyLength:
    """The records of some files, counted a file at a time and only when asked, and then remembered."""

    def __init__(self, paths: Sequence[str], count: Callable[[str], int], stride: tuple[int, int]) -> None:
        """Of all the records, each `stride[0]`-th from the `stride[1]`-th is an element."""
        self._paths, self._count, self._stride = paths, count, stride
        self._counted = (0, 0)  # files and their records, replaced together since threads share the pair

    @classmethod
    def known(cls, records: int, stride: tuple[int, int]) -> "LazyLength":
        length = cls((), len, stride)
        length._counted = 0, records
        return length

    @property
    def is_known(self) -> bool:
        return self._counted[0] == len(self._paths)

    def count_next(self) -> None:
        files, records = self._counted
        if files < len(self._paths):
            self._counted = files + 1, records + self._count(self._paths[files])

    def assuming(self, rest: int) -> int:
        """The length, if the files that have not been counted hold `rest` records."""
        files, records = self._counted
        return len(
            range(self._stride[1], records + (rest if files < len(self._paths) else 0), self._stride[0])
        )
