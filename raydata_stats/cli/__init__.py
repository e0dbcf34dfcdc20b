"""The `raydata-stats` command."""

from raydata_stats.cli.commands import main

__all__ = ["main"]
