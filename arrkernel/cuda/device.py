"""What the compiler asks of a CUDA device. A real GPU and the simulator both provide it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Limits:
    """What a kernel may use of a device. The defaults are an H100's."""

    architecture: int = 90
    multiprocessors: int = 132
    threads_per_block: int = 1024
    threads_per_multiprocessor: int = 2048
    blocks_per_multiprocessor: int = 32
    registers_per_multiprocessor: int = 65536
    shared_per_block: int = 232448
    shared_per_multiprocessor: int = 233472


@dataclass
class Counters:
    """What the simulator counted, for a launch or for one line of its source."""

    bytes_read: int = 0
    bytes_written: int = 0
    sectors: int = 0
    shared_accesses: int = 0
    bank_conflicts: int = 0
    barriers: int = 0
    divergent_branches: int = 0
    atomics: int = 0
    polls: int = 0
    instructions: int = 0


class Allocation(Protocol):
    """Device memory, aligned to 256 bytes. It returns to the device's pool when it is dropped."""

    address: int
    nbytes: int


class Completion(Protocol):
    """A launch that is under way or done. Reading from it waits for the kernel."""

    @property
    def seconds(self) -> float: ...

    @property
    def counters(self) -> Counters | None: ...


class Kernel(Protocol):
    """A loaded `__global__` function."""

    def launch(
        self, grid: Dim3, block: Dim3, shared: int, arguments: Sequence[int | float | bytes]
    ) -> Completion:
        """Queue a launch. A pointer is its address and a struct its bytes; integers wrap."""


class Device(Protocol):
    """One in-order stream of copies and launches."""

    target: str
    limits: Limits

    def __enter__(self) -> object:
        """Keep other threads off the device for a sequence of calls. Entering may nest."""

    def __exit__(self, kind: object, error: BaseException | None, trace: object, /) -> None: ...

    def load(self, source: str, name: str) -> Kernel:
        """Compile CUDA C++, and load the kernel whose PTX symbol is `name`."""

    def owns(self, address: int) -> bool:
        """Whether kernels on this device can use an address."""

    def allocate(self, nbytes: int) -> Allocation: ...

    def upload(self, address: int, data: np.ndarray) -> None:
        """Copy a contiguous array's bytes up. The array may be changed as soon as this returns."""

    def download(self, address: int, data: np.ndarray) -> None:
        """Wait for earlier work, then fill a contiguous array."""

    def signal_word(self) -> tuple[int, np.ndarray]:
        """An int32 that the host can set while a kernel runs: its device address, and its view."""

    def synchronize(self) -> None: ...
