"""Reading a running thread's stack does no harm."""

import gc
import subprocess
import sys
import threading

import pytest

from raydata_stats.engine.sampling.frames import class_of_self, stacks

COLLECTING_WHILE_READING = """
import gc, threading, time
from raydata_stats.engine.sampling.frames import stacks

class Cycle:
    def __init__(self): self.itself = self
    def __del__(self): time.sleep(1e-5)  # lets the other thread go on

def deep(levels): return deep(levels - 1) if levels else time.sleep(0)
def work():
    while True:
        deep(400)
        sorted([1, 2], key=lambda _: deep(3) or 1)

(thread := threading.Thread(target=work, daemon=True)).start()
gc.set_threshold(20)
deepest = 0
for _ in range(3000):
    Cycle()
    deepest = max(deepest, len(stacks([thread.ident])[0].live))
print(deepest)
"""


def test_finalizers_do_not_run_while_a_stack_is_read():
    assert int(subprocess.check_output([sys.executable, "-c", COLLECTING_WHILE_READING])) > 400


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        [stack] = stacks([threading.get_ident()])
        assert gc.isenabled() == enabled and sys._getframe() in stack.live
    finally:
        gc.enable()


class Step:
    def __call__(self, freed):
        value = Noted(freed)
        first = class_of_self(sys._getframe())
        value = None
        before = len(freed)
        return first, class_of_self(sys._getframe()), len(freed) - before, value

    def arguments(self, size):
        return class_of_self(sys._getframe()), sorted(locals())


class Crop(Step):
    pass


class Flip(Step):
    pass


class Noted:
    def __init__(self, freed):
        self.freed = freed

    def __del__(self):
        self.freed.append(1)


def test_a_steps_class_is_read_without_freeing_or_changing_its_variables():
    for step in [Crop(), Flip()] * 3:
        name = type(step).__name__
        assert step([]) == (name, name, 0, None)
    assert Step().arguments(1) == ("Step", ["self", "size"])
