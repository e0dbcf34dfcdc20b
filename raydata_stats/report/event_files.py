"""TensorBoard's event files, on any fsspec location. Its own writer would import TensorFlow."""

import errno
import time
from contextlib import suppress

from fsspec.implementations.local import LocalFileSystem
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from raydata_stats.errors import DataLossError
from raydata_stats.formats.file import File
from raydata_stats.formats.tfrecord import TFRecordFormat, frame
from raydata_stats.locations import appended, locate

_PREFIX, _SUFFIX = "events.out.tfevents.", ".raydata_stats"
_LOCAL_FILE_BYTES = 64 << 20
_REMOTE_FILE_BYTES = 2 << 20  # an object store cannot append, so each write uploads the whole file


class EventFiles:
    """Appends to a file of its own in `logdir`, and begins another when that is large or gone."""

    def __init__(self, logdir: str) -> None:
        self._logdir = logdir.rstrip("/")
        self._files, self._folder = locate(logdir)
        self._local = isinstance(self._files, LocalFileSystem)
        self._path = ""
        self._size = 0
        self._uploaded = b""
        self.last_step = next((s for s in map(self._last_step, self._earlier()) if s is not None), -1)
        """The step of the last event that an earlier writer left here, or -1."""
        try:
            self._begin()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # there may be room by the first `append`
                raise

    def append(self, step: int, summary: Summary) -> None:
        limit = _LOCAL_FILE_BYTES if self._local else _REMOTE_FILE_BYTES
        self._files.invalidate_cache()
        if self._size > limit or not self._path or not self._files.exists(self._path):
            self._begin()
        self._write(Event(wall_time=time.time(), step=step, summary=summary))

    def _begin(self) -> None:
        """TensorBoard reads files in the order of their names, so each new name sorts last."""
        self._files.makedirs(self._folder, exist_ok=True)
        numbers = [int(name.removeprefix(_PREFIX).removesuffix(_SUFFIX)) + 1 for name in self._earlier()]
        self._path = f"{self._folder.rstrip('/')}/{_PREFIX}{max([int(time.time()), *numbers])}{_SUFFIX}"
        self._size, self._uploaded = 0, b""
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def _write(self, event: Event) -> None:
        record = frame(event.SerializeToString())
        if self._local:
            with open(self._path, "ab") as file:
                file.truncate(self._size)  # a full disk leaves half a record, which would hide all later ones
                file.write(record)
        else:
            self._files.pipe_file(self._path, self._uploaded + record)
            self._uploaded += record
        self._size += len(record)

    def _earlier(self) -> list[str]:
        """The names of this package's files, the newest first."""
        self._files.invalidate_cache()
        try:
            names = [path.rpartition("/")[2] for path in self._files.ls(self._folder, detail=False)]
        except FileNotFoundError:
            return []
        ours = (name for name in names if name.removeprefix(_PREFIX).removesuffix(_SUFFIX).isdecimal())
        return sorted((name for name in ours if name.endswith(_SUFFIX)), reverse=True)

    def _last_step(self, name: str) -> int | None:
        step = None
        with suppress(DataLossError, DecodeError):  # its writer was killed in the middle of a record
            for records, *_ in TFRecordFormat().read(File(appended(self._logdir, f"/{name}"))):
                if isinstance(records, Exception):
                    continue
                if (event := Event.FromString(records.rows()[-1])).HasField("summary"):
                    step = event.step
        return step
