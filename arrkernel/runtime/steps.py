"""Code as chains of steps. A step is a statement, with what has been learnt about running it.

Any step may start a region. A step that could not be compiled is split once, and its `parts` then
stand in for it: a chain that leads to the same following step. Nothing is ever taken out of a
chain, so threads and recursive calls can walk one while it grows.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

from arrkernel.errors import Span
from arrkernel.frontend.interface import History
from arrkernel.frontend.names import (
    DEFINITIONS,
    awaits,
    is_hidden,
    is_sealed,
    nesting,
    seal,
    usage,
    walk_scope,
)

Names = frozenset[str]

_ALWAYS_PYTHON: dict[type, str] = {
    ast.Import: "imports run as Python",
    ast.ImportFrom: "imports run as Python",
    ast.ClassDef: "class definitions run as Python; calls of their methods are compiled",
    ast.Try: "`try` runs as Python; the statements inside it are compiled",
    ast.TryStar: "`try` runs as Python; the statements inside it are compiled",
    ast.With: "`with` runs as Python; the statements inside it are compiled",
    ast.Match: "`match` runs as Python; the statements inside it are compiled",
    ast.Raise: "`raise` runs as Python",
    ast.TypeAlias: "`type` statements run as Python",
}
DEEPEST_NESTING = 60
_LONGEST_QUOTE = 60


@dataclass(frozen=True)
class Refusal:
    """Why a statement is not compiled. `applies`, given an entry's arguments for `variables`,
    tells whether that is still so. If it `raises`, Python is expected to raise there too."""

    reason: str
    span: Span | None = None
    raises: bool = False
    variables: tuple[str, ...] = ()
    applies: Callable[..., bool] = lambda *arguments: True
    path: Sequence[ast.AST] = ()  # From the statement down to the cause.


BOOKKEEPING = Refusal("it does no array work")


class Plan:
    """The steps of a cell or of a function's body."""

    def __init__(self, name: str, file: str, lines: Sequence[str], is_cell: bool) -> None:
        self.name = name
        self.file = file
        self.lines = lines
        self.is_cell = is_cell
        self.variables: Names = frozenset()  # The locals. All other names are global or hidden.
        self.private: Names = frozenset()  # The locals that no other function can reach.
        self.seen_by_calls: Names = frozenset()  # Needed only where a call might read them.
        self.origins: dict[str, ast.AST] = {}  # What each hidden temporary stands for.
        self.horizon = 1 << 30  # How many statements to offer the evaluator at first.

    def compile(self, statements: Sequence[ast.stmt], spent: Names) -> CodeType:
        """A fragment, for a frame of this plan to run."""
        raise NotImplementedError

    def chain(
        self,
        statements: Sequence[ast.stmt],
        live: Names,
        pinned: Names,
        following: "Step | None" = None,
    ) -> "Step | None":
        """`live` is needed after the statements, and `pinned` wherever they might be left."""
        live |= pinned
        for statement in reversed(statements):
            if not _does_nothing(statement):
                following = Step(self, statement, following, live, pinned)
                live = following.live_before
        return following

    def in_users_words(self, reason: str) -> str:
        """A reason, with each hidden temporary replaced by the code that it stands for."""

        def quote(match: re.Match[str]) -> str:
            origin = self.origins.get(match[0])
            text = self.in_users_words(ast.unparse(origin)) if origin else "a temporary"
            return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."

        return re.sub(r"\btmp\.\d+", quote, reason)


class Step:
    def __init__(
        self, plan: Plan, statement: ast.stmt, following: "Step | None", live: Names, pinned: Names
    ) -> None:
        self.plan = plan
        self.statement = statement
        self.following = following
        self.live_after = live
        self.pinned = pinned
        self.live_before = usage(statement).live_before(live)
        if not pinned <= self.live_before:
            self.live_before |= pinned
        if plan.seen_by_calls and any(map(_may_call_users_code, walk_scope(statement))):
            self.live_before |= plan.seen_by_calls
        self.parts: Step | None = None
        self.is_split = False  # Whether splitting has nothing more to take out of it.
        self.is_fickle = False  # It has only ever been Python, and its guards do not stay true.
        self.stretches: tuple[Any, ...] = ()  # The compiled regions that start here.
        self.refusals: tuple[Refusal, ...] = ()
        self.history = History()
        self.in_python: Callable[..., None] | None = None  # Runs the statement, once prepared.
        self.fixed_refusal = _fixed_refusal(statement, plan.is_cell)

    @cached_property
    def spent(self) -> Names:
        """The temporaries that die here."""
        own = usage(self.statement)
        return spent_among(own.reads | own.binds, self.live_after)

    def span(self, caller: Span | None) -> Span:
        line, lines = self.statement.lineno, self.plan.lines
        return Span(self.plan.file, line, lines[line - 1].rstrip() if lines else "", caller)

    def replace_by(self, pieces: Sequence[ast.stmt], split: Iterable[ast.stmt]) -> None:
        """Let the pieces stand in for this step. Those in `split` need no further splitting."""
        first = self.plan.chain(pieces, self.live_after, self.pinned, self.following)
        finished = set(split)
        step = first
        while step is not None and step is not self.following:
            step.is_split = step.statement in finished
            step = step.following
        self.parts = first


def seal_deep_statements(body: Sequence[ast.stmt]) -> None:
    """Each level takes several of Python's frames, both to analyse and to run."""
    for statement in body:
        if nesting(statement) > DEEPEST_NESTING:
            seal(statement)


def onward(step: Step | None) -> Iterator[Step]:
    """The steps from here to the end of the block, as finely as they have been split."""
    while step is not None:
        if step.parts is None:
            yield step
        step = step.parts or step.following


def spent_among(names: Iterable[str], live: Names) -> Names:
    return frozenset(name for name in names if is_hidden(name) and name not in live)


def is_print(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="print")) | ast.Expr(ast.Call(func=ast.Name(id="print"))):
            return True
    return False


def _may_call_users_code(node: ast.AST) -> bool:
    return isinstance(node, ast.Call | ast.With | ast.ClassDef) and not is_print(node)


def _does_nothing(statement: ast.stmt) -> bool:
    match statement:
        case ast.Pass() | ast.Global() | ast.Expr(value=ast.Constant()):
            return True
    return False


def _fixed_refusal(statement: ast.stmt, is_cell: bool) -> Refusal | None:
    """For statements that run as Python whatever the values."""
    if is_sealed(statement) and awaits(statement):
        return Refusal("it awaits; move its array work into a function under ark.jit")
    if is_sealed(statement):
        return Refusal(f"it nests over {DEEPEST_NESTING} blocks or `elif`s; use a table or a loop")
    if reason := _ALWAYS_PYTHON.get(type(statement)):
        return Refusal(reason)
    if is_cell and isinstance(statement, DEFINITIONS):
        return Refusal("definitions run as Python; calls of the function are compiled")
    if usage(statement).jumps:
        return Refusal("it steers a loop that runs as Python")
    if is_print(statement):
        return Refusal("printing runs as Python")
    return None
