"""Arithmetic on Python's own bool, int, float and complex.

An int is an int64. Wherever Python would raise, or would go past 64 bits, a check fails and Python
does the work again. Intervals prove most of these checks needless, and sums and products of ints
stay polynomials, so that the optimiser can see through indices.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from arrkernel.errors import CompileError
from arrkernel.ir import FLOAT64, INT64, Atom, Term
from arrkernel.ir.algebra import fits
from arrkernel.ir.values import multiply_intervals
from arrkernel.library import complex_formulas, real_formulas
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Complex, Element, is_finite, is_inf, is_nan, known
from arrkernel.library.numbers import convert, dtype_of, number
from arrkernel.library.values import PYTHON_NUMBERS, type_of

COMPARISONS = {getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_BITWISE = {operator.and_, operator.or_, operator.xor}
_TOO_LARGE = "a Python int passes 64 bits"
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_SAFELY_BELOW_64_BITS = 9.2e18
_MOST_TERMS = 12
_TYPES = {dtype: kind for kind, dtype in PYTHON_NUMBERS.items()}


def python_number(value: Element) -> Any:
    return number(value, _TYPES[value.dtype])


def as_python(ctx: Context, value: Any) -> Any:
    """`value.item()`, of a NumPy scalar."""
    kind = {"b": bool, "f": float, "c": complex}.get(dtype_of(value).kind, int)
    return python_number(convert(ctx, value, PYTHON_NUMBERS[kind]))


def binary(ctx: Context, function: Callable[..., Any], left: Any, right: Any) -> Any:
    kinds = {type_of(left), type_of(right)}
    if function in COMPARISONS:
        return python_number(_compare(ctx, function, left, right))
    kind = next((kind for kind in (complex, float) if kind in kinds), int)
    if kinds == {bool} and function in _BITWISE:
        kind = bool
    if (formula := _FORMULAS[kind].get(function)) is None:
        raise WouldRaise(f"{function.__name__} is not defined on a {kind.__name__}")
    x, y = (_operand(ctx, value, kind) for value in (left, right))
    if kind is complex and function is not operator.pow:  # A real operand stays real.
        x, y = (z if type_of(v) is complex else z.real for z, v in ((x, left), (y, right)))
    result = formula(ctx, x, y)
    return tuple(map(python_number, result)) if isinstance(result, tuple) else python_number(result)


def unary(ctx: Context, function: Callable[..., Any], value: Any) -> Any:
    x = _operand(ctx, value, int if type_of(value) is bool else type_of(value))
    if function is operator.pos:
        return python_number(x)
    if x.dtype == INT64:
        if function is operator.invert:
            return python_number(x.like(-1 - x.atom))
        negated = _subtract(ctx, x.like(0), x)
        return python_number(negated if function is operator.neg else x.op("max", negated))
    if function is operator.invert:
        raise WouldRaise("~ is not defined on a float")
    result = function(x)
    if isinstance(x, Complex) and function is abs:
        _require_no_overflow(ctx, result, x)
    return python_number(result)


def _operand(ctx: Context, value: Any, kind: type) -> Element:
    if kind is int and type(value) is int and not _LOWEST <= value <= _HIGHEST:
        raise CompileError(f"{_TOO_LARGE}; use np.uint64 or a float")
    return convert(ctx, value, PYTHON_NUMBERS[kind])


# Comparisons, which are exact between ints and floats


def _compare(ctx: Context, function: Callable[..., Any], left: Any, right: Any) -> Term:
    compare = {operator.eq: lambda x, y: x.eq(y), operator.ne: lambda x, y: x.ne(y)}.get(function)
    left, right = _within_reach(left), _within_reach(right)
    kinds = [int if type_of(value) is bool else type_of(value) for value in (left, right)]
    if complex in kinds and compare is None:
        raise WouldRaise("complex numbers have no order")
    compare = compare or function
    if complex in kinds or kinds[0] is kinds[1]:
        common = complex if complex in kinds else kinds[0]
        return compare(_operand(ctx, left, common), _operand(ctx, right, common))
    if kinds[0] is float:
        left, right, compare = right, left, _swapped(compare)
    whole, real = _operand(ctx, left, int), _operand(ctx, right, float)
    rounded = whole.cast(FLOAT64)
    if _is_exact_as_float(whole) or abs(known(real) or math.inf) < 2**53 or known(real) == 0:
        return compare(rounded, real)
    on_a_tie = (real < 2.0**63).select(compare(whole, real.cast(INT64)), compare(whole.like(0), 1))
    return rounded.eq(real).select(on_a_tie, compare(rounded, real))


def _swapped(compare: Callable[..., Term]) -> Callable[..., Term]:
    return lambda x, y: compare(x.like(y), x)


def _within_reach(value: Any) -> Any:
    """A known int past 64 bits, as the float that it equals."""
    if type(value) is not int or _LOWEST <= value <= _HIGHEST:
        return value
    if value.bit_length() > 1000 or float(value) != value:
        raise CompileError(f"{_TOO_LARGE}; use a float")
    return float(value)


def _is_exact_as_float(x: Term) -> bool:
    return x.atom.interval[0] >= -(2**53) and x.atom.interval[1] <= 2**53


# Ints


def _range(x: Term) -> tuple[int, int]:
    """Every int was checked to fit, whatever its polynomial's interval says."""
    return max(x.atom.interval[0], _LOWEST), min(x.atom.interval[1], _HIGHEST)


def _exact(x: Term, polynomial: Atom, op: str, y: Term) -> Term:
    """A result that is known to fit: as a polynomial, unless that grows too large."""
    is_small = len(polynomial.terms) <= _MOST_TERMS and all(len(m) <= 3 for m in polynomial.terms)
    return x.like(polynomial) if is_small else x.op(op, y)


def _require_within(ctx: Context, x: Term, low: int, high: int) -> None:
    least, most = _range(x)
    if least < low:
        ctx.require((x >= low).atom, _TOO_LARGE)
    if most > high:
        ctx.require((x <= high).atom, _TOO_LARGE)


def _add(ctx: Context, x: Term, y: Term) -> Term:
    (low, high), (least, most) = _range(x), _range(y)
    if low == high and least != most:
        return _add(ctx, y, x)
    total = x.atom + y.atom
    if fits(total.interval, INT64) or fits((low + least, high + most), INT64):
        pass
    elif least == most:
        _require_within(ctx, x, _LOWEST - least, _HIGHEST - least)
    else:
        wrapped = x + y
        ctx.require((((x ^ wrapped) & (y ^ wrapped)) >= 0).atom, _TOO_LARGE)
    return _exact(x, total, "add", y)


def _subtract(ctx: Context, x: Term, y: Term) -> Term:
    (low, high), (least, most) = _range(x), _range(y)
    difference = x.atom - y.atom
    if fits(difference.interval, INT64) or fits((low - most, high - least), INT64):
        pass
    elif least == most:
        _require_within(ctx, x, _LOWEST + least, _HIGHEST + least)
    elif low == high:
        _require_within(ctx, y, low - _HIGHEST, low - _LOWEST)
    else:
        ctx.require((((x ^ y) & (x ^ (x - y))) >= 0).atom, _TOO_LARGE)
    return _exact(x, difference, "sub", y)


def _require_small(ctx: Context, estimate: Term) -> None:
    ctx.require((abs(estimate) < _SAFELY_BELOW_64_BITS).atom, _TOO_LARGE)


def multiply(ctx: Context, x: Term, y: Term) -> Term:
    if known(x) is not None:
        x, y = y, x
    if not fits(multiply_intervals(_range(x), _range(y)), INT64):
        if factor := known(y):
            _require_within(ctx, x, -(_HIGHEST // abs(factor)), _HIGHEST // abs(factor))
        else:
            _require_small(ctx, x.cast(FLOAT64) * y.cast(FLOAT64))
    return _exact(x, x.atom * y.atom, "mul", y)


def _nonzero(ctx: Context, divisor: Element) -> Element:
    ctx.require(divisor.ne(divisor.like(0)).atom, "division by zero")
    return divisor


def _divmod(ctx: Context, x: Term, y: Term) -> tuple[Term, Term]:
    if x.dtype == INT64 and _range(x)[0] == _LOWEST:
        ctx.require((y.ne(-1) | x.ne(_LOWEST)).atom, _TOO_LARGE)
    return real_formulas.floor_divmod(x, _nonzero(ctx, y))


def _true_divide(ctx: Context, x: Term, y: Term) -> Term:
    """Python rounds the exact quotient, which is what floats give for ints that they hold."""
    for operand in (x, y):
        if known(operand) is None or float(known(operand)) != known(operand):
            _require_within(ctx, operand, -(2**53), 2**53)
    return x.cast(FLOAT64) / _nonzero(ctx, y).cast(FLOAT64)


def _power(ctx: Context, x: Term, y: Term) -> Term:
    if not ctx.decide((y >= 0).atom, "an int's exponent is not negative", y.atom.estimate() >= 0):
        return _float_power(ctx, x.cast(FLOAT64), y.cast(FLOAT64))
    if known(y) in (1, 2, 3):
        result = x
        for _ in range(known(y) - 1):
            result = multiply(ctx, result, x)
        return result
    if known(x) == 2:
        return _left_shift(ctx, x.like(1), y)
    if known(x) not in (0, 1, -1):
        _require_small(ctx, real_formulas.power(x.cast(FLOAT64), y.cast(FLOAT64)))
    return real_formulas.power(x, y)


def _shift_count(ctx: Context, y: Term) -> Term:
    ctx.require((y >= 0).atom, "a shift count is negative")
    return y


def _left_shift(ctx: Context, x: Term, y: Term) -> Term:
    if known(_shift_count(ctx, y)) in range(63):
        return multiply(ctx, x, x.like(2 ** known(y)))
    shifted = real_formulas.left_shift(x, y)
    if known(x) == 1:
        ctx.require((y < 63).atom, _TOO_LARGE)
        return shifted.op("max", 1)  # Which only tells the optimiser the sign.
    ctx.require(real_formulas.right_shift(shifted, y).eq(x).atom, _TOO_LARGE)
    return shifted


def modular_power(ctx: Context, base: Any, exponent: Any, modulus: Any) -> Any:
    x, y, m = (_operand(ctx, value, int) for value in (base, exponent, modulus))
    ctx.require(((y >= 0) & (m > 0) & (m <= 2**31)).atom, "pow needs a modulus of up to 31 bits")
    reduce = lambda value: real_formulas.floor_divmod(value, m)[1]
    product = lambda left, right: reduce(left * right)
    return python_number(real_formulas.power_by_squaring(reduce(x), y, reduce(x.like(1)), product))


# Floats and complex numbers


def _require_no_overflow(ctx: Context, result: Element, *operands: Element) -> Element:
    is_fine = ~is_inf(result)
    for operand in operands:
        is_fine |= ~is_finite(operand)
    ctx.require(is_fine.atom, "a Python float overflows")
    return result


def _float_power(ctx: Context, x: Term, y: Term) -> Term:
    is_real = ~(x < 0) | y.eq(y.op("floor")) | ~is_finite(x) | ~is_finite(y)
    ctx.require(is_real.atom, "a negative Python float to a fractional power is complex")
    result = real_formulas.power(x, y)
    return result if 0 <= (known(y) or -1) <= 1 else _require_no_overflow(ctx, result, x, y)


def _require_a_number(ctx: Context, z: Complex) -> Complex:
    """From two NaN parts, Python tries to recover an infinity or a zero."""
    ctx.require((~is_nan(z.real) | ~is_nan(z.imag)).atom, "a Python complex is NaN")
    return z


def _complex_add(ctx: Context, z: Element, w: Element) -> Complex:
    return z + w if isinstance(z, Complex) else w + z


def _complex_subtract(ctx: Context, z: Element, w: Element) -> Complex:
    return z - w if isinstance(z, Complex) else Complex(z - w.real, -w.imag)


def _complex_multiply(ctx: Context, z: Element, w: Element) -> Complex:
    if not isinstance(z, Complex):
        return w * z
    return _require_a_number(ctx, z * w) if isinstance(w, Complex) else z * w


def _complex_divide(ctx: Context, z: Element, w: Element) -> Complex:
    """Smith's method, with Python's roundings, which are not NumPy's."""
    if not isinstance(_nonzero(ctx, w), Complex):
        return z / w
    is_wide = abs(w.real) >= abs(w.imag)
    large, small = is_wide.select(w.real, w.imag), is_wide.select(w.imag, w.real)
    ratio = small / large
    if isinstance(z, Complex):
        real = is_wide.select(z.real + z.imag * ratio, z.real * ratio + z.imag)
        imag = is_wide.select(z.imag - z.real * ratio, z.imag * ratio - z.real)
    else:
        real, imag = is_wide.select(z, z * ratio), -is_wide.select(z * ratio, z)
    return _require_a_number(ctx, Complex(real, imag) / (large + small * ratio))


def _complex_power(ctx: Context, z: Complex, w: Complex) -> Complex:
    result = complex_formulas.power(z, w)
    ctx.require(is_finite(result).atom, "a Python complex overflows")
    return result


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ctx, x, y: function(x, y)


_RING: Functions = {
    function: _plain(function) for function in (operator.add, operator.sub, operator.mul)
}
_LOGIC: Functions = {function: _plain(function) for function in _BITWISE}
_FLOORED: Functions = {
    operator.floordiv: lambda ctx, x, y: _divmod(ctx, x, y)[0],
    operator.mod: lambda ctx, x, y: real_formulas.floor_divmod(x, _nonzero(ctx, y))[1],
    divmod: _divmod,
}
_FORMULAS: dict[type, Functions] = {
    bool: _LOGIC,
    int: {
        **_LOGIC,
        **_FLOORED,
        operator.add: _add,
        operator.sub: _subtract,
        operator.mul: multiply,
        operator.truediv: _true_divide,
        operator.pow: _power,
        operator.lshift: _left_shift,
        operator.rshift: lambda ctx, x, y: real_formulas.right_shift(x, _shift_count(ctx, y)),
    },
    float: {
        **_RING,
        **_FLOORED,
        operator.truediv: lambda ctx, x, y: x / _nonzero(ctx, y),
        operator.pow: _float_power,
    },
    complex: {
        operator.add: _complex_add,
        operator.sub: _complex_subtract,
        operator.mul: _complex_multiply,
        operator.truediv: _complex_divide,
        operator.pow: _complex_power,
    },
}
