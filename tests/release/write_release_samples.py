"""Writes the samples of a release, using whichever raydata_stats is on the path.

    PYTHONPATH=path/to/the/release python tests/release/write_release_samples.py

Those in tests/samples/release_0_1 come from commit 2fa4e19, and must never be written by a later one.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import release_surface as surface
from release_elements import SAMPLES, fingerprint, items, placed, resumed
from release_inputs import write_inputs
from release_pipelines import cached, checkpointed, seeded

import raydata_stats as rs

LATER_EPOCH = 2


def in_chunks(dataset, chunk, placement="local"):
    """Chunks hold at most `chunk` elements; for 0, the usual number. The option is private to release 0.1."""
    options = rs.Options()
    options._chunk_elements = chunk
    return placed(dataset.with_options(options), placement)


def checkpoints(name, case):
    count = len(items(iter(placed(case.build()))))
    positions = case.positions or sorted({0, 1, count // 3, 3 * count // 4, count + 1})
    moments = [(0, taken, chunk) for taken in positions for chunk in (0, case.small_chunk)]
    moments.append((LATER_EPOCH, positions[len(positions) // 2], case.small_chunk))
    saved = []
    for epoch, taken, chunk in moments:
        iterator = in_chunks(case.build(), chunk, case.placement).make_one_shot_iterator(epoch)
        items(iterator, taken)
        state = json.loads(json.dumps(iterator.state_dict()))
        rest = items(iterator)
        assert items(resumed(placed(case.build()), state)) == rest, (name, epoch, taken, chunk)
        if not any(state | {"seed": each["state"]["seed"]} == each["state"] for each in saved):
            saved.append({"taken": taken, "state": state, "rest": fingerprint(rest)})
    # The keys on which all of a case's states agree are stored once.
    first = saved[0]["state"]
    shared = {key: first[key] for key in first if all(each["state"][key] == first[key] for each in saved)}
    for each in saved:
        each["state"] = {key: value for key, value in each["state"].items() if key not in shared}
    return {"case": name, "shared": shared, "saved": saved}


def orders(name, build):
    dataset = placed(build())
    return {"case": name, "epochs": [fingerprint(items(iter(dataset))) for _ in range(2)]}


def cache(name, dataset, folder):
    path = folder / f"{name}.cache"
    elements = items(iter(in_chunks(dataset.cache(path), 3)))
    shutil.copy(path, SAMPLES)
    iterator = iter(placed(dataset.cache(path)))
    items(iterator, 4)
    state, python = iterator.state_dict(), sys.version_info[:2]
    return {"case": name, "python": python, "elements": elements, "taken": 4, "state": state}


def public_surface(folder):
    def fetch(number):
        time.sleep(0.02)
        return number

    stats = rs.StatsAggregator(path=folder / "state.json")
    dataset = rs.Dataset.range(120).filter(lambda x: x % 3 == 0).map(fetch).apply(rs.latency_stats("wait"))
    with iter(placed(dataset)) as iterator:
        stats.subscribe(iterator, tag="train", rank=0)
        list(iterator)
    stats.flush()
    shutil.copy(folder / "state.json", SAMPLES / "aggregator.json")
    return {
        "signatures": surface.signatures(),
        "options": surface.option_defaults(),
        "errors": surface.error_bases(),
        "attributes": surface.result_attributes(stats),
        "commands": surface.commands(),
        "json": surface.json_keys(surface.saved_state(folder)),
    }


def write_lines(name, rows):
    (SAMPLES / name).write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def main(folder):
    SAMPLES.mkdir()
    write_inputs(folder)
    write_lines("checkpoints.jsonl", [checkpoints(*each) for each in checkpointed(folder).items()])
    write_lines("seeded.jsonl", [orders(*each) for each in seeded(folder).items()])
    write_lines("caches.jsonl", [cache(*each, folder) for each in cached().items()])
    parts = public_surface(folder).items()
    write_lines("surface.jsonl", [[part, *each] for part, found in parts for each in found.items()])


if __name__ == "__main__":
    print(f"Writing {SAMPLES} with {Path(rs.__file__).parent}")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
