"""The `compare` command."""

import json

import click

from raydata_stats.cli import output
from raydata_stats.cli.snapshot_reader import SnapshotReader
from raydata_stats.diagnosis.comparison import compared
from raydata_stats.diagnosis.job import Job
from raydata_stats.errors import FailedPreconditionError
from raydata_stats.report import comparison as words
from raydata_stats.report.formatting import printable
from raydata_stats.report.html.comparison import render_comparison


def compare(
    before: SnapshotReader, after: SnapshotReader, as_json: bool, path: str | None, most_slower: float | None
) -> bool:
    """Returns whether the later run passes."""
    sides = Job(before.read_once()).verdicts, Job(after.read_once()).verdicts
    tags = [sorted(each.tag for each in side if each.enough_data) for side in sides]
    if not (comparisons := compared(*sides)):
        raise FailedPreconditionError(
            f"No tag has enough data in both. {before.title} has {tags[0]}, and {after.title} has {tags[1]}."
        )
    for reader, own, side in zip((before, after), tags, ("before", "after"), strict=True):
        for tag in sorted(set(own) - {getattr(each, side).tag for each in comparisons}):
            click.echo(printable(f"Only {reader.title} has enough data under the tag {tag!r}."), err=True)
    failed = [each for each in comparisons if most_slower is not None and each.fails(most_slower)]
    if as_json:
        click.echo(
            json.dumps({"failed": bool(failed), "tags": list(map(words.plain, comparisons))}, indent=2)
        )
    elif path != "-":
        click.echo(words.text(comparisons))
    if path:
        output.write(render_comparison(comparisons, before.title, after.title).encode(), path)
    for each in failed:
        tag = f" under {each.after.tag!r}" if each.after.tag else ""
        click.echo(
            printable(f"Failed: {each.slower:.0%} slower{tag}, where {most_slower:.0%} is allowed."), err=True
        )
    return not failed
