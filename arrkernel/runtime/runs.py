"""A run: one execution of a cell or one call of a jitted function, and all that it counts."""

import linecache
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np
from numpy._core._ufunc_config import _extobj_contextvar  # type: ignore[attr-defined]

from arrkernel import cache
from arrkernel.errors import CompileError, Span
from arrkernel.runtime.options import INTERPRETER, Options, is_verifying
from arrkernel.runtime.report import Fallback, RegionReport, Report
from arrkernel.runtime.targets import resolve_target

# Stands for NumPy's error settings, and changes with them. `np.geterr` would double a call's cost.
error_settings: Callable[[], object] = _extobj_contextvar.get


class CompilerBug(CompileError):
    """The compiler itself failed. The cause is that failure."""


class Mismatch(AssertionError):
    """Under --check, a compiled region and the same statements in Python disagreed."""


class _Current(threading.local):
    run: "Run | None" = None


class _Latest:
    """The latest report, or a function that makes it: a quick call leaves only that."""

    __slots__ = ("report",)

    def __init__(self) -> None:
        self.report: Report | Callable[[], Report] | None = None


current = _Current()
latest = _Latest()


def last_run() -> Report | None:
    """The report of the latest cell or call, or None before the first."""
    report = latest.report
    if callable(report):
        report = latest.report = report()
    return report


class Run:
    """A context manager: inside it, this is the thread's `current.run`."""

    def __init__(self, options: Options, file: str, source: str = "") -> None:
        self.options = options
        self.target = (
            INTERPRETER if options.target == INTERPRETER else resolve_target(options.target)
        )
        self.report = Report(self.target, source=source, file=file, fused=options.fuse)
        self.is_frugal = options.is_automatic and not options.strict  # Tiny regions stay Python.
        self.is_twin = False  # Python is being compared with, so combinators do not compile.
        self.regions: dict[Any, RegionReport] = {}
        self.caller: Span | None = None  # The line that called the function that is running.
        self.call_depth = 0
        self.repeating = 0  # How many Python loops, or functions called again, we are inside.
        self.trials: dict[Any, Any] = {}  # By loop or function: does opening it up pay?
        self.misses: Counter[Any] = Counter()  # By step: how often nothing cached would do.
        self.settled: set[Any] = set()  # The steps that the report has nothing more to say about.
        self.taken: set[Any] = set()  # Arms of Python's `if`s, by their first statements.
        self.steps = 0
        self.native_calls = 0
        self.has_met_loops = False  # In a region, whether or not that then ran as Python.
        self.seconds_saved = 0.0
        self.element_reads = 0  # Regions with no loop that Python ran, and that read elements.
        self.element_writes = 0
        self.verdict: Exception | None = None  # Raised at the end, so no `except` can swallow it.
        self._noted: set[tuple[Any, ...]] = set()
        self._quiet_errors: object = None

    def __enter__(self) -> "Run":
        self._outer, current.run = current.run, self
        self._disk_misses = cache.misses()
        self._start = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        current.run = self._outer
        self.report.seconds = time.perf_counter() - self._start
        self.report.compiled |= cache.misses() != self._disk_misses
        latest.report = self.report
        verdict, self.verdict = self.verdict, None
        if verdict is not None and error is None:
            raise verdict

    def traps_float_errors(self) -> bool:
        """Whether NumPy is set to do more about a floating-point error than warn of it."""
        settings = error_settings()
        if settings is not self._quiet_errors:
            if not {"ignore", "warn"}.issuperset(np.geterr().values()):
                return True
            self._quiet_errors = settings
        return False

    def note_python(self, span: Span, reason: str) -> None:
        """Record that a line ran as Python, at least in part."""
        self._note(self.report.python_lines, span, reason, (span.file, span.line))

    def note_replay(self, span: Span, reason: str) -> None:
        self._note(self.report.replays, span, reason, (span.file, span.line, reason))

    def fall_back(self, span: Span, reason: str, is_allowed: bool = False) -> None:
        """Record that array work runs as Python. A strict run refuses, unless it `is_allowed`."""
        if not self.options.strict:
            self._note(self.report.fallbacks, span, reason, (span.file, span.line))
            self.note_python(span, reason)
        elif not is_allowed:
            raise self._refusal(CompileError(reason, span))

    def found_bug(self, span: Span, error: Exception) -> str:
        """Tell the user of a failure in the compiler itself. Returns a reason to fall back."""
        import traceback
        from importlib.metadata import version

        place = traceback.extract_tb(error.__traceback__)[-1]
        file = place.filename.rpartition("arrkernel")[2].lstrip("/\\")
        reason = f"a bug in arrkernel ({type(error).__name__}: {error}, at {file}:{place.lineno})"
        if self.options.strict or is_verifying():
            raise self._refusal(CompilerBug(reason, span)) from error
        notice = (
            f"arrkernel {version('arrkernel')} met {reason}, so line {self._line_of(span)} and its"
            " region ran as Python. The results are right. Please report this message, the code,"
            " and the shapes and dtypes of its arrays; in a strict run it has a full traceback."
        )
        if notice not in self.report.notices:
            self.report.notices.append(notice)
        return reason

    def _refusal(self, error: CompileError) -> CompileError:
        self.verdict = self.verdict or error
        return error

    def _note(self, notes: list[Fallback], span: Span, reason: str, key: tuple[Any, ...]) -> None:
        key = (id(notes), *key)
        if key not in self._noted:
            self._noted.add(key)
            if span.text and span.file != self.report.file:
                reason += f" (in the call, at line {span.line}: `{span.text.strip()}`)"
            notes.append(Fallback(self._line_of(span), reason, span))

    def _line_of(self, span: Span) -> int:
        while span.file != self.report.file and span.caller:
            span = span.caller
        return span.line


def span_at(file: str, line: int, caller: Span | None = None) -> Span:
    return Span(file, line, linecache.getline(file, line).rstrip(), caller)
