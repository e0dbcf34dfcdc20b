"""Pickling elements and errors, which may be instances of a script's own classes.

Only private names give cloudpickle's id for such a class. They are looked up when one is met, not on import.
"""

import functools
import io
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """Loading a plain cloudpickle would overwrite the receiver's own class, methods and attributes alike."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            return known_class, _by_value(value)
        return reduced


@functools.lru_cache(maxsize=64)
def _by_value(kind: type) -> tuple[str, bytes]:
    return cloudpickle.cloudpickle._get_or_create_tracker_id(kind), cloudpickle.dumps(kind)


def known_class(identity: str, pickled: bytes) -> Any:
    """Cache files name this function, so it must stay here."""
    known = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(identity)
    return cloudpickle.loads(pickled) if known is None else known


class Deferred:
    """Becomes `function(*arguments)` when unpickled."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file, protocol=4).dump(value)  # 5 would keep an array read-only
    return file.getvalue()
