"""Knowing one of this package's datasets again in each epoch, and reporting its telemetry."""

from typing import Any

from raydata_stats.driver.collector import StatsCollector
from raydata_stats.driver.loop.failure import give_up
from raydata_stats.driver.loop.identity import Identity, locations
from raydata_stats.engine.sampling.attribution import users_stack
from raydata_stats.plan.ops import Plan
from raydata_stats.watching import whole_script
from raydata_stats.watching.timed_iterator import thread


def report(dataset: Any, plan: Plan, collector: StatsCollector, to_script: bool) -> None:
    """To the outermost aggregator that the pass has, or else to a `watch`. With `to_script`, to `run` too."""
    try:
        to_script, tag = to_script and whole_script.is_measured(), collector.outermost_tag()
        outer = next((each for each in thread.inside[-1:] if each.is_pipeline and tag is None), None)
        if outer:
            outer.is_pipeline = False  # any further pipeline is run by one of this pipeline's functions
            collector.show_as(outer.marks.loader)
        if not to_script and tag is None and not outer:
            return
        ops, stack = [op for op in plan.op.walk() if not op.node.internal], users_stack()
        built = tuple(dict.fromkeys(_place(op.node.location) for op in ops[::-1]))
        settings, source = _settings(plan), next(dataset._node.walk())
        collector.marks.loader.description.settings = settings
        for _, function, _ in stack[:1]:
            collector.marks.loader.description.iterated_at = [function, *locations(stack[:1])]
        alike = settings, [op.label for op in ops[1:]], ops[0].name
        if to_script:
            identity = Identity.of(dataset, source, built, alike)
            loader = whole_script.find(ops[0].label, identity) or collector.marks.loader
            loader.identity = identity
            collector.report_to(whole_script.tag_of(ops[0].label, loader), identity, loader)
        if tag is not None:
            identity = Identity.of(dataset, source, built + stack, alike)
            collector.report_to(tag, identity, tag.find(identity))
    except Exception as error:
        give_up(error, [collector.marks.loader])


def _place(location: str) -> tuple[str, str, int]:
    """As an entry of a `Site`."""
    path, _, line = location.rpartition(":")
    return path, "", int(line) if line.isdecimal() else 0


def _settings(plan: Plan) -> dict[str, Any]:
    settings: dict[str, Any] = {"placement": plan.options.placement}
    for op in plan.op.walk():
        node, name = op.node, op.name.removeprefix("Parallel")
        if node.workers.kind:
            count = "AUTOTUNE" if node.autotuned else node.workers.count
            settings[f"{name}, parallel calls"] = f"{count} {node.workers.kind}"
        elif node.read_ahead:
            settings[f"{name}, buffer_size"] = "AUTOTUNE" if node.autotuned else node.read_ahead
    return settings
