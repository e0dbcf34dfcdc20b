"""What the aggregator's tests share."""

import os
import subprocess
import sys
import textwrap
import types

from raydata_stats.driver import reporting
from raydata_stats.driver.reporting import Reporter
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.telemetry import ConsumerStats, RunStats, StageStats
from raydata_stats.stats.totals import Totals
from raydata_stats.stats.traits import Trait


def values(*numbers, name="h"):
    return Totals({name: Histogram(numbers)})


def telemetry(delivered, waiting, stepping, run="run", label="Map(decode)", **fields):
    """A loop that waits for one map."""
    loop = ConsumerStats(
        waiting=waiting,
        stepping=stepping,
        delivered=delivered,
        waits=Histogram([waiting / delivered] * delivered),
    )
    each = Histogram([(waiting + stepping) / delivered] * delivered)
    stage = StageStats("Map", "Map", label, elements_out=delivered, work=each.sum, own_time=each)
    stage.traits = [Trait.PARALLEL_CALLS]
    return RunStats(run, consumer=loop, stages=[stage], **fields)


class Loop:
    """Reports as an iterator does, but sends only when told to."""

    def __init__(self, stats, tag="", rank=None):
        self.reporter = Reporter(stats._connected(), tag, rank)
        reporting.register(self)

    def collect(self, telemetry):
        return [self.reporter]

    def deliver(self, *numbers, name="h"):
        self.reporter.add(values(*numbers, name=name), len(numbers))
        return self

    def finish(self):
        reporting.unregister(self)
        self.reporter.finish()


def actor_pid(stats):
    return reporting.ask(stats._client, "describe")["pid"]


def start_script(code, *arguments, env=None):
    """A Python process that has this folder's helpers and `StatsAggregator`."""
    head = f"import sys; sys.path.append({os.path.dirname(__file__)!r})\n"
    head += "from raydata_stats.api.aggregator import StatsAggregator, list_aggregators\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code), *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=env)


def output_of(process):
    """What a script printed. It has to end well, and with nothing on stderr."""
    try:
        out, err = process.communicate(timeout=180)
    finally:
        process.kill()
    # Old Ray reports, some time after its start, that it has no metrics exporter agent.
    lines = [line for line in err.splitlines() if line.strip() and "exporter agent" not in line]
    assert (process.returncode, lines) == (0, [])
    return out.strip()


def read_events(logdir):
    """TensorBoard's own reader, told by its own switch not to spend seconds on importing TensorFlow."""
    sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(logdir), {"histograms": 0, "scalars": 0, "tensors": 0}).Reload()


def points(logdir, name):
    """A histogram's count at each step."""
    events = read_events(logdir)
    found = events.Histograms(name) if name in events.Tags()["histograms"] else []
    return [(event.step, event.histogram_value.num) for event in found]
