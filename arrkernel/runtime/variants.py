"""A variant: one specialisation of a region or a call, with its machine code for each target.

The front end's entry tests the guards, and then calls `Variant._launch` with the program's
arguments. Only then is it decided whether to compile and run. If Python has to do the job instead,
at once or after a failed check, `_launch` raises `Declined`, and nothing has changed.
"""

import gc
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from arrkernel import ir
from arrkernel.errors import CompileError, KernelFault, Span, TargetError
from arrkernel.frontend.interface import MISS, History, Specialisation
from arrkernel.library.device_array import DeviceArray
from arrkernel.optimise import Optimised
from arrkernel.runtime import pipeline
from arrkernel.runtime.cost import Worth
from arrkernel.runtime.report import MOST_EVENTS, RegionReport, Report
from arrkernel.runtime.runs import Run, current

_MOST_BALLAST = 5000
_FEW_STEPS, _COLLECTION_STEPS = 200, 7  # In a long run, only some steps bring one on.
TOO_DEEP = "the code is nested too deeply to compile; give its parts names of their own"
_TRAPPING = "np.errstate or np.seterr traps floating-point errors, which compiled code cannot do"
_TOO_SMALL = (
    "it is too small to pay for a compiled call at every trip of a Python loop; use larger arrays,"
    " or move what cannot be compiled out of the loop"
)


class _Compiling:
    """A context manager: one thread compiles at a time, with the cycle collector paused. The IR is
    many small objects that all survive, and searching them again and again is slow."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._was_collecting: list[bool] = []

    def __enter__(self) -> None:
        self._lock.acquire()
        self._was_collecting.append(gc.isenabled())
        gc.disable()

    def __exit__(self, *exception: object) -> None:
        try:
            if self._was_collecting.pop():
                gc.enable()
                _bring_on_a_collection()
        finally:
            self._lock.release()

    @property
    def is_active(self) -> bool:
        return bool(self._was_collecting)

    def after_fork(self) -> None:
        """The thread that was compiling does not exist in the child."""
        if any(self._was_collecting):
            gc.enable()
        self._lock, self._was_collecting = threading.RLock(), []


def _bring_on_a_collection() -> None:
    """The compiler's garbage holds frames, and they hold users' arrays. Allocating makes Python
    collect by its own rules; `gc.collect(0)` would stop it from ever reaching older objects."""
    steps = current.run.steps if current.run else 0
    if steps > _FEW_STEPS and steps % _COLLECTION_STEPS:
        return
    due = gc.get_threshold()[0] - gc.get_count()[0] + 2
    _ballast = [{0} for _ in range(min(due, _MOST_BALLAST))]


compiling = _Compiling()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=compiling.after_fork)


class Declined(Exception):
    """Python must run the code. There is a `reason` if that is a fallback."""

    def __init__(self, reason: str | None = None, span: Span | None = None) -> None:
        self.reason = reason
        self.span = span


class Replay(Declined):
    """A check failed. Python will most likely raise, and so say what is wrong."""


class WrongGuess(Exception):
    """A speculation failed, and the history knows. The code should be specialised again."""


class _Captured(Exception):
    pass


class Variant:
    """`span` is its first line. Unless it `is_eager`, Python runs a program with no loop."""

    def __init__(
        self,
        specialisation: Specialisation,
        history: History,
        span: Span,
        last_line: int,
        front_end_seconds: float,
        is_eager: bool = False,
    ) -> None:
        self.specialisation = specialisation
        self.entry = specialisation.link(self._launch)
        self.span = span
        self.worth = Worth(specialisation.program)
        self.latest: pipeline.Compiled | None = None
        self._history = history
        self._known_wrong = frozenset(history.wrong_guesses)
        self._last_line = last_line
        self._is_eager = is_eager
        self.has_loops = self.worth.first_work is not None
        self._effects = ir.effects(specialisation.program)
        self.overwritten = specialisation.overwritten if self.has_loops else ()
        self._stages: dict[tuple[bool, bool], Optimised] = {}
        self._compiled: dict[tuple[str, bool, bool], pipeline.Compiled | Declined] = {}
        self._unreported_seconds = {"front end": front_end_seconds}

    @property
    def work_span(self) -> Span:
        work = self.worth.first_work
        return (work and work.span) or self.span

    def arguments(self, entry_arguments: Sequence[Any]) -> Any:
        return program_arguments(self.specialisation, entry_arguments)

    def admit(self, run: Run, arguments: Sequence[Any]) -> pipeline.Compiled:
        """The code to run on these arguments, compiled if need be, or else `Declined`."""
        if not (self.has_loops or self._is_eager or (self.worth.allocates and run.options.keep)):
            run.element_reads += bool(self._effects.reads)
            run.element_writes += bool(self._effects.writes)
            raise Declined
        run.has_met_loops = True
        if run.traps_float_errors():
            raise Declined(_TRAPPING, self.work_span)
        if run.is_frugal and run.repeating and not (self._is_eager or self._on_device(run)):
            snapshots = self.latest.at_risk if self.latest else ()
            saved = self.worth.seconds_saved(arguments, run.target, snapshots)
            if saved < 0:
                raise Declined(_TOO_SMALL, self.work_span)
            run.seconds_saved += saved
        target = run.target
        if self.specialisation.on_device and (target != "cpu" or run.options.is_automatic):
            target = next((x.target for x in arguments if isinstance(x, DeviceArray)), target)
        key = (target, run.options.fuse, self._on_device(run))
        compiled = self._compiled.get(key) or self._compile(run, key)
        if isinstance(compiled, Declined):
            raise Declined(compiled.reason, compiled.span)
        self.latest = compiled
        return compiled

    def _on_device(self, run: Run) -> bool:
        return self.specialisation.on_device or (run.options.keep and run.target != "cpu")

    def _compile(self, run: Run, key: tuple[str, bool, bool]) -> "pipeline.Compiled | Declined":
        target, fuse, on_device = key
        with compiling:
            if key in self._compiled:
                return self._compiled[key]
            try:
                start = time.perf_counter()
                stages = self.stages(target, fuse)
                middle = time.perf_counter()
                self._compiled[key] = pipeline.Compiled(stages, target, fuse, on_device)
                self._unreported_seconds["optimiser"] = middle - start
                self._unreported_seconds["back end"] = time.perf_counter() - middle
            except CompileError as error:
                self._compiled[key] = Declined(error.reason, error.span or self.work_span)
            except RecursionError:
                self._compiled[key] = Declined(TOO_DEEP, self.work_span)
            except (TargetError, MemoryError):
                raise
            except Exception as error:
                return Declined(run.found_bug(self.work_span, error), self.work_span)
            return self._compiled[key]

    def stages(self, target: str, fuse: bool) -> Optimised:
        key = (target == "cpu", fuse)
        if key not in self._stages:
            self._stages[key] = pipeline.optimised(self.specialisation, target, fuse)
        return self._stages[key]

    def _launch(self, *arguments: Any) -> tuple[Any, ...]:
        run = current.run
        assert run is not None
        compiled = self.admit(run, arguments)
        region = run.regions.get(self) or self.begin_report(run, compiled, arguments)
        start = time.perf_counter()
        try:
            results = compiled.run(*arguments)
        except Exception as error:
            self.explain(error, run, compiled)
            raise
        region.seconds += time.perf_counter() - start
        run.native_calls += 1
        _record_call(run.report, region, compiled)
        return results

    def explain(self, error: Exception, run: Run, compiled: pipeline.Compiled) -> None:
        """Raise what a failure of the compiled code means, unless it is the user's to see."""
        if isinstance(error, ir.CheckFailed):
            check = error.check
            if check.guess is not None and check.guess not in self._known_wrong:
                self._history.wrong_guesses.add(check.guess)
                run.report.regions[:] = [region for region in run.report.regions if region.calls]
                raise WrongGuess from None
            raise Replay(check.reason, check.span or self.span) from None
        if isinstance(error, TargetError) or not compiled.can_be_undone:
            return
        if isinstance(error, MemoryError):
            if run.target == "cpu":  # Python gets as far as it can, and binds what comes before.
                raise Replay(str(error), self.work_span) from None
            return
        if isinstance(error, CompileError):
            raise Declined(error.reason, error.span or self.work_span) from None
        is_ours = isinstance(error, KernelFault) or not _comes_from_a_signal_handler(error)
        if is_ours:
            raise Declined(run.found_bug(self.work_span, error), self.work_span) from None

    def begin_report(
        self, run: Run, compiled: pipeline.Compiled, arguments: Sequence[Any]
    ) -> RegionReport:
        region = run.regions[self] = self._region_report(run.target, compiled)
        region.compile_seconds, self._unreported_seconds = self._unreported_seconds, {}
        run.report.regions.append(region)
        if run.options.retain:
            from arrkernel.runtime.rerun import Recording

            region.recording = Recording(self.stages, arguments)
        return region

    def reporter(self, run: Run, compiled: pipeline.Compiled) -> Callable[[], Report]:
        """What makes the report of a call that went straight to `compiled`."""
        target, file, fused = run.target, run.report.file, run.options.fuse

        def report() -> Report:
            region = self._region_report(target, compiled)
            whole = Report(target, regions=[region], file=file, fused=fused)
            _record_call(whole, region, compiled)
            whole.seconds = region.seconds = sum(event.seconds for event in whole.events)
            return whole

        return report

    def _region_report(self, target: str, compiled: pipeline.Compiled) -> RegionReport:
        span, stages = self.span, compiled.stages
        return RegionReport(
            span.file, span.line, self._last_line, target, stages.stages, stages.decisions
        )


def program_arguments(specialisation: Specialisation, entry_arguments: Sequence[Any]) -> Any:
    """What the entry would pass to the program, or `MISS` if a guard fails. Nothing runs."""

    def capture(*arguments: Any) -> NoReturn:
        raise _Captured(*arguments)

    try:
        specialisation.link(capture)(*entry_arguments)
    except _Captured as captured:
        return captured.args
    return MISS


def python_instead(
    declined: Declined, run: Run, python: Callable[..., Any], *arguments: Any
) -> Any:
    """Call `python`, and tell the report why. A replay that ends in an exception is no fallback."""
    reason, span = declined.reason, declined.span
    if reason is None or span is None:
        return python(*arguments)
    if not isinstance(declined, Replay):
        run.fall_back(span, reason)
        return python(*arguments)
    run.note_replay(span, reason)
    result = python(*arguments)
    run.fall_back(span, f"compiled code gave up, and Python ran it again: {reason}", True)
    return result


def _record_call(report: Report, region: RegionReport, compiled: pipeline.Compiled) -> None:
    region.calls += 1
    if len(report.events) < MOST_EVENTS:
        events = compiled.executable.events()
        region.events += events
        report.events += events
    else:
        report.unlisted_calls += 1


def _comes_from_a_signal_handler(error: Exception) -> bool:
    """Compiled loops run Python's signal handlers, and what those raise is a kind of interrupt."""
    import signal
    import traceback

    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
