"""Where a cache keeps its elements: pickled or read-only, so that no reader can change them for the next."""

import json
import pickle
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from raydata_stats.engine.blocks import EMPTY, Block, Objects, packed
from raydata_stats.engine.dataset_storage import DatasetStorage
from raydata_stats.engine.pickling import dumps
from raydata_stats.errors import DataLossError
from raydata_stats.formats.file import File
from raydata_stats.formats.tfrecord import TFRecordFormat, frame
from raydata_stats.locations import appended, locate, shown, written_whole

FILE_VERSION = 1
_COUNT = struct.Struct("<Q")


class Writer:
    """Collects one pass. This one drops it, for a pass that resumes in the middle."""

    def write(self, block: Block) -> None:
        if block:
            self._add(block)

    def _add(self, block: Block) -> None:
        pass

    def finish(self) -> None:
        """The pass reached its end, though nobody may use that end."""

    def close(self) -> None:
        pass


class CacheStore:
    """A fact names the pass that filled a cache."""

    def completed(self) -> str | None:
        raise NotImplementedError

    def complete(self, fact: str) -> None:
        raise NotImplementedError

    def has(self, fact: str) -> bool:
        raise NotImplementedError

    def _writer(self, fact: str) -> Writer:
        raise NotImplementedError

    def read(self, skip: int) -> Iterator[Block]:
        """All elements but the first `skip`."""
        raise NotImplementedError

    def writer(self, fact: str, wanted: bool) -> Writer:
        return self._writer(fact) if wanted else Writer()


class MemoryStore(CacheStore):
    def __init__(self, storage: DatasetStorage) -> None:
        self._storage = storage
        contents: list[Any] = storage.contents or [None, []]  # another iterator may replace them
        self._fact, self._blocks = contents

    def completed(self) -> str | None:
        return self._storage.fact

    def complete(self, fact: str) -> None:
        self._storage.fact = self._storage.fact or fact

    def has(self, fact: str) -> bool:
        return self._fact == fact

    def _writer(self, fact: str) -> Writer:
        return _MemoryWriter(self._storage, fact)

    def read(self, skip: int) -> Iterator[Block]:
        for block in self._blocks:
            yield block.slice(min(skip, len(block)), len(block))
            skip = max(skip - len(block), 0)


class _MemoryWriter(Writer):
    def __init__(self, storage: DatasetStorage, fact: str) -> None:
        self._storage = storage
        self._fact = fact
        self._blocks: list[Block] = []

    def _add(self, block: Block) -> None:
        self._blocks.append(packed(block).detached())

    def finish(self) -> None:
        self._storage.contents = [self._fact, self._blocks]


class FileStore(CacheStore):
    """A TFRecord file: a header, then records of a count and a pickled list of elements, then an empty one.

    It is written under a name of its own, becomes `.pending` at the end of the pass, and gets its real name
    when that end has been used. So a file of the real name is always whole.
    """

    def __init__(self, path: str) -> None:
        self._url = path
        self._files, self._path = locate(path)

    def _records(self, suffix: str = "") -> Iterator[bytes]:
        for piece in TFRecordFormat("").read(File(appended(self._url, suffix))):
            if isinstance(piece.records, Exception):
                raise piece.records
            yield from piece.records.rows()

    def _fact(self, suffix: str = "") -> str | None:
        if not self._files.exists(self._path + suffix):
            return None
        try:
            header = json.loads(next(self._records(suffix)))
            if header["raydata_stats_cache"] == FILE_VERSION:
                return str(header["fact"])
        except (DataLossError, ValueError, LookupError, TypeError, StopIteration):
            pass
        raise DataLossError(
            f"{shown(self._url)}{suffix} is not a cache that this version can read; move or delete it"
        )

    def completed(self) -> str | None:
        return self._fact()

    def complete(self, fact: str) -> None:
        with suppress(FileNotFoundError):  # another process may have been quicker
            if self._fact(".pending") == fact:
                self._files.mv(self._path + ".pending", self._path)

    def has(self, fact: str) -> bool:
        self.complete(fact)
        return self._fact() == fact

    def _writer(self, fact: str) -> Writer:
        return _FileWriter(self._files, self._path, fact)

    def read(self, skip: int) -> Iterator[Block]:
        records = self._records()
        next(records)
        for record in records:
            if not record:
                return
            (count,) = _COUNT.unpack_from(record)
            yield Objects(pickle.loads(memoryview(record)[_COUNT.size :])[skip:]) if skip < count else EMPTY
            skip = max(skip - count, 0)
        raise DataLossError(f"the cache {shown(self._url)} is cut short; delete it")


class _FileWriter(Writer):
    def __init__(self, files: Any, path: str, fact: str) -> None:
        self._writing = ExitStack()
        self._file = self._writing.enter_context(written_whole(files, path + ".pending"))
        self._file.write(frame(json.dumps({"raydata_stats_cache": FILE_VERSION, "fact": fact}).encode()))

    def _add(self, block: Block) -> None:
        self._file.write(frame(_COUNT.pack(len(block)) + dumps(block.rows())))

    def finish(self) -> None:
        self._file.write(frame(b""))
        self._writing.close()

    def close(self) -> None:
        """Without `finish`, this removes the file."""
        with suppress(OSError):
            self._writing.__exit__(GeneratorExit, GeneratorExit(), None)
