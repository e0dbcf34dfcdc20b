"""The commands and their options."""

import functools
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

import click
from rich.console import Console

from raydata_stats.actors.start import join_ray
from raydata_stats.api.aggregator import list_aggregators
from raydata_stats.cli import live, output, profiling
from raydata_stats.cli.snapshot_reader import SnapshotReader
from raydata_stats.errors import Error
from raydata_stats.report.diagnosis import diagnose
from raydata_stats.report.formatting import printable
from raydata_stats.stats.snapshot import Snapshot
from raydata_stats.stats.summary import encode_summary

_FILE = click.Path(dir_okay=False, writable=True, allow_dash=True)
_POSITIVE = click.FloatRange(0, min_open=True)
_address = click.option(
    "--address", metavar="HOST:PORT", help="The Ray cluster to join. Default: RAY_ADDRESS, or this machine's."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turns the failures that a user can mend into one message and exit code 1."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except BrokenPipeError:
            raise  # click ends quietly
        except (Error, OSError) as error:
            raise click.ClickException(printable(str(error))) from None

    return run


def _with_reader(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a `SnapshotReader`, made from NAME and the options that go with it."""

    @click.argument("name")
    @click.option("--tag", help="Only this tag.")
    @click.option("--rank", type=int, help="Only this rank.")
    @_address
    @_plain_errors
    @functools.wraps(command)
    def run(name: str, address: str | None, tag: str | None, rank: int | None, **arguments: Any) -> None:
        command(SnapshotReader(name, address, tag, rank), **arguments)

    return run


def _print_diagnosis(snapshot: Snapshot, as_json: bool) -> None:
    if as_json:
        click.echo(output.diagnosis_json(diagnose(snapshot)))
    else:
        console = Console()
        console.print(output.styled(diagnose(snapshot), console), soft_wrap=not console.is_terminal)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raydata_stats")
def main() -> None:
    """Shows where an input pipeline's time goes.

    NAME is an aggregator on a running Ray, or the path= that one saved its state to.
    """


@main.command("list")
@_address
@_plain_errors
def list_(address: str | None) -> None:
    """List the aggregators on a running Ray."""
    join_ray(address)
    for name in list_aggregators():
        click.echo(printable(name))


@main.command()
@_with_reader
@_json
@click.option(
    "-o", "--output", "path", type=_FILE, help="Write a serialized TensorBoard Summary, or the JSON."
)
def summary(reader: SnapshotReader, as_json: bool, path: str | None) -> None:
    """Print the histograms, scalars and counters."""
    snapshot = reader.read_once()
    for gap in snapshot.gaps:
        click.echo(f"Gap: {printable(gap)}", err=True)
    if as_json:
        output.write(f"{output.summary_json(snapshot)}\n".encode(), path or "-")
    elif path:
        output.write(encode_summary(snapshot), path)
    elif text := output.summary_text(snapshot):
        click.echo(text)
    else:
        click.echo("Nothing has been recorded.", err=True)


@main.command("diagnose")
@_with_reader
@_json
def diagnose_(reader: SnapshotReader, as_json: bool) -> None:
    """Say which stage is slow and what to change."""
    _print_diagnosis(reader.read_once(), as_json)


@main.command()
@_with_reader
@click.option("--interval", type=_POSITIVE, default=1.0, show_default=True, help="Seconds between updates.")
@click.option(
    "-n", "--frames", type=click.IntRange(1), help="Stop after so many. Default: never; 1 if piped."
)
def top(reader: SnapshotReader, interval: float, frames: int | None) -> None:
    """Keep the diagnosis on screen, until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        live.top(reader, interval, frames)


@main.command()
@_with_reader
@click.option(
    "-o", "--output", "path", type=_FILE, default="report.html", show_default=True, help="- is stdout."
)
def report(reader: SnapshotReader, path: str) -> None:
    """Write a self-contained HTML report."""
    output.write_report(reader.read_once(), reader.name, path)


@main.command()
@_with_reader
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=9464, show_default=True, help="0 picks a free one."
)
def serve(reader: SnapshotReader, host: str, port: int) -> None:
    """Serve Prometheus metrics, until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        live.serve(reader, host, port)


@main.command()
@click.argument("name")
@_address
@_plain_errors
def delete(name: str, address: str | None) -> None:
    """Delete an aggregator from a running Ray."""
    SnapshotReader(name, address).aggregator().delete()
    click.echo(f"Deleted {printable(name)}", err=True)


@main.command()
@click.argument("target")
@click.option("-n", "--limit", type=click.IntRange(1), help="Stop after so many elements.")
@click.option("--seconds", type=_POSITIVE, help="Stop this long after the first element.")
@click.option(
    "--step",
    type=click.FloatRange(0),
    default=0.0,
    help="Seconds to sleep after each element, as a training step.",
)
@click.option("-o", "--output", "path", type=_FILE, help="Also write the HTML report.")
@_json
@_plain_errors
def profile(
    target: str, limit: int | None, seconds: float | None, step: float, path: str | None, as_json: bool
) -> None:
    """Drain a dataset and print its diagnosis.

    TARGET is module:function or file.py:function; the function returns a Dataset. Ctrl-C ends the run early.
    """
    with redirect_stdout(sys.stderr):  # what the pipeline prints is no part of the answer
        snapshot = profiling.drain(profiling.build(target), limit, seconds, step)
    _print_diagnosis(snapshot, as_json)
    if path:
        output.write_report(snapshot, target, path)
