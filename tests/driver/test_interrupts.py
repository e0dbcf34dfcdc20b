"""Ctrl-C, and whatever else a signal handler raises inside `next()`."""

import itertools
import json
import os
import random
import signal
import sys
import time
from contextlib import contextmanager

import pytest
from helpers import items, note, notes, placed, summary

import raydata_stats as rs
from raydata_stats.driver.supervisor import Supervisor


class Preempted(Exception):
    pass


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def preempt(*_):
    raise Preempted


def take_with_interrupt(iterator, kind, call):
    """Raises `kind` as the function call number `call` begins, as a signal handler can.

    Returns the items up to the end, and how many of them came before the interrupt: None if there was none.
    """
    calls, found, before = itertools.count(), [], None

    def handler(frame, event, _):
        if event == "call" and frame.f_code.co_filename != __file__ and next(calls) == call:
            raise kind

    with handling(signal.SIGUSR2, handler):  # only what is installed counts as a handler
        while True:
            try:
                sys.setprofile(handler if before is None else None)
                found.append(next(iterator))
            except kind:
                before = len(found)
            except ValueError:
                found.append("error")
            except StopIteration:
                return found, before
            finally:
                sys.setprofile(None)


def lacks_at_most(found, expected, index):
    return found == expected or (index is not None and found == expected[:index] + expected[index + 1 :])


def fails_once_at_two():
    failed = []

    def function(x):
        if x == 2 and not failed:
            failed.append(x)
            raise ValueError
        return x

    return function


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator's clean-up
@pytest.mark.parametrize("kind", [KeyboardInterrupt, Preempted])
def test_an_interrupt_at_any_call_loses_at_most_the_element_being_returned(kind):
    dataset = rs.Dataset.range(4).map(lambda x: x if x != 2 else int("two")).shuffle(2, seed=0)
    dataset = placed(dataset, chunk=3)
    expected, _ = take_with_interrupt(dataset.make_one_shot_iterator(0), kind, -1)
    interrupted = 0
    for call in itertools.count(kind is Preempted, 2):
        with dataset.make_one_shot_iterator(0) as iterator:
            found, before = take_with_interrupt(iterator, kind, call)
        assert lacks_at_most(found, expected, before), call
        interrupted += before is not None
        if call > 2 * interrupted + 50:
            break
    assert interrupted > 300


@contextmanager
def after_the_stages(monkeypatch, kind, call):
    """Raises at call number `call` among those of the loop's own code, which stores what the stages gave."""
    calls, advance = itertools.count(), Supervisor._advance

    def handler(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(calls) == call:
            raise kind

    def unwatched(*arguments):
        profile = sys.getprofile()
        sys.setprofile(None)
        advance(*arguments)
        sys.setprofile(profile)

    with monkeypatch.context() as patch, handling(signal.SIGUSR2, handler):
        patch.setattr(Supervisor, "_advance", unwatched)
        yield handler


def test_an_interrupt_while_a_chunk_is_stored_loses_no_count_and_no_failure(stats, monkeypatch):
    def pipeline():
        dataset = rs.Dataset.range(6).map(fails_once_at_two()).ignore_errors().shuffle(3, seed=0)
        return placed(dataset.apply(rs.latency_stats("t")), chunk=3)

    expected, total = list(pipeline()), 0
    for call in itertools.count():
        iterator, found, before = iter(pipeline()), [], None
        stats.subscribe(iterator)
        with after_the_stages(monkeypatch, KeyboardInterrupt, call) as handler:
            while len(found) < 3 and before is None:
                try:
                    sys.setprofile(handler)
                    found.append(next(iterator))
                except KeyboardInterrupt:
                    before = len(found)
                finally:
                    sys.setprofile(None)
        found += items(iterator, 1)
        iterator.load_state_dict(iterator.state_dict())  # the function would not fail again by itself
        assert lacks_at_most(found + list(iterator), expected, before), call
        total += len(expected)
        if before is None:
            break
    assert call > 100
    assert summary(stats)["t"].num == total


def signals_once(marker, at, number=signal.SIGINT):
    driver = os.getpid()

    def function(x):
        if x == at and not notes(marker):
            note(marker)
            time.sleep(0.2)  # until the loop waits for this element
            os.kill(driver, number)
            time.sleep(0.1)
        return x

    return function


def test_a_handlers_exception_is_not_taken_for_an_elements_error(tmp_path):
    function = signals_once(tmp_path / "sent", 20, signal.SIGUSR1)
    iterator, seen = iter(placed(rs.Dataset.range(50).map(function).ignore_errors())), []
    with handling(signal.SIGUSR1, preempt), pytest.raises(Preempted):
        seen.extend(iterator)
    assert [*seen, *iterator] == list(range(50))


def test_nor_is_that_of_a_handler_that_removes_itself(tmp_path):
    def once(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise Preempted

    function = signals_once(tmp_path / "sent", 20, signal.SIGUSR1)
    iterator, seen = iter(placed(rs.Dataset.range(50).map(function).ignore_errors())), []
    with handling(signal.SIGUSR1, once), pytest.raises(Preempted):
        seen.extend(iterator)
    assert [*seen, *iterator] == list(range(50))


def test_a_function_that_limits_its_own_time_fails_only_its_element():
    def limited(x):
        signal.setitimer(signal.ITIMER_REAL, 0.01 if x == 1 else 0)
        time.sleep(5 * (x == 1))
        return x

    with handling(signal.SIGALRM, preempt):
        assert list(placed(rs.Dataset.range(3).map(limited).ignore_errors())) == [0, 2]


def test_a_handler_may_save_the_state_inside_next(tmp_path):
    dataset = placed(rs.Dataset.range(50).map(signals_once(tmp_path / "sent", 20, signal.SIGTERM)).batch(3))
    iterator, seen, saved = iter(dataset), [], []
    with handling(signal.SIGTERM, lambda *_: saved.append((len(seen), json.dumps(iterator.state_dict())))):
        seen.extend(batch.tolist() for batch in iterator)
    ((count, state),) = saved
    iterator.load_state_dict(json.loads(state))
    assert items(iterator) == seen[count:] != []


def draws(marker):
    """Numbered random numbers, with a Ctrl-C at the 300th."""
    interrupt = signals_once(marker, 300)
    return rs.Dataset.from_generator(lambda: ((interrupt(i), random.random()) for i in range(600)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("placement", "then"),
    [
        ("actors", lambda dataset: dataset),
        ("local", lambda dataset: dataset.prefetch(2)),
        ("local", lambda dataset: dataset.prefetch(2).map(lambda *pair: pair, num_parallel_calls=2)),
    ],
)
def test_ctrl_c_while_the_loop_waits_runs_nothing_again(ray_running, tmp_path, placement, then):
    iterator, seen = iter(placed(then(draws(tmp_path / "sent")), placement)), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    assert [i for i, _ in [*seen, *iterator]] == list(range(600))


def test_ctrl_c_inside_a_generator_of_random_numbers_warns_and_goes_on(tmp_path):
    iterator, seen = iter(placed(draws(tmp_path / "sent"))), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    with pytest.warns(UserWarning, match=r"After an interrupt.*Generator"):
        seen.extend(iterator)
    assert [i for i, _ in seen] == list(range(600))


@pytest.mark.parametrize("buffer", [5, 100])
def test_it_also_goes_on_where_the_random_numbers_decide_what_a_shuffle_holds(tmp_path, buffer):
    dataset = draws(tmp_path / "sent").filter(lambda _, draw: draw < 0.8).shuffle(buffer)
    iterator = iter(placed(dataset, chunk=8))
    with pytest.raises(KeyboardInterrupt):
        list(iterator)
    with pytest.warns(UserWarning, match=r"After an interrupt.*Generator"):
        assert max(i for i, _ in iterator) > 580


def test_a_resumed_shuffle_notices_that_its_generator_has_changed():
    dataset = placed(rs.Dataset.from_generator(lambda: random.sample(range(200), 200)).shuffle(100))
    iterator = iter(dataset)
    items(iterator, 17)
    iterator.load_state_dict(iterator.state_dict())
    with pytest.raises(rs.errors.StageDiedError, match=r"Generator.* gave other elements"):
        next(iterator)


def test_ctrl_c_during_a_recovery(ray_running, tmp_path):
    class Fragile:
        """Dies once, and sends Ctrl-C as the next actor loads it."""

        def __init__(self):
            self.driver = os.getpid()

        def __setstate__(self, state):
            if len(notes(tmp_path / "events")) == 1:
                note(tmp_path / "events")
                os.kill(state["driver"], signal.SIGINT)

        def __call__(self, x):
            if x == 20 and not notes(tmp_path / "events"):
                note(tmp_path / "events")
                os._exit(1)
            return x

    iterator, seen = iter(rs.Dataset.range(50).map(Fragile())), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    assert [*seen, *iterator] == list(range(50))
