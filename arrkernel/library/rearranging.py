"""Rolling, repeating and padding, where each element of the result says where it comes from."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import INT64, ONE, Atom, Term
from arrkernel.library import indexing, reductions, views
from arrkernel.library.arguments import (
    axes_of,
    axis_of,
    fixed_int,
    integers,
    non_negative,
    one_of,
    several,
    shape_of,
    size_of,
    to_index,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.creation import full
from arrkernel.library.elements import Element, constant, known, select
from arrkernel.library.grids import banded
from arrkernel.library.lazy import (
    Lazy,
    assign,
    broadcast_to,
    counting,
    lazy,
    materialise,
    require_same_shape,
    tensor,
    zipped,
)
from arrkernel.library.memory import Indices, allocate, load, points, replaced, store
from arrkernel.library.numbers import convert
from arrkernel.library.real_formulas import floor_divmod
from arrkernel.library.values import Tensor, is_number, python_int


def along(ctx: Context, a: Lazy, axis: int, size: Atom, source: Callable[[Term], Atom]) -> Lazy:
    where = lambda at: replaced(at, [axis], [source(Term(ctx.b, at[axis]))])
    return a.gathered(replaced(a.shape, [axis], [size]), where)


def roll(ctx: Context, a: Any, shift: Any, axis: Any = None) -> Tensor:
    a = tensor(ctx, a)
    if axis is None and a.ndim != 1:
        return views.reshaped(ctx, roll(ctx, views.flattened(a), shift, 0), a.shape)
    shifts, axes = integers(ctx, shift), [axis_of(ctx, k, a.ndim) for k in several(axis or 0)]
    count = max(len(shifts), len(axes))
    if {len(shifts), len(axes)} - {1, count}:
        raise WouldRaise("the shifts and the axes differ in number")
    rolled = lazy(ctx, a)
    for k in range(count):
        rolled = _rolled(ctx, rolled, axes[k % len(axes)], Term(ctx.b, shifts[k % len(shifts)]))
    return materialise(ctx, rolled)


def _rolled(ctx: Context, a: Lazy, axis: int, shift: Term) -> Lazy:
    size = a.shape[axis]
    if not known((shift >= -size) & (shift <= size)):
        shift = floor_divmod(shift, shift.like(size).op("max", 1))[1]
    return along(ctx, a, axis, size, lambda k: _wrap_once(k - shift, size))


def _wrap_once(k: Term, size: Atom) -> Atom:
    return (k < 0).select(k + size, (k >= size).select(k - size, k)).atom


def _blocks(ctx: Context, a: Lazy, counts: Sequence[Atom], is_inner: bool) -> Tensor:
    """Each axis paired with one of `counts`, inside it or outside it, and the pairs merged."""
    pairs = [(size, count)[:: 1 if is_inner else -1] for size, count in zip(a.shape, counts)]
    spread = a.gathered([size for pair in pairs for size in pair], lambda at: at[not is_inner :: 2])
    dense = materialise(ctx, spread, range(spread.ndim))
    return views.reshaped(ctx, dense, [ir.product(pair) for pair in pairs])


def tile(ctx: Context, A: Any, reps: Any) -> Tensor:
    a, counts = lazy(ctx, A), shape_of(ctx, reps)
    a = a.with_axes([*[None] * (len(counts) - a.ndim), *range(a.ndim)])
    return _blocks(ctx, a, [*[ONE] * (a.ndim - len(counts)), *counts], is_inner=False)


def repeat(ctx: Context, a: Any, repeats: Any, axis: Any = None) -> Tensor:
    a, axis = indexing.flat_or_along(ctx, a, axis)
    if is_number(repeats):
        counts = replaced([ONE] * a.ndim, [axis], [size_of(ctx, repeats)])
        return _blocks(ctx, lazy(ctx, a), counts, is_inner=True)
    b, lengths = ctx.b, indexing.integer_array(ctx, repeats).astype(INT64)
    lengths = broadcast_to(ctx, lengths, a.shape[axis : axis + 1])
    lengths = lazy(ctx, materialise(ctx, lengths.map(lambda n: n.like(non_negative(ctx, n.atom)))))
    total = size_of(ctx, reductions.total(ctx, lengths))
    ends = reductions.accumulate(np.add, ctx, lengths)
    result = allocate(b, a.dtype, replaced(a.shape, [axis], [total]))
    with points(b, a.shape[:axis]) as before, b.sweep(lengths.shape) as rows:
        length = b.op("max", lengths.at(rows.indices).atom, 0)
        start = load(b, ends, rows.indices).atom - length
        with (
            b.sweep([length], ir.Segment(start, total)) as run,
            points(b, a.shape[axis + 1 :]) as after,
        ):
            value = load(b, a, [*before, *rows.indices, *after])
            store(b, result, [*before, start + run.indices[0], *after], value)
    return result


def resize(ctx: Context, a: Any, new_shape: Any) -> Tensor:
    flat, shape = lazy(ctx, views.flattened(tensor(ctx, a))), shape_of(ctx, new_shape)
    ctx.require(ctx.b.op("lt", 0, flat.size), "np.resize of an empty array")
    cycled = along(ctx, flat, 0, ir.product(shape), lambda k: k.op("rem", flat.size).atom)
    return views.reshaped(ctx, materialise(ctx, cycled), shape)


def _pairs(value: Any, ndim: int) -> list[tuple[Any, Any]]:
    """A setting for both ends of each axis, broadcast as `np.pad` does."""
    rows = several(value)
    if not any(isinstance(row, (list, tuple)) for row in rows):
        rows = [rows]
    if len(rows) not in (1, ndim) or any(len(several(row)) not in (1, 2) for row in rows):
        raise WouldRaise("a setting of np.pad does not fit the array's axes")
    return [(several(row)[0], several(row)[-1]) for row in rows] * (ndim // len(rows))


def _padded_position(ctx: Context, k: Term, size: Atom, widths: Sequence[Atom], mode: str) -> Atom:
    if mode in ("constant", "edge"):
        return k.op("max", 0).op("min", size - 1).atom
    repeated = int(mode == "symmetric")  # Whether the mirror shows the edge itself.
    is_narrow = all(ctx.b.facts.below(width, size) for width in widths)
    if mode == "wrap":
        return _wrap_once(k, size) if is_narrow else floor_divmod(k, k.like(size))[1].atom
    period = k.like(2 * (size - 1 + repeated))
    k = (k < 0).select(-k - repeated, k) if is_narrow else floor_divmod(k, period.op("max", 1))[1]
    return (k >= size).select(period - repeated - k, k).atom


def pad(ctx: Context, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tensor:
    a = lazy(ctx, array)
    one_of(mode, "mode", ("constant", "edge", "wrap", "reflect", "symmetric"))
    if unknown := options.keys() - ({"constant_values"} if mode == "constant" else set()):
        raise CompileError(f"np.pad does not compile with `{min(unknown)}` in mode {mode!r}")
    ctx.require(ctx.b.op("lt", 0, a.size), "np.pad of an empty array")
    fills = _pairs(options.get("constant_values", 0), a.ndim)
    if not all(is_number(fill) for pair in fills for fill in pair):
        raise CompileError("np.pad compiles with numbers as `constant_values`")
    order = a.order if a.order == sorted(a.order, reverse=True) else range(a.ndim)
    if isinstance(pad_width, Tensor) and pad_width.ndim == 1:
        pad_width = [python_int(width) for width in integers(ctx, pad_width)]
    for axis, pair in enumerate(_pairs(pad_width, a.ndim)):
        widths = [size_of(ctx, width) for width in pair]
        a = _pad_axis(ctx, a, axis, widths, mode, [convert(ctx, x, a.dtype) for x in fills[axis]])
    return materialise(ctx, a, order)


def _pad_axis(
    ctx: Context, a: Lazy, axis: int, widths: Sequence[Atom], mode: str, fills: Sequence[Element]
) -> Lazy:
    size = a.shape[axis]
    source = lambda k: _padded_position(ctx, k - widths[0], size, widths, mode)
    padded = along(ctx, a, axis, size + ir.total(widths), source)

    def filled(at: Indices) -> Element:
        k = Term(ctx.b, at[axis] - widths[0])
        return select(k < 0, fills[0], select(k >= size, fills[1], padded.at(at)))

    return Lazy(a.dtype, padded.shape, filled) if mode == "constant" else padded


# Diagonals and triangles


def diag(ctx: Context, v: Any, k: Any = 0) -> Tensor:
    v = tensor(ctx, v)
    if v.ndim == 2:
        return views.diagonal(ctx, v, k)
    if v.ndim != 1:
        raise WouldRaise("np.diag needs a vector or a matrix")
    offset = Term(ctx.b, to_index(ctx, k))
    size = python_int(v.size + abs(offset).atom)
    result = full(ctx, (size, size), 0, v.dtype)
    start = {0: (-offset).op("max", 0).atom, 1: offset.op("max", 0).atom}
    assign(ctx, views.derive(result, v.shape, [{0: ONE, 1: ONE}], start), lazy(ctx, v))
    return result


def _triangle(test: Callable[..., Term]) -> Callable[..., Tensor]:
    def function(ctx: Context, m: Any, k: Any = 0) -> Tensor:
        a, offset = lazy(ctx, m), to_index(ctx, k)
        if not a.ndim:
            raise WouldRaise("a triangle needs a matrix")
        keep = banded(
            ctx, a.shape[max(a.ndim - 2, 0)], a.shape[-1], lambda above: test(above, offset)
        )
        formula = lambda is_kept, x: select(is_kept, x, constant(ctx.b, 0, a.dtype))
        return materialise(ctx, kept := zipped(ctx, formula, a.dtype, keep, a), range(kept.ndim))

    return function


def _triangle_indices(test: Callable[..., Term]) -> Callable[..., Any]:
    def function(ctx: Context, n: Any, k: Any = 0, m: Any = None) -> Any:
        sizes, offset = (size_of(ctx, n), size_of(ctx, n if m is None else m)), to_index(ctx, k)
        return indexing.nonzero(ctx, banded(ctx, *sizes, lambda above: test(above, offset)))

    return function


def diag_indices(ctx: Context, n: Any, ndim: Any = 2) -> tuple[Tensor, ...]:
    return (materialise(ctx, counting(ctx, size_of(ctx, n))),) * fixed_int(ctx, ndim, "`ndim`")


def _indices_from(function: Callable[..., Any], is_square: bool) -> Callable[..., Any]:
    def from_matrix(ctx: Context, arr: Any, *args: Any, **options: Any) -> Any:
        shape = lazy(ctx, arr).shape
        if len(shape) != 2:
            raise CompileError("the indices of a diagonal or a triangle compile for a matrix")
        if is_square:
            require_same_shape(ctx, shape[:1], shape[1:], "the matrix is not square")
        else:
            options["m"] = python_int(shape[1])
        return function(ctx, python_int(shape[0]), *args, **options)

    return from_matrix


def _centring(sign: int) -> Callable[..., Tensor]:
    """`fftshift` and its inverse."""

    def function(ctx: Context, x: Any, axes: Any = None) -> Tensor:
        a = lazy(ctx, x)
        for axis in axes_of(ctx, axes, a.ndim):
            a = _rolled(ctx, a, axis, Term(ctx.b, a.shape[axis]).op("quot", 2) * sign)
        return materialise(ctx, a)

    return function


FUNCTIONS: Functions = {
    np.roll: roll,
    np.tile: tile,
    np.repeat: repeat,
    np.resize: resize,
    np.pad: pad,
    np.diag: diag,
    np.diagflat: lambda ctx, v, k=0: diag(ctx, views.flattened(tensor(ctx, v)), k),
    np.diag_indices: diag_indices,
    np.triu: _triangle(operator.ge),
    np.tril: _triangle(operator.le),
    np.triu_indices: _triangle_indices(operator.ge),
    np.tril_indices: _triangle_indices(operator.le),
    np.diag_indices_from: _indices_from(diag_indices, is_square=True),
    np.triu_indices_from: _indices_from(_triangle_indices(operator.ge), is_square=False),
    np.tril_indices_from: _indices_from(_triangle_indices(operator.le), is_square=False),
    np.fft.fftshift: _centring(1),
    np.fft.ifftshift: _centring(-1),
}
