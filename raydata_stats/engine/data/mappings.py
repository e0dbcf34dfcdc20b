"""Making a mapping like another, whatever its class."""

import copy
from collections import UserDict, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any


def rebuilt(original: Any, parts: dict[Any, Any], same_element: bool = False) -> Mapping[Any, Any]:
    """`parts` in the class of `original`, which has the same keys. Failing that, `parts` itself.

    Attributes, such as a tokenizer's offsets, describe one element. So unless the result stands for the
    `same_element`, attributes are copied only where the class cannot be called.
    """
    kind = type(original)
    if kind is dict:
        return parts
    ways: list[Callable[[], Any]] = [lambda: kind(dict(parts)), lambda: kind(**parts)]
    if _copies_well(original):
        first = same_element or isinstance(original, defaultdict)
        ways.insert(0 if first else len(ways), lambda: _filled(copy.copy(original), parts))
    for way in ways:
        with suppress(Exception):  # a class may take any arguments, and refuse these in any way
            made = way()
            if len(made) == len(parts) and all(made[key] is part for key, part in parts.items()):
                return made
    return parts


def _copies_well(mapping: Any) -> bool:
    """Whether `copy.copy` is safe. Other mappings would share items, or keep old items as attributes."""
    if isinstance(mapping, dict):
        return mapping.keys().isdisjoint(getattr(mapping, "__dict__", ()))
    return isinstance(mapping, UserDict)


def _filled(mapping: Any, parts: dict[Any, Any]) -> Any:
    for key, part in parts.items():
        mapping[key] = part
    return mapping
