"""Python's numeric builtins."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import FLOAT64, INT64, ZERO, Atom, Term
from arrkernel.library import math_module, pointwise, python_numbers, reductions, sums
from arrkernel.library.arguments import MISSING, describe, fixed_int
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Complex, is_finite, is_nan
from arrkernel.library.lazy import lazy
from arrkernel.library.math_module import as_element, to_int
from arrkernel.library.numbers import (
    choices_of,
    choose,
    convert,
    distribute,
    dtype_of,
    either,
    element_of,
    number,
)
from arrkernel.library.operators import binary, truth
from arrkernel.library.python_numbers import python_number
from arrkernel.library.sequences import Flat, length, unpack
from arrkernel.library.ufuncs import promoted
from arrkernel.library.values import (
    COMPLEX128,
    PYTHON_NUMBERS,
    Tensor,
    is_number,
    scalar,
    type_of,
)


def _array_to_fold(value: Any) -> Tensor | None:
    value = value.elements if isinstance(value, Flat) else value
    return value if isinstance(value, Tensor) and value.ndim else None


def _better_of(ctx: Context, best: Any, other: Any, is_max: bool) -> tuple[Atom, Any]:
    """Whether the other is better, and the better. The first wins ties, and against NaN."""
    if not (is_number(best) and is_number(other)):
        raise CompileError("the `key` of min and max must give numbers")
    is_better = truth(ctx, binary(operator.gt if is_max else operator.lt, ctx, other, best))
    chosen = choose(ctx, is_better, other, best)
    dtypes = {dtype_of(one) for value in (best, other) for _, one in choices_of(value)}
    if len(dtypes) > 1 or dtypes.pop().kind not in "iu":
        return is_better, chosen
    extreme = element_of(ctx, best).op("max" if is_max else "min", element_of(ctx, other))
    return is_better, either(
        ctx, [(when, number(extreme, type_of(one))) for when, one in choices_of(chosen)]
    )


def _extreme(is_max: bool) -> Callable[..., Any]:
    def function(ctx: Context, /, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
        if default is not MISSING:
            if len(args) != 1:
                raise WouldRaise("`default` needs one iterable")
            if ctx.decide(ctx.b.op("eq", length(ctx, args[0]), 0), "there are no values", False):
                return default
        array = _array_to_fold(args[0]) if len(args) == 1 and key is None else None
        if array is not None and array.ndim == 1 and array.dtype.kind != "c":
            found = element_of(ctx, reductions.reduce(np.fmax if is_max else np.fmin, ctx, array))
            first = lazy(ctx, array).at([ZERO]) if array.dtype.kind == "f" else found
            return number(is_nan(first).select(first, found))
        if not (items := unpack(ctx, args[0]) if len(args) == 1 else args):
            raise WouldRaise("min and max need at least one value")
        if not all(map(is_number, items)):
            raise CompileError("min and max compile for numbers; use np.minimum or np.maximum")
        scores = items if key is None else [ctx.call(key, [one]) for one in items]
        best, best_score = items[0], scores[0]
        for other, score in zip(items[1:], scores[1:]):
            is_better, best_score = _better_of(ctx, best_score, score, is_max)
            best = best_score if key is None else choose(ctx, is_better, other, best)
        return best

    return function


def _sum(ctx: Context, values: Any, /, start: Any = 0) -> Any:
    add = functools.partial(binary, operator.add, ctx)
    if (array := _array_to_fold(values)) is None:
        total, lost = start, sums.NOTHING_LOST
        for item in unpack(ctx, values):
            total, lost = sums.added(ctx, total, lost, item, add)
        return sums.restored(ctx, total, lost)
    if not ctx.decide(ctx.b.op("lt", 0, array.shape[0]), "a sum has terms"):
        return start
    terms = promoted(ctx, array, start)[0]
    return add(start, reductions.reduce(np.add, ctx, terms, 0, terms.dtype))


def _sum_of_products(ctx: Context, p: Any, q: Any, /) -> Any:
    arrays = [_array_to_fold(one) for one in (p, q)]
    if not all(array and array.ndim == 1 for array in arrays):
        raise CompileError("math.sumprod compiles for two vectors")
    ctx.require(ctx.b.op("eq", length(ctx, p), length(ctx, q)), "the lengths differ")
    return _sum(ctx, binary(operator.mul, ctx, *arrays))


def _product(ctx: Context, values: Any, /, *, start: Any = 1) -> Any:
    return functools.reduce(
        functools.partial(binary, operator.mul, ctx), unpack(ctx, values), start
    )


def _quantifier(op: str) -> Callable[..., Any]:
    def function(ctx: Context, values: Any, /) -> Any:
        if (array := _array_to_fold(values)) is not None and array.ndim == 1:
            flags = [truth(ctx, (reductions.any_ if op == "or" else reductions.all_)(ctx, array))]
        else:
            flags = [truth(ctx, value) for value in unpack(ctx, values)]
        return scalar(bool, [ctx.any_of(flags) if op == "or" else ctx.all_of(flags)])

    return function


def _round_exactly(ctx: Context, x: Term, places: int) -> Term:
    """Python rounds the exact decimal value, so a seeming tie is settled by the product's error."""
    scale = 10.0**places
    scaled = x * scale
    ctx.require((~is_finite(x) | (abs(scaled) < 2.0**52)).atom, "round has too many digits")
    near, error = scaled.op("rint"), x.op("fma", scale, -scaled)
    is_false_tie = abs(scaled - near).eq(0.5) & error.ne(0)
    whole = is_false_tie.select(scaled + x.like(0.5).op("copysign", error), near)
    return (whole / scale).op("copysign", x)


def _round(ctx: Context, number: Any, ndigits: Any = None) -> Any:
    if not is_number(number):
        raise WouldRaise(f"round is not defined on a {describe(number)}; use np.round")
    math_module.require_method(number, "__round__")
    if ndigits is None:
        return to_int("rint")(ctx, number)
    places = fixed_int(ctx, ndigits, "the number of digits")

    def rounded(value: Any) -> Any:
        if type_of(value) not in PYTHON_NUMBERS:
            return pointwise.round_(ctx, value, places)
        if type_of(value) is complex or not 0 <= places <= 22:
            raise CompileError("round compiles for real numbers, and from 0 to 22 digits")
        if type_of(value) is not float:
            return python_number(convert(ctx, value, INT64))
        return python_number(_round_exactly(ctx, element_of(ctx, value), places))

    return distribute(ctx, rounded, [number])


def _pow(ctx: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return binary(operator.pow, ctx, base, exp)
    if any(type_of(value) is not int for value in (base, exp, mod)):
        raise CompileError("pow with a modulus compiles for Python ints")
    return python_numbers.modular_power(ctx, base, exp, mod)


def _complex(ctx: Context, real: Any = 0, imag: Any = MISSING) -> Any:
    if imag is MISSING:
        return python_number(as_element(ctx, real, COMPLEX128))
    if any(lazy(ctx, part).dtype.kind == "c" for part in (real, imag)):
        raise CompileError("complex(a, b) compiles for real parts")
    return python_number(Complex(as_element(ctx, real), as_element(ctx, imag)))


def _distance(ctx: Context, p: Any, q: Any, /) -> Any:
    first = unpack(ctx, p)
    pairs = zip(first, unpack(ctx, q, len(first)))
    gaps = [python_number(as_element(ctx, x) - as_element(ctx, y)) for x, y in pairs]
    return math_module.FUNCTIONS[math.hypot](ctx, *gaps)


FUNCTIONS: Functions = {
    bool: lambda ctx, value=False, /: scalar(bool, [truth(ctx, value)]),
    int: to_int("trunc"),
    float: lambda ctx, value=0.0, /: python_number(as_element(ctx, value, FLOAT64)),
    complex: _complex,
    min: _extreme(is_max=False),
    max: _extreme(is_max=True),
    sum: _sum,
    any: _quantifier("or"),
    all: _quantifier("and"),
    round: _round,
    pow: _pow,
    math.prod: _product,
    math.sumprod: _sum_of_products,
    math.dist: _distance,
}
