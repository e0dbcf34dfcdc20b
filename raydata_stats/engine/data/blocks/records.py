"""Bytes or text, held as one buffer and the place of each element in it."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from raydata_stats.engine.data.blocks.block import Block
from raydata_stats.engine.data.values import read_only
from raydata_stats.stats.run_length import Numbers, running_total

_LARGE_RECORD = 1024  # from here on, copying a record twice costs more than slicing it from a view
_GAP = 16  # bytes between records that are not worth removing, such as a TFRecord's frame


class Records(Block):
    """Element i is `data[starts[i]:stops[i]]`: bytes, or with `text` the string that this UTF-8 spells."""

    __slots__ = ("data", "starts", "stops", "text")
    immutable = True

    def __init__(self, data: Any, starts: np.ndarray, stops: np.ndarray, text: bool = False) -> None:
        self.data = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        self.starts = starts
        self.stops = stops
        self.text = text

    @classmethod
    def of(cls, records: Sequence[Any], text: bool = False) -> Self:
        if text:
            records = [record.encode(errors="surrogatepass") for record in records]
        bounds = running_total(np.fromiter(map(len, records), np.int64, len(records)))
        return cls(b"".join(records), bounds[:-1], bounds[1:], text)

    def __len__(self) -> int:
        return len(self.starts)

    def __reduce__(self) -> tuple[Any, ...]:
        own = self.trimmed()
        return Records, (own.data, own.starts, own.stops, own.text)

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.data, self.starts[start:stop], self.stops[start:stop], self.text)

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(self.data, self.starts.take(indices), self.stops.take(indices), self.text)

    def trimmed(self) -> Self:
        """The same records, in a buffer that holds little else."""
        if not len(self):
            return self.of([], self.text)
        low, high = int(self.starts.min()), int(self.stops.max())
        if high - low <= 1.5 * self.nbytes + _GAP * len(self):
            return type(self)(self.data[low:high], self.starts - low, self.stops - low, self.text)
        gathered = self.of(self._views())
        return type(self)(gathered.data, gathered.starts, gathered.stops, self.text)

    def _views(self) -> list[memoryview]:
        view = self.data.data
        return [
            view[start:stop] for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        ]

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        if sum([len(block.data) for block in blocks]) > 4096 * len(blocks):
            blocks = [block.trimmed() for block in blocks]
        sizes = np.array([len(block.data) for block in blocks])
        shifts = (sizes.cumsum() - sizes).repeat([len(block) for block in blocks])
        starts = np.concatenate([block.starts for block in blocks]) + shifts
        stops = np.concatenate([block.stops for block in blocks]) + shifts
        return cls(np.concatenate([block.data for block in blocks]), starts, stops, blocks[0].text)

    def rows(self) -> list[Any]:
        if self.nbytes >= _LARGE_RECORD * len(self):
            records = list(map(memoryview.tobytes, self._views()))
        else:
            own = self.trimmed()
            data: Any = own.data.tobytes()
            if decoded := self.text and data.isascii():
                data = data.decode()
            records = [data[i:j] for i, j in zip(own.starts.tolist(), own.stops.tolist(), strict=True)]
            if decoded:
                return records
        return [record.decode(errors="surrogatepass") for record in records] if self.text else records

    def detached(self) -> Self:
        own = self.trimmed()
        return type(self)(read_only(own.data.copy()), own.starts, own.stops, own.text)

    def sizes(self) -> Numbers:
        return self.stops - self.starts

    @property
    def nbytes(self) -> int:
        return int((self.stops - self.starts).sum())

    @property
    def layout(self) -> Hashable:
        return Records, self.text


class RecordBatches(Block):
    """Each element is a batch of `size` records. As a row it is an array of objects."""

    __slots__ = ("records", "size")

    def __init__(self, records: Records, size: int) -> None:
        self.records = records
        self.size = size

    def __len__(self) -> int:
        return len(self.records) // self.size

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.records.slice(start * self.size, stop * self.size), self.size)

    def take(self, indices: np.ndarray) -> Self:
        each = indices[:, None] * self.size + np.arange(self.size)
        return type(self)(self.records.take(each.ravel()), self.size)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        return cls(Records.joined([block.records for block in blocks]), blocks[0].size)

    def unopened(self) -> list[Records]:
        """The batches, for a function that can read records where they lie."""
        return [self.slice(index, index + 1).records for index in range(len(self))]

    def rows(self) -> list[Any]:
        records, size = iter(self.records.rows()), self.size
        return [np.fromiter(records, object, size) for _ in range(len(self))]

    def detached(self) -> Self:
        return type(self)(self.records.detached(), self.size)

    def sizes(self) -> Numbers:
        return (self.records.stops - self.records.starts).reshape(-1, self.size).sum(axis=1)

    @property
    def nbytes(self) -> int:
        return self.records.nbytes

    @property
    def layout(self) -> Hashable:
        return self.records.layout, self.size
