"""The script of which this folder holds a run: `raydata-stats run --save run_db7d873 train.py`."""

import multiprocessing
import os
import time

from torch.utils.data import DataLoader, Dataset

import raydata_stats as rs


class Training(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


class Validation(Training):
    def __len__(self):
        return 24


def tokenize(number):
    time.sleep(0.02)
    return number


def main(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    train, validation = DataLoader(Training(), 4, num_workers=2), DataLoader(Validation(), 4)
    for _ in range(2):
        for _ in train:
            time.sleep(0.005)
        for _ in validation:
            time.sleep(0.002)
    options = rs.Options()
    options.placement = "local"
    for _ in rs.Dataset.range(60).map(tokenize).batch(4).with_options(options):
        time.sleep(0.005)


if __name__ == "__main__":
    ranks = [multiprocessing.Process(target=main, args=(rank,)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
