"""Writes tests/samples/release_db7d873, which must only ever come from that commit.

PYTHONPATH=path/to/the/release python tests/release/write_later_samples.py
"""

import shutil
import sys
import tempfile
from pathlib import Path

from later_pipelines import cached, checkpointed, write_tar
from release_elements import LATER_SAMPLES, items, placed
from release_inputs import write_inputs
from release_pipelines import checkpointed as checkpointed_before
from write_release_samples import checkpoints, in_chunks, write_lines

import raydata_stats as rs


def cache(name, dataset, folder):
    path = folder / f"{name}.cache"
    elements = items(iter(in_chunks(dataset.cache(path), 3)))
    shutil.copy(path, LATER_SAMPLES)
    iterator = iter(placed(dataset.cache(path)))
    items(iterator, 4)
    state, python = iterator.state_dict(), sys.version_info[:2]
    return {"case": name, "python": python, "elements": elements, "taken": 4, "state": state}


def main(folder):
    LATER_SAMPLES.mkdir()
    write_inputs(folder)
    write_tar(folder)
    rows, before = [], checkpointed_before(folder)
    for name, case in checkpointed(folder).items():
        print(name, flush=True)
        if name in before:  # one place is enough, since the first release's samples have more
            count = len(items(iter(placed(case.build()))))
            case = case._replace(positions=(count // 2,), placement="local")
        rows.append(checkpoints(name, case))
    write_lines(LATER_SAMPLES / "checkpoints.jsonl", rows)
    write_lines(LATER_SAMPLES / "caches.jsonl", [cache(*each, folder) for each in cached().items()])


if __name__ == "__main__":
    print(f"Writing {LATER_SAMPLES} with {Path(rs.__file__).parent}")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
