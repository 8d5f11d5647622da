"""Boolean selection, and how most uses of it avoid compacting anything.

`x[m]` emits a filter, but its buffer also remembers the mask and the full-size source, for as long
as neither has been written. An element-wise function of selections by one mask works on their
sources, and gives another such selection; so do `y[m] = ...` and reductions, under the mask. The
filters are then dead code, and `z[m] = f(z[m])` is one masked map.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from arrkernel import ir
from arrkernel.ir import INT64, ONE, ZERO, Atom
from arrkernel.library.context import Context
from arrkernel.library.lazy import (
    Lazy,
    finish,
    is_same_view,
    lazy,
    materialise,
    needed_where,
    stretched,
)
from arrkernel.library.memory import Indices, allocate, load, points, store
from arrkernel.library.values import Scalar, Tensor, is_number
from arrkernel.library.views import narrow, with_axes

_MOST_ROOM = 128 * 2**20
_DEEPEST_RECIPE = 4


@dataclass(frozen=True, eq=False)
class Mask:
    flags: Tensor
    count: Atom


def flags_over(ctx: Context, flags: Tensor, ndim: int) -> Lazy:
    """Flags, to broadcast against an array of `ndim` axes that begin with theirs."""
    axes = [*range(flags.ndim), *[None] * (ndim - flags.ndim)]
    return lazy(ctx, flags if ndim == flags.ndim else with_axes(flags, axes))


def mask_of(ctx: Context, flags: Tensor) -> Mask:
    mask = ctx.recall(flags.buffer, "mask")
    if mask is None or not is_same_view(mask.flags, flags):
        b = ctx.b
        with b.sweep(flags.shape) as sweep:
            is_set = load(b, flags, sweep.indices).cast(INT64).atom
            most = min(flags.size.interval[1], 2**62)
            (count,) = sweep.fold(ir.primitive("add", INT64), [is_set], (0, most))
        count.name = "count"
        b.facts.assume_non_negative(flags.size - count)
        mask = Mask(flags, count)
        ctx.remember(flags.buffer, "mask", mask)
    return mask


def each_selected(ctx: Context, mask: Mask, work: Callable[[Indices, Atom], None]) -> None:
    """Call `work(indices, rank)` where the mask holds. Ranks count from 0, in C order."""
    b = ctx.b
    with b.sweep(mask.flags.shape) as sweep:
        is_set = load(b, mask.flags, sweep.indices)
        interval = mask.count.interval
        (seen,) = b.scan(ir.primitive("add", INT64), [is_set.cast(INT64).atom], interval)
        b.branch(is_set.atom, lambda: work(sweep.indices, seen - 1))


def _fill_compactly(ctx: Context, result: Tensor, mask: Mask, source: Lazy) -> None:
    def keep(indices: Indices, rank: Atom) -> None:
        with points(ctx.b, result.shape[1:]) as rest:
            store(ctx.b, result, [rank, *rest], source.at([*indices, *rest]))

    each_selected(ctx, mask, keep)
    about = [tensor.buffer for tensor in (mask.flags, *(source.reads or ()))]
    if source.reads is not None:
        ctx.remember(result.buffer, "selection", (mask, source), about)


def compact(ctx: Context, mask: Mask, source: Lazy, most_room: int = _MOST_ROOM) -> Tensor:
    """`source[mask]`. With room for every element it is one pass, and touches only the pages that
    it fills. If that is over `most_room` bytes, the count comes first and sets the size."""
    rank = mask.flags.ndim
    order = [0, *[axis - rank + 1 for axis in source.order if axis >= rank]]
    is_exact = source.size.estimate() * source.dtype.itemsize > most_room
    rows = mask.count if is_exact else mask.flags.size
    result = allocate(ctx.b, source.dtype, [rows, *source.shape[rank:]], order)
    if not is_exact:
        result.buffer.used = mask.count
        result = narrow(result, 0, ZERO, mask.count)
    _fill_compactly(ctx, result, mask, source)
    return result


def spread(ctx: Context, a: Any) -> tuple[Mask, Lazy] | None:
    """If `a` is a selection, or a view of one that keeps its first axis whole: the mask, and an
    array that has the mask's axes in place of that one."""
    if not isinstance(a, Tensor) or not (found := ctx.recall(a.buffer, "selection")):
        return None
    mask, source = found
    if a.frame or not a.ndim or (a.shape[0], a.start[0], a.steps[0]) != (mask.count, 0, {0: ONE}):
        return None
    if any(0 in step for step in a.steps[1:]):
        return None
    rank = mask.flags.ndim
    if a.part is not None:
        source = source.map(lambda z: (z.real, z.imag)[a.part], a.dtype)
    shape = (*mask.flags.shape, *a.shape[1:])
    if (
        shape == source.shape
        and a.steps == a.buffer.owner.steps
        and not any(s != 0 for s in a.start)
    ):
        return mask, source
    inner = lambda at: [*at[:rank], *a.locate(ctx.b, [ZERO, *at[rank:]])[1:]]
    return mask, source.gathered(shape, inner)


def spread_together(ctx: Context, operands: Sequence[Any]) -> tuple[Mask, list[Any]] | None:
    """Operands that broadcast, at full size, if some are selections, all by equal masks."""
    found = [spread(ctx, operand) for operand in operands]
    selections = [(operand, one[0]) for operand, one in zip(operands, found) if one]
    if not selections:
        return None
    ndim, mask = selections[0][0].ndim, selections[0][1]
    for operand, one in zip(operands, found):
        if one:
            fits = operand.ndim == ndim and are_equal(ctx, one[0].flags, mask.flags)
        elif isinstance(operand, Tensor):
            fits = operand.ndim < ndim or (operand.ndim == ndim and operand.shape[0] == 1)
        else:
            fits = is_number(operand) or (ndim > 1 and all(map(is_number, _as_list(operand))))
        if not fits:
            return None
    return mask, [one[1] if one else operand for operand, one in zip(operands, found)]


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [None]


def _at_full_size(ctx: Context, mask: Mask, result: Lazy) -> Lazy:
    where = stretched(ctx, flags_over(ctx, mask.flags, result.ndim), result.shape)
    return lazy(ctx, materialise(ctx, needed_where(ctx, where, result)))


def elementwise(ctx: Context, compute: Callable[..., Lazy], operands: Sequence[Any]) -> Any:
    """The result of an element-wise function that cannot fail on any element."""
    if together := spread_together(ctx, operands):
        mask, full = together
        return compact(ctx, mask, _at_full_size(ctx, mask, compute(*full)))
    return finish(ctx, compute(*operands))


def update_selection(
    ctx: Context, target: Tensor, compute: Callable[..., Lazy], operands: Sequence[Any]
) -> bool:
    """Write an element-wise result into a whole selection, as `x[m] += c` does, if it is one."""
    together, room = spread_together(ctx, [target, *operands]), target.buffer.owner
    if not together or not is_same_view(target, narrow(room, 0, ZERO, target.shape[0])):
        return False
    mask, (old, *full) = together
    result = compute(*full).astype(target.dtype)
    if result.shape != old.shape or not target.writeable:
        return False
    source = _at_full_size(ctx, mask, result)
    ctx.will_write(target.buffer)
    _fill_compactly(ctx, target, mask, source)
    return True


# `y[x > 0] = x[x > 0]` computes its mask twice, so results remember how they were made.


class Recipe(NamedTuple):
    function: Any
    result: Tensor
    operands: Sequence[Any]


def note_recipe(ctx: Context, result: Any, function: Any, operands: Sequence[Any]) -> None:
    if isinstance(result, Tensor):
        about = [operand.buffer for operand in operands if isinstance(operand, Tensor)]
        ctx.remember(result.buffer, "recipe", Recipe(function, result, operands), about)


def is_ufunc_of(ctx: Context, result: Any, operands: Sequence[Tensor]) -> bool:
    """Whether a value came from one ufunc on exactly these arrays, in some order."""
    if not isinstance(result, Tensor) or not (recipe := ctx.recall(result.buffer, "recipe")):
        return False
    return recipe.result is result and {*map(id, recipe.operands)} == {*map(id, operands)}


def are_equal(ctx: Context, first: Any, second: Any, depth: int = _DEEPEST_RECIPE) -> bool:
    """Whether two operands are certain to hold the same values."""
    if isinstance(first, Scalar) and isinstance(second, Scalar):
        return (first.type, first.parts) == (second.type, second.parts)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return is_number(first) and type(first) is type(second) and repr(first) == repr(second)
    if is_same_view(first, second):
        return True
    ours, theirs = ctx.recall(first.buffer, "recipe"), ctx.recall(second.buffer, "recipe")
    if not (depth and ours and theirs and ours.result is first and theirs.result is second):
        return False
    pairs = zip(ours.operands, theirs.operands)
    return ours.function == theirs.function and all(
        are_equal(ctx, x, y, depth - 1) for x, y in pairs
    )
