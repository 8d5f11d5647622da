"""When to stop looking for regions in code that runs again and again.

Running a loop or a function step by step costs a little at each step. So it is on trial: at
doubling intervals the run's counters show what that has bought, and if it is too little, the
original code takes over for the rest of the run, at exactly Python's speed.
"""

import time
from typing import Any

from arrkernel.runtime.runs import Run

FIRST_REVIEW = 8
_EARLY_REVIEW = 2
_STEP_SECONDS = 2.5e-6
_SLOW_STEP_SECONDS = 50e-6  # Beside steps as slow as this, our share does not matter.
_PATIENCE = 256  # Trips with no compiled call, when the user has chosen a target.
_STRICT_PATIENCE = 2048


class Trial:
    __slots__ = ("_code", "_first_native_calls", "_mark", "_next_review", "has_failed", "trips")

    def __init__(self, code: Any, run: Run) -> None:
        self._code = code
        self.trips = 0
        self.has_failed = False
        self._next_review = _EARLY_REVIEW if code.has_failed_before else FIRST_REVIEW
        self._first_native_calls = run.native_calls
        self._mark = run.steps, run.seconds_saved, time.perf_counter()

    def count_trip(self, run: Run) -> None:
        self.trips += 1
        if self.trips < self._next_review:
            return
        self._next_review *= 2
        mark = run.steps, run.seconds_saved, time.perf_counter()
        steps, saved, seconds = (now - then for now, then in zip(mark, self._mark))
        self._mark = mark
        steps = max(steps, self.trips // 2)
        if run.is_frugal:
            is_idle = saved < steps * _STEP_SECONDS
        else:
            patience = _STRICT_PATIENCE if run.options.strict else _PATIENCE
            is_idle = self.trips >= patience and run.native_calls == self._first_native_calls
        self.has_failed = is_idle and seconds < steps * _SLOW_STEP_SECONDS
        self._code.has_failed_before = self.has_failed


def trial_of(code: Any, run: Run) -> Trial:
    """`code` is a loop or a function's plan. It remembers whether it `has_failed_before`."""
    trial = run.trials.get(code)
    if trial is None:
        trial = run.trials[code] = Trial(code, run)
    return trial
