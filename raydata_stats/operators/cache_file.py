"""The file of `cache(path)`.

It is a TFRecord file: a JSON header, then records of a count and a pickled list of elements, then an empty
record. It is written under a name of its own, becomes `.pending` at the end of the pass, and gets its real
name when that end has been used. So a file of the real name is always whole.
"""

import errno
import io
import json
import pickle
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from raydata_stats.engine.checksums.pipelines import differing, fingerprint, stages_differ
from raydata_stats.engine.data import pickling
from raydata_stats.engine.data.blocks import EMPTY, Block, Objects
from raydata_stats.engine.node import Node
from raydata_stats.errors import DataLossError, FailedPreconditionError
from raydata_stats.formats.file import File
from raydata_stats.formats.tfrecord import TFRecordFormat, frame
from raydata_stats.locations import appended, locate, shown, written_whole
from raydata_stats.operators.cache_store import Filling, Writer
from raydata_stats.operators.old_checkpoints import quirks_of_release

FILE_VERSION = 2
_MARK, _PENDING = "raydata_stats_cache", ".pending"
_COUNT = struct.Struct("<Q")
_MOVED = {("raydata_stats.engine.pickling", "known_class"): pickling.known_class}
"""The private names that cache files hold, by where they were when a release wrote them."""


class Fingerprint:
    """The checksums of the pipeline before a cache: taken at first need, pickled without the pipeline."""

    def __init__(self, source: Node, verify: bool) -> None:
        self._source, self._verify = source, verify

    @cached_property
    def stages(self) -> Any:
        return fingerprint(self._source)

    def renew(self) -> None:
        vars(self).pop("stages", None)

    def difference(self, theirs: Any) -> str:
        """In words, or nothing."""
        if theirs is None or not self._verify:
            return ""
        if lines := stages_differ([stage for stage, _ in theirs], [stage for stage, _ in self.stages]):
            return f"it has other stages or files (- written, + here):\n{lines}\n"
        for (stage, before), (_, now) in zip(theirs, self.stages, strict=True):
            if what := differing(before, now):
                return f"in {stage}, {what} is not the same. "
        return ""

    def __getstate__(self) -> dict[str, Any]:
        return {"stages": self.stages, "_verify": self._verify}


class _Header(NamedTuple):
    filling: Filling
    stages: Any
    """The fingerprint of the pipeline that wrote the file, or None if the file does not say."""


def _header(record: bytes) -> _Header:
    """Upgrades one of format 1, which has only the seed and the path of its pass."""
    header = json.loads(record)
    if header[_MARK] == 1:
        seed, path = json.loads(header["fact"])
        return _Header(Filling(seed, path, None, {}, quirks_of_release(began_in_format_1=False)), None)
    if header[_MARK] != FILE_VERSION:
        raise ValueError(header[_MARK])
    return _Header(Filling.of(header["fact"]), header["pipeline"])


class _Unpickler(pickle.Unpickler):
    """Finds the package's names wherever they are now. A class that is pickled by value may hold some too."""

    def find_class(self, module: str, name: str) -> Any:
        package = sys.modules["raydata_stats"]
        if module.startswith("raydata_stats.") and name.partition(".")[0] in package.__all__:
            module = package.__name__
        found = _MOVED.get((module, name)) or super().find_class(module, name)
        return partial(found, loads=_loads) if found is pickling.known_class else found


def _loads(pickled: Any) -> Any:
    return _Unpickler(io.BytesIO(pickled)).load()


class FileStore:
    def __init__(self, path: str, fingerprint: Fingerprint) -> None:
        self._url, self._fingerprint = path, fingerprint
        self._files, self._path = locate(path)

    def _records(self, suffix: str = "") -> Iterator[bytes]:
        for piece in TFRecordFormat("").read(File(appended(self._url, suffix))):
            if isinstance(piece.records, Exception):
                raise piece.records
            yield from piece.records.rows()

    def exists(self) -> bool:
        return bool(self._files.exists(self._path))

    def _header(self, suffix: str = "") -> _Header:
        try:
            return _header(next(self._records(suffix)))
        except (DataLossError, ValueError, LookupError, TypeError, StopIteration):
            raise DataLossError(
                f"{shown(self._url)}{suffix} is not a cache that this version can read; move or delete it"
            ) from None

    def is_anonymous(self) -> bool:
        """Whether the path holds a cache file that does not say which pipeline wrote it."""
        with suppress(OSError):
            return self.exists() and self._header().stages is None
        return False

    def _filling(self) -> Filling | None:
        if not self.exists():
            return None
        filling, stages = self._header()
        if difference := self._fingerprint.difference(stages):
            raise FailedPreconditionError(
                f"another pipeline wrote the cache {shown(self._url)}: {difference}Delete the file, or give "
                "each pipeline and each inner dataset a path of its own. To use the file all the same, pass "
                "verify=False"
            )
        return filling

    def completed(self) -> str | None:
        return filling.fact if (filling := self._filling()) else None

    def complete(self, fact: str) -> None:
        with suppress(
            OSError
        ):  # another process may have been quicker. Without the file, it is filled again.
            pending = self._path + _PENDING
            if self._files.exists(pending) and Filling.of(fact).is_same_pass(self._header(_PENDING).filling):
                self._files.mv(pending, self._path)

    def has(self, filling: Filling) -> bool:
        self.complete(filling.fact)
        return filling.is_same_pass(self._filling())

    def writer(
        self, filling: Filling, final_url: Callable[[], str], on_error: Callable[[OSError], None]
    ) -> Writer:
        """`final_url` says at the end of the pass what the file is to be called."""
        header = {_MARK: FILE_VERSION, "fact": filling.fact, "pipeline": self._fingerprint.stages}
        draft = written_whole(self._files, self._path + _PENDING, lambda: locate(final_url())[1] + _PENDING)
        return _FileWriter(draft, json.dumps(header).encode(), on_error)

    def read(self, skip: int) -> Iterator[Block]:
        records = self._records()
        next(records)
        for record in records:
            if not record:
                return
            (count,) = _COUNT.unpack_from(record)
            yield Objects(_loads(memoryview(record)[_COUNT.size :])[skip:]) if skip < count else EMPTY
            skip = max(skip - count, 0)
        raise DataLossError(f"the cache {shown(self._url)} is cut short; delete it")


class _FileWriter(Writer):
    """If writing fails, as on a full disk, the file is removed and the elements go on without it."""

    def __init__(self, draft: Any, header: bytes, on_error: Callable[[OSError], None]) -> None:
        self._writing, self._on_error = ExitStack(), on_error
        self._file: Any = None
        try:
            self._file = self._writing.enter_context(draft)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # the path is wrong, which will not pass
                raise
            on_error(error)
        self._write(header)

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            self._on_error(error)

    def _write(self, record: bytes) -> None:
        if self._file is not None:
            with self._giving_up_on_errors():
                self._file.write(frame(record))

    def write(self, block: Block) -> None:
        if block and self._file is not None:
            self._write(_COUNT.pack(len(block)) + pickling.dumps(block.rows()))

    def finish(self) -> bool:
        self._write(b"")
        with self._giving_up_on_errors():
            self._writing.close()
        return self._file is not None

    def close(self) -> None:
        """Without `finish`, this removes the file."""
        self._file = None
        with suppress(OSError):
            self._writing.__exit__(GeneratorExit, GeneratorExit(), None)
