"""Measuring a CUDA device's idling harms no script, and gives no figure where it cannot tell."""

import gc
import multiprocessing
import sys
import threading
from types import SimpleNamespace

import pytest
from simulated_cuda import SimulatedCuda, Stream

from raydata_stats.driver.loop import cuda as measuring


@pytest.fixture
def cuda(monkeypatch):
    cuda = SimulatedCuda(monkeypatch, lambda: cuda.time)
    cuda.time = 100.0
    return cuda


def looped(cuda, step=0.01, wait=0.04, launch=None, waits=None, steps=100):
    waits = waits or measuring.cuda_waits()
    for _ in range(steps):
        (launch or cuda.launch)(step)
        waits.enter(cuda.time)
        cuda.time += wait
        waits.leave(cuda.time)
    return waits


def test_nothing_is_measured_before_the_script_starts_cuda(cuda):
    cuda.pid = 0
    assert measuring.cuda_waits() is None


@pytest.mark.parametrize(("step", "hidden"), [(0.0, 0.0), (0.01, 0.25), (0.05, 1.0)])
def test_a_wait_is_hidden_while_the_device_is_busy(cuda, step, hidden):
    assert measuring.cuda_waits().hidden_share is None
    assert looped(cuda, step).hidden_share == pytest.approx(hidden, abs=0.01)
    assert cuda.contexts == {1}


def test_a_wait_that_an_interrupt_left_open_is_not_counted(cuda):
    (waits := looped(cuda)).enter(cuda.time)
    cuda.time += 500
    assert looped(cuda, waits=waits).hidden_share == pytest.approx(0.25, abs=0.01)


def test_events_are_reused_by_later_loaders(cuda):
    before = len(measuring._events)
    for _ in range(20):
        looped(cuda)
    assert len(measuring._events) - before <= 4


def test_a_forked_worker_frees_no_event_and_calls_no_cuda(cuda):
    def work():
        kept.enter(cuda.time)
        kept.leave(cuda.time)
        gc.collect()

    kept = looped(cuda)
    gc.disable()
    try:
        garbage = [looped(cuda)]
        garbage.append(garbage)
        del garbage
        (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    finally:
        gc.enable()
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("contexts", "current", "hidden"), [({1}, 0, 0.25), ({0, 1}, 1, 0.25), ({0, 1}, 0, None)]
)
def test_a_pluggable_allocator(cuda, monkeypatch, contexts, current, hidden):
    private = SimpleNamespace(_cuda_hasPrimaryContext=contexts.__contains__)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(_C=private))
    cuda.memory, cuda.thread.device = None, current
    assert looped(cuda).hidden_share == pytest.approx(hidden, abs=0.01)


def test_the_device_is_the_one_that_holds_the_model(cuda):
    cuda.memory = [8, 0]
    waits = looped(cuda, step=0)
    cuda.memory = [8, 1000]
    assert looped(cuda, waits=waits).hidden_share == pytest.approx(0.25, abs=0.01)
    cuda.memory = [1000, 1000]
    assert looped(cuda, waits=waits).hidden_share is None


def test_batches_taken_under_a_copy_stream(cuda):
    cuda.side_stream = Stream(cuda, 1)
    assert looped(cuda, step=0.05).hidden_share == pytest.approx(1)


def test_steps_that_run_on_a_side_stream_give_no_figure(cuda):
    cuda.side_stream = Stream(cuda, 1)
    assert looped(cuda, step=0.05, launch=cuda.side_stream.launch).hidden_share is None


@pytest.mark.parametrize("own", [True, False])
def test_a_graph_capture_is_not_broken(cuda, own):
    cuda.capturing = threading.current_thread() if own else threading.Thread()
    assert (looped(cuda).hidden_share is None) == own
    assert not cuda.broke_capture and cuda.thread.mode == 0


def test_cuda_is_left_alone_without_the_relaxed_mode(cuda, monkeypatch):
    monkeypatch.setattr(measuring, "_capture_mode_exchange", lambda: None)
    cuda.Event = None
    assert looped(cuda).hidden_share is None


@pytest.mark.parametrize("call", ["Event", "device_count", "default_stream", "is_current_stream_capturing"])
def test_a_failure_of_cuda_does_not_reach_the_script(cuda, call):
    setattr(cuda, call, lambda *_, **__: 1 / 0)
    assert looped(cuda).hidden_share is None and cuda.thread.mode == 0
