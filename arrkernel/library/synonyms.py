"""Functions that are others under another name, most of them the array API standard's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.library import creation, products, signals, statistics, views
from arrkernel.library.arguments import shape_of, size_of
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.lazy import broadcast_shapes, lazy, tensor
from arrkernel.library.values import Tensor, python_int


def _outer(ctx: Context, x1: Any, x2: Any, /) -> Any:
    if any(lazy(ctx, x).ndim != 1 for x in (x1, x2)):
        raise WouldRaise("np.linalg.outer needs vectors")
    return products.outer(ctx, x1, x2)


def _of_the_last_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ctx, x, /, *, offset=0, **options: function(ctx, x, offset, -2, -1, **options)


def _matrix_norm(ctx: Context, x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return statistics.norm(ctx, x, ord, (-2, -1), keepdims)


def _fromiter(ctx: Context, iter: Any, dtype: Any, count: Any = None) -> Tensor:
    """The front end makes a generator into an array first. That is cast as a whole, which only
    gives the same as casting each item if nothing can fail to fit."""
    items = lazy(ctx, iter)
    result = creation.array(ctx, iter, dtype)
    if items.ndim != 1 or not (result.dtype.kind in "fc" or np.can_cast(items.dtype, result.dtype)):
        raise CompileError("np.fromiter compiles for numbers that its dtype can hold")
    if items.dtype.kind == "c" != result.dtype.kind:
        raise CompileError("np.fromiter of complex numbers compiles for a complex dtype")
    if count is not None:
        ctx.require(ctx.b.op("eq", size_of(ctx, count), items.size), "`count` is not the length")
    return result


def _broadcast_shapes(ctx: Context, /, *shapes: Any) -> tuple[Any, ...]:
    return tuple(map(python_int, broadcast_shapes(ctx, [shape_of(ctx, one) for one in shapes])))


def _ediff1d(ctx: Context, ary: Any) -> Any:
    flat = views.flattened(tensor(ctx, ary))
    if flat.dtype.kind == "b":
        raise WouldRaise("booleans cannot be subtracted")
    return signals.diff(ctx, flat)


FUNCTIONS: Functions = {
    np.linalg.matmul: lambda ctx, x1, x2, /: products.matmul(ctx, x1, x2),
    np.linalg.vecdot: products.vecdot,
    np.linalg.outer: _outer,
    np.linalg.tensordot: lambda ctx, x1, x2, /, *, axes=2: products.tensordot(ctx, x1, x2, axes),
    np.linalg.cross: lambda ctx, x1, x2, /, *, axis=-1: products.cross(ctx, x1, x2, axis=axis),
    np.linalg.trace: _of_the_last_axes(products.trace),
    np.linalg.diagonal: _of_the_last_axes(views.diagonal),
    np.linalg.matrix_transpose: views.matrix_transpose,
    np.linalg.matrix_norm: _matrix_norm,
    np.broadcast_shapes: _broadcast_shapes,
    np.ediff1d: _ediff1d,
    np.fromiter: _fromiter,
}
