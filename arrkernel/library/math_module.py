"""`math` and `cmath`. They raise where NumPy would give NaN or infinity, so each has a check."""

from __future__ import annotations

import cmath
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import FLOAT64, INT64, Term
from arrkernel.library import complex_formulas, real_formulas
from arrkernel.library.arguments import describe, is_integer, to_index, unwrap
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Complex, Element, is_finite, is_inf, is_nan
from arrkernel.library.numbers import choices_of, convert, distribute, dtype_of
from arrkernel.library.python_numbers import multiply, python_number, unary
from arrkernel.library.values import COMPLEX128, is_number, type_of

_OUT_OF_DOMAIN = "a math function's argument is out of its domain or range"


def as_element(ctx: Context, value: Any, dtype: np.dtype = FLOAT64) -> Element:
    """What `float(value)` or `complex(value)` gives."""
    value = unwrap(ctx, value)
    if not is_number(value):
        raise CompileError(f"a number is needed here, not a {describe(value)}")
    return convert(ctx, value, dtype)


def _result(value: Any) -> Any:
    return tuple(map(python_number, value)) if isinstance(value, tuple) else python_number(value)


def _total(formula: Callable[..., Any], dtype: np.dtype = FLOAT64) -> Callable[..., Any]:
    """A function that never raises."""
    return lambda ctx, /, *args: _result(formula(*[as_element(ctx, x, dtype) for x in args]))


def _excluding(op: str, is_invalid: Callable[[Term], Term]) -> Callable[..., Any]:
    def function(ctx: Context, value: Any, /) -> Any:
        x = as_element(ctx, value)
        ctx.require((~is_invalid(x)).atom, _OUT_OF_DOMAIN)
        return python_number(x.op(op))

    return function


def _checked(formula: Callable[..., Element], dtype: np.dtype = FLOAT64) -> Callable[..., Any]:
    """A function that raises for a new NaN or a new infinity."""

    def function(ctx: Context, /, *args: Any) -> Any:
        operands = [as_element(ctx, x, dtype) for x in args]
        result = formula(*operands)
        any_operand = lambda test: functools.reduce(operator.or_, map(test, operands))
        is_explained = any_operand(is_nan) | any_operand(is_inf) & ~is_nan(result)
        ctx.require((is_finite(result) | is_explained).atom, _OUT_OF_DOMAIN)
        return python_number(result)

    return function


def _op(name: str) -> Callable[..., Term]:
    if name in ("arctan2", "copysign", "fmod", "hypot", "nextafter"):
        return lambda x, y: x.op(name, y)
    return lambda x: x.op(name)


def to_int(rounding: str) -> Callable[..., Any]:
    def rounded(ctx: Context, value: Any) -> Any:
        if dtype_of(value).kind == "c":
            raise WouldRaise("a complex number cannot become an int")
        if dtype_of(value).kind == "f":
            x = as_element(ctx, value)
            ctx.require((abs(x) < 2.0**63).atom, "a float does not fit a 64-bit int")
            return python_number((x if rounding == "trunc" else x.op(rounding)).cast(INT64))
        return python_number(convert(ctx, value, INT64))

    def function(ctx: Context, value: Any, /) -> Any:
        value = unwrap(ctx, value)
        if not is_number(value):
            raise CompileError(f"a number is needed here, not a {describe(value)}")
        return distribute(ctx, functools.partial(rounded, ctx), [value])

    return function


def require_method(value: Any, name: str) -> None:
    """Not all of NumPy's scalars have the methods that Python's numbers have."""
    if not all(hasattr(type_of(choice), name) for _, choice in choices_of(value)):
        raise CompileError(f"a {describe(value)} may have no {name}; convert it with float()")


def _trunc(ctx: Context, value: Any, /) -> Any:
    require_method(value, "__trunc__")
    return to_int("trunc")(ctx, value)


def _whole(rounding: str) -> Callable[..., Any]:
    """`floor` or `ceil`, which take NumPy's integers by way of a float."""

    def rounded(ctx: Context, value: Any) -> Any:
        if type_of(value) is not int and dtype_of(value).kind in "iu":
            value = python_number(as_element(ctx, value))
        return to_int(rounding)(ctx, value)

    def function(ctx: Context, value: Any, /) -> Any:
        if not is_number(value := unwrap(ctx, value)):
            raise CompileError(f"a number is needed here, not a {describe(value)}")
        return distribute(ctx, functools.partial(rounded, ctx), [value])

    return function


_natural_log = _excluding("log", lambda x: x <= 0)


def _log(ctx: Context, x: Any, base: Any = None, /) -> Any:
    if base is None:
        return _natural_log(ctx, x)
    top, bottom = (as_element(ctx, _natural_log(ctx, value)) for value in (x, base))
    ctx.require(bottom.ne(0).atom, "division by zero")
    return python_number(top / bottom)


def _hypot(first: Term, *others: Term) -> Term:
    return functools.reduce(_op("hypot"), others, abs(first))


def _on_ints(formula: Callable[[Term, Term], Term]) -> Callable[..., Any]:
    def function(ctx: Context, first: Any, second: Any, /, *others: Any) -> Any:
        sizes = [unary(ctx, abs, python_number(_int(ctx, x))) for x in (first, second, *others)]
        return python_number(functools.reduce(formula, [_int(ctx, size) for size in sizes]))

    return function


def _int(ctx: Context, value: Any) -> Term:
    return Term(ctx.b, to_index(ctx, value))


def _lcm(ctx: Context, *args: Any) -> Any:
    def checked(x: Term, y: Term) -> Term:
        ctx.require((x.cast(FLOAT64) * y.cast(FLOAT64) < 9e18).atom, "a Python int passes 64 bits")
        return real_formulas.lcm(x, y)

    return _on_ints(checked)(ctx, *args)


def _isqrt(ctx: Context, value: Any, /) -> Any:
    n = _int(ctx, value)
    ctx.require(((n >= 0) & (n < 2**62)).atom, _OUT_OF_DOMAIN)
    root = n.cast(FLOAT64).op("sqrt").cast(INT64)
    return python_number((root * root > n).select(root - 1, root))


def _factorial(ctx: Context, value: Any, /) -> Any:
    n = _int(ctx, value)
    ctx.require(((n >= 0) & (n <= 20)).atom, "a factorial is undefined or passes 64 bits")
    step = lambda k, product: [ctx.b.op("mul", product, k + 1)]
    return python_number(n.like(ctx.b.loop(n.op("max", 0).atom, [n.like(1).atom], step)[0]))


def _comb(ctx: Context, total: Any, chosen: Any, /) -> Any:
    n, k = _int(ctx, total), _int(ctx, chosen)
    ctx.require(((n >= 0) & (k >= 0)).atom, _OUT_OF_DOMAIN)
    ways = lambda j, so_far: [multiply(ctx, n.like(so_far), n - j).op("quot", j + 1).atom]
    trips = k.op("min", n - k).op("max", 0).atom
    return python_number(n.like(ctx.b.loop(trips, [(k <= n).cast(INT64).atom], ways)[0]))


def _perm(ctx: Context, total: Any, chosen: Any = None, /) -> Any:
    n = _int(ctx, total)
    k = n if chosen is None else _int(ctx, chosen)
    ctx.require(((n >= 0) & (k >= 0)).atom, _OUT_OF_DOMAIN)
    ways = lambda j, so_far: [multiply(ctx, n.like(so_far), n - j).atom]
    trips = (k <= n).select(k, 0).op("max", 0).atom
    return python_number(n.like(ctx.b.loop(trips, [(k <= n).cast(INT64).atom], ways)[0]))


def _remainder(x: Term, y: Term) -> Term:
    """To the nearest multiple, and on a tie the even one. Every step is exact."""
    size, period = abs(x), abs(y)
    below = size.op("fmod", period)
    above = period - below
    on_a_tie = below - 2 * (0.5 * (size - below)).op("fmod", period)
    nearest = (below < above).select(below, (below > above).select(-above, on_a_tie))
    return x.like(1).op("copysign", x) * nearest


def _ulp(x: Term) -> Term:
    size = abs(x)
    gap = size.op("nextafter", math.inf) - size
    finite = is_inf(gap).select(size - size.op("nextafter", 0), gap)
    return is_finite(x).select(finite, size)


def _ldexp(ctx: Context, x: Any, exponent: Any, /) -> Any:
    if not all(is_integer(choice) for _, choice in choices_of(exponent)):
        raise WouldRaise("ldexp needs an int exponent")
    return _checked(lambda value: real_formulas.ldexp(value, _int(ctx, exponent)))(ctx, x)


def _frexp(x: Term) -> tuple[Term, Term]:
    mantissa, exponent = real_formulas.frexp(x)
    return mantissa, exponent.cast(INT64)


def _isclose(ctx: Context, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    x, y, relative, absolute = (as_element(ctx, value) for value in (a, b, rel_tol, abs_tol))
    ctx.require((~(relative < 0) & ~(absolute < 0)).atom, "a tolerance is negative")
    is_near = abs(x - y) <= (relative * abs(x).op("max", abs(y))).op("max", absolute)
    return python_number(x.eq(y) | is_finite(x) & is_finite(y) & is_near)


def _phase(z: Complex) -> Term:
    return z.imag.op("arctan2", z.real)


def _rect(size: Term, angle: Term) -> Complex:
    return Complex(size * angle.op("cos"), size * angle.op("sin"))


_REAL, _COMPLEX = real_formulas.FORMULAS, complex_formulas.FORMULAS
_ANGULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_NUMPY_NAMES = {f"a{name}": f"arc{name}" for name in _ANGULAR}
_ELEMENTARY = ("sqrt", "exp", "log", "log10", *_ANGULAR, *_NUMPY_NAMES)
_OVERFLOWING = ("exp2", "expm1", "sinh", "cosh", "gamma", "lgamma", "fmod")
_RECENT = {
    "fma": _checked(lambda x, y, z: x.op("fma", y, z)),
    "fmax": _total(_REAL[np.fmax]),
    "fmin": _total(_REAL[np.fmin]),
    "signbit": _total(_REAL[np.signbit]),
    "isnormal": _total(lambda x: is_finite(x) & (abs(x) >= sys.float_info.min)),
    "issubnormal": _total(lambda x: x.ne(0) & (abs(x) < sys.float_info.min)),
}

FUNCTIONS: Functions = {
    **{getattr(math, name): _checked(_op(name)) for name in _OVERFLOWING},
    **{getattr(math, name): _total(_op(name)) for name in ("tanh", "cbrt", "erf", "erfc")},
    **{getattr(math, name): _total(_op(name)) for name in ("copysign", "nextafter")},
    **{getattr(math, name): _excluding(name, is_inf) for name in ("sin", "cos", "tan")},
    **{getattr(math, name): _excluding(name, lambda x: x <= 0) for name in ("log2", "log10")},
    **{getattr(math, name): _whole(name) for name in ("floor", "ceil")},
    **{getattr(math, name): one for name, one in _RECENT.items() if hasattr(math, name)},
    **{
        getattr(cmath, name): _checked(
            _COMPLEX[getattr(np, _NUMPY_NAMES.get(name, name))], COMPLEX128
        )
        for name in _ELEMENTARY
    },
    math.trunc: _trunc,
    math.exp: _excluding("exp", lambda x: (x > 709.782712893384) & (x < math.inf)),
    math.sqrt: _excluding("sqrt", lambda x: x < 0),
    math.log: _log,
    math.log1p: _excluding("log1p", lambda x: x <= -1),
    math.asin: _excluding("arcsin", lambda x: abs(x) > 1),
    math.acos: _excluding("arccos", lambda x: abs(x) > 1),
    math.atan: _total(_op("arctan")),
    math.atan2: _total(_op("arctan2")),
    math.asinh: _total(_op("arcsinh")),
    math.acosh: _excluding("arccosh", lambda x: x < 1),
    math.atanh: _excluding("arctanh", lambda x: abs(x) >= 1),
    math.pow: _checked(real_formulas.power),
    math.hypot: _total(_hypot),
    math.fabs: _total(abs),
    math.degrees: _total(_REAL[np.degrees]),
    math.radians: _total(_REAL[np.radians]),
    math.modf: _total(_REAL[np.modf]),
    math.frexp: _total(_frexp),
    math.ldexp: _ldexp,
    math.isnan: _total(is_nan),
    math.isinf: _total(is_inf),
    math.isfinite: _total(is_finite),
    math.isclose: _isclose,
    math.gcd: _on_ints(real_formulas.gcd),
    math.lcm: _lcm,
    math.isqrt: _isqrt,
    math.comb: _comb,
    math.perm: _perm,
    math.remainder: _checked(_remainder),
    math.ulp: _total(_ulp),
    math.factorial: _factorial,
    cmath.phase: _total(_phase, COMPLEX128),
    cmath.polar: _total(lambda z: (abs(z), _phase(z)), COMPLEX128),
    cmath.rect: _checked(_rect),
    cmath.isnan: _total(is_nan, COMPLEX128),
    cmath.isinf: _total(is_inf, COMPLEX128),
    cmath.isfinite: _total(is_finite, COMPLEX128),
}
