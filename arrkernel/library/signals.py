"""Functions of samples along an axis: differences, convolution, searching and interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, FLOAT64, INT64, ONE, TRUE, ZERO, Atom, Term
from arrkernel.library import indexing, views
from arrkernel.library.arguments import (
    MISSING,
    axes_of,
    axis_of,
    fixed_int,
    flag,
    one_of,
    supported,
    unwrap,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Element, cast, is_nan, known, on_parts, select
from arrkernel.library.folds import Monoid
from arrkernel.library.joining import concatenate
from arrkernel.library.lazy import (
    Lazy,
    broadcast_to,
    finish,
    lazy,
    materialise,
    require_same_shape,
    tensor,
    zipped,
)
from arrkernel.library.memory import Indices, replaced
from arrkernel.library.numbers import convert, element_of
from arrkernel.library.products import contract, term
from arrkernel.library.real_formulas import floor_divmod
from arrkernel.library.reductions import accumulate, all_, total
from arrkernel.library.statistics import inexact, mean
from arrkernel.library.ufuncs import apply, call_ufunc, promoted
from arrkernel.library.values import Tensor, is_number, real_dtype

_LONGEST_MASKED_KERNEL = 128
_CELLS_A_KNOT, _USES_A_CELL = 16, 8


def _neighbours(ctx: Context, a: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Each element but the first, and each but the last."""
    count = ctx.b.op("max", a.shape[axis] - 1, 0)
    return views.narrow(a, axis, ONE, count), views.narrow(a, axis, ZERO, count)


def diff(
    ctx: Context, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = MISSING, append: Any = MISSING
) -> Any:
    if (times := fixed_int(ctx, n, "the order of a difference")) == 0:
        return a
    if not 0 < times <= 64:
        raise CompileError("np.diff compiles for orders from 0 to 64")
    a = tensor(ctx, a)
    axis = axis_of(ctx, axis, a.ndim)
    pieces = [lazy(ctx, piece) for piece in (prepend, a, append) if piece is not MISSING]
    if len(pieces) > 1:
        edge = tuple(replaced(a.shape, [axis], [ONE]))
        sized = [piece if piece.ndim else broadcast_to(ctx, piece, edge) for piece in pieces]
        a = concatenate(ctx, sized, axis)
    for _ in range(times):
        a = call_ufunc(
            np.not_equal if a.dtype == BOOL else np.subtract, ctx, *_neighbours(ctx, a, axis)
        )
    return a


def trapezoid(ctx: Context, y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = tensor(ctx, y)
    along = axis_of(ctx, axis, y.ndim)
    if x is not None:
        x = tensor(ctx, x)
        dx = diff(ctx, x, axis=0 if x.ndim == 1 else axis)
        if x.ndim == 1:
            dx = views.with_axes(dx, [0 if k == along else None for k in range(y.ndim)])
    areas = apply(ctx, np.multiply, dx, apply(ctx, np.add, *_neighbours(ctx, y, along)))
    return total(ctx, apply(ctx, np.divide, areas, 2.0), axis)


def _three_point_weights(left: Term, right: Term, is_first: Term, is_last: Term) -> list[Term]:
    """Of the parabola through unevenly spaced samples: its slope at the first, middle or last."""
    both = left + right
    first = -(2 * left + right) / (left * both), both / (left * right), -left / (right * both)
    middle = -right / (left * both), (right - left) / (left * right), left / (right * both)
    last = right / (left * both), -both / (left * right), (2 * right + left) / (right * both)
    return [is_first.select(a, is_last.select(c, b)) for a, b, c in zip(first, middle, last)]


def _gradient_along(ctx: Context, f: Lazy, axis: int, spacing: Any, edge_order: int) -> Tensor:
    """With NumPy's very roundings."""
    b, size, spacing = ctx.b, f.shape[axis], unwrap(ctx, spacing)
    ctx.require(b.op("lt", edge_order, size), "an axis is too short for a gradient")
    if lazy(ctx, spacing).dtype.kind in "bc":
        raise CompileError("np.gradient compiles for real spacings")
    if is_number(spacing):
        is_even, dtype = Term(b, TRUE), promoted(ctx, f, spacing)[0].dtype
        gap = lambda k: convert(ctx, spacing, real_dtype(dtype))
    else:
        x = inexact(lazy(ctx, spacing))
        require_same_shape(ctx, x.shape, (size,), "the coordinates do not match their axis")
        gap = lambda k: x.at([k + 1]) - x.at([k])
        are_alike = Lazy(BOOL, (size - 1,), lambda at: gap(at[0]).eq(gap(ZERO)))
        is_even, dtype = element_of(ctx, all_(ctx, are_alike)), np.result_type(f.dtype, x.dtype)

    def at(indices: Indices) -> Element:
        k = Term(b, indices[axis])
        is_first, is_last = k.eq(0), k.eq(size - 1)
        is_end, value = is_first | is_last, lambda j: f.at(replaced(indices, [axis], [j.atom]))
        before, after = (k - 1).op("max", 0), (k + 1).op("min", size - 1)
        step = gap(k.op("min", size - 2).atom)
        run = is_end.select(step, 2 * step).cast(real_dtype(dtype))
        plain = cast(value(after) - value(before), dtype) / run
        if edge_order == 1 and known(is_even):
            return plain
        middle = k.op("min", size - 2).op("max", 1) if edge_order == 2 else k
        if edge_order == 2:
            before, after = middle - 1, middle + 1
        gaps = gap(before.atom), gap(middle.op("min", size - 2).atom)
        uneven = _three_point_weights(*gaps, is_first, is_last)
        even = [
            is_first.select(step.like(p), q) / step for p, q in ((-1.5, 0.5), (2, -2), (-0.5, 1.5))
        ]
        low, mid, high = (
            cast(value(j), dtype) * is_even.select(one, other).cast(real_dtype(dtype))
            for j, one, other in zip((before, middle, after), even, uneven)
        )
        is_plain = is_even & ~is_end if edge_order == 2 else is_even | is_end
        return select(is_plain, plain, low + mid + high)

    return materialise(ctx, Lazy(dtype, f.shape, at, f.layouts).astype(f.dtype))


def gradient(ctx: Context, f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    if lazy(ctx, f).dtype == BOOL:
        raise WouldRaise("booleans have no gradient")
    values = inexact(lazy(ctx, f))
    axes, spacings = axes_of(ctx, axis, values.ndim), list(varargs or [1.0])
    if len(spacings) == 1 and not lazy(ctx, spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise WouldRaise("np.gradient needs one spacing, or one for each axis")
    order = one_of(fixed_int(ctx, edge_order, "`edge_order`"), "edge_order", (1, 2))
    results = [_gradient_along(ctx, values, *pair, order) for pair in zip(axes, spacings)]
    return results[0] if len(results) == 1 else tuple(results)


def _vector(ctx: Context, a: Any) -> Lazy:
    vector = lazy(ctx, a)
    if vector.ndim != 1:
        raise WouldRaise("an array must have one axis")
    ctx.require(ctx.b.op("lt", 0, vector.size), "an array must not be empty")
    return vector


def _convolution(ctx: Context, a: Lazy, v: Lazy, mode: Any, leans_right: bool = False) -> Tensor:
    """A short kernel is folded whole and masked, so that all results do the same work. A long one
    is folded only where it overlaps the signal."""
    b, dtype = ctx.b, supported(np.result_type(a.dtype, v.dtype))
    is_in_order = ctx.decide(
        b.op("le", v.size, a.size),
        "a kernel is the shorter",
        v.size.estimate() <= a.size.estimate(),
    )
    signal, kernel = (x.astype(dtype) for x in ((a, v) if is_in_order else (v, a)))
    n, m = signal.size, kernel.size
    centre = b.op("quot", m - int(is_in_order or not leans_right), 2)
    spans = {"full": (ZERO, n + m - 1), "same": (centre, n), "valid": (m - 1, n - m + 1)}
    skipped, count = spans[one_of(mode, "mode", spans)]
    monoid = Monoid.of_ufunc(ctx, np.add, dtype)

    is_masked = mode != "valid" and m.estimate() <= _LONGEST_MASKED_KERNEL

    def at(outer: Indices) -> Element:
        origin = outer[0] + skipped - (m - 1)  # Where the kernel's window starts in the signal.
        first: Atom = ZERO
        last = m
        if mode != "valid" and not is_masked:
            first, last = b.op("max", -origin, 0), b.op("min", n - origin, m)

        def product(inner: Indices) -> list[Atom]:
            k = Term(b, origin + first + inner[0])
            inside = k.op("max", 0).op("min", n - 1) if is_masked else k
            value = term(signal.at([inside.atom]), kernel.at([m - 1 - first - inner[0]]))
            return monoid.parts([value], (k >= 0) & (k < n) if is_masked else None)

        return monoid.elements(monoid.fold([b.op("max", last - first, 0)], product))[0]

    return materialise(ctx, Lazy(dtype, (count,), at))


def convolve(ctx: Context, a: Any, v: Any, mode: Any = "full") -> Tensor:
    signal, kernel = (_vector(ctx, views.at_least(1)(ctx, x)) for x in (a, v))
    return _convolution(ctx, signal, kernel, mode)


def correlate(ctx: Context, a: Any, v: Any, mode: Any = "valid") -> Tensor:
    kernel = _vector(ctx, v)
    mirrored = kernel.gathered(kernel.shape, lambda at: [kernel.size - 1 - at[0]])
    mirrored = apply(ctx, np.conjugate, mirrored) if kernel.dtype.kind == "c" else mirrored
    return _convolution(ctx, _vector(ctx, a), mirrored, mode, leans_right=True)


def count_leading(ctx: Context, table: Lazy, holds: Callable[[Element], Term]) -> Term:
    """For how many of a vector's first elements a test holds, if it fails for all the rest.
    A binary search whose number of steps depends only on the length, so that lanes stay in step."""
    b, size = ctx.b, Term(ctx.b, table.size)
    steps = max(min(table.size.interval[1], 2**62), 0).bit_length()
    if steps > 8 + table.size.estimate().bit_length():
        bits = size.op("max", 1).cast(FLOAT64).bitcast(INT64)
        trips = ((bits >> 52) - 1022).op("max", 0).op("min", 62) * (size > 0).cast(INT64)
    else:
        trips = (size > 0).cast(INT64) * steps

    def halve(trip: Atom, found: Atom) -> list[Atom]:
        candidate = size.like(found) + (size.like(1) << (trips - 1 - trip))
        probe = (candidate.op("min", size) - 1).op("max", 0)
        return [((candidate <= size) & holds(table.at([probe.atom]))).select(candidate, found).atom]

    return size.like(b.loop(trips.atom, [ZERO], halve)[0]).op("max", 0).op("min", size)


def _sorts_before(x: Term, y: Term) -> Term:
    return (x < y) | is_nan(y) & ~is_nan(x)


def _ranks(ctx: Context, a: Any, v: Any, is_right: bool, descends: Term | None = None) -> Lazy:
    table, values = lazy(ctx, a), lazy(ctx, v)
    dtype = np.result_type(table.dtype, values.dtype)
    if table.ndim != 1 or dtype.kind == "c":
        raise CompileError("searching compiles in a vector of real numbers")

    def rank(x: Term) -> Term:
        def holds(entry: Term) -> Term:
            is_before = ~_sorts_before(x, entry) if is_right else _sorts_before(entry, x)
            return is_before if descends is None else is_before ^ descends

        return count_leading(ctx, table.astype(dtype), holds)

    return Lazy(INT64, values.shape, values.astype(dtype).map(rank).at)


def searchsorted(ctx: Context, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    if sorter is not None:
        order = indexing.integer_array(ctx, sorter)
        require_same_shape(ctx, order.shape, lazy(ctx, a).shape, "`sorter` has another shape")
        with ctx.b.sweep(order.shape) as sweep:
            ctx.require((order.at(sweep.indices) >= 0).atom, "`sorter` has a negative index")
        a = indexing.take(ctx, a, sorter)
    return finish(ctx, _ranks(ctx, a, v, one_of(side, "side", ("left", "right")) == "right"))


def require_sorted(ctx: Context, edges: Lazy, descends: Term | None = None) -> None:
    with ctx.b.sweep([ctx.b.op("max", edges.size - 1, 0)]) as sweep:
        low, high = edges.at(sweep.indices), edges.at([sweep.indices[0] + 1])
        in_order = low <= high if descends is None else descends.select(high <= low, low <= high)
        ctx.require(in_order.atom, "the bins are not in order")


def digitize(ctx: Context, x: Any, bins: Any, right: Any = False) -> Any:
    edges = _vector(ctx, bins)
    descends = edges.at([edges.size - 1]) < edges.at([ZERO])
    require_sorted(ctx, edges, descends)
    return finish(ctx, _ranks(ctx, edges, x, not flag(ctx, right, "right"), descends))


def _hunches(ctx: Context, knots: Lazy, uses: Atom) -> Callable[[Term], Term]:
    """A quick guess at the interval that a number is in: where it would be if the knots were evenly
    spaced. For many uses, a table over a finer even grid corrects that."""
    b, last = ctx.b, Term(ctx.b, knots.size - 1)
    low, high = knots.at([ZERO]), knots.at([last.atom])
    within = lambda at, count: at.op("min", count - 1).op("max", 0)

    def cell_of(x: Term, cells: Term) -> Term:
        along = (x - low) * (cells.cast(FLOAT64) / (high - low))
        return within((along > 0).select(along, 0).op("min", 2.0**62).cast(INT64), cells)

    cells = Term(b, knots.size * _CELLS_A_KNOT)
    if uses.estimate() < _USES_A_CELL * cells.atom.estimate():
        return lambda x: cell_of(x, last)

    def interval_at(at: Indices) -> Term:
        edge = low + Term(b, at[0]).cast(FLOAT64) * ((high - low) / cells.cast(FLOAT64))
        return count_leading(ctx, knots, lambda knot: knot <= edge) - 1

    table = lazy(ctx, materialise(ctx, Lazy(INT64, (cells.atom,), interval_at)))

    def hunch(x: Term) -> Term:
        first = within(table.at([cell_of(x, cells).atom]), last)
        is_past = knots.at([(first + 1).op("min", last).atom]) <= x
        return within(first + is_past.cast(INT64), last)

    return hunch


def _knots_around(ctx: Context, knots: Lazy, x: Term, hunch: Term) -> list[Term]:
    """How many knots are up to `x`, and the ones on either side of it."""
    last = Term(ctx.b, knots.size - 1)
    low, high = knots.at([ZERO]), knots.at([last.atom])
    left, right = knots.at([hunch.atom]), knots.at([(hunch + 1).op("min", last).atom])
    is_found = (left <= x) & (x < right) | (x < low) | (x >= high)

    def found() -> list[Atom]:
        passed = (x < low).select(0, (x >= high).select(last + 1, hunch + 1))
        return [passed.atom, (x >= high).select(high, left).atom, right.atom]

    def search() -> list[Atom]:
        passed = count_leading(ctx, knots, lambda knot: knot <= x)
        return [passed.atom, *(knots.at(end).atom for end in _ends(passed, last))]

    return [*map(last.like, ctx.b.branch(is_found.atom, found, search))]


def _ends(passed: Term, last: Term | Atom) -> list[Indices]:
    return [
        [(passed - 1).op("max", 0).op("min", last).atom],
        [passed.op("max", 0).op("min", last).atom],
    ]


def interp(ctx: Context, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    knots, values = _vector(ctx, xp).astype(FLOAT64), _vector(ctx, fp)
    values = values.astype(np.result_type(values.dtype, FLOAT64))
    require_same_shape(ctx, knots.shape, values.shape, "`xp` and `fp` differ in length")
    last = knots.size - 1
    below, above = (
        values.at([end]) if given is None else convert(ctx, unwrap(ctx, given), values.dtype)
        for given, end in ((left, ZERO), (right, last))
    )

    def formula(at: Term) -> Element:
        passed, x0, x1 = _knots_around(ctx, knots, at, hunch(at))
        y0, y1 = map(values.at, _ends(passed, last))
        slope = (y1 - y0) / (x1 - x0)
        line = slope * (at - x0) + y0
        line = select(is_nan(line), slope * (at - x1) + y1, line)  # Beside an infinite value.
        line = select(at.eq(x0) | is_nan(line) & y0.eq(y1), y0, line)
        inside = select(passed.eq(0), below, select((passed > last) & (at > x0), above, line))
        of_nan = select(Term(ctx.b, last).eq(0), y0, y0.like(0) + at)
        return select(is_nan(at), of_nan, inside)

    points = lazy(ctx, x, FLOAT64)
    hunch = _hunches(ctx, knots, ZERO if ctx.differentiating else points.size)
    return finish(ctx, Lazy(values.dtype, points.shape, points.map(formula).at))


def cov(
    ctx: Context, m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None
) -> Tensor:
    rows = []
    for data in (m,) if y is None else (m, y):
        matrix = views.at_least(2)(ctx, data)
        if matrix.ndim > 2:
            raise WouldRaise("np.cov needs vectors or matrices")
        is_by_rows = flag(ctx, rowvar, "rowvar") or lazy(ctx, data).ndim < 2
        rows.append(matrix if is_by_rows else views.transpose(ctx, matrix))
    samples = lazy(ctx, rows[0] if y is None else concatenate(ctx, rows))
    samples = samples.astype(np.result_type(samples.dtype, FLOAT64))
    centred = call_ufunc(np.subtract, ctx, samples, mean(ctx, samples, 1, keepdims=True))
    lost = convert(ctx, int(not flag(ctx, bias, "bias")) if ddof is None else ddof, FLOAT64)
    scale = 1 / (Term(ctx.b, samples.shape[1]).cast(FLOAT64) - lost).op("max", 0)
    operands = [(lazy(ctx, centred), "ik"), (apply(ctx, np.conjugate, centred), "jk")]
    return views.squeeze(ctx, contract(ctx, operands, "ij").map(lambda x: x * scale))


def corrcoef(ctx: Context, x: Any, y: Any = None, rowvar: Any = True) -> Any:
    covariance = cov(ctx, x, y, rowvar)
    if not covariance.ndim:
        return call_ufunc(np.divide, ctx, covariance, covariance)
    spread = apply(ctx, np.sqrt, views.part_of(ctx, views.diagonal(ctx, covariance), 0))
    limited = on_parts(lambda part: part.op("max", -1).op("min", 1))
    formula = lambda c, row, column: limited(c / row / column)
    operands = lazy(ctx, covariance), spread.with_axes([0, None]), spread
    return finish(ctx, zipped(ctx, formula, covariance.dtype, *operands))


def unwrap_phase(ctx: Context, p: Any, *, axis: Any = -1, period: Any = 2 * math.pi) -> Tensor:
    angles = lazy(ctx, p)
    if angles.dtype.kind != "f" or not is_number(period):
        raise CompileError("np.unwrap compiles for floats")
    along, turn = axis_of(ctx, axis, angles.ndim), convert(ctx, period, angles.dtype)

    def correction(at: Indices) -> Term:
        before = replaced(at, [along], [ctx.b.op("max", at[along] - 1, 0)])
        jump, half = angles.at(at) - angles.at(before), turn * 0.5
        least = floor_divmod(jump + half, turn)[1] - half
        least = (least.eq(-half) & (jump > 0)).select(half, least)
        return ((abs(jump) < half) | Term(ctx.b, at[along]).eq(0)).select(0, least - jump)

    corrections = Lazy(angles.dtype, angles.shape, correction, angles.layouts)
    return call_ufunc(np.add, ctx, angles, accumulate(np.add, ctx, corrections, along))


FUNCTIONS: Functions = {
    np.diff: diff,
    np.gradient: gradient,
    np.trapezoid: trapezoid,
    np.convolve: convolve,
    np.correlate: correlate,
    np.searchsorted: searchsorted,
    np.digitize: digitize,
    np.interp: interp,
    np.cov: cov,
    np.corrcoef: corrcoef,
    np.unwrap: unwrap_phase,
}
