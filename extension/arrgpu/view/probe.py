"""Running a cell's kernels again in a simulator of the view's own, to trace one block of each."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

from arrgpu.view.kernels import located_at_calls
from arrgpu.view.model import CellRun, Kernel, optimised
from arrkernel.cuda import nvrtc
from arrkernel.lower.executable import Copy, Launch
from arrkernel.sim import Simulator, Watch
from arrkernel.sim.launch import Progress
from arrkernel.sim.simulator import ARCHITECTURE

MOST_SECONDS = 120  # A widget's callback cannot be interrupted.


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
        kernel: Any = self.load_ptx(
            located_at_calls(ptx) if self.is_generated else ptx, name, source
        )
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


def traced(run: CellRun, kernel: Kernel, block: int, warp: int, progress: Progress) -> Launch:
    """The kernel's first launch, with a `completion.trace`. No variable changes."""
    nvrtc.version()
    siblings = (
        [kernel] if kernel.region is None else run.cuda_kernels(run.kernels_of(kernel.region))
    )
    position = siblings.index(kernel)
    probe = _probe()
    with probe:
        probe.begin(
            Watch(block=block, warp=warp, phases=128),
            position + 1,
            progress,
            kernel.region is not None,
        )
        events = _events(run, kernel, probe)
    launches = [e for e in events if isinstance(e, Launch) and e.completion and e.completion.trace]
    same = [launch for launch in launches if launch.source == kernel.event.source]
    if not same and len(launches) <= position:
        raise LookupError("with these inputs, the kernel is not launched")
    return (same or launches)[-1]


def _events(run: CellRun, kernel: Kernel, probe: _Probe) -> Sequence[Launch | Copy]:
    from arrkernel import ir
    from arrkernel.runtime.offload.executable import DeviceExecutable
    from arrkernel.runtime.variants import compiling

    if kernel.replay:
        return kernel.replay(probe)
    region, fuse = kernel.region, run.report.fused
    if region is None or region.recording is None:
        raise LookupError("this launch kept no inputs; define the kernel in a --cuda cell")
    arguments = region.recording.arguments()
    with compiling:
        executable = DeviceExecutable(optimised(region, "sim", fuse).program, probe, True, fuse)
    with contextlib.suppress(_Enough, ir.CheckFailed):
        executable.run(*arguments)
    return executable.events()
