"""The speed limit for memory-bound work: what a plain copy reaches on this machine."""

import functools
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from arrkernel.cpu import threads
from arrkernel.runtime.targets import synchronize, to_device

_BYTES = 128 * 2**20  # Read, and as much written: together beyond most caches.
_REPEATS = 5


@functools.cache
def copy_bandwidth(target: str, nbytes: int = _BYTES) -> float:
    """Bytes read and written each second by the best of a few copies, on `cpu` or `cuda`."""
    source = np.ones(nbytes, np.uint8)
    if target == "cuda":
        import pycuda.driver

        there, back = to_device(source, target), to_device(source, target)

        def copy() -> None:
            with there.device:
                pycuda.driver.memcpy_dtod(back.address, there.address, nbytes)
            synchronize()

        return 2 * nbytes / _least_seconds(copy)
    count = threads.count()
    parts = np.array_split(source.copy(), count), np.array_split(source, count)
    with ThreadPoolExecutor(count) as pool:
        return 2 * nbytes / _least_seconds(lambda: list(pool.map(np.copyto, *parts)))


def _least_seconds(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, number=1, repeat=_REPEATS))
