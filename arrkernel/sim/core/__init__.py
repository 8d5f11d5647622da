"""The simulator's inner loop: Python source, in the subset of `language`, that runs as native code.

One interpreter serves every kernel, so it is compiled once and kept in the disk cache.
"""

import ctypes
from collections.abc import Callable
from functools import cache

from arrkernel.cache import cached, code_version
from arrkernel.cpu import engine

_ENTRIES = ("run", "free_machine")


@cache
def _library() -> engine.Library:
    def translated() -> bytes:
        from arrkernel.sim.core import schedule
        from arrkernel.sim.core.translate import translate

        return translate([getattr(schedule, name) for name in _ENTRIES]).encode()

    text = cached("sim", code_version(__file__), translated).decode()
    return engine.load(text, _ENTRIES, effort=engine.Effort.FULL)


@cache
def native(name: str) -> Callable[[int], int]:
    """A function of `schedule`, to call with the address of a `Machine`."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_library()[name])
