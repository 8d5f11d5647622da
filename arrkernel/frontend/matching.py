"""`match` on values and tuples, as a chain of branches. Other patterns run as Python."""

from __future__ import annotations

import ast
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from arrkernel import library
from arrkernel.errors import CompileError
from arrkernel.frontend.branches import branch, distribute
from arrkernel.frontend.expressions import is_same, truth
from arrkernel.ir import FALSE, TRUE, Atom

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator


def run_cases(ev: Evaluator, subject: Any, cases: Sequence[ast.match_case]) -> None:
    if not cases:
        return
    case, captures = cases[0], dict[str, Any]()

    def capture_and_test() -> Any:
        for name, value in captures.items():
            ev.write(name, value)
        return library.scalar(bool, [ev.condition(case.guard) if case.guard else TRUE])

    fits = _fits(ev, subject, case.pattern, captures)
    is_taken = truth(ev, branch(ev, fits, capture_and_test, lambda: False))
    branch(ev, is_taken, lambda: ev.run(case.body), lambda: run_cases(ev, subject, cases[1:]))


def _fits(ev: Evaluator, subject: Any, pattern: ast.pattern, captures: dict[str, Any]) -> Atom:
    match pattern:
        case ast.MatchValue():
            return truth(ev, ev.apply(operator.eq, [subject, ev.evaluate(pattern.value)]))
        case ast.MatchSingleton(value=value):
            return truth(ev, distribute(ev, [subject], lambda one: is_same(ev, one, value)))
        case ast.MatchAs():
            captures.update({pattern.name: subject} if pattern.name else {})
            return _fits(ev, subject, pattern.pattern, captures) if pattern.pattern else TRUE
        case ast.MatchOr() if not any(getattr(part, "name", None) for part in ast.walk(pattern)):
            return ev.any_of([_fits(ev, subject, one, captures) for one in pattern.patterns])
        case ast.MatchSequence(patterns=parts) if isinstance(subject, tuple):
            if not any(isinstance(part, ast.MatchStar) for part in parts):
                if len(parts) != len(subject):
                    return FALSE
                return ev.all_of([_fits(ev, *pair, captures) for pair in zip(subject, parts)])
    raise CompileError("this pattern does not compile; values, `_`, names and tuples of them do")
