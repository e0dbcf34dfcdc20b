"""An error crosses between processes as its own type, and costs only its own element."""

import dataclasses
import io
import json
import pickle
import subprocess
import sys
import threading
import urllib.error

import numpy as np
import pytest
from helpers import items, placed

import raydata_stats as rs
from raydata_stats.engine.data.failure import Failure


class OtherArguments(ValueError):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.line, self.lock = line, threading.Lock()


@dataclasses.dataclass
class WithFields(Exception):
    code: int


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (KeyError("a"), "args"),
        (OtherArguments("a.csv", line=3), "line"),
        (WithFields(code=7), "code"),
        (FileNotFoundError(2, "No such file", "a.csv"), "filename"),
        (rs.errors.DataLossError("damaged"), "args"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), "object"),
        (ImportError("gone", name="module"), "name"),
        (json.JSONDecodeError("bad", "{", 1), "pos"),
        (subprocess.CalledProcessError(1, "ls"), "returncode"),
        (
            urllib.error.HTTPError("http://host", 404, "Not Found", {}, io.BufferedReader(io.BytesIO())),
            "code",
        ),
        (np.exceptions.AxisError(2, 1), "axis"),
        (ExceptionGroup("both", [KeyError(), OtherArguments("a", line=1)]), "message"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_error_crosses_twice_with_its_type_text_and_traceback(error, attribute):
    try:
        raise error
    except Exception:
        failure = Failure(error, "Map")
    found = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(failure)))).exception()
    assert (type(found), str(found)) == (type(error), str(error))
    assert getattr(found, attribute) == getattr(error, attribute)
    assert "raise error" in found.__notes__[-1]


def test_a_function_that_is_given_its_callers_frame_is_no_signal_handler():
    def check(number, frame):
        if number in (2, 15):
            raise ValueError(number)
        return number

    dataset = placed(rs.Dataset.range(17).map(lambda number: check(number, sys._getframe())))
    assert items(iter(dataset), 99) == [{"error": "ValueError"} if n in (2, 15) else n for n in range(17)]


def fails_at(*numbers):
    return lambda n: 1 // 0 if n in numbers else n


FAILED = {"error": "ZeroDivisionError"}
BATCHED = {
    "batch": lambda numbers, function: numbers.map(function).batch(4),
    "collate_fn": lambda numbers, function: numbers.map(function).batch(4, collate_fn=list),
    "padded_batch": lambda numbers, function: numbers.map(function).padded_batch(4),
    "map_and_batch": lambda numbers, function: numbers.apply(rs.map_and_batch(function, 4, 2)),
}


@pytest.mark.parametrize("kind", BATCHED)
def test_an_error_inside_a_batch_costs_only_its_own_element(placement, kind):
    dataset = placed(BATCHED[kind](rs.Dataset.range(13), fails_at(2, 3, 9, 12)), placement, chunk=1)
    expected = [FAILED, FAILED, [0, 1, 4, 5], FAILED, [6, 7, 8, 10], FAILED, [11]]
    assert items(iter(dataset)) == expected
    for taken in range(len(expected)) if placement == "local" else [2]:
        with iter(dataset) as before, iter(dataset) as after:
            items(before, taken)
            after.load_state_dict(json.loads(json.dumps(before.state_dict())))
            assert items(after) == expected[taken:]


def test_savepoints_keep_up_when_every_batch_has_an_error():
    dataset = rs.Dataset.range(10**6).map(lambda n: 1 // (n % 4 != 2)).batch(3)
    with iter(placed(dataset, chunk=2)) as iterator:
        items(iterator, 501)
        _, _, replayed, *_ = iterator.state_dict()["position"]
    assert replayed <= 4


def misspelt(n):
    return undefined  # noqa: F821


BROKEN = rs.Dataset.range(20).map(misspelt)


@pytest.mark.parametrize(
    "make",
    [
        lambda: BROKEN.ignore_errors(),
        lambda: BROKEN.batch(3).ignore_errors().cache().repeat().shuffle(5).prefetch(1),
        lambda: rs.Dataset.range(3).flat_map(lambda _: BROKEN.ignore_errors()),
        lambda: BROKEN.repeat().ignore_errors(),
    ],
    ids=["plain", "cached and endless", "inner", "endless errors"],
)
def test_ignore_errors_raises_when_the_loop_would_get_nothing_else(placement, make):
    dataset = placed(make(), placement)
    for _ in range(2):
        with pytest.raises(NameError, match="raise_after"), iter(dataset) as iterator:
            next(iterator)


def test_ignore_errors_is_quiet_when_the_loop_gets_something_or_it_is_told_to_be():
    assert list(placed(BROKEN.ignore_errors().concatenate(rs.Dataset.range(2)))) == [0, 1]
    assert list(placed(BROKEN.repeat(100).ignore_errors(raise_after=None))) == []
    assert list(placed(rs.Dataset.range(0).ignore_errors())) == []
    assert list(placed(rs.Dataset.range(1000).map(fails_at(*range(999))).ignore_errors())) == [999]


def test_errors_in_a_row_are_counted_across_a_checkpoint():
    dataset = rs.Dataset.range(11).map(fails_at(1, 2, 4, 5, 6, 7, 9)).ignore_errors(raise_after=3)
    dataset, expected = placed(dataset, chunk=1), [0, 3, FAILED, 8, 10]
    for taken in range(len(expected)):
        with iter(dataset) as before, iter(dataset) as after:
            assert items(before, taken) == expected[:taken]
            after.load_state_dict(json.loads(json.dumps(before.state_dict())))
            assert items(after) == expected[taken:]


@pytest.mark.parametrize("where", ["actors", "fused"])
@pytest.mark.parametrize(
    "then", [lambda d: d, lambda d: d.map(abs, 2), lambda d: d.cache()], ids=["loop", "workers", "cache"]
)
@pytest.mark.filterwarnings("ignore:Cache")
def test_an_element_that_cannot_be_pickled_is_one_error(ray_running, where, then):
    dataset = then(rs.Dataset.range(40).map(lambda n: threading.Lock() if n % 9 == 4 else n))
    expected = [{"error": "InvalidArgumentError"} if n % 9 == 4 else n for n in range(40)]
    assert items(iter(placed(dataset, where)), 99) == expected


def test_an_aiohttp_error_keeps_its_message():
    aiohttp, multidict, yarl = map(pytest.importorskip, ("aiohttp", "multidict", "yarl"))
    url, headers = yarl.URL("http://127.0.0.1/7"), multidict.CIMultiDictProxy(multidict.CIMultiDict())
    error = aiohttp.ClientResponseError(aiohttp.RequestInfo(url, "GET", headers, url), (), status=404)
    crossed = pickle.loads(pickle.dumps(Failure(error, "Map"))).error
    assert (type(crossed), crossed.status, str(crossed)) == (type(error), 404, str(error))
