"""Matrix products. Each is a contraction: operands whose axes have labels, as in `einsum`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, ONE, Atom, Const
from arrkernel.library import views
from arrkernel.library.arguments import (
    as_dtype,
    axes_of,
    fixed,
    several,
    supported,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Complex, Element, constant
from arrkernel.library.folds import Monoid
from arrkernel.library.lazy import (
    Lazy,
    broadcast_shapes,
    deliver,
    finish,
    lazy,
    materialise,
    require_same_shape,
    stretched,
    tensor,
)
from arrkernel.library.memory import Indices, allocate, points, store
from arrkernel.library.reductions import total
from arrkernel.library.ufuncs import apply, call_ufunc
from arrkernel.library.values import Tensor

Labels = Sequence[Hashable]
_MISMATCH = "the operands of a product do not match in shape"


def term(x: Element, y: Element) -> Element:
    """A product that is about to be summed."""
    if isinstance(x, Complex):
        return x * y
    return x.op({"f": "dot_mul", "b": "and"}.get(x.dtype.kind, "mul"), y)


def contract(
    ctx: Context,
    operands: Sequence[tuple[Lazy, Labels]],
    kept: Labels,
    stretchy: Labels = (),
    dtype: np.dtype | None = None,
) -> Lazy:
    """The sum of products over the labels that are not `kept`. Those in `stretchy` broadcast."""
    dtype = dtype or supported(np.result_type(*[array.dtype for array, _ in operands]))
    sizes: dict[Hashable, Atom] = {}
    for array, labels in operands:
        for label, size in zip(labels, array.shape, strict=True):
            if label in stretchy:
                (sizes[label],) = broadcast_shapes(ctx, [(sizes.get(label, ONE),), (size,)])
            else:
                require_same_shape(ctx, (sizes.setdefault(label, size),), (size,), _MISMATCH)
    summed = [label for label in sizes if label not in kept]
    factors = [
        (stretched(ctx, array.astype(dtype), tuple(sizes[label] for label in labels)), labels)
        for array, labels in operands
    ]
    monoid = Monoid.of_ufunc(ctx, np.add, dtype)

    def at(outer: Indices) -> Element:
        def product(inner: Indices) -> list[Atom]:
            index = dict(zip([*kept, *summed], [*outer, *inner]))
            values = [array.at([index[label] for label in labels]) for array, labels in factors]
            return monoid.parts([functools.reduce(term, values)])

        parts = monoid.fold([sizes[label] for label in summed], product)
        return monoid.elements(monoid.joined(monoid.parts([constant(ctx.b, 0, dtype)]), parts))[0]

    return Lazy(dtype, tuple(sizes[label] for label in kept), at)


def _batched(
    ctx: Context, x1: Any, x2: Any, left_core: str, right_core: str, conjugates: bool = False
) -> Lazy:
    """A product over the last axes, which have these labels. The label k is summed."""
    left, right = lazy(ctx, x1), lazy(ctx, x2)
    if left.ndim < len(left_core) or right.ndim < len(right_core):
        raise WouldRaise("an operand of a product has too few axes")
    left = apply(ctx, np.conjugate, left) if conjugates and left.dtype.kind == "c" else left
    batches = [range(len(core) - a.ndim, 0) for a, core in ((left, left_core), (right, right_core))]
    batch = [*max(batches, key=len)]
    operands = [(left, [*batches[0], *left_core]), (right, [*batches[1], *right_core])]
    return contract(ctx, operands, [*batch, *(left_core + right_core).replace("k", "")], batch)


def matmul(ctx: Context, x1: Any, x2: Any, /, out: Any = None) -> Any:
    left, right = lazy(ctx, x1), lazy(ctx, x2)
    cores = "ik" if left.ndim > 1 else "k", "kj" if right.ndim > 1 else "k"
    return deliver(ctx, _batched(ctx, left, right, *cores), out)


def _summed_over(ctx: Context, left: Lazy, right: Lazy, ours: Labels, theirs: Labels) -> Lazy:
    first = [("left", axis) for axis in range(left.ndim)]
    shared = {axis: ("left", other) for other, axis in zip(ours, theirs)}
    second = [shared.get(axis, ("right", axis)) for axis in range(right.ndim)]
    kept = [label for label in first + second if label not in shared.values()]
    return contract(ctx, [(left, first), (right, second)], kept)


def dot(ctx: Context, a: Any, b: Any, out: Any = None) -> Any:
    left, right = lazy(ctx, a), lazy(ctx, b)
    if isinstance(out, Tensor) and not views.is_contiguous(ctx, out):
        raise WouldRaise("np.dot needs a contiguous `out`")
    if not (left.ndim and right.ndim):
        return deliver(ctx, apply(ctx, np.multiply, left, right), out)
    return deliver(
        ctx, _summed_over(ctx, left, right, [left.ndim - 1], [max(right.ndim - 2, 0)]), out
    )


def inner(ctx: Context, a: Any, b: Any, /) -> Any:
    left, right = lazy(ctx, a), lazy(ctx, b)
    if not (left.ndim and right.ndim):
        return dot(ctx, left, right)
    return finish(ctx, _summed_over(ctx, left, right, [left.ndim - 1], [right.ndim - 1]))


def _flat(ctx: Context, a: Any) -> Tensor:
    return views.flattened(tensor(ctx, a))


def vdot(ctx: Context, a: Any, b: Any, /) -> Any:
    return finish(ctx, _batched(ctx, _flat(ctx, a), _flat(ctx, b), "k", "k", conjugates=True))


def vecdot(ctx: Context, x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    left, right = (views.moveaxis(ctx, x, axis, -1) for x in (x1, x2))
    return finish(ctx, _batched(ctx, left, right, "k", "k", conjugates=True))


def outer(ctx: Context, a: Any, b: Any, out: Any = None) -> Any:
    column = views.with_axes(_flat(ctx, a), [0, None])
    return call_ufunc(np.multiply, ctx, column, _flat(ctx, b), out=out)


def tensordot(ctx: Context, a: Any, b: Any, axes: Any = 2) -> Tensor:
    left, right, axes = lazy(ctx, a), lazy(ctx, b), fixed(ctx, axes, "the axes")
    if not isinstance(axes, (tuple, list)):
        axes = range(-axes, 0), range(axes)
    if len(axes) != 2 or len(several(axes[0])) != len(several(axes[1])):
        raise WouldRaise(_MISMATCH)
    ours, theirs = axes_of(ctx, axes[0], left.ndim), axes_of(ctx, axes[1], right.ndim)
    return materialise(ctx, _summed_over(ctx, left, right, ours, theirs))


def kron(ctx: Context, a: Any, b: Any) -> Any:
    left, right = lazy(ctx, a), lazy(ctx, b)
    ndim = max(left.ndim, right.ndim)
    padded = lambda x: [*[None] * (ndim - x.ndim), *range(x.ndim)]
    left = left.with_axes([axis for k in padded(left) for axis in (k, None)])
    right = right.with_axes([axis for k in padded(right) for axis in (None, k)])
    blocks = apply(ctx, np.multiply, left, right)
    if not ndim:
        return finish(ctx, blocks)
    shape = [*map(operator.mul, blocks.shape[::2], blocks.shape[1::2])]
    return views.reshaped(ctx, materialise(ctx, blocks, range(2 * ndim)), shape)


def trace(
    ctx: Context, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None
) -> Any:
    return total(ctx, views.diagonal(ctx, a, offset, axis1, axis2), -1, dtype)


def cross(
    ctx: Context,
    a: Any,
    b: Any,
    axisa: Any = -1,
    axisb: Any = -1,
    axisc: Any = -1,
    axis: Any = None,
) -> Tensor:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    left, right = views.moveaxis(ctx, a, axisa, -1), views.moveaxis(ctx, b, axisb, -1)
    for vectors in (left, right):
        ctx.require(ctx.b.op("eq", vectors.shape[-1], 3), "np.cross needs vectors of three")
    dtype = supported(np.result_type(left.dtype, right.dtype))
    if dtype == BOOL:
        raise WouldRaise("booleans cannot be subtracted")
    shape = broadcast_shapes(ctx, [left.shape[:-1], right.shape[:-1]])

    def components(vectors: Tensor, at: Indices) -> list[Element]:
        rows = [views.take_row(vectors, Const(k), vectors.ndim - 1) for k in range(3)]
        return [stretched(ctx, lazy(ctx, row, dtype), shape).at(at) for row in rows]

    result = allocate(ctx.b, dtype, (*shape, Const(3)))
    with points(ctx.b, shape) as at:
        u, v = components(left, at), components(right, at)
        for k in range(3):
            store(ctx.b, result, [*at, Const(k)], u[k - 2] * v[k - 1] - u[k - 1] * v[k - 2])
    return result if axisc == -1 else views.moveaxis(ctx, result, -1, axisc)


def multi_dot(ctx: Context, arrays: Any) -> Any:
    if not isinstance(arrays, (list, tuple)) or not 2 <= len(arrays) <= 32:
        raise CompileError("multi_dot compiles for a list of 2 to 32 arrays")
    factors: list[tuple[Lazy, Labels]] = []
    for k, array in enumerate(lazy(ctx, one) for one in arrays):
        is_end_vector = array.ndim == 1 and k in (0, len(arrays) - 1)
        if array.ndim != 2 and not is_end_vector:
            raise WouldRaise("multi_dot needs matrices")
        factors.append((array, [max(k, 1)] if is_end_vector else [k, k + 1]))
    for (x, _), (y, _) in itertools.pairwise(factors):
        require_same_shape(ctx, x.shape[-1:], y.shape[:1], _MISMATCH)
    kept = [end for end in (0, len(arrays)) if any(end in labels for _, labels in factors)]
    _pairwise(ctx, factors, kept)
    return finish(ctx, contract(ctx, factors, kept))


def matrix_power(ctx: Context, a: Any, n: Any) -> Any:
    a, times = tensor(ctx, a), fixed(ctx, n, "a matrix's exponent")
    if not isinstance(times, (int, np.integer)) or times < 1:
        raise CompileError("matrix_power compiles for a positive exponent")
    require_same_shape(ctx, a.shape[-2:-1], a.shape[-1:], "the matrix is not square")
    if times == 1:
        return a
    half = matrix_power(ctx, matmul(ctx, a, a), times // 2)
    return matmul(ctx, half, a) if times % 2 else half


# einsum


def _labels(term: str, ndim: int) -> list[Hashable]:
    """The axes of an ellipsis are numbered back from -1."""
    before, ellipsis, after = term.partition("...")
    hidden = ndim - len(before + after)
    if (
        not set(before + after) <= set(string.ascii_letters)
        or hidden < 0
        or (hidden and not ellipsis)
    ):
        raise WouldRaise(f"the einsum subscripts {term!r} do not fit their operand")
    return [*before, *range(-hidden, 0), *after]


def _pairwise(ctx: Context, operands: list[tuple[Lazy, Labels]], kept: Labels) -> None:
    """Contract the pair that takes the least work, until two operands are left."""
    while len(operands) > 2:

        def cost(pair: tuple[int, int]) -> tuple[bool, int]:
            (x, ours), (y, theirs) = operands[pair[0]], operands[pair[1]]
            sizes = dict(zip([*ours, *theirs], x.shape + y.shape))
            return not {*ours} & {*theirs}, math.prod(size.estimate() for size in sizes.values())

        pairs = [(i, j) for j in range(len(operands)) for i in range(j)]
        chosen = [operands.pop(k) for k in reversed(min(pairs, key=cost))]
        needed = {*kept, *[label for _, labels in operands for label in labels]}
        own = [*{label: None for _, labels in chosen for label in labels}]
        labels = [label for label in own if label in needed]
        operands.append((lazy(ctx, materialise(ctx, contract(ctx, chosen, labels, own))), labels))


def _spelt_out(ctx: Context, given: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and operands of an einsum in which a list of numbers follows each operand."""

    def spell(numbers: Any) -> str:
        letters: dict[Any, str] = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))
        letters[...] = "..."
        labels = fixed(ctx, numbers, "einsum's subscripts")
        if not isinstance(labels, (tuple, list)) or not all(
            type(k) in (int, type(...)) and k in letters for k in labels
        ):
            raise CompileError("einsum compiles with a string, or with lists of ints")
        return "".join(letters[k] for k in labels)

    output = f"->{spell(given[-1])}" if len(given) % 2 else ""
    return ",".join(map(spell, given[1::2])) + output, given[:-1:2]


def einsum(
    ctx: Context,
    subscripts: Any,
    /,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    optimize: Any = False,
) -> Any:
    if not isinstance(subscripts, str):
        subscripts, operands = _spelt_out(ctx, (subscripts, *operands))
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    arrays = [lazy(ctx, operand) for operand in operands]
    if len(inputs.split(",")) != len(arrays):
        raise WouldRaise("einsum has a different number of subscripts and operands")
    labelled = [(a, _labels(term, a.ndim)) for a, term in zip(arrays, inputs.split(","))]
    used = [label for _, labels in labelled for label in labels]
    hidden = len({label for label in used if isinstance(label, int)})
    if not arrow:
        output = "..." + "".join(
            sorted(k for k in used if isinstance(k, str) and used.count(k) == 1)
        )
    kept = _labels(output, len(output.replace("...", "")) + hidden)
    if len(set(kept)) < len(kept) or not set(kept) <= set(used):
        raise WouldRaise("einsum's output has a repeated or unknown subscript")
    for array, labels in labelled:
        repeated = tuple(array.shape[labels.index(label)] for label in labels)
        require_same_shape(ctx, array.shape, repeated, _MISMATCH)
    if len(arrays) == 1 and set(kept) == set(used) and kept and out is None and dtype is None:
        a, labels = tensor(ctx, operands[0]), labelled[0][1]
        steps = [{k: ONE for k, other in enumerate(labels) if other == label} for label in kept]
        return views.derive(a, [a.shape[labels.index(label)] for label in kept], steps)
    common = as_dtype(dtype, np.result_type(*[array.dtype for array in arrays]))
    if not all(np.can_cast(array.dtype, common) for array in arrays):
        raise WouldRaise(f"an operand of einsum cannot be cast safely to {common}")
    factors: list[tuple[Lazy, Labels]] = [(a.astype(common), labels) for a, labels in labelled]
    if fixed(ctx, optimize, "`optimize`"):
        _pairwise(ctx, factors, kept)
    return deliver(ctx, contract(ctx, factors, kept, used), out)


FUNCTIONS: Functions = {
    np.matmul: matmul,
    np.linalg.matmul: matmul,
    np.dot: dot,
    np.inner: inner,
    np.vdot: vdot,
    np.vecdot: vecdot,
    np.outer: outer,
    np.tensordot: tensordot,
    np.kron: kron,
    np.linalg.multi_dot: multi_dot,
    np.trace: trace,
    np.cross: cross,
    np.einsum: einsum,
    np.linalg.matrix_power: matrix_power,
    np.matvec: lambda ctx, x1, x2, /: finish(ctx, _batched(ctx, x1, x2, "ik", "k")),
    np.vecmat: lambda ctx, x1, x2, /: finish(ctx, _batched(ctx, x1, x2, "k", "kj", True)),
}
