"""Arrays as formulas of their indices, from which the library's functions are built.

A `Lazy` lives only inside one call of the library. Its elements are computed where `at` is called,
so a function composed of several steps still becomes one sweep, when it is `materialise`d.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import FLOAT64, INT64, ONE, TRUE, ZERO, Atom, Const, Term
from arrkernel.library.arguments import describe, supported
from arrkernel.library.context import Context, WouldRaise
from arrkernel.library.elements import Element, atoms, cast, constant, element, known, select
from arrkernel.library.memory import Indices, allocate, load, points, store
from arrkernel.library.numbers import convert, dtype_of, element_of, number, settle
from arrkernel.library.values import Range, Shape, Tensor, is_number

MOST_LITERAL_ITEMS = 4096
_MOST_SELECTED_ITEMS = 8
_COST_OF_A_BRANCH = 30  # In additions, as `ScalarOp.cost` counts.
_NO_BROADCAST = "the shapes do not broadcast"

Layout = tuple[int, ...]  # The likely magnitude of each stride, or 0 where it says nothing.


@dataclass(frozen=True, eq=False)
class Lazy:
    dtype: np.dtype
    shape: Shape
    at: Callable[[Indices], Element]
    layouts: tuple[Layout, ...] = ()  # Of the operands, which decide the result's.
    reads: tuple[Tensor, ...] | None = None  # If known: all it reads, element by element.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Atom:
        return ir.product(self.shape)

    @property
    def order(self) -> list[int]:
        return memory_order(self.ndim, self.layouts)

    def map(self, formula: Callable[[Element], Element], dtype: np.dtype | None = None) -> Lazy:
        return replace(self, dtype=dtype or self.dtype, at=lambda at: formula(self.at(at)))

    def astype(self, dtype: np.dtype) -> Lazy:
        return self if dtype == self.dtype else self.map(lambda x: cast(x, dtype), dtype)

    def gathered(self, shape: Sequence[Atom], source: Callable[[Indices], Indices]) -> Lazy:
        """An array of another shape, whose element at `indices` is ours at `source(indices)`."""
        layouts = self.layouts if len(shape) == self.ndim else ()
        return Lazy(self.dtype, tuple(shape), lambda at: self.at(source(at)), layouts)

    def with_axes(self, axes: Sequence[int | None]) -> Lazy:
        """Our axes in another order. None adds an axis of size one; one left out is read at 0."""
        where = {axis: k for k, axis in enumerate(axes)}
        source = lambda at: [at[where[k]] if k in where else ZERO for k in range(self.ndim)]
        shape = tuple(ONE if axis is None else self.shape[axis] for axis in axes)
        layouts = [tuple(0 if axis is None else one[axis] for axis in axes) for one in self.layouts]
        return replace(self.gathered(shape, source), layouts=tuple(layouts))


def layout_of(tensor: Tensor) -> Layout:
    pairs = zip(tensor.shape, tensor.strides)
    return tuple(0 if size == 1 else abs(stride.estimate()) for size, stride in pairs)


def memory_order(ndim: int, layouts: Sequence[Layout]) -> list[int]:
    """NumPy's order "K", slowest axis first: an insertion sort in which C order wins conflicts."""
    fastest_first: list[int] = []
    for axis in reversed(range(ndim)):
        position = len(fastest_first)
        for k, other in reversed([*enumerate(fastest_first)]):
            votes = [one[other] > one[axis] for one in layouts if one[other] and one[axis]]
            if votes and not all(votes):
                break
            position = k if votes else position
        fastest_first.insert(position, axis)
    return fastest_first[::-1]


def counting(ctx: Context, count: Atom, start: Atom = ZERO, step: Atom = ONE) -> Lazy:
    return Lazy(INT64, (count,), lambda at: Term(ctx.b, start + at[0] * step), reads=())


def uniform(value: Element, shape: Sequence[Atom] = ()) -> Lazy:
    return Lazy(value.dtype, tuple(shape), lambda at: value, reads=())


def lazy(ctx: Context, value: Any, dtype: np.dtype | None = None) -> Lazy:
    """Anything that `np.asarray` takes, cast as it would."""
    if isinstance(value, Tensor):
        layouts = (layout_of(value),) if value.ndim > 1 else ()
        found = Lazy(value.dtype, value.shape, lambda at: load(ctx.b, value, at), layouts, (value,))
    elif isinstance(value, Lazy):
        found = value
    elif is_number(value):
        return uniform(convert(ctx, value, dtype, wraps=True) if dtype else element_of(ctx, value))
    elif isinstance(value, Range):
        found = counting(ctx, value.count, value.start, value.step)
    elif isinstance(value, range):
        found = counting(ctx, Const(len(value)), Const(value.start), Const(value.step))
        found = found if value else found.astype(FLOAT64)
    elif isinstance(value, (list, tuple)):
        return _short_list(ctx, value, dtype) or lazy(ctx, literal(ctx, value, dtype))
    else:
        raise CompileError(f"a {describe(value)} is not an array or a number that compiles")
    return found.astype(dtype or found.dtype)


def tensor(ctx: Context, value: Any) -> Tensor:
    """`np.asarray(value)`."""
    if isinstance(value, (list, tuple)):
        return literal(ctx, value)
    return value if isinstance(value, Tensor) else materialise(ctx, lazy(ctx, value))


def materialise(ctx: Context, source: Lazy, order: Sequence[int] | None = None) -> Tensor:
    order = source.order if order is None else order
    result = allocate(ctx.b, source.dtype, source.shape, order)
    with points(ctx.b, source.shape, order) as at:
        store(ctx.b, result, at, source.at(at))
    return result


def finish(ctx: Context, source: Lazy) -> Any:
    """A function's result: a new array, or a NumPy scalar if it has no axes."""
    return materialise(ctx, source) if source.ndim else number(source.at(()))


def copy(ctx: Context, source: Tensor | Lazy) -> Tensor:
    return materialise(ctx, lazy(ctx, source))


# Lists


def _leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, (list, tuple)) and value:
        for position, item in enumerate(value):
            yield from _leaves(item, (*path, position))
    else:
        yield path, value


def _nested_shape(ctx: Context, value: Any) -> Shape:
    if not isinstance(value, (list, tuple)):
        return () if is_number(value) else lazy(ctx, value).shape
    first, *others = [_nested_shape(ctx, item) for item in value] or [()]
    for other in others:
        require_same_shape(ctx, first, other, "the items of a list differ in shape")
    return (Const(len(value)), *first)


def _common_dtype(ctx: Context, items: Sequence[Any]) -> np.dtype:
    dtypes = {
        dtype_of(settle(ctx, item, by=dtype_of)) if is_number(item) else lazy(ctx, item).dtype
        for item in items
    }
    return supported(np.result_type(*dtypes)) if dtypes else FLOAT64


def _short_list(ctx: Context, items: Sequence[Any], dtype: np.dtype | None) -> Lazy | None:
    """A few numbers need no memory: the index selects one."""
    if not (0 < len(items) <= _MOST_SELECTED_ITEMS and all(map(is_number, items))):
        return None
    dtype = dtype or _common_dtype(ctx, items)
    *others, last = [convert(ctx, item, dtype) for item in items]

    def at(indices: Indices) -> Element:
        found = last
        for position, value in enumerate(others):
            found = select(Term(ctx.b, indices[0]).eq(position), value, found)
        return found

    return Lazy(dtype, (Const(len(items)),), at, reads=())


def literal(ctx: Context, value: Sequence[Any], dtype: np.dtype | None = None) -> Tensor:
    """`np.array` of nested lists of numbers and arrays. One sweep writes all the arrays."""
    leaves = [leaf for leaf in _leaves(value) if not isinstance(leaf[1], (list, tuple))]
    if len(leaves) > MOST_LITERAL_ITEMS:
        raise CompileError(f"a list of over {MOST_LITERAL_ITEMS} items; make it an array first")
    shape = _nested_shape(ctx, value)
    dtype = dtype or _common_dtype(ctx, [item for _, item in leaves])
    result = allocate(ctx.b, dtype, shape)
    by_depth: dict[int, list[tuple[list[Atom], Lazy]]] = {}
    for path, item in leaves:
        source = uniform(convert(ctx, item, dtype)) if is_number(item) else lazy(ctx, item, dtype)
        by_depth.setdefault(len(path), []).append(([*map(Const, path)], source))
    for depth, items in by_depth.items():
        with points(ctx.b, shape[depth:]) as at:
            for prefix, source in items:
                store(ctx.b, result, prefix + at, source.at(at))
    return result


# Broadcasting


def require_same_shape(ctx: Context, first: Shape, second: Shape, reason: str) -> None:
    if len(first) != len(second):
        raise WouldRaise(reason)
    for size, other in zip(first, second):
        if size != other:
            ctx.require(ctx.b.op("eq", size, other), reason)


def _require_stretches(ctx: Context, size: Atom, target: Atom) -> None:
    if size == target or size == 1:
        return
    is_equal, is_one = Term(ctx.b, size).eq(target), Term(ctx.b, size).eq(1)
    if known(is_one) is not None or not ctx.speculate(is_equal.atom, "sizes are equal"):
        ctx.require((is_equal | is_one).atom, _NO_BROADCAST)


def _common_size(ctx: Context, first: Atom, second: Atom) -> Atom:
    if first == second or 1 in (first, second):
        return second if first == 1 else first
    if isinstance(second, Const):
        first, second = second, first
    left, right = Term(ctx.b, first), Term(ctx.b, second)
    if known(left.eq(1)) is False:
        _require_stretches(ctx, second, first)
        return first
    if ctx.speculate(left.eq(right).atom, "sizes are equal"):
        return first
    ctx.require((left.eq(right) | left.eq(1) | right.eq(1)).atom, _NO_BROADCAST)
    return left.eq(1).select(right, left).atom


def broadcast_shapes(ctx: Context, shapes: Sequence[Shape]) -> Shape:
    result: list[Atom] = [ONE] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = _common_size(ctx, result[axis], size)
    return tuple(result)


def require_broadcasts_to(ctx: Context, shape: Shape, target: Shape) -> None:
    if len(shape) > len(target):
        raise WouldRaise(_NO_BROADCAST)
    for size, wanted in zip(shape[::-1], target[::-1]):
        _require_stretches(ctx, size, wanted)


def index_scale(ctx: Context, size: Atom, target: Atom) -> Atom:
    """0 where an axis is stretched to the target's size, and else 1."""
    if size == target or size == 1:
        return ONE if size == target else ZERO
    is_same = ctx.b.op("eq", size, target) == TRUE
    return ONE if is_same else ctx.b.cast(ctx.b.op("ne", size, 1), INT64)


def stretched(ctx: Context, source: Lazy, shape: Shape) -> Lazy:
    """An array broadcast to a shape that it is known to fit."""
    if source.shape == shape:
        return source
    added = len(shape) - source.ndim
    scales = [index_scale(ctx, size, target) for size, target in zip(source.shape, shape[added:])]
    inner = lambda at: [k if by is ONE else k * by for k, by in zip(at[added:], scales)]
    layouts = tuple((0,) * added + layout for layout in source.layouts)
    return Lazy(source.dtype, shape, lambda at: source.at(inner(at)), layouts, source.reads)


def broadcast_to(ctx: Context, source: Lazy, shape: Shape) -> Lazy:
    require_broadcasts_to(ctx, source.shape, shape)
    return stretched(ctx, source, shape)


def zipped(ctx: Context, formula: Callable[..., Element], dtype: np.dtype, *operands: Lazy) -> Lazy:
    """A formula of the elements of arrays that broadcast together."""
    shape = broadcast_shapes(ctx, [operand.shape for operand in operands])
    parts = [stretched(ctx, operand, shape) for operand in operands]
    layouts = tuple({layout: None for part in parts for layout in part.layouts})
    is_tracked = all(part.reads is not None for part in parts)
    reads = tuple(read for part in parts for read in part.reads or ()) if is_tracked else None
    return Lazy(dtype, shape, lambda at: formula(*[part.at(at) for part in parts]), layouts, reads)


def needed_where(ctx: Context, flags: Lazy, source: Lazy) -> Lazy:
    """`source`, right where the flags hold. Cheap work is done everywhere, with no branch."""
    b = ctx.b

    def at(indices: Indices) -> Element:
        compute = lambda: atoms(source.at(indices))
        ops = [statement for statement in ir.walk(b.block(compute)) if isinstance(statement, ir.Op)]
        if sum(ir.OPS[op.op].cost for op in ops) < _COST_OF_A_BRANCH:
            return source.at(indices)
        nothing = lambda: atoms(constant(b, 0, source.dtype))
        return element(b, b.branch(flags.at(indices).atom, compute, nothing))

    return replace(source, at=at)


# Writing


def begin_write(ctx: Context, target: Tensor) -> None:
    if not target.writeable:
        raise WouldRaise("an array is read-only")
    ctx.will_write(target.buffer)


def is_same_view(first: Tensor, second: Tensor) -> bool:
    fields = ("buffer", "frame", "part", "shape", "start", "steps")
    return first is second or all(getattr(first, f) == getattr(second, f) for f in fields)


def detached(ctx: Context, source: Lazy, target: Tensor, in_step: bool = False) -> Lazy:
    """`source`, safe to read while `target` is written: `in_step` if at the very same indices."""
    if source.reads is not None and not any(
        read.buffer.may_overlap(target.buffer) and not (in_step and is_same_view(read, target))
        for read in source.reads
    ):
        return source
    return lazy(ctx, materialise(ctx, source)) if source.ndim else uniform(source.at(()))


def without_spare_axes(ctx: Context, source: Lazy, ndim: int) -> Lazy:
    """Assignment drops leading axes of size one."""
    spare = max(source.ndim - ndim, 0)
    require_same_shape(ctx, source.shape[:spare], (ONE,) * spare, _NO_BROADCAST)
    return source.with_axes(range(spare, source.ndim)) if spare else source


def assign(ctx: Context, target: Tensor, source: Lazy, where: Lazy | None = None) -> None:
    """`target[...] = source`, or only where a mask holds, as if all were read before any write."""
    source = without_spare_axes(ctx, source.astype(target.dtype), target.ndim)
    require_broadcasts_to(ctx, source.shape, target.shape)
    source = stretched(ctx, detached(ctx, source, target, in_step=True), target.shape)
    old = lazy(ctx, target)
    if where is not None:
        where = broadcast_to(ctx, detached(ctx, where, target, in_step=True), target.shape)
        source = zipped(ctx, select, target.dtype, where, needed_where(ctx, where, source), old)
    begin_write(ctx, target)
    with points(ctx.b, target.shape, old.order) as at:
        store(ctx.b, target, at, source.at(at))


def deliver(ctx: Context, result: Lazy, out: Any) -> Any:
    """Return a result, through `out` if that is given."""
    if out is None:
        return finish(ctx, result)
    if not isinstance(out, Tensor) or out.dtype != result.dtype:
        raise CompileError(f"`out` must be an array of the result's dtype, {result.dtype}")
    require_same_shape(ctx, out.shape, result.shape, "`out` has the wrong shape")
    assign(ctx, out, result)
    return out
