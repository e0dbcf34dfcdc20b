"""What Linux tells about a thread: whether it is running, and how long it has waited for a core."""

import os
import threading
from contextlib import suppress

_SCHEDULER_FILE = "/proc/thread-self/schedstat"
_HAS_SCHEDULER_FILE = hasattr(os, "pread") and os.path.exists(_SCHEDULER_FILE)
_MOST_FILES = 32

_thread = threading.local()
if _HAS_SCHEDULER_FILE:
    os.register_at_fork(after_in_child=lambda: vars(_thread).clear())  # `_thread` is the parent's


class _OpenFile:
    """A file in /proc, kept open: opening takes several times as long as reading again."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def runnable_seconds() -> float:
    """How long this thread has been ready to run but without a core. 0 where the system does not tell."""
    if not _HAS_SCHEDULER_FILE:
        return 0.0
    if not hasattr(_thread, "file"):
        _thread.file = _OpenFile(_SCHEDULER_FILE)
    return int(os.pread(_thread.file.descriptor, 80, 0).split()[1]) / 1e9


class ThreadStates:
    """Lets one thread see whether other threads are running."""

    def __init__(self) -> None:
        self._files: dict[int, _OpenFile] = {}

    def is_running(self, thread: int) -> bool | None:
        """None if the system does not tell. A thread that lacks only the GIL counts as running."""
        if not hasattr(os, "pread"):  # Windows
            return None
        try:
            return self._read(thread)
        except (KeyError, OSError):  # the thread is new, and may have the id of a thread that has ended
            if len(self._files) >= _MOST_FILES:
                self._files.clear()
        with suppress(OSError):
            self._files[thread] = _OpenFile(f"/proc/self/task/{_native_id(thread)}/stat")
            return self._read(thread)
        return None

    def _read(self, thread: int) -> bool:
        return os.pread(self._files[thread].descriptor, 128, 0).rpartition(b") ")[2][:1] == b"R"


def _native_id(thread: int) -> int | None:
    if thread == threading.main_thread().ident:
        return os.getpid()  # in a forked child, `threading` still has the parent's id
    return next((each.native_id for each in threading.enumerate() if each.ident == thread), None)
