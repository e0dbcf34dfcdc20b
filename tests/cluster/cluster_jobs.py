"""Checks that run as jobs on the test cluster: python cluster_jobs.py FUNCTION..."""

import os
import shutil
import signal
import sys
import tempfile
import time
import unittest.mock
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raydata_stats as rs
from raydata_stats.actors.transport import edge


def here():
    return ray.get_runtime_context().get_node_id()


def node(name):
    return next(each["NodeID"] for each in ray.nodes() if name in each["Resources"])


def patient(dataset, seconds=200, placement="actors"):
    options = rs.Options()
    options.startup_timeout, options.placement = seconds, placement
    return dataset.with_options(options)


def subscribed(dataset, stats):
    iterator = iter(patient(dataset))
    stats.subscribe(iterator)
    return iterator


def where(x):
    time.sleep(0.01)
    return here()


@dataclass
class Visit:
    number: int
    nodes: list


def visit(value):
    return Visit(value.number, [*value.nodes, here()])


def stages_on_different_nodes():
    """The functions and the elements' class are `__main__`'s."""
    stats = rs.StatsAggregator()
    dataset = (
        rs.Dataset.range(50)
        .map(lambda x: Visit(x, [here()]), resources={"a": 1}, name="First")
        .map(visit, resources={"b": 1}, name="Second")
        .map(visit, name="Third")
    )
    route = [node("a"), node("b"), node("head")]
    assert list(subscribed(dataset, stats)) == [Visit(x, route) for x in range(50)]
    named = {stage.name: stage.node for stage in stats.snapshot().stages}
    expected = dict(zip(["First", "Second", "Third", "Range"], [*route, here()], strict=True))
    assert named.keys() == expected.keys()
    assert all(named[name].endswith(f"({expected[name][:8]})") for name in named), named


def workers_spread():
    for asked in ({}, {"num_cpus": 1}):
        seen = set()
        with iter(patient(rs.Dataset.range(10**4).map(where, num_parallel_calls=2, **asked))) as iterator:
            while len(seen) < 2:
                seen.add(next(iterator))
        assert seen == {node("a"), node("b")}, asked


def a_path_that_only_the_driver_sees():
    with tempfile.TemporaryFile() as file:
        file.write(b"line\n")
        file.flush()
        dataset = rs.TextLineDataset(f"/proc/self/fd/{os.dup2(file.fileno(), 900)}")
        assert list(patient(dataset, placement="local")) == [b"line"]
        with pytest.raises(rs.errors.NotFoundError, match=r"/proc/self/fd/900.*only the driver can see"):
            list(patient(dataset))


def demand():
    asked = Counter()
    demands = get_cluster_status(os.environ["RAY_ADDRESS"]).resource_demands.ray_task_actor_demand
    for request in (request for each in demands for request in each.bundles_by_count):
        asked.update({name: amount * request.count for name, amount in request.bundle.items()})
    return +asked


def eventually(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def large_arrays_once_for_each_node():
    """The array takes several pieces to send. A worker is killed, and its replacement finds the same copy."""
    values = np.arange(5_000_000)

    def look_up(x):
        time.sleep(0.01)
        with open("/proc/self/maps") as maps:
            (file,) = [line.split()[4] for line in maps if "raydata_stats-arrays" in line]
        return values[-1 - x], here(), file, os.getpid()

    iterator = iter(patient(rs.Dataset.range(10**6).map(look_up, num_parallel_calls=4), placement="fused"))
    results = []
    while len({pid for *_, pid in results}) < 4:  # a node's only worker would take the copy with it
        results.append(next(iterator))
    on_its_node = [{pid for _, where, _, pid in results if where == each[1]} for each in results]
    os.kill(min(max(on_its_node, key=len)), signal.SIGKILL)
    while len({pid for *_, pid in results}) < 5:
        results.append(next(iterator))
    assert [value for value, *_ in results] == list(values[::-1][: len(results)])
    copies = {(where, file) for _, where, file, _ in results}
    assert sorted(where for where, _ in copies) == sorted([node("a"), node("b")]), copies
    assert len({file for _, file in copies}) == 2


def missing_resources():
    dataset = rs.Dataset.range(3).map(where, num_parallel_calls=3, num_gpus=1)
    with pytest.raises(rs.errors.FailedPreconditionError) as raised:
        list(patient(dataset, 1))
    for part in ("Map(where)", "needs 1 GPU", "has 0 GPU", "options.startup_timeout"):
        assert part in str(raised.value)

    iterator = dataset.make_initializable_iterator()
    with ThreadPoolExecutor() as threads:
        threads.submit(lambda: (iterator.initialize(), next(iterator)))
        try:
            eventually(lambda: demand()["GPU"] == 3)
        finally:
            iterator.close()
    eventually(lambda: not demand())


def in_the_callers_placement_group():
    """The group takes every CPU of the cluster, and the caller one of them.

    A later trial finds a warm worker, and so starts before Ray lists its group's resources.
    """

    @ray.remote(num_cpus=1)
    def trial():
        def group(_):
            return ray.get_runtime_context().get_placement_group_id()

        return set(patient(rs.Dataset.range(9).map(group, 3, num_cpus=1), 60, "fused"))

    for captures in True, False, False:
        group = ray.util.placement_group([{"CPU": 2}] * 2)
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=captures)
        assert ray.get(trial.options(scheduling_strategy=strategy).remote()) == {group.id.hex()}
        ray.util.remove_placement_group(group)


def a_working_dir():
    """The folder is gone once it has been uploaded, as it would be on another machine."""
    folder = Path(tempfile.mkdtemp())
    (folder / "shipped.py").write_text("def scale(x):\n    return 7 * x\n")
    ray.shutdown()
    ray.init(runtime_env={"working_dir": str(folder)})
    sys.path.append(str(folder))
    import shipped

    shutil.rmtree(folder)
    dataset = rs.Dataset.range(20).map(shipped.scale, num_parallel_calls=2)
    assert list(patient(dataset)) == list(range(0, 140, 7))


def record():
    """The aggregator is created from a worker node."""

    @ray.remote(num_cpus=0, resources={"b": 1})
    def create():
        return rs.StatsAggregator("kept")

    stats = ray.get(create.remote())
    dataset = rs.Dataset.range(101).filter(lambda x: x % 3 == 0).apply(rs.latency_stats("wait"))
    assert len(list(subscribed(dataset, stats))) == 34
    actors = ray._private.state.actors().values()
    assert [actor["Address"]["NodeID"] for actor in actors if "kept" in actor["Name"]] == [node("head")]


def change(request):
    print(request, flush=True)
    input()


def large(x):
    if int(x) == 7:
        raise ValueError("seven")
    return {"x": int(x), "values": np.full(40_000, int(x))}


def doubled(element):
    element["values"] *= 2
    return element


def large_results_pass_by_reference():
    """Only the loop looks at the first pipeline's results. The second map has a worker on the loop's node."""
    path = Path(tempfile.mkdtemp()) / "numbers.txt"
    path.write_text("".join(f"{x}\n" for x in range(60)))
    numbers = [x for x in range(60) if x != 7]
    made = rs.TextLineDataset(path, resources={"a": 1}).skip(0).map(large, 1, resources={"b": 1})
    stats = rs.StatsAggregator()
    with unittest.mock.patch.object(edge, "fetched", wraps=edge.fetched) as fetched:
        elements = list(subscribed(made.ignore_errors().prefetch(2), stats))
    assert [(each["x"], set(each["values"])) for each in elements] == [(x, {x}) for x in numbers]
    assert {reference.stage for call in fetched.call_args_list for reference in call.args[0]} == {
        "ParallelMap"
    }
    reader, *_, mapping, _, _ = stats.snapshot().stages
    assert reader.process == mapping.process and node("a")[:8] in reader.node
    assert [node("b")[:8] in name for name in mapping.worker_nodes] == [True]

    for place in "a", "head":
        chain = made.ignore_errors().map(doubled, 1, resources={place: 1}).batch(8)
        with iter(patient(chain)) as iterator:
            batches, state = [next(iterator)], iterator.state_dict()
        iterator = patient(chain).make_initializable_iterator()
        iterator.load_state_dict(state)
        values = np.concatenate([batch["values"] for batch in [*batches, *iterator]])
        assert (values == 2 * np.array(numbers)[:, None]).all()


def larger(x):
    time.sleep(0.005)
    rs.add_to_histogram("seen", x)
    return x, np.full(40_000, x), here()


def nodes_come_and_go():
    """Each node that is added has room for two workers of each pipeline, and runs none of their stages."""
    change("add c")
    stats = rs.StatsAggregator()
    dataset = rs.Dataset.range(10**6).map(larger, 4, resources={"fixed": 1}).batch(2)
    fixed, numbers = subscribed(dataset, stats), []

    def take():
        xs, arrays, nodes = next(fixed)
        assert (arrays == xs[:, None]).all()
        numbers.extend(xs)
        return set(nodes)

    def says(*parts):
        take()
        return all(part in str(stats.diagnose()) for part in parts)

    first = node("c")
    eventually(lambda: says("2 of 4 workers are waiting for resources", f"({first[:8]}) x2"))
    tuned = rs.Dataset.range(10**6).map(where, rs.AUTOTUNE, resources={"tuned": 1})
    with iter(patient(tuned, placement="fused")) as iterator:
        assert next(iterator) == first
        change("add d")
        second = node("d")
        eventually(lambda: second in {next(iterator) for _ in range(100)})
    eventually(lambda: says(f"({first[:8]}) x2", f"({second[:8]}) x2") and not says("for resources"))

    for _ in range(20):
        take()
    attempt = fixed._run._supervisor._attempt
    time.sleep(1)  # for the tasks in flight to finish
    change("remove c")
    eventually(lambda: take() == {second} and fixed._run._supervisor._attempt is not attempt)
    fixed.close()
    assert numbers == list(range(len(numbers)))
    seen = stats.snapshot().histograms["seen"]
    assert (seen.count, seen.sum) == (len(numbers), sum(numbers))
    change("remove d")


def heavy(x):
    """Its results are too large to travel in a reply, so they are lost with their node."""
    time.sleep(0.005)
    rs.add_to_histogram("seen", x)
    return x, np.full(20_000, x), here()


def lose_a_node():
    """Node "b" has one of the workers and, being the only one with room, a stage too."""
    occupant = Occupant.remote()
    ray.get(occupant.__ray_ready__.remote())
    stats = rs.StatsAggregator()
    dataset = (
        rs.Dataset.range(1800)
        .filter(lambda x: x % 3 == 0)
        .shuffle(50, seed=1)
        .map(heavy, num_parallel_calls=2)
        .map(lambda *parts: (*parts, here()), num_cpus=1, name="Pinned")
        .apply(rs.bytes_produced_stats("bytes"))
    )
    expected = list(patient(rs.Dataset.range(0, 1800, 3).shuffle(50, seed=1), placement="local"))
    iterator = subscribed(dataset, stats)
    eventually(lambda: any(len(stage.worker_nodes) == 2 for stage in stats.snapshot().stages))
    before = [next(iterator) for _ in range(100)]
    while len({worker for _, _, worker, _ in before}) < 2:  # the first worker has had a head start
        before.append(next(iterator))
    assert {worker for _, _, worker, _ in before} == {node("a"), node("b")}
    assert {stage for *_, stage in before} == {node("b")}
    ray.kill(occupant)
    change("remove b")

    elements = [*before, *iterator]
    assert [x for x, *_ in elements] == expected
    assert all((array == x).all() for x, array, *_ in elements)
    assert elements[-1][2:] == (node("a"), node("a"))
    snapshot = stats.snapshot()
    assert snapshot.runs[0].restarts >= 1
    assert snapshot.scalars["Filter::filtered_elements"] == 600
    assert snapshot.scalars["Filter::dropped_elements"] == 1200
    assert (snapshot.histograms["seen"].count, snapshot.histograms["seen"].sum) == (600, sum(expected))
    assert snapshot.histograms["bytes"].sum == 600 * (8 + 160_000 + 2 * len(here()))


@ray.remote(num_cpus=2, resources={"a": 1})
class Occupant:
    pass


if __name__ == "__main__":
    ray.init(logging_level="ERROR", log_to_driver=False)
    for name in sys.argv[1:]:
        globals()[name]()
