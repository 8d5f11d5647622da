"""Folding and scanning along axes, with any associative operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.ir import BOOL, ONE, TRUE, Atom, Const, Operator, Term
from arrkernel.library import selection
from arrkernel.library.arguments import axes_of, flag
from arrkernel.library.context import Context, WouldRaise
from arrkernel.library.elements import Element, atoms, cast, constant, element
from arrkernel.library.lazy import Lazy, broadcast_to, deliver, lazy, zipped
from arrkernel.library.memory import Indices, allocate, points, replaced, store
from arrkernel.library.ufuncs import formula_of, mask_argument
from arrkernel.library.values import Shape, Tensor, real_dtype

Elements = Sequence[Element]

_PRIMITIVES = {
    np.add: ("add", "or"),
    np.multiply: ("mul", "and"),
    np.minimum: ("min", "and"),
    np.maximum: ("max", "or"),
    np.logical_and: ("and", "and"),
    np.logical_or: ("or", "or"),
    np.logical_xor: ("xor", "xor"),
    np.bitwise_and: ("and", "and"),
    np.bitwise_or: ("or", "or"),
    np.bitwise_xor: ("xor", "xor"),
}  # On numbers, and on booleans.
_NEUTRALS = {
    np.fmin: math.nan,
    np.fmax: math.nan,
    np.logaddexp: -math.inf,
    np.logaddexp2: -math.inf,
    np.multiply: 1,
}
ASSOCIATIVE = {*_PRIMITIVES, *_NEUTRALS, np.hypot, np.gcd, np.lcm}


@dataclass(frozen=True)
class Monoid:
    """An associative operator on tuples of elements, as IR operators that each take the next few
    parts. If it has no neutral element, its operator takes a last flag, true for real elements."""

    ctx: Context
    dtypes: tuple[np.dtype, ...]
    operators: tuple[Operator, ...]

    @staticmethod
    def of(
        ctx: Context,
        dtypes: Sequence[np.dtype],
        combine: Callable[[Elements, Elements], Elements],
        neutral: Elements | None = None,
        commutes: bool = False,
    ) -> Monoid:
        parts = [real_dtype(dtype) for dtype in dtypes for _ in range(1 + (dtype.kind == "c"))]
        group = Monoid(ctx, tuple(dtypes), ()).elements
        body = lambda left, right: _flat(combine(group(left), group(right)))
        operator = ctx.b.operator(parts, body, neutral and _flat(neutral), commutes)
        return Monoid(ctx, tuple(dtypes), (operator,))

    @staticmethod
    def sums(ctx: Context, *dtypes: np.dtype) -> Monoid:
        parts = [real_dtype(dtype) for dtype in dtypes for _ in range(1 + (dtype.kind == "c"))]
        return Monoid(ctx, dtypes, tuple(ir.primitive("add", part) for part in parts))

    @staticmethod
    def of_ufunc(ctx: Context, ufunc: Any, dtype: np.dtype) -> Monoid:
        if dtype.kind not in "fc":
            ufunc = {np.fmin: np.minimum, np.fmax: np.maximum}.get(ufunc, ufunc)
        if ufunc in _PRIMITIVES and dtype.kind != "c":
            return Monoid(ctx, (dtype,), (ir.primitive(_PRIMITIVES[ufunc][dtype == BOOL], dtype),))
        if ufunc is np.add:
            return Monoid.sums(ctx, dtype)
        formula = formula_of(ctx, ufunc, dtype)
        neutral = [constant(ctx.b, _NEUTRALS[ufunc], dtype)] if ufunc in _NEUTRALS else None
        return Monoid.of(ctx, [dtype], lambda x, y: [formula(*x, *y)], neutral, commutes=True)

    @property
    def commutes(self) -> bool:
        return all(operator.commutes for operator in self.operators)

    @property
    def neutral(self) -> list[Atom]:
        return [part for operator in self.operators for part in operator.neutral]

    def elements(self, parts: Sequence[Atom]) -> list[Element]:
        rest = iter(parts)
        take = lambda dtype: [next(rest) for _ in range(1 + (dtype.kind == "c"))]
        return [element(self.ctx.b, take(dtype)) for dtype in self.dtypes]

    def parts(self, values: Elements, where: Term | None = None) -> list[Atom]:
        """Elements as the operators take them: neutral, unless `where` holds."""
        parts = [*_flat(values), TRUE][: len(self.neutral)]
        if where is None:
            return parts
        return [where.select(part, other).atom for part, other in zip(parts, self.neutral)]

    def each(self, work: Callable[..., Sequence[Atom]], *operands: Sequence[Any]) -> list[Atom]:
        """`work(operator, its share of each operand)`, for each operator."""
        results: list[Atom] = []
        done = 0
        for operator in self.operators:
            share = slice(done, done := done + len(operator.neutral))
            results += work(operator, *[operand[share] for operand in operands])
        return results

    def joined(self, left: Sequence[Atom], right: Sequence[Atom]) -> list[Atom]:
        return self.each(lambda *arguments: ir.apply(self.ctx.b, *arguments), left, right)

    def fold(
        self,
        extents: Sequence[Atom],
        parts_at: Callable[[Indices], Sequence[Atom]],
        segment: ir.Segment | None = None,
    ) -> list[Atom]:
        swept = [axis for axis, size in enumerate(extents) if size != 1]
        with self.ctx.b.sweep([extents[axis] for axis in swept], segment) as sweep:
            parts = list(parts_at(replaced([ir.ZERO] * len(extents), swept, sweep.indices)))
            results = self.each(sweep.fold, parts) if swept else parts
        return results

    def scanned(self, values: Elements) -> list[Element]:
        """The elements combined up to this point of the innermost open sweep."""
        return self.elements(self.each(self.ctx.b.scan, self.parts(values)))


def _flat(values: Elements) -> list[Atom]:
    return [part for value in values for part in atoms(value)]


@dataclass(frozen=True)
class Reduction:
    """Which elements of an array to combine. Its results keep the reduced axes, with size one, so
    that they broadcast against `source`; `result` then gives them the shape that the user wants."""

    ctx: Context
    source: Lazy
    axes: tuple[int, ...]
    where: Lazy | None
    result_axes: Sequence[int | None]

    @staticmethod
    def over(
        ctx: Context, a: Any, axis: Any, keepdims: Any = False, where: Any = True
    ) -> Reduction:
        source, mask = lazy(ctx, a), mask_argument(ctx, where)
        if isinstance(axis, (list, bool)):
            raise WouldRaise("an axis must be an integer or a tuple")
        is_scalar_axis = not source.ndim and type(axis) is int and axis in (0, -1)
        axes = axes_of(ctx, None if is_scalar_axis else axis, source.ndim)
        keeps = flag(ctx, keepdims, "keepdims")
        kept = [None if k in axes else k for k in range(source.ndim) if keeps or k not in axes]
        if mask is None and 0 in axes and (found := selection.spread(ctx, a)):
            flags, source = found[0].flags, found[1]
            mask, added = selection.flags_over(ctx, flags, source.ndim), flags.ndim - 1
            axes = (*range(added), *[k + added for k in axes])
            kept = [k and k + added for k in kept]
        mask = mask and broadcast_to(ctx, mask, source.shape)
        return Reduction(ctx, source, tuple(sorted(axes)), mask, kept)

    @property
    def shape(self) -> Shape:
        return tuple(replaced(self.source.shape, self.axes, [ONE] * len(self.axes)))

    @property
    def extent(self) -> Atom:
        """How many elements each result could combine."""
        return ir.product(self.source.shape[axis] for axis in self.axes)

    def only(self, condition: Lazy) -> Reduction:
        both = lambda x, y: x & y
        where = zipped(self.ctx, both, BOOL, condition, self.where) if self.where else condition
        return Reduction(self.ctx, self.source, self.axes, where, self.result_axes)

    def fold_at(
        self, monoid: Monoid, values_at: Callable[[Indices], Elements], indices: Indices
    ) -> list[Atom]:
        axes = [k for k in self.source.order if k in self.axes] if monoid.commutes else self.axes

        def parts_at(inner: Indices) -> list[Atom]:
            at = replaced(indices, axes, inner)
            return monoid.parts(values_at(at), self.where.at(at) if self.where else None)

        return monoid.fold([self.source.shape[axis] for axis in axes], parts_at)

    def each_result(self, dtype: np.dtype, at: Callable[[Indices], Element]) -> Lazy:
        kept = lambda layout: tuple(0 if k in self.axes else s for k, s in enumerate(layout))
        return Lazy(dtype, self.shape, at, tuple(map(kept, self.source.layouts)))

    def fold(self, ufunc: Any, values: Lazy, initial: Element | None = None) -> Lazy:
        monoid = Monoid.of_ufunc(self.ctx, ufunc, values.dtype)

        def at(indices: Indices) -> Element:
            parts = self.fold_at(monoid, lambda at: [values.at(at)], indices)
            if initial is not None:
                parts = monoid.joined(monoid.parts([initial]), parts)
            return monoid.elements(parts)[0]

        return self.each_result(values.dtype, at)

    def sum(self, values: Lazy) -> Lazy:
        return self.fold(np.add, values, constant(self.ctx.b, 0, values.dtype))

    def count(self) -> Lazy:
        """How many elements each result does combine."""
        if self.where is None:
            return self.each_result(ir.INT64, lambda at: Term(self.ctx.b, self.extent))
        one = Term(self.ctx.b, Const(1))
        return self.fold(np.add, Lazy(ir.INT64, self.source.shape, lambda at: one))

    def require_elements(self, values: Lazy, reason: str) -> Lazy:
        """`values`, checked to come from at least one element each."""
        if self.where is None:
            self.ctx.require(self.ctx.b.op("lt", 0, self.extent), reason)
            return values
        has_any = Reduction(self.ctx, self.source, self.axes, None, ()).fold(np.maximum, self.where)

        def checked(value: Element, is_there: Term) -> Element:
            self.ctx.require(is_there.atom, reason)
            return value

        return zipped(self.ctx, checked, values.dtype, values, has_any)

    def result(self, values: Lazy, out: Any = None) -> Any:
        return deliver(self.ctx, values.with_axes(self.result_axes), out)


def scan_along(
    ctx: Context, monoid: Monoid, sources: Sequence[Lazy], axis: int | None, dtypes: Sequence[Any]
) -> list[Tensor]:
    """Inclusive scans of arrays of one shape, along an axis or over all of them, in C order."""
    shape, b = sources[0].shape, ctx.b
    order = range(len(shape)) if axis is None else sources[0].order
    results = [allocate(b, dtype, shape, order) for dtype in dtypes]
    axes = list(order) if axis is None else [axis]
    outer = replaced(shape, axes, [ONE] * len(axes))
    with points(b, outer, order) as row, b.sweep([shape[k] for k in axes]) as sweep:
        at = replaced(row, axes, sweep.indices)
        for result, value in zip(results, monoid.scanned([source.at(at) for source in sources])):
            store(b, result, at, cast(value, result.dtype))
    return results
