"""Calls from outside a cell: of jitted functions, and of the functions that compile themselves.

A call is compiled whole if it can be. Once that has worked, the next call goes from the guards
straight to the machine code, and leaves behind only the means to make its report. A function that
cannot be compiled whole is opened, and runs like a cell.
"""

import contextlib
import functools
import time
import types
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError, Span, TargetError
from arrkernel.frontend.interface import MISS, History, Specialisation
from arrkernel.frontend.specialise import specialise_call
from arrkernel.library.context import WouldRaise
from arrkernel.runtime import regions
from arrkernel.runtime.driver import run_block
from arrkernel.runtime.opening import opened
from arrkernel.runtime.options import Options
from arrkernel.runtime.report import Report
from arrkernel.runtime.runs import Run, current, error_settings, latest, span_at
from arrkernel.runtime.steps import Refusal
from arrkernel.runtime.variants import (
    Declined,
    Replay,
    Variant,
    WrongGuess,
    compiling,
    python_instead,
)

Function = Callable[..., Any]
_MOST_SHORTCUTS = 4
_MOST_WRAPPERS = 16


class Dispatcher:
    """The compiled forms of one piece of code under one set of options."""

    def __init__(self, options: Options, codes: Iterable[types.CodeType]) -> None:
        self.options = options
        self.history = History()
        self._codes = tuple(codes)
        self._variants: tuple[Variant, ...] = ()
        self._refusals: tuple[Refusal, ...] = ()
        self._shortcuts: tuple[tuple[Function, Callable[[], Report], Variant], ...] = ()
        self._quiet_errors: object = None

    def call(self, function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if error_settings() is self._quiet_errors:
            for entry, reporter, _ in self._shortcuts:
                try:
                    result = entry(function, args, kwargs)
                except (ir.CheckFailed, TargetError):  # No trace is left, so go the long way.
                    self._shortcuts = ()
                    break
                if result is not MISS:
                    latest.report = reporter
                    return result
        file = self._codes[-1].co_filename if self._codes else ""
        with Run(self.options, file) as run:
            result = self.call_in(run, function, args, kwargs)
        for notice in run.report.notices:
            warnings.warn(notice, RuntimeWarning, stacklevel=3)
        return result

    def call_in(
        self, run: Run, function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        """The long way: as part of a run, which reports on it."""
        arguments = (function, args, kwargs)
        variants: Iterable[Variant] = self._variants
        is_fresh = False
        while True:
            for variant in variants:
                try:
                    result = variant.entry(*arguments)
                except WrongGuess:
                    self._forget(variant)
                    is_fresh = False
                    break
                except Declined as declined:
                    result = declined.with_traceback(None)  # Python must not run in this handler.
                else:
                    if result is not MISS:
                        self._add_shortcut(variant, run)
                        return result
                    continue
                return self._declined(result, run, lambda: function(*args, **kwargs))
            found: Variant | Refusal | None
            if is_fresh:
                found = Refusal("its inputs changed while it was being compiled")
            else:
                found = next((each for each in self._refusals if each.applies(*arguments)), None)
            if found is None:
                with compiling:
                    found = self._specialise(arguments, run)
            if isinstance(found, Refusal):
                return self._call_in_python(found, run, function, args, kwargs)
            variants, is_fresh = [found], True

    def _span(self) -> Span:
        if not self._codes:
            return Span("", 0)
        return span_at(self._codes[-1].co_filename, self._codes[-1].co_firstlineno)

    def _specialise(self, arguments: tuple[Any, ...], run: Run) -> Variant | Refusal:
        span = self._span()
        start = time.perf_counter()
        found = regions.specialised(specialise_call, arguments, self, run, span)
        if not isinstance(found, Specialisation):
            refusal = regions.as_refusal(found)
            self._refusals = (refusal, *self._refusals[: regions.MOST_REFUSALS - 1])
            return refusal
        lines = [line or 0 for code in self._codes[-1:] for *_, line in code.co_lines()]
        seconds = time.perf_counter() - start
        variant = Variant(found, self.history, span, max(lines, default=0), seconds, True)
        self._variants = (variant, *self._variants[: regions.MOST_VARIANTS - 1])
        return variant

    def _forget(self, variant: Variant) -> None:
        self._variants = tuple(other for other in self._variants if other is not variant)
        self._shortcuts = ()

    def _add_shortcut(self, variant: Variant, run: Run) -> None:
        if run.options is not self.options:
            return
        self._quiet_errors = error_settings()
        if all(variant is not other for *_, other in self._shortcuts):
            compiled = variant.latest
            assert compiled is not None
            entry = variant.specialisation.link(compiled.run)
            shortcut = (entry, variant.reporter(run, compiled), variant)
            self._shortcuts = (shortcut, *self._shortcuts[: _MOST_SHORTCUTS - 1])

    def _declined(self, declined: Declined, run: Run, python: Callable[[], Any]) -> Any:
        return python_instead(declined, run, python)

    def _call_in_python(
        self,
        refusal: Refusal,
        run: Run,
        function: Function,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        entered = None if refusal.raises else opened(function, run, lambda: None, run_block, True)
        if entered is not None:
            return entered(*args, **kwargs)
        span = refusal.span or self._span()
        if not refusal.raises:
            run.fall_back(span, refusal.reason)
        result = function(*args, **kwargs)
        run.fall_back(span, refusal.reason, is_allowed=True)
        return result


class _OnlyCompiled(Dispatcher):
    """For code that has no meaning in Python to fall back on."""

    def call_in(
        self, run: Run, function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        with np.errstate(all="ignore") if run.traps_float_errors() else contextlib.nullcontext():
            return super().call_in(run, function, args, kwargs)

    def _declined(self, declined: Declined, run: Run, python: Callable[[], Any]) -> Any:
        kind = WouldRaise if isinstance(declined, Replay) else CompileError
        raise kind(str(declined.reason), declined.span)

    def _call_in_python(self, refusal: Refusal, *rest: Any) -> Any:  # type: ignore[override]
        raise (WouldRaise if refusal.raises else CompileError)(refusal.reason, refusal.span)


def dispatcher_for(
    options: Options, functions: Iterable[Any], kind: type[Dispatcher] = Dispatcher
) -> Dispatcher:
    """Functions are told apart by their code, so a lambda made afresh at each call still hits."""
    codes = _Unkeyed()
    for function in functions:
        _add_codes(function, codes)
    maker: Any = kind
    return _dispatcher(maker, options, (options.asked_target, *map(id, codes)), codes)


class _Unkeyed(list[types.CodeType]):
    """An argument that a cache keeps alive but does not compare."""

    __hash__ = lambda self: 0  # type: ignore[assignment]
    __eq__ = lambda self, other: True  # type: ignore[assignment]


@functools.lru_cache(maxsize=256)
def _dispatcher(
    kind: type[Dispatcher], options: Options, key: tuple[object, ...], codes: _Unkeyed
) -> Dispatcher:
    return kind(options, codes)


def _add_codes(function: Any, codes: list[types.CodeType]) -> None:
    """From the outermost wrapper in. Anything that is not a function has none."""
    while callable(function) and len(codes) < _MOST_WRAPPERS:
        if isinstance(function, types.FunctionType):
            codes.append(function.__code__)
        if isinstance(function, types.MethodType):
            function = function.__func__
        elif isinstance(function, functools.partial):
            _add_codes(function.func, codes)
            function = function.args and function.args[0]
        else:
            function = getattr(function, "__dict__", {}).get("__wrapped__")


_DEFAULT_OPTIONS = Options()


def call_compiled(
    function: Function,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    kind: type[Dispatcher] = Dispatcher,
) -> Any:
    """Call one of our own functions, such as `map`. Within a run, this joins it, on its target."""
    dispatcher = dispatcher_for(_DEFAULT_OPTIONS, (function, *args[:1]), kind)
    run = current.run
    if run is None or run.is_twin:
        return dispatcher.call(function, args, kwargs)
    return dispatcher.call_in(run, function, args, kwargs)


def call_only_compiled(function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Like `call_compiled`, but `function` itself is never called. Raises `WouldRaise` where Python
    would most likely have raised, and else `CompileError`."""
    return call_compiled(function, args, kwargs, _OnlyCompiled)
