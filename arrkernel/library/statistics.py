"""Means, variances and norms."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, FLOAT64, Term
from arrkernel.library.arguments import as_dtype, axes_of, fixed, flag
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Complex, Element, cast, is_finite, is_nan
from arrkernel.library.folds import Monoid, Reduction
from arrkernel.library.lazy import (
    Lazy,
    broadcast_to,
    lazy,
    materialise,
    require_same_shape,
    stretched,
    zipped,
)
from arrkernel.library.memory import Indices, replaced
from arrkernel.library.numbers import convert
from arrkernel.library.real_formulas import power
from arrkernel.library.values import is_number, real_dtype

# A row of up to this many elements stays in registers or in cache, where a second look is free.
_LONGEST_TWO_PASS_ROW = 1024
_SAMPLE_SIXTEENTHS = (3, 8, 13)


def inexact(values: Lazy, dtype: Any = None) -> Lazy:
    wanted = as_dtype(dtype, values.dtype if values.dtype.kind in "fc" else FLOAT64)
    if wanted.kind not in "fc":
        raise CompileError("a mean or a variance compiles only with a float `dtype`")
    return values.astype(wanted)


def _refuse_scalar_axis(over: Reduction, axis: Any) -> None:
    """A ufunc reduces a 0-d array along axis 0, but most statistics raise."""
    if not over.source.ndim and axis not in (None, ()):
        raise CompileError("a statistic along an axis of a 0-d array does not compile")


def _counted(
    ctx: Context, a: Any, axis: Any, keepdims: Any, where: Any, skips_nan: bool
) -> Reduction:
    over = Reduction.over(ctx, a, axis, keepdims, where)
    _refuse_scalar_axis(over, axis)
    may_be_nan = skips_nan and over.source.dtype.kind in "fc"
    return over.only(over.source.map(lambda x: ~is_nan(x), BOOL)) if may_be_nan else over


def _average(over: Reduction, values: Lazy) -> Lazy:
    divide = lambda total, count: total / count.cast(real_dtype(values.dtype))
    return zipped(over.ctx, divide, values.dtype, over.sum(values), over.count())


def _mean(skips_nan: bool) -> Callable[..., Any]:
    def mean(
        ctx: Context,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        *,
        where: Any = True,
    ) -> Any:
        over = _counted(ctx, a, axis, keepdims, where, skips_nan)
        return over.result(_average(over, inexact(over.source, dtype)), out)

    return mean


def squared_size(x: Element) -> Term:
    return x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x


def _squares_in_two_passes(over: Reduction, values: Lazy) -> Lazy:
    ctx = over.ctx
    centre = stretched(ctx, lazy(ctx, materialise(ctx, _average(over, values))), values.shape)
    return _squares_about(over, values, centre)


def _squares_about(over: Reduction, values: Lazy, centre: Lazy) -> Lazy:
    spread = lambda x, mean: squared_size(x - mean)
    return over.sum(zipped(over.ctx, spread, real_dtype(values.dtype), values, centre))


def _squares_in_one_pass(over: Reduction, values: Lazy) -> Lazy:
    """Sums of deviations from a typical element, in float64, so that little cancels. The typical
    element is the median of three: one outlier among them does no harm."""
    b, sums = over.ctx.b, Monoid.sums(over.ctx, FLOAT64, FLOAT64)

    def sample(indices: Indices, sixteenths: int) -> Term:
        along = [b.op("quot", values.shape[axis] * sixteenths, 16) for axis in over.axes]
        return values.at(replaced(indices, over.axes, along))

    def at(indices: Indices) -> Term:
        x, y, z = (sample(indices, sixteenths) for sixteenths in _SAMPLE_SIXTEENTHS)
        typical = x.op("min", y).op("max", x.op("max", y).op("min", z)).cast(FLOAT64)

        def deviations(at: Indices) -> list[Term]:
            deviation = values.at(at).cast(FLOAT64) - typical
            return [deviation, deviation * deviation]

        first, second = sums.elements(over.fold_at(sums, deviations, indices))
        excess = first * (first / Term(b, over.extent).cast(FLOAT64))
        squares = (second - excess.op("min", sys.float_info.max)).op("max", 0)
        return is_finite(first).select(squares, math.nan)

    return over.each_result(FLOAT64, at)


def _prefers_one_pass(over: Reduction, values: Lazy) -> bool:
    if over.where or values.dtype.kind == "c" or over.ctx.differentiating:
        return False
    innermost = [axis for axis in values.order if values.shape[axis] != 1][-1:]
    is_row = all(axis in over.axes for axis in innermost)
    is_short = over.extent.estimate() <= (_LONGEST_TWO_PASS_ROW if is_row else 16)
    return not is_short and over.ctx.b.facts.non_negative(over.extent - 1)


def _variance(skips_nan: bool, takes_root: bool) -> Callable[..., Any]:
    def variance(
        ctx: Context,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Any:
        over = _counted(ctx, a, axis, keepdims, where, skips_nan)
        values = inexact(over.source, dtype)
        if correction is not None and ddof != 0:
            raise WouldRaise("give `ddof` or `correction`, not both")
        if values.dtype.kind == "c" and dtype is not None:
            raise CompileError("the variance of complex numbers compiles only with no `dtype`")
        if not is_number(lost := ddof if correction is None else correction):
            raise CompileError("`ddof` must be a number")
        lost, gives_nan = convert(ctx, lost, FLOAT64), skips_nan and over.source.dtype.kind in "fc"
        method = _squares_in_one_pass if _prefers_one_pass(over, values) else _squares_in_two_passes

        def formula(squares: Term, count: Term) -> Term:
            freedom = (count.cast(FLOAT64) - lost).op("max", 0).cast(squares.dtype)
            freedom = (freedom > 0).select(freedom, math.nan) if gives_nan else freedom
            result = (squares / freedom).cast(real_dtype(values.dtype))
            return result.op("sqrt") if takes_root else result

        if mean is None:
            squares = method(over, values)
        elif lazy(ctx, mean).dtype == values.dtype:
            squares = _squares_about(over, values, broadcast_to(ctx, lazy(ctx, mean), values.shape))
        else:
            raise CompileError("a variance compiles with a `mean` of its own dtype")
        parts = squares, over.count()
        return over.result(zipped(ctx, formula, real_dtype(values.dtype), *parts), out)

    return variance


mean = _mean(skips_nan=False)


def average(
    ctx: Context,
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: Any = False,
    *,
    keepdims: Any = False,
) -> Any:
    over = Reduction.over(ctx, a if weights is None else lazy(ctx, a), axis, keepdims)
    _refuse_scalar_axis(over, axis)
    if weights is None:
        result = _average(over, inexact(over.source))
        total = over.count().astype(result.dtype)
    else:
        values, given = over.source, lazy(ctx, weights)
        if given.ndim != values.ndim:
            if axis is None:
                raise WouldRaise("weights of another shape need an axis")
            axes = axes_of(ctx, axis, values.ndim)
            if given.ndim != len(axes):
                raise WouldRaise("the weights do not match the axes")
            sizes = tuple(values.shape[k] for k in axes)
            require_same_shape(ctx, given.shape, sizes, "the weights do not match the axes")
            given = given.with_axes(
                [axes.index(k) if k in axes else None for k in range(values.ndim)]
            )
        else:
            require_same_shape(ctx, given.shape, values.shape, "the weights differ in shape")
        dtype = np.result_type(inexact(values).dtype, given.dtype)
        given = stretched(ctx, given.astype(dtype), values.shape)
        total = over.sum(given)

        def divide(weighted: Element, weight: Element) -> Element:
            ctx.require(cast(weight, BOOL).atom, "the weights sum to zero")
            return weighted / weight

        weighted = over.sum(zipped(ctx, operator.mul, dtype, values.astype(dtype), given))
        result = zipped(ctx, divide, dtype, weighted, total)
    if flag(ctx, returned, "returned"):
        return over.result(result), over.result(total)
    return over.result(result)


def _vector_norm(over: Reduction, order: Any) -> Lazy:
    values = inexact(over.source)
    real = real_dtype(values.dtype)
    sizes = values.map(abs, real)
    if order is None or order == 2:
        return over.sum(values.map(squared_size, real)).map(lambda x: x.op("sqrt"))
    if isinstance(order, str):
        raise WouldRaise(f"{order!r} is not a norm of vectors")
    if order == math.inf:
        return over.fold(np.maximum, sizes, lazy(over.ctx, 0, real).at(()))
    if order == -math.inf:
        return over.require_elements(over.fold(np.minimum, sizes), "a vector is empty")
    if order == 0:
        return over.sum(values.astype(BOOL).astype(real))
    raised = lambda exponent: lambda x: power(x, x.like(exponent))
    return over.sum(sizes.map(raised(float(order)))).map(raised(1 / order))


def norm(ctx: Context, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    order, ndim = fixed(ctx, ord, "a norm's order"), lazy(ctx, x).ndim
    axes = axes_of(ctx, axis, ndim)
    over = Reduction.over(ctx, lazy(ctx, x), axis, keepdims)
    if len(axes) == 1 or (axis is None and order is None):
        return over.result(_vector_norm(over, order))
    if len(axes) != 2:
        raise WouldRaise("a norm is of vectors or of matrices")
    if order in (None, "fro", "f"):
        return over.result(_vector_norm(over, None))
    if order not in (1, -1, math.inf, -math.inf):
        raise CompileError(f"the matrix norm {order!r} needs singular values; 'fro' compiles")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    sums = _vector_norm(Reduction.over(ctx, over.source, summed), 1)
    extreme = _vector_norm(Reduction.over(ctx, sums, compared), math.copysign(math.inf, order))
    return over.result(extreme)


def vector_norm(
    ctx: Context, x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2
) -> Any:
    over = Reduction.over(ctx, x, axis, keepdims)
    _refuse_scalar_axis(over, axis)
    return over.result(_vector_norm(over, fixed(ctx, ord, "a norm's order")))


FUNCTIONS: Functions = {
    np.mean: mean,
    np.nanmean: _mean(skips_nan=True),
    np.var: _variance(skips_nan=False, takes_root=False),
    np.std: _variance(skips_nan=False, takes_root=True),
    np.nanvar: _variance(skips_nan=True, takes_root=False),
    np.nanstd: _variance(skips_nan=True, takes_root=True),
    np.average: average,
    np.linalg.norm: norm,
    np.linalg.vector_norm: vector_norm,
}
