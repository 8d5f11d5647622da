"""Joining arrays and splitting them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import INT64, ONE, ZERO, Atom, Const, Term
from arrkernel.library import indexing, reductions, views
from arrkernel.library.arguments import (
    as_dtype,
    axis_of,
    describe,
    fixed_int,
    fixed_size,
    flag,
    integers,
    is_integer,
    supported,
    to_index,
    unwrap,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.creation import full
from arrkernel.library.elements import cast, constant
from arrkernel.library.grids import grid
from arrkernel.library.lazy import (
    broadcast_to,
    deliver,
    lazy,
    materialise,
    memory_order,
    require_same_shape,
    tensor,
    uniform,
)
from arrkernel.library.memory import allocate, load, points, replaced, store
from arrkernel.library.numbers import number
from arrkernel.library.positions import position
from arrkernel.library.rearranging import along
from arrkernel.library.ufuncs import promoted
from arrkernel.library.values import Tensor, is_number, python_int

_MOST_PIECES = 256


def _pieces(ctx: Context, arrays: Any) -> list[Tensor]:
    if isinstance(arrays, Tensor) and arrays.ndim:
        count = fixed_size(ctx, arrays.shape[0], "the number of arrays to join")
        arrays = [views.take_row(arrays, Const(k)) for k in range(min(count, _MOST_PIECES + 1))]
    if not isinstance(arrays, (list, tuple)):
        raise CompileError(f"arrays are joined from a list or a tuple, not a {describe(arrays)}")
    if len(arrays) > _MOST_PIECES:
        raise CompileError(f"joining over {_MOST_PIECES} arrays does not compile")
    if not arrays:
        raise WouldRaise("there are no arrays to join")
    return [tensor(ctx, array) for array in arrays]


def concatenate(
    ctx: Context, arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None
) -> Tensor:
    """Pieces of one shape are written by one sweep."""
    pieces = _pieces(ctx, arrays)
    if axis is None:
        pieces, axis = [views.flattened(piece) for piece in pieces], 0
    first, axis = pieces[0], axis_of(ctx, axis, pieces[0].ndim)
    dtype = as_dtype(dtype, supported(np.result_type(*[piece.dtype for piece in pieces])))
    others = lambda piece: piece.shape[:axis] + piece.shape[axis + 1 :]
    by_length: dict[Atom, list[tuple[Atom, Tensor]]] = {}
    end: Atom = ZERO
    for piece in pieces:
        if piece.ndim != first.ndim or not np.can_cast(piece.dtype, dtype, "same_kind"):
            raise WouldRaise("the arrays to join differ in rank, or cannot be cast")
        require_same_shape(ctx, others(piece), others(first), "the arrays to join differ in shape")
        by_length.setdefault(piece.shape[axis], []).append((end, piece))
        end += piece.shape[axis]
    layouts = [layout for piece in pieces for layout in lazy(ctx, piece).layouts]
    order = memory_order(first.ndim, layouts)
    result = allocate(ctx.b, dtype, replaced(first.shape, [axis], [end]), order)
    for length, group in by_length.items():
        with points(ctx.b, replaced(first.shape, [axis], [length]), order) as at:
            for start, piece in group:
                value = cast(load(ctx.b, piece, at), dtype)
                store(ctx.b, result, replaced(at, [axis], [start + at[axis]]), value)
    return result if out is None else deliver(ctx, lazy(ctx, result), out)


def stack(
    ctx: Context, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None
) -> Tensor:
    pieces = [views.expand_dims(ctx, piece, axis) for piece in _pieces(ctx, arrays)]
    return concatenate(ctx, pieces, axis, out, dtype=dtype)


def _stack_along(axis: int, ndim: int) -> Callable[..., Tensor]:
    def function(ctx: Context, tup: Any, *, dtype: Any = None) -> Tensor:
        pieces = [views.at_least(ndim)(ctx, piece) for piece in _pieces(ctx, tup)]
        return concatenate(ctx, pieces, min(axis, pieces[0].ndim - 1), dtype=dtype)

    return function


def column_stack(ctx: Context, tup: Any) -> Tensor:
    column = lambda a: views.with_axes(a, [0 if a.ndim else None, None]) if a.ndim < 2 else a
    return concatenate(ctx, [column(piece) for piece in _pieces(ctx, tup)], 1)


def append(ctx: Context, arr: Any, values: Any, axis: Any = None) -> Tensor:
    return concatenate(ctx, [arr, values], axis)


def join_items(ctx: Context, key: Any, as_columns: bool) -> Tensor:
    """`np.c_[key]` if as columns, and else `np.r_[key]`. Python numbers are weak here."""
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, str) for item in items):
        raise CompileError("np.r_ and np.c_ do not compile with a string; use np.concatenate")
    items = tuple(grid(ctx, item, False) if isinstance(item, slice) else item for item in items)
    arrays = [tensor(ctx, item) for item in promoted(ctx, *items)]
    return column_stack(ctx, arrays) if as_columns else _stack_along(0, 1)(ctx, arrays)


def _splitter(is_even: bool) -> Callable[..., list[Tensor]]:
    def split(ctx: Context, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
        a = tensor(ctx, ary)
        axis = axis_of(ctx, axis, a.ndim)
        if not is_number(indices_or_sections):
            cuts = [None, *map(python_int, integers(ctx, indices_or_sections)), None]
            keys = [(*[slice(None)] * axis, slice(*ends)) for ends in itertools.pairwise(cuts)]
            return [indexing.getitem(ctx, a, key) for key in keys]
        count = fixed_int(ctx, indices_or_sections, "the number of pieces")
        if not 0 < count <= _MOST_PIECES:
            raise CompileError(f"an array can be split into 1 to {_MOST_PIECES} pieces")
        each, extra = ctx.b.divmod(a.shape[axis], Const(count))
        if is_even:
            ctx.require(ctx.b.op("eq", extra, 0), "the array does not split evenly")
        ends = [each * k + (0 if is_even else ctx.b.op("min", extra, k)) for k in range(count + 1)]
        return [
            views.narrow(a, axis, start, end - start) for start, end in itertools.pairwise(ends)
        ]

    return split


def delete(ctx: Context, arr: Any, obj: Any, axis: Any = None) -> Any:
    a, axis = indexing.flat_or_along(ctx, arr, axis)
    if not is_integer(obj):
        keep = full(ctx, python_int(a.shape[axis]), True)
        indexing.setitem(ctx, keep, obj, False)
        return indexing.compress(ctx, keep, a, axis)
    gone = position(ctx, obj, a.shape[axis])
    skip = lambda k: (k + (k >= gone).cast(INT64)).atom
    return materialise(ctx, along(ctx, lazy(ctx, a), axis, a.shape[axis] - 1, skip))


def insert(ctx: Context, arr: Any, obj: Any, values: Any, axis: Any = None) -> Tensor:
    a, axis = indexing.flat_or_along(ctx, arr, axis)
    new = lazy(ctx, values, a.dtype)
    if not is_integer(obj) or new.ndim >= max(a.ndim, 2):
        raise CompileError("np.insert compiles for one position, and one row or number")
    at = Term(ctx.b, to_index(ctx, obj))
    cut = position(ctx, number((at < 0).select(at - 1, at)), a.shape[axis] + 1)
    if a.ndim > 1 or not new.ndim:
        new = broadcast_to(ctx, new, a.shape[:axis] + a.shape[axis + 1 :])
        new = new.with_axes([*range(axis), None, *range(axis, new.ndim)])
    ends = views.narrow(a, axis, ZERO, cut), views.narrow(a, axis, cut, a.shape[axis] - cut)
    return concatenate(ctx, [ends[0], new, ends[1]], axis)


def _split_along(axis: int, least_ndim: int) -> Callable[..., list[Tensor]]:
    def function(ctx: Context, ary: Any, indices_or_sections: Any) -> list[Tensor]:
        if (ndim := lazy(ctx, ary).ndim) < least_ndim:
            raise WouldRaise("the array has too few axes for this split")
        return _splitter(is_even=True)(ctx, ary, indices_or_sections, min(axis, ndim - 1))

    return function


def unstack(ctx: Context, x: Any, /, *, axis: Any = 0) -> tuple[Any, ...]:
    rows = _pieces(ctx, views.moveaxis(ctx, x, axis, 0))
    return tuple(unwrap(ctx, row) for row in rows)


def block(ctx: Context, arrays: Any) -> Tensor:
    rows = arrays if isinstance(arrays, list) else []
    if (
        not rows
        or not all(isinstance(row, list) and row for row in rows)
        or any(isinstance(piece, (list, tuple)) for row in rows for piece in row)
    ):
        raise CompileError("np.block compiles for a list of lists of arrays")
    matrices = [[views.at_least(2)(ctx, piece) for piece in row] for row in rows]
    return concatenate(ctx, [concatenate(ctx, row, -1) for row in matrices], -2)


def _cumulative(ufunc: np.ufunc) -> Callable[..., Tensor]:
    def function(
        ctx: Context,
        x: Any,
        /,
        *,
        axis: Any = None,
        dtype: Any = None,
        include_initial: Any = False,
    ) -> Tensor:
        result = reductions.accumulate(ufunc, ctx, views.at_least(1)(ctx, x), axis, dtype)
        if not flag(ctx, include_initial, "include_initial"):
            return result
        at = axis_of(ctx, axis or 0, result.ndim)
        first = uniform(
            constant(ctx.b, ufunc.identity, result.dtype), replaced(result.shape, [at], [ONE])
        )
        return concatenate(ctx, [first, result], at)

    return function


FUNCTIONS: Functions = {
    np.concatenate: concatenate,
    np.stack: stack,
    np.vstack: _stack_along(0, 2),
    np.hstack: _stack_along(1, 1),
    np.dstack: _stack_along(2, 3),
    np.column_stack: column_stack,
    np.append: append,
    np.insert: insert,
    np.delete: delete,
    np.split: _splitter(is_even=True),
    np.array_split: _splitter(is_even=False),
    np.vsplit: _split_along(0, least_ndim=2),
    np.hsplit: _split_along(1, least_ndim=1),
    np.dsplit: _split_along(2, least_ndim=3),
    np.unstack: unstack,
    np.block: block,
    np.cumulative_sum: _cumulative(np.add),
    np.cumulative_prod: _cumulative(np.multiply),
}
