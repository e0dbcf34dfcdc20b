"""Large buffers in slabs: what is copied, what is kept alive, and that no array changes under its holder."""

import os
import pickle
import resource
import sys

import numpy as np
import pytest
from rpc_servers import (
    KEPT,
    SCOPE,
    connect,
    echo,
    fall_back,
    filled,
    hold,
    open_slabs,
    relay,
    slab_of,
    slabs,
    wait_until,
)

from raydata_stats.actors.transport import slabs as slabs_module
from raydata_stats.actors.transport.slabs import MAX_IDLE_SLABS, MAX_LOANS
from raydata_stats.actors.transport.unix_rpc import Client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory is used only on Linux")


@pytest.fixture
def middle(server, start_server):
    """A process that relays calls to `server`."""
    middle = start_server()
    middle(connect, server.endpoint)
    return middle


def churn(call):
    """Enough messages to fill again every slab that is free. Returns the slabs that they used."""
    used = set()
    for value in range(100, 100 + 2 * MAX_LOANS):
        arrays = call(filled, value)
        assert hold(arrays, value)
        used.add(slab_of(arrays[0]))
    return used


def through(middle):
    return lambda *call: middle(relay, *call)


def fetch_and_keep(*call):
    KEPT["arrays"] = relay(*call)
    return KEPT["arrays"]


def kept():
    return KEPT["arrays"]


def overwrite(arrays, value):
    arrays[0][-1] = value
    return arrays


def overwrite_kept(value):
    return overwrite(kept(), value)


def disconnect():
    KEPT.pop("upstream").close()


def buffer_of(nbytes):
    return pickle.PickleBuffer(bytearray(nbytes))


def forbid_new_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))


def hide_which_pages_are_written():
    slabs_module.is_unwritten = lambda start, end: False


def test_large_buffers_arrive_as_aligned_writable_views_of_one_slab(server):
    arrays = server(filled, 7)
    assert hold(arrays, 7)
    assert {slab_of(array) for array in arrays} == slabs(server.pid) != set()
    assert all(array.flags.writeable and array.ctypes.data % 64 == 0 for array in arrays)


def test_the_last_array_among_the_bases_is_as_large_as_the_slab(server):
    server(buffer_of, 8 << 20)
    buffer = server(buffer_of, 1 << 20)
    assert not isinstance(buffer.base.base, np.ndarray)
    assert 1 << 20 <= buffer.base.nbytes <= 2 << 20
    assert server(buffer_of, 5000).base is None


def test_small_messages_and_the_plain_socket_use_no_slab(server, start_server):
    plain = start_server(shared_memory=False)
    assert slab_of(server(filled, 1, 4, 5000)[0]) is None
    assert plain(slab_of, filled(1, 1, 1 << 20)[0]) is None
    assert churn(plain) == {None}


def test_slabs_are_used_again_in_both_directions(server):
    used = churn(server) | {server(slab_of, np.ones(1 << 20, np.uint8)) for _ in range(50)}
    assert None not in used and len(used) <= MAX_IDLE_SLABS


def test_a_loop_that_keeps_everything_sees_no_change_and_pins_a_bounded_number(server):
    before = len(open_slabs())
    batches = [server(filled, value) for value in range(3 * MAX_LOANS)]
    assert all(hold(arrays, value) for value, arrays in enumerate(batches))
    assert len(open_slabs(server.pid)) == len(open_slabs()) - before == MAX_LOANS
    del batches
    assert None not in churn(server)
    assert len(slabs(server.pid)) <= MAX_IDLE_SLABS


def test_a_slice_of_one_buffer_keeps_its_slab(server):
    part = server(filled, 1)[2][5:9]
    assert slab_of(part) not in churn(server)
    assert hold([part], 1)


def test_what_a_receiver_writes_is_not_in_later_messages(server):
    for value in range(20):
        arrays = server(filled, value)
        assert hold(arrays, value)
        overwrite(arrays, 99)


def test_a_relay_forwards_without_a_slab_of_its_own(server, middle):
    first = middle(relay, filled, 1)
    used = churn(through(middle))
    assert hold(first, 1)
    assert slab_of(first[0]) in slabs(server.pid)
    assert used <= slabs(server.pid) and len(used) <= MAX_IDLE_SLABS


def test_slices_are_forwarded_and_a_workers_writes_stay_its_own(server, start_server):
    worker = start_server()
    (array,) = server(filled, 1, 1, 1 << 20)
    part = array[70_001:300_000]
    assert worker(slab_of, part) == slab_of(worker(echo, part)) == slab_of(array)
    (changed,) = worker(overwrite, [part], 2)
    assert changed[-1] == 2 and hold([changed[:-1]], 1)
    assert hold([array], 1) and worker(hold, [part], 1)


def test_forwarded_arrays_are_as_independent_as_copies(middle):
    first, second = middle(fetch_and_keep, filled, 1), middle(kept)
    overwrite(first, 2)
    assert hold(second, 1) and hold(middle(kept), 1)
    assert middle(overwrite_kept, 3)[0][-1] == 3
    assert hold(second, 1) and first[0][-1] == 2


def test_a_process_that_cannot_tell_what_was_written_copies(server, middle):
    middle(hide_which_pages_are_written)
    assert not churn(through(middle)) & {None, *slabs(server.pid)}


def test_a_sender_that_cannot_make_a_slab_sends_bytes(server):
    server(forbid_new_descriptors)
    assert churn(server) == {None}


def test_a_forwarded_slab_is_not_used_again_when_its_holder_is_cut_off(server, middle):
    arrays = middle(relay, filled, 1)
    other = Client(middle.endpoint, SCOPE, True, fall_back)
    middle.client.close()
    used = churn(lambda *call: other.call(relay, *call).result())
    other.close()
    assert hold(arrays, 1) and slab_of(arrays[0]) not in used | slabs(server.pid)


def test_closed_connections_leave_only_the_slabs_of_kept_arrays(server, middle):
    before, descriptors = slabs(), open_slabs()
    churn(through(middle))
    arrays = middle(relay, filled, 1)
    middle(disconnect)
    middle.client.close()
    wait_until(lambda: not slabs(server.pid) and not slabs(middle.pid))
    assert hold(arrays, 1)
    kept = {slab_of(arrays[0])}
    wait_until(lambda: slabs() - before == kept)
    assert set(open_slabs()) <= set(descriptors)
    del arrays
    assert slabs() <= before


@pytest.mark.parametrize("victim", [0, 1])
def test_arrays_outlive_a_killed_process_and_nothing_else_does(server, middle, victim):
    before, files = slabs(), set(os.listdir("/dev/shm"))
    churn(through(middle))
    arrays = middle(relay, filled, 1)
    killed, survivor = (server, middle) if victim else (middle, server)
    killed.kill()
    assert None not in churn(survivor) and hold(arrays, 1)
    survivor.kill()
    del arrays
    wait_until(lambda: slabs() == before)
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "raydata" in name]


def test_a_forked_child_and_its_parent_keep_their_own_arrays(server, middle):
    dropped, written, childs = (middle(relay, filled, value) for value in (1, 2, 3))
    child_waits, parent_is_done = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(parent_is_done)
            overwrite(childs, 9)
            del childs
            refused = isinstance(middle.client.call(echo, 1).exception(0), ConnectionResetError)
            os.read(child_waits, 1)
            os._exit(0 if hold(dropped, 1) and hold(written, 2) and refused and not open_slabs() else 1)
        finally:
            os._exit(2)
    try:
        del dropped
        overwrite(written, 9)
        used = churn(through(middle))
    finally:
        os.close(parent_is_done)
        os.close(child_waits)
    assert os.waitpid(child, 0)[1] == 0
    assert hold(childs, 3) and None not in used
