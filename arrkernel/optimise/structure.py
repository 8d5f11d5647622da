"""Rearranging statements without renaming their variables, which is cheaper than a rewrite."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeGuard

from arrkernel.ir import (
    Aliases,
    Atom,
    Binder,
    Block,
    Builder,
    If,
    Loop,
    Op,
    Program,
    Stmt,
    Sweep,
    Value,
    Var,
    variables_of,
)


class Restructurer:
    """Visits a program from the inside out, with the builder knowing the facts at each point.

    A pass overrides `statement` or `arrange`. Whatever it leaves alone stays the same object, so
    `run(program) is program` when nothing changed.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.b = Builder()
        self.sweep_depth = 0
        self.loop_depth = 0

    @cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.program)

    def run(self) -> Program:
        body = self.block(self.program.body)
        return self.program if body is self.program.body else replace(self.program, body=body)

    def statement(self, s: Stmt) -> None:
        """Emit what replaces a statement, whose own blocks have been visited."""
        self.b.adopt(s)

    def arrange(self, body: list[Stmt], escaping: set[Binder]) -> Sequence[Stmt]:
        """A block's final statements. `escaping` is what its results and folds use."""
        return body

    def block(self, block: Block, later: Sequence[Value] = ()) -> Block:
        with self.b.scope() as statements:
            for s in block.body:
                visited = self._inside(s)
                self.b.span = s.span
                self.statement(visited)
            escaping = {var for value in (*block.results, *later) for var in variables_of(value)}
            body = tuple(self.arrange(statements, escaping))
        return block if body == block.body else Block(body, block.results)

    def _inside(self, s: Stmt) -> Stmt:
        if isinstance(s, If):
            arms = []
            for arm, holds in ((s.then, True), (s.otherwise, False)):
                with self.b.scope():
                    self.b.assume(s.condition, holds)
                    arms.append(self.block(arm))
            return with_blocks(s, arms)
        if not isinstance(s, Sweep | Loop):
            return s
        is_sweep = isinstance(s, Sweep)
        self.sweep_depth += is_sweep
        self.loop_depth += not is_sweep
        with self.b.scope():
            for var, extent in counters(s):
                self.b.facts.assume_within(var, extent)
            body = self.block(s.body, folded_values(s))
        self.sweep_depth -= is_sweep
        self.loop_depth -= not is_sweep
        return with_blocks(s, [body])


def counters(s: Stmt) -> list[tuple[Var, Atom]]:
    """The indices that a statement counts up, each with its extent."""
    if isinstance(s, Sweep):
        return list(zip(s.indices, s.extents))
    return [(s.index, s.trips)] if isinstance(s, Loop) and s.trips is not None else []


def folded_values(s: Stmt) -> list[Atom]:
    return [value for fold in s.folds for value in fold.values] if isinstance(s, Sweep) else []


def bodies(s: Stmt) -> tuple[Block, ...]:
    """A statement's blocks, other than its operators'."""
    if isinstance(s, If):
        return s.then, s.otherwise
    return (s.body,) if isinstance(s, Sweep | Loop) else ()


def with_blocks(s: Stmt, blocks: Sequence[Block]) -> Stmt:
    if tuple(blocks) == bodies(s):
        return s
    if isinstance(s, If):
        return replace(s, then=blocks[0], otherwise=blocks[1])
    assert isinstance(s, Sweep | Loop)
    return replace(s, body=blocks[0])


def substitute_statements(s: Stmt, change: Callable[[Stmt], Stmt]) -> Any:
    """Apply `change` to every statement in `s` that has no blocks."""
    blocks = [
        Block(tuple(substitute_statements(inner, change) for inner in block.body), block.results)
        for block in bodies(s)
    ]
    return with_blocks(s, blocks) if blocks else change(s)


def is_alias(s: Stmt) -> TypeGuard[Op]:
    return isinstance(s, Op) and s.op == "cast" and s.result.dtype == s.args[0].dtype


def alias(var: Var, value: Atom) -> Op:
    """Define a variable as another atom. The next simplification substitutes it."""
    return Op(var, "cast", (value,))
