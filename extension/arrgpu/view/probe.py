"""Running a cell's kernels again in a simulator of the view's own, to trace one block of each."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from arrgpu.view.dataflow import known_sizes
from arrgpu.view.kernels import header_length, located_at_calls
from arrgpu.view.model import CellRun, Kernel, optimised
from arrkernel import ir
from arrkernel.cuda import nvrtc
from arrkernel.lower.executable import Copy, Launch
from arrkernel.sim import Simulator, Watch
from arrkernel.sim.launch import Progress
from arrkernel.sim.simulator import ARCHITECTURE

MOST_SECONDS = 120  # A widget's callback cannot be interrupted.
_TRACED_ELEMENTS = 48 * 1024 // 4  # Of a shared array: all that a kernel can declare, as floats.


class _Enough(Exception):
    pass


class _Probe(Simulator):
    """Traces each kernel's first launch, and stops once it has seen as many as are `wanted`."""

    def begin(self, watch: Watch, wanted: int, progress: Progress, is_generated: bool) -> None:
        """In generated kernels, the shared primitives count at the lines that call them."""
        self.is_generated = is_generated
        self.watch, self.wanted, self.progress = watch, wanted, progress
        self.seen: set[object] = set()
        self.deadline = time.monotonic() + MOST_SECONDS

    def load(self, source: str, name: str) -> Any:
        ptx = nvrtc.compile_ptx(source, ARCHITECTURE)
        if self.is_generated:
            ptx = located_at_calls(ptx, header_length(source))
        kernel: Any = self.load_ptx(ptx, name, source)
        kernel.launch = functools.partial(self._launch, object(), kernel.launch)
        return kernel

    def _launch(self, kernel: object, launch: Any, *arguments: Any) -> Any:
        if len(self.seen) >= self.wanted:
            raise _Enough
        self._check_time()
        watch = None if kernel in self.seen else self.watch
        self.seen.add(kernel)
        with self.observing(watch, self._report):
            return launch(*arguments)

    def _report(self, name: str, done: int, blocks: int) -> None:
        self._check_time()
        self.progress(name, done, blocks)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError(f"the simulation took over {MOST_SECONDS} s; use smaller arrays")


_probe = functools.cache(_Probe)


def traced(
    run: CellRun, kernel: Kernel, block: int, warp: int, progress: Progress
) -> tuple[Launch, bool]:
    """The kernel's first launch, with a `completion.trace`, and whether its inputs were made up.

    No variable changes.
    """
    nvrtc.version()
    siblings = (
        [kernel] if kernel.region is None else run.cuda_kernels(run.kernels_of(kernel.region))
    )
    position = siblings.index(kernel)
    probe = _probe()
    with probe:
        probe.begin(
            Watch(block=block, warp=warp, phases=128, elements=_TRACED_ELEMENTS),
            position + 1,
            progress,
            kernel.region is not None,
        )
        events, is_made_up = _events(run, kernel, probe)
    launches = [e for e in events if isinstance(e, Launch) and e.completion and e.completion.trace]
    same = [launch for launch in launches if launch.source == kernel.event.source]
    if not same and len(launches) <= position:
        raise LookupError("with these inputs, the kernel is not launched")
    return (same or launches)[-1], is_made_up


def _events(run: CellRun, kernel: Kernel, probe: _Probe) -> tuple[Sequence[Launch | Copy], bool]:
    from arrkernel.runtime.offload.executable import DeviceExecutable
    from arrkernel.runtime.variants import compiling

    if kernel.call:
        return kernel.call.replay(probe), False
    region, fuse = kernel.region, run.report.fused
    if region is None or region.recording is None:
        raise LookupError("this launch kept no inputs; define the kernel in a --cuda cell")
    program = optimised(region, "sim", fuse).program
    try:
        arguments, is_made_up = region.recording.arguments(), False
    except LookupError:  # As after `u = step(u)`.
        arguments, is_made_up = _made_up(program, region), True
    with compiling:
        executable = DeviceExecutable(program, probe, True, fuse)
    with contextlib.suppress(_Enough, ir.CheckFailed):
        executable.run(*arguments)
    return executable.events(), is_made_up


def _made_up(program: ir.Program, region: Any) -> list[Any]:
    """Arguments of the same layouts. Integers are zero, which is in bounds as an index."""
    sizes, random = known_sizes(program, region), np.random.default_rng(0)

    def array_like(param: ir.Array) -> np.ndarray:
        shape, strides = (
            np.array([atom.substitute(sizes).estimate() for atom in atoms], int)
            for atoms in (param.shape, param.strides)
        )
        reaches = strides * np.maximum(shape - 1, 0)
        memory = np.zeros(abs(reaches).sum() + 1, param.dtype)
        if param.dtype.kind == "f":
            random.random(dtype=param.dtype, out=memory)
        start = -reaches[reaches < 0].sum() * memory.itemsize
        return np.ndarray(tuple(shape), param.dtype, memory, start, strides * memory.itemsize)

    pairs = zip(program.params, region.recording.numbers)
    return [array_like(param) if isinstance(param, ir.Array) else n for param, n in pairs]
