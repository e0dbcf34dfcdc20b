"""Taking many elements from several inputs at once, in a given order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata_stats.engine.context import Context
from raydata_stats.engine.input import Input

WORTH_WEAVING = 16
"""Fewer ready elements than this are quicker taken one by one."""


def weave(context: Context, sources: Sequence[Input | None], picks: np.ndarray) -> int:
    """Outputs an element of `sources[pick]` for each pick, while they are ready. Returns how many."""
    places = [np.flatnonzero(picks == index) for index in range(len(sources))]
    count = len(picks)
    for source, at in zip(sources, places, strict=True):
        ready = source.available if source else 0
        if len(at) > ready:
            count = min(count, int(at[ready]))
    woven = np.empty(count, object)
    for source, at in zip(sources, places, strict=True):
        at = at[at < count]
        if source and len(at):
            elements: Any = source.read(len(at))
            woven[at] = np.fromiter(elements, object, len(at))
            source.use(len(at), at)
    context.emit(woven.tolist())
    return count
