"""The real trainers, on one rank and on two. Each script runs all its cases, since its imports are slow."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROWS, BATCH, EPOCHS = 48, 4, 3


def steps(ranks):
    return ROWS // BATCH // len(ranks)


def check_epochs(ranks):
    """`ranks` has each rank's batches. Every epoch must hold every row once, in an order of its own."""
    each = steps(ranks)
    epochs = [
        [x for seen in ranks for batch in seen[n * each : (n + 1) * each] for x in batch]
        for n in range(EPOCHS)
    ]
    assert [len(seen) for seen in ranks] == [EPOCHS * each] * len(ranks)
    assert [sorted(epoch) for epoch in epochs] == [list(range(ROWS))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS


@pytest.fixture(scope="module")
def lightning_runs(on_ranks, tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp("lightning") for ranks in (1, 2)}
    return {
        ranks: (on_ranks(ranks, "under_lightning.py", folder=folder), folder)
        for ranks, folder in folders.items()
    }


@pytest.fixture(params=[1, 2])
def lightning(request, lightning_runs):
    return lightning_runs[request.param][0]


@pytest.fixture(scope="module", params=[1, 2])
def hugging_face(request, on_ranks):
    return on_ranks(request.param, "under_hugging_face.py")


@pytest.mark.parametrize("loader", ["sized", "unsized", "watched"])
def test_lightning_resumes_exactly(lightning, loader):
    check_epochs([rank[loader]["unbroken"] for rank in lightning])
    each = steps(lightning)
    for runs in (rank[loader] for rank in lightning):
        assert runs[f"step={each + 2}"] == runs["unbroken"][each + 2 :]
        assert runs[f"step={2 * each}"] == runs["epoch=1"] == runs["unbroken"][2 * each :]
        # Lightning counts the epoch in which max_steps stopped it as done.
        assert runs["stopped"] == runs["unbroken"][2 * each :]
        assert runs["continued"] == runs["unbroken"][each + 2 : 2 * each + 1]


def test_further_iterators_under_lightning_change_no_epoch(lightning):
    each = steps(lightning)
    for rank in lightning:
        for busy, plain in ("busy", "sized"), ("busy unsized", "unsized"):
            unbroken = rank[plain]["unbroken"]
            assert rank[busy] == [unbroken, unbroken[each + 2 :], unbroken[2 * each :]]
        assert rank["reloaded"] == rank["sized"]["unbroken"]


def test_lightnings_validation_is_a_loop_of_its_own(lightning):
    for rank in lightning:
        assert rank["stepping"]["validated"] < rank["stepping"]["validation"] >= 0.2


def test_lightning_keeps_the_state_of_every_rank(lightning_runs, on_ranks):
    saved, folder = lightning_runs[2]
    assert all(rank["unseeded"][1] == rank["unseeded"][0][2:] for rank in saved)
    resumed = on_ranks(1, "under_lightning.py", folder / "unseeded/step=2.ckpt", "unseeded")
    got = [*(rank["unseeded"][0][:2] for rank in saved), *resumed]
    assert sorted(x for rank in got for batch in rank for x in batch) == list(range(ROWS))


def test_accelerate_and_distributed_checkpoints_keep_the_state_of_every_rank(on_ranks, tmp_path):
    before, after = (on_ranks(ranks, "saving_all_ranks.py", folder=tmp_path) for ranks in (2, 3))
    for way in "accelerate", "distributed":
        assert sorted(x for rank in before + after for x in rank[way]) == list(range(ROWS))
    assert all(rank["on rank 0 alone"] == rank["unbroken"] for rank in before)


def test_lightning_with_actors_a_limit_and_a_cache(lightning):
    for rank in lightning:
        assert rank["on actors"] == rank["sized"]["unbroken"][steps(lightning) + 2 :]
        assert rank["limited"][1] == rank["limited"][0][2:]
        assert rank["calls before a cache"] == ROWS // len(lightning)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_lightning_resumes_on_another_number_of_ranks(lightning_runs, on_ranks, before, after):
    saved, folder = lightning_runs[before]
    each = steps(saved)
    resumed = on_ranks(after, "under_lightning.py", folder / f"sized/step={each + 2}.ckpt")
    rows = [x for rank in saved for batch in rank["sized"]["unbroken"][each : each + 2] for x in batch]
    assert sorted(rows + [x for rank in resumed for batch in rank for x in batch]) == sorted(
        [*range(ROWS)] * 2
    )


@pytest.mark.parametrize("tag", ["in the hook", "given to fit"])
def test_watching_a_dataloader_under_lightning_changes_nothing(lightning, tag):
    check_epochs([rank[tag]["seen"] for rank in lightning])
    for number, rank in enumerate(lightning):
        assert rank[tag] == {
            "seen": rank["DataLoader"],
            "delivered": EPOCHS * steps(lightning),
            "rank": number if len(lightning) > 1 else None,
            "stages": ["Fetch(Rows)", "Collate(default_collate)"],
        }


@pytest.mark.parametrize(
    "case",
    [
        "train_dataset",
        "not dispatched",
        "endless",
        "get_train_dataloader",
        "ours watched",
        "theirs watched",
        "accelerate",
    ],
)
def test_hugging_face_resumes_exactly(hugging_face, case):
    check_epochs([rank[case][0] for rank in hugging_face])
    for unbroken, resumed in (rank[case] for rank in hugging_face):
        assert resumed == unbroken[steps(hugging_face) + 2 :]


def test_watching_under_hugging_face_changes_nothing_and_survives_a_rebuild(hugging_face):
    for rank in hugging_face:
        assert (
            rank["theirs watched"] == rank["theirs"] and rank["ours watched"] == rank["get_train_dataloader"]
        )
        assert rank["prepared watched"] == rank["prepared plain"]
        assert rank["measured after resuming"]["delivered"] == steps(hugging_face) - 2
        assert rank["measured after prepare"]["delivered"] == EPOCHS * steps(hugging_face)
        assert rank["measured after prepare"]["stages"][0] == "Fetch(Rows)"


def test_accelerate_shards_once_and_says_what_it_cannot_do(hugging_face):
    check_epochs([rank["prepared"] for rank in hugging_face])
    for rank in hugging_face:
        assert rank["prepared from epoch 1"] == rank["prepared"][steps(hugging_face) :]
    reasons = ["reads ahead", "would shard it again"][: len(hugging_face)]
    for rank in hugging_face:
        assert [reason in text for reason, text in zip(reasons, rank["refusals"], strict=True)] == [
            True
        ] * len(reasons)
    assert any("End the pipeline with repeat()" in text for text in hugging_face[0]["warnings"])


@pytest.mark.parametrize("how", ["run", "watch and to_torch"])
def test_lightning_spawns_workers_with_a_collate_fn_that_is_a_method(environment, tmp_path, how):
    launcher = ["-m", "raydata_stats.cli", "run"] * (how == "run")
    command = [sys.executable, *launcher, Path(__file__).with_name("spawning_lightning.py"), how]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads((tmp_path / "0.json").read_text()) == [ROWS // BATCH, list(range(ROWS))]
    assert how != "run" or "Fetch(Rows)" in done.stderr
