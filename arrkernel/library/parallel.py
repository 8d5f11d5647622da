"""The combinators that take an operator, compiled. Bad input only fails a check here: the plain
definitions in `combinators` then run, and say what is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import INT64, ZERO, Atom
from arrkernel.library import combinators
from arrkernel.library.arguments import axis_of, size_of, unwrap
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import atoms, cast
from arrkernel.library.folds import Elements, Monoid, Reduction, scan_along
from arrkernel.library.histograms import combine_into
from arrkernel.library.lazy import Lazy, lazy, require_same_shape
from arrkernel.library.memory import allocate, load, outside_writes, points, store
from arrkernel.library.numbers import choices_of, convert, number
from arrkernel.library.selection import is_ufunc_of
from arrkernel.library.ufuncs import kind_of, promoted
from arrkernel.library.values import Shape, Tensor, is_number, type_of

_BAD_OFFSETS = "the offsets are unsorted or out of range"


class _NeedsWiderTypes(Exception):
    """The operator's results do not fit the dtypes that it was tried with."""


@dataclass
class Operands:
    """The arrays of `xs`, in dtypes that hold the operator's results and the starting value."""

    ctx: Context
    is_tuple: bool
    dtypes: list[np.dtype]  # Of the results, which are those of `xs`.
    sources: list[Lazy]

    @staticmethod
    def of(ctx: Context, xs: Any) -> Operands:
        sources = [lazy(ctx, x) for x in (xs if isinstance(xs, tuple) else (xs,))]
        if not sources or not sources[0].ndim:
            raise WouldRaise("a combinator needs arrays with an axis")
        for source in sources:
            require_same_shape(ctx, source.shape, sources[0].shape, "the arrays differ in shape")
        return Operands(ctx, isinstance(xs, tuple), [source.dtype for source in sources], sources)

    @property
    def length(self) -> Atom:
        return self.sources[0].shape[0]

    def columns(self, op: Any) -> Shape:
        """The shape of an element, where elements are rows. The operator must then be one ufunc,
        so that each column can be combined alone."""
        ctx, (first, *others) = self.ctx, self.sources
        if first.ndim > 1:
            with ctx.b.scope():
                rows = [allocate(ctx.b, first.dtype, first.shape[1:]) for _ in range(2)]
                result = None if others else ctx.call(op, [self.pack([row]) for row in rows])
                if not is_ufunc_of(ctx, result, rows):
                    raise CompileError("an operator on rows compiles if it is one ufunc, like `+`")
        return first.shape[1:]

    def numbers(self, value: Any) -> list[Any]:
        """The parts of a value that has an element's form."""
        parts = [unwrap(self.ctx, x) for x in (value if isinstance(value, tuple) else (value,))]
        if isinstance(value, tuple) != self.is_tuple or len(parts) != len(self.sources):
            raise WouldRaise("a value does not have the form of an element")
        if not all(map(is_number, parts)):
            raise CompileError("an element must be a number, or a tuple of numbers")
        return parts

    def widen(self, value: Any) -> bool:
        before = [source.dtype for source in self.sources]
        for k, part in enumerate(self.numbers(value)):
            for _, choice in choices_of(part):
                like = type_of(choice)() if kind_of(choice) in (int, float, complex) else choice
                self.sources[k] = promoted(self.ctx, self.sources[k], like)[0]
        return before != [source.dtype for source in self.sources]

    def elements(self, value: Any) -> Elements:
        return [convert(self.ctx, x, s.dtype) for x, s in zip(self.numbers(value), self.sources)]

    def pack(self, parts: Sequence[Any]) -> Any:
        return tuple(parts) if self.is_tuple else parts[0]

    def monoid(self, op: Any, start: Any = None, is_neutral: bool = False) -> Monoid:
        ctx = self.ctx

        def combine(left: Elements, right: Elements) -> Elements:
            result = ctx.call(op, [self.pack([*map(number, side)]) for side in (left, right)])
            if self.widen(result):
                raise _NeedsWiderTypes
            return self.elements(result)

        if start is not None:
            self.widen(start)
        while True:
            dtypes = [source.dtype for source in self.sources]
            neutral = self.elements(start) if is_neutral else None
            try:
                monoid = Monoid.of(ctx, dtypes, combine, neutral, commutes=is_neutral)
            except _NeedsWiderTypes:
                continue
            if outside_writes(monoid.operators[0].body):
                raise CompileError("an operator must not write to arrays outside itself")
            return monoid

    def allocate(self, shape: Sequence[Atom], order: Sequence[int] | None = None) -> list[Tensor]:
        return [allocate(self.ctx.b, dtype, shape, order) for dtype in self.dtypes]

    def at(self, indices: Sequence[Atom]) -> Elements:
        return [source.at(indices) for source in self.sources]

    def write(self, results: Sequence[Tensor], at: Sequence[Atom], values: Elements) -> None:
        for result, value in zip(results, values):
            store(self.ctx.b, result, at, cast(value, result.dtype))


def reduce(ctx: Context, op: Any, xs: Any, axis: Any = -1, initial: Any = None) -> Any:
    operands = Operands.of(ctx, xs)
    monoid = operands.monoid(op, initial)
    first = operands.sources[0]
    over = Reduction.over(ctx, first, axis_of(ctx, axis, first.ndim))
    if initial is None:
        over.require_elements(first, "reduce has no elements and no initial value")
    start = None if initial is None else monoid.parts(operands.elements(initial))

    def totals(at: Sequence[Atom]) -> Elements:
        parts = over.fold_at(monoid, operands.at, at)
        return monoid.elements(monoid.joined(start, parts) if start else parts)

    if first.ndim == 1:
        return operands.pack([*map(number, map(cast, totals([ZERO]), operands.dtypes))])
    kept = [k for k in range(first.ndim) if k not in over.axes]
    results = operands.allocate([first.shape[k] for k in kept])
    with points(ctx.b, over.shape) as at:
        operands.write(results, [at[k] for k in kept], totals(at))
    return operands.pack(results)


def scan(ctx: Context, op: Any, xs: Any, axis: Any = -1) -> Any:
    operands = Operands.of(ctx, xs)
    monoid, axis = operands.monoid(op), axis_of(ctx, axis, operands.sources[0].ndim)
    return operands.pack(scan_along(ctx, monoid, operands.sources, axis, operands.dtypes))


def _integer_vector(ctx: Context, values: Any) -> Lazy:
    vector = lazy(ctx, values)
    if vector.ndim != 1 or vector.dtype.kind not in "biu":
        raise WouldRaise("keys and offsets must be vectors of integers")
    return vector.astype(INT64)


def hist(ctx: Context, op: Any, neutral: Any, bins: Any, keys: Any, xs: Any) -> Any:
    b, operands, keys = ctx.b, Operands.of(ctx, xs), _integer_vector(ctx, keys)
    count, columns = size_of(ctx, bins), operands.columns(op)
    monoid = operands.monoid(op, operands.pack(operands.numbers(neutral)), is_neutral=True)
    require_same_shape(ctx, keys.shape, (operands.length,), "keys and elements differ in number")
    fills = [part for value in operands.elements(neutral) for part in atoms(value)]
    tables = [allocate(b, fill.dtype, [count, *columns], fill=fill) for fill in fills]
    with points(b, [operands.length, *columns]) as at:
        key, values = keys.at(at[:1]), operands.at(at)
        add = lambda: combine_into(ctx, tables, [key.atom, *at[1:]], monoid, values)
        b.branch(((key >= 0) & (key < count)).atom, add)
    if [table.dtype for table in tables] == operands.dtypes:
        return operands.pack(tables)
    results = operands.allocate([count, *columns])
    with points(b, [count, *columns]) as at:
        operands.write(results, at, monoid.elements([load(b, table, at).atom for table in tables]))
    return operands.pack(results)


@dataclass(frozen=True)
class Segments:
    """Ragged rows by CSR offsets. They nearly always cover the array, as back ends like to know."""

    ctx: Context
    offsets: Lazy
    first: Atom
    total: Atom
    covers: bool

    @staticmethod
    def of(ctx: Context, offsets: Any, length: Atom) -> Segments:
        ends = _integer_vector(ctx, offsets)
        ctx.require(ctx.b.op("lt", 0, ends.size), "there are no offsets")
        first, last = ends.at([ZERO]), ends.at([ends.size - 1])
        ctx.require(((first >= 0) & (first <= last) & (last <= length)).atom, _BAD_OFFSETS)
        if ctx.speculate((first.eq(0) & last.eq(length)).atom, "the offsets cover the array"):
            return Segments(ctx, ends, ZERO, length, covers=True)
        return Segments(ctx, ends, first.atom, last.atom - first.atom, covers=False)

    @property
    def count(self) -> Atom:
        return self.offsets.size - 1

    def row(self, index: Atom) -> tuple[Atom, Atom, ir.Segment | None]:
        """A row's start, its length, and the promise for a sweep over it."""
        start, end = self.offsets.at([index]), self.offsets.at([index + 1])
        is_valid = (start >= self.first) & (start <= end) & (end <= self.first + self.total)
        self.ctx.require(is_valid.atom, _BAD_OFFSETS)
        promise = ir.Segment(start.atom, self.total) if self.covers else None
        return start.atom, end.atom - start.atom, promise


def segmented_reduce(ctx: Context, op: Any, neutral: Any, offsets: Any, xs: Any) -> Any:
    operands = Operands.of(ctx, xs)
    segments, columns = Segments.of(ctx, offsets, operands.length), operands.columns(op)
    monoid = operands.monoid(op, operands.pack(operands.numbers(neutral)))
    initial = monoid.parts(operands.elements(neutral))
    results = operands.allocate([segments.count, *columns])
    with points(ctx.b, columns) as column, ctx.b.sweep([segments.count]) as rows:
        start, length, promise = segments.row(rows.indices[0])
        parts_at = lambda k: monoid.parts(operands.at([start + k[0], *column]))
        total = monoid.joined(initial, monoid.fold([length], parts_at, promise))
        operands.write(results, [*rows.indices, *column], monoid.elements(total))
    return operands.pack(results)


def segmented_scan(ctx: Context, op: Any, offsets: Any, xs: Any) -> Any:
    operands = Operands.of(ctx, xs)
    segments, columns = Segments.of(ctx, offsets, operands.length), operands.columns(op)
    monoid, results = operands.monoid(op), operands.allocate([segments.total, *columns])
    with points(ctx.b, columns) as column, ctx.b.sweep([segments.count]) as rows:
        start, length, promise = segments.row(rows.indices[0])
        with ctx.b.sweep([length], promise) as row:
            at = start + row.indices[0]
            prefix = monoid.scanned(operands.at([at, *column]))
            operands.write(results, [at - segments.first, *column], prefix)
    return operands.pack(results)


FUNCTIONS: Functions = {
    combinators.reduce: reduce,
    combinators.scan: scan,
    combinators.hist: hist,
    combinators.segmented_reduce: segmented_reduce,
    combinators.segmented_scan: segmented_scan,
}
