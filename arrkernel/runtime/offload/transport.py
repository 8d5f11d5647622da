"""One run's traffic with the device, and the device memory that outlives runs.

That memory is the slots for scalars, and scratch that kernels leave ready for their next launch, so
that no run pays to clear it. A run that fails may have left it in any state, and it is made again.
"""

from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from arrkernel.cuda.device import Allocation, Device
from arrkernel.ir import Check, CheckFailed
from arrkernel.lower.executable import Copy

SLOT_BYTES = 8
_MOST_KEPT_BYTES = 64 * 2**20
_MOST_KEPT_SETS = 256

Scratch = tuple[list[Allocation], list[int]]

# By device, then by the key of the plan that it serves, oldest first.
_kept: defaultdict[Device, dict[object, Scratch]] = defaultdict(dict)


class Transport:
    """`words` is the host's copy of the slots, until the next launch."""

    __slots__ = ("_slots", "device", "events", "omitted", "slot_count", "words")

    def __init__(self, device: Device) -> None:
        self.device = device
        self.events: list[Any] = []
        self.omitted = 0
        self.slot_count = 1
        self._slots: Scratch | None = None
        self.words: np.ndarray | None = None

    def keep_first(self, count: int) -> None:
        """Bound the record, so that an endless loop does not fill memory."""
        self.omitted += len(self.events) - count
        del self.events[count:]

    def upload(self, name: str, address: int, data: np.ndarray) -> None:
        if data.size:
            start = perf_counter()
            self.device.upload(address, data)
            self.events.append(Copy(name, True, data.nbytes, perf_counter() - start))

    def download(self, name: str, address: int, data: np.ndarray) -> None:
        if data.size:
            self.device.synchronize()  # The kernels' time is not the copy's.
            start = perf_counter()
            self.device.download(address, data)
            self.events.append(Copy(name, False, data.nbytes, perf_counter() - start))

    def scratch(self, key: object, sizes: Sequence[int]) -> Scratch:
        """Memory and its addresses: as the last launch with this key left it, or else all zero."""
        kept = _kept[self.device]
        found = kept.get(key)
        if found and all(memory.nbytes >= size for memory, size in zip(found[0], sizes)):
            return found
        kept.pop(key, None)
        memories = [self.device.allocate((size + size // 8 | 255) + 1) for size in sizes]
        for memory in memories:
            self.device.upload(memory.address, np.zeros(memory.nbytes, np.uint8))
        found = kept[key] = memories, [memory.address for memory in memories]
        excess = sum(m.nbytes for each, _ in kept.values() for m in each) - _MOST_KEPT_BYTES
        while excess > 0 or len(kept) > _MOST_KEPT_SETS:
            excess -= sum(memory.nbytes for memory in kept.pop(next(iter(kept)))[0])
        return found

    def forget_scratch(self) -> None:
        _kept.pop(self.device, None)

    def slots(self) -> int:
        """The address of slot 0, which is the status word."""
        if self._slots is None:
            self._slots = self.scratch("slots", (self.slot_count * SLOT_BYTES,))
        return self._slots[1][0]

    def read_slots(self) -> np.ndarray:
        if self.words is None:
            words = np.empty(self.slot_count * SLOT_BYTES // 4, np.int32)
            self.device.download(self.slots(), words)
            self.words = words
        return self.words

    def raise_if_failed(self, checks: Sequence[Check]) -> None:
        status = self.read_slots()[0]
        if status > 0:
            raise CheckFailed(checks[status - 1])
        if status < 0:
            raise KeyboardInterrupt
