"""Combining elements by index: `bincount`, histograms, `ufunc.at` and `ufunc.reduceat`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import FLOAT64, INT64, ONE, ZERO, Atom, Const, Term
from arrkernel.library import indexing, reductions, selection
from arrkernel.library.arguments import axis_of, flag, size_of, unwrap
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Element, cast, is_finite, select
from arrkernel.library.folds import ASSOCIATIVE, Elements, Monoid
from arrkernel.library.grids import evenly_spaced, on_axis
from arrkernel.library.lazy import (
    Lazy,
    finish,
    lazy,
    materialise,
    require_same_shape,
    tensor,
    uniform,
)
from arrkernel.library.memory import Indices, allocate, load, places, points, replaced, store
from arrkernel.library.numbers import convert, number
from arrkernel.library.signals import count_leading, diff, require_sorted
from arrkernel.library.ufuncs import apply, formula_of, loop_dtypes, promoted
from arrkernel.library.values import Tensor, is_number, real_dtype, type_of


def combine_into(
    ctx: Context, targets: Sequence[Tensor], at: Indices, monoid: Monoid, values: Elements
) -> None:
    """Combine values into one element of each target, by an operator that commutes."""
    slots = [(t.buffer.array, place) for t in targets for place in places(ctx.b, t, at)]

    def accumulate(operator: ir.Operator, own: Sequence[Any], parts: Sequence[Atom]) -> list[Atom]:
        ctx.b.accumulate([array for array, _ in own], own[0][1], operator, parts)
        return []

    monoid.each(accumulate, slots, monoid.parts(values))


def _zeros(ctx: Context, dtype: np.dtype, shape: Sequence[Atom]) -> Tensor:
    return allocate(ctx.b, dtype, shape, fill=Const(0, real_dtype(dtype)))


def _unmasked(ctx: Context, arrays: Sequence[Any]) -> tuple[list[Lazy], Lazy]:
    """Arrays of one shape, and which of their elements count. Selections are not compacted."""
    together = selection.spread_together(ctx, arrays)
    if together and all(selection.spread(ctx, array) for array in arrays):
        return together[1], selection.flags_over(ctx, together[0].flags, together[1][0].ndim)
    sources = [lazy(ctx, array) for array in arrays]
    return sources, uniform(Term(ctx.b, ir.TRUE), sources[0].shape)


def bincount(ctx: Context, x: Any, /, weights: Any = None, minlength: Any = 0) -> Tensor:
    b, given = ctx.b, [x] if weights is None else [x, weights]
    if any(lazy(ctx, array).ndim != 1 for array in given):
        raise WouldRaise("bincount needs vectors")
    (keys, *weighed), counts = _unmasked(ctx, given)
    values = weighed[0] if weighed else uniform(Term(b, ONE), keys.shape)
    if keys.dtype.kind not in "biu" or values.dtype.kind == "c":
        raise WouldRaise("bincount needs integers, and real weights")
    require_same_shape(ctx, keys.shape, values.shape, "the weights are not as long as the keys")
    keys, values = keys.astype(INT64), values.astype(FLOAT64 if weighed else INT64)
    size = size_of(ctx, minlength)
    guess = ctx.guess("every key is below minlength") if size != 0 else None
    if guess is None:
        largest = reductions.largest(ctx, keys, initial=-1, where=counts)
        top = convert(ctx, largest, INT64)
        ctx.require((top < 2**40).atom, "bincount has a key that is too large")
        size = (top.op("min", 2**40) + 1).op("max", size).atom
    result, monoid = _zeros(ctx, values.dtype, [size]), Monoid.sums(ctx, values.dtype)

    def add(at: Indices) -> None:
        key = keys.at(at)
        ctx.require((key >= 0).atom, "bincount has a negative key")
        if guess:
            ctx.require((key < size).atom, "a key is not below minlength", guess)
        combine_into(ctx, [result], [key.atom], monoid, [values.at(at)])

    with points(b, keys.shape) as at:
        b.branch(counts.at(at).atom, lambda: add(at))
    return result


# Histograms

Binner = Callable[[Element], tuple[Term, Term]]  # Whether a value has a bin, and which.


def _outer_edges(ctx: Context, a: Any, bounds: Any, is_weak: bool) -> list[Any]:
    if bounds is None:
        bounds = reductions.smallest(ctx, a), reductions.largest(ctx, a)
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise CompileError("a histogram's `range` must be a pair")
    bounds = [unwrap(ctx, bound) for bound in bounds]
    low, high, _ = (bound.at(()) for bound in promoted(ctx, *bounds, 0.0))
    ctx.require((is_finite(low) & is_finite(high) & (low <= high)).atom, "a bad histogram range")
    margin = low.eq(high).select(low.like(0.5), 0)
    is_weak &= all(type_of(bound) in (int, float) for bound in bounds)
    return [number(end, float if is_weak else None) for end in (low - margin, high + margin)]


def _even_bins(
    ctx: Context, a: Any, bins: Any, bounds: Any, is_weak: bool
) -> tuple[Tensor, Binner]:
    """A guess by arithmetic, which the edges then correct, as in NumPy."""
    count, ends = size_of(ctx, bins), _outer_edges(ctx, a, bounds, is_weak)
    ctx.require(ctx.b.op("lt", 0, count), "a histogram has no bins")
    dtype = promoted(ctx, *ends, a, 0.0)[0].dtype
    edges = evenly_spaced(ctx, ends[0], ends[1], count + 1, endpoint=True)[0]
    edges = edges.astype(dtype if is_weak else edges.dtype)
    with ctx.b.sweep([count]) as sweep:
        is_wide = edges.at(sweep.indices) < edges.at([sweep.indices[0] + 1])
        ctx.require(is_wide.atom, "a histogram's bins are too narrow")
    low, high = (convert(ctx, end, dtype) for end in ends)
    scale = Term(ctx.b, count).cast(dtype) / (high - low)

    def binner(value: Element) -> tuple[Term, Term]:
        x = value.cast(dtype)
        is_inside = (x >= low) & (x <= high)
        k = is_inside.select((x - low) * scale, 0).cast(INT64).op("min", count - 1)
        k -= (x < edges.at([k.atom]).cast(dtype)).cast(INT64)
        k += (x >= edges.at([(k + 1).atom]).cast(dtype)).cast(INT64)
        return is_inside, k.op("max", 0).op("min", count - 1)

    return materialise(ctx, edges), binner


def _bins(
    ctx: Context, a: Any, bins: Any, bounds: Any, is_weak: bool = True
) -> tuple[Tensor, Binner]:
    if lazy(ctx, a).dtype.kind not in "iuf" or isinstance(bins, str):
        raise CompileError("a histogram compiles for real numbers, with a count of bins or edges")
    if is_number(bins):
        return _even_bins(ctx, a, bins, bounds, is_weak)
    edges = tensor(ctx, bins)
    if edges.dtype.kind == "c":
        raise CompileError("a histogram compiles for real edges")
    if edges.ndim != 1:
        raise WouldRaise("a histogram's edges must be a vector")
    table = lazy(ctx, edges, np.result_type(edges.dtype, lazy(ctx, a).dtype))
    ctx.require(ctx.b.op("lt", 1, edges.size), "a histogram has no bins")
    require_sorted(ctx, table)

    def binner(value: Element) -> tuple[Term, Term]:
        x = value.cast(table.dtype)
        passed = count_leading(ctx, table, lambda edge: edge <= x)
        is_inside = (passed > 0) & (x <= table.at([edges.size - 1]))
        return is_inside, (passed - 1).op("max", 0).op("min", edges.size - 2)

    return edges, binner


def _count(
    ctx: Context, samples: Sequence[Any], axes: Sequence[tuple[Tensor, Binner]], weights: Any
) -> Tensor:
    sources, counts = _unmasked(ctx, [*samples, *[weights] * (weights is not None)])
    for source in sources[1:]:
        require_same_shape(ctx, source.shape, sources[0].shape, "the samples differ in shape")
    values = uniform(Term(ctx.b, ONE), sources[0].shape) if weights is None else sources[-1]
    wide = np.result_type(values.dtype, FLOAT64 if values.dtype.kind in "fc" else values.dtype)
    if wide.kind == "b":
        raise CompileError("a histogram does not compile with boolean weights")
    result = _zeros(ctx, wide, [edges.size - 1 for edges, _ in axes])
    with points(ctx.b, sources[0].shape, sources[0].order) as at:
        found = [binner(source.at(at)) for source, (_, binner) in zip(sources, axes)]
        is_inside = ctx.all_of([counts.at(at).atom, *[has_bin.atom for has_bin, _ in found]])
        place = [k.atom for _, k in found]
        weight = [cast(values.at(at), wide)]
        add = lambda: combine_into(ctx, [result], place, Monoid.sums(ctx, wide), weight)
        ctx.b.branch(is_inside, add)
    return result if wide == values.dtype else materialise(ctx, lazy(ctx, result, values.dtype))


def _density(ctx: Context, counts: Tensor, all_edges: Sequence[Tensor]) -> Tensor:
    values = lazy(ctx, counts)
    for axis, edges in enumerate(all_edges):
        widths = on_axis(lazy(ctx, diff(ctx, edges), FLOAT64), axis, counts.ndim)
        values = apply(ctx, np.divide, values, widths)
    return finish(ctx, apply(ctx, np.divide, values, reductions.total(ctx, counts)))


def histogram(
    ctx: Context,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Tensor, Tensor]:
    a = tensor(ctx, a)
    edges, binner = _bins(ctx, a, bins, range)
    counts = _count(ctx, [a], [(edges, binner)], weights)
    return _density(ctx, counts, [edges]) if flag(ctx, density, "density") else counts, edges


def histogram2d(
    ctx: Context,
    x: Any,
    y: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> tuple[Tensor, ...]:
    samples = [tensor(ctx, sample) for sample in (x, y)]
    if {(sample.ndim, sample.dtype) for sample in samples} != {(1, samples[0].dtype)}:
        samples = [tensor(ctx, sample) for sample in promoted(ctx, *samples)]
    if samples[0].ndim != 1 or (isinstance(bins, Tensor) and bins.shape == (2,)):
        raise CompileError("histogram2d compiles for two vectors, with `bins` as a tuple")
    if not isinstance(range, (tuple, list, type(None))) or len(range or "xy") != 2:
        raise CompileError("histogram2d's `range` must be a pair of pairs")
    each = bins if isinstance(bins, (tuple, list)) and len(bins) == 2 else (bins, bins)
    axes = [_bins(ctx, *axis, is_weak=False) for axis in zip(samples, each, range or (None, None))]
    counts = _count(ctx, samples, axes, weights and lazy(ctx, weights, FLOAT64))
    edges = [one for one, _ in axes]
    if flag(ctx, density, "density"):
        return _density(ctx, counts, edges), *edges
    return materialise(ctx, lazy(ctx, counts, FLOAT64)), *edges


# The methods of ufuncs

_MODULAR = (np.add, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor)


def _parallel_monoid(
    ctx: Context, ufunc: np.ufunc, loop: np.dtype, target: np.dtype
) -> Monoid | None:
    """Rounding or wrapping each operand first, rather than each partial result, changes little."""
    only_rounds = loop.kind == target.kind and loop.kind in "fc"
    only_wraps = ufunc in _MODULAR and {loop.kind, target.kind} <= {"i", "u"}
    if ufunc not in ASSOCIATIVE or not (loop == target or only_rounds or only_wraps):
        return None
    monoid = Monoid.of_ufunc(ctx, ufunc, target)
    return monoid if all(len(operator.neutral) == 1 for operator in monoid.operators) else None


def at(ufunc: np.ufunc, ctx: Context, a: Any, indices: Any, b: Any = None, /) -> None:
    if not isinstance(a, Tensor) or ufunc.nout != 1 or (b is None) != (ufunc.nin == 1):
        raise WouldRaise("ufunc.at needs an array, indices, and a value for a second operand")
    key, source = indexing.subscript(ctx, a, indices), lazy(ctx, 0 if b is None else b)
    dtypes = loop_dtypes(ufunc, (*(a.dtype, source.dtype)[: ufunc.nin], None))
    if ufunc is np.subtract:
        ufunc, source = np.add, source.astype(dtypes[1]).map(lambda x: -x)
    if monoid := _parallel_monoid(ctx, ufunc, dtypes[0], a.dtype):
        write = lambda place, value: combine_into(ctx, [key.view], place, monoid, [value])
        return indexing.scatter(ctx, key, source.astype(a.dtype), write)

    def update(place: Indices, value: Element) -> None:
        operands = [*map(cast, (load(ctx.b, key.view, place), value), dtypes[:-1])]
        store(ctx.b, key.view, place, cast(formula_of(ctx, ufunc, dtypes[0])(*operands), a.dtype))

    return indexing.scatter(ctx, key, source, update, in_order=True)


def reduceat(
    ufunc: np.ufunc, ctx: Context, array: Any, indices: Any, axis: Any = 0, dtype: Any = None
) -> Tensor:
    if ufunc not in ASSOCIATIVE:
        raise CompileError(f"np.{ufunc.__name__}.reduceat does not compile: it is not associative")
    b, values = ctx.b, reductions.in_loop_dtype(ufunc, lazy(ctx, array), dtype)
    starts, axis = (
        indexing.integer_array(ctx, indices).astype(INT64),
        axis_of(ctx, axis, values.ndim),
    )
    if starts.ndim != 1:
        raise WouldRaise("reduceat needs a vector of indices")
    size, count, monoid = values.shape[axis], starts.size, Monoid.of_ufunc(ctx, ufunc, values.dtype)
    is_innermost = all(inner == 1 for inner in values.shape[axis + 1 :])
    tiles = ctx.guess("the segments lie end to end, from the start") if is_innermost else None
    are_full = ctx.guess("no segment is empty")
    result = allocate(b, values.dtype, replaced(values.shape, [axis], [count]))

    def bounds(row: Atom) -> tuple[Term, Term]:
        start, following = starts.at([row]), starts.at([b.op("min", row + 1, count - 1)])
        is_last = Term(b, row).eq(count - 1)
        end = is_last.select(size, following)
        ctx.require(
            ((start >= 0) & (start < size) & (end <= size)).atom, "an index is out of bounds"
        )
        if tiles:
            is_in_line = (start <= end) & (Term(b, row).ne(0) | start.eq(0))
            ctx.require(is_in_line.atom, "the segments do not lie end to end", tiles)
        if are_full:
            ctx.require((start < end).atom, "a segment is empty", are_full)
        return start, end

    with points(b, values.shape[:axis]) as before, b.sweep([count]) as rows:
        start, end = bounds(rows.indices[0])
        with points(b, values.shape[axis + 1 :]) as after:
            item = lambda k: values.at([*before, start.atom + k, *after])
            length = b.op("max", end.atom - start.atom, 0)
            segment = ir.Segment(start.atom, size) if tiles else None
            parts = monoid.fold([length], lambda k: monoid.parts([item(k[0])]), segment)
            (value,) = monoid.elements(parts)
            value = value if are_full else select(start < end, value, item(ZERO))
            store(b, result, [*before, *rows.indices, *after], value)
    return result


FUNCTIONS: Functions = {np.bincount: bincount, np.histogram: histogram, np.histogram2d: histogram2d}
