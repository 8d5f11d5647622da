"""Views: arrays that share another's memory. They cost nothing at run time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import ONE, ZERO, Atom, Const
from arrkernel.library.arguments import (
    axes_of,
    axis_of,
    fixed_int,
    flag,
    integers,
    non_negative,
    one_of,
    several,
    shape_of,
    to_index,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.lazy import (
    broadcast_shapes,
    index_scale,
    lazy,
    materialise,
    require_broadcasts_to,
    tensor,
)
from arrkernel.library.memory import allocate, replaced
from arrkernel.library.values import Merged, Tensor, is_number, real_dtype, type_of

Step = Mapping[int, Atom]


def derive(
    a: Tensor, shape: Sequence[Atom], steps: Sequence[Step], start: Step | None = None
) -> Tensor:
    """The one way to make a view: it starts at `start` in `a`, and a step along its axis `k`
    moves `steps[k][axis]` along each axis of `a`."""

    def in_frame(step: Step) -> dict[int, Atom]:
        moves: dict[int, Atom] = {}
        for axis, count in step.items():
            for frame_axis, by in a.steps[axis].items():
                move = by if count is ONE else count if by is ONE else by * count
                moves[frame_axis] = moves[frame_axis] + move if frame_axis in moves else move
        return moves

    moved = in_frame(start or {})
    first = tuple(at + moved[axis] if axis in moved else at for axis, at in enumerate(a.start))
    return replace(a, shape=tuple(shape), start=first, steps=tuple(map(in_frame, steps)))


def with_axes(a: Tensor, axes: Sequence[int | None]) -> Tensor:
    """The axes in another order. None adds an axis of size one; one left out is read at 0."""
    shape = [ONE if axis is None else a.shape[axis] for axis in axes]
    return derive(a, shape, [{} if axis is None else {axis: ONE} for axis in axes])


def narrow(a: Tensor, axis: int, start: Atom, count: Atom, step: Atom = ONE) -> Tensor:
    steps = [{k: step if k == axis else ONE} for k in range(a.ndim)]
    return derive(a, replaced(a.shape, [axis], [count]), steps, {axis: start})


def take_row(a: Tensor, at: Atom, axis: int = 0) -> Tensor:
    others = [k for k in range(a.ndim) if k != axis]
    return derive(a, [a.shape[k] for k in others], [{k: ONE} for k in others], {axis: at})


def moved_axes(ndim: int, source: Sequence[int], destination: Sequence[int]) -> list[int]:
    order = [axis for axis in range(ndim) if axis not in source]
    for to, axis in sorted(zip(destination, source)):
        order.insert(to, axis)
    return order


# Reshaping


def _with_plain_ones(ctx: Context, a: Tensor) -> Tensor:
    """The stride of an axis of size one does not count, so run-time sizes must say if they are."""
    is_one = lambda size: ctx.decide(ctx.b.op("eq", size, 1), "a size is one", size.estimate() == 1)
    return replace(a, shape=tuple(ONE if is_one(size) else size for size in a.shape))


def _lie_evenly(ctx: Context, sizes: Sequence[Atom], strides: Sequence[Atom]) -> bool:
    """Whether each axis steps over exactly the whole of the next one."""
    pairs = [(outer, inner * size) for outer, inner, size in zip(strides, strides[1:], sizes[1:])]
    holds = ctx.all_of(ctx.b.op("eq", *pair) for pair in pairs)
    likely = all(outer.estimate() == span.estimate() for outer, span in pairs)
    return ctx.decide(holds, "an array's elements lie evenly in memory", likely)


def _is_dense(a: Tensor) -> bool:
    """Whether the array is visibly in C order, with no gaps."""
    unit = a.dtype.itemsize // a.buffer.array.dtype.itemsize
    triples = zip(a.shape, a.strides, ir.dense_strides(a.shape))
    return all(size == 1 or stride == dense * unit for size, stride, dense in triples)


def is_contiguous(ctx: Context, a: Tensor, order: str = "C") -> bool:
    a = a if order == "C" else transpose(ctx, a)
    if a.size == 0 or _is_dense(a):
        return True
    a = _with_plain_ones(ctx, a)
    axes = [axis for axis in range(a.ndim) if a.shape[axis] != 1]
    unit = Const(a.dtype.itemsize // a.buffer.array.dtype.itemsize)
    return _lie_evenly(
        ctx, [*[a.shape[k] for k in axes], ONE], [*[a.strides[k] for k in axes], unit]
    )


def _matching_groups(
    old: Sequence[Atom], new: Sequence[Atom], are_equal: Callable[[Atom, Atom, str], bool]
) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same number of elements."""
    sources, targets = ([k for k, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while sources or targets:
        for taken, made in itertools.product(range(1, len(sources)), range(1, len(targets))):
            sizes = ir.product(old[k] for k in sources[:taken])
            claim = f"axes {sources[:taken]} become axes {targets[:made]}"
            if are_equal(sizes, ir.product(new[k] for k in targets[:made]), claim):
                break
        else:
            taken, made = len(sources), len(targets)
        groups.append((sources[:taken], targets[:made]))
        sources, targets = sources[taken:], targets[made:]
    return groups


def reshaped(ctx: Context, a: Tensor, shape: Sequence[Atom]) -> Tensor:
    """In C order, to a shape of the same size: a view where NumPy makes one, and else a copy."""
    if a.size == 0:
        return derive(a, shape, [{}] * len(shape))
    is_dense = _is_dense(a)  # Then any grouping gives a view.
    if not is_dense and sum(size != 1 for size in a.shape) > 1:
        a = _with_plain_ones(ctx, a)

    def are_equal(first: Atom, second: Atom, claim: str) -> bool:
        if first == second or is_dense:
            return first == second
        return ctx.decide(
            ctx.b.op("eq", first, second), claim, first.estimate() == second.estimate()
        )

    groups = _matching_groups(a.shape, shape, are_equal)
    merges = [old for old, _ in groups if len(old) > 1]
    for old in merges:
        if not _lie_evenly(ctx, [a.shape[k] for k in old], [a.strides[k] for k in old]):
            a = materialise(ctx, lazy(ctx, a), range(a.ndim))
            break
    groups = [group for group in groups if group[0]]
    if merges:
        frame = Merged(a, tuple(tuple(old) for old, _ in groups))
        sizes = tuple(ir.product(a.shape[k] for k in old) for old, _ in groups)
        own_steps = tuple({axis: ONE} for axis in range(len(groups)))
        a = replace(a, shape=sizes, start=(ZERO,) * len(groups), steps=own_steps, frame=frame)
        groups = [([axis], new) for axis, (_, new) in enumerate(groups)]
    steps: list[Step] = [{}] * len(shape)
    for (axis,), new in groups:
        for target, stride in zip(new, ir.dense_strides([shape[k] for k in new])):
            steps[target] = {axis: stride}
    return derive(a, shape, steps)


def _complete_shape(ctx: Context, size: Atom, sizes: list[Atom]) -> list[Atom]:
    b, reason = ctx.b, "an array cannot take that shape"
    is_unknown = [
        ctx.decide(b.op("lt", one, 0), f"size {k} of a shape is -1", one.estimate() < 0)
        for k, one in enumerate(sizes)
    ]
    if sum(is_unknown) > 1:
        raise WouldRaise("only one size of a shape can be unknown")
    if any(is_unknown):
        rest = ir.product(one for one, unknown in zip(sizes, is_unknown) if not unknown)
        ctx.require(b.op("lt", 0, rest), reason)
        sizes[is_unknown.index(True)] = b.op("quot", size, rest)
    ctx.require(b.op("eq", ir.product(sizes), size), reason)
    return sizes


def _is_fortran(ctx: Context, a: Tensor, order: Any) -> bool:
    if one_of(order, "order", ("C", "F", "A", None)) == "A":
        return is_contiguous(ctx, a, "F") and not is_contiguous(ctx, a)
    return order == "F"


def reshape(ctx: Context, a: Any, /, shape: Any, order: Any = "C", *, copy: Any = None) -> Tensor:
    a = tensor(ctx, a)
    sizes = _complete_shape(ctx, a.size, integers(ctx, shape))
    if copy is not None:
        order = "F" if _is_fortran(ctx, a, order) else "C"
        if flag(ctx, copy, "copy"):
            return reshape(ctx, flatten(ctx, a, order), shape, order)
        if (view := reshape(ctx, a, shape, order)).buffer is not a.buffer:
            raise WouldRaise("a copy cannot be avoided")
        return view
    if _is_fortran(ctx, a, order):
        return transpose(ctx, reshaped(ctx, transpose(ctx, a), sizes[::-1]))
    return reshaped(ctx, a, sizes)


def _in_order(ctx: Context, a: Tensor, order: Any) -> Tensor:
    if order == "K":
        return with_axes(a, lazy(ctx, a).order)
    return transpose(ctx, a) if _is_fortran(ctx, a, order) else a


def flatten(ctx: Context, a: Any, order: Any = "C") -> Tensor:
    a = _in_order(ctx, tensor(ctx, a), order)
    return reshaped(ctx, materialise(ctx, lazy(ctx, a), range(a.ndim)), [a.size])


def ravel(ctx: Context, a: Any, order: Any = "C") -> Tensor:
    a = _in_order(ctx, tensor(ctx, a), order)
    return reshaped(ctx, a, [a.size]) if is_contiguous(ctx, a) else flatten(ctx, a)


def flattened(a: Tensor) -> Tensor:
    """The elements in C order, as `a.flat` has them. Its strides mean nothing, so it is only for
    reading and writing elements, and never for the user to hold."""
    if a.ndim < 2:
        return with_axes(a, [0 if a.ndim else None])
    frame = Merged(a, (tuple(range(a.ndim)),))
    return replace(a, shape=(a.size,), start=(ZERO,), steps=({0: ONE},), frame=frame)


# Moving axes


def transpose(ctx: Context, a: Any, axes: Any = None) -> Tensor:
    a = tensor(ctx, a)
    order = axes_of(ctx, axes, a.ndim)
    if len(order) != a.ndim:
        raise WouldRaise("the axes do not match the array")
    return with_axes(a, order[::-1] if axes is None else order)


def _transpose_anything(ctx: Context, a: Any, axes: Any = None) -> Any:
    """A NumPy scalar has the method, and stays a scalar."""
    return a if issubclass(type_of(a), np.generic) and axes is None else transpose(ctx, a, axes)


def moveaxis(ctx: Context, a: Any, source: Any, destination: Any) -> Tensor:
    a = tensor(ctx, a)
    sources, destinations = axes_of(ctx, source, a.ndim), axes_of(ctx, destination, a.ndim)
    if len(sources) != len(destinations):
        raise WouldRaise("`source` and `destination` differ in length")
    return with_axes(a, moved_axes(a.ndim, sources, destinations))


def swapaxes(ctx: Context, a: Any, axis1: Any, axis2: Any) -> Tensor:
    a = tensor(ctx, a)
    first, second = axis_of(ctx, axis1, a.ndim), axis_of(ctx, axis2, a.ndim)
    return with_axes(a, [{first: second, second: first}.get(k, k) for k in range(a.ndim)])


def matrix_transpose(ctx: Context, x: Any, /) -> Tensor:
    return swapaxes(ctx, x, -1, -2)


def rollaxis(ctx: Context, a: Any, axis: Any, start: Any = 0) -> Tensor:
    a = tensor(ctx, a)
    source, before = axis_of(ctx, axis, a.ndim), fixed_int(ctx, start, "an axis")
    before = before if before == a.ndim else axis_of(ctx, before, a.ndim)
    return moveaxis(ctx, a, source, before - (source < before))


def expand_dims(ctx: Context, a: Any, axis: Any) -> Tensor:
    a = tensor(ctx, a)
    ndim = a.ndim + len(several(axis))
    added, old = axes_of(ctx, several(axis), ndim), iter(range(a.ndim))
    return with_axes(a, [None if k in added else next(old) for k in range(ndim)])


def squeeze(ctx: Context, a: Any, axis: Any = None) -> Any:
    if is_number(a) and isinstance(getattr(a, "type", type(a))(0), np.generic):
        return a
    a, dropped = tensor(ctx, a), []
    for k in axes_of(ctx, axis, a.ndim):
        is_one = ctx.b.op("eq", a.shape[k], 1)
        if axis is not None:
            ctx.require(is_one, "an axis whose size is not one cannot be squeezed")
        if ctx.decide(is_one, f"axis {k} has size one", a.shape[k].estimate() == 1):
            dropped.append(k)
    return with_axes(a, [k for k in range(a.ndim) if k not in dropped]) if dropped else a


def at_least(ndim: int) -> Any:
    def widen(ctx: Context, *arrays: Any) -> Any:
        results = []
        for a in (tensor(ctx, array) for array in arrays):
            axes = [*[None] * (min(ndim, 2) - a.ndim), *range(a.ndim), *[None] * (ndim - 2)]
            results.append(a if a.ndim >= ndim else with_axes(a, axes))
        return results[0] if len(results) == 1 else tuple(results)

    return widen


def flip(ctx: Context, m: Any, axis: Any = None) -> Tensor:
    m = tensor(ctx, m)
    if not m.ndim:
        raise CompileError("flipping a 0-d array does not compile")
    flipped = axes_of(ctx, axis, m.ndim)
    steps = [{k: Const(-1) if k in flipped else ONE} for k in range(m.ndim)]
    return derive(m, m.shape, steps, {k: ctx.b.op("max", m.shape[k] - 1, 0) for k in flipped})


def rot90(ctx: Context, m: Any, k: Any = 1, axes: Any = (0, 1)) -> Tensor:
    m = tensor(ctx, m)
    plane, turns = axes_of(ctx, axes, m.ndim), fixed_int(ctx, k, "the number of turns") % 4
    if len(plane) != 2:
        raise WouldRaise("a rotation needs two axes")
    turned = flip(ctx, m, [(), plane[1], plane, plane[0]][turns])
    return swapaxes(ctx, turned, *plane) if turns % 2 else turned


# Views that repeat or skip elements


def stretched_view(ctx: Context, a: Tensor, shape: Sequence[Atom]) -> Tensor:
    added = len(shape) - a.ndim
    scales = [index_scale(ctx, size, target) for size, target in zip(a.shape, shape[added:])]
    return derive(a, shape, [{}] * added + [{axis: by} for axis, by in enumerate(scales)])


def broadcast_to(ctx: Context, array: Any, shape: Any) -> Tensor:
    a, sizes = tensor(ctx, array), shape_of(ctx, shape)
    require_broadcasts_to(ctx, a.shape, sizes)
    return replace(stretched_view(ctx, a, sizes), writeable=False)


def broadcast_arrays(ctx: Context, *args: Any) -> tuple[Tensor, ...]:
    arrays = [tensor(ctx, a) for a in args]
    shape = broadcast_shapes(ctx, [a.shape for a in arrays])
    return tuple(a if a.shape == shape else stretched_view(ctx, a, shape) for a in arrays)


def diagonal_view(ctx: Context, a: Tensor, offset: Atom, first: int, second: int) -> Tensor:
    if first == second:
        raise WouldRaise("a diagonal needs two different axes")
    b, others = ctx.b, [k for k in range(a.ndim) if k not in (first, second)]
    row = b.op("min", b.op("max", -offset, 0), a.shape[first])
    column = b.op("min", b.op("max", offset, 0), a.shape[second])
    count = b.op("min", a.shape[first] - row, a.shape[second] - column)
    steps = [*({k: ONE} for k in others), {first: ONE, second: ONE}]
    return derive(a, [*(a.shape[k] for k in others), count], steps, {first: row, second: column})


def diagonal(ctx: Context, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    a = tensor(ctx, a)
    axes = axis_of(ctx, axis1, a.ndim), axis_of(ctx, axis2, a.ndim)
    return replace(diagonal_view(ctx, a, to_index(ctx, offset), *axes), writeable=False)


def sliding_window_view(
    ctx: Context, x: Any, window_shape: Any, axis: Any = None, *, writeable: Any = False
) -> Tensor:
    x, window = tensor(ctx, x), shape_of(ctx, window_shape)
    axes = range(x.ndim) if axis is None else [axis_of(ctx, k, x.ndim) for k in several(axis)]
    if len(axes) != len(window):
        raise WouldRaise("the window needs one size for each axis")
    if flag(ctx, writeable, "writeable"):
        raise CompileError("writeable windows do not compile, as they overlap each other")
    shape = list(x.shape)
    for k, size in zip(axes, window):
        shape[k] = non_negative(ctx, shape[k] - size) + 1
    steps = [{k: ONE} for k in (*range(x.ndim), *axes)]
    return replace(derive(x, [*shape, *window], steps), writeable=False)


def part_of(ctx: Context, a: Tensor, part: int) -> Tensor:
    """The real (0) or the imaginary (1) parts."""
    if a.dtype.kind == "c":
        return replace(a, dtype=real_dtype(a.dtype), part=part)
    if part == 0:
        return a
    order = range(a.ndim)[:: -1 if _is_fortran(ctx, a, "A") else 1]
    zeros = allocate(ctx.b, a.dtype, a.shape, order, Const(0, a.dtype))
    return replace(zeros, writeable=False)


FUNCTIONS: Functions = {
    np.reshape: reshape,
    np.ravel: ravel,
    np.transpose: _transpose_anything,
    np.matrix_transpose: matrix_transpose,
    np.moveaxis: moveaxis,
    np.swapaxes: swapaxes,
    np.rollaxis: rollaxis,
    np.expand_dims: expand_dims,
    np.squeeze: squeeze,
    np.atleast_1d: at_least(1),
    np.atleast_2d: at_least(2),
    np.atleast_3d: at_least(3),
    np.flip: flip,
    np.flipud: lambda ctx, m: flip(ctx, m, 0),
    np.fliplr: lambda ctx, m: flip(ctx, m, 1),
    np.rot90: rot90,
    np.broadcast_to: broadcast_to,
    np.broadcast_arrays: broadcast_arrays,
    np.diagonal: diagonal,
    np.lib.stride_tricks.sliding_window_view: sliding_window_view,
}
