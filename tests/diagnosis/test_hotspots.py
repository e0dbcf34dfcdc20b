"""Naming the slow line. How closely the shares hold is measured in benchmarks/truth."""

import functools
import inspect
import io
import json
import pickle
import random
import re
import sys
import time

import numpy as np
import pytest
import torch
from helpers import eventually, placed
from PIL import Image, ImageFilter

import raydata_stats as rs
from raydata_stats.engine.sampling import sampler


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_hotspots.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def diagnosed(stats, dataset):
    stats.subscribe(iterator := iter(dataset))
    list(iterator)
    return stats.diagnose()


@pytest.mark.parametrize(
    ("placement", "calls", "workers"),
    [("local", None, "actors"), ("actors", None, "actors"), ("fused", 2, "actors"), ("fused", 2, "threads")],
)
def test_a_wait_is_charged_to_the_users_line(stats, placement, calls, workers):
    def load(x):
        json.dumps([x])
        time.sleep(0.04)
        return x

    diagnosis = diagnosed(stats, placed(rs.Dataset.range(40).map(load, calls, workers=workers), placement))
    first = diagnosis.hotspots[0]
    assert (first.function, first.location, first.call) == ("load", line_of(load, "sleep"), "time.sleep")
    assert first.share > 0.7 and first.waiting_share > 0.5
    assert re.search(rf"load at {first.location}, .*waiting in time.sleep", str(diagnosis))
    assert next(stage for stage in diagnosis.stages if "load" in stage.stage).memory > 1e7
    eventually(lambda: sys.getswitchinterval() == pytest.approx(0.005))  # Python's default


def test_a_stage_without_users_code_is_sampled_once_it_has_worked_a_while():
    profile = sampler.Profile(users_code=False)
    profile.start()
    try:
        profile.count_work(0.1)
        assert profile.is_on and not profile.is_sampled
        profile.count_work(1)
        assert profile.is_sampled
    finally:
        profile.stop()


class Compose:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x


class Filtering:
    def __call__(self, image):
        return image.filter(self.kind)


class Median(Filtering):
    kind = ImageFilter.MedianFilter(5)


class Pictures(torch.utils.data.Dataset):
    transform = Compose(Image.fromarray, Median(), np.array)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return self.transform(np.random.default_rng(index).integers(255, size=(80, 80, 3), dtype=np.uint8))


@pytest.mark.parametrize(("workers", "start"), [(0, None), (1, "fork"), (1, "spawn")])
def test_a_dataloaders_slow_step_is_named_by_its_class(workers, start):
    stats = rs.StatsAggregator(in_process=True)
    loader = torch.utils.data.DataLoader(Pictures(), 8, num_workers=workers, multiprocessing_context=start)
    assert len(list(stats.watch(loader))) == 12
    diagnosis = stats.diagnose()
    first = diagnosis.hotspots[0]
    assert [stage.stage for stage in diagnosis.stages] == ["Fetch(Pictures)", "Collate(default_collate)"]
    assert (diagnosis.bottleneck, stats.snapshot().stages[0].elements_out) == ("Fetch(Pictures)", 96)
    assert (first.function, first.location, first.call) == (
        "Median",
        line_of(Filtering, "image.filter"),
        "Image.filter",
    )
    assert first.waiting_share < 0.3 and loader.worker_init_fn is None


def test_a_librarys_step_is_named_by_its_class(stats):
    steps, image = (
        Compose(torch.nn.ReLU(), torch.nn.MaxPool2d(9, 1), torch.nn.Flatten()),
        torch.ones(1, 120, 120),
    )
    first = diagnosed(stats, placed(rs.Dataset.range(600).map(lambda _: steps(image)))).hotspots[0]
    assert (first.function, first.location) == ("MaxPool2d", line_of(Compose, "step(x)"))


def slow_collate(samples):
    time.sleep(0.02)
    return samples


def test_a_dataloader_gets_advice_on_its_workers():
    stats = rs.StatsAggregator(in_process=True)
    list(stats.watch(torch.utils.data.DataLoader(range(20), 2, collate_fn=slow_collate)))
    diagnosis = stats.diagnose()
    assert (
        diagnosis.bottleneck == "Collate(slow_collate)" and diagnosis.hotspots[0].function == "slow_collate"
    )
    assert [each.setting for each in diagnosis.advice] == ["num_workers"] and diagnosis.advice[
        0
    ].predicted_speedup > 2
    for persistent in False, True:
        loader = torch.utils.data.DataLoader(
            range(20),
            2,
            num_workers=1,
            worker_init_fn=lambda _: time.sleep(0.5),
            persistent_workers=persistent,
        )
        for _epoch in range(2):
            for _ in stats.watch(loader):
                time.sleep(0.02)
        assert [each.setting for each in stats.diagnose().advice] == ["persistent_workers"] * (not persistent)


@pytest.mark.parametrize("where", ["local", "stage", "worker", "dataloader"])
def test_a_stuck_stage_shows_its_stack(stats, tmp_path, where):
    def wait_for_file():
        while not (tmp_path / "go").exists():
            time.sleep(0.2)

    def load(x):
        return x if x < 1 else wait_for_file()

    if where == "dataloader":
        iterator = iter(
            stats.watch(torch.utils.data.DataLoader(range(9), None, collate_fn=load, num_workers=1))
        )
    else:
        dataset = rs.Dataset.range(9).map(load, 1 if where == "worker" else None).prefetch(1)
        stats.subscribe(iterator := iter(placed(dataset, "local" if where == "local" else "fused")))
    try:
        next(iterator)
        stack = eventually(lambda: stats.diagnose().stack)
        assert [line.split()[0] for line in stack[:2]] == ["load", "wait_for_file"]
        assert "    in wait_for_file at test_hotspots.py" in str(stats.diagnose())
    finally:
        (tmp_path / "go").touch()


class Holder:
    __slots__ = ("parts",)

    def __init__(self, x):
        self.parts = {"inner": [np.zeros(5000 + x), set(range(2000))]}


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Image.new("RGB", (200 + x, 100)),
        Holder,
        lambda x: {"ids": list(range(900))},
        lambda x: io.BytesIO(bytes(30_000 + x)),
    ],
    ids=["image", "slots", "tokens", "extension type"],
)
def test_the_size_of_a_cache_is_right_for_any_object(stats, make):
    diagnosis = diagnosed(stats, placed(rs.Dataset.range(40).map(lambda x: time.sleep(0.005) or make(x))))
    stored = sum(len(pickle.dumps(make(x))) for x in range(40))
    assert stats.snapshot().stages[-1].bytes_out == pytest.approx(stored, rel=0.3)
    assert diagnosis.advice[-1].setting == "cache"


@pytest.mark.parametrize("count", [30, 10**6])
def test_a_cache_of_unknown_size_is_advised_only_after_a_whole_pass(stats, count):
    dataset = rs.Dataset.range(count).filter(bool).map(lambda x: time.sleep(0.005) or x)
    advice = diagnosed(stats, placed(dataset.take(40))).advice
    assert ("cache" in [each.setting for each in advice]) == (count == 30)


@pytest.mark.parametrize(
    "draw",
    [random.random, np.random.random, functools.partial(torch.rand, 1)],
    ids=["random", "numpy", "torch"],
)
@pytest.mark.parametrize("calls", [None, 2])
def test_no_cache_is_advised_after_a_global_generator(stats, draw, calls):
    dataset = rs.Dataset.range(40).map(lambda x: (draw(), x)[1], calls).map(lambda x: time.sleep(0.005))
    advice = diagnosed(stats, placed(dataset)).advice
    assert advice and "cache" not in [each.setting for each in advice]


def test_nor_after_one_on_worker_actors(stats):
    diagnosis = diagnosed(
        stats, placed(rs.Dataset.range(60).map(lambda x: time.sleep(0.01) or np.random.rand(), 2), "fused")
    )
    assert diagnosis.advice and "cache" not in [each.setting for each in diagnosis.advice]


def test_memory_that_keeps_growing_is_pointed_out(stats):
    def leak(x, kept=[]):  # noqa: B006
        kept.append(np.ones(100_000))
        time.sleep(0.03)

    text = str(diagnosed(stats, rs.Dataset.range(200).map(leak).map(bool)))
    assert text.count("Memory keeps growing") == 1 and "in the process of Map(leak): from" in text
