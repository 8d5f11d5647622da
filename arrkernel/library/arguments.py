"""Reading the arguments that are not arrays: integers, axes, shapes, dtypes and options."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import INT64, Atom, Const
from arrkernel.library.context import Context, WouldRaise
from arrkernel.library.memory import load
from arrkernel.library.numbers import choices_of, convert, dtype_of, number, settle
from arrkernel.library.values import (
    DTYPES,
    Either,
    Scalar,
    Shape,
    Tensor,
    is_known,
    is_number,
    type_of,
)

_MOST_INTEGERS = 64
MISSING: Any = object()  # The default of a parameter for which None means something.


def describe(value: Any) -> str:
    return "number" if isinstance(value, Either) else type_of(value).__name__


def unwrap(ctx: Context, value: Any) -> Any:
    """The NumPy scalar in a 0-d array. Anything else stays as it is."""
    return number(load(ctx.b, value, ())) if isinstance(value, Tensor) and not value.ndim else value


def is_integer(value: Any) -> bool:
    """Whether a number may serve as an index."""
    return is_number(value) and any(
        issubclass(type_of(choice), (int, np.integer)) for _, choice in choices_of(value)
    )


def to_index(ctx: Context, value: Any) -> Atom:
    """What `operator.index` gives, as an int64."""
    if type(value) is int and -(2**63) <= value < 2**63:
        return Const(value)
    value = unwrap(ctx, value)
    if not is_integer(value):
        error = WouldRaise if is_number(value) else CompileError
        raise error(f"a {describe(value)} cannot be used as an integer")
    for condition, choice in choices_of(value):
        if not is_integer(choice):
            ctx.require(ctx.b.op("not", condition), "a number that must be an integer is not")
    return convert(ctx, value, INT64).atom


def fixed(ctx: Context, value: Any, purpose: str) -> Any:
    """A value that shapes the compiled code, with every number in it made a guarded constant."""
    if type(value) in (tuple, list):
        return type(value)(fixed(ctx, item, purpose) for item in value)
    if isinstance(value, (Scalar, Either)):
        return ctx.constant(settle(ctx, value, by=dtype_of), purpose)
    if not is_known(value):
        raise CompileError(f"{purpose} must be a plain number or a tuple, not a {describe(value)}")
    return value


def fixed_int(ctx: Context, value: Any, purpose: str) -> int:
    value = fixed(ctx, value, purpose)
    if not isinstance(value, (int, np.integer)):
        raise WouldRaise(f"{purpose} must be an integer")
    return int(value)


def flag(ctx: Context, value: Any, name: str) -> bool:
    return bool(fixed(ctx, value, f"`{name}`"))


def fixed_size(ctx: Context, size: Atom, purpose: str) -> int:
    return size.value if isinstance(size, Const) else ctx.constant(Scalar(int, (size,)), purpose)


def one_of(value: Any, name: str, allowed: Collection[Any]) -> Any:
    if not is_known(value) or isinstance(value, list) or value not in allowed:
        choices = ", ".join(map(repr, allowed))
        shown = repr(value) if is_known(value) else describe(value)
        raise CompileError(f"{name}={shown} does not compile; these do: {choices}")
    return value


def refuse_booleans(value: Any, purpose: str) -> None:
    """Some of NumPy's functions take True for 1, and others raise."""
    if any(type_of(item) is bool for item in several(value)):
        raise CompileError(f"a bool as {purpose} does not compile; convert it with int()")


def axis_of(ctx: Context, axis: Any, ndim: int) -> int:
    refuse_booleans(axis, "an axis")
    at = fixed_int(ctx, axis, "an axis")
    if not -ndim <= at < ndim:
        raise WouldRaise(f"axis {at} is out of bounds for an array of {ndim} dimensions")
    return at % ndim


def axes_of(ctx: Context, axes: Any, ndim: int) -> tuple[int, ...]:
    """One axis or several, in the order given. None means all."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(axis_of(ctx, axis, ndim) for axis in several(axes))
    if len(set(found)) < len(found):
        raise WouldRaise("an axis is repeated")
    return found


def several(value: Any) -> list[Any]:
    """The items of a sequence, or else the one value."""
    return list(value) if isinstance(value, (tuple, list, range)) else [value]


def integers(ctx: Context, value: Any) -> list[Atom]:
    """One integer, or those of a sequence or of a short array."""
    refuse_booleans(value, "a size")
    if isinstance(value, Tensor) and value.ndim == 1:
        count = fixed_size(ctx, value.shape[0], "the number of integers")
        if count > _MOST_INTEGERS:
            raise CompileError(f"{count} integers are too many to take one by one")
        value = [number(load(ctx.b, value, [Const(at)])) for at in range(count)]
    return [to_index(ctx, item) for item in several(value)]


def size_of(ctx: Context, value: Any) -> Atom:
    refuse_booleans(value, "a size")
    return non_negative(ctx, to_index(ctx, value))


def non_negative(ctx: Context, size: Atom) -> Atom:
    ctx.require(ctx.b.op("le", 0, size), "a size is negative")
    return size


def shape_of(ctx: Context, value: Any) -> Shape:
    return tuple(non_negative(ctx, size) for size in integers(ctx, value))


def as_dtype(value: Any, default: np.dtype | None = None) -> np.dtype:
    if value is None and default is not None:
        return default
    if not is_known(value):
        raise WouldRaise(f"a {describe(value)} is not a dtype")
    try:
        return supported(np.dtype(value))
    except TypeError as error:
        raise WouldRaise(str(error)) from None


def supported(dtype: np.dtype) -> np.dtype:
    if dtype not in DTYPES:
        advice = "; convert to float32 first" if dtype == np.float16 else ""
        raise CompileError(f"dtype {dtype} does not compile{advice}")
    return dtype
