"""Making arrays: from numbers, from other arrays, and as ranges and grids."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import FLOAT64, INT64, Atom, Term
from arrkernel.library import views
from arrkernel.library.arguments import (
    as_dtype,
    fixed,
    fixed_int,
    flag,
    one_of,
    shape_of,
    size_of,
    to_index,
    unwrap,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Element, atoms, select
from arrkernel.library.lazy import (
    Lazy,
    broadcast_to,
    counting,
    finish,
    lazy,
    literal,
    materialise,
    stretched,
    tensor,
    uniform,
    zipped,
)
from arrkernel.library.math_module import to_int
from arrkernel.library.memory import Indices, allocate
from arrkernel.library.numbers import convert, dtype_of, number, settle
from arrkernel.library.operators import binary
from arrkernel.library.positions import make_range
from arrkernel.library.selection import elementwise
from arrkernel.library.ufuncs import CASTINGS, apply, order_argument, promoted
from arrkernel.library.values import NUMBERS, Shape, Tensor, is_number, real_dtype, type_of


def _filled(ctx: Context, shape: Shape, order: Sequence[int], dtype: np.dtype, fill: Any) -> Tensor:
    if fill is None:
        return allocate(ctx.b, dtype, shape, order)
    is_unchecked = type_of(fill) is float  # Unlike assignment, `full` casts floats as arrays do.
    values = lazy(ctx, fill).astype(dtype) if is_unchecked else lazy(ctx, fill, dtype)
    if not values.ndim and len(set(parts := atoms(value := values.at(())))) == 1:
        return allocate(ctx.b, dtype, shape, order, parts[0])
    return materialise(
        ctx, broadcast_to(ctx, values if values.ndim else uniform(value), shape), order
    )


def full(ctx: Context, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Tensor:
    sizes = shape_of(ctx, shape)
    axes = range(len(sizes))[:: -1 if one_of(order, "order", ("C", "F")) == "F" else 1]
    dtype = lazy(ctx, fill_value).dtype if dtype is None else as_dtype(dtype)
    return _filled(ctx, sizes, axes, dtype, fill_value)


def full_like(
    ctx: Context,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: Any = True,
    shape: Any = None,
) -> Tensor:
    like = lazy(ctx, a)
    sizes = like.shape if shape is None else shape_of(ctx, shape)
    if len(sizes) != like.ndim:
        like = Lazy(like.dtype, sizes, like.at)
    return _filled(
        ctx, sizes, order_argument(ctx, order, like), as_dtype(dtype, like.dtype), fill_value
    )


def _constant(fill: int | None) -> Callable[..., Tensor]:
    def function(ctx: Context, shape: Any, dtype: Any = None, order: Any = "C") -> Tensor:
        return full(ctx, shape, fill, as_dtype(dtype, FLOAT64), order)

    return function


def _constant_like(fill: int | None) -> Callable[..., Tensor]:
    return lambda ctx, a, *args, **options: full_like(ctx, a, fill, *args, **options)


def _ndarray(ctx: Context, shape: Any, dtype: Any = None, *, order: Any = None) -> Tensor:
    return _constant(None)(ctx, shape, dtype, order or "C")


# Converting


def _has_order(ctx: Context, a: Tensor, order: Any) -> bool:
    if order == "A":
        return views.is_contiguous(ctx, a) or views.is_contiguous(ctx, a, "F")
    return order in ("K", None) or views.is_contiguous(ctx, a, order)


def array(
    ctx: Context,
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: Any = False,
    ndmin: Any = 0,
) -> Tensor:
    wanted, copies = dtype and as_dtype(dtype), fixed(ctx, copy, "`copy`")
    one_of(order, "order", ("K", "C", "F", "A", None))
    is_array = isinstance(object, Tensor)
    is_suitable = is_array and (wanted is None or wanted == object.dtype)
    if not copies and is_suitable and _has_order(ctx, object, None if order == "A" else order):
        result = object
    elif copies is False:
        raise WouldRaise("a copy cannot be avoided")
    elif isinstance(object, (list, tuple)) and order != "F":
        result = literal(ctx, object, wanted)
    elif is_array and object.ndim and order in ("K", None):
        result = elementwise(ctx, lambda a: lazy(ctx, a, wanted), [object])
    else:
        source = lazy(ctx, object, wanted)
        result = materialise(ctx, source, order_argument(ctx, order, source))
    missing = fixed_int(ctx, ndmin, "`ndmin`") - result.ndim
    return (
        views.with_axes(result, [*[None] * missing, *range(result.ndim)]) if missing > 0 else result
    )


def asarray(ctx: Context, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(ctx, a, dtype, copy=copy, order=order)


def _contiguous(order: str) -> Callable[..., Tensor]:
    return lambda ctx, a, dtype=None: array(ctx, a, dtype, copy=None, order=order, ndmin=1)


def astype(
    ctx: Context,
    a: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: Any = True,
    copy: Any = True,
) -> Any:
    source, wanted = lazy(ctx, a), as_dtype(dtype)
    if not np.can_cast(source.dtype, wanted, one_of(casting, "casting", CASTINGS)):
        raise WouldRaise(f"{source.dtype} cannot be cast to {wanted} by the rule {casting!r}")
    if is_number(a):
        return finish(ctx, source.astype(wanted))
    must_copy = flag(ctx, copy, "copy") or not _has_order(ctx, a, order)
    return array(ctx, a, wanted, copy=must_copy or None, order=order)


def _scalar_type(dtype: np.dtype, ctx: Context, value: Any = 0, /) -> Any:
    """`np.float32(x)` and its like, which also convert arrays."""
    if isinstance(value, Tensor) and value.ndim:
        return asarray(ctx, value, dtype)
    return finish(ctx, lazy(ctx, value, dtype))


# Ranges


def arange(
    ctx: Context, start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None
) -> Any:
    bounds = (0, start, step) if stop is None else (start, stop, step)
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


FUNCTIONS: Functions = {
    **{kind: partial(_scalar_type, dtype) for kind, dtype in NUMBERS.items() if kind is dtype.type},
    np.zeros: _constant(0),
    np.ones: _constant(1),
    np.empty: _constant(None),
    np.ndarray: _ndarray,
    np.full: full,
    np.zeros_like: _constant_like(0),
    np.ones_like: _constant_like(1),
    np.empty_like: _constant_like(None),
    np.full_like: full_like,
    np.array: array,
    np.asarray: asarray,
    np.asanyarray: asarray,
    np.ascontiguousarray: _contiguous("C"),
    np.asfortranarray: _contiguous("F"),
    np.copy: lambda ctx, a, order="K": array(ctx, a, order=order),
    np.astype: lambda ctx, x, dtype, /, *, copy=True: astype(ctx, x, dtype, copy=copy),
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
}
