"""Arrays that follow from their indices: ranges, grids, bands and windows."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import FLOAT64, INT64, Atom, Term
from arrkernel.library import views
from arrkernel.library.arguments import (
    MISSING,
    as_dtype,
    flag,
    one_of,
    shape_of,
    size_of,
    to_index,
    unwrap,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Element, select
from arrkernel.library.lazy import (
    Lazy,
    counting,
    finish,
    lazy,
    literal,
    materialise,
    stretched,
    tensor,
    zipped,
)
from arrkernel.library.math_module import to_int
from arrkernel.library.memory import Indices
from arrkernel.library.numbers import convert, dtype_of, number, settle
from arrkernel.library.operators import binary
from arrkernel.library.positions import make_range
from arrkernel.library.ufuncs import apply, promoted
from arrkernel.library.values import Tensor, is_number, real_dtype

# Ranges


def arange(
    ctx: Context,
    first: Any = MISSING,
    /,
    stop: Any = None,
    step: Any = None,
    dtype: Any = None,
    *,
    start: Any = 0,
) -> Any:
    if first is not MISSING:
        start, stop = (0, first) if stop is None else (first, stop)
    if stop is None:
        raise WouldRaise("arange needs an end")
    bounds = start, stop, step
    start, stop, step = (settle(ctx, unwrap(ctx, 1 if x is None else x), dtype_of) for x in bounds)
    if not all(is_number(x) and dtype_of(x).kind != "c" for x in (start, stop, step)):
        raise CompileError("arange compiles for real numbers")
    natural = np.result_type(INT64, *map(dtype_of, (start, stop, step)))
    dtype = as_dtype(dtype, natural)
    if dtype.kind in "bc":
        raise CompileError(f"arange does not compile for {dtype}; convert its result")
    if natural == INT64:
        numbers = make_range(ctx, start, stop, step)
        count = lazy(ctx, numbers).size
        if dtype == INT64:
            return materialise(ctx, counting(ctx, count, to_index(ctx, start), to_index(ctx, step)))
    else:
        count = _count_steps(ctx, start, stop, step)
    first = convert(ctx, start, dtype)
    second = lazy(ctx, binary(operator.add, ctx, start, step)).astype(dtype).at(())
    delta = second - first

    def at(indices: Indices) -> Term:
        k = Term(ctx.b, indices[0])
        value = first + k.cast(dtype) * delta
        return k.eq(0).select(first, k.eq(1).select(second, value)) if dtype.kind == "f" else value

    return materialise(ctx, Lazy(dtype, (count,), at))


def _count_steps(ctx: Context, start: Any, stop: Any, step: Any) -> Atom:
    steps = binary(operator.truediv, ctx, binary(operator.sub, ctx, stop, start), step)
    return ctx.b.op("max", to_index(ctx, to_int("ceil")(ctx, steps)), 0)


def evenly_spaced(
    ctx: Context, start: Any, stop: Any, count: Atom, endpoint: bool
) -> tuple[Lazy, Lazy]:
    """`linspace` and its step, with NumPy's very roundings."""
    first, last, _ = promoted(ctx, start, stop, 0.0)
    dtype, real = first.dtype, real_dtype(first.dtype)
    parts = Term(ctx.b, count - int(endpoint))
    divisor = parts.op("max", 1).cast(real)
    step = zipped(ctx, lambda a, b: (b - a) / divisor, dtype, first, last)

    def value(k: Term, a: Element, b: Element, stride: Element) -> Element:
        is_tiny = stride.eq(stride.like(0))
        along = select(is_tiny, (b - a) * (k.cast(real) / divisor), stride * k.cast(real)) + a
        return select(k.eq(parts) & (parts > 0), b, along)

    column = counting(ctx, count).with_axes([0, *[None] * step.ndim])
    undefined = step.map(lambda x: select(parts > 0, x, x.like(math.nan)))
    return zipped(ctx, value, dtype, column, first, last, step), undefined


def linspace(
    ctx: Context,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: Any = 0,
) -> Any:
    count, has_end = size_of(ctx, num), flag(ctx, endpoint, "endpoint")
    values, step = evenly_spaced(ctx, start, stop, count, has_end)
    dtype = as_dtype(dtype, values.dtype)
    if dtype.kind in "iu":
        values = apply(ctx, np.floor, values)
    result = materialise(ctx, values.astype(dtype), range(values.ndim))
    result = result if axis == 0 else views.moveaxis(ctx, result, 0, axis)
    if not flag(ctx, retstep, "retstep"):
        return result
    ctx.require(ctx.b.op("lt", int(has_end), count), "linspace has no step")
    return result, finish(ctx, step)


def logspace(
    ctx: Context,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    base: Any = 10.0,
    dtype: Any = None,
) -> Any:
    if not is_number(base):
        raise CompileError("logspace compiles for one base")
    values = apply(ctx, np.power, base, linspace(ctx, start, stop, num, endpoint))
    return materialise(ctx, values.astype(as_dtype(dtype, values.dtype)))


def geomspace(ctx: Context, start: Any, stop: Any, num: Any = 50, endpoint: Any = True) -> Any:
    if not (is_number(start) and is_number(stop)):
        raise CompileError("geomspace compiles for two real numbers")
    first, last, count = (
        convert(ctx, start, FLOAT64),
        convert(ctx, stop, FLOAT64),
        size_of(ctx, num),
    )
    ctx.require(((first > 0) & (last > 0)).atom, "geomspace compiles for positive numbers")
    has_end = flag(ctx, endpoint, "endpoint")
    logs, _ = evenly_spaced(
        ctx, number(first.op("log10")), number(last.op("log10")), count, has_end
    )

    def value(k: Term, exponent: Term) -> Term:
        inside = exponent.like(10).op("pow", exponent)
        return k.eq(0).select(first, k.eq(count - int(has_end)).select(last, inside))

    return materialise(ctx, zipped(ctx, value, FLOAT64, counting(ctx, count), logs))


# Grids


def on_axis(line: Lazy, axis: int, ndim: int) -> Lazy:
    return line.with_axes([0 if k == axis else None for k in range(ndim)])


def _grid(ctx: Context, lines: Sequence[Lazy], sparse: bool) -> list[Lazy]:
    shape = tuple(line.size for line in lines)
    axes = [on_axis(line, axis, len(lines)) for axis, line in enumerate(lines)]
    return axes if sparse else [stretched(ctx, axis, shape) for axis in axes]


def meshgrid(
    ctx: Context, *xi: Any, copy: Any = True, sparse: Any = False, indexing: Any = "xy"
) -> tuple[Tensor, ...]:
    lines = [lazy(ctx, views.flattened(tensor(ctx, x))) for x in xi]
    if not flag(ctx, copy, "copy"):
        raise CompileError("meshgrid compiles with copy=True")
    is_swapped = one_of(indexing, "indexing", ("xy", "ij")) == "xy"
    swap = lambda items: [*items[1::-1], *items[2:]] if is_swapped else items
    grids = swap(_grid(ctx, swap(lines), flag(ctx, sparse, "sparse")))
    return tuple(materialise(ctx, grid, range(grid.ndim)) for grid in grids)


def _stacked_or_sparse(ctx: Context, lines: Sequence[Lazy], sparse: bool) -> Any:
    grids = _grid(ctx, lines, sparse)
    return tuple(materialise(ctx, grid) for grid in grids) if sparse else literal(ctx, grids)


def indices(ctx: Context, dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    lines = [counting(ctx, size).astype(as_dtype(dtype)) for size in shape_of(ctx, dimensions)]
    return _stacked_or_sparse(ctx, lines, flag(ctx, sparse, "sparse"))


def fromfunction(
    ctx: Context, function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any
) -> Any:
    lines = [counting(ctx, size).astype(as_dtype(dtype)) for size in shape_of(ctx, shape)]
    return ctx.call(function, [materialise(ctx, grid) for grid in _grid(ctx, lines, False)], kwargs)


def _grid_line(ctx: Context, key: Any) -> Lazy:
    if not isinstance(key, slice) or key.stop is None:
        raise CompileError("a grid compiles for slices that have an end")
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if dtype_of(step).kind == "c":
        points = abs(convert(ctx, step, dtype_of(step)))
        count = to_index(ctx, to_int("trunc")(ctx, number(points)))
        distance = binary(operator.sub, ctx, key.stop, start)
        step = binary(
            operator.truediv, ctx, distance, number(Term(ctx.b, count - 1).op("max", 1), int)
        )
    elif all(dtype_of(x).kind == "i" for x in (start, key.stop, step)):
        count = lazy(ctx, make_range(ctx, start, key.stop, step)).size
    else:
        count = _count_steps(ctx, start, key.stop, step)
    if any(dtype_of(x) not in (INT64, FLOAT64) for x in (start, key.stop, step)):
        raise CompileError("a grid compiles for 64-bit bounds")
    line = apply(ctx, np.add, apply(ctx, np.multiply, counting(ctx, count), step), start)
    return line.astype(np.result_type(line.dtype, dtype_of(key.stop)))


def grid(ctx: Context, key: Any, sparse: bool) -> Any:
    """`np.ogrid[key]` if sparse, and else `np.mgrid[key]`."""
    if isinstance(key, slice) and dtype_of(key.step or 1).kind != "c":
        return arange(ctx, key.start or 0, key.stop, key.step)
    if not isinstance(key, tuple):
        return materialise(ctx, _grid_line(ctx, key))
    lines = [_grid_line(ctx, one) for one in key]
    dtype = np.result_type(*[line.dtype for line in lines])
    return _stacked_or_sparse(ctx, [line.astype(dtype) for line in lines], sparse)


def ix_(ctx: Context, *args: Any) -> tuple[Tensor, ...]:
    lines = [tensor(ctx, line) for line in args]
    if any(line.ndim != 1 or line.dtype.kind not in "iu" for line in lines):
        raise CompileError("np.ix_ compiles for vectors of integers")
    place = lambda axis: [0 if k == axis else None for k in range(len(lines))]
    return tuple(views.with_axes(line, place(axis)) for axis, line in enumerate(lines))


def banded(ctx: Context, rows: Atom, columns: Atom, test: Callable[[Term], Term]) -> Lazy:
    """A boolean matrix from a test of how far above the diagonal each element is."""
    return Lazy(np.dtype(bool), (rows, columns), lambda at: test(Term(ctx.b, at[1] - at[0])))


def _band(compare: str) -> Callable[..., Tensor]:
    def function(ctx: Context, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:
        rows, columns, offset = (
            size_of(ctx, N),
            size_of(ctx, N if M is None else M),
            to_index(ctx, k),
        )
        flags = banded(ctx, rows, columns, lambda above: above.op(compare, offset))
        return materialise(ctx, flags.astype(as_dtype(dtype)))

    return function


# Windows and frequencies


def _window(shape: Callable[[Term], Term]) -> Callable[..., Tensor]:
    """From its shape on the interval from -1 to 1."""

    def function(ctx: Context, M: Any) -> Tensor:
        count = Term(ctx.b, to_index(ctx, M)).op("max", 0)
        place = lambda k: (2 * k + 1 - count).cast(FLOAT64) / (count - 1).cast(FLOAT64)
        value = lambda k: count.eq(1).select(1, shape(place(k)))
        return materialise(ctx, counting(ctx, count.atom).map(value, FLOAT64))

    return function


def _wave(x: Term, turns: int = 1) -> Term:
    return (x * (turns * math.pi)).op("cos")


def _frequencies(is_half: bool) -> Callable[..., Tensor]:
    def function(ctx: Context, n: Any, d: Any = 1.0) -> Tensor:
        count = Term(ctx.b, size_of(ctx, n))
        unit = binary(operator.truediv, ctx, 1.0, binary(operator.mul, ctx, n, d))
        if is_half:
            cycles = counting(ctx, count.op("quot", 2).atom + 1)
        else:
            cycles = counting(ctx, count.atom).map(lambda k: (2 * k < count).select(k, k - count))
        return materialise(ctx, apply(ctx, np.multiply, cycles, unit))

    return function


FUNCTIONS: Functions = {
    np.arange: arange,
    np.linspace: linspace,
    np.logspace: logspace,
    np.geomspace: geomspace,
    np.meshgrid: meshgrid,
    np.indices: indices,
    np.fromfunction: fromfunction,
    np.ix_: ix_,
    np.eye: _band("eq"),
    np.tri: _band("le"),
    np.identity: lambda ctx, n, dtype=None: _band("eq")(ctx, n, dtype=dtype),
    np.hanning: _window(lambda x: 0.5 + 0.5 * _wave(x)),
    np.hamming: _window(lambda x: 0.54 + 0.46 * _wave(x)),
    np.blackman: _window(lambda x: 0.42 + 0.5 * _wave(x) + 0.08 * _wave(x, 2)),
    np.bartlett: _window(lambda x: 1 - abs(x)),
    np.fft.fftfreq: _frequencies(is_half=False),
    np.fft.rfftfreq: _frequencies(is_half=True),
}
