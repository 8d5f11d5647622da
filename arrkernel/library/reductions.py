"""Reductions and scans by ufuncs, and the positions of extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, INT32, INT64, ONE, ZERO, Atom, Term
from arrkernel.ir.values import full_range
from arrkernel.library import views
from arrkernel.library.arguments import MISSING, as_dtype, axis_of, flag, supported, unwrap
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import (
    Element,
    atoms,
    constant,
    element,
    is_nan,
    select,
)
from arrkernel.library.folds import ASSOCIATIVE, Elements, Monoid, Reduction, scan_along
from arrkernel.library.lazy import Lazy, deliver, lazy, tensor
from arrkernel.library.memory import Indices, allocate, points, replaced, store
from arrkernel.library.numbers import convert, number
from arrkernel.library.ufuncs import apply, formula_of
from arrkernel.library.values import Tensor, is_number

_EMPTY = "a reduction with no identity has no elements"


@cache
def _loop_dtype(ufunc: np.ufunc, given: np.dtype, dtype: np.dtype | None) -> np.dtype:
    try:
        return supported(ufunc.reduce(np.ones(2, given), dtype=dtype).dtype)
    except (TypeError, ValueError) as error:
        raise WouldRaise(str(error)) from None


@cache
def _folds_in_order(ufunc: np.ufunc, dtype: np.dtype) -> bool:
    """On some CPUs, NumPy's vector loops for `power` and `arctan2` lose the running value."""
    sample = np.linspace(1.01, 1.1, 40).astype(dtype)
    with np.errstate(all="ignore"):
        found = ufunc.reduce(sample), ufunc.accumulate(sample)[-1]
        return np.allclose(found, functools.reduce(ufunc, sample), rtol=1e-3, equal_nan=True)


def _ordered_formula(ctx: Context, ufunc: np.ufunc, dtype: np.dtype) -> Callable[..., Element]:
    if dtype.kind == "f" and not _folds_in_order(ufunc, dtype):
        raise CompileError(f"NumPy does not fold np.{ufunc.__name__} in order here; write a loop")
    return formula_of(ctx, ufunc, dtype)


def in_loop_dtype(ufunc: np.ufunc, source: Lazy, dtype: Any) -> Lazy:
    """An array in the dtype in which a ufunc reduces it."""
    return source.astype(_loop_dtype(ufunc, source.dtype, dtype and as_dtype(dtype)))


def fold_in_order(
    ctx: Context,
    combine: Callable[[Element, Element], Element],
    first: Element,
    count: Atom,
    at: Callable[[Atom], Element],
    visit: Callable[[Atom, Element], None] = lambda k, value: None,
) -> Element:
    """For operators that are not associative: a loop from `first` over `count` more elements."""

    def step(k: Atom, *parts: Atom) -> tuple[Atom, ...]:
        value = combine(element(ctx.b, parts), at(k))
        visit(k, value)
        return atoms(value)

    return element(ctx.b, ctx.b.loop(count, atoms(first), step))


def _reduce_in_order(over: Reduction, ufunc: np.ufunc, values: Lazy, start: Element | None) -> Lazy:
    if len(over.axes) != 1 or over.where is not None:
        raise CompileError(f"np.{ufunc.__name__}.reduce compiles along one axis, with no mask")
    combine = _ordered_formula(over.ctx, ufunc, values.dtype)

    def at(indices: Indices) -> Element:
        item = lambda k: values.at(replaced(indices, over.axes, [k]))
        if start is not None:
            return fold_in_order(over.ctx, combine, start, over.extent, item)
        return fold_in_order(over.ctx, combine, item(ZERO), over.extent - 1, lambda k: item(k + 1))

    return over.each_result(values.dtype, at)


def reduce(
    ufunc: np.ufunc,
    ctx: Context,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Any:
    over = Reduction.over(ctx, array, axis, keepdims, where)
    values = in_loop_dtype(ufunc, over.source, dtype)
    initial = unwrap(ctx, initial)
    if initial is MISSING and ufunc.identity is not None:
        start = constant(ctx.b, np.array(ufunc.identity).astype(values.dtype).item(), values.dtype)
    elif initial is MISSING or initial is None:
        start = None
        if where is not True:
            raise WouldRaise("a masked reduction with no identity needs `initial`")
    elif is_number(initial):
        start = convert(ctx, initial, values.dtype)
    else:
        raise WouldRaise("`initial` must be a number")
    if start is None and over.where is None:
        over.require_elements(values, _EMPTY)
    if ufunc not in ASSOCIATIVE:
        return over.result(_reduce_in_order(over, ufunc, values, start), out)
    folded = over.fold(ufunc, values, start)
    return over.result(over.require_elements(folded, _EMPTY) if start is None else folded, out)


def with_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    def function(ctx: Context, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        return reduce(ufunc, ctx, a, axis, *args, **options)

    return function


def _without_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    def function(ctx: Context, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        return reduce(ufunc, ctx, a, axis, None, *args, **options)

    return function


total, largest, smallest = with_dtype(np.add), *map(_without_dtype, (np.maximum, np.minimum))
any_, all_ = _without_dtype(np.logical_or), _without_dtype(np.logical_and)


def ptp(ctx: Context, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    ends = [extreme(ctx, a, axis, keepdims=keepdims) for extreme in (largest, smallest)]
    return deliver(ctx, apply(ctx, np.subtract, *ends), out)


def minmax(
    ctx: Context, a: Any, axis: Any = None, *, keepdims: Any = False, **options: Any
) -> tuple[Any, ...]:
    if options.get("out") is not None:
        raise CompileError("np.minmax compiles with no `out`")
    initial = options.pop("initial", MISSING)
    starts = initial if isinstance(initial, tuple) else (initial, initial)
    if len(starts) != 2:
        raise WouldRaise("`initial` must be a number or a pair")
    pairs = zip((smallest, largest), starts)
    return tuple(f(ctx, a, axis, keepdims=keepdims, initial=s, **options) for f, s in pairs)


def count_nonzero(ctx: Context, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    over = Reduction.over(ctx, a, axis, keepdims)
    count = over.result(over.sum(over.source.astype(BOOL).astype(INT64)))
    is_whole = axis is None and not flag(ctx, keepdims, "keepdims")
    return number(convert(ctx, count, INT64), type(np.count_nonzero(()))) if is_whole else count


# The positions of extremes


def _leftmost_extreme(ctx: Context, dtype: np.dtype, index: np.dtype, is_max: bool) -> Monoid:
    """On pairs of a value and its position. NaN beats all, and ties go to the lower position."""
    low, high = (-math.inf, math.inf) if dtype.kind in "fc" else full_range(dtype)
    worst = low if is_max else high

    def combine(left: Elements, right: Elements) -> Elements:
        (x, i), (y, j) = left, right
        if dtype.kind == "c":
            is_better = (y > x if is_max else y < x) | is_nan(y) & ~is_nan(x)
        else:
            is_better = ~(x >= y if is_max else x <= y) & ~is_nan(x)
        takes_right = is_better | (x.eq(y) | is_nan(x) & is_nan(y)) & (j < i)
        return [select(takes_right, y, x), takes_right.select(j, i)]

    value = constant(ctx.b, complex(worst, worst) if dtype.kind == "c" else worst, dtype)
    neutral = [value, constant(ctx.b, full_range(index)[1], index)]
    return Monoid.of(ctx, [dtype, index], combine, neutral, commutes=True)


def position_of_extreme(over: Reduction, values: Lazy, is_max: bool) -> Lazy:
    ctx = over.ctx
    index = INT32 if over.extent.interval[1] < 2**31 - 1 else INT64
    monoid = _leftmost_extreme(ctx, values.dtype, index, is_max)
    strides = ir.dense_strides([values.shape[axis] for axis in over.axes])

    def pair(at: Indices) -> Elements:
        flat = ir.total(at[axis] * stride for axis, stride in zip(over.axes, strides))
        return [values.at(at), Term(ctx.b, flat).cast(index)]

    def at(indices: Indices) -> Term:
        found = Term(ctx.b, over.fold_at(monoid, pair, indices)[-1]).cast(INT64)
        return found.op("max", 0).op("min", over.extent - 1)  # Spares later bounds checks.

    return over.require_elements(Lazy(INT64, over.shape, at), "an empty array has no extreme")


def _arg_extreme(is_max: bool, skips_nan: bool = False) -> Callable[..., Any]:
    def function(
        ctx: Context, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
    ) -> Any:
        if isinstance(axis, (tuple, list)):
            raise WouldRaise("the axis must be one integer")
        over = Reduction.over(ctx, lazy(ctx, a), axis, keepdims)
        values = over.source
        if skips_nan and values.dtype.kind in "fc":
            numbers = over.only(values.map(lambda x: ~is_nan(x), BOOL))
            found = position_of_extreme(over, nan_as(values, (math.inf, -math.inf)[is_max]), is_max)
            return over.result(numbers.require_elements(found, "every element is NaN"), out)
        return over.result(position_of_extreme(over, values, is_max), out)

    return function


def nan_as(values: Lazy, replacement: float) -> Lazy:
    if values.dtype.kind not in "fc":
        return values
    return values.map(lambda x: select(is_nan(x), x.like(replacement), x))


# Scans


def _accumulate_in_order(ctx: Context, ufunc: np.ufunc, values: Lazy, axis: int) -> Tensor:
    b = ctx.b
    result = allocate(b, values.dtype, values.shape, values.order)
    count, combine = values.shape[axis], _ordered_formula(ctx, ufunc, values.dtype)
    with points(b, replaced(values.shape, [axis], [ONE]), values.order) as row:
        place = lambda k: replaced(row, [axis], [k])

        def whole_row() -> None:
            store(b, result, place(ZERO), first := values.at(place(ZERO)))
            visit = lambda k, value: store(b, result, place(k + 1), value)
            fold_in_order(ctx, combine, first, count - 1, lambda k: values.at(place(k + 1)), visit)

        b.branch(b.op("lt", 0, count), whole_row)
    return result


def accumulate(
    ufunc: np.ufunc, ctx: Context, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    values = in_loop_dtype(ufunc, lazy(ctx, array), dtype)
    if axis is None and values.ndim != 1:
        raise WouldRaise("accumulate needs one axis")
    along = axis_of(ctx, axis or 0, values.ndim)
    if ufunc in ASSOCIATIVE:
        monoid = Monoid.of_ufunc(ctx, ufunc, values.dtype)
        (result,) = scan_along(ctx, monoid, [values], along, [values.dtype])
    else:
        result = _accumulate_in_order(ctx, ufunc, values, along)
    return result if out is None else deliver(ctx, lazy(ctx, result), out)


def _cumulative(ufunc: np.ufunc, skips_nan: bool = False) -> Callable[..., Any]:
    def function(ctx: Context, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        array = tensor(ctx, a)
        if axis is None or not array.ndim:
            array, axis = views.flattened(array), axis or 0
        values = nan_as(lazy(ctx, array), ufunc.identity) if skips_nan else array
        return accumulate(ufunc, ctx, values, axis, dtype, out)

    return function


def _skipping_nan(ufunc: np.ufunc) -> Callable[..., Any]:
    def function(ctx: Context, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        return reduce(ufunc, ctx, nan_as(lazy(ctx, a), ufunc.identity), axis, *args, **options)

    return function


FUNCTIONS: Functions = {
    np.sum: total,
    np.prod: with_dtype(np.multiply),
    np.max: largest,
    np.amax: largest,
    np.min: smallest,
    np.amin: smallest,
    np.any: any_,
    np.all: all_,
    np.ptp: ptp,
    **({np.minmax: minmax} if hasattr(np, "minmax") else {}),
    np.count_nonzero: count_nonzero,
    np.argmax: _arg_extreme(is_max=True),
    np.argmin: _arg_extreme(is_max=False),
    np.cumsum: _cumulative(np.add),
    np.cumprod: _cumulative(np.multiply),
    np.nansum: _skipping_nan(np.add),
    np.nanprod: _skipping_nan(np.multiply),
    np.nanmax: _without_dtype(np.fmax),
    np.nanmin: _without_dtype(np.fmin),
    np.nanargmax: _arg_extreme(is_max=True, skips_nan=True),
    np.nanargmin: _arg_extreme(is_max=False, skips_nan=True),
    np.nancumsum: _cumulative(np.add, skips_nan=True),
    np.nancumprod: _cumulative(np.multiply, skips_nan=True),
}
