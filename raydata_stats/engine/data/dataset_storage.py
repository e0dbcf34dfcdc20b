"""Storage that lasts as long as the `Dataset` that owns it: a complete cache, or built functions."""

import uuid
import weakref
from typing import Any

_STORAGES: "weakref.WeakValueDictionary[str, DatasetStorage]" = weakref.WeakValueDictionary()


class DatasetStorage:
    """Pickles without its contents. In each process, all copies of a storage are the same object."""

    def __init__(self, identity: str = "") -> None:
        self.id = identity or uuid.uuid4().hex
        self.contents: list[Any] = []
        self.fact: str | None = None
        self._parts: dict[str, DatasetStorage] = {}
        _STORAGES[self.id] = self

    def part(self, name: str) -> "DatasetStorage":
        """A second storage, which lasts as long as this storage."""
        return self._parts.setdefault(name, _find(self.id + name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.id,)


def _find(identity: str) -> DatasetStorage:
    return _STORAGES.get(identity) or DatasetStorage(identity)
