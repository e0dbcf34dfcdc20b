"""The epochs and the state of `to_torch()`. tests/trainers puts it under the real trainers."""

import gc
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from helpers import eventually, placed

import raydata_stats as rs


def loader(**arguments):
    return placed(rs.Dataset.from_source(range(12), shuffle=True, seed=1, **arguments).batch(3)).to_torch()


def epochs(loader, count=1):
    return [[batch.tolist() for batch in loader] for _ in range(count)]


UNBROKEN = epochs(loader(), 4)


def saved_in(epoch, steps):
    saving = loader()
    saving.set_epoch(epoch)
    for step, _ in enumerate(saving, 1):
        if step == steps:
            break
    torch.save(saving.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("steps", "set_epoch", "expected"),
    [
        (1, None, [UNBROKEN[1][1:], UNBROKEN[2]]),
        (1, 1, [UNBROKEN[1][1:], UNBROKEN[2]]),
        (1, 2, UNBROKEN[2:]),
        (4, None, [[], UNBROKEN[2]]),
        (None, None, UNBROKEN[2:]),
        (None, 1, [[], UNBROKEN[2]]),
    ],
)
def test_a_state_goes_on_where_it_was_saved(steps, set_epoch, expected):
    resumed = loader()
    resumed.load_state_dict(state := saved_in(1, steps))
    assert resumed.state_dict() == state
    if set_epoch is not None:
        resumed.set_epoch(set_epoch)
    assert epochs(resumed, 2) == expected


def test_a_state_from_before_iterating_and_one_of_an_iterator():
    first, second = loader(), loader()
    first.set_epoch(2)
    second.load_state_dict(first.state_dict())
    assert epochs(pickle.loads(pickle.dumps(second))) == epochs(first) == UNBROKEN[2:3]
    next(iterator := iter(first))
    second.load_state_dict(iterator.state_dict())
    assert epochs(second) == [UNBROKEN[3][1:]]
    with pytest.warns(UserWarning, match="drops the state of epoch 3"):
        second.load_state_dict(first.state_dict()) or second.set_epoch(0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_saves_and_loads_it(tmp_path):
    saving, resumed = loader(), loader()
    epochs(saving)
    next(iter(saving))
    distributed_checkpoint.save({"loader": saving}, checkpoint_id=tmp_path)
    distributed_checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert epochs(resumed) == [UNBROKEN[1][1:]]


def test_the_loader_does_not_keep_its_iterator_running(stats):
    kept = loader()
    stats.subscribe(iterator := iter(kept))
    next(iterator)
    del iterator
    gc.collect()
    assert eventually(lambda: stats.snapshot().runs[0].finished) and kept.state_dict()


def test_a_rank_without_a_shard_is_warned(monkeypatch, recwarn):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert len(epochs(loader(shard="auto"))[0]) == 2 and epochs(loader(shard=(1, 0))) == UNBROKEN[:1]
    assert not recwarn
    with pytest.warns(UserWarning, match="one of 2 ranks, but its pipeline has no shard"):
        iter(loader())
