"""Each saving is named for a loader that needs it, and following it at least halves the loader's cost."""

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import raydata_stats as rs
from raydata_stats.diagnosis.savings import SAVINGS, savings


class Samples(torch.utils.data.Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.load(index)


def open_once(folder):
    with h5py.File(path := folder / "rows.h5", "w") as file:
        file["rows"] = np.zeros((100, 4))
    rows = h5py.File(path)["rows"]

    def before(index):
        with h5py.File(path) as file:
            return file["rows"][index % 100]

    return {"load": before}, {"load": lambda index: rows[index % 100]}


def decode_small(folder):
    Image.radial_gradient("L").resize((1024, 1024)).convert("RGB").save(path := folder / "photo.jpg")

    def load(drafts):
        image = Image.open(path)
        if drafts:
            image.draft("RGB", (64, 64))
        return np.array(image.resize((64, 64)))

    return {"load": lambda _: load(False)}, {"load": lambda _: load(True)}


def send_bytes(_):
    image = torch.zeros(3, 224, 224, dtype=torch.uint8)
    return {"load": lambda _: image.float() / 255}, {"load": lambda _: image.clone()}


def tokenise_batches(_):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    each = {"load": lambda _: tokenizer("a b")["input_ids"], "collate_fn": list}
    return each, {"load": lambda _: "a b", "collate_fn": lambda texts: tokenizer(texts)["input_ids"]}


def measured(seconds, load, collate_fn=None):
    """The savings that are named, and the CPU time for a batch."""
    stats = rs.StatsAggregator(in_process=True)
    for step, _ in enumerate(
        stats.watch(torch.utils.data.DataLoader(Samples(load), 32, collate_fn=collate_fn))
    ):
        if step % 8 == 7 and (run := stats.snapshot().runs[0]).consumer.waiting > seconds:
            return savings(run), sum(stage.cpu for stage in run.stages) / run.stages[-1].elements_out


@pytest.mark.parametrize("name", SAVINGS)
def test_following_a_saving_gains(tmp_path, name):
    torch.set_num_threads(1)
    before, after = globals()[name.replace(" ", "_")](tmp_path)
    (named, cost), (_, later_cost) = measured(3.5, **before), measured(0.5, **after)
    assert named == [SAVINGS[name].text] and later_cost < cost / 2
