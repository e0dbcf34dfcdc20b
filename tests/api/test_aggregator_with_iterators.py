"""Real iterators on an aggregator that others read, kill, stop and delete."""

import gc
import os
import pickle
import signal

import psutil
import pytest
from reporters import actor_pid, output_of, points, read_events, start_script

import raydata_stats as rs


def sizes(count):
    return iter(rs.Dataset.range(count).apply(rs.bytes_produced_stats("bytes")))


def test_a_second_process_and_tensorboard_read_a_run_that_is_going(create, same_ray, tmp_path, monkeypatch):
    code = """
        from helpers import eventually
        stats = StatsAggregator(sys.argv[1])
        print(eventually(lambda: [h.count for h in stats.snapshot(rank=2).histograms.values()] == [40]))
    """
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    stats = create()
    stats.set_summary_writer(tmp_path)
    with sizes(100) as iterator:
        stats.subscribe(iterator, "train")
        assert [next(iterator) for _ in range(40)] == list(range(40))
        assert output_of(start_script(code, stats.name, env=same_ray)) == "True"
        assert list(iterator) == list(range(40, 100))
    stats.flush()
    assert points(tmp_path, "train_bytes")[-1] == (100, 100)
    assert read_events(tmp_path).Tags()["tensors"] == ["input_train/verdict"]


@pytest.mark.parametrize("fate", ["killed", "stopped", "deleted"])
def test_every_element_arrives_with_one_warning(create, fate):
    stats = create()
    pid = actor_pid(stats)
    with pytest.warns(RuntimeWarning) as warned, sizes(1000) as iterator:
        stats.subscribe(iterator)
        elements = [next(iterator) for _ in range(300)]
        assert stats.snapshot().histograms["bytes"].count == 300
        if fate == "deleted":
            stats.delete()
        else:
            os.kill(pid, signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
        elements += iterator
        if fate == "stopped":
            os.kill(pid, signal.SIGCONT)
        if fate != "deleted":
            assert stats.snapshot().histograms["bytes"].count == 1000
    assert elements == list(range(1000))
    assert [each.category for each in warned].count(RuntimeWarning) == 1


def test_a_private_aggregator_lasts_as_long_as_a_dataset_that_names_it(ray_running):
    stats = rs.StatsAggregator()
    process = psutil.Process(actor_pid(stats))
    dataset = rs.Dataset.range(3).apply(rs.latency_stats("wait")).apply(rs.set_stats_aggregator(stats))
    pickled = pickle.dumps(stats)
    del stats
    gc.collect()
    assert list(dataset) == [0, 1, 2]
    assert pickle.loads(pickled).snapshot().histograms["wait"].count == 3
    del dataset
    gc.collect()
    process.wait(60)


def test_an_unpickled_handle_finds_its_ray_or_says_that_it_cannot(create, same_ray):
    code = """
        import os, pickle, warnings
        import raydata_stats as rs
        stats, dataset = pickle.loads(bytes.fromhex(sys.argv[1]))
        address, os.environ["RAY_ADDRESS"] = os.environ["RAY_ADDRESS"], "local"
        with warnings.catch_warnings(record=True) as warned:
            stats.subscribe(iterator := iter(dataset))
            print(list(iterator), warned[0].message)
        os.environ["RAY_ADDRESS"] = address
        list(dataset.apply(rs.set_stats_aggregator(stats)))
    """
    options = rs.Options()
    options.placement = "local"
    stats, dataset = create(), rs.Dataset.range(3).apply(rs.latency_stats("wait")).with_options(options)
    printed = output_of(start_script(code, pickle.dumps((stats, dataset)).hex(), env=same_ray))
    assert printed.startswith("[0, 1, 2]") and "its Ray is not running" in printed
    assert stats.snapshot().histograms["wait"].count == 3
