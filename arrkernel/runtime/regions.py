"""Finding regions: from a step, the longest run of statements that the evaluator can take.

The evaluator is offered all that follows. If it stops at some statement, that one is split, and
the offer is made again; if it cannot be split, the region ends before it. So regions follow from
the values at hand, and not from the look of the code.
"""

import ast
import itertools
import time
import types
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from arrkernel.errors import CompileError, Span
from arrkernel.frontend.interface import RETURNED, History, Region, Specialisation, Unsupported
from arrkernel.frontend.names import is_hidden, usage, usage_of_block
from arrkernel.frontend.specialise import specialise_region
from arrkernel.frontend.splitting import Splitter
from arrkernel.runtime.frames import Frame
from arrkernel.runtime.runs import Run
from arrkernel.runtime.steps import Refusal, Step, is_print, onward, spent_among
from arrkernel.runtime.targets import borrow
from arrkernel.runtime.variants import TOO_DEEP, Variant, compiling

MOST_VARIANTS = 32
MOST_REFUSALS = 8
_NEAREST_HORIZON = 32
_LONGEST_REJOINED = 200  # Statements worth evaluating again, to fuse them with pieces of the next.


class Stretch:
    """A compiled run of steps. `boundary` is the refusal that ended it, if one did."""

    def __init__(self, steps: Sequence[Step], region: Region, variant: Variant) -> None:
        self.plan = steps[0].plan
        self.region = region
        self.variant = variant
        self.variables = region.locals
        self.following = steps[-1].following
        self.spent = spent_among(region.locals, steps[-1].live_after)
        self.boundary: Refusal | None = None

    @cached_property
    def twin(self) -> types.CodeType:
        """The same statements, as a fragment."""
        return self.plan.compile(self.region.body, self.spent)


def find_region(step: Step, frame: Frame, run: Run) -> Stretch | Refusal | None:
    """A region that starts at the step, or why there is none; or None if the step was split."""
    plan = step.plan
    limit, boundary, is_cut = plan.horizon, None, False
    while True:
        steps = list(itertools.islice(_candidates(step, frame), limit))
        region = _region(steps, frame)
        arguments = frame.entry_arguments(region.locals)
        start = time.perf_counter()
        span = step.span(frame.caller)
        found = specialised(
            specialise_region, (region, arguments[0], arguments[1:]), step, run, span
        )
        if isinstance(found, Specialisation):
            if found.frugal_length:
                limit, boundary, is_cut = found.frugal_length, None, True
                plan.horizon = max(_NEAREST_HORIZON, 4 * limit)
                continue
            if boundary is None and len(steps) == limit and not is_cut:
                limit = plan.horizon = limit * 8
                continue
            last_line = max(each.statement.end_lineno or 0 for each in steps)
            seconds = time.perf_counter() - start
            stretch = Stretch(steps, region, Variant(found, step.history, span, last_line, seconds))
            stretch.boundary = boundary
            return stretch
        culprit = found.path[0] if found.path else None
        named = [n for n, each in enumerate(steps) if each.statement is culprit]
        position = named[0] if named else len(steps) // 2  # Halving will find it.
        refusal = as_refusal(found, region.locals, plan.in_users_words)
        plan.horizon = max(_NEAREST_HORIZON, 4 * position)
        is_found = bool(named) or position == 0
        was_split = is_found and not refusal.raises and split(steps[position], frame, found.path)
        if position == 0:
            return None if was_split else refusal
        if was_split and position < _LONGEST_REJOINED:
            limit, boundary = max(limit, plan.horizon), None
        else:
            limit, boundary = position, refusal


def specialised(
    specialise: Callable[..., Specialisation],
    arguments: Sequence[Any],
    site: Any,
    run: Run,
    span: Span,
) -> Specialisation | Unsupported:
    """Call the evaluator with a site's history. Every way that it can fail becomes a value."""
    history: History = site.history
    try:
        return specialise(*arguments, history, borrow=borrow)
    except Unsupported as error:
        return error.with_traceback(None)
    except CompileError as error:
        return Unsupported(error.reason, error.span)
    except RecursionError:
        return Unsupported(TOO_DEEP, span)
    except MemoryError:
        raise
    except Exception as error:
        return Unsupported(run.found_bug(span, error), span)


def as_refusal(
    error: Unsupported, variables: tuple[str, ...] = (), reword: Callable[[str], str] = str
) -> Refusal:
    """Only what is needed later: the exception itself could keep arrays alive."""
    reason, path = reword(error.reason), tuple(error.path)
    return Refusal(reason, error.span, error.raises, variables, error.applies, path)


def split(step: Step, frame: Frame, path: Sequence[ast.AST] = ()) -> bool:
    """Give the step its `parts`, if it comes apart."""
    if step.is_split:
        return False
    step.is_split = True
    reads = usage(step.statement).reads
    modules = {name for name in reads if isinstance(frame.peek(name), types.ModuleType)}
    splitter = Splitter(step.plan.private, modules, step.plan.origins, path)
    if pieces := splitter.split(step.statement):
        step.replace_by(pieces, set(pieces).difference(splitter.whole))
    return bool(pieces)


def is_finest(step: Step, frame: Frame) -> bool:
    """Whether the step is one operation, once it has been split if it can be."""
    with compiling:
        return not split(step, frame)


def split_ahead(step: Step, frame: Frame) -> bool:
    """Move the operands out of a statement that is bound to be Python: they need not be."""
    statement = step.statement
    return (is_print(statement) or usage(statement).jumps) and split(step, frame)


def _candidates(first: Step, frame: Frame) -> Iterator[Step]:
    """A region holds its inputs to its end, so it ends with a `del` that is there to free one."""
    bound: set[str] = set()
    steps = onward(first)
    while step := next(steps, None):
        if step.fixed_refusal is not None:
            if not split_ahead(step, frame):
                return
            steps = onward(step)
            continue
        yield step
        binds = usage(step.statement).binds
        if isinstance(step.statement, ast.Delete) and not binds <= bound:
            return
        bound |= binds


def _region(steps: Sequence[Step], frame: Frame) -> Region:
    plan, last = steps[0].plan, steps[-1]
    body = [step.statement for step in steps]
    own = usage_of_block(body)
    names = sorted(
        name for name in own.reads | own.binds if name in plan.variables or is_hidden(name)
    )
    returned = [] if plan.is_cell else [RETURNED]
    wanted = (own.binds & last.live_after).union(returned)
    labels = {n: pin.id for n in names if isinstance(pin := plan.origins.get(n), ast.Name)}
    variables = (*names, *returned)
    return Region(body, plan.file, plan.lines, variables, wanted, plan.name, frame.caller, labels)
