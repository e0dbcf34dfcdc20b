"""The commands that keep reading: `top` and `serve`."""

import threading
import time

import click
from prometheus_client import CollectorRegistry, start_http_server
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from raydata_stats.cli.output import styled
from raydata_stats.cli.snapshot_reader import SnapshotReader
from raydata_stats.diagnosis.runs import since
from raydata_stats.errors import Error
from raydata_stats.report.diagnosis import diagnose
from raydata_stats.report.formatting import figure, printable
from raydata_stats.report.prometheus import SnapshotCollector
from raydata_stats.stats.snapshot import Snapshot


def top(reader: SnapshotReader, interval: float, frames: int | None) -> None:
    console = Console()
    snapshot = reader.latest()
    frame = _frame(reader, console, Snapshot(), snapshot)
    if not console.is_terminal:
        frames = frames or 1
    with Live(console=console, auto_refresh=False) as live:
        while True:
            if console.is_terminal:
                live.update(frame, refresh=True)
            else:
                console.print(frame, soft_wrap=True)
            if frames is not None and (frames := frames - 1) == 0:
                return
            time.sleep(interval)
            before, snapshot = snapshot, reader.latest()
            frame = _frame(reader, console, before, snapshot)


def _frame(reader: SnapshotReader, console: Console, before: Snapshot, now: Snapshot) -> Group:
    running = [run for run in now.runs if not run.finished]
    status = [printable(reader.name), time.strftime("%H:%M:%S"), f"{len(running)} of {len(now.runs)} running"]
    earlier = {run.run: run for run in before.runs}
    loops = [since(earlier[run.run], run).consumer for run in running if run.run in earlier]
    if loops := [loop for loop in loops if loop.wall]:
        status.append(f"{figure(sum(loop.delivered / loop.wall for loop in loops))} elements a second now")
    return Group(Text("  ".join(status), "reverse"), Text(), styled(diagnose(now), console))


def serve(reader: SnapshotReader, host: str, port: int) -> None:
    def read() -> Snapshot | None:
        try:
            return reader.latest()
        except (Error, OSError) as error:
            click.echo(f"Cannot read {printable(reader.name)}: {printable(str(error))}", err=True)
            return None

    reader.latest()
    registry = CollectorRegistry()
    registry.register(SnapshotCollector(read))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise click.ClickException(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    click.echo(f"Serving http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics")
    threading.Event().wait()
