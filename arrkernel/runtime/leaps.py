"""Compiling a loop whose only Python is in a branch that few trips take.

    for n in range(steps):                    for n in <the trips that remain>:
        u = advance(u)                            u = advance(u)
        if n % 100 == 0:                          if n % 100 == 0:
            print(n, u.max())                         exit = 1; break
        t += dt                                   t += dt

The loop on the right is a *leap*: one region that makes trips until it meets the branch. Python
then finishes that trip, and the next leap goes on from there. So the trips in between cost no call,
and on a GPU no copies.
"""

import ast
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arrkernel.frontend.names import hidden_name, usage_of_block
from arrkernel.frontend.syntax import assign, at, changed, load
from arrkernel.runtime.frames import Frame
from arrkernel.runtime.opening import RunBlock
from arrkernel.runtime.runs import Run
from arrkernel.runtime.steps import Names, Refusal, Step

MOST_EXITS = 6
_BROKE, _RAN_OUT, _FIRST_EXIT = range(3)


def arm_around(path: Sequence[ast.AST]) -> ast.stmt | None:
    """On a path from a loop, the first statement of the innermost arm that only `if`s lead to."""
    arm = None
    for branch, inner in itertools.pairwise(path[1:]):
        if not isinstance(branch, ast.If) or not isinstance(inner, ast.stmt):
            break
        arm = (branch.body if inner in branch.body else branch.orelse)[0]
    is_in_body = len(path) > 1 and path[1] in getattr(path[0], "body", ())
    return arm if is_in_body else None


@dataclass
class Landing:
    """Where a leap stopped: at the loop's end, or with the `ending` of a trip still to run. A leap
    that `is_refused` may work without one more `arm`."""

    trips: int = 0
    has_ended: bool = False
    ran_out: bool = False
    ending: Step | None = None
    is_refused: bool = False
    arm: ast.stmt | None = None


class Leap:
    """A loop without the `arms`, each of which is given by its first statement."""

    def __init__(self, step: Step, arms: frozenset[ast.stmt], live: Names, pinned: Names) -> None:
        loop: Any = step.statement
        self.arms = arms
        self._range, self._exit, self._trips = hidden_name(), hidden_name(), hidden_name()
        self._originals: dict[ast.AST, ast.stmt] = {}
        self._rests: list[list[ast.stmt]] = []
        # A float, because a count that cannot overflow needs no check, and so no snapshots.
        count = ast.AugAssign(ast.Name(self._trips, ast.Store()), ast.Add(), ast.Constant(1.0))
        body = [at(loop, count), *self._without_arms(loop.body, [])]
        fields = {"body": body, "orelse": [at(loop, assign(self._exit, ast.Constant(_RAN_OUT)))]}
        if isinstance(loop, ast.For):
            fields["iter"] = at(loop.iter, load(self._range))  # type: ignore[assignment]
        needed = live.union(
            [self._exit, self._trips], *(usage_of_block(r).reads for r in self._rests)
        )
        self._step = Step(step.plan, changed(loop, **fields), None, needed, pinned)
        self._step.is_split = True
        self._step.in_python = self._refuse
        self._endings = [step.plan.chain(rest, live, pinned) for rest in self._rests]

    def _without_arms(self, block: list[ast.stmt], after: list[ast.stmt]) -> list[ast.stmt]:
        """`after` is what is left of a trip once the block is done."""
        if block and block[0] in self.arms:
            leave = assign(self._exit, ast.Constant(_FIRST_EXIT + len(self._rests)))
            self._rests.append(block + after)
            return [at(block[0], leave), at(block[0], ast.Break())]
        kept = []
        for position, statement in enumerate(block):
            if isinstance(statement, ast.If):
                rest = block[position + 1 :] + after
                arms = [self._without_arms(arm, rest) for arm in (statement.body, statement.orelse)]
                original, statement = statement, changed(statement, body=arms[0], orelse=arms[1])
                self._originals[statement] = original
            kept.append(statement)
        return kept

    def _refuse(self, frame: Frame, run: Run, refusal: Refusal) -> None:
        frame.temporaries[self._exit] = refusal

    def make(self, trips: range | None, frame: Frame, run: Run, run_block: RunBlock) -> Landing:
        """`trips` are those that a `for` loop has left. If the leap is refused, nothing has run."""
        frame.temporaries.update({self._range: trips, self._exit: _BROKE, self._trips: 0.0})
        repeating, run.repeating = run.repeating, 0  # What it saves is known only afterwards.
        try:
            run_block(self._step, frame, run)
            outcome, count = frame.temporaries[self._exit], int(frame.temporaries[self._trips])
        finally:
            run.repeating = repeating
            frame.release([self._range, self._exit, self._trips])
        if isinstance(outcome, Refusal):
            arm = arm_around(outcome.path)
            return Landing(is_refused=True, arm=arm and self._originals.get(arm, arm))
        for stretch in self._step.stretches[:1]:
            run.seconds_saved += stretch.variant.worth.seconds_saved_by_trips(count, run.target)
        if outcome < _FIRST_EXIT:
            return Landing(count, has_ended=True, ran_out=outcome == _RAN_OUT)
        return Landing(count, ending=self._endings[outcome - _FIRST_EXIT])
