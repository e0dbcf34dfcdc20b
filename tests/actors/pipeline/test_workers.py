"""Starting, replacing and giving back actors."""

import gc
import os
import threading
import time
import types

import psutil
import pytest
import ray
from helpers import eventually, note, notes, placed

import raydata_stats as rs
from raydata_stats.actors.pipeline.pool import POOL


def worker_pid(_):
    time.sleep(0.005)
    return os.getpid()


def recent_pids(iterator):
    return {next(iterator) for _ in range(40)}


def workers_of(iterator):
    return iterator._run._supervisor._attempt.deployment._workers["ParallelMap"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_autotune_ends_the_workers_that_it_no_longer_needs(ray_running, monkeypatch):
    wanted = [{"ParallelMap": 3}]
    monkeypatch.setattr("raydata_stats.diagnosis.tuning.tune", lambda *_: wanted.pop() if wanted else {})
    dataset = rs.Dataset.range(10**9).map(lambda x: (x, worker_pid(x)), rs.AUTOTUNE)
    with iter(placed(dataset, "fused")) as iterator:
        seen = []

        def pids():
            seen.extend(next(iterator) for _ in range(40))
            return {pid for _, pid in seen[-40:]}

        before = eventually(lambda: (not wanted and len(found := pids()) == 3 and found) or not pids())
        wanted.append({"ParallelMap": 1})
        eventually(lambda: len(pids()) == 1 and sum(map(is_alive, before)) == 1)
    assert [x for x, _ in seen] == list(range(len(seen)))


def test_a_worker_whose_socket_broke_is_replaced(ray_running, tmp_path):
    def hangs_up_once(x):
        if x == 5 and not notes(tmp_path / "broken"):
            note(tmp_path / "broken")
            for each in gc.get_objects():
                if type(each).__name__ == "Connection" and type(each).__module__.startswith("raydata_stats"):
                    each.hang_up()
        return x, os.getpid()

    iterator = iter(placed(rs.Dataset.range(20).map(hangs_up_once, 1), "fused"))
    stage = iterator._run._supervisor._attempt
    numbers, pids = zip(*iterator, strict=True)
    broken = int(notes(tmp_path / "broken")[0])
    assert numbers == tuple(range(20)) and pids[-1] != broken
    assert iterator._run._supervisor._attempt is stage  # the chain was not rebuilt
    eventually(lambda: not is_alive(broken))


class Loads:
    """Calls `loading` wherever it is unpickled."""

    def __init__(self, loading, function):
        self.loading, self.function = loading, function

    def __setstate__(self, state):
        vars(self).update(state)
        self.loading()

    def __call__(self, x):
        return self.function(x)


def test_a_new_worker_that_cannot_be_loaded_is_warned_of_and_tried_again(
    ray_running, tmp_path, monkeypatch, recwarn
):
    def loading():
        if (tmp_path / "broken").exists():
            raise ImportError("no such model")

    wanted, asked = [], []
    monkeypatch.setattr(
        "raydata_stats.diagnosis.tuning.tune", lambda *_: asked.append(1) or (wanted.pop() if wanted else {})
    )
    dataset = rs.Dataset.range(10**9).map(Loads(loading, worker_pid), rs.AUTOTUNE)
    with iter(placed(dataset, "fused")) as iterator:
        count = (group := workers_of(iterator)).size
        eventually(lambda: [worker.loading.done() for worker in group.assignments] == [True] * count)
        (tmp_path / "broken").touch()
        wanted.append({"ParallelMap": count + 1})
        eventually(lambda: next(iterator) and any("no such model" in str(each.message) for each in recwarn))
        asked.clear()
        eventually(lambda: next(iterator) and asked)  # tuning goes on
        (tmp_path / "broken").unlink()
        eventually(lambda: len(recent_pids(iterator)) == count + 1)


def test_a_start_that_makes_progress_may_outlast_the_timeout(ray_running, tmp_path, monkeypatch):
    """By the clock of the start, each load takes 100 s."""
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 100 * len(notes(tmp_path / "loads")))
    monkeypatch.setattr("raydata_stats.actors.pipeline.deployment.time", clock)

    def loading():
        note(tmp_path / "loads")
        if len(notes(tmp_path / "loads")) < 3:
            os._exit(1)

    dataset = rs.Dataset.range(3).map(Loads(loading, abs))
    assert list(placed(dataset, "fused", startup_timeout=190)) == [0, 1, 2]


def all_but_the_first_wait(tmp_path):
    def loading():
        try:
            (tmp_path / "first").touch(exist_ok=False)
        except FileExistsError:
            eventually((tmp_path / "go on").exists, 100)

    return loading


def test_a_pipeline_starts_with_its_first_worker_and_takes_the_others_as_they_come(ray_running, tmp_path):
    loading = all_but_the_first_wait(tmp_path)
    dataset = rs.Dataset.range(10**9).map(Loads(loading, lambda x: (x, worker_pid(x))), 2, num_cpus=0.03)
    with iter(placed(dataset, "fused")) as iterator:
        seen = [next(iterator) for _ in range(40)]
        assert len({pid for _, pid in seen}) == 1
        (tmp_path / "go on").touch()
        eventually(lambda: seen.append(next(iterator)) or seen[-1][1] != seen[0][1])
    assert [x for x, _ in seen] == list(range(len(seen)))


def test_a_slow_start_is_no_wait_for_resources_while_some_are_free(ray_running, tmp_path, monkeypatch):
    loading = all_but_the_first_wait(tmp_path)
    monkeypatch.setattr("raydata_stats.actors.pipeline.worker_group._PROCESS_SECONDS", -1)
    monkeypatch.setattr("raydata_stats.actors.pipeline.pool.PooledActor.machine", lambda _: "")
    dataset = rs.Dataset.range(10**9).map(Loads(loading, abs), 2, num_cpus=0.04)
    with iter(placed(dataset, "fused")) as iterator:
        next(iterator)
        group = workers_of(iterator)
        eventually(lambda: len(group.starting) == 1 and group.waiting == 0)
        monkeypatch.setattr("raydata_stats.actors.cluster.machines.free_resources", lambda: [{"CPU": 0.01}])
        eventually(lambda: group.waiting == 1)
        (tmp_path / "go on").touch()


def test_every_stage_gets_an_actor_where_the_workers_asked_for_do_not_all_fit(ray_running, tmp_path):
    (tmp_path / "lines").write_text("a\nbb\n")
    cores = int(ray.cluster_resources()["CPU"])
    dataset = rs.TextLineDataset(tmp_path / "lines", num_cpus=0.5).map(len, 3, num_cpus=max(cores - 1, 0.5))
    assert list(placed(dataset, "actors")) == [1, 2]


def test_workers_that_cannot_fit_in_memory_are_refused(ray_running, monkeypatch):
    monkeypatch.setattr("raydata_stats.driver.supervisor.available_memory", lambda: 20e9)
    monkeypatch.setattr(POOL, "lease", None)
    with pytest.raises(rs.errors.FailedPreconditionError, match=r'Map\(abs\).*400 worker.*workers="threads"'):
        iter(rs.Dataset.range(3).map(abs, 400))


def test_a_garbage_iterator_gives_its_resources_to_the_next_start(ray_running, monkeypatch):
    collect, locked = gc.collect, []
    monkeypatch.setattr(gc, "collect", lambda: (locked.append(POOL._lock.locked()), collect()))
    cores = ray.cluster_resources()["CPU"]
    dataset = placed(rs.Dataset.range(99).map(abs, num_cpus=cores), "fused")
    gc.disable()
    try:
        cycle = [iter(dataset)]
        cycle.append(cycle)
        del cycle
        assert list(dataset) == list(range(99))
    finally:
        gc.enable()
    assert locked and not any(locked)


@pytest.mark.parametrize("calls", [None, 1])
def test_object_refs_can_be_elements(ray_running, calls):
    references = [ray.put(number) for number in range(3)]
    for source in rs.Dataset.from_tensor_slices(references), rs.Dataset.from_generator(lambda: references):
        dataset = source.map(lambda each: (each, ray.get(each, timeout=20)), calls)
        assert [(ray.get(each, timeout=20), value) for each, value in dataset] == [(0, 0), (1, 1), (2, 2)]


def test_an_object_ref_made_in_a_stage_is_refused_with_the_reason(ray_running):
    with pytest.raises(rs.errors.InvalidArgumentError, match="ObjectRef that was made inside the pipeline"):
        list(rs.Dataset.range(3).map(lambda x: ray.put(x)))


def test_an_actor_that_asks_for_no_gpu_cannot_reserve_the_trainers(ray_running, monkeypatch):
    names = [
        "CUDA_VISIBLE_DEVICES",
        "JAX_PLATFORMS",
        "XLA_PYTHON_CLIENT_PREALLOCATE",
        "TF_FORCE_GPU_ALLOW_GROWTH",
    ]
    own = os.environ.get(names[0])
    for name, value in zip(names, ["3", "cuda", "true", "false"], strict=True):
        monkeypatch.setenv(name, value)

    def visible(_):
        return list(map(os.environ.get, names))

    dataset = rs.Dataset.range(1).map(visible, num_parallel_calls=1).map(lambda seen: [seen, visible(0)])
    assert list(placed(dataset, "fused")) == [[["", "cpu", "false", "true"]] * 2]
    assert list(placed(dataset, "fused", hide_gpus=False)) == [[[own, "cuda", "false", "true"]] * 2]


def test_later_passes_in_an_actor_start_no_new_threads(ray_running):
    """Each new thread would leave memory behind in a heap of its own."""
    dataset = rs.Dataset.range(50).map(lambda _: threading.get_native_id(), 2, workers="threads")
    dataset = placed(dataset, "fused")
    assert len({thread for _ in range(20) for thread in dataset}) < 16
