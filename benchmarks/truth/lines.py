"""Functions whose lines do different kinds of work, each timed by a clock of its own."""

import functools
import hashlib
import io
import itertools
import json
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_TEXT = " ".join(f"word{number % 97} and" for number in range(400))
_VARIETY = 64  # a processor learns the branches of a single input, which no real loader lets it do
_NUMBERS = itertools.cycle(np.random.default_rng(0).random((_VARIETY, 20_000)))
_NESTED = json.dumps([{"id": number, "values": [0.5] * 8} for number in range(150)])
_PAIR = re.compile(r"(\w+) (\w+)")
_BYTES = bytes(100_000)


def _jpeg(seed: int) -> bytes:
    pixels = np.random.default_rng(seed).integers(255, size=(160, 160, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


_JPEGS = itertools.cycle([_jpeg(seed) for seed in range(_VARIETY)])


@functools.cache
def _tokenizer() -> Any:
    import tokenizers

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    pieces = [*"wordan0123456789", "wo", "wor", "word", "an", "and"]
    merges = [("w", "o"), ("wo", "r"), ("wor", "d"), ("a", "n"), ("an", "d")]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


# The work of each is in one line.


def python_loop(_: str) -> None:
    for number in range(4000): number * number % 7  # noqa: E701  # fmt: skip


def json_holds_gil(_: str) -> None:
    json.loads(_NESTED)


def regex_holds_gil(_: str) -> None:
    _PAIR.findall(_TEXT)


def hash_releases_gil(_: str) -> None:
    hashlib.sha256(_BYTES).digest()


def numpy_sort(_: str) -> None:
    np.sort(next(_NUMBERS))


def pillow_decode(_: str) -> None:
    Image.open(io.BytesIO(next(_JPEGS))).resize((96, 96))


def tokenize(_: str) -> None:
    _tokenizer().encode(_TEXT)


def read_file(path: str) -> None:
    Path(path).read_bytes()


def sleep(_: str) -> None:
    time.sleep(0.0005)


KINDS = (
    python_loop,
    json_holds_gil,
    regex_holds_gil,
    hash_releases_gil,
    numpy_sort,
    pillow_decode,
    tokenize,
    read_file,
    sleep,
)


class Work:
    """Calls each kind so many times for an element. It returns the seconds that each took."""

    def __init__(self, repeats: dict[str, int], path: str, length: int = 0) -> None:
        self._repeats, self._path, self._length = repeats, path, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, _: int) -> np.ndarray:
        times = [time.perf_counter()]
        for name, repeats in self._repeats.items():
            function = globals()[name]
            for _ in range(repeats):
                function(self._path)
            times.append(time.perf_counter())
        return np.diff(times)
