"""Running a reported region again, on copies, without keeping the user's arrays alive."""

import dataclasses
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from arrkernel import ir
from arrkernel.ir.memory import address_of
from arrkernel.library.device_array import DeviceArray
from arrkernel.optimise import Optimised
from arrkernel.runtime.pipeline import Compiled
from arrkernel.runtime.report import RegionReport
from arrkernel.runtime.targets import resolve_target

_MOST_BYTES_COPIED = 256 * 2**10  # For each region of a report.
_ALIGNMENT = 64


class Recording:
    """A region's arguments: copies of small arrays, and weak references to the others."""

    def __init__(self, stages: Callable[[str, bool], Optimised], arguments: Sequence[Any]) -> None:
        self.stages = stages
        self.numbers = [None if _is_array(value) else value for value in arguments]
        hosted = [value for value in arguments if isinstance(value, np.ndarray)]
        spans = sum(high - low for low, high in map(byte_bounds, hosted))
        if spans <= _MOST_BYTES_COPIED and not any(isinstance(x, DeviceArray) for x in arguments):
            self._arguments = copies_that_overlap_alike(arguments)
        else:
            self._arguments = [weakref.ref(x) if _is_array(x) else x for x in arguments]

    def arguments(self) -> list[Any]:
        """Fresh host copies, one for each of the program's parameters."""
        values = [x() if isinstance(x, weakref.ref) else x for x in self._arguments]
        if any(value is None for value in values):
            raise LookupError(
                "a large input of this region no longer exists: keep it in a variable that the cell"
                " does not rebind, or use smaller arrays, and run the cell again"
            )
        return copies_that_overlap_alike(values)

    def run_again(self, original: RegionReport, target: str, fuse: bool) -> RegionReport:
        target, arguments = resolve_target(target), self.arguments()
        stages = self.stages(target, fuse)
        compiled = Compiled(stages, target, fuse, on_device=False)
        start = time.perf_counter()
        try:
            compiled.executable.run(*arguments)
        except ir.CheckFailed as failure:
            raise LookupError(f"the region's inputs have changed since: {failure}") from None
        return dataclasses.replace(
            original,
            target=target,
            programs=stages.stages,
            decisions=stages.decisions,
            seconds=time.perf_counter() - start,
            events=compiled.executable.events(),
            calls=1,
            compile_seconds={},
            median_seconds=None,
        )


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | DeviceArray)


def copies_that_overlap_alike(values: Sequence[Any]) -> list[Any]:
    """Host copies of the arrays among `values`, with the same strides, alignment and overlaps."""
    layouts = {
        number: value.geometry() if isinstance(value, DeviceArray) else value
        for number, value in enumerate(values)
        if _is_array(value)
    }
    groups: list[tuple[int, int, list[int]]] = []
    for (low, high), number in sorted((byte_bounds(x), n) for n, x in layouts.items()):
        if groups and low < groups[-1][1]:
            start, end, members = groups.pop()
            groups.append((start, max(end, high), [*members, number]))
        else:
            groups.append((low, high, [number]))
    copies = list(values)
    for start, end, members in groups:
        memory = np.empty(end - start + _ALIGNMENT, np.uint8)
        shift = (start - address_of(memory)) % _ALIGNMENT - start
        for number in members:
            layout = layouts[number]
            offset = address_of(layout) + shift if layout.size else 0
            copies[number] = np.ndarray(layout.shape, layout.dtype, memory, offset, layout.strides)
            copies[number][...] = values[number]
    return copies
