"""Storage that lasts as long as the `Dataset` that owns it: a complete cache, or built functions."""

import uuid
import weakref
from typing import Any

_KEEPS: "weakref.WeakValueDictionary[str, Keep]" = weakref.WeakValueDictionary()


class Keep:
    """Pickles without its contents. In each process, all copies of one `Keep` are the same object."""

    def __init__(self, identity: str = "") -> None:
        self.id = identity or uuid.uuid4().hex
        self.contents: list[Any] = []
        self.fact: str | None = None
        _KEEPS[self.id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.id,)


def _find(identity: str) -> Keep:
    return _KEEPS.get(identity) or Keep(identity)
