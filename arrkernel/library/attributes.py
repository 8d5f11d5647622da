"""The attributes and methods of arrays and numbers, and NumPy's questions about types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import INT64
from arrkernel.library import (
    creation,
    indexing,
    pointwise,
    products,
    rearranging,
    reductions,
    signals,
    statistics,
    views,
)
from arrkernel.library.arguments import as_dtype, axis_of, describe, unwrap
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Complex, is_finite
from arrkernel.library.lazy import lazy, tensor
from arrkernel.library.numbers import distribute, element_of, number, settle
from arrkernel.library.operators import evaluate
from arrkernel.library.python_numbers import as_python, python_number
from arrkernel.library.sequences import Flat
from arrkernel.library.ufuncs import call_ufunc
from arrkernel.library.values import (
    Method,
    Range,
    Symbolic,
    Tensor,
    is_number,
    python_int,
    type_of,
)

Function = Callable[..., Any]


def _shape(ctx: Context, a: Any) -> tuple[Any, ...]:
    return tuple(map(python_int, lazy(ctx, a).shape))


def _size(ctx: Context, a: Any, axis: Any = None) -> Any:
    array = lazy(ctx, a)
    return python_int(array.size if axis is None else array.shape[axis_of(ctx, axis, array.ndim)])


def _strides(ctx: Context, a: Any) -> tuple[Any, ...]:
    array = tensor(ctx, a)
    # NumPy's stride along an axis of one element, or none, follows no rule.
    ctx.require(
        ctx.all_of(ctx.b.op("lt", 1, size) for size in array.shape), "an axis has no stride"
    )
    return tuple(python_int(stride * array.buffer.array.dtype.itemsize) for stride in array.strides)


def _tuple_or_arguments(function: Function) -> Function:
    """For `a.reshape(2, 3)`, which is `a.reshape((2, 3))`."""
    return lambda ctx, a, *args, **options: function(
        ctx, a, args[0] if len(args) == 1 else args or None, **options
    )


def _item(ctx: Context, a: Any, *args: Any) -> Any:
    array = tensor(ctx, a)
    if not args:
        ctx.require(ctx.b.op("eq", array.size, 1), "only an array of one element has an item")
    is_flat = len(args) < 2 and not any(isinstance(arg, tuple) for arg in args)
    key = args[0] if len(args) == 1 else args or 0
    value = indexing.getitem(ctx, views.flattened(array) if is_flat else array, key)
    if not is_number(value):
        raise WouldRaise("item needs an index for each axis")
    return as_python(ctx, value)


def _fill(ctx: Context, a: Tensor, value: Any) -> None:
    if not is_number(value := unwrap(ctx, value)):
        raise CompileError("fill compiles for a number")
    indexing.setitem(ctx, a, ..., value)


def _view(ctx: Context, a: Any, dtype: Any = None) -> Any:
    if is_number(a) and dtype is not None:
        x, wanted = element_of(ctx, a), as_dtype(dtype)
        if wanted.itemsize == x.dtype.itemsize and not {wanted.kind, x.dtype.kind} & {*"bc"}:
            return number(x.bitcast(wanted))
    if not isinstance(a, Tensor) or as_dtype(dtype, a.dtype) != a.dtype:
        raise CompileError("viewing an array as another dtype does not compile; use astype")
    return views.with_axes(a, range(a.ndim))


def _conjugate(ctx: Context, a: Any) -> Any:
    return call_ufunc(np.conjugate, ctx, a) if lazy(ctx, a).dtype.kind == "c" else a


def _clip(ctx: Context, a: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
    return pointwise.clip(ctx, a, min, max, out)


_PROPERTIES: dict[str, Function] = {
    "shape": _shape,
    "size": _size,
    "ndim": lambda ctx, a: lazy(ctx, a).ndim,
    "dtype": lambda ctx, a: lazy(ctx, a).dtype,
    "itemsize": lambda ctx, a: lazy(ctx, a).dtype.itemsize,
    "nbytes": lambda ctx, a: python_int(lazy(ctx, a).size * lazy(ctx, a).dtype.itemsize),
    "strides": _strides,
    "T": lambda ctx, a: views.transpose(ctx, a) if isinstance(a, Tensor) else a,
    "mT": views.matrix_transpose,
    "real": pointwise.part(0),
    "imag": pointwise.part(1),
    "flat": lambda ctx, a: Flat(views.flattened(tensor(ctx, a))),
}
_LIKE_FUNCTIONS = {
    indexing: "nonzero take put",
    pointwise: "round",
    products: "dot trace",
    rearranging: "repeat",
    reductions: "sum prod min max argmin argmax cumsum cumprod",
    signals: "searchsorted",
    statistics: "mean var std",
    views: "ravel swapaxes squeeze diagonal",
}
METHODS: dict[str, Function] = {
    **{
        name: module.FUNCTIONS[getattr(np, name)]
        for module, names in _LIKE_FUNCTIONS.items()
        for name in names.split()
    },
    "reshape": _tuple_or_arguments(views.reshape),
    "transpose": lambda ctx, a, *axes: (
        a if is_number(a) else _tuple_or_arguments(views.transpose)(ctx, a, *axes)
    ),
    "any": reductions.with_dtype(np.logical_or),
    "all": reductions.with_dtype(np.logical_and),
    "flatten": views.flatten,
    "astype": creation.astype,
    "copy": lambda ctx, a, order="C": a if is_number(a) else creation.array(ctx, a, order=order),
    "compress": lambda ctx, a, condition, axis=None: indexing.compress(ctx, condition, a, axis),
    "clip": _clip,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "item": _item,
    "fill": _fill,
    "view": _view,
}
PROPERTY_NAMES = tuple(_PROPERTIES)


def _conjugate_number(ctx: Context, value: Any) -> Any:
    x = element_of(ctx, value)
    if isinstance(x, Complex):
        return number(x.conjugate(), type_of(value))
    return pointwise.part(0)(ctx, value)


def _is_integer(ctx: Context, value: Any) -> Any:
    x = element_of(ctx, value)
    if x.dtype.kind != "f":
        raise CompileError("is_integer compiles for floats")
    return python_number(is_finite(x) & x.eq(x.op("floor")))


def _bit_count(ctx: Context, value: Any) -> Any:
    if element_of(ctx, value).dtype.kind not in "iu":
        raise WouldRaise("only integers have a bit count")
    return python_number(element_of(ctx, call_ufunc(np.bitwise_count, ctx, value)).cast(INT64))


def _bit_length(ctx: Context, value: Any) -> Any:
    if type_of(value) is not int:
        raise CompileError("bit_length compiles for Python ints")
    bits = abs(element_of(ctx, value)).cast(np.dtype(np.uint64))
    for distance in (1, 2, 4, 8, 16, 32):
        bits |= bits >> distance
    return python_number(bits.op("popcount").cast(INT64))


_OF_NUMBERS = {
    "bit_length": _bit_length,
    "conjugate": _conjugate_number,
    "is_integer": _is_integer,
    "bit_count": _bit_count,
}


def attribute(ctx: Context, value: Any, name: str) -> Any:
    """An attribute of an array, a number or a range."""
    if isinstance(value, Range) and name in ("start", "stop", "step"):
        return python_int(getattr(value, name))
    if is_number(value) and name in _OF_NUMBERS:
        each = lambda ctx, x: distribute(ctx, lambda one: _OF_NUMBERS[name](ctx, one), [x])
        return Method(name, each, value)
    if name not in ("real", "imag"):
        value = settle(ctx, value)
    if not hasattr(type_of(value), name) and name not in ("real", "imag"):
        raise WouldRaise(f"a {describe(value)} has no attribute {name!r}")
    if isinstance(value, Tensor) or is_number(value):
        if name in _PROPERTIES:
            return _PROPERTIES[name](ctx, value)
        if name in METHODS:
            return Method(name, METHODS[name], value)
    raise CompileError(f"`.{name}` of a {describe(value)} does not compile")


def set_attribute(ctx: Context, value: Any, name: str, new: Any) -> None:
    if isinstance(value, Tensor) and name == "flat" and is_number(new):
        return indexing.setitem(ctx, value, ..., new)
    if not isinstance(value, Tensor) or name not in ("real", "imag"):
        raise CompileError(f"setting `.{name}` of a {describe(value)} runs as Python")
    return indexing.setitem(ctx, attribute(ctx, value, name), ..., new)


def _about_types(function: Function) -> Function:
    """A question that NumPy answers from types alone."""

    def example(ctx: Context, value: Any) -> Any:
        if isinstance(value, Tensor):
            return np.zeros((1,) * value.ndim, value.dtype)
        if type(value) in (tuple, list):
            return type(value)(example(ctx, item) for item in value)
        if not isinstance(value, Symbolic):
            return value
        if not is_number(value):
            raise CompileError(f"np.{function.__name__} of a {describe(value)} does not compile")
        return type_of(settle(ctx, value))(0)

    return lambda ctx, *args, **options: evaluate(function, *example(ctx, args), **options)


_QUESTIONS = "dtype finfo iinfo result_type promote_types can_cast issubdtype isdtype isscalar"

FUNCTIONS: Functions = {
    **{
        getattr(np, name): _about_types(getattr(np, name))
        for name in (*_QUESTIONS.split(), "iscomplexobj", "isrealobj")
    },
    np.shape: _shape,
    np.size: _size,
    np.ndim: _PROPERTIES["ndim"],
}
