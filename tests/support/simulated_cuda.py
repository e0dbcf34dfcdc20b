"""A stand-in for `torch.cuda`, written from PyTorch's source and CUDA's manual. No GPU has been at hand."""

import os
import sys
import threading
import time
from collections import defaultdict

from raydata_stats.driver.loop import cuda as measuring


class Stream:
    def __init__(self, cuda, device):
        self.cuda, self.device, self.free_at = cuda, device, 0.0

    def launch(self, seconds):
        self.free_at = max(self.free_at, self.cuda.now()) + seconds


class Event:
    def __init__(self, cuda):
        self.cuda, self.device, self.pid = cuda, None, os.getpid()

    def record(self, stream):
        assert self.device in (None, stream.device)
        self.device, self.at = stream.device, max(stream.free_at, self.cuda.now())
        self.cuda.contexts.add(stream.device)

    def query(self):
        if self.cuda.capturing and not getattr(self.cuda.thread, "mode", 0):
            self.cuda.broke_capture = True
        return self.cuda.now() >= self.at

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1e3 * (later.at - self.at)

    def __del__(self, getpid=os.getpid, end=os._exit):
        if self.pid != getpid():
            end(134)


class Spares(list):
    """The collector may free an earlier test's events at any time, and those must not be reused."""

    def __init__(self, cuda):
        self.cuda = cuda

    def extend(self, events):
        super().extend(event for event in events if event.cuda is self.cuda)


class SimulatedCuda:
    """It has two devices. The script uses the second, and has not made it the current one."""

    def __init__(self, monkeypatch, now=time.perf_counter):
        self.now, self.pid, self.thread = now, os.getpid(), threading.local()
        self.memory, self.contexts, self.streams = [0, 1000], {1}, [Stream(self, 0), Stream(self, 1)]
        self.side_stream = self.capturing = None  # the latter is a thread
        self.broke_capture = False
        self.launch = self.streams[1].launch
        monkeypatch.setitem(sys.modules, "torch.cuda", self)
        monkeypatch.setattr(measuring, "_capture_mode_exchange", lambda: self.exchange_mode)
        monkeypatch.setattr(measuring, "_spare", defaultdict(lambda: Spares(self)))

    def exchange_mode(self, reference):
        self.thread.mode, reference._obj.value = reference._obj.value, getattr(self.thread, "mode", 0)
        return 0

    def is_initialized(self):
        return os.getpid() == self.pid

    def is_current_stream_capturing(self):
        return self.capturing is threading.current_thread()

    def current_device(self):
        return getattr(self.thread, "device", 0)

    def device_count(self):
        return 2

    def memory_allocated(self, device):
        if self.memory is None:
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
        return self.memory[device]

    def default_stream(self, device):
        return self.streams[device]

    def current_stream(self, device):
        return self.side_stream or self.streams[device]

    def Event(self, enable_timing):
        return Event(self)
