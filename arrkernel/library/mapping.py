"""`ark.map`, compiled: a sweep whose body is the user's function.

The results' shapes are known only once the body is built, so the body is built first, and the
results are then allocated in front of it. A function that writes to memory outside itself makes a
loop instead of a sweep, which keeps its sequential meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, FLOAT64, ONE, ZERO, Atom, Var
from arrkernel.library import combinators, views
from arrkernel.library.arguments import axis_of, to_index
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import cast
from arrkernel.library.lazy import (
    Lazy,
    broadcast_shapes,
    lazy,
    require_same_shape,
    stretched,
    tensor,
    uniform,
)
from arrkernel.library.memory import allocate, outside_writes, points, store
from arrkernel.library.numbers import convert, distribute, dtype_of, element_of, number
from arrkernel.library.python_numbers import as_python
from arrkernel.library.sequences import item, length
from arrkernel.library.values import Either, Method, Range, Shape, Tensor, is_number


class _Body:
    """The body of a map while it is being built, and what must stand in front of it."""

    def __init__(self, ctx: Context, count: Atom, statements: list[ir.Stmt]) -> None:
        self.ctx, self.count, self.statements = ctx, count, statements
        self.index = ctx.b.counter(count)
        self.before: list[ir.Stmt] = []
        # Each of these must hold for some row, or its guess is wrong.
        self.witnesses: list[tuple[Atom, str | None]] = []

    def collect(self, value: Any) -> Tensor:
        """Store this row's value into a new result."""
        b, row = self.ctx.b, self._as_array(value)
        for size in row.shape:
            self._hoist(size)
        with b.scope() as allocation:
            result = allocate(b, row.dtype, [self.count, *row.shape])
        self.before += allocation
        with points(b, row.shape) as at:
            store(b, result, [self.index, *at], row.at(at))
        return result

    def _hoist(self, atom: Atom) -> None:
        """Move a size's definition out of the body. It cannot move if rows may differ in it."""
        for var in atom.variables:
            definition = next((s for s in self.statements if var in s.binds), None)
            if var is self.index or (definition and not _is_safe_anywhere(definition)):
                raise CompileError("the rows that map's function returns may differ in shape")
            if isinstance(definition, ir.Op):
                for operand in definition.args:
                    self._hoist(operand)
                self.statements.remove(definition)
                self.before.append(definition)

    def _as_array(self, value: Any) -> Lazy:
        """The dtype of `np.array` of numbers depends on which types occur: guess that all do."""
        if value is None:
            raise WouldRaise("map's function returns None")
        if not isinstance(value, Either):
            return lazy(self.ctx, value)
        b = self.ctx.b
        occurs: dict[np.dtype, Atom] = {}
        for condition, one in value.choices:
            occurs[dtype_of(one)] = b.op("or", condition, occurs.get(dtype_of(one), ir.FALSE))
        claim = self.ctx.own_claim("some of map's results have the dtype")
        guesses = {dtype: self.ctx.guess(f"{claim} {dtype}") for dtype in occurs}
        present = [dtype for dtype in occurs if guesses[dtype]] or [*occurs]
        common = np.result_type(*present)
        for dtype, condition in occurs.items():
            others = [other for other in present if other != dtype]
            if np.result_type(dtype, common) != common:
                self.ctx.require(b.op("not", condition), "the dtype of map's results varies")
            elif (
                dtype in present
                and len(occurs) > 1
                and (not others or np.result_type(*others) != common)
            ):
                self.witnesses.append((condition, guesses[dtype]))
        return uniform(convert(self.ctx, value, common, wraps=True))


def _is_safe_anywhere(statement: ir.Stmt) -> bool:
    if not isinstance(statement, ir.Op):
        return False
    return statement.op not in ("quot", "rem") or statement.args[1].interval[0] > 0


def map_rows(ctx: Context, f: Any, *xs: Any) -> Any:
    if not xs:
        raise WouldRaise("map needs an array")
    b, (count, *others) = ctx.b, [length(ctx, x) for x in xs]
    require_same_shape(ctx, (count,) * len(others), tuple(others), "map's arrays differ in length")
    if not ctx.decide(b.op("lt", 0, count), "map has rows"):
        return allocate(b, FLOAT64, [ZERO])
    span = b.span
    with b.scope() as statements:
        body = _Body(ctx, count, statements)
        rows = [item(ctx, x, body.index) for x in xs]
        returned = ctx.call(f, rows)
        b.span = span
        writes = outside_writes(ir.Block(tuple(statements)))
        values = returned if isinstance(returned, tuple) else (returned,)
        if writes:
            _refuse_shared_results(values, rows, ir.Block(tuple(statements)), writes)
        results = [body.collect(value) for value in values]
    for statement in body.before:
        b.emit(statement)
    if writes:
        if body.witnesses:
            raise CompileError("map's function must return one type if it writes outside itself")
        b.emit(ir.Loop(body.index, count, (), (), ir.Block(tuple(statements)), (), span=span))
    else:
        anywhere = ir.primitive("or", BOOL)
        folds = [ir.Fold((Var("", BOOL),), anywhere, (holds,)) for holds, _ in body.witnesses]
        b.emit(ir.Sweep((body.index,), (count,), ir.Block(tuple(statements)), (*folds,), span=span))
        for fold, (_, guess) in zip(folds, body.witnesses):
            ctx.require(fold.results[0], "map's results have a narrower dtype", guess)
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _refuse_shared_results(
    values: Sequence[Any], rows: Sequence[Any], block: ir.Block, writes: set[Any]
) -> None:
    """Results are stacked after the last call, so one that a later call changes would differ."""
    aliases = ir.Aliases(block)
    inside = set(block.bound_in_body())
    for value in values:
        if not isinstance(value, Tensor) or aliases.closure([value.buffer.array]) <= inside:
            continue
        if not (any(value is row for row in rows) and writes == {value.buffer.array}):
            raise CompileError("map's function writes outside itself and returns a view; copy it")


def _typed_by_first(ctx: Context, value: Any, is_first: Atom) -> Any:
    """NumPy's own maps cast every result to the dtype of the first."""
    if not isinstance(value, Either):
        return value
    claim = ctx.own_claim("the first result has the dtype")
    for dtype in {dtype_of(one): None for _, one in value.choices}:
        guess = ctx.guess(f"{claim} {dtype}")
        if guess is not None:
            break
    holds = ctx.any_of(when for when, one in value.choices if dtype_of(one) == dtype)
    ctx.require(ctx.b.op("or", ctx.b.op("not", is_first), holds), f"{claim} {dtype}", guess)
    return distribute(ctx, lambda one: number(cast(element_of(ctx, one), dtype)), [value])


def _over_indices(ctx: Context, shape: Shape, work: Callable[[list[Atom]], Any]) -> Any:
    """Nested maps of `work(indices)` over a shape that is not empty."""
    ctx.require(ctx.b.op("lt", 0, ir.product(shape)), "there is nothing to apply a function to")

    def from_axis(ctx: Context, outer: list[Atom], *index: Any) -> Any:
        at = [*outer, *[to_index(ctx, k) for k in index]]
        if len(at) < len(shape):
            rows = Range(ZERO, shape[len(at)], ONE, shape[len(at)])
            return map_rows(ctx, Method("row", from_axis, at), rows)
        value, is_first = work(at), ctx.b.op("eq", ir.total(at), 0)
        if isinstance(value, tuple):
            return tuple(_typed_by_first(ctx, part, is_first) for part in value)
        return _typed_by_first(ctx, value, is_first)

    return from_axis(ctx, [])


def apply_along_axis(
    ctx: Context, func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    rows = views.moveaxis(ctx, arr, axis, -1)

    def work(at: list[Atom]) -> Any:
        row = views.derive(rows, rows.shape[-1:], [{len(at): ONE}], dict(enumerate(at)))
        value = ctx.call(func1d, [row, *args], kwargs)
        return list(value) if isinstance(value, tuple) else value

    result, outer = tensor(ctx, _over_indices(ctx, rows.shape[:-1], work)), range(rows.ndim - 1)
    place = axis_of(ctx, axis, rows.ndim)
    return views.with_axes(
        result, [*outer[:place], *range(len(outer), result.ndim), *outer[place:]]
    )


def vectorized(function: Any) -> Method:
    """What `np.vectorize(function)` is, with no options. It passes Python's numbers."""

    def call(ctx: Context, function: Any, *args: Any) -> Any:
        arrays = [lazy(ctx, arg) for arg in args]
        shape = broadcast_shapes(ctx, [array.shape for array in arrays])

        def work(at: list[Atom]) -> Any:
            items = [
                as_python(ctx, number(stretched(ctx, array, shape).at(at))) for array in arrays
            ]
            value = ctx.call(function, items)
            if not all(map(is_number, value if isinstance(value, tuple) else [value])):
                raise CompileError("a vectorized function compiles if it returns numbers")
            return value

        results = _over_indices(ctx, shape, work)
        if isinstance(results, tuple):
            return tuple(tensor(ctx, result) for result in results)
        return tensor(ctx, results)

    return Method("vectorize", call, function)


FUNCTIONS: Functions = {combinators.map: map_rows, np.apply_along_axis: apply_along_axis}
