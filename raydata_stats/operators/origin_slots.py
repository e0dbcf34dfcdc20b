"""Numbered places for the origins of the elements in a `Slots`."""

import numpy as np

from raydata_stats.stats.origins import Origins, Reading, concatenated, renumbered
from raydata_stats.stats.run_length import RunLength, as_array

_FEW_READINGS = 64


class OriginSlots:
    """Arrays while every element is one whole record. From the first that is not, an `Origins` for each."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._run: Origins | None = None  # what the first places hold, until any is overwritten
        self._codes = np.zeros(0, np.int64)
        self._names: np.ndarray | None = None
        self._indices: dict[Reading, int] = {}
        self._readings: list[Reading] = []
        self._prune_at = _FEW_READINGS
        self._apart: dict[int, Origins | None] | None = None

    def append(self, first: int, origins: Origins | None, count: int) -> None:
        """Consecutive records need no array, so a buffer that takes a whole source costs next to nothing."""
        if origins is not None and (self._run is not None or not first) and _is_one_run(origins):
            joined = concatenated([(self._run, first), (origins, count)]) if first else origins
            if joined is not None and _is_one_run(joined):
                self._run = joined
                return
        self.put(np.arange(first, first + count), origins)

    def put(self, places: np.ndarray, origins: Origins | None) -> None:
        if self._run is not None:
            run, self._run = self._run, None
            self.put(np.arange(run.items), run)
        if not len(places):
            return
        if self._apart is None and (origins is None or not origins.is_one_each or origins.spans is not None):
            held = self.take(np.arange(len(self._codes))) if self._readings else None
            self._apart = dict(enumerate(_one_by_one(held, len(self._codes))))
        if self._apart is not None:
            self._apart.update(zip(places.tolist(), _one_by_one(origins, len(places)), strict=True))
        elif origins is not None:
            self._store(places, origins)

    def take(self, places: np.ndarray) -> Origins | None:
        """What a place gives before anything was put there means nothing."""
        if self._run is not None:
            return self._run.take(places)
        if not len(places) or not (self._readings or self._apart):
            return None
        if self._apart is not None:
            return concatenated([(self._apart.get(place), 1) for place in places.tolist()])
        names = None if self._names is None else self._names.take(places, mode="clip")
        return Origins(self._readings, self._codes.take(places, mode="clip"), names).compacted()

    def _store(self, places: np.ndarray, origins: Origins) -> None:
        if len(self._codes) < self._most and (needed := int(places.max()) + 1) > len(self._codes):
            room = min(2 * needed, self._most) - len(self._codes)
            self._codes = np.pad(self._codes, (0, room))
            self._names = None if self._names is None else np.pad(self._names, (0, room))
        if new := [reading for reading in origins.readings if reading not in self._indices]:
            self._indices.update((reading, index) for index, reading in enumerate(new, len(self._readings)))
            self._readings = self._readings + new  # the old list belongs to what has been taken
        moves = [self._indices[reading] for reading in origins.readings]
        self._codes[places] = as_array(renumbered(origins.codes, moves))
        if origins.names is not None:
            names = as_array(origins.names)
            held = np.zeros(len(self._codes), names.dtype) if self._names is None else self._names
            self._names = held.astype(np.result_type(held, names), copy=False)
            self._names[places] = names
        elif self._names is not None:
            self._names[places] = 0
        if len(self._readings) > self._prune_at:
            kept = Origins(self._readings, self._codes).compacted()
            self._codes, self._readings = as_array(kept.codes), list(kept.readings)
            self._indices = {reading: index for index, reading in enumerate(self._readings)}
            self._prune_at = _FEW_READINGS + 2 * len(self._readings)


def _is_one_run(origins: Origins) -> bool:
    codes = origins.codes
    return (
        isinstance(codes, RunLength)
        and len(codes.ends) == 1
        and origins.is_one_each
        and origins.spans is None
    )


def _one_by_one(origins: Origins | None, count: int) -> list[Origins | None]:
    if origins is None:
        return [None] * count
    return [(one := origins.slice(index, index + 1)) and one.compacted() for index in range(count)]
