"""Running a loop as Python, with its body going through the driver for as long as that pays."""

import ast
import functools
from types import CodeType
from typing import Any

from arrkernel.frontend.names import hidden_name, usage, walk_scope
from arrkernel.frontend.syntax import assign, at, call, changed, load
from arrkernel.runtime.frames import Frame, Signal
from arrkernel.runtime.leaps import MOST_EXITS, Leap, arm_around
from arrkernel.runtime.opening import RunBlock
from arrkernel.runtime.runs import Run
from arrkernel.runtime.statements import InPython, is_true, say_false
from arrkernel.runtime.steps import Refusal, Step, is_print
from arrkernel.runtime.trials import trial_of

_LONG_LOOP = 16  # Trips that are worth a leap, or that over single elements amount to array work.
_SHORTEST_GOOD_LEAP = 3
_MOST_SHORT_LEAPS = 4  # In a row.


class Loop(InPython):
    """Trips go through the driver while that pays. The original loop then makes the rest."""

    def __init__(self, step: Step, run_block: RunBlock) -> None:
        super().__init__(step, run_block)
        loop, self.state = self.statement, hidden_name()
        self.at_head = at_head = step.live_before | step.live_after
        jumps = any(usage(statement).jumps for statement in loop.body)
        self.pinned = at_head if jumps else step.pinned
        self.body = self.plan.chain(loop.body, at_head, self.pinned)
        self.leap: Leap | None = None
        self.otherwise = self.chain(loop.orelse)
        self.start = self.before_test = None
        if isinstance(loop, ast.For):
            state = at(loop.iter, load(self.state))
            iterator = at(loop.iter, assign(self.state, call(state, loop.iter)))
            self.start = self.fragment(iterator)
            self.head = self.fragment(ast.For(loop.target, state, [ast.Break()], [say_false()]))
        else:
            tested = [at(loop.test, assign(self.state, loop.test))]
            self.plan.origins[self.state] = loop.test
            self.before_test = self.plan.chain(tested, at_head | {self.state}, step.pinned)
            self.head = self.test(at(loop.test, load(self.state)))
        self.has_failed_before = False
        self.prints = any(map(is_print, walk_scope(loop)))

    @functools.cached_property
    def rest(self) -> CodeType:
        loop, ending = self.statement, [at(self.statement, say_false())]
        if isinstance(loop, ast.While):
            return self.fragment(changed(loop, orelse=ending))
        iterator = at(loop.iter, load(self.state))
        if resume := loop.__dict__.get("resume"):
            return self.fragment(resume(iterator))
        return self.fragment(changed(loop, iter=iterator, orelse=ending))

    def run(self, frame: Frame, run: Run, refusal: Refusal) -> None:
        self.note(frame, run, refusal)
        ranges: list[range] = []

        def iterate(items: Any) -> Any:
            if type(items) is range:
                ranges.append(items)
            return iter(items)

        run.repeating += 1
        try:
            if self.start is not None:
                frame.temporaries[self.state] = iterate
                frame.run(self.start)
            ran_out = self._make_trips(next(iter(ranges), None), frame, run, refusal)
        finally:
            run.repeating -= 1
            frame.release([self.state])
        if ran_out:
            self.run_block(self.otherwise, frame, run)

    def _make_trips(self, counted: range | None, frame: Frame, run: Run, refusal: Refusal) -> bool:
        """Returns whether the loop ran out, and so its `else` block is due."""
        trial, trips = trial_of(self, run), 0
        before = run.native_calls, run.element_reads, run.element_writes
        can_leap = not refusal.raises and (counted is not None or self.start is None)
        arm = arm_around(refusal.path) if can_leap else None
        while not trial.has_failed:
            # A trip that passed the arm by has also settled the types that a leap will carry.
            if trips and arm is not None and arm not in run.taken:
                ran_out = self._leap_on(arm, counted and counted[trips:], frame, run)
                if ran_out is not None:
                    return ran_out
                arm = None
                continue
            run.taken.discard(arm)
            self.run_block(self.before_test, frame, run)
            if not is_true(self.head, frame):
                return True
            self.run_block(self.body, frame, run)
            if _has_left(frame):
                return False
            trial.count_trip(run)
            trips += 1
            if trips == _LONG_LOOP or trial.has_failed:
                self._report_element_work(before, frame, run, refusal)
        return not is_true(self.rest, frame)

    def _leap_on(self, arm: ast.stmt, left: range | None, frame: Frame, run: Run) -> bool | None:
        """Leap for as long as that works. Returns None if the loop is not over by then."""
        if left is not None and not left[_LONG_LOOP:]:
            return None
        leap = self.leap if self.leap and arm in self.leap.arms else self._leap_over({arm})
        trial, short_leaps = trial_of(self, run), 0
        while not trial.has_failed and short_leaps < _MOST_SHORT_LEAPS:
            landing = leap.make(left, frame, run, self.run_block)
            if landing.is_refused:
                if landing.arm is None or len(leap.arms) == MOST_EXITS:
                    break
                leap = self._leap_over({*leap.arms, landing.arm})
                continue
            if landing.has_ended:
                return landing.ran_out
            left = left and left[landing.trips :]
            self.run_block(landing.ending, frame, run)
            if _has_left(frame):
                return False
            trial.count_trip(run)
            short_leaps = short_leaps + 1 if landing.trips < _SHORTEST_GOOD_LEAP else 0
        if left is not None:
            frame.temporaries[self.state] = iter(left)
        return None

    def _leap_over(self, arms: set[ast.stmt]) -> Leap:
        leap = self.leap = Leap(self.step, frozenset(arms), self.at_head, self.pinned)
        return leap

    def _report_element_work(
        self, before: tuple[int, int, int], frame: Frame, run: Run, refusal: Refusal
    ) -> None:
        """No single trip is array work, but a loop that visits elements one by one is."""
        native_calls, reads, writes = before
        visits = run.element_writes > writes or (run.element_reads > reads and not self.prints)
        if visits and run.native_calls == native_calls and not refusal.raises:
            reason = f"this loop over elements cannot be compiled: {self.reason(refusal)}"
            run.fall_back(self.step.span(frame.caller), reason)


def _has_left(frame: Frame) -> bool:
    """After a trip: whether it ended the loop. Only a `return` concerns what is outside."""
    signal = frame.signal
    if signal is not Signal.RETURN:
        frame.signal = None
    return signal is Signal.RETURN or signal is Signal.BREAK
