"""Running a block: compiled regions where there are any, and Python in between, in order."""

import ast
import enum
from collections.abc import Callable
from typing import Any

from arrkernel.frontend.interface import MISS
from arrkernel.frontend.names import blocks_of, is_sealed
from arrkernel.runtime import regions
from arrkernel.runtime.array_work import is_plainly_bookkeeping
from arrkernel.runtime.frames import Frame, Signal
from arrkernel.runtime.loops import Loop
from arrkernel.runtime.regions import Stretch
from arrkernel.runtime.releasing import enter_frugally
from arrkernel.runtime.runs import Run
from arrkernel.runtime.statements import Branch, Shell, Simple
from arrkernel.runtime.steps import BOOKKEEPING, Refusal, Step
from arrkernel.runtime.variants import Declined, WrongGuess, compiling, python_instead

_MOST_MISSES = 24  # Of one step in one run.
_MOST_REFUSALS_IN_A_RUN = 3
_RESTLESS = Refusal(
    f"the types or shapes here changed at more than {_MOST_MISSES} trips, and each change means"
    " compiling again; keep them the same from trip to trip"
)


class _Outcome(enum.Enum):
    DONE = enum.auto()
    MISSED = enum.auto()
    GUESSED_WRONG = enum.auto()


def run_block(step: Step | None, frame: Frame, run: Run) -> Step | None:
    """Run a chain of steps to its end, or until the frame has a signal. Returns what is left."""
    while step is not None and frame.signal is None:
        run.steps += 1
        step = _advance(step, frame, run)
    return step


def _advance(step: Step, frame: Frame, run: Run) -> Step | None:
    """Run a region or a statement, or only learn something. Returns where to go on."""
    may_be_idle = step.is_fickle or (type(step.statement) is ast.Expr and not step.fixed_refusal)
    if may_be_idle and is_plainly_bookkeeping(step.statement, frame.peek):
        return _run_in_python(step, BOOKKEEPING, frame, run)
    for stretch in step.stretches:
        if stretch.boundary and not run.repeating and not _holds(stretch.boundary, frame):
            continue
        outcome = _attempt(step, stretch, frame, run)
        if outcome is not _Outcome.MISSED:
            return stretch.following if outcome is _Outcome.DONE else step
    if step.parts is not None:
        return step.parts
    refusal = step.fixed_refusal
    if refusal is None:
        for refusal in step.refusals:
            if _holds(refusal, frame):
                break
        else:
            return _learn(step, frame, run)
    elif not step.is_split:
        with compiling:
            regions.split_ahead(step, frame)
            step.is_split = True
        return step
    return _run_in_python(step, refusal, frame, run)


def _holds(refusal: Refusal, frame: Frame) -> bool:
    return refusal.applies(*frame.entry_arguments(refusal.variables))


def _learn(step: Step, frame: Frame, run: Run) -> Step | None:
    """Nothing cached fits the values at hand."""
    has_compiled = any(stretch.variant.has_loops for stretch in step.stretches)
    if (step.refusals or step.stretches) and not (has_compiled or step.is_fickle):
        step.is_fickle = True
        return step
    run.misses[step] += 1
    most_refusals = _MOST_MISSES if run.options.strict else _MOST_REFUSALS_IN_A_RUN
    if run.misses[step] > most_refusals and step.refusals and not step.stretches:
        return _run_in_python(step, step.refusals[0], frame, run)
    is_restless = run.misses[step] > _MOST_MISSES and not run.options.strict
    if is_restless and regions.is_finest(step, frame):
        return _run_in_python(step, _RESTLESS, frame, run)
    with compiling:
        found = regions.find_region(step, frame, run) if step.parts is None else None
    if found is None:
        return step.parts
    if isinstance(found, Refusal):
        if _holds(found, frame):  # This also compiles its guards, and spares the next run that.
            step.refusals = (found, *step.refusals[: regions.MOST_REFUSALS - 1])
        return _run_in_python(step, found, frame, run)
    if found.boundary and not _holds(found.boundary, frame):
        found.boundary = None
    stretch = _remembered(step, found, frame)
    outcome = _attempt(step, stretch, frame, run)
    if outcome is _Outcome.MISSED:  # Another thread has changed a variable.
        step.stretches = tuple(other for other in step.stretches if other is not stretch)
        return _run_in_python(step, _RESTLESS, frame, run)
    return stretch.following if outcome is _Outcome.DONE else step


def _remembered(step: Step, new: Stretch, frame: Frame) -> Stretch:
    """If only the reason for a region's end has changed, its code is still good, and its end
    is evidently there to stay."""
    for old in step.stretches:
        is_alike = old.following is new.following and old.variables == new.variables
        if is_alike and old.variant.arguments(frame.entry_arguments(old.variables)) is not MISS:
            old.boundary = None
            return old
    step.stretches = (new, *step.stretches[: regions.MOST_VARIANTS - 1])
    return new


def _attempt(step: Step, stretch: Stretch, frame: Frame, run: Run) -> _Outcome:
    values: Any
    try:
        if run.options.check or run.options.time:
            from arrkernel.runtime.twins import enter_beside_twin

            values = enter_beside_twin(stretch, frame, run)
        elif len(stretch.variant.overwritten) > 1 and not run.repeating:
            values = enter_frugally(stretch, frame, run)
        else:
            values = stretch.variant.entry(*frame.entry_arguments(stretch.variables))
    except WrongGuess:
        step.stretches = tuple(other for other in step.stretches if other is not stretch)
        return _Outcome.GUESSED_WRONG
    except Declined as declined:
        values = declined.with_traceback(None)  # Python must not run inside this handler.
    if values is MISS:
        return _Outcome.MISSED
    if isinstance(values, Declined):
        python_instead(values, run, frame.run, stretch.twin)
    else:
        frame.bind(stretch.variables, values)
    if stretch.spent:
        frame.release(stretch.spent)
    return _Outcome.DONE


def _run_in_python(step: Step, refusal: Refusal, frame: Frame, run: Run) -> Step | None:
    if step.in_python is None:
        step.in_python = _prepare(step)
    step.in_python(frame, run, refusal)
    if step.spent:
        frame.release(step.spent)
    return step.following


def _prepare(step: Step) -> Callable[[Frame, Run, Refusal], None]:
    """What runs this step's statement."""
    match step.statement:
        case statement if is_sealed(statement):
            pass
        case ast.Break():
            return lambda frame, run, refusal: setattr(frame, "signal", Signal.BREAK)
        case ast.Continue():
            return lambda frame, run, refusal: setattr(frame, "signal", Signal.CONTINUE)
        case ast.If():
            return Branch(step, run_block).run
        case ast.For() | ast.While():
            return Loop(step, run_block).run
        case statement if blocks_of(statement):
            return Shell(step, run_block).run
    return Simple(step, run_block).run
