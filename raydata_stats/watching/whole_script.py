"""Under `raydata-stats run`: knowing each loader of the script by where it was built, and giving it a tag."""

import functools
import json
import multiprocessing
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from raydata_stats.aggregation.batch_counts import BatchCount
from raydata_stats.driver.loop.identity import Identity, Site, locations, reference
from raydata_stats.driver.loop.loader import Loader, process
from raydata_stats.driver.tags import Tag
from raydata_stats.engine.sampling import users_code
from raydata_stats.engine.sampling.attribution import users_stack
from raydata_stats.ranks import default_rank, own_shard
from raydata_stats.service import in_process
from raydata_stats.watching import script_lines
from raydata_stats.watching.ending import end_script, is_tuned

FOLDER_VARIABLE = "RAYDATA_STATS_RUN"
"""Where each process of the script saves its statistics."""
_STEPS_VARIABLE = "RAYDATA_STATS_STEPS"
_TAGS_FILE = "raydata_stats-loaders.jsonl"
_MOST_TAGS = 100  # for one name


class _Built(NamedTuple):
    site: Site
    earlier: int
    """How many DataLoaders were built at that site before, as a comprehension builds several."""
    dataset: Any
    """A weak reference."""


_tagged: list[tuple[str, Loader, Tag]] = []
_sites: dict[int, _Built] = {}
"""By the id of each live DataLoader."""
_built_at = Counter[Site]()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tagged.clear)


def is_measured() -> bool:
    return FOLDER_VARIABLE in os.environ


def note_site(dataloader: Any, dataset: Any) -> None:
    """A trainer that builds a DataLoader anew, to shard it, passes on the site of the script's own."""
    users_code.adopt(type(dataset).__module__)
    site, caller = users_stack(), sys._getframe(2).f_code.co_filename
    built = _Built(site, _built_at[site], reference(dataset))
    _built_at[site] += 1
    if not site or site[0][0] != caller:
        others = (each for key, each in _sites.copy().items() if key != id(dataloader))
        built = next((each for each in others if each.dataset() is dataset is not None), built)
    if id(dataloader) not in _sites:
        weakref.finalize(dataloader, _sites.pop, id(dataloader), None).atexit = False
    _sites[id(dataloader)] = built


def site_of(dataloader: Any) -> Site:
    """A DataLoader that was unpickled or copied is known by where it is first used."""
    if id(dataloader) not in _sites:
        note_site(dataloader, None)
    return _sites[id(dataloader)].site


def find(name: str, identity: Identity) -> Loader | None:
    """The known loader of which a new pass is a later epoch."""
    with process.lock:
        named = [(loader, loader.identity) for each, loader, _ in _tagged if each == name and loader.identity]
        found = [loader for loader, known in named if known.is_same(identity)] or [
            loader for loader, known in named if _takes_over(identity, known, bool(loader.open_passes))
        ]
        if found:
            found[0].identity = identity
        return found[0] if found else named[-1][0] if len(named) >= _MOST_TAGS else None


def _takes_over(new: Identity, known: Identity, is_in_use: bool) -> bool:
    """One line may build a loader for each epoch, or several that are used side by side.

    A script may keep only a loader's iterator, so a loader that is gone may still be in use.
    """
    is_gone, has_same_data = known.holder() is None, known.data() is new.data()
    return known.is_built_alike(new) and is_gone + has_same_data + (not is_in_use) >= 2


def tag_of(name: str, loader: Loader) -> Tag:
    with process.lock:
        if known := next((tag for _, each, tag in _tagged if each is loader), None):
            return known
        folder = os.environ[FOLDER_VARIABLE]
        built = _sites.get(id(loader.identity.holder())) if loader.identity else None
        site = [
            str(built.earlier if built else 0),
            *locations(loader.identity.site if loader.identity else ()),
        ]
        number = _number(folder, name, site, {tag.name for _, _, tag in _tagged})
        tag = Tag.at(_aggregator().address, _numbered(name, number), _rank())
        tag.is_automatic = loader.joins_job = True
        loader.count, loader.before_wait = BatchCount(folder, loader.id), _before_wait(folder)
        if not _tagged:  # the job began with its process
            script_lines.stop()
            age = max(
                time.time() - psutil.Process().create_time() - (time.perf_counter() - loader.began), 0.0
            )
            loader.began, loader.times.startup = loader.began - age, loader.times.startup + age
        _tagged.append((name, loader, tag))
        return tag


@functools.cache
def _before_wait(folder: str) -> Callable[[Loader, int], None] | None:
    """What ends the script early, if the command has asked for that."""
    if is_tuned():
        from raydata_stats.watching.tuner import Tuner

        return Tuner(folder, FOLDER_VARIABLE).before_wait
    if steps := os.environ.get(_STEPS_VARIABLE):
        return lambda _, batches: end_script(folder) if batches >= int(steps) else None
    return None


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number + 1}" if number else name


def _number(folder: str, name: str, site: list[str], own_tags: set[str]) -> int:
    """Ranks may use their loaders in different orders, so they agree on the numbers through a file.

    Each adds a line for each of its loaders. The first line of a site that is new takes the next number.
    """
    with open(os.path.join(folder, _TAGS_FILE), "a+", encoding="utf-8") as file:
        file.write(json.dumps([name, site, process.id]) + "\n")
        file.seek(0)
        lines = [json.loads(line) for line in file if line.endswith("\n")]
    sites: list[list[str]] = []
    taken: set[tuple[str, int]] = set()
    number = 0
    for _, its_site, its_process in (line for line in lines if line[0] == name):
        # A rank that another has started lacks the outer frames of that other.
        alike = (
            at for at, known in enumerate(sites) if all(a == b for a, b in zip(known, its_site, strict=False))
        )
        its_number = next((at for at in alike if (its_process, at) not in taken), len(sites))
        sites += [its_site] * (its_number == len(sites))
        taken.add((its_process, its_number))
        number = its_number if its_process == process.id else number
    while _numbered(name, number) in own_tags:  # the file was emptied, by a `run` on another machine
        number += 1
    return number


@functools.cache
def _aggregator() -> in_process.Client:
    return in_process.find_or_create(None, os.environ[FOLDER_VARIABLE])


def _rank() -> int | None:
    """Processes that no launcher has numbered are told apart by the order in which they were started."""
    if (rank := default_rank()) is not None:
        return rank
    count, index = own_shard() or (1, 0)
    number = multiprocessing.current_process().name.rpartition("-")[2]
    return index if count > 1 else int(number) - 1 if number.isdecimal() else None
