"""Kernels from a --cuda cell. The view appears under whichever cell launches them."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from arrgpu.output import show_report
from arrgpu.progress import Progress
from arrgpu.view.model import Call, Calls
from arrkernel.lower.executable import Copy, Launch
from arrkernel.runtime import runs
from arrkernel.runtime.handwritten import CudaKernel
from arrkernel.runtime.options import Options
from arrkernel.runtime.report import MOST_EVENTS, Report
from arrkernel.runtime.rerun import Recording
from arrkernel.runtime.tracebacks import hide_our_frames


class Launches:
    """What one cell has launched. Reports are made when it ends: making one waits for the GPU."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.is_cell_running = True  # A widget's callback, say, has no cell to show a view under.
        self.calls: Calls = {}
        self._reports: list[Any] = []
        self._unlisted = 0
        self._seconds = 0.0
        self._progress: Progress | None = None
        self._exits = ExitStack()
        shell.events.register("pre_run_cell", self.begin)
        shell.events.register("post_run_cell", self.end)

    def close(self) -> None:
        self.is_cell_running = False
        self.shell.events.unregister("pre_run_cell", self.begin)
        self.shell.events.unregister("post_run_cell", self.end)

    def begin(self, info: object = None) -> None:
        self.is_cell_running = True

    def end(self, result: object = None) -> None:
        self._exits.close()
        reports, calls, unlisted, seconds = self._reports, self.calls, self._unlisted, self._seconds
        self._reports, self.calls, self._unlisted, self._seconds = [], {}, 0, 0.0
        self.is_cell_running, self._progress = False, None
        if reports:
            made = [report() if callable(report) else report for report in reports]
            events = [event for report in made for event in report.events]
            whole = Report(made[0].target, events=events, unlisted_calls=unlisted, seconds=seconds)
            show_report(self.shell, whole, calls)

    def record(self, device: Any, launch: Callable[[], None]) -> None:
        """A launch outside `%%arrgpu`, which has a report and a progress line of its own."""
        start = time.perf_counter()
        if device.target == "sim":
            self._progress = self._progress or self._exits.enter_context(Progress(self.shell))
            with self._progress.following(device):
                launch()
        else:
            launch()
        self._seconds += time.perf_counter() - start
        if len(self._reports) < MOST_EVENTS // 4:
            self._reports.append(runs.latest.report)
        else:
            self._unlisted += 1


class ShownKernel(CudaKernel):
    """A compiled kernel that also tells `launches` of its calls."""

    def __init__(self, kernel: CudaKernel, launches: Launches) -> None:
        vars(self).update(vars(kernel))
        self._launches = launches

    @property
    def target(self) -> str:
        return self._device().target

    def __call__(self, *arguments: Any, grid: Any, block: Any, shared: int = 0) -> None:
        try:
            self._launch(arguments, {"grid": grid, "block": block, "shared": shared})
        except Exception as error:
            hide_our_frames(error, __file__)
            raise

    def _launch(self, arguments: tuple[Any, ...], shape: dict[str, Any]) -> None:
        launch = partial(super().__call__, *arguments, **shape)
        launches, key = self._launches, (self.name, self.source)
        if not launches.is_cell_running:
            return launch()
        holds_objects = any(getattr(each, "dtype", None) == "O" for each in arguments)
        if key not in launches.calls and not holds_objects:  # The launch refuses those.
            recording = Recording(None, arguments)  # type: ignore[arg-type]
            nbytes = sum(each.nbytes for each in arguments if getattr(each, "ndim", 0))
            launches.calls[key] = Call(partial(self._replay, recording, shape), nbytes)
        return launch() if runs.current.run else launches.record(self._device(), launch)

    def _replay(self, recording: Recording, shape: Any, simulator: Any) -> Sequence[Launch | Copy]:
        """A run of its own catches the events, and leaves `last_run()` alone."""
        twin: Any = copy.copy(self)
        twin._device, twin._loaded = lambda: simulator, {}
        outer = runs.current.run
        runs.current.run = run = runs.Run(Options("cpu"), "")
        try:
            twin(*recording.arguments(), **shape)
        finally:
            runs.current.run = outer
        return run.report.events
