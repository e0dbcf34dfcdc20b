"""The commands and their options. Each imports what it needs, so that `run` starts its script at once."""

import functools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

import click

from raydata_stats.cli import running
from raydata_stats.errors import Error, NotFoundError
from raydata_stats.report.formatting import printable

if TYPE_CHECKING:
    from raydata_stats.cli.snapshot_reader import SnapshotReader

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
        from raydata_stats.cli.snapshot_reader import SnapshotReader

        command(SnapshotReader(name, address, tag, rank), **arguments)

    return run


def _share(_: Any, __: Any, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if text.endswith("%") and 0 <= (percent := float(text[:-1])) < math.inf:
            return percent / 100
    raise click.BadParameter(f"{text!r} is not a percentage, such as 10%")


def _function_names(_: Any, __: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"([\w./-]+:)?\w+(\.\w+)*", name):
            raise click.BadParameter(
                f"{name!r} is not the name of a function, such as get_batch or data:load"
            )
    return names


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raydata_stats")
def main() -> None:
    """Shows where an input pipeline's time goes.

    NAME is an aggregator on a running Ray, or the path= that one saved its state to.
    """


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", nargs=-1, required=True, metavar="SCRIPT [ARGS]...")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option("-o", "--output", "path", type=_FILE, help="Also write the HTML report.")
@click.option(
    "--save", type=click.Path(file_okay=False), help="Keep the statistics in this folder, for compare."
)
@click.option("--steps", type=click.IntRange(1), help="End the script after so many steps.")
@click.option("--trace", type=_FILE, help="Also write a trace, for Perfetto.")
@click.option(
    "--loader",
    "loaders",
    metavar="[MODULE:]FUNCTION",
    multiple=True,
    callback=_function_names,
    help="Count the calls of this function as waiting for data.",
)
@_json
@_plain_errors
def run(
    script: tuple[str, ...],
    is_module: bool,
    path: str | None,
    save: str | None,
    steps: int | None,
    trace: str | None,
    loaders: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run a script as it is, then print the diagnosis of its loaders.

    SCRIPT is a Python file, or a launcher such as torchrun. Its output and exit code are its own, so the
    diagnosis goes to standard error.
    """
    command = running.command_of(script, is_module)
    for option, file in ("-o", path), ("--trace", trace):
        if file not in (None, "-") and not os.path.isdir(os.path.dirname(os.path.abspath(str(file)))):
            raise click.BadParameter(f"the folder of {file!r} does not exist", param_hint=option)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        if save is None
        else nullcontext(save) as folder
    ):
        code = running.run(command, running.emptied(folder), loaders=" ".join(loaders), steps=steps)
        from raydata_stats.aggregation.state_folder import read_snapshot
        from raydata_stats.cli import output

        try:
            snapshot = read_snapshot(folder)
            click.echo(err=True)
            output.print_diagnosis(snapshot, as_json, to_stderr=True)
            if not as_json:
                output.explain_graphs(snapshot)
            if path:
                output.write_report(snapshot, os.path.basename(script[0]), path)
            if trace:
                output.write_trace(snapshot, trace)
        except NotFoundError:
            click.echo(output.nothing_measured(folder, loaders), err=True)
        except (Error, OSError) as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
    sys.exit(code)


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", nargs=-1, required=True, metavar="SCRIPT [ARGS]...")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@_json
@_plain_errors
def tune(script: tuple[str, ...], is_module: bool, as_json: bool) -> None:
    """Find the best settings for a script's DataLoader, by trying them.

    The script runs until its step time is known. Its loop is then held for the trials, and it is ended.
    """
    command = running.command_of(script, is_module)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        code = running.run(command, folder, tune=True)
        from raydata_stats.cli import output

        if not (results := running.held_results(folder)):
            raise click.ClickException(
                f"the script ended, with exit code {code}, before its step time was known"
            )
        output.print_tuning(results[0], folder, as_json)


@main.command()
@click.argument("before")
@click.argument("after")
@click.option("--tag", help="Only this tag.")
@_address
@_json
@click.option("-o", "--output", "path", type=_FILE, help="Also write the comparison as a page.")
@click.option(
    "--fail-if-slower",
    "most_slower",
    metavar="N%",
    callback=_share,
    help="Exit with 3 if AFTER takes so much longer, beyond noise.",
)
@_plain_errors
def compare(
    before: str,
    after: str,
    tag: str | None,
    address: str | None,
    as_json: bool,
    path: str | None,
    most_slower: float | None,
) -> None:
    """Show what changed between two runs, each a NAME."""
    from raydata_stats.cli import comparing
    from raydata_stats.cli.snapshot_reader import SnapshotReader

    readers = SnapshotReader(before, address, tag), SnapshotReader(after, address, tag)
    if not comparing.compare(*readers, as_json, path, most_slower):
        sys.exit(3)


@main.command("list")
@_address
@_plain_errors
def list_(address: str | None) -> None:
    """List the aggregators on a running Ray."""
    from raydata_stats.actors.cluster.start import join_ray
    from raydata_stats.api.aggregator import list_aggregators

    join_ray(address)
    for name in list_aggregators():
        click.echo(printable(name))


@main.command()
@_with_reader
@_json
@click.option(
    "-o", "--output", "path", type=_FILE, help="Write a serialized TensorBoard Summary, or the JSON."
)
def summary(reader: "SnapshotReader", as_json: bool, path: str | None) -> None:
    """Print the histograms, scalars and counters."""
    from raydata_stats.cli import output
    from raydata_stats.stats.summary import encode_summary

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
def diagnose_(reader: "SnapshotReader", as_json: bool) -> None:
    """Say which stage is slow and what to change."""
    from raydata_stats.cli import output

    output.print_diagnosis(reader.read_once(), as_json)


@main.command()
@_with_reader
@click.option("--interval", type=_POSITIVE, default=1.0, show_default=True, help="Seconds between updates.")
@click.option(
    "-n", "--frames", type=click.IntRange(1), help="Stop after so many. Default: never; 1 if piped."
)
def top(reader: "SnapshotReader", interval: float, frames: int | None) -> None:
    """Keep the diagnosis on screen, until Ctrl-C."""
    from raydata_stats.cli import live

    with suppress(KeyboardInterrupt):
        live.top(reader, interval, frames)


@main.command()
@_with_reader
@click.option(
    "-o", "--output", "path", type=_FILE, default="report.html", show_default=True, help="- is stdout."
)
def report(reader: "SnapshotReader", path: str) -> None:
    """Write a self-contained HTML report."""
    from raydata_stats.cli import output

    output.write_report(reader.read_once(), reader.title, path)


@main.command()
@_with_reader
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=9464, show_default=True, help="0 picks a free one."
)
def serve(reader: "SnapshotReader", host: str, port: int) -> None:
    """Serve Prometheus metrics, until Ctrl-C."""
    from raydata_stats.cli import live

    with suppress(KeyboardInterrupt):
        live.serve(reader, host, port)


@main.command()
@click.argument("name")
@_address
@_plain_errors
def delete(name: str, address: str | None) -> None:
    """Delete an aggregator from a running Ray."""
    from raydata_stats.cli.snapshot_reader import SnapshotReader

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
    from raydata_stats.cli import output, profiling

    with redirect_stdout(sys.stderr):  # what the pipeline prints is no part of the answer
        snapshot = profiling.drain(profiling.build(target), limit, seconds, step)
    output.print_diagnosis(snapshot, as_json)
    if path:
        output.write_report(snapshot, target, path)
