"""Memory for the PyCUDA device: a pool of device blocks, and a ring of pinned host memory.

A block that is dropped only joins a list. That is safe from any thread, in a forked child and at
exit, where a call to the driver is not. The device has one stream, so a block may be used again at
once, even while the kernel that last used it still runs.
"""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np

SLOT_BYTES = 4 * 2**20
_SLOTS = 4


def size_class(nbytes: int) -> int:
    """Round up, by at most an eighth, so that arrays of nearly equal size share blocks."""
    step = max(512, 1 << nbytes.bit_length() >> 4)
    return max(step, -(-nbytes // step) * step)


class PooledAllocation:
    __slots__ = ("_block", "_home", "address", "nbytes")

    def __init__(self, block: Any, home: list[Any], nbytes: int) -> None:
        self._block = block
        self._home = home
        self.address = int(block)
        self.nbytes = nbytes

    def __del__(self) -> None:
        self._home.append(self._block)


class Pool:
    """Idle blocks by size. They are freed when they pass `idle_limit` bytes, or memory runs out."""

    def __init__(self, driver: Any, idle_limit: int, wait: Callable[[], None]) -> None:
        self._driver = driver
        self._idle_limit = idle_limit
        self._wait = wait
        self._idle: dict[int, list[Any]] = {}

    def allocate(self, nbytes: int) -> PooledAllocation:
        size = size_class(nbytes)
        home = self._idle.setdefault(size, [])
        return PooledAllocation(home.pop() if home else self._new_block(size), home, nbytes)

    def _new_block(self, size: int) -> Any:
        if sum(each * len(blocks) for each, blocks in self._idle.items()) > self._idle_limit:
            self.empty()
        free, total = self._driver.mem_get_info()
        if size <= total:
            try:
                return self._driver.mem_alloc(size)
            except self._driver.MemoryError:
                gc.collect()
                self.empty()
            try:
                return self._driver.mem_alloc(size)
            except self._driver.MemoryError:
                free, total = self._driver.mem_get_info()
        raise MemoryError(
            f"cannot allocate {size:,} bytes on the GPU: {free:,} of its {total:,} are free"
        )

    def empty(self) -> None:
        self._wait()
        for blocks in self._idle.values():
            while blocks:
                blocks.pop().free()


class Staging:
    """Copies through pinned memory, a piece at a time, so that the host's half overlaps the GPU's.

    The ring has a few slots. Pieces are cut from one slot until it is full; an event then marks the
    last copy that uses it, and the slot is not used again before that event has passed.
    """

    def __init__(self, driver: Any, wait_for: Callable[[Any], None]) -> None:
        self._driver = driver
        self._wait_for = wait_for
        self._ring = driver.pagelocked_empty((_SLOTS, SLOT_BYTES), np.uint8)
        untimed = driver.event_flags.DISABLE_TIMING
        self._released = [driver.Event(untimed) for _ in range(_SLOTS)]
        self._arrived = [driver.Event(untimed) for _ in range(2)]
        self._slot = 0
        self._used = 0

    def _take(self, nbytes: int) -> np.ndarray:
        if self._used + nbytes > SLOT_BYTES:
            following = (self._slot + 1) % _SLOTS
            self._released[self._slot].record()
            self._wait_for(self._released[following])
            self._slot, self._used = following, 0
        start = self._used
        self._used += -(-nbytes // 256) * 256
        return self._ring[self._slot, start : start + nbytes]

    def upload(self, address: int, data: np.ndarray) -> None:
        source = _as_bytes(data)
        for start in range(0, len(source), SLOT_BYTES):
            piece = source[start : start + SLOT_BYTES]
            pinned = self._take(len(piece))
            pinned[:] = piece
            self._driver.memcpy_htod_async(address + start, pinned)

    def download(self, address: int, data: np.ndarray) -> None:
        target = _as_bytes(data)
        under_way = []
        for count, start in enumerate(range(0, len(target), SLOT_BYTES)):
            piece = target[start : start + SLOT_BYTES]
            pinned = self._take(len(piece))
            self._driver.memcpy_dtoh_async(pinned, address + start)
            event = self._arrived[count % 2]
            event.record()
            under_way.append((event, piece, pinned))
            if count:
                self._receive(*under_way.pop(0))
        if under_way:
            self._receive(*under_way.pop())

    def _receive(self, event: Any, piece: np.ndarray, pinned: np.ndarray) -> None:
        self._wait_for(event)
        piece[:] = pinned


def _as_bytes(data: np.ndarray) -> np.ndarray:
    if not data.flags.forc:
        raise ValueError("only a contiguous array can be copied to or from the device")
    return data.ravel("A").view(np.uint8)
