"""What `tune` found, in words and as plain data."""

import os
from typing import Any

from raydata_stats.diagnosis.hotspots import hotspots
from raydata_stats.diagnosis.savings import savings
from raydata_stats.diagnosis.trials import Setting, Trial, chosen, spelled
from raydata_stats.report.formatting import duration, figure, printable, size, times
from raydata_stats.report.sentences import hotspot_lines
from raydata_stats.report.tables import Table
from raydata_stats.stats.telemetry import RunStats

_OUT_OF_REACH = 0.85  # of the rate with no input cost


class Tuning:
    def __init__(self, result: dict[str, Any], run: RunStats | None) -> None:
        """`result` is what the script's tuner gave, and `run` what was measured before the trials."""
        self._result, self._run = result, run
        self._trials = [Trial(Setting(*setting), *rest) for setting, *rest in result["trials"]]
        self._present, self._chosen, self._top_rate = (
            self._trials[0],
            chosen(self._trials),
            1 / result["step"],
        )
        site: tuple[str, str, int] = result["site"][0] if result["site"] else ("", "", 0)
        self._path, _, self._line = site

    def plain(self) -> dict[str, Any]:
        """Rates are batches a second."""
        return {
            "setting": self._chosen.setting._asdict(),
            "rate": self._chosen.rate,
            "present_rate": self._present.rate,
            "rate_without_input": self._top_rate,
            "location": f"{self._path}:{self._line}",
            "trials": [
                each.setting._asdict() | {"rate": each.rate, "memory": each.memory} for each in self._trials
            ],
        }

    def __str__(self) -> str:
        rows = [
            [
                str(each.setting.num_workers),
                *(map(str, each.setting[1:]) if each.setting.num_workers else "--"),
                figure(each.rate),
                size(each.memory) if each.memory else "-",
                "chosen" if each is self._chosen else "now" if each is self._present else "",
            ]
            for each in sorted(self._trials)
        ]
        table = Table([*Setting._fields, "Batches a second", "Workers' memory", ""], rows)
        return f"{table}\n\n" + "\n".join(map(printable, self._sentences()))

    def _sentences(self) -> list[str]:
        present, best, top = self._present, self._chosen, self._top_rate
        if best is present:
            lines = [f"Keep {spelled(present.setting)}: it is the least setting within 5% of the best."]
        else:
            gain = (
                f"{times(best.rate / present.rate)} faster" if best.rate > 1.05 * present.rate else "as fast"
            )
            lines = [f"Set {spelled(best.setting, present.setting)}: {gain}."]
            if self._path:
                lines.append(f"Change the DataLoader at {os.path.basename(self._path)}:{self._line}:")
                lines += [f"    {line}" for line in self._result["source"]]
        lines.append(
            f"With no input cost, steps of {duration(1 / top)} would give {figure(top)} batches a second."
        )
        if self._result["workers_repeat"]:
            lines.append(
                "Each worker would repeat all the data, so no more were tried: shard by get_worker_info()."
            )
        if left_out := self._result["left_out"]:
            lines.append(f"Larger settings were left out, for lack of {left_out}.")
        elif best.rate < _OUT_OF_REACH * top and self._run and not self._result["workers_repeat"]:
            slowest = max(self._run.stages, key=lambda stage: stage.work)
            lines += [f"More workers gain nothing. To go faster, {slowest.label} must be cheaper:"]
            lines += [*hotspot_lines(hotspots(slowest)), *savings(self._run)]
        return lines
