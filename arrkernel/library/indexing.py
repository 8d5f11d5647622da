"""Reading and writing with `[]`: basic indices make views, and arrays gather and scatter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, INT64, ONE, ZERO, Atom, Term
from arrkernel.library import selection, views
from arrkernel.library.arguments import axis_of, describe, is_integer, one_of
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Element
from arrkernel.library.lazy import (
    Lazy,
    assign,
    begin_write,
    broadcast_shapes,
    broadcast_to,
    counting,
    deliver,
    detached,
    finish,
    lazy,
    materialise,
    memory_order,
    require_same_shape,
    stretched,
    tensor,
    uniform,
    without_spare_axes,
)
from arrkernel.library.memory import Indices, load, points, store
from arrkernel.library.numbers import convert, number
from arrkernel.library.overlaps import assign_array
from arrkernel.library.positions import position, resolve_slice, wrapped
from arrkernel.library.real_formulas import floor_divmod
from arrkernel.library.values import Range, Shape, Tensor, is_number, type_of

_MOST_ROOM_FOR_POSITIONS = 4 * 2**20  # They are eight times as large as their flags, on each axis.


@dataclass(frozen=True)
class Subscript:
    """A key, taken apart. `view` has the basic indices applied, and has first the axes that the
    index `arrays` choose along. In the result, their common shape goes after `place` other axes."""

    view: Tensor
    arrays: Sequence[Any]
    place: int
    is_element: bool

    @property
    def mask(self) -> Tensor | None:
        """The only index array, if it is boolean."""
        return self.arrays[0] if [a.dtype for a in self.arrays] == [BOOL] else None


def _index_item(ctx: Context, item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if is_number(item):
        return tensor(ctx, item) if type_of(item) in (bool, np.bool_) else item
    if not isinstance(item, (Tensor, Lazy, list, tuple, range, Range)):
        raise CompileError(f"indexing with a {describe(item)} does not compile")
    is_empty = isinstance(item, (list, tuple, range)) and not item
    array = lazy(ctx, item, INT64 if is_empty else None)
    if array.dtype.kind not in "biu":
        raise WouldRaise("an index array must hold integers or booleans")
    return tensor(ctx, item) if array.dtype == BOOL else array


def subscript(ctx: Context, a: Tensor, key: Any) -> Subscript:
    items = [_index_item(ctx, item) for item in (key if type(key) is tuple else (key,))]
    widths = [i.ndim if isinstance(i, Tensor) else i is not None and i is not ... for i in items]
    ellipses = sum(item is ... for item in items)
    if sum(widths) > a.ndim or ellipses > 1:
        raise WouldRaise("there are too many indices for the array")
    start: dict[int, Atom] = {}
    kept: list[tuple[Atom, views.Step]] = []
    chosen: list[tuple[Atom, views.Step]] = []
    arrays: list[Any] = []
    advanced: dict[int, int] = {}  # By position in the key: how many kept axes come before.
    axis = 0
    for k, (item, width) in enumerate(zip([*items, ...], [*widths, 0])):
        if item is ...:
            width = a.ndim - (sum(widths) if k < len(items) else axis)
            kept += [(a.shape[at], {at: ONE}) for at in range(axis, axis + width)]
        elif item is None:
            kept.append((ONE, {}))
        elif isinstance(item, slice):
            start[axis], count, step = resolve_slice(ctx, item, a.shape[axis])
            kept.append((count, {axis: step}))
        else:
            advanced[k] = len(kept)
            if is_number(item):
                start[axis] = position(ctx, item, a.shape[axis])
            elif width:
                arrays.append(item)
                chosen += [(a.shape[at], {at: ONE}) for at in range(axis, axis + width)]
            else:  # True or False is a mask on a new axis.
                arrays.append(views.with_axes(item, [None]))
                chosen.append((ONE, {}))
            if isinstance(item, Tensor):
                covered = a.shape[axis : axis + width]
                require_same_shape(ctx, item.shape, covered, "a mask does not match the array")
        axis += width
    axes = chosen + kept
    view = views.derive(a, [size for size, _ in axes], [step for _, step in axes], start)
    are_adjacent = bool(arrays) and max(advanced) - min(advanced) == len(advanced) - 1
    place = advanced[min(advanced)] if are_adjacent else 0
    return Subscript(view, arrays, place, is_element=not axes and not ellipses)


def nonzero(ctx: Context, a: Any) -> tuple[Tensor, ...]:
    flags = a if isinstance(a, Tensor) and a.dtype == BOOL else tensor(ctx, lazy(ctx, a, BOOL))
    if not flags.ndim:
        raise WouldRaise("nonzero needs an array with an axis")
    mask = selection.mask_of(ctx, flags)
    along = lambda axis: Lazy(INT64, flags.shape, lambda at: Term(ctx.b, at[axis]), reads=())
    room = _MOST_ROOM_FOR_POSITIONS
    return tuple(selection.compact(ctx, mask, along(axis), room) for axis in range(flags.ndim))


def locator(
    ctx: Context, key: Subscript, will_write: bool = False
) -> tuple[Shape, Callable[[Indices], Indices]]:
    """The shape of the result, and where in the view each of its elements is."""
    arrays: list[Lazy] = []
    for array in key.arrays:
        parts = nonzero(ctx, array) if isinstance(array, Tensor) else [array]
        arrays += [lazy(ctx, part) for part in parts]
    if will_write:
        arrays = [detached(ctx, array, key.view) for array in arrays]
    common = broadcast_shapes(ctx, [array.shape for array in arrays])
    arrays = [stretched(ctx, array, common) for array in arrays]
    kept, first, last = key.view.shape[len(arrays) :], key.place, key.place + len(common)

    def chosen(at: Indices) -> list[Atom]:
        return [wrapped(ctx, array.at(at), size) for array, size in zip(arrays, key.view.shape)]

    def check_alone() -> None:
        with points(ctx.b, common) as at:
            chosen(at)

    # NumPy checks the indices even if they choose empty rows.
    ctx.b.branch(ctx.any_of(ctx.b.op("eq", size, 0) for size in kept), check_alone)
    locate = lambda at: [*chosen(at[first:last]), *at[:first], *at[last:]]

    return (*kept[:first], *common, *kept[first:]), locate


def getitem(ctx: Context, a: Tensor, key: Any) -> Any:
    if a.ndim == 1 and is_integer(key) and type_of(key) is not bool:
        return number(load(ctx.b, a, [position(ctx, key, a.shape[0])]))
    found = subscript(ctx, a, key)
    if not found.arrays:
        return number(load(ctx.b, found.view, ())) if found.is_element else found.view
    if found.mask is None:
        gathered = gather(ctx, found)
        return (
            materialise(ctx, gathered, _gathered_order(ctx, found, gathered.ndim))
            if gathered.ndim
            else finish(ctx, gathered)
        )
    result = selection.compact(ctx, selection.mask_of(ctx, found.mask), lazy(ctx, found.view))
    return views.moveaxis(ctx, result, 0, found.place) if found.place else result


def _gathered_order(ctx: Context, key: Subscript, ndim: int) -> list[int]:
    """NumPy puts the index arrays' axes outermost in memory, wherever they are in the shape."""
    chosen = sum(array.ndim if array.dtype == BOOL else 1 for array in key.arrays)
    kept = [axis - chosen for axis in lazy(ctx, key.view).order if axis >= chosen]
    rank = ndim - len(kept)
    indices = [lazy(ctx, array) for array in key.arrays if array.dtype != BOOL]
    layouts = [(0,) * (rank - one.ndim) + layout for one in indices for layout in one.layouts]
    outer = [key.place + axis for axis in memory_order(rank, () if kept else layouts)]
    return outer + [axis if axis < key.place else axis + rank for axis in kept]


def gather(ctx: Context, key: Subscript) -> Lazy:
    shape, locate = locator(ctx, key)
    return Lazy(key.view.dtype, shape, lambda at: load(ctx.b, key.view, locate(at)))


def setitem(ctx: Context, a: Tensor, key: Any, value: Any) -> None:
    found = subscript(ctx, a, key)
    if found.mask is not None:
        return _assign_under_mask(ctx, found, found.mask, value)
    if found.arrays:
        return scatter(ctx, found, lazy(ctx, value, a.dtype))
    source = (
        uniform(convert(ctx, value, a.dtype)) if is_number(value) else lazy(ctx, value, a.dtype)
    )
    if found.is_element and source.ndim:
        raise WouldRaise("an element cannot be set to a sequence")
    if isinstance(value, Tensor):
        return assign_array(ctx, found.view, value)
    return assign(ctx, found.view, source)


def scatter(
    ctx: Context,
    key: Subscript,
    source: Lazy,
    write: Callable[[Indices, Element], None] | None = None,
    in_order: bool = False,
) -> None:
    """Store each element of `source` at its place, or else hand both to `write`. If `in_order`,
    that happens in loops, as one write may depend on another."""
    shape, locate = locator(ctx, key, will_write=True)
    source = detached(ctx, without_spare_axes(ctx, source, len(shape)), key.view)
    source = broadcast_to(ctx, source, shape)
    write = write or partial(store, ctx.b, key.view, contested=True)
    begin_write(ctx, key.view)

    def from_axis(*outer: Atom) -> None:
        if in_order and len(outer) < len(shape):
            ctx.b.loop(shape[len(outer)], [], partial(from_axis, *outer))
            return
        with points(ctx.b, shape[len(outer) :]) as inner:
            write(locate([*outer, *inner]), source.at([*outer, *inner]))

    from_axis()


def _assign_under_mask(ctx: Context, key: Subscript, flags: Tensor, value: Any) -> None:
    view, rest = key.view, key.view.shape[flags.ndim :]
    ndim, where = len(rest) + 1, selection.flags_over(ctx, flags, view.ndim)
    source = lazy(ctx, value, view.dtype)
    if source.ndim > 1 and not rest:
        raise WouldRaise("a masked assignment needs a value of at most one axis")
    source = without_spare_axes(ctx, source, ndim)
    aligned = [*[None] * (ndim - source.ndim), *range(source.ndim)]
    axes = [aligned[k] for k in views.moved_axes(ndim, [key.place], [0])]
    if axes[0] is None and not key.place:
        return assign(ctx, view, source, where)
    if axes[0] is None or source.shape[axes[0]] == 1:
        return assign(ctx, view, source.with_axes(axes[1:]), where)
    if isinstance(value, Tensor) and value.ndim == ndim:
        found = selection.spread(ctx, views.with_axes(value, axes))
        if found and selection.are_equal(ctx, found[0].flags, flags):
            return assign(ctx, view, found[1], where)

    if flags.buffer.may_overlap(view.buffer):
        flags = tensor(ctx, lazy(ctx, flags))
    mask = selection.mask_of(ctx, flags)
    source = broadcast_to(ctx, detached(ctx, source, view).with_axes(axes), (mask.count, *rest))

    def consume(indices: Indices, rank: Atom) -> None:
        with points(ctx.b, rest) as at:
            store(ctx.b, view, [*indices, *at], source.at([rank, *at]))

    begin_write(ctx, view)
    return selection.each_selected(ctx, mask, consume)


# Functions that index


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def flat_or_along(ctx: Context, a: Any, axis: Any) -> tuple[Tensor, int]:
    a = tensor(ctx, a)
    return (views.flattened(a), 0) if axis is None else (a, axis_of(ctx, axis, a.ndim))


def integer_array(ctx: Context, indices: Any) -> Lazy:
    is_empty = isinstance(indices, (list, tuple)) and not indices
    array = lazy(ctx, indices, INT64 if is_empty else None)
    if array.dtype.kind not in "biu":
        raise WouldRaise("indices must be integers")
    return array.astype(INT64) if array.dtype == BOOL else array


def _in_mode(ctx: Context, indices: Any, size: Atom, mode: Any) -> Lazy:
    array = integer_array(ctx, indices)
    if one_of(mode, "mode", ("raise", "wrap", "clip")) == "raise":
        return array
    wrap = lambda at: floor_divmod(at, at.like(size))[1]
    clip = lambda at: at.op("min", size - 1).op("max", 0)
    return array.astype(INT64).map(wrap if mode == "wrap" else clip)


def take(
    ctx: Context, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise"
) -> Any:
    a, axis = flat_or_along(ctx, a, axis)
    key = _along(axis, _in_mode(ctx, indices, a.shape[axis], mode))
    return deliver(ctx, gather(ctx, subscript(ctx, a, key)), out)


def put(ctx: Context, a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    if not isinstance(a, Tensor):
        raise WouldRaise("np.put needs an array")
    flat = views.flattened(a)
    indices = views.flattened(tensor(ctx, _in_mode(ctx, ind, a.size, mode)))
    values = lazy(ctx, views.flattened(tensor(ctx, lazy(ctx, v, a.dtype))))
    ctx.require(ctx.b.op("lt", 0, values.size), "np.put has no values")
    cycled = values.gathered(indices.shape, lambda at: [ctx.b.op("rem", at[0], values.size)])
    scatter(ctx, subscript(ctx, flat, indices), cycled)


def _along_axis_key(ctx: Context, arr: Any, indices: Any, axis: Any) -> Subscript:
    if not isinstance(indices, Tensor) or indices.dtype.kind not in "iu":
        raise WouldRaise("`indices` must be an integer array")
    a, axis = flat_or_along(ctx, arr, axis)
    if indices.ndim != a.ndim:
        raise WouldRaise("the array and its indices differ in rank")
    grid = [
        counting(ctx, size).with_axes([0 if at == k else None for at in range(a.ndim)])
        for k, size in enumerate(a.shape)
    ]
    return subscript(ctx, a, (*grid[:axis], indices, *grid[axis + 1 :]))


def take_along_axis(ctx: Context, arr: Any, indices: Any, axis: Any = -1) -> Any:
    return finish(ctx, gather(ctx, _along_axis_key(ctx, arr, indices, axis)))


def put_along_axis(ctx: Context, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None or not isinstance(arr, Tensor):
        raise CompileError("put_along_axis compiles for an array and an axis")
    scatter(ctx, _along_axis_key(ctx, arr, indices, axis), lazy(ctx, values, arr.dtype))


def flatnonzero(ctx: Context, a: Any) -> Tensor:
    return nonzero(ctx, views.flattened(tensor(ctx, a)))[0]


def argwhere(ctx: Context, a: Any) -> Tensor:
    return views.transpose(ctx, list(nonzero(ctx, a)))


def compress(ctx: Context, condition: Any, a: Any, axis: Any = None) -> Any:
    a, axis = flat_or_along(ctx, a, axis)
    flags = tensor(ctx, lazy(ctx, condition, BOOL))
    require_same_shape(ctx, flags.shape, a.shape[axis : axis + 1], "the condition is not as long")
    return getitem(ctx, a, _along(axis, flags))


def extract(ctx: Context, condition: Any, arr: Any) -> Any:
    return compress(ctx, views.flattened(tensor(ctx, condition)), arr)


def fill_diagonal(ctx: Context, a: Any, val: Any) -> None:
    if not isinstance(a, Tensor) or a.ndim != 2:
        raise CompileError("fill_diagonal compiles for a matrix")
    diagonal = views.diagonal_view(ctx, a, ZERO, 0, 1)
    if is_number(val):
        return setitem(ctx, diagonal, ..., val)
    values = lazy(ctx, views.flattened(tensor(ctx, val)))
    ctx.require(ctx.b.op("lt", 0, values.size), "fill_diagonal has no values")
    cycle = lambda at: [ctx.b.op("rem", at[0], values.size)]
    return assign(ctx, diagonal, values.gathered(diagonal.shape, cycle))


FUNCTIONS: Functions = {
    np.nonzero: nonzero,
    np.flatnonzero: flatnonzero,
    np.argwhere: argwhere,
    np.take: take,
    np.put: put,
    np.take_along_axis: take_along_axis,
    np.put_along_axis: put_along_axis,
    np.compress: compress,
    np.extract: extract,
    np.fill_diagonal: fill_diagonal,
}
