"""Running a long cell that has nothing to compile as one piece of Python.

Going step by step costs some microseconds a statement. So if a whole run of a cell with no loop
and no branch was Python, the next is one fragment, for as long as its inputs are of the same kinds.
"""

import ast
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from arrkernel.frontend.names import blocks_of, usage_of_block
from arrkernel.runtime.driver import run_block
from arrkernel.runtime.frames import Frame
from arrkernel.runtime.report import Report
from arrkernel.runtime.runs import Run
from arrkernel.runtime.steps import Plan, Step

_FEWEST_STATEMENTS = 8
_LONGEST_STEP = 1e-3  # Seconds. Beside slower steps our share does not matter, so we look again.


class PlainRuns:
    def __init__(self, plan: Plan, body: Sequence[ast.stmt]) -> None:
        self._plan, self._body = plan, body
        self._is_suitable = len(body) >= _FEWEST_STATEMENTS and not any(map(blocks_of, body))
        self._reads = sorted(usage_of_block(body).reads)
        self._kinds: list[Any] | None = None
        self._report = Report("")
        self._fragment: Any = None

    def run(self, first: Step | None, frame: Frame, run: Run) -> None:
        if not self._is_suitable:
            run_block(first, frame, run)
            return
        kinds = [run.options, *(_kind_of(frame.peek(name)) for name in self._reads)]
        was_plain, self._kinds = kinds == self._kinds, None
        start = time.perf_counter()
        if was_plain:
            run.report.fallbacks += self._report.fallbacks
            run.report.python_lines += self._report.python_lines
            frame.run(self._fragment)
            if time.perf_counter() - start > _LONGEST_STEP * len(self._body):
                return
        else:
            run_block(first, frame, run)
            if run.has_met_loops or run.trials or run.report.notices or run.options.strict:
                return
            self._fragment = self._fragment or self._plan.compile(self._body, frozenset())
            self._report = run.report
        self._kinds = kinds


def _kind_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape
    if type(value) in (bool, int, str):  # These set sizes and choose among functions.
        return type(value), value
    return type(value), id(value) if callable(value) else None
