"""A source that seeks in a file gives the right rows on threads."""

import time

import pytest
import torch
from helpers import placed

import raydata_stats as rs

COUNT = 120


class Rows:
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return COUNT

    def opened(self):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        return self.file

    def __getitem__(self, index):
        self.opened().seek(index)
        time.sleep(0.0002)
        return self.opened().read(1)[0]


class Closing(Rows):
    def __del__(self):
        if self.file:
            self.file.close()


class ByName(Rows):
    def __init__(self, path):
        self.path, self.files = path, {}

    def opened(self):
        if self.path not in self.files:
            self.files[self.path] = open(self.path, "rb")  # noqa: SIM115
        return self.files[self.path]


def used(source):
    source[0]
    return source


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "make",
    [
        Rows,
        ByName,
        lambda path: used(Rows(path)),
        lambda path: used(Closing(path)),
        lambda path: torch.utils.data.Subset(torch.utils.data.ConcatDataset([Rows(path)]), range(COUNT)),
        lambda path: torch.utils.data.Subset(used(Rows(path)), range(COUNT)),
    ],
    ids=["lazy", "in a dict", "open already", "closes its file", "wrapped", "wrapped and open"],
)
def test_threads_do_not_share_a_position_in_a_file(write, make):
    source = make(write(bytes(range(COUNT))))
    dataset = placed(rs.Dataset.from_source(source, num_parallel_calls=4, workers="threads"))
    assert list(dataset) == list(dataset) == list(range(COUNT))
    inner = rs.Dataset.range(2).interleave(lambda _: rs.Dataset.from_source(source), 2, num_parallel_calls=2)
    assert list(placed(inner)) == sorted([*range(COUNT)] * 2)
