"""RAYDATA_STATS_TRANSPORT, as pipelines on warm actors obey it."""

import os
import sys
import threading

import numpy as np
import pytest
from rpc_servers import slab_of, slabs, wait_until

import raydata_stats as rs


@pytest.mark.skipif(sys.platform != "linux", reason="the socket is used only on Linux")
def test_each_run_uses_the_transport_that_is_set_when_it_starts(ray_running, monkeypatch):
    def describe(value):
        return np.full(1 << 20, value, np.uint8), threading.current_thread().name, os.getpid()

    options = rs.Options()
    options.placement = "fused"
    dataset = rs.Dataset.range(4).map(describe).with_options(options)
    for transport in ("ray", "shared_memory", "socket", "ray", ""):
        monkeypatch.setenv("RAYDATA_STATS_TRANSPORT", transport)
        arrays, threads, pids = zip(*dataset, strict=True)
        assert (threads[0] == "raydata_stats-reused") == (transport != "ray")
        assert (slab_of(arrays[0]) is not None) == (transport in ("shared_memory", ""))
        wait_until(lambda pid=pids[0]: not slabs(pid))
        assert [set(np.unique(array)) for array in arrays] == [{0}, {1}, {2}, {3}]


def test_an_unknown_transport_is_refused(ray_running, monkeypatch):
    monkeypatch.setenv("RAYDATA_STATS_TRANSPORT", "pigeon")
    with pytest.raises(rs.errors.InvalidArgumentError, match="shared_memory, socket, ray, not 'pigeon'"):
        list(rs.Dataset.range(3))
