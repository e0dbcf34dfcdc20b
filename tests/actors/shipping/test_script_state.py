"""Actors see the script's modules, variables and mapped files as they are when an iterator starts."""

import gc
import importlib
import os
import sys
import textwrap
import uuid

import numpy as np
import pytest
from helpers import eventually, placed
from PIL import ImageFile

import raydata_stats as rs
from raydata_stats.actors.pipeline.pool import POOL


@pytest.fixture
def module(ray_running, tmp_path, monkeypatch):
    """Writes one of the user's modules, and imports it. `{name}` stands for the module written before."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = [""]

    def write(source, name=None):
        name = name or f"user_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source).replace("{name}", names[-1]))
        names.append(name)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def on_actors(function, calls=None):
    (result,) = placed(rs.Dataset.range(1).map(function, calls), "fused")
    return result


SETTINGS = """
    import functools, threading
    SIZE, OPTIONS, LOCK, MISSING = 32, {"scale": 1}, threading.Lock(), object()

    def logged(function):
        @functools.wraps(function)
        def wrapper(*arguments):
            return function(*arguments)
        return wrapper

    class Base:
        depth = 1
        @property
        def deep(self):
            return self.depth

    class Config(Base):
        pass

    def helper():
        return "own"

    @logged
    def read(_, default=MISSING):
        with LOCK:
            return [SIZE, OPTIONS["scale"], Config().deep, helper(), default is MISSING]
"""


@pytest.mark.parametrize("calls", [None, 2])
def test_assigned_changed_and_patched_values_reach_warm_actors(module, monkeypatch, calls):
    settings = module(SETTINGS)
    assert on_actors(settings.read, calls) == [32, 1, 1, "own", True]
    with monkeypatch.context() as patch:
        patch.setattr(settings, "SIZE", 64)
        patch.setitem(settings.OPTIONS, "scale", 2)
        patch.setattr(settings.Config, "depth", 3, raising=False)
        patch.setattr(settings, "helper", lambda: "patched")
        assert on_actors(settings.read, calls) == [64, 2, 3, "patched", True]
    assert on_actors(settings.read, calls) == [32, 1, 1, "own", True]


def test_a_module_that_is_imported_inside_the_function_or_read_by_name(module):
    settings = module("SIZE = 32\nDEPTH = 1")
    user = module("def read(_):\n import {name}\n return [{name}.SIZE, vars({name})['depth'.upper()]]")
    settings.SIZE, settings.DEPTH = 64, 2
    assert on_actors(user.read) == on_actors(lambda _: [settings.SIZE, 2]) == [64, 2]


def test_a_global_that_is_read_through_globals(module):
    settings = module("SIZE = 32\ndef read(_): return globals()['size'.upper()]")
    settings.SIZE = 64
    assert on_actors(settings.read) == 64


def test_an_object_that_only_passes_for_a_module_is_left_alone(ray_running, monkeypatch):
    library = type("Lib", (), {"__slots__": (), "__class__": type(sys)})()
    monkeypatch.setitem(sys.modules, "like_cffi.lib", library)
    assert on_actors(lambda x: x.real + 1) == 1


def test_an_object_that_two_modules_name_stays_one(module):
    settings = module("OPTIONS = {}")
    user = module("import {name} as s\nSAME = s.OPTIONS\ndef read(_): return s.OPTIONS is SAME and SAME")
    settings.OPTIONS["size"] = 64
    assert on_actors(user.read) == {"size": 64}


def test_a_method_of_an_element_sees_the_scripts_value_in_a_later_stage(module):
    user = module("SIZE = 1\nclass Item:\n def size(self): return SIZE\ndef make(_): return Item()")
    user.SIZE = 2
    assert list(rs.Dataset.range(1).map(user.make).map(lambda item: item.size())) == [2]


def test_actors_run_the_code_that_the_script_has_loaded(module):
    user = module("def read(_): return 'first'")
    module("def read(_): return 'edited'", user.__name__)
    assert on_actors(user.read) == "first"
    module("class New:\n text = 'reloaded'\ndef read(_): return New.text", user.__name__)
    old = user.read
    importlib.reload(user)
    assert (on_actors(user.read), on_actors(old)) == ("reloaded", "first")


def test_a_warm_actor_keeps_what_it_loaded_on_first_use(module):
    user = module("""
        import os, sqlite3
        ready, connection = False, None
        def read(_):
            global ready, connection
            if not ready:
                ready, connection = True, sqlite3.connect("", check_same_thread=False)
            return [os.getpid(), id(connection), *connection.execute("select 1").fetchone()]
    """)
    assert on_actors(user.read) == on_actors(user.read)
    user.read(0)
    assert on_actors(user.read, 2)[2] == 1


def test_a_large_table_in_a_module(module):
    user = module("import numpy as np\nTABLE = np.zeros((1000, 500)).T\ndef read(_): return TABLE[3, 7]")
    for value in 1, 2:
        user.TABLE[3, 7] = value
        assert on_actors(user.read) == value


def test_a_setting_of_an_installed_module(ray_running, monkeypatch):
    for value in True, False:
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", value)
        assert on_actors(lambda _: ImageFile.LOAD_TRUNCATED_IMAGES) is value


def test_environment_variables_that_are_set_changed_and_removed(ray_running, monkeypatch):
    name = f"size_{uuid.uuid4().hex}"
    for value in "1", "2", None:
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
        assert on_actors(lambda _: os.environ.get(name)) == value


@pytest.mark.parametrize("calls", [None, 2])
def test_writes_to_a_memmap_reach_its_file(ray_running, tmp_path, calls):
    whole = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.int32, (4, 6))
    whole[0] = 7
    part, first = whole[:0:-1, 1::2], np.asarray(whole)[0]

    def write(row):
        part[row] = first[0] + row
        part.flush()

    list(placed(rs.Dataset.range(3).map(write, calls), "fused"))
    assert np.load(tmp_path / "out.npy")[:, 1].tolist() == whole[:, 1].tolist() == [7, 9, 8, 7]


def test_a_memmap_is_not_copied_and_its_slices_leave_the_file_alone(ray_running, tmp_path):
    huge = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(1 << 20, 1 << 17))

    def add(row):
        row += 1
        return int(row[0])

    assert list(rs.Dataset.from_tensor_slices(huge).map(add).take(2)) == [1, 1]
    assert not huge[:2].any()


def test_a_memmap_whose_values_are_in_no_file_is_copied(ray_running, tmp_path):
    np.arange(3).tofile(path := tmp_path / "numbers")
    private, replaced = np.memmap(path, int, "c"), np.memmap(path, int, "r+")
    private[0] = 5
    path.unlink()
    np.ones(3, int).tofile(path)
    assert on_actors(lambda _: [int(private[0]), int(replaced[2])]) == [5, 2]
    with pytest.raises(ValueError, match="read-only"):
        on_actors(lambda _: replaced.fill(0))


@pytest.mark.parametrize("placement", ["actors", "fused"])
@pytest.mark.parametrize("taken", [1, 9])
def test_a_dropped_cache_frees_its_actor_without_the_cycle_collector(ray_running, stats, placement, taken):
    gc.collect()
    before = {actor for actor in POOL._actors if actor.storages}
    gc.disable()
    try:
        dataset = placed(rs.Dataset.range(3).map(abs, 2).cache().prefetch(1), placement)
        stats.subscribe(iterator := iter(dataset))
        assert list(zip(range(taken), iterator, strict=False))
        del dataset, iterator
        eventually(lambda: {actor for actor in POOL._actors if actor.storages} <= before, 5)
    finally:
        gc.enable()
