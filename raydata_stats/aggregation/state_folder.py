"""A folder in which each process of a job saves a state file of its own."""

import os
import re
import time
import uuid
from contextlib import suppress

from raydata_stats.aggregation import batch_counts
from raydata_stats.aggregation.state import AggregatorState
from raydata_stats.aggregation.state_file import FILE_IN_FOLDER, StateFile, located
from raydata_stats.errors import DataLossError, NotFoundError
from raydata_stats.locations import absolute, appended, split_url
from raydata_stats.stats.snapshot import Snapshot

_OF_A_PROCESS = re.compile(r"process-\d+-[0-9a-f]{12}\.json")


def read_snapshot(path: str | os.PathLike[str], tag: str | None = None, rank: int | None = None) -> Snapshot:
    """Reads what was saved at `path`, a file or a folder. It needs no Ray."""
    location = absolute(path, keep_slash=True)
    state_file = StateFile(location)
    if (state := merged(location) if state_file.is_in_folder else state_file.load()) is None:
        raise NotFoundError(f"No aggregator has saved its state at {state_file.location}")
    snapshot = state.read(tag, rank).snapshot()
    if state_file.is_in_folder:
        batch_counts.catch_up(snapshot.runs, *located(location))
    return snapshot


def is_folder(location: str) -> bool:
    """A location that does not exist yet is taken for a folder, unless it is named like a state file."""
    files, path = located(location)
    return files.isdir(path) or not (files.exists(path) or split_url(location)[1].endswith(".json"))


def new_file(folder: str) -> str:
    return _inside(folder, f"process-{os.getpid()}-{uuid.uuid4().hex[:12]}.json")


def merged(folder: str, without: str | None = None) -> AggregatorState | None:
    """None if nothing is saved there."""
    total = None
    for location, age in _saved(folder, without).items():
        total = total or AggregatorState()
        try:
            if (state := StateFile(location).load()) is not None:
                total.absorb(state, age)
        except DataLossError as error:
            if location == _inside(folder, FILE_IN_FOLDER):
                raise
            total.note_gap(str(error))
    return total


def reset(folder: str, tag: str | None, without: str | None = None) -> None:
    """A process that is still running saves all of its own again."""
    for state_file in map(StateFile, _saved(folder, without)):
        with suppress(DataLossError):  # it stays, and readers are told of it
            if tag is None:
                state_file.remove()
            elif (state := state_file.load()) is not None:
                state.reset(tag)
                state_file.save(state.to_plain())


def _inside(folder: str, name: str) -> str:
    return appended(folder, name if split_url(folder)[1].endswith("/") else f"/{name}")


def _saved(folder: str, without: str | None) -> dict[str, float | None]:
    """Each file's location, and the seconds since it was written if the file system tells."""
    files, path = located(folder)
    found: dict[str, float | None] = {}
    with suppress(FileNotFoundError):
        for entry in sorted(files.ls(path, detail=True), key=lambda entry: entry["name"]):
            name, written = entry["name"].rpartition("/")[2], entry.get("mtime")
            if (name == FILE_IN_FOLDER or _OF_A_PROCESS.fullmatch(name)) and _inside(folder, name) != without:
                found[_inside(folder, name)] = time.time() - written if isinstance(written, float) else None
    return found
