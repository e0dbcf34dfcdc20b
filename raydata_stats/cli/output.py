"""What the commands print and write."""

import json
import math
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from raydata_stats.aggregation.state_folder import read_snapshot
from raydata_stats.report import tables
from raydata_stats.report.diagnosis import Diagnosis, diagnose
from raydata_stats.report.formatting import printable
from raydata_stats.report.html.page import render_report
from raydata_stats.report.trace import chrome_trace
from raydata_stats.report.tuning import Tuning
from raydata_stats.stats.histogram import Histogram
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.watching import script_lines

_STYLES = {
    r"(?m)^(Input bound( now)?|Stuck):": "bold red",
    r"(?m)^\[.*\]$": "bold",
    r"(?m)^Not input bound:": "bold green",
    r"(?m)^(Slowest stage|Straggler|Uneven ranks|Unequal epochs|Too little data|No data|Gap):": "bold",
    r"(?m)^Try .*?x faster": "green",
}


def styled(diagnosis: Diagnosis, console: Console) -> Text:
    """Colour is laid over finished text, so nothing in a name is read as markup."""
    text = Text(diagnosis._text(_width(console)))
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    return text


def print_diagnosis(snapshot: Snapshot, as_json: bool, to_stderr: bool = False) -> None:
    if as_json:
        click.echo(diagnosis_json(diagnose(snapshot)), err=to_stderr)
    else:
        console = Console(stderr=to_stderr)
        console.print(styled(diagnose(snapshot), console), soft_wrap=not console.is_terminal)


def summary_text(snapshot: Snapshot) -> str:
    every = (tables.histogram_table(snapshot), tables.scalar_table(snapshot), tables.counter_table(snapshot))
    return "\n\n".join(str(table.fitted(_width(Console()))) for table in every if table.rows)


def summary_json(snapshot: Snapshot) -> str:
    summary = {
        "histograms": {name: _histogram(histogram) for name, histogram in snapshot.histograms.items()},
        "scalars": _finite(snapshot.scalars),
        "counters": {name: _finite(labels) for name, labels in snapshot.counters.items()},
        "gaps": snapshot.gaps,
    }
    return json.dumps(summary, indent=2)


def diagnosis_json(diagnosis: Diagnosis) -> str:
    def public(value: object) -> dict[str, Any]:
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}

    return json.dumps(diagnosis, default=public, indent=2)


def write_report(snapshot: Snapshot, title: str, path: str) -> None:
    write(render_report(snapshot, title).encode(), path)


def write_trace(snapshot: Snapshot, path: str) -> None:
    write(chrome_trace(snapshot).encode(), path)


def print_tuning(result_text: str, folder: str, as_json: bool) -> None:
    if "error" in (result := json.loads(result_text)):
        raise click.ClickException(printable(result["error"]))
    tuning = Tuning(
        result, next((run for run in read_snapshot(folder).runs if run.run == result["run"]), None)
    )
    click.echo(json.dumps(tuning.plain(), indent=2) if as_json else f"\n{tuning}")


def nothing_measured(folder: str, loaders: tuple[str, ...]) -> str:
    """What `run` says of a script in which it found no loader."""
    cause = f"never called {' or '.join(loaders)}" if loaders else "iterated over no loader that `run` knows"
    lines = [f"  {share:4.0%}  {printable(line)}" for line, share in script_lines.most_sampled(folder)]
    return "\n".join(
        [
            f"No data: the script {cause}." + " Its time went to:" * bool(lines),
            *lines,
            "If a function gives its batches, name it: raydata-stats run --loader [MODULE:]FUNCTION SCRIPT",
        ]
    )


def explain_graphs(snapshot: Snapshot) -> None:
    """Says why loaders on TensorFlow seem to have given nothing."""
    if all(run.tag.startswith(("Keras", "tf.data")) and not run.consumer.delivered for run in snapshot.runs):
        click.echo(
            "\nWhat a tf.function takes from an iterator is not seen. "
            "For Keras with steps_per_execution above 1, use: raydata-stats run --steps N SCRIPT",
            err=True,
        )


def write(content: bytes, path: str) -> None:
    with click.open_file(path, "wb") as file:
        file.write(content)
    if path != "-":
        click.echo(f"Wrote {click.format_filename(path)}", err=True)


def _width(console: Console) -> float:
    return console.width if console.is_terminal else math.inf


def _histogram(histogram: Histogram) -> dict[str, float | None]:
    figures = {"count": histogram.count, "sum": histogram.sum, "non_finite": histogram.non_finite}
    quantiles = {"min": 0, **tables.QUANTILES, "max": 1}
    return _finite(figures | {name: histogram.quantile(q) for name, q in quantiles.items()})


def _finite(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
