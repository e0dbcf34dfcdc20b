"""One real cluster of three nodes. Each test is a job of its own; most assertions are in cluster_jobs.py."""

import re
from pathlib import Path

import pytest
from tensorboard.compat.proto.summary_pb2 import Summary

JOBS = Path(__file__).with_name("cluster_jobs.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "job",
    [
        "stages_on_different_nodes",
        "workers_spread",
        "large_arrays_once_for_each_node",
        "large_results_pass_by_reference",
        "missing_resources",
        "a_path_that_only_the_driver_sees",
        "in_the_callers_placement_group",
        "a_working_dir",
    ],
)
def test_job(cluster, job):
    cluster.run(JOBS, job)


def test_a_second_job_reads_by_name_what_the_first_recorded(cluster):
    cluster.run(JOBS, "record")
    read = "import raydata_stats as rs; print(rs.StatsAggregator('kept').get_summary().hex())"
    values = {value.tag: value for value in Summary.FromString(bytes.fromhex(cluster.run("-c", read))).value}
    assert values["wait"].histo.num == 34
    assert values["Filter::dropped_elements"].simple_value == 67


def test_the_ray_train_example_resumes_and_counts_every_batch_once(cluster):
    output = cluster.run(EXAMPLES / "ray_train.py")
    assert "From step 0 to 40:" in output
    assert float(re.search(r"From step 40 to 100: loss (\S+)", output)[1]) < 0.7
    assert "Rank 0: 100 batches, 3200 digits" in output
    assert "Rank 1: 40 batches, 1280 digits" in output
    assert "Merged: 140 batches, 4480 digits" in output


def test_workers_use_a_node_that_joins_and_outlive_one_that_holds_results(cluster):
    cluster.run_changing(JOBS, "nodes_come_and_go")


def test_results_are_exact_when_a_node_is_removed_in_an_epoch(cluster):
    """This comes last, since the node does not return."""
    cluster.run_changing(JOBS, "lose_a_node")
