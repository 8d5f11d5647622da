"""Python's operators, by the functions of the `operator` module, on any values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, FALSE, TRUE, ZERO, Atom, Const, Term
from arrkernel.library import letters, products, python_numbers, real_formulas, reductions
from arrkernel.library.arguments import describe, fixed_int
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import cast
from arrkernel.library.lazy import MOST_LITERAL_ITEMS
from arrkernel.library.memory import load
from arrkernel.library.numbers import convert, distribute, dtype_of, number
from arrkernel.library.ufuncs import call_ufunc, promoted
from arrkernel.library.values import (
    PYTHON_NUMBERS,
    Letter,
    Range,
    Scalar,
    Symbolic,
    Tensor,
    is_known,
    is_number,
    scalar,
    type_of,
)

Operator = Callable[..., Any]

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_BINARY: dict[Operator, np.ufunc] = {
    **{getattr(operator, f"__{name}__"): ufunc for name, ufunc in _ARITHMETIC.items()},
    divmod: np.divmod,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
}
_UNARY: dict[Operator, np.ufunc] = {
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    abs: np.absolute,
}


def evaluate(function: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Call a pure function now, on known values."""
    try:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise WouldRaise(str(error)) from None


def _is_python(value: Any) -> bool:
    return type_of(value) in PYTHON_NUMBERS


def _on_numbers(ctx: Context, function: Operator, left: Any, right: Any) -> Any:
    if is_known(left) and is_known(right):
        return evaluate(function, left, right)
    if type_of(left) is complex and type_of(right) is np.float64:  # Which is also a Python float.
        right = Scalar(float, right.parts) if isinstance(right, Scalar) else float(right)
    if _is_python(left) and _is_python(right):
        return python_numbers.binary(ctx, function, left, right)
    if function is operator.mul and any(dtype_of(x).kind == "c" for x in (left, right)):
        z, w = (factor.at(()) for factor in promoted(ctx, left, right))
        return number(z * w)  # Unlike the ufunc, this fuses nothing.
    is_root = function is operator.pow and type(right) is float and right == 0.5
    if is_root and issubclass(type_of(left), np.floating):  # Unlike arrays, scalars call pow.
        base = Term(ctx.b, left.parts[0])
        return number(real_formulas.power(base, base.like(0.5)))
    return call_ufunc(_BINARY[function], ctx, left, right)


def _array_operation(function: Operator, left: Any, right: Any) -> tuple[np.ufunc, list[Any]]:
    if function is operator.pow and isinstance(left, Tensor) and type(right) in (int, float):
        if type(right) is int and right == 2:
            return np.square, [left]
        if left.dtype.kind == "c" and (type(right), right) in ((float, 0.5), (int, -1)):
            return (np.sqrt if right == 0.5 else np.reciprocal), [left]
    return _BINARY[function], [left, right]


def binary(function: Operator, ctx: Context, left: Any, right: Any, /) -> Any:
    if is_number(left) and is_number(right):
        return distribute(ctx, functools.partial(_on_numbers, ctx, function), [left, right])
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        ufunc, operands = _array_operation(function, left, right)
        return call_ufunc(ufunc, ctx, *operands)
    return _on_other_values(ctx, function, left, right)


def _on_other_values(ctx: Context, function: Operator, left: Any, right: Any) -> Any:
    is_sequence = [isinstance(value, (tuple, list)) for value in (left, right)]
    if function is operator.mul and any(is_sequence):
        items, count = (left, right) if is_sequence[0] else (right, left)
        times = fixed_int(ctx, count, "the number of times that a list repeats")
        if len(items) * times > MOST_LITERAL_ITEMS:
            raise CompileError(f"a list of over {MOST_LITERAL_ITEMS} items; use np.full or np.tile")
        return items * times
    if any(is_sequence) and any(issubclass(type_of(one), np.generic) for one in (left, right)):
        return call_ufunc(_BINARY[function], ctx, left, right)
    if (is_known(left) and is_known(right)) or (function is operator.add and all(is_sequence)):
        return evaluate(function, left, right)
    if function in (operator.eq, operator.ne):
        same = Term(ctx.b, _are_equal(ctx, left, right))
        return number(same if function is operator.eq else ~same, bool)
    raise CompileError(
        f"{function.__name__} of a {describe(left)} and a {describe(right)} does not compile"
    )


def _are_equal(ctx: Context, left: Any, right: Any) -> Atom:
    if isinstance(left, (tuple, list)) and isinstance(right, (tuple, list)):
        if isinstance(left, list) != isinstance(right, list) or len(left) != len(right):
            return FALSE
        items = [truth(ctx, binary(operator.eq, ctx, x, y)) for x, y in zip(left, right)]
        return ctx.all_of(items)
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Letter):
            return letters.is_letter(ctx, one, other)
    if any(isinstance(value, (str, tuple, list, type(None))) for value in (left, right)):
        return FALSE
    raise CompileError(f"comparing a {describe(left)} with a {describe(right)} does not compile")


def in_place(function: Operator, ctx: Context, left: Any, right: Any, /) -> Any:
    if isinstance(left, Tensor):
        ufunc, operands = _array_operation(function, left, right)
        return call_ufunc(ufunc, ctx, *operands, out=left)
    if isinstance(left, (list, dict, set)):
        raise CompileError(f"changing a {describe(left)} runs as Python")
    return binary(function, ctx, left, right)


def unary(function: Operator, ctx: Context, value: Any, /) -> Any:
    def on_number(one: Any) -> Any:
        if is_known(one):
            return evaluate(function, one)
        if _is_python(one):
            return python_numbers.unary(ctx, function, one)
        return call_ufunc(_UNARY[function], ctx, one)

    if isinstance(value, Tensor):
        return call_ufunc(_UNARY[function], ctx, value)
    if not is_number(value):
        raise CompileError(f"{function.__name__} of a {describe(value)} does not compile")
    return distribute(ctx, on_number, [value])


def truth(ctx: Context, value: Any) -> Atom:
    if isinstance(value, Tensor):
        ctx.require(ctx.b.op("eq", value.size, 1), "only an array of one element is true or false")
        return cast(load(ctx.b, value, [ZERO] * value.ndim), BOOL).atom
    if isinstance(value, Range):
        return ctx.b.op("lt", 0, value.count)
    if isinstance(value, Symbolic):
        return convert(ctx, value, BOOL).atom if is_number(value) else TRUE
    return Const(bool(value), BOOL)


def contains(ctx: Context, container: Any, value: Any, /) -> Any:
    if is_known(container) and is_known(value):
        return evaluate(operator.contains, container, value)
    is_simple = is_number(value) or isinstance(value, Letter)
    if isinstance(container, Tensor):
        found = truth(ctx, reductions.any_(ctx, binary(operator.eq, ctx, container, value)))
    elif isinstance(container, (range, Range)) and type_of(value) is int:
        start, stop, step = (_bound(container, name) for name in ("start", "stop", "step"))
        at = convert(ctx, value, start.dtype)
        is_within = (at.like(step) > 0).select(
            (at >= start) & (at < stop), (at <= start) & (at > stop)
        )
        found = (is_within & (at - start).op("rem", step).eq(0)).atom
    elif isinstance(container, (tuple, list, set, frozenset)) and is_simple:
        matches = [truth(ctx, binary(operator.eq, ctx, item, value)) for item in container]
        found = ctx.any_of(matches)
    elif isinstance(container, str) and isinstance(value, Letter):
        found = ctx.any_of(letters.is_letter(ctx, value, one) for one in sorted({*container}))
    else:
        raise CompileError(f"looking for a {describe(value)} in a {describe(container)}")
    return scalar(bool, [found])


def _bound(numbers: range | Range, name: str) -> Atom:
    return ZERO + getattr(numbers, name)


def _matmul_in_place(ctx: Context, left: Any, right: Any, /) -> Any:
    return products.matmul(ctx, left, right, out=left)


FUNCTIONS: Functions = {
    **{function: functools.partial(binary, function) for function in _BINARY},
    **{function: functools.partial(unary, function) for function in _UNARY},
    **{
        getattr(operator, f"i{name}"): functools.partial(in_place, getattr(operator, f"__{name}__"))
        for name in _ARITHMETIC
    },
    operator.abs: functools.partial(unary, abs),
    operator.inv: functools.partial(unary, operator.invert),
    operator.matmul: lambda ctx, left, right, /: products.matmul(ctx, left, right),
    operator.imatmul: _matmul_in_place,
    operator.truth: lambda ctx, value, /: scalar(bool, [truth(ctx, value)]),
    operator.not_: lambda ctx, value, /: scalar(bool, [ctx.b.op("not", truth(ctx, value))]),
    operator.contains: contains,
}
