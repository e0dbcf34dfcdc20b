"""A `collate_fn` that carries a watch into each DataLoader which a trainer builds from a watched one."""

from typing import Any


class Marked:
    def __init__(self, function: Any, watch: Any) -> None:
        """`watch` is a `timed_iterator.Watch`, which is only carried here."""
        vars(self).update(__wrapped__=function, _watch=watch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__wrapped__.__class__

    def __call__(self, samples: Any) -> Any:
        return self.__wrapped__(samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unmarked(other)[0])

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """A worker needs only the function."""
        return next, (iter([self.__wrapped__]),)


def unmarked(collate_fn: Any) -> tuple[Any, list[Any]]:
    watches = []
    while isinstance(collate_fn, Marked):
        watches.append(collate_fn._watch)
        collate_fn = collate_fn.__wrapped__
    return collate_fn, watches
