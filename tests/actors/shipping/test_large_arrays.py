"""Large arrays inside sources and functions: one copy on a node, which each actor maps copy-on-write."""

import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import eventually, placed

import raydata_stats as rs
from raydata_stats.actors.shipping import array_files
from raydata_stats.actors.shipping.array_files import ArrayFile, find_mapped, shares_memory
from raydata_stats.actors.shipping.plan_serialization import PlanSerializer

pytestmark = pytest.mark.skipif(not shares_memory(), reason="needs memfd")

ROWS = 600


def table():
    return np.arange(ROWS * 1024, dtype=np.float64).reshape(ROWS, 1024)


def copies():
    """The size of each file of arrays that this process or its Ray has open."""
    sizes = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(OSError):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if "raydata_stats-arrays" in os.readlink(link):
                        sizes[link.stat().st_ino] = link.stat().st_size
    return list(sizes.values())


def source_of(values):
    """Its class holds the array, and only the garbage collector frees a class."""

    class Source:
        rows = values

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index, 0], os.getpid()

    return Source()


@pytest.fixture
def pack():
    serializer = PlanSerializer()
    yield lambda value: serializer.serialize(value, [])
    serializer.close()


@pytest.fixture(autouse=True)
def memory_is_given_back(ray_running):
    yield
    eventually(lambda: not copies())


@pytest.mark.parametrize("placement", ["actors", "fused"])
def test_stages_and_workers_share_one_copy_and_each_iterator_sees_the_array_as_it_then_is(placement):
    values = table()
    dataset = rs.Dataset.from_source(source_of(values), num_parallel_calls=2)
    dataset = placed(dataset.map(lambda first, _: first + values[0, 1]), placement)
    for _ in range(2):
        expected, iterator = list(values[:, 0] + values[0, 1]), iter(dataset)
        values += 1
        assert copies() == [values.nbytes]
        assert list(iterator) == expected
        eventually(lambda: not copies())


def test_a_function_writes_to_its_own_copy():
    values = table()

    def overwrite(x):
        values[:] = -1
        return x

    dataset = rs.Dataset.from_tensor_slices(values).map(overwrite).map(lambda row: (row[0], values[-1, -1]))
    assert list(dataset) == [(row[0], table()[-1, -1]) for row in table()]
    assert np.array_equal(values, table())


@pytest.mark.parametrize("workers", [2, None])
def test_a_replacement_for_a_killed_actor_sees_the_array_as_the_run_began(workers):
    values = table()
    iterator = iter(placed(rs.Dataset.from_source(source_of(values), num_parallel_calls=workers), "fused", 4))
    first, pid = next(iterator)
    values[:] = -1
    os.kill(pid, signal.SIGKILL)
    assert [first, *(value for value, _ in iterator)] == list(table()[:, 0])


@pytest.mark.parametrize("obstacle", ["switched off", "no memfd", "small files only", "no way in"])
def test_it_works_where_memory_cannot_be_shared(monkeypatch, obstacle):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if obstacle == "switched off":
        monkeypatch.setenv("RAYDATA_STATS_TRANSPORT", "socket")
    elif obstacle == "no memfd":
        monkeypatch.setattr(array_files, "has_memfd", lambda: False)
    elif obstacle == "no way in":  # as when the script runs in another container than Ray
        monkeypatch.setattr(
            array_files, "create_memfd", lambda _, create=array_files.create_memfd: create("unknown")
        )
    values = table()
    iterator = rs.Dataset.from_source(source_of(values), num_parallel_calls=2).make_initializable_iterator()
    try:
        if obstacle == "small files only":
            resource.setrlimit(resource.RLIMIT_FSIZE, (values.nbytes // 2, limits[1]))
        iterator.initialize()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert copies() == ([values.nbytes] if obstacle == "no way in" else [])
    assert [value for value, _ in iterator] == list(values[:, 0])


def test_every_kind_of_array_arrives_as_it_was(pack, tmp_path):
    values = table()
    np.save(tmp_path / "values.npy", values)
    arrays = [
        values,
        values.T,
        values[::-1, 1:],
        values[None, :, :-1],
        values[:, 3],
        values.reshape(ROWS, 32, 32).transpose(1, 2, 0),
        np.broadcast_to(values[0], (3, 1024)),
        values.astype(">i4"),
        values.astype("datetime64[s]"),
        values[0].astype("U9"),
        np.rec.fromarrays([values, values > 9], names="value,large"),
        np.load(tmp_path / "values.npy", mmap_mode="c"),
    ]
    others = [np.ma.masked_less(values, 5), values[:2].astype(object), np.arange(3), np.empty((0, 4))]
    serialized = pack([*arrays, *others])
    assert len(serialized.places) == len(arrays)
    for sent, got in zip([*arrays, *others], serialized.open(), strict=True):
        assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
        assert np.array_equal(got, sent) and got.flags.writeable and got.flags.aligned
        assert got.flags.f_contiguous or not sent.flags.f_contiguous


def test_tensors_arrive_as_they_were(pack):
    torch = pytest.importorskip("torch")
    values = torch.from_numpy(table()).clone()
    tensors = [
        values,
        values[:, 1:],
        values.to(torch.bfloat16).T,
        values.to(torch.complex128),
        values > 9,
        values.reshape(ROWS, 4, 16, 16).to(memory_format=torch.channels_last),
        torch.nn.Parameter(values + 1),
    ]
    others = [torch.ones(3), values.to(torch.complex64).conj(), values[0, :9].to_sparse()]
    serialized = pack([*tensors, *others])
    assert len(serialized.places) == len(tensors) and values.untyped_storage().resizable()
    for sent, got in zip([*tensors, *others], serialized.open(), strict=True):
        assert (type(got), got.dtype, got.requires_grad) == (type(sent), sent.dtype, sent.requires_grad)
        assert torch.equal(got.to_dense(), sent.to_dense())
        assert sent.is_sparse or sent is tensors[1] or got.stride() == sent.stride()


def test_many_small_arrays_are_shared_too_but_a_few_stay_in_the_pickle(pack):
    serialized = pack(list(table()))
    assert len(serialized.pickled) < 1.2 * 2**20 and np.array_equal(serialized.open(), table())
    assert not pack(list(table()[:100])).files


def test_a_copy_that_is_still_arriving_is_not_used():
    file = ArrayFile()
    file.write(b"half")
    assert find_mapped(file.name, 8, [os.getpid()]) is None
    file.write(b"full")
    assert find_mapped(file.name, 8, [os.getpid()])[:] == b"halffull"
