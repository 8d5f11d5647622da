"""Copying IR through a builder, with fresh variables. A pass overrides the cases it cares about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from arrkernel.ir.builder import Builder
from arrkernel.ir.nodes import (
    Accumulate,
    Alloc,
    Block,
    Check,
    Fold,
    If,
    Load,
    Loop,
    Op,
    Operator,
    Program,
    Scan,
    Segment,
    Stmt,
    Store,
    Sweep,
    View,
)
from arrkernel.ir.values import ZERO, Array, Atom, Binder, Const, Value, Var


class Rewriter:
    """`values` maps old variables to new values. A variable that it lacks stands for itself."""

    def __init__(self, b: Builder | None = None, values: Mapping[Any, Any] | None = None) -> None:
        self.b = b or Builder()
        self.values: dict[Any, Any] = dict(values or {})

    def program(self, program: Program) -> Program:
        return replace(program, body=self.block(program.body))

    def value(self, value: Any) -> Any:
        if isinstance(value, Array):
            return self.values.get(value, value)
        return value.substitute(self.values)

    def each(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([self.value(value) for value in values])

    def bind(self, old: Sequence[Binder], new: Sequence[Value]) -> None:
        """Map variables to values, and pass their names on to values that have none."""
        for binder, value in zip(old, new, strict=True):
            self.values[binder] = value
            if isinstance(value, Var) and not value.name:
                value.name = binder.name
        for binder, value in zip(old, new):
            if isinstance(binder, Array) and isinstance(value, Array):
                self.point(binder, value, ZERO)

    def point(self, array: Array, base: Array, offset: Atom) -> None:
        """Let an old array stand for a new one's memory, with the layout of its own type."""
        layout = self.each(array.shape), self.each(array.strides)
        self.values[array] = self.b.view(base, offset, *layout)

    def fresh(self, binders: Sequence[Binder]) -> tuple[Any, ...]:
        """New variables for old. Scalars go first, as the arrays' types may mention them."""
        self.values.update({var: var.fresh() for var in binders if isinstance(var, Var)})
        for old in binders:
            if isinstance(old, Array):
                layout = self.each(old.shape), self.each(old.strides)
                self.values[old] = Array(old.name, old.dtype, *layout)
        return self.each(binders)

    def splice(self, block: Block) -> tuple[Any, ...]:
        """Emit a block's statements into the open block, and return its results."""
        outer_span = self.b.span
        for statement in block.body:
            self.b.span = statement.span or outer_span
            self.statement(statement)
        self.b.span = outer_span
        return self.each(block.results)

    def block(self, block: Block) -> Block:
        return self.b.block(lambda: self.splice(block))

    def operator(self, operator: Operator) -> Operator:
        if operator.primitive:
            return operator
        left, right = self.fresh(operator.left), self.fresh(operator.right)
        body = self.block(operator.body)
        return Operator(left, right, body, self.each(operator.neutral), operator.commutes)

    def statement(self, statement: Stmt) -> None:
        getattr(self, _METHODS[type(statement)])(statement)

    def op(self, s: Op) -> None:
        self.bind([s.result], [self.b.op(s.op, *self.each(s.args), dtype=s.result.dtype)])

    def alloc(self, s: Alloc) -> None:
        (array,) = self.fresh([s.array])
        self.b.emit(Alloc(array, s.fill and self.value(s.fill), span=self.b.span))

    def view(self, s: View) -> None:
        self.point(s.array, self.value(s.base), self.value(s.offset))

    def load(self, s: Load) -> None:
        self.bind([s.result], [self.b.load(self.value(s.array), self.each(s.indices))])

    def store(self, s: Store) -> None:
        self.b.store(self.value(s.array), self.each(s.indices), self.value(s.value), s.contested)

    def accumulate(self, s: Accumulate) -> None:
        operator = self.operator(s.operator)
        self.b.accumulate(self.each(s.arrays), self.each(s.indices), operator, self.each(s.values))

    def check(self, s: Check) -> None:
        self.b.check(self.value(s.condition), s.reason, s.guess)

    def scan(self, s: Scan) -> None:
        operator, values = self.operator(s.operator), self.each(s.values)
        self.b.emit(Scan(self.fresh(s.results), operator, values, span=self.b.span))

    def fold(self, fold: Fold) -> Fold:
        operator, values = self.operator(fold.operator), self.each(fold.values)
        return Fold(self.fresh(fold.results), operator, values, span=fold.span or self.b.span)

    def sweep(self, s: Sweep) -> None:
        segment = s.segment and Segment(self.value(s.segment.start), self.value(s.segment.total))
        with self.b.sweep(self.each(s.extents), segment) as sweep:
            self.bind(s.indices, sweep.indices)
            self.splice(s.body)
            folds: dict[Any, Fold] = {}
            for fold in s.folds:
                key = fold.operator, self.each(fold.values)
                if key in folds:
                    self.bind(fold.results, folds[key].results)
                else:
                    folds[key] = self.fold(fold)
            sweep.folds += folds.values()

    def loop(self, s: Loop) -> None:
        trips, initial = s.trips and self.value(s.trips), self.each(s.initial)
        with self.b.scope() as statements:
            counter = self.values[s.index] = self.b.counter(trips, s.index.name)
            carried = self.fresh(s.carried)
            condition = s.condition and self.value(s.condition)
            if condition:
                self.b.assume(condition)
            yielded = self.splice(s.body)
        body, results = Block(tuple(statements), yielded), self.fresh(s.results)
        span = self.b.span
        self.b.emit(Loop(counter, trips, carried, initial, body, results, condition, span=span))

    def branch(self, s: If) -> None:
        condition: Atom = self.b.decided(self.value(s.condition))
        if isinstance(condition, Const):
            self.bind(s.results, self.splice(s.then if condition.value else s.otherwise))
            return
        arms = self.arm(s.then, condition, True), self.arm(s.otherwise, condition, False)
        self.b.emit(If(condition, *arms, self.fresh(s.results), span=self.b.span))

    def arm(self, block: Block, condition: Atom, holds: bool) -> Block:
        return self.b.block(lambda: self.splice(block), condition, holds)


_METHODS = {
    Op: "op",
    Alloc: "alloc",
    View: "view",
    Load: "load",
    Store: "store",
    Accumulate: "accumulate",
    Check: "check",
    Scan: "scan",
    Sweep: "sweep",
    Loop: "loop",
    If: "branch",
}


def inline(b: Builder, block: Block, values: Mapping[Any, Any]) -> tuple[Any, ...]:
    """Emit a copy of a block, with `values` for its free variables, and return its results."""
    return Rewriter(b, values).splice(block)


def apply(
    b: Builder, operator: Operator, left: Sequence[Atom], right: Sequence[Atom]
) -> tuple[Atom, ...]:
    operands = zip(operator.left + operator.right, (*left, *right), strict=True)
    return inline(b, operator.body, dict(operands))
