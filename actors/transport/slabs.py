"""Shared memory for the large buffers of the messages on one connection.

A slab is a memfd: a file in memory with no name, which the kernel frees when no process has it open or
mapped. The sender copies a message's buffers into one slab and lends the slab to the receiver, which maps it
copy-on-write. When the last array that views it is gone, the receiver's next message releases the loan,
and the sender may fill the slab again. Until then nobody changes the slab.

A buffer that lies in a borrowed slab, and has not been written to, is sent on by lending that slab again.
The first loan is then released after the second. Batches of decoded 224 x 224 images, on their way through
an actor for each stage, take 38% more CPU time without this forwarding, and 12% more if the receiver maps
each slab anew. Both rest on `is_unwritten`.
"""

import itertools
import mmap
import os
import time
import weakref
from bisect import bisect_right
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from raydata_stats.actors.transport.memory_maps import (
    Descriptor,
    MemoryMap,
    address_of,
    create_memfd,
    is_unwritten,
)
from raydata_stats.actors.transport.spares import Spares

MAX_LOANS = 32
"""Loans on a connection, each way. While the receiver keeps so many, buffers go through the socket."""
MAX_IDLE_SLABS = 8
_MAX_IDLE_MAPS = 16
_MIN_BUFFER_BYTES = 16 << 10
_MIN_MESSAGE_BYTES = 128 << 10  # less is quicker through the socket
_ALIGNMENT = 64
_RETURN_SECONDS = 0.03


class Offer(NamedTuple):
    """A new loan of a slab."""

    loan: int
    slab_id: bytes
    nbytes: int


class Location(NamedTuple):
    """Where a buffer lies in a slab that is on loan."""

    loan: int
    offset: int


class Release(NamedTuple):
    loan: int
    reusable: bool
    """Whether the slab may be filled again."""


class _Slab:
    def __init__(self, nbytes: int) -> None:
        self.id = os.urandom(12)
        self.nbytes = nbytes
        self.descriptor = Descriptor(create_memfd("raydata_stats"))
        os.ftruncate(self.descriptor, nbytes)
        self.memory = np.asarray(MemoryMap(self.descriptor, nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE))


class _Borrowed(weakref.ref[np.ndarray]):
    """A weak reference to the array of a whole borrowed slab, which is the base of all its views."""

    __slots__ = ("borrower", "descriptor", "id", "map", "number", "reusable")
    borrower: "Borrower"
    number: int
    id: bytes
    descriptor: Descriptor
    map: MemoryMap
    reusable: bool


_borrowed: dict[int, _Borrowed] = {}
"""The slabs that this process has borrowed on all open connections, by address."""
_lenders: "weakref.WeakSet[Lender]" = weakref.WeakSet()
_spare_slabs = Spares[_Slab](2 * MAX_IDLE_SLABS)
_spare_maps = Spares[tuple[bytes, MemoryMap]](_MAX_IDLE_MAPS)


def _before_fork() -> None:
    """The child will never say when it is done with the borrowed slabs."""
    for borrowed in _borrowed.copy().values():
        borrowed.reusable = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


class Lender:
    """The sending side. The connection's lock admits one thread at a time."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._idle: deque[_Slab] = deque(maxlen=MAX_IDLE_SLABS)
        self._lent: dict[int, _Slab] = {}
        self._forwarded: dict[int, tuple[_Borrowed, np.ndarray]] = {}
        _lenders.add(self)

    def lend(self, buffers: list[Any]) -> tuple[dict[int, Location], list[Offer], list[Descriptor]]:
        """Returns where buffers now lie, by their index, and the new loans with their slabs' descriptors."""
        large = {index: buffer for index, buffer in enumerate(buffers) if len(buffer) >= _MIN_BUFFER_BYTES}
        locations: dict[int, Location] = {}
        offers: list[Offer] = []
        descriptors: list[Descriptor] = []
        for borrowed, array, offsets in _in_borrowed_slabs(large):
            if self._has_room():
                self._forwarded[number := next(self._numbers)] = borrowed, array
                offers.append(Offer(number, borrowed.id, array.nbytes))
                descriptors.append(borrowed.descriptor)
                for index, offset in offsets.items():
                    locations[index] = Location(number, offset)
                    del large[index]
        sizes = [len(buffer) + -len(buffer) % _ALIGNMENT for buffer in large.values()]
        if sum(sizes) >= _MIN_MESSAGE_BYTES and self._has_room() and (slab := self._slab(sum(sizes))):
            self._lent[number := next(self._numbers)] = slab
            offers.append(Offer(number, slab.id, slab.nbytes))
            descriptors.append(slab.descriptor)
            offset = 0
            for (index, buffer), size in zip(large.items(), sizes, strict=True):
                slab.memory[offset : offset + len(buffer)] = buffer  # NumPy lets go of the GIL to copy
                locations[index] = Location(number, offset)
                offset += size
        return locations, offers, descriptors

    def _has_room(self) -> bool:
        return len(self._lent) + len(self._forwarded) < MAX_LOANS

    def _slab(self, nbytes: int) -> _Slab | None:
        """A slab at most three times as large as needed. The last slab used is likeliest to be in cache."""

        def fits(slab: _Slab) -> bool:
            return nbytes <= slab.nbytes <= 3 * nbytes

        if idle := next(filter(fits, reversed(self._idle)), None):
            self._idle.remove(idle)
            return idle
        if spare := _spare_slabs.take(fits):
            return spare
        with suppress(OSError):  # no descriptor or memory is left, or there is no memfd
            return _Slab(nbytes + nbytes // 8)  # the next message may be a little larger
        return None

    def take_back(self, releases: list[Release]) -> None:
        for number, reusable in releases:
            if slab := self._lent.pop(number, None):
                if reusable:
                    self._idle.append(slab)
            else:
                self._forwarded[number][0].reusable &= reusable
                del self._forwarded[number]  # only now, since deleting may release the first loan

    def close(self, orderly: bool) -> None:
        """The receiver may go on using the slabs that it has not released."""
        _spare_slabs.add(self._idle if orderly else ())
        for borrowed, _ in self._forwarded.values():
            borrowed.reusable = False
        self._forwarded.clear()
        self._lent.clear()
        self._idle.clear()


def wait_for_forwarded() -> None:
    """Gives receivers a moment to release the slabs that were sent on, so that those can go back as spares.

    Without this, an epoch of the `arrays` benchmark on actors takes 1.2 times as long.
    """
    deadline = time.monotonic() + _RETURN_SECONDS
    with suppress(RuntimeError):  # a connection was made meanwhile
        while any(lender._forwarded for lender in _lenders) and time.monotonic() < deadline:
            time.sleep(0.001)


def _in_borrowed_slabs(buffers: dict[int, Any]) -> list[tuple[_Borrowed, np.ndarray, dict[int, int]]]:
    """Each borrowed slab that still holds some of these buffers, with its array and their offsets."""
    if not buffers or not (slabs := _borrowed.copy()):
        return []
    starts = sorted(slabs)
    found: dict[int, dict[int, int]] = {}
    for index, buffer in buffers.items():
        address = address_of(buffer)
        start = starts[bisect_right(starts, address) - 1]
        if 0 <= address - start <= slabs[start].map.nbytes - len(buffer):
            found.setdefault(start, {})[index] = address - start
    usable = []
    for start, offsets in found.items():
        end = max([offset + len(buffers[index]) for index, offset in offsets.items()])
        array = slabs[start]()
        if array is not None and is_unwritten(start + min(offsets.values()), start + end):
            usable.append((slabs[start], array, offsets))
    return usable


class Borrower:
    """The receiving side. The connection's lock admits one thread at a time."""

    def __init__(self) -> None:
        self._unused: deque[Any] = deque()  # filled on whichever thread drops a slab's last view
        self._idle_maps: dict[bytes, MemoryMap] = {}  # a new mapping costs about as much as a copy

    def borrow(self, offer: Offer, descriptor: Descriptor) -> np.ndarray:
        """The bytes of the whole slab."""
        number, slab_id, nbytes = offer
        mapped = self._idle_maps.pop(slab_id, None)
        if mapped is None and (spare := _spare_maps.take(lambda entry: entry[0] == slab_id)):
            mapped = spare[1]
        if mapped is None or not is_unwritten(mapped.address, mapped.address + nbytes):
            mapped = MemoryMap(descriptor, nbytes, mmap.MAP_PRIVATE)
        array = np.asarray(mapped)
        borrowed = _Borrowed(array, self._unused.append)
        borrowed.borrower, borrowed.number, borrowed.id = self, number, slab_id
        borrowed.descriptor, borrowed.map, borrowed.reusable = descriptor, mapped, True
        _borrowed[mapped.address] = borrowed
        return array

    def releases(self) -> list[Release]:
        """The loans that have fallen out of use since the last call."""
        releases = []
        while self._unused:
            borrowed = self._unused.popleft()
            del _borrowed[borrowed.map.address]
            releases.append(Release(borrowed.number, borrowed.reusable))
            if borrowed.reusable:
                self._idle_maps[borrowed.id] = borrowed.map
                if len(self._idle_maps) > _MAX_IDLE_MAPS:
                    del self._idle_maps[next(iter(self._idle_maps))]
        return releases

    def close(self, orderly: bool) -> None:
        """Arrays stay valid. Each slab is unmapped with its last view, and needs no descriptor till then."""
        _spare_maps.add(self._idle_maps.items() if orderly else ())
        for address, borrowed in _borrowed.copy().items():
            if borrowed.borrower is self:
                del _borrowed[address]
        self._unused = deque()  # loans that are still forwarded go to the old deque, and are freed with it
        self._idle_maps.clear()
