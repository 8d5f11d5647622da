"""Running a launch. The core works in short slices; between them, Python can be interrupted."""

import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from arrkernel.cuda.device import Counters
from arrkernel.sim import faults, services
from arrkernel.sim.assemble import COLUMNS
from arrkernel.sim.core import native
from arrkernel.sim.core.state import Space, Status
from arrkernel.sim.machine import Setup
from arrkernel.sim.trace import BlockTrace, Tracer

Progress = Callable[[str, int, int], object]
"""Called with a kernel's name, the blocks that have finished, and all its blocks."""

_SLICE = 500_000
_PROBE = 200_000
_PROGRESS_SECONDS = 0.1
_COUNTED = [COLUMNS[field.name] for field in fields(Counters)]


@dataclass
class Completion:
    """A finished launch. `seconds` is the simulator's own time, and says nothing of a GPU's."""

    seconds: float
    output: str
    trace: BlockTrace | None
    _lines: np.ndarray
    _counts: np.ndarray

    @cached_property
    def counters(self) -> Counters:
        return Counters(*self._counts.sum(axis=0).tolist())

    @cached_property
    def line_counters(self) -> dict[int, Counters]:
        """By line of the CUDA source. Line 0 has what belongs to none."""
        lines = np.unique(self._lines[self._counts.any(axis=1)]).tolist()
        return {n: Counters(*self._counts[self._lines == n].sum(axis=0).tolist()) for n in lines}


def run(setup: Setup, progress: Progress | None, tracer: Tracer | None) -> Completion:
    machine, printer, advance = setup.machine, services.Printer(), native("run")
    start = reported = time.perf_counter()
    watch = _DeadlockWatch(setup)
    machine.fuel = _SLICE
    try:
        while True:
            advance(machine.address)
            status = machine.status
            if status == Status.DONE:
                break
            if status == Status.HOST:
                services.serve(setup, printer)
            elif tracer and status in (Status.TRACED_ACCESS, Status.TRACED_PHASE):
                tracer.record()
            elif status == Status.UNWRITTEN:
                raise _race_or_unwritten(setup)
            elif status:
                raise faults.explain(setup)
            machine.status = Status.RUNNING
            if machine.fuel <= 0:
                watch.end_slice()
            if progress and time.perf_counter() > reported + _PROGRESS_SECONDS:
                progress(setup.program.name, machine.finished, machine.block_count)
                reported = time.perf_counter()
    finally:
        native("free_machine")(machine.address)
        printer.flush()
    seconds = time.perf_counter() - start
    if progress and reported != start:
        progress(setup.program.name, machine.block_count, machine.block_count)
    setup.ops[:, COLUMNS["instructions"]] *= setup.program.is_counted
    trace = tracer.finish() if tracer else None
    return Completion(seconds, printer.text, trace, setup.program.lines, setup.ops[:, _COUNTED])


def _race_or_unwritten(setup: Setup) -> Exception:
    """A read that comes before its write is a race, if the write comes before the next barrier."""
    machine, unwritten = setup.machine, faults.explain(setup)
    block = machine.traced_block = machine.warp.block.index
    machine.traced_warp, machine.tolerates_unwritten, machine.fuel = -1, True, 10 * _SLICE
    while machine.status in (Status.UNWRITTEN, Status.HOST) and machine.fuel > 0:
        machine.status, machine.fuel = Status.RUNNING, machine.fuel - 100
        native("run")(machine.address)
    is_race = machine.status == Status.RACE and machine.space == Space.SHARED
    return faults.explain(setup) if is_race and machine.warp.block.index == block else unwritten


class _DeadlockWatch:
    """A slice in which threads polled and nothing changed is followed by a probe.

    There the core looks for warps whose state repeats. While memory stays the same, such a warp
    will go round for ever. If all warps that can run do so, that proves a deadlock.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.progress = self.polls = 0

    def end_slice(self) -> None:
        setup, machine = self.setup, self.setup.machine
        is_idle = machine.progress == self.progress and machine.polls != self.polls
        self.progress, self.polls = machine.progress, machine.polls
        was_probing, machine.steering_count, machine.fuel = machine.steering_count, 0, _SLICE
        if not is_idle:
            return
        warps = [warp for block in setup.blocks() for warp in setup.warps(block)]
        if was_probing:
            if all(warp.repeats for warp in warps if warp.has_run or warp.ready):
                raise faults.deadlock(setup)
            return
        steering = setup.program.steering
        if not machine.steering.address:
            machine.steering = setup.words(2 * len(steering))
            for index, register in enumerate(steering):
                machine.steering[2 * index] = register.offset
                machine.steering[2 * index + 1] = register.nbytes
        for warp in warps:
            warp.probe_trips = warp.repeats = warp.has_run = 0
        machine.steering_count = len(steering)
        machine.fuel = _PROBE + 64 * len(warps) * (16 + len(steering))
