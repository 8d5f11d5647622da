"""Opening a call of the user's function: running its body step by step, as a cell is run."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from arrkernel.errors import Span
from arrkernel.frontend.source import is_installed
from arrkernel.runtime.frames import Frame, FunctionFrame, FunctionPlan, plan_of
from arrkernel.runtime.runs import Run
from arrkernel.runtime.steps import Step
from arrkernel.runtime.tracebacks import PACKAGE
from arrkernel.runtime.trials import FIRST_REVIEW, trial_of

RunBlock = Callable[[Step | None, Frame, Run], object]

DEEPEST_CALL = 16  # Each open call takes several of Python's frames.


def opened(
    callee: Any,
    run: Run,
    caller: Callable[[], Span | None],
    run_block: RunBlock,
    asked: bool = False,
) -> Callable[..., Any] | None:
    """Something to call in place of `callee`, or None if that is not the user's own Python code.
    Installed packages count as the user's only if compiling was `asked` for."""
    if isinstance(callee, types.FunctionType):
        code = callee.__code__
        is_foreign = code.co_filename.startswith(PACKAGE) or (not asked and is_installed(code))
        plan = None if is_foreign else plan_of(code)
        if not isinstance(plan, FunctionPlan):
            return None
        if trial_of(plan, run).has_failed:
            return callee
        if run.call_depth >= DEEPEST_CALL:
            trial_of(plan, run).count_trip(run)
            return None
        return functools.partial(_call, (callee, plan, run, caller(), run_block))
    if _is_plain_class(callee):
        initialise = opened(callee.__init__, run, caller, run_block, asked)
        return initialise and functools.partial(_construct, callee, initialise)
    args: tuple[Any, ...] = ()
    inner, kwargs = callee, {}
    if isinstance(callee, types.MethodType):
        inner, args = callee.__func__, (callee.__self__,)
    elif type(callee) is functools.partial:
        inner, args, kwargs = callee.func, callee.args, callee.keywords
    elif hasattr(type(callee), "__ark_function__"):
        inner, asked = callee.__ark_function__, True
    elif isinstance(method := getattr(type(callee), "__call__", None), types.FunctionType):  # noqa: B004
        inner, args = method, (callee,)
    entered = None if inner is callee else opened(inner, run, caller, run_block, asked)
    return entered and functools.partial(entered, *args, **kwargs)


def _is_plain_class(callee: Any) -> bool:
    """Whether calling it makes an empty object, and hands that to an `__init__` in Python."""
    if not (isinstance(callee, type) and type(callee).__call__ is type.__call__):
        return False
    parts: Any = callee
    return parts.__new__ is object.__new__ and isinstance(parts.__init__, types.FunctionType)


def _construct(kind: type, initialise: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    instance: Any = object.__new__(kind)
    if (result := initialise(instance, *args, **kwargs)) is not None:
        raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return instance


def _call(
    how: tuple[types.FunctionType, FunctionPlan, Run, Span | None, RunBlock],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    function, plan, run, caller, run_block = how
    try:
        frame = FunctionFrame(plan, function, args, kwargs)
    except TypeError as error:
        raise error.with_traceback(None) from None
    del args, kwargs
    frame.caller = caller
    trial = trial_of(plan, run)
    trial.count_trip(run)
    repeats = trial.trips > FIRST_REVIEW // 2
    run.call_depth += 1
    run.repeating += repeats
    try:
        run_block(plan.first, frame, run)
    finally:
        run.call_depth -= 1
        run.repeating -= repeats
    return frame.returned


def referents(function: types.FunctionType) -> list[Any]:
    """The values that a function's code can name: its closure's, its defaults and its globals."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            values.append(cell.cell_contents)
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        values += [
            function.__globals__[name] for name in code.co_names if name in function.__globals__
        ]
    return values
