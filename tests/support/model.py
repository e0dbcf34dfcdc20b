"""Random pipelines of ints, and what a single thread would make of them in plain Python.

A recipe is `(operator, argument, *inputs)`. The model's generators are lazy, so what it has recorded when it
yields an item is what the central promise says of that moment.
"""

import asyncio
import dataclasses
import itertools
import random
import time
from collections import Counter, defaultdict, deque

import numpy as np
from forms import FORMS, Pack

import raydata_stats as rs

ERROR = {"error": "ValueError"}
_END = object()
_UNARY = [
    "map",
    "parallel_map",
    "threaded_map",
    "uneven_map",
    "uneven_threaded_map",
    "async_map",
    "async_flaky_map",
    "failing_map",
    "recording_map",
    "random_map",
    "flaky_map",
    "reusing_map",
    "filter",
    "batch",
    "padded_batch",
    "map_and_batch",
    "bucket",
    "pack",
    "pack_whole",
    "scan",
    "take_while",
    "unbatch",
    "repeat",
    "shuffle",
    "take",
    "skip",
    "shard",
    "enumerate",
    "cache",
    "prefetch",
    "ignore_errors",
    "latency",
    "bytes",
]
_NESTING = ["flat_map", "interleave", "parallel_interleave"]
_JOINING = ["zip", "concatenate", "sample"]
_SOURCES = [
    "range",
    "slices",
    "generator",
    "reusing_generator",
    "source",
    "bulk_source",
    "tensor",
    "async_source",
    "async_generator",
]
OPERATORS = [*_SOURCES, *_UNARY, *_NESTING, *_JOINING]


def random_recipe(seed, size=6, last=None):
    rng, names = random.Random(seed), itertools.count()

    def make(size, operator=None):
        name = f"s{next(names)}"
        if operator is None:
            operator = rng.choice(_SOURCES if size <= 1 else [*_UNARY, *_NESTING, *_JOINING])
        if operator in _SOURCES:
            return operator, (name, rng.choice([0, 1, 5, 13, 40, 70]))
        argument = name, rng.choice([1, 2, 2, 3, 4, 7])
        if operator in _JOINING:
            return operator, argument, make(size // 2), make(size // 2)
        return operator, argument, make(size - 1)

    return make(size, last)


def _fails(x, n):
    if x % (n + 3) == 1:
        raise ValueError(x)
    return x


def _is_unlucky(token, leg):
    return (token + leg) % 5 == 0


def _flaky(leg):
    """Fails the first try at some positions, which are others in each leg of a run that is resumed."""
    tried = set()

    def function(x, rng):
        if _is_unlucky(token := int(rng.integers(2**62)), leg) and token not in tried:
            tried.add(token)
            raise ValueError(x)
        return x

    return function


def _pause(x):
    """Seconds. A slow call is overtaken by more tasks than its workers have in flight."""
    return 0.01 * (x % 11 == 2)


def _uneven(x, n):
    time.sleep(_pause(x))
    return _fails(x, n)


async def _async_generator(write, length):
    for x in range(length):
        await asyncio.sleep(0)
        yield write(x)


def _records(x, name):
    rs.add_to_histogram(name, [x] * (x % 3))
    rs.increment_counter(name, "seen", 2)
    rs.add_scalar(f"{name}_last", x)
    return x


def _inner(x, name):
    numbers = rs.Dataset.range(x, x + x * x % 23).map(lambda y: _fails(y, 14))
    return numbers.apply(rs.bytes_produced_stats(name)).shuffle(2, seed=1)


def _total(batch):
    return int(np.sum(batch)) % 1000


def _tokens(x):
    return list(range(x, x + x % 9))


def _weighted(row):
    return int(np.sum(row["tokens"] * row["segment_ids"] + row["positions"])) % 1000


def _summed(state, x, n):
    """It changes its state in place, but not in a call that fails."""
    state["sum"] += _fails(x, n + 4)
    return state, state["sum"] % 1000


def _reusing(numbers, n):
    """Adds n + 1. One function refills what it returns, and the next two change what they are given."""
    size = 5000 if n % 2 else 2  # 40 kB, or 16 bytes
    kept = {"array": np.zeros(size, int), "queue": deque(maxlen=1), "table": np.ones((2, size), int)}

    def refill(x):
        kept["array"].fill(x)
        kept["queue"].append(n)
        return {"x": kept["array"], "n": kept["queue"], "one": [kept["table"][x % 2]]}

    def change(row):
        row["one"][0] += row["x"]
        row["n"][0] += row["one"][0][-1]
        return row

    return numbers.map(refill).map(change).map(lambda row: int(row["n"].pop()))


def _refilling(write, length):
    kept = [[None]]
    for kept[0][0] in map(write, range(length)):
        yield kept


class _InBulk:
    def __init__(self, length, write):
        self.length, self.write = length, write

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.write(_fails(index, 20))

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class _Awaited(_InBulk):
    async def __getitem__(self, index):
        await asyncio.sleep(_pause(index))
        return super().__getitem__(index)


def build(recipe, form=None, leg=0):
    """With the name of a form, the ints are written in it between the stages, and packed into blocks."""
    dataset = _build(recipe, form, leg)
    return dataset if form is None else dataset.map(lambda element: FORMS[form].read(element))


def _build(recipe, form, leg):
    operator, (name, n), *inputs = recipe
    a, b = [*(_build(each, form, leg) for each in inputs), None, None][:2]

    def read(element):
        return element if form is None else FORMS[form].read(element)

    def write(x):
        return x if form is None else FORMS[form].write(int(x))

    def written(dataset):
        return dataset if form is None else dataset.map(write)._then(Pack, None)

    def on_ints(function):
        return lambda element, *more: write(function(read(element), *more))

    # Stored states hold the names of these three.
    total = _total if form is None else lambda batch: write(_total(FORMS[form].number(batch)))
    padded_total = _total if form is None else lambda rows: write(_total(rows))
    inner = lambda element: written(_inner(read(element), name))  # noqa: E731

    def scanned(state, element):
        state, x = _summed(state, read(element), n)
        return state, write(x)

    async def awaited(element):
        await asyncio.sleep(_pause(x := read(element)))
        return write(_fails(_records(x, name), n))

    flaky = on_ints(_flaky(leg))

    async def awaited_flaky(element, rng):
        await asyncio.sleep(_pause(read(element)))
        return flaky(element, rng)

    def packed(split):
        rows = a.map(lambda x: _tokens(read(x)) * (1 + 2 * split)).pack(
            n + 7, drop_remainder=n % 2, split=split, name=name
        )
        return rows.map(lambda row: write(_weighted(row)))

    if operator in ("batch", "map_and_batch") and form and not FORMS[form].batches:
        a, total = a.map(read), lambda batch: FORMS[form].write(_total(batch))
        fails = lambda x: _fails(x, 9)  # noqa: E731
    else:
        fails = on_ints(lambda x: _fails(x, 9))
    dataset = {
        "range": lambda: written(rs.Dataset.range(n)),
        "slices": lambda: written(rs.Dataset.from_tensor_slices(np.arange(n))),
        "generator": lambda: rs.Dataset.from_generator(lambda: map(write, range(n))),
        "reusing_generator": lambda: rs.Dataset.from_generator(_refilling, args=(write, n)).map(
            lambda kept: kept[0].pop()
        ),
        "source": lambda: rs.Dataset.from_source(list(map(write, range(n))), shuffle=True, seed=3),
        "bulk_source": lambda: rs.Dataset.from_source(_InBulk(n, write), shuffle=True, seed=3),
        "bucket": lambda: (
            a.map(lambda x: _tokens(read(x)))
            .bucket_by_sequence_length(len, [2, 6], [n, 2, 9], drop_remainder=n == 3, name=name)
            .map(padded_total)
        ),
        "pack": lambda: packed(True),
        "pack_whole": lambda: packed(False),
        "scan": lambda: a.scan({"sum": n}, scanned),
        "take_while": lambda: a.take_while(lambda x: _fails(read(x), 9) != 5 * n),
        "tensor": lambda: rs.Dataset.from_tensors(n).map(write) if form else rs.Dataset.from_tensors(n),
        "map": lambda: a.map(on_ints(lambda x: x + n)),
        "parallel_map": lambda: a.map(on_ints(lambda x: _fails(x, n)), num_parallel_calls=2, name=name),
        "threaded_map": lambda: a.map(on_ints(lambda x: _fails(x, n)), 3, workers="threads", name=name),
        "uneven_map": lambda: a.map(on_ints(lambda x: _uneven(x, n)), 2, name=name),
        "uneven_threaded_map": lambda: a.map(
            on_ints(lambda x: _uneven(x, n)), 3, workers="threads", name=name
        ),
        "async_map": lambda: a.map(awaited, n * n, name=name),
        "async_flaky_map": lambda: a.random_map(awaited_flaky, seed=n),
        "async_source": lambda: rs.Dataset.from_source(_Awaited(n, write), shuffle=True, seed=3),
        "async_generator": lambda: rs.Dataset.from_generator(_async_generator, args=(write, n)),
        "failing_map": lambda: a.map(on_ints(lambda x: _fails(x, n))),
        "recording_map": lambda: a.map(on_ints(lambda x: _records(x, name))),
        "reusing_map": lambda: written(_reusing(a.map(read), n)),
        "random_map": lambda: a.random_map(on_ints(lambda x, rng: x + int(rng.integers(9))), seed=n),
        "flaky_map": lambda: a.random_map(on_ints(_flaky(leg)), seed=n),
        "filter": lambda: a.filter(lambda x: read(x) % (n + 1), name=name),
        "batch": lambda: a.batch(n, drop_remainder=n % 2).map(total),
        "padded_batch": lambda: a.map(lambda x: [read(x)] * (read(x) % 3)).padded_batch(n).map(padded_total),
        "map_and_batch": lambda: a.apply(rs.map_and_batch(fails, n, name=name)).map(total),
        "unbatch": lambda: written(a.map(lambda x: np.arange(read(x) % (n + 1))).unbatch()),
        "repeat": lambda: a.repeat(n % 4),
        "shuffle": lambda: a.shuffle(n * n, seed=n),
        "take": lambda: a.take(n * 3),
        "skip": lambda: _making_all(a.skip(n * 2)),
        "shard": lambda: a.shard(n, n // 2),
        "enumerate": lambda: a.enumerate(n).map(lambda i, x: write(i + read(x))),
        "cache": lambda: a.cache(),
        "prefetch": lambda: a.prefetch(n, name=name),
        "ignore_errors": lambda: a.ignore_errors(name=name, raise_after=None),
        "latency": lambda: a.apply(rs.latency_stats(f"{name}_latency")),
        "bytes": lambda: a.apply(rs.bytes_produced_stats(name)),
        "flat_map": lambda: a.flat_map(inner),
        "interleave": lambda: a.interleave(inner, n, n % 3 + 1),
        "parallel_interleave": lambda: a.interleave(inner, n, n % 3 + 1, 2),
        "zip": lambda: rs.Dataset.zip(a, b).map(lambda x, y: write(read(x) + 2 * read(y))),
        "concatenate": lambda: a.concatenate(b),
        "sample": lambda: rs.Dataset.sample_from_datasets([a, b], [1, n], n, n == 4),
    }[operator]()
    return dataset if form is None else dataset._then(Pack, None)


def exact(snapshot):
    """What does not depend on timing, in the form of `Model.recorded`."""
    found = Counter()
    for name, histogram in snapshot.histograms.items():
        found[name, "count"] = histogram.count
        if not name.endswith(("execution_time", "buffer_utilization", "_latency", "padding_share")):
            found[name, "sum"] = histogram.sum
    for name, value in snapshot.scalars.items():
        if name.endswith(("_elements", "_last")):
            found[name, "scalar"] = value
    for name, labels in snapshot.counters.items():
        for label, value in labels.items():
            if not label.endswith("_delivered"):
                found[name.removeprefix("/tensorflow/"), label.rpartition(": ")[2]] += value
    return found


class Model:
    def __init__(self, form=None, release=None):
        """With a `release`, the format of its checkpoints, it behaves as that did."""
        self._size = FORMS[form or "numbers"].size
        self.leg = 0
        self.legacy_random, self.errors_lose_batch = release == 1, release is not None
        self.recorded = Counter()
        self._caches = {}

    def run(self, recipe, path=(0,)):
        operator, (name, n), *inputs = recipe
        if operator in ("repeat", "cache"):
            return getattr(self, f"_{operator}")(name, n, path, inputs[0])
        if operator in ("random_map", "flaky_map", "async_flaky_map"):
            entropy = [n, len(path), *path, *([] if self.legacy_random else _shards(recipe))]
            return getattr(self, f"_{operator.removeprefix('async_')}")(entropy, self.run(inputs[0], path))
        return getattr(self, f"_{operator}")(name, n, path, *(self.run(each, path) for each in inputs))

    def _each(self, source, function, timing=None, called="<lambda>"):
        for x in source:
            if x is not ERROR:
                if timing:
                    self.recorded[f"{timing}::{called}::execution_time", "count"] += 1
                try:
                    x = function(x)
                except ValueError:
                    x = ERROR
            yield x

    def _range(self, name, n, path):
        return iter(range(n))

    _slices = _generator = _reusing_generator = _async_generator = _range

    def _source(self, name, n, path):
        draws = _bits(3, path).random_raw(n).tolist()
        return iter(sorted(range(n), key=draws.__getitem__))

    def _bulk_source(self, name, n, path):
        return self._each(self._source(name, n, path), lambda x: _fails(x, 20))

    _async_source = _bulk_source

    def _tensor(self, name, n, path):
        return iter([n])

    def _map(self, name, n, path, source):
        return self._each(source, lambda x: x + n)

    def _reusing_map(self, name, n, path, source):
        return self._each(source, lambda x: x + n + 1)

    def _failing_map(self, name, n, path, source):
        return self._each(source, lambda x: _fails(x, n))

    def _parallel_map(self, name, n, path, source):
        return self._each(source, lambda x: _fails(x, n), name)

    _threaded_map = _uneven_map = _uneven_threaded_map = _parallel_map

    def _async_map(self, name, n, path, source):
        recorded = self._recording_map(name, n, path, source)
        return self._each(recorded, lambda x: _fails(x, n), name, "awaited")

    def _recording_map(self, name, n, path, source):
        for x in source:
            if x is not ERROR:
                if x % 3:
                    self.recorded[name, "count"] += x % 3
                    self.recorded[name, "sum"] += x * (x % 3)
                self.recorded[name, "seen"] += 2
                self.recorded[f"{name}_last", "scalar"] = x
            yield x

    def _random_map(self, entropy, source):
        for position, x in enumerate(source):
            yield (x if x is ERROR else x + int(np.random.default_rng([*entropy, position]).integers(9)))

    def _flaky_map(self, entropy, source):
        for position, x in enumerate(source):
            token = int(np.random.default_rng([*entropy, position]).integers(2**62))
            yield ERROR if _is_unlucky(token, self.leg) else x

    def _filter(self, name, n, path, source):
        counts = defaultdict(int)
        for x in source:
            if x is not ERROR:
                label = "filtered_elements" if x % (n + 1) else "dropped_elements"
                counts[label] += 1
                self.recorded[name, label] += 1
                self.recorded[f"{name}::{label}", "scalar"] = counts[label]
            if x is ERROR or x % (n + 1):
                yield x

    def _batch(self, name, n, path, source, drops=None):
        held = []
        for x in source:
            if x is ERROR:
                yield x
                held = [] if self.errors_lose_batch else held
            elif len(held := [*held, x]) == n:
                yield _total(held)
                held = []
        if held and not (n % 2 if drops is None else drops):
            yield _total(held)

    def _padded_batch(self, name, n, path, source):
        return self._batch(name, n, path, self._each(source, lambda x: x * (x % 3)), False)

    def _map_and_batch(self, name, n, path, source):
        results = self._each(source, lambda x: _fails(x, 9), name)
        if not self.errors_lose_batch:
            yield from self._batch(name, n, path, results, False)
        while group := list(itertools.islice(results, n)):
            yield ERROR if ERROR in group else _total(group)

    def _padded(self, name, values, size):
        self.recorded[name, "values"] += values
        self.recorded[name, "padding"] += size - values
        self.recorded[f"{name}::padding_share", "count"] += 1

    def _bucket(self, name, n, path, source):
        def batch(rows):
            self._padded(name, sum(map(len, rows)), len(rows) * max(map(len, rows)))
            return sum(map(sum, rows)) % 1000

        buckets = defaultdict(list)
        for x in source:
            if x is ERROR:
                yield x
                continue
            buckets[index := (x % 9 >= 2) + (x % 9 >= 6)].append(_tokens(x))
            if len(buckets[index]) == [n, 2, 9][index]:
                yield batch(buckets.pop(index))
        yield from (batch(buckets[index]) for index in sorted(buckets) if n != 3)

    def _pack(self, name, n, path, source, split=True):
        def row():
            room, total, segment = n + 7, 0, 0
            while room and waiting and (split or len(waiting[0]) <= room):
                tokens, waiting[0], segment = waiting[0][:room], waiting[0][room:], segment + 1
                total += sum(token * segment + position for position, token in enumerate(tokens))
                room -= len(tokens)
                if not waiting[0]:
                    del waiting[0]
            self._padded(name, n + 7 - room, n + 7)
            return total % 1000

        waiting = []
        for x in source:
            if x is ERROR:
                yield x
            elif x % 9:
                waiting.append(_tokens(x) * (1 + 2 * split))
            while sum(map(len, waiting)) >= n + 7:
                yield row()
        if waiting and not n % 2:
            yield row()

    def _pack_whole(self, name, n, path, source):
        return self._pack(name, n, path, source, split=False)

    def _scan(self, name, n, path, source):
        state = {"sum": n}
        return self._each(source, lambda x: _summed(state, x, n)[1])

    def _take_while(self, name, n, path, source):
        return itertools.takewhile(lambda x: x != 5 * n, self._each(source, lambda x: _fails(x, 9)))

    def _unbatch(self, name, n, path, source):
        for x in source:
            yield from [x] if x is ERROR else range(x % (n + 1))

    def _repeat(self, name, n, path, recipe):
        for number in range(n % 4):
            yield from self.run(recipe, (*path, number))

    def _cache(self, name, n, path, recipe):
        if name in self._caches:
            yield from self._caches[name]
            return
        kept = []
        for x in self.run(recipe, path):
            kept.append(x)
            yield x
        if not any(x is ERROR for x in kept):
            self._caches[name] = kept

    def _shuffle(self, name, n, path, source, size=None):
        size, bits, buffer, hole = size or n * n, _bits(n, path), [], None
        for x in source:
            if x is ERROR:
                yield x
                continue
            if hole is None:
                buffer.append(x)
            else:
                buffer[hole] = x
            if len(buffer) == size:
                hole = bits.random_raw() % size
                yield buffer[hole]
        if hole is not None:
            del buffer[hole]
        draws = bits.random_raw(len(buffer)).tolist()
        yield from (buffer[index] for index in sorted(range(len(buffer)), key=draws.__getitem__))

    def _take(self, name, n, path, source):
        left = n * 3
        for x in source:
            yield x
            if not (left := left - (x is not ERROR)):
                return

    def _skip(self, name, n, path, source):
        numbers = itertools.count()
        return (x for x in source if x is ERROR or next(numbers) >= n * 2)

    def _shard(self, name, n, path, source):
        numbers = itertools.count()
        return (x for x in source if x is ERROR or next(numbers) % n == n // 2)

    def _enumerate(self, name, n, path, source):
        return (x if x is ERROR else i + x for i, x in enumerate(source, n))

    def _prefetch(self, name, n, path, source):
        return self._counted(f"{name}::buffer_utilization", source)

    def _ignore_errors(self, name, n, path, source):
        for x in source:
            if x is ERROR:
                self.recorded[name, "ValueError"] += 1
            else:
                yield x

    def _latency(self, name, n, path, source):
        return self._counted(f"{name}_latency", source)

    def _counted(self, name, source):
        for x in source:
            self.recorded[name, "count"] += 1
            yield x

    def _bytes(self, name, n, path, source, size=None):
        for x in source:
            if x is not ERROR:
                self.recorded[name, "count"] += 1
                self.recorded[name, "sum"] += size or self._size(x)
            yield x

    def _flat_map(self, name, n, path, source):
        return self._interleave(name, 1, path, source)

    def _interleave(self, name, n, path, source):
        outer, cycle, turn = enumerate(source), [None] * n, 0
        while outer or any(cycle):
            while cycle[turn] is None and outer:
                number, x = next(outer, (None, _END))
                if x is _END:
                    outer = None
                elif x is ERROR:
                    yield x
                else:
                    numbers = self._failing_map(name, 14, path, range(x, x + x * x % 23))
                    cycle[turn] = self._shuffle(
                        name, 1, (*path, number), self._bytes(name, n, path, numbers, 8), 2
                    )
            taken = 0
            while cycle[turn] and taken < n % 3 + 1:
                if (x := next(cycle[turn], _END)) is _END:
                    cycle[turn] = None
                else:
                    taken += x is not ERROR
                    yield x
            turn = (turn + 1) % n

    _parallel_interleave = _interleave

    def _zip(self, name, n, path, a, b):
        return (ERROR if ERROR in (x, y) else x + 2 * y for x, y in zip(a, b, strict=False))

    def _concatenate(self, name, n, path, a, b):
        return itertools.chain(a, b)

    def _sample(self, name, n, path, *sources):
        weights, bits = [1, n], _bits(n, path)
        while any(weights):
            pick = int((bits.random_raw() >> 11) / 2**53 >= weights[0] / sum(weights))
            if (x := next(sources[pick], _END)) is not _END:
                yield x
            elif n == 4:
                return
            else:
                weights[pick] = 0


def _making_all(skip):
    """The model calls its maps on skipped elements. `test_spared_calls.py` checks a skip that does not."""
    return rs.Dataset(dataclasses.replace(skip._node, spares_calls=False))


def _shards(recipe):
    operator, (_, n), *inputs = recipe
    earlier = [part for each in inputs for part in _shards(each)]
    return [*earlier, n, n // 2] if operator == "shard" and n > 1 else earlier


def _bits(seed, path):
    return np.random.PCG64([seed, len(path), *path])
