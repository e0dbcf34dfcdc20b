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
from raydata_stats.engine.failure import Failure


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
