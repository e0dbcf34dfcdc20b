"""The handle's calls, on a real actor."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import eventually
from reporters import Loop, actor_pid, output_of, points, read_events, start_script, telemetry
from tensorboard.compat.proto.summary_pb2 import Summary

from raydata_stats.aggregation.state_folder import read_snapshot
from raydata_stats.api.aggregator import StatsAggregator, list_aggregators
from raydata_stats.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from raydata_stats.limits import MAX_NAME_LENGTH, MAX_STATISTICS
from raydata_stats.stats.totals import Totals

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def shared():
    stats = StatsAggregator("test-calls")
    yield stats
    stats.delete()


@pytest.fixture
def stats(shared):
    gc.collect()  # loops of earlier tests
    shared.reset()
    return shared


def test_the_three_recording_calls(stats):
    assert stats.get_summary() == b""
    stats.add_to_histogram("h", [1, 2, 3])
    stats.add_to_histogram("h", 4)
    stats.add_to_histogram("no values", [])
    stats.add_scalar("s", 1)
    stats.add_scalar("s", 2.5)
    stats.increment_counter("c", "label")
    stats.increment_counter("c", "label", 2)
    h, s = Summary.FromString(stats.get_summary()).value
    assert (h.tag, h.histo.num, h.histo.sum, s.tag, s.simple_value) == ("h", 4, 10, "s", 2.5)
    assert stats.snapshot().counters == {"/tensorflow/c": {"label": 3}}


def test_a_read_includes_every_element_that_this_process_has_delivered(stats):
    loop = Loop(stats)
    for n in range(1, 31):
        loop.deliver(n)
        if n % 3 == 0:
            loop.reporter.send()
        histogram = stats.snapshot().histograms["h"]
        assert (histogram.count, histogram.sum) == (n, n * (n + 1) / 2)
    assert len(loop.reporter._report(False).parts) == 1  # a report does not grow with the run
    loop.finish()
    loop.finish()
    assert stats.snapshot().histograms["h"].count == 30


def test_tags_and_ranks_are_read_apart_and_diagnosed(stats):
    for tag, rank, waiting in (("train", 0, 0.1), ("train", 1, 3), ("test", None, 0.1)):
        loop = Loop(stats, tag, rank).deliver(waiting)
        loop.reporter.set_telemetry([telemetry(100, waiting, 4 - waiting)])
        loop.finish()
    assert stats.snapshot("train").histograms["h"].count == 2
    assert stats.snapshot("train", rank=1).histograms["h"].sum == 3
    assert len(stats.snapshot().stages) == 3
    assert (stats.diagnose("train").straggler, stats.diagnose("test").input_bound) == (1, False)


def test_the_last_scalar_wins_between_a_loop_and_the_driver(stats):
    loop = Loop(stats)
    loop.reporter.add(Totals(scalars={"s": 1}), 1)
    stats.add_scalar("s", 2)
    assert stats.snapshot().scalars == {"s": 2}
    loop.reporter.add(Totals(scalars={"s": 1}), 1)
    assert stats.snapshot().scalars == {"s": 1}


def test_after_a_reset_a_running_loop_counts_from_zero(stats):
    train, test = Loop(stats, "train").deliver(-1, -2), Loop(stats, "test").deliver(7)
    stats.reset("train")
    train.deliver(5).finish()
    test.finish()
    histogram = stats.snapshot().histograms["h"]
    assert (histogram.count, histogram.min, histogram.max) == (2, 5, 7)


def test_threads_record_and_read_at_once(stats):
    common = Loop(stats)

    def work(rank):
        own, seen = Loop(stats, "own", rank), []
        for _ in range(15):
            common.deliver(1).reporter.send()
            own.deliver(1, name="own")
            stats.increment_counter("c", "")
            seen.append(stats.snapshot("own", rank).histograms["own"].count)
        own.finish()
        return seen

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [list(range(1, 16))] * 8
    snapshot = stats.snapshot()
    assert snapshot.histograms["h"].count == snapshot.histograms["own"].count == 120
    assert snapshot.counters == {"/tensorflow/c": {"": 120}}


def test_processes_read_each_others_running_loops_and_an_exit_in_mid_run_loses_nothing(stats, same_ray):
    code = """
        import pickle
        from helpers import eventually
        from reporters import Loop
        stats = pickle.loads(bytes.fromhex(sys.argv[1]))
        histograms = eventually(lambda: stats.snapshot().histograms)
        print(histograms["h"].count, stats == StatsAggregator(stats.name))
        loop = Loop(stats).deliver(1, 1)
    """
    loop = Loop(stats).deliver(1, 1, 1)
    loop.reporter.send()
    assert output_of(start_script(code, pickle.dumps(stats).hex(), env=same_ray)) == "3 True"
    assert stats.snapshot().histograms["h"].count == 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda stats: stats.subscribe([1, 2]), TypeError, "watch"),
        (lambda stats: stats.add_scalar("s", "1"), TypeError, "must be a number"),
        (lambda stats: stats.add_scalar("s" * (MAX_NAME_LENGTH + 1), 1), InvalidArgumentError, "limit"),
        (lambda stats: stats.snapshot(rank=-1), InvalidArgumentError, "rank"),
        (lambda stats: stats.flush(step=1.5), TypeError, "step"),
        (lambda stats: stats.set_summary_writer(f"{__file__}/logs"), InvalidArgumentError, "cannot write"),
        (lambda stats: StatsAggregator(""), InvalidArgumentError, "private"),
        (lambda stats: StatsAggregator(stats.name, path="other"), FailedPreconditionError, "exists already"),
        (lambda stats: StatsAggregator._existing("test-cals"), NotFoundError, "There are: .*test-calls"),
    ],
)
def test_a_wrong_call_is_refused_and_harms_nothing(stats, call, error, message):
    with pytest.raises(error, match=message):
        call(stats)
    assert stats.get_summary() == b""


def test_statistics_past_the_limit_are_an_error_for_the_driver_and_a_warning_for_a_loop(stats):
    loop = Loop(stats)
    loop.reporter.add(Totals(scalars=dict.fromkeys(map(str, range(MAX_STATISTICS + 1)), 0)), 1)
    with pytest.warns(RuntimeWarning, match="at most 10,000"):
        loop.finish()
    with pytest.raises(InvalidArgumentError, match="at most 10,000"):
        stats.add_scalar("one more", 1)
    assert len(stats.snapshot().scalars) == MAX_STATISTICS


def test_a_private_aggregator_is_unlisted_and_saves_as_it_goes_with_its_last_user(stats, tmp_path):
    private = StatsAggregator(path=tmp_path)
    process = psutil.Process(actor_pid(private))
    assert stats.name in list_aggregators()
    assert private.name is None and private._client._ray_name not in list_aggregators()
    loop = Loop(private)
    del private
    gc.collect()
    loop.deliver(1).finish()
    del loop
    gc.collect()
    process.wait(60)
    assert read_snapshot(tmp_path).histograms["h"].count == 1


def test_events_and_state_are_written_as_the_run_goes_without_tensorflow(create, tmp_path):
    stats = create(path=f"file://{tmp_path}/state.json")
    stats.set_summary_writer(f"file://{tmp_path}/logs")
    loop = Loop(stats, "train").deliver(*range(10))
    loop.reporter.set_telemetry([telemetry(10, 3, 1)])
    loop.reporter.send()
    assert eventually(lambda: points(tmp_path / "logs", "h")) == [(10, 10)]
    assert eventually(lambda: read_snapshot(tmp_path / "state.json").histograms)["h"].count == 10
    loop.deliver(1)
    stats.flush(step=500)
    assert points(tmp_path / "logs", "h") == [(10, 10), (500, 11)]
    assert read_events(tmp_path / "logs").Scalars("input_train/waiting_share")[0].value == 0.75
    libraries = [each.path for each in psutil.Process(actor_pid(stats)).memory_maps()]
    assert not [path for path in libraries if "/tensorflow/" in path]
