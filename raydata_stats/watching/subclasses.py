"""Wrapping methods of a library's class, and those of every subclass that overrides them."""

import functools
from collections.abc import Callable
from typing import Any

Wrapper = Callable[[Any], Callable[..., Any]]
"""Takes a class's own method, and gives the one that takes its place."""


def wrap_methods(base: Any, wrappers: dict[str, Wrapper]) -> None:
    """Wraps in later subclasses too, since some subclasses never call the method that they override."""
    own_init_subclass = vars(base).get("__init_subclass__")

    def init_subclass(kind: Any, **arguments: Any) -> None:
        if own_init_subclass is None:
            super(base, kind).__init_subclass__(**arguments)
        else:
            own_init_subclass.__func__(kind, **arguments)
        wrap(kind)

    def wrap(kind: Any) -> None:
        for name, wrapper in () if "_is_watched" in vars(kind) else wrappers.items():
            if (own := vars(kind).get(name)) and not hasattr(own, "_is_watched"):
                wrapped: Any = functools.wraps(own)(wrapper(own))
                wrapped._is_watched = True
                setattr(kind, name, wrapped)
        for subclass in type.__subclasses__(kind):
            wrap(subclass)

    base.__init_subclass__ = classmethod(init_subclass)
    wrap(base)
