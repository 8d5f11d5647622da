"""Making arrays: from numbers, from lists and from other arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from arrkernel.ir import FLOAT64
from arrkernel.library import views
from arrkernel.library.arguments import (
    as_dtype,
    fixed,
    fixed_int,
    flag,
    one_of,
    shape_of,
)
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import atoms
from arrkernel.library.lazy import (
    Lazy,
    broadcast_to,
    finish,
    lazy,
    literal,
    materialise,
    uniform,
)
from arrkernel.library.memory import allocate
from arrkernel.library.selection import elementwise
from arrkernel.library.ufuncs import CASTINGS, order_argument
from arrkernel.library.values import NUMBERS, Shape, Tensor, is_number, type_of


def _filled(ctx: Context, shape: Shape, order: Sequence[int], dtype: np.dtype, fill: Any) -> Tensor:
    if fill is None:
        return allocate(ctx.b, dtype, shape, order)
    is_unchecked = type_of(fill) is float  # Unlike assignment, `full` casts floats as arrays do.
    values = lazy(ctx, fill).astype(dtype) if is_unchecked else lazy(ctx, fill, dtype)
    if not values.ndim and len(set(parts := atoms(value := values.at(())))) == 1:
        return allocate(ctx.b, dtype, shape, order, parts[0])
    return materialise(
        ctx, broadcast_to(ctx, values if values.ndim else uniform(value), shape), order
    )


def full(ctx: Context, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Tensor:
    sizes = shape_of(ctx, shape)
    axes = range(len(sizes))[:: -1 if one_of(order, "order", ("C", "F")) == "F" else 1]
    dtype = lazy(ctx, fill_value).dtype if dtype is None else as_dtype(dtype)
    return _filled(ctx, sizes, axes, dtype, fill_value)


def full_like(
    ctx: Context,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: Any = True,
    shape: Any = None,
) -> Tensor:
    like = lazy(ctx, a)
    sizes = like.shape if shape is None else shape_of(ctx, shape)
    if len(sizes) != like.ndim:
        like = Lazy(like.dtype, sizes, like.at)
    return _filled(
        ctx, sizes, order_argument(ctx, order, like), as_dtype(dtype, like.dtype), fill_value
    )


def _constant(fill: int | None) -> Callable[..., Tensor]:
    def function(ctx: Context, shape: Any, dtype: Any = None, order: Any = "C") -> Tensor:
        return full(ctx, shape, fill, as_dtype(dtype, FLOAT64), order)

    return function


def _constant_like(fill: int | None) -> Callable[..., Tensor]:
    return lambda ctx, a, *args, **options: full_like(ctx, a, fill, *args, **options)


def _ndarray(ctx: Context, shape: Any, dtype: Any = None, *, order: Any = None) -> Tensor:
    return _constant(None)(ctx, shape, dtype, order or "C")


# Converting


def _has_order(ctx: Context, a: Tensor, order: Any) -> bool:
    if order == "A":
        return views.is_contiguous(ctx, a) or views.is_contiguous(ctx, a, "F")
    return order in ("K", None) or views.is_contiguous(ctx, a, order)


def array(
    ctx: Context,
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: Any = False,
    ndmin: Any = 0,
) -> Tensor:
    wanted, copies = dtype and as_dtype(dtype), fixed(ctx, copy, "`copy`")
    one_of(order, "order", ("K", "C", "F", "A", None))
    is_array = isinstance(object, Tensor)
    is_suitable = is_array and (wanted is None or wanted == object.dtype)
    if not copies and is_suitable and _has_order(ctx, object, None if order == "A" else order):
        result = object
    elif copies is False:
        raise WouldRaise("a copy cannot be avoided")
    elif isinstance(object, (list, tuple)) and order != "F":
        result = literal(ctx, object, wanted)
    elif is_array and object.ndim and order in ("K", None):
        result = elementwise(ctx, lambda a: lazy(ctx, a, wanted), [object])
    else:
        source = lazy(ctx, object, wanted)
        result = materialise(ctx, source, order_argument(ctx, order, source))
    missing = fixed_int(ctx, ndmin, "`ndmin`") - result.ndim
    return (
        views.with_axes(result, [*[None] * missing, *range(result.ndim)]) if missing > 0 else result
    )


def asarray(ctx: Context, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(ctx, a, dtype, copy=copy, order=order)


def _contiguous(order: str) -> Callable[..., Tensor]:
    return lambda ctx, a, dtype=None: array(ctx, a, dtype, copy=None, order=order, ndmin=1)


def astype(
    ctx: Context,
    a: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: Any = True,
    copy: Any = True,
) -> Any:
    source, wanted = lazy(ctx, a), as_dtype(dtype)
    if not np.can_cast(source.dtype, wanted, one_of(casting, "casting", CASTINGS)):
        raise WouldRaise(f"{source.dtype} cannot be cast to {wanted} by the rule {casting!r}")
    if is_number(a):
        return finish(ctx, source.astype(wanted))
    must_copy = flag(ctx, copy, "copy") or not _has_order(ctx, a, order)
    return array(ctx, a, wanted, copy=must_copy or None, order=order)


def _scalar_type(dtype: np.dtype, ctx: Context, value: Any = 0, /) -> Any:
    """`np.float32(x)` and its like, which also convert arrays."""
    if isinstance(value, Tensor) and value.ndim:
        return asarray(ctx, value, dtype)
    return finish(ctx, lazy(ctx, value, dtype))


FUNCTIONS: Functions = {
    **{kind: partial(_scalar_type, dtype) for kind, dtype in NUMBERS.items() if kind is dtype.type},
    np.zeros: _constant(0),
    np.ones: _constant(1),
    np.empty: _constant(None),
    np.ndarray: _ndarray,
    np.full: full,
    np.zeros_like: _constant_like(0),
    np.ones_like: _constant_like(1),
    np.empty_like: _constant_like(None),
    np.full_like: full_like,
    np.array: array,
    np.asarray: asarray,
    np.asanyarray: asarray,
    np.ascontiguousarray: _contiguous("C"),
    np.asfortranarray: _contiguous("F"),
    np.copy: lambda ctx, a, order="K": array(ctx, a, order=order),
    np.astype: lambda ctx, x, dtype, /, *, copy=True: astype(ctx, x, dtype, copy=copy),
}
