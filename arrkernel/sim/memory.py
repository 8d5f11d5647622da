"""Global memory. Each allocation has a window of addresses to itself, far larger than it is."""

import threading
import weakref
from collections import deque

import numpy as np

from arrkernel.errors import KernelFault
from arrkernel.sim.core.collectives import UNDEFINED
from arrkernel.sim.core.language import Array, size_of
from arrkernel.sim.core.state import FIRST_ALLOCATION, GLOBAL_WINDOW_BITS, REGIONS, Region

CAPACITY = 80 * 2**30
_QUARANTINE = 4096
"""So many later allocations are freed before a freed one's addresses are given out again."""


def origin(region: int, window_bits: int = GLOBAL_WINDOW_BITS) -> int:
    """The address of a region's first byte."""
    return 2 * region + 1 << window_bits - 1


def garbage(nbytes: int) -> np.ndarray:
    """Bytes that read as NaNs or large integers, as a reminder that nothing has set them."""
    return np.full(-(-nbytes // 4), UNDEFINED, np.uint32).view(np.uint8)[:nbytes]


def as_bytes(array: np.ndarray) -> np.ndarray:
    if not array.flags.forc:
        raise ValueError("only contiguous arrays can be copied to or from the device")
    return array.ravel("K").view(np.uint8)


class Allocation:
    """Simulated device memory, which is freed with this object."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.address = address
        self.nbytes = nbytes


class Memory:
    """The table of regions. Hold `lock` to use it; what is dropped meanwhile is freed later."""

    def __init__(self, capacity: int) -> None:
        self.lock = threading.RLock()
        self.capacity = min(capacity, origin(0))
        self.used = 0
        self._table = np.zeros(REGIONS * size_of(Region), np.uint8)
        self.regions: Array[Region] = Array(self._table.ctypes.data, Region)
        self.contents: dict[int, np.ndarray] = {}
        self.names: dict[int, str] = {}
        self.heap: dict[int, Allocation] = {}
        self.heap_used = 0
        self._unused = FIRST_ALLOCATION
        self._dropped: deque[int] = deque()
        self._freed: deque[int] = deque()

    def allocate(self, nbytes: int, name: str = "") -> Allocation:
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        self.collect()
        is_full = self._unused == REGIONS
        try:
            if self.used + nbytes > self.capacity or (is_full and not self._freed):
                raise MemoryError
            data = garbage(nbytes)
        except MemoryError:
            raise MemoryError(
                f"the simulated device has no room for {nbytes:,} bytes; {self.used:,} are in use"
            ) from None
        if is_full or len(self._freed) > _QUARANTINE:
            number = self._freed.popleft()
        else:
            number, self._unused = self._unused, self._unused + 1
        self.used += nbytes
        self.attach(number, data)
        if name:
            self.names[number] = name
        allocation = Allocation(origin(number), nbytes)
        weakref.finalize(allocation, self._drop, number).atexit = False
        return allocation

    def attach(self, number: int, data: np.ndarray, constant: bool = False) -> None:
        self.contents[number] = data
        region = self.regions[number]
        region.host, region.size = data.ctypes.data, data.nbytes
        region.constant, region.host_visible = constant, False

    def region_at(self, address: int) -> Region:
        return self.regions[address >> GLOBAL_WINDOW_BITS]

    def _drop(self, number: int) -> None:
        """Safe between two slices of a launch, since the core keeps no address of the bytes."""
        self._dropped.append(number)
        if self.lock.acquire(blocking=False):
            try:
                self.collect()
            finally:
                self.lock.release()

    def collect(self) -> None:
        while True:
            try:
                number = self._dropped.popleft()
            except IndexError:
                return
            self.empty(number)
            self._freed.append(number)

    def empty(self, number: int) -> None:
        self.regions[number].size = 0
        self.used -= len(self.contents.pop(number, ()))
        self.names.pop(number, None)

    def abandon_launch(self) -> None:
        """Forget the shadow memory of a launch that will never go on."""
        for number in range(self._unused):
            self.regions[number].pages = Array(0)

    def find(self, address: int, nbytes: int) -> np.ndarray | None:
        """The bytes from an address to the end of its allocation, if there are enough."""
        number = address >> GLOBAL_WINDOW_BITS
        data, offset = self.contents.get(number), address - origin(number)
        return data[offset:] if data is not None and 0 <= offset <= len(data) - nbytes else None

    def view(self, address: int, nbytes: int) -> np.ndarray:
        data = self.find(address, nbytes) if nbytes else np.empty(0, np.uint8)
        if data is None:
            message = f"bad address: a copy of {nbytes:,} bytes at {self.describe(address)}"
            raise KernelFault(message, "bad address")
        return data[:nbytes]

    def describe(self, address: int) -> str:
        number, text = address >> GLOBAL_WINDOW_BITS, f"{address % 2**64:#x}"
        if number in self.contents:
            name = self.names.get(number, "an allocation")
            size = len(self.contents[number])
            return f"{text}, offset {address - origin(number):,} of {name} ({size:,} bytes)"
        if FIRST_ALLOCATION <= number < self._unused:
            return f"{text}, in an allocation that has been freed"
        return f"{text}, " + ("a null pointer" if number == 0 else "which is in no allocation")
