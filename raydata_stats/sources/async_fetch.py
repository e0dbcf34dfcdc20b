"""Looking up the items of a source whose `__getitem__` is `async`."""

import copy
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from raydata_stats.sources.indexed import Fetch


class AsyncFetch(Fetch):
    """A source that is an async context manager is copied for each pass, and entered for its length."""

    def for_thread(self) -> Self:
        return self

    async def __call__(self, index: int) -> Any:
        return await self.source[index]

    async def __aenter__(self) -> None:
        if isinstance(self.source, AbstractAsyncContextManager):
            self.source = copy.copy(self.source)
            await self.source.__aenter__()

    async def __aexit__(self, *error: Any) -> None:
        if isinstance(self.source, AbstractAsyncContextManager):
            await self.source.__aexit__(*error)
