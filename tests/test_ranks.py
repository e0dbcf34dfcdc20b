"""Telling from the launcher whether this process is one rank of several."""

import multiprocessing
import os
import warnings

import pytest

from raydata_stats import ranks
from raydata_stats.actors.cluster.start import START_COMMAND, _check_that_own_ray_is_meant


@pytest.mark.parametrize(
    ("variables", "rank", "warns"),
    [
        ({}, None, False),
        ({"RANK": "3"}, None, False),
        ({"RANK": "3", "WORLD_SIZE": "4"}, 3, True),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "0"}, None, True),  # Lightning
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, 1, True),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, None, False),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, 0, True),
    ],
    ids=str,
)
def test_a_rank_knows_its_number_and_is_warned_before_it_starts_a_ray(monkeypatch, variables, rank, warns):
    monkeypatch.setattr(os, "environ", variables)
    assert ranks.default_rank() == rank
    with warnings.catch_warnings(record=True, action="always") as caught:
        _check_that_own_ray_is_meant()
    assert [str(each.message).endswith(START_COMMAND) for each in caught] == [True] * warns


def test_a_spawned_process_may_be_one_of_several():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(ranks.one_of_several)


@pytest.mark.parametrize(
    ("variables", "shard"),
    [
        ({}, (1, 0)),
        ({"RANK": "3", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (4, 3)),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, (2, 1)),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "1", "NODE_RANK": "1"}, None),
        ({"WORLD_SIZE": "4", "SLURM_PROCID": "2", "SLURM_NTASKS": "4"}, (4, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, (1, 0)),  # sbatch without srun
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "ENVIRONMENT": "BATCH"}, (4, 1)),
        ({"PMI_RANK": "1", "PMI_SIZE": "3"}, (3, 1)),
        ({"WORLD_SIZE": "2"}, None),
    ],
    ids=str,
)
def test_the_shard_that_auto_stands_for(monkeypatch, variables, shard):
    monkeypatch.setattr(os, "environ", variables)
    assert ranks.own_shard() == shard
