"""Which settings `tune` tries and chooses, for loaders whose rates are given by a formula."""

import contextlib

import pytest

from raydata_stats.diagnosis.trials import Setting, Trial, chosen, settings, spelled


def tried(rate, at_once=1, start_share=0.0, fits=lambda setting: True):
    done, trial, due = [], None, settings(Setting(0), 16, 100, at_once)
    with contextlib.suppress(StopIteration):
        while True:
            setting = due.send(trial)
            trial = Trial(setting, min(rate(setting), 100), 0, start_share) if fits(setting) else None
            done += [trial] * bool(trial)
    return done


@pytest.mark.parametrize(
    ("rate", "more", "expected"),
    [
        (lambda each: 20 * max(each.num_workers, 0.8), {}, Setting(6)),
        (lambda each: 20 * min(max(each.num_workers, 0.8), 2), {}, Setting(2)),
        (lambda each: 97 if each.num_workers else 96, {}, Setting(0)),
        (
            lambda each: 10 + 20 * each.num_workers * (1 + each.persistent_workers),
            {"start_share": 0.5},
            Setting(3, 2, True),
        ),
        (lambda each: 50 + 2 * each.num_workers * each.prefetch_factor, {"at_once": 32}, Setting(1, 32)),
        (lambda each: 10 + 10 * each.num_workers, {"fits": lambda each: each.num_workers < 4}, Setting(3)),
    ],
    ids=["waits", "two cores", "cheap", "short epochs", "accumulation", "little memory"],
)
def test_the_least_setting_near_the_best_is_chosen(rate, more, expected):
    done = tried(rate, **more)
    assert chosen(done).setting == expected and len(done) <= 10


def test_a_setting_is_spelled_with_what_changes():
    assert spelled(Setting(4)) == "num_workers=4"
    assert spelled(Setting(0), Setting(4, 2, True)) == "num_workers=0, persistent_workers=False"
