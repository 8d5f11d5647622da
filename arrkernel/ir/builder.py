"""The one way to make IR. It folds constants, shares repeated ops and drops checks that it can
prove, so passes simplify a program just by building it again.

    y = b.alloc(x.dtype, x.shape, name="y")
    with b.sweep(x.shape) as sweep:
        value = b.load(x, sweep.indices)
        b.store(y, sweep.indices, b.op("mul", value, value))
        (total,) = sweep.fold(primitive("add", x.dtype), [value])
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from arrkernel.errors import Span
from arrkernel.ir import algebra
from arrkernel.ir.facts import Facts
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
    Scan,
    Segment,
    Stmt,
    Store,
    Sweep,
    View,
)
from arrkernel.ir.operators import make_operator
from arrkernel.ir.ops import OPS
from arrkernel.ir.values import (
    BOOL,
    FALSE,
    INT64,
    TRUE,
    ZERO,
    Array,
    Atom,
    Binder,
    Const,
    Interval,
    Value,
    Var,
    dense_strides,
    index,
)

_MOST_TRIPS = 2**62
_ESTIMATES: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "quot": lambda a, b: a // (b or 1),
}


@dataclass
class OpenSweep:
    """A sweep whose body is being built."""

    indices: tuple[Var, ...]
    span: Span | None = None
    folds: list[Fold] = field(default_factory=list)

    def fold(
        self, operator: Operator, values: Sequence[Atom], interval: Interval | None = None
    ) -> tuple[Var, ...]:
        """Fold atoms of the body's own block. The results can be used once the sweep is closed."""
        results = tuple(Var("", value.dtype, interval) for value in values)
        self.folds.append(Fold(results, operator, tuple(values), span=self.span))
        return results


class Builder:
    def __init__(self) -> None:
        self.statements: list[Stmt] = []  # Of the innermost open block.
        self.span: Span | None = None  # Given to every new statement.
        self.facts = Facts()
        self._definitions: dict[Atom, Op] = {}
        self._known: dict[Any, Atom] = {}  # Ops already built, and conditions already decided.

    # Blocks

    @contextmanager
    def scope(self) -> Iterator[list[Stmt]]:
        """Collect statements apart, for a nested block. What is learned inside stays inside."""
        outer, self.statements = self.statements, []
        mark = len(self._known)
        try:
            with self.facts.scope():
                yield self.statements
        finally:
            self.statements = outer
            while len(self._known) > mark:
                self._known.popitem()

    def block(
        self, build: Callable[[], Sequence[Value] | None], given: Atom = TRUE, holds: bool = True
    ) -> Block:
        """The block that `build` emits, with the results that it returns, assuming `given`."""
        with self.scope() as statements:
            self.assume(given, holds)
            results = build()
        return Block(tuple(statements), tuple(results or ()))

    def finish(self, results: Sequence[Value] = ()) -> Block:
        return Block(tuple(self.statements), tuple(results))

    def emit(self, statement: Stmt) -> None:
        self.statements.append(statement)

    def adopt(self, statement: Stmt) -> None:
        """Emit a finished statement as it is, and learn from it as if it had been built here."""
        self.emit(statement)
        if isinstance(statement, Op):
            result, op, args = statement.result, statement.op, statement.args
            self._known.setdefault(_key(op, args, result.dtype), result)
            self._definitions[result] = statement
            if result.dtype == INT64:
                self._learn_bounds(result, op, args)
        elif isinstance(statement, Check):
            self.assume(statement.condition)

    # Scalars

    def op(self, op: str, *operands: Atom | float, dtype: np.dtype | None = None) -> Atom:
        """A scalar op. Plain numbers take the dtype of the other operands."""
        values = operands[1:] if op == "select" else operands
        common = next((value.dtype for value in values if isinstance(value, Atom)), INT64)
        args = tuple(
            self._known.get(arg, arg) if isinstance(arg, Atom) else Const(arg, common)
            for arg in operands
        )
        record = OPS[op]
        if record.commutes and isinstance(args[0], Const):
            args = args[::-1]
        dtype = dtype or (BOOL if record.compares else common)
        found = self._known.get(_key(op, args, dtype)) or algebra.simplify(self, op, args, dtype)
        if found is not None:
            return self._known.get(found, found)
        result = Var("", dtype, algebra.interval_of(op, args, dtype))
        self.adopt(Op(result, op, args, span=self.span))
        return result

    def cast(self, value: Atom, dtype: np.dtype) -> Atom:
        return value if value.dtype == dtype else self.op("cast", value, dtype=dtype)

    def select(self, condition: Atom, yes: Atom | float, no: Atom | float) -> Atom:
        return self.op("select", condition, yes, no)

    def divmod(self, flat: Atom, size: Atom) -> tuple[Atom, Atom]:
        """Unflatten an index. The remainder is a polynomial, so that flattening again cancels."""
        quotient = self.op("quot", flat, size)
        remainder = flat - quotient * size
        return quotient, remainder

    def operands(self, atom: Atom, op: str) -> tuple[Atom, ...] | None:
        """The operands of `atom`, if this builder made it by `op`."""
        definition = self._definitions.get(atom)
        return definition.args if definition and definition.op == op else None

    def _learn_bounds(self, result: Var, op: str, args: tuple[Atom, ...]) -> None:
        if op in _ESTIMATES and all(v.typical is not None for arg in args for v in arg.variables):
            result.typical = _ESTIMATES[op](*(arg.estimate() for arg in args))
        learn = self.facts.assume_non_negative
        if op in ("min", "max"):
            for arg in args:
                learn(arg - result if op == "min" else result - arg)
        elif op == "rem" and self.facts.at_most(ZERO, args[1]):
            learn(args[1] - 1 - result)
        elif op == "quot" and all(self.facts.at_most(ZERO, arg) for arg in args):
            learn(args[0] - result)
            learn(result)

    # Checks

    def check(self, condition: Atom, reason: str, guess: str | None = None) -> None:
        condition = self.decided(condition)
        if both := self.operands(condition, "and"):
            for part in both:
                self.check(part, reason, guess)
        elif condition != TRUE:
            self.adopt(Check(condition, reason, guess, span=self.span))

    def decided(self, condition: Atom) -> Atom:
        """The condition as a constant if the way here decides it, and else as it is."""
        return self._known.get(condition, condition)

    def assume(self, condition: Atom, holds: bool = True) -> None:
        """Take a condition as decided for the rest of the open block."""
        if isinstance(condition, Const) or condition in self._known:
            return
        self._known[condition] = TRUE if holds else FALSE
        if (definition := self._definitions.get(condition)) is None:
            return
        op, args = definition.op, definition.args
        if op == "not" or op == ("and" if holds else "or"):
            for part in args:
                self.assume(part, holds != (op == "not"))
        elif args[0].dtype == INT64 and OPS[op].compares:
            gap = args[1] - args[0]
            if op in ("lt", "le"):
                slack = gap - 1 if op == "lt" else gap
                self.facts.assume_non_negative(slack if holds else -slack - 1)
            elif holds == (op == "eq"):
                self.facts.assume_non_negative(gap)
                self.facts.assume_non_negative(-gap)

    # Memory

    def alloc(
        self,
        dtype: np.dtype,
        shape: Sequence[Atom | int],
        fill: Atom | None = None,
        order: Sequence[int] | None = None,
        name: str = "",
    ) -> Array:
        """Fresh memory. `order` lists the axes from slowest to fastest; C order by default."""
        array = Array(name, dtype, shape, dense_strides([*map(index, shape)], order))
        self.emit(Alloc(array, fill, span=self.span))
        return array

    def view(
        self, base: Array, offset: Atom, shape: Sequence[Atom], strides: Sequence[Atom]
    ) -> Array:
        if offset == 0 and (tuple(shape), tuple(strides)) == (base.shape, base.strides):
            return base
        array = Array(base.name, base.dtype, shape, strides)
        self.emit(View(array, base, offset, span=self.span))
        return array

    def load(self, array: Array, indices: Sequence[Atom | int]) -> Atom:
        result = Var("", array.dtype)
        self.emit(Load(result, array, tuple(map(index, indices)), span=self.span))
        return result

    def store(
        self, array: Array, indices: Sequence[Atom | int], value: Atom, contested: bool = False
    ) -> None:
        self.emit(Store(array, tuple(map(index, indices)), value, contested, span=self.span))

    def accumulate(
        self,
        arrays: Sequence[Array],
        indices: Sequence[Atom | int],
        operator: Operator,
        values: Sequence[Atom],
    ) -> None:
        at = tuple(map(index, indices))
        self.emit(Accumulate(tuple(arrays), at, operator, tuple(values), span=self.span))

    # Parallel work

    def operator(
        self,
        dtypes: Sequence[np.dtype],
        combine: Callable[[tuple[Var, ...], tuple[Var, ...]], Sequence[Atom]],
        neutral: Sequence[Atom] | None,
        commutes: bool = False,
    ) -> Operator:
        """The operator that `combine(left, right)` emits. See `make_operator` for no `neutral`."""
        return make_operator(self, dtypes, combine, neutral, commutes)

    def counter(self, extent: Atom | None, name: str = "i") -> Var:
        """An index below `extent`. Call it inside the scope of the body that it counts."""
        if extent is None:
            return Var(name, INT64, (0, _MOST_TRIPS))
        is_estimated = all(var.typical is not None for var in extent.variables)
        last = min(max(extent.interval[1] - 1, 0), 2**63 - 2)
        var = Var(name, INT64, (0, last), extent.estimate() // 2 if is_estimated else None)
        self.facts.assume_within(var, extent)
        return var

    @contextmanager
    def sweep(
        self, extents: Sequence[Atom | int], segment: Segment | None = None
    ) -> Iterator[OpenSweep]:
        """With no extents, the body simply runs here, once; it may then not fold or scan."""
        sizes, span = tuple(map(index, extents)), self.span
        if not sizes:
            yield OpenSweep(())
            return
        with self.scope() as statements:
            sweep = OpenSweep(tuple(self.counter(size, "") for size in sizes), span)
            yield sweep
        body = Block(tuple(statements))
        self.emit(Sweep(sweep.indices, sizes, body, tuple(sweep.folds), segment, span=span))

    def scan(
        self, operator: Operator, values: Sequence[Atom], interval: Interval | None = None
    ) -> tuple[Var, ...]:
        results = tuple(Var("", value.dtype, interval) for value in values)
        self.emit(Scan(results, operator, tuple(values), span=self.span))
        return results

    # Control flow. Where an array's sizes or strides differ between paths, build the node itself.

    def branch(
        self,
        condition: Atom,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = tuple,
    ) -> tuple[Any, ...]:
        condition, span = self.decided(condition), self.span
        if isinstance(condition, Const):
            return tuple((then if condition.value else otherwise)() or ())
        yes, no = self.block(then, condition, True), self.block(otherwise, condition, False)
        results = tuple(map(variable_like, yes.results, no.results))
        self.emit(If(condition, yes, no, results, span=span))
        return results

    def loop(
        self,
        trips: Atom | int | None,
        initial: Sequence[Value],
        body: Callable[..., Sequence[Value] | None],
        while_first: bool = False,
    ) -> tuple[Any, ...]:
        """Loop over `body(index, *carried)`; if `while_first`, while the first carried is true."""
        count, span = None if trips is None else index(trips), self.span
        with self.scope() as statements:
            counter = self.counter(count)
            carried = tuple(map(variable_like, initial))
            yielded = tuple(body(counter, *carried) or ())
        results = tuple(map(variable_like, initial))
        block = Block(tuple(statements), yielded)
        condition: Any = carried[0] if while_first else None
        self.emit(Loop(counter, count, carried, (*initial,), block, results, condition, span=span))
        return results


def _key(op: str, args: tuple[Atom, ...], dtype: np.dtype) -> tuple[Any, ...]:
    return op, frozenset(args) if OPS[op].commutes else args, dtype


def variable_like(value: Value, other: Value | None = None) -> Binder:
    """A new variable of a value's type. Given `other`, it only ever holds one of the two."""
    if isinstance(value, Array):
        return value.fresh({})
    name = value.name if isinstance(value, Var) else ""
    if not isinstance(other, Atom):
        return Var(name, value.dtype)
    return Var(name, value.dtype, algebra.interval_of("select", (TRUE, value, other), value.dtype))
