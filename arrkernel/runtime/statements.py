"""Running one statement as Python, so that what is inside it can still be compiled.

The head of a compound statement is a fragment, and its blocks go back to the driver. A call of the
user's own function is *opened*: its body goes to the driver too. Fragments talk to this module
through hidden temporaries, which is how `for x in items` tells that it has run out, for one.
"""

import ast
from types import CodeType
from typing import Any

from arrkernel.errors import Span
from arrkernel.frontend.names import hidden_name, is_sealed, usage, walk_scope
from arrkernel.frontend.syntax import assign, at, call, changed, load
from arrkernel.runtime import array_work
from arrkernel.runtime.frames import Frame, Signal
from arrkernel.runtime.opening import RunBlock, opened
from arrkernel.runtime.runs import Run
from arrkernel.runtime.steps import Refusal, Step
from arrkernel.runtime.tracebacks import as_shell, hide_our_frames

_NONE: frozenset[str] = frozenset()
_WAS_FALSE = "tmp.was_false"
_CALLEE, _MADE = "tmp.callee", "tmp.made"


class InPython:
    def __init__(self, step: Step, run_block: RunBlock) -> None:
        self.step = step
        self.plan = step.plan
        self.statement: Any = step.statement
        self.run_block = run_block

    def fragment(self, statement: ast.stmt, spent: frozenset[str] = _NONE) -> CodeType:
        return self.plan.compile([at(self.statement, statement)], spent)

    def chain(self, statements: list[ast.stmt]) -> Step | None:
        """The steps of a block that ends where the statement does."""
        return self.plan.chain(statements, self.step.live_after, self.step.pinned)

    def test(self, test: ast.expr) -> CodeType:
        return self.fragment(at(test, ast.If(test, [ast.Pass()], [say_false()])))

    def note(self, frame: Frame, run: Run, refusal: Refusal) -> None:
        if self not in run.settled:
            run.settled.add(self)
            run.note_python(self.step.span(frame.caller), self.reason(refusal))

    def reason(self, refusal: Refusal) -> str:
        """The refusal's, and where its cause is if that is not this line."""
        cause = refusal.span
        if cause is None or (cause.file, cause.line) == (self.plan.file, self.statement.lineno):
            return refusal.reason
        return f"{refusal.reason} (at line {cause.line}: `{cause.text.strip()}`)"


def say_false() -> ast.stmt:
    return assign(_WAS_FALSE, ast.Constant(True))


def is_true(head: CodeType, frame: Frame) -> bool:
    frame.run(head)
    return not frame.temporaries.pop(_WAS_FALSE, False)


class Simple(InPython):
    """One operation. Its callee and its result pass by here, to see whether it is array work."""

    def __init__(self, step: Step, run_block: RunBlock) -> None:
        super().__init__(step, run_block)
        statement = self.statement
        self.operands = array_work.operands_of(statement)
        value = statement.value if isinstance(statement, ast.Assign | ast.Expr) else None
        value = None if is_sealed(statement) else value
        self.is_call = isinstance(value, ast.Call)
        self.is_watched = isinstance(value, ast.Call | ast.Subscript)
        if isinstance(value, ast.Call):
            value = changed(value, func=at(value.func, call(load(_CALLEE), value.func)))
        if value is not None and self.is_watched:
            statement = changed(statement, value=at(value, call(load(_MADE), value)))
        self.code = self.plan.compile([statement], step.spent | {_CALLEE, _MADE})

    def run(self, frame: Frame, run: Run, refusal: Refusal) -> None:
        watch = _Watch(self, frame, run, refusal)
        if self.is_watched:
            frame.temporaries[_MADE] = watch.made
            if self.is_call:
                frame.temporaries[_CALLEE] = watch.callee
        elif watch.has_arrays:
            watch.fall_back()
        try:
            frame.run(self.code)
        except BaseException:
            frame.release((_CALLEE, _MADE))
            raise
        if watch.is_late_fallback:
            run.fall_back(watch.span(), self.reason(refusal), is_allowed=True)
        self.note(frame, run, refusal)


class _Watch:
    """One execution of a simple statement."""

    def __init__(self, simple: Simple, frame: Frame, run: Run, refusal: Refusal) -> None:
        self.simple, self.frame, self.run, self.refusal = simple, frame, run, refusal
        self.is_looking = run.options.strict or simple not in run.settled
        looks_like = array_work.holds_array if simple.is_call else array_work.is_array
        self.has_arrays = self.is_looking and any(map(looks_like, map(frame.peek, simple.operands)))
        self.result_counts = self.has_arrays
        self.is_late_fallback = False

    def span(self) -> Span:
        return self.simple.step.span(self.frame.caller)

    def fall_back(self, reason: str | None = None) -> None:
        if self.refusal.raises:
            self.is_late_fallback = True
        else:
            self.run.fall_back(self.span(), reason or self.simple.reason(self.refusal))

    def callee(self, function: Any) -> Any:
        self.result_counts = False
        if not self.refusal.raises:
            entered = opened(function, self.run, self.span, self.simple.run_block)
            if entered is not None:
                return entered
        if self.is_looking and not array_work.is_bookkeeping(function):
            self.result_counts = True
            if self.has_arrays or array_work.is_array(getattr(function, "__self__", None)):
                self.fall_back()
        return function

    def made(self, value: Any) -> Any:
        if self.result_counts and array_work.holds_array(value):
            self.fall_back()
        return value


class Branch(InPython):
    def __init__(self, step: Step, run_block: RunBlock) -> None:
        super().__init__(step, run_block)
        self.head = self.test(self.statement.test)
        self.then = self.chain(self.statement.body)
        self.otherwise = self.chain(self.statement.orelse)

    def run(self, frame: Frame, run: Run, refusal: Refusal) -> None:
        self.note(frame, run, refusal)
        is_taken = is_true(self.head, frame)
        run.taken.update((self.statement.body if is_taken else self.statement.orelse)[:1])
        self.run_block(self.then if is_taken else self.otherwise, frame, run)


class Shell(InPython):
    """`try`, `with` or `match`: CPython runs the statement, and calls back for each block."""

    def __init__(self, step: Step, run_block: RunBlock) -> None:
        super().__init__(step, run_block)
        self.callback = hidden_name()
        self.blocks: list[Step | None] = []
        shell = at(self.statement, self._hollow(self.statement))
        once = ast.While(ast.Constant(True), [shell, ast.Break()], [])
        self.code = as_shell(self.fragment(once))

    def _hollow(self, node: Any) -> Any:
        fields: dict[str, Any] = {}
        for name, value in ast.iter_fields(node):
            if name in ("handlers", "cases"):
                fields[name] = [self._hollow(part) for part in value]
            elif name in ("body", "orelse", "finalbody") and value:
                fields[name] = [at(value[0], self._calling_back(value))]
        return changed(node, **fields)

    def _calling_back(self, block: list[ast.stmt]) -> ast.stmt:
        # An exception can leave the block anywhere, for a handler or for what follows a `with`.
        live = self.step.live_before | self.step.live_after
        self.blocks.append(self.plan.chain(block, live, live))
        has_left = call(load(self.callback), ast.Constant(len(self.blocks) - 1))
        returns = any(
            isinstance(n, ast.Return) for statement in block for n in walk_scope(statement)
        )
        if returns or any(usage(statement).jumps for statement in block):
            return ast.If(has_left, [ast.Break()], [])
        return ast.Expr(has_left)

    def run(self, frame: Frame, run: Run, refusal: Refusal) -> None:
        self.note(frame, run, refusal)
        pending: list[tuple[Signal | None, Any]] = []  # A `finally` block runs before it acts.

        def run_block(number: int) -> bool:
            try:
                self.run_block(self.blocks[number], frame, run)
            except BaseException as error:
                hide_our_frames(error)
                raise
            if frame.signal is None:
                return False
            pending[:] = [(frame.signal, frame.returned)]
            frame.signal = None
            return True

        frame.temporaries[self.callback] = run_block
        try:
            frame.run(self.code)
        finally:
            frame.release([self.callback])
        if pending:
            frame.signal, frame.returned = pending[0]
