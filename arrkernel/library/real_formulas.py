"""NumPy's ufuncs on one real element, written with the primitive ops. Each formula gets operands
of its loop's dtypes. Integer formulas never trap: they give NumPy's answer for every input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.ir import BOOL, FLOAT64, INT32, INT64, Term
from arrkernel.library.elements import Element, cast, is_finite, is_inf, is_nan, known


def _op(name: str) -> Callable[..., Term]:
    return lambda x, *others: x.op(name, *others)


def _op_or_logic(name: str, on_booleans: str) -> Callable[[Term, Term], Term]:
    return lambda x, y: x.op(on_booleans if x.dtype == BOOL else name, y)


def _extremum(name: str, on_booleans: str) -> Callable[[Term, Term], Term]:
    """Which of two zeros wins is left open, but `maximum(x, 0)` is never -0.0, as in NumPy."""

    def formula(x: Term, y: Term) -> Term:
        result = _op_or_logic(name, on_booleans)(x, y)
        return result + y if x.dtype.kind == "f" and known(y) == 0 else result

    return formula


def _rounding(name: str) -> Callable[[Term], Term]:
    return lambda x: x.op(name) if x.dtype.kind == "f" else x


def _bits(x: Term) -> int:
    return 8 * x.dtype.itemsize


def _same_width(kind: str, x: Term) -> np.dtype:
    return np.dtype(f"{kind}{x.dtype.itemsize}")


def _comparison(name: str, swapped: bool = False) -> Callable[[Term, Term], Term]:
    """NumPy compares int64 with uint64 exactly, in loops of their own."""

    def compare(x: Term, y: Term) -> Term:
        if swapped:
            x, y = y, x
        if x.dtype == y.dtype:
            return x.op(name, y)
        if x.dtype.kind == "i":
            return (x < 0).select(x.like(-1).op(name, 0), x.cast(y.dtype).op(name, y))
        return (y < 0).select(y.like(0).op(name, -1), x.op(name, y.cast(x.dtype)))

    return compare


def _truncated_division(x: Term, y: Term) -> tuple[Term, Term]:
    """C's quotient and remainder, but both are zero for a zero divisor, and -1 only negates."""
    is_signed = x.dtype.kind == "i"
    is_special = y.eq(0) | y.eq(-1) if is_signed else y.eq(0)
    divisor = is_special.select(1, y)
    quotient = x.op("quot", divisor)
    if is_signed:
        quotient = y.eq(-1).select(-x, quotient)
    return y.eq(0).select(0, quotient), x.op("rem", divisor)


def floor_divmod(x: Term, y: Term) -> tuple[Term, Term]:
    if x.dtype.kind == "f":
        return _float_divmod(x, y)
    divisor, is_non_negative = known(y), known(x >= 0)
    is_index = is_non_negative and x.dtype == INT64  # Which stays a plain quotient.
    if divisor and divisor > 0 and divisor.bit_count() == 1 and not is_index:
        return x >> (divisor.bit_length() - 1), x & (divisor - 1)
    quotient, remainder = _truncated_division(x, y)
    if is_non_negative and known(y >= 0):
        return quotient, remainder
    wraps = remainder < 0 if known(y > 0) else remainder.ne(0) & ((remainder ^ y) < 0)
    remainder = wraps.select(remainder + y, remainder)
    if x.dtype == INT64 and known(y > 0):
        x.b.facts.assume_non_negative(remainder.atom)
        x.b.facts.assume_non_negative(y.atom - 1 - remainder.atom)
    return quotient - wraps.cast(x.dtype), remainder


def _float_divmod(x: Term, y: Term) -> tuple[Term, Term]:
    """The quotient follows from the exact remainder, so that the two always agree."""
    rest = x.op("fmod", y)
    wraps = rest.ne(0) & (y < 0).ne(rest < 0)
    remainder = rest.eq(0).select(x.like(0).op("copysign", y), wraps.select(rest + y, rest))
    near = (x - rest) / y
    near = wraps.select(near - 1, near)
    floor = near.op("floor")
    whole = (near - floor > 0.5).select(floor + 1, floor)
    quotient = near.eq(0).select(x.like(0).op("copysign", x / y), whole)
    return y.eq(0).select(x / y, quotient), remainder


def _fmod(x: Term, y: Term) -> Term:
    return x.op("fmod", y) if x.dtype.kind == "f" else _truncated_division(x, y)[1]


def _is_within_width(amount: Term) -> Term:
    return (amount >= 0) & (amount < _bits(amount))


def left_shift(x: Term, amount: Term) -> Term:
    return _is_within_width(amount).select(x << amount, 0)


def right_shift(x: Term, amount: Term) -> Term:
    if x.dtype.kind == "u":
        return _is_within_width(amount).select(x >> amount, 0)
    return x >> _is_within_width(amount).select(amount, _bits(x) - 1)


def repeated_product(x: Element, times: int) -> Element:
    """`x ** times` by squaring, for a known `times >= 0`."""
    if times < 2:
        return x if times else x.like(1)
    rest = repeated_product(x * x, times // 2)
    return x * rest if times % 2 else rest


def power(x: Term, y: Term) -> Term:
    """An integer exponent is not negative: the caller checks."""
    exponent = known(y)
    if x.dtype.kind == "f":
        return _float_power(x, y, exponent)
    if exponent is not None:
        return repeated_product(x, max(exponent, 0))
    if known(x) == 2:
        return left_shift(x.like(1), y)
    if known(x) == -1:
        return 1 - 2 * (y & 1)

    return power_by_squaring(x, y, x.like(1), lambda left, right: left * right)


def power_by_squaring(x: Term, y: Term, one: Term, multiply: Callable[[Term, Term], Term]) -> Term:
    """A loop over the bits of an exponent that is known only at run time."""

    def square(_trip: Any, _again: Any, *carried: Any) -> list[Any]:
        result, base, rest = map(x.like, carried)
        result = (rest & 1).eq(1).select(multiply(result, base), result)
        return [term.atom for term in (rest > 1, result, multiply(base, base), rest >> 1)]

    start = [term.atom for term in (y > 0, one, x, y)]
    return x.like(x.b.loop(None, start, square, while_first=True)[1])


def _float_power(x: Term, y: Term, exponent: float | None) -> Term:
    """Exponents that take at most three roundings need no `pow`."""
    if exponent in (0, 1, 2, 3, 4):
        return repeated_product(x, int(exponent))
    if exponent in (-1, -2):
        return 1 / x if exponent == -1 else 1 / x / x
    if exponent in (0.5, -0.5, 1.5, -1.5):
        base = x.eq(-math.inf).select(math.inf, x + 0.0)  # As pow treats -inf and -0.0.
        root = base.op("sqrt")
        if exponent > 0:
            return root if exponent == 0.5 else base * root
        return 1 / root if exponent == -0.5 else 1 / base / root
    return x.op("pow", y)


def uniform_power(x: Term, y: Term) -> Term:
    """A float array to a scalar power, where NumPy takes exact shortcuts."""
    if known(y) is not None:
        return x.op("sqrt") if known(y) == 0.5 else power(x, y)

    def shortcut(exponents: tuple[float, ...]) -> list[Any]:
        if not exponents:
            return [x.op("pow", y).atom]
        taken = lambda: [uniform_power(x, y.like(exponents[0])).atom]
        return [*x.b.branch(y.eq(exponents[0]).atom, taken, lambda: shortcut(exponents[1:]))]

    return x.like(shortcut((2, 0.5, -1, 1))[0])


def gcd(x: Term, y: Term) -> Term:
    unsigned = _same_width("u", x)
    first, second = abs(x).cast(unsigned), abs(y).cast(unsigned)

    def step(_trip: Any, _again: Any, larger: Any, smaller: Any) -> list[Any]:
        rest = _fmod(x.like(larger), x.like(smaller))
        return [rest.ne(0).atom, smaller, rest.atom]

    start = [second.ne(0).atom, first.atom, second.atom]
    return x.like(x.b.loop(None, start, step, while_first=True)[1]).cast(x.dtype)


def lcm(x: Term, y: Term) -> Term:
    first, second, common = (v.cast(_same_width("u", x)) for v in (abs(x), abs(y), gcd(x, y)))
    return (_truncated_division(first, common)[0] * second).cast(x.dtype)


def _sign(x: Term) -> Term:
    if x.dtype.kind == "u":
        return (x > 0).cast(x.dtype)
    zero_or_nan = is_nan(x).select(x, 0)
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), zero_or_nan))


def sign_bit(x: Term) -> Term:
    return x.like(1).op("copysign", x) < 0


def _reciprocal(x: Term) -> Term:
    return 1 / x if x.dtype.kind == "f" else cast(1 / x.cast(FLOAT64), x.dtype)


def _nan_skipping(extremum: Callable[[Term, Term], Term]) -> Callable[[Term, Term], Term]:
    return lambda x, y: is_nan(x).select(y, is_nan(y).select(x, extremum(x, y)))


def _log_of_sum(exp: str, log_of_base: float) -> Callable[[Term, Term], Term]:
    def formula(x: Term, y: Term) -> Term:
        gap = x.eq(y).select(0, -abs(x - y))  # Equal infinities have no gap.
        return x.op("max", y) + gap.op(exp).op("log1p") * (1 / log_of_base)

    return formula


def _heaviside(x: Term, at_zero: Term) -> Term:
    return is_nan(x).select(x, x.eq(0).select(at_zero, (x > 0).cast(x.dtype)))


def _modf(x: Term) -> tuple[Term, Term]:
    whole = x.op("trunc")
    return is_inf(x).select(0, x - whole).op("copysign", x), whole


def _power_of_two(exponent: Term) -> Term:
    return ((exponent + 1023) << 52).bitcast(FLOAT64)


def ldexp(x: Term, exponent: Term) -> Term:
    """In three steps that each fit a float64, of which only the last can round."""
    rest = exponent.cast(INT64).op("max", -2200).op("min", 2200)
    scaled = x.cast(FLOAT64)
    for _ in range(2):
        step = (rest > 1023).select(rest.like(1023), (rest < -1022).select(rest.like(-969), 0))
        scaled, rest = scaled * _power_of_two(step), rest - step
    return (scaled * _power_of_two(rest.op("max", -1022).op("min", 1023))).cast(x.dtype)


def frexp(x: Term) -> tuple[Term, Term]:
    wide = x.cast(FLOAT64)
    is_subnormal = abs(wide) < 2.0**-1022
    bits = is_subnormal.select(wide * 2.0**54, wide).bitcast(INT64)
    exponent = ((bits >> 52) & 0x7FF) - is_subnormal.select(bits.like(1076), 1022)
    exponent = (is_finite(x) & x.ne(0)).select(exponent, 0)
    return ldexp(x, -exponent), exponent.cast(INT32)


def _spacing(x: Term) -> Term:
    away = (x < 0).select(x.like(-math.inf), math.inf)
    return x.op("nextafter", away) - x


def _to_degrees(x: Term) -> Term:
    return x * float(x.dtype.type(180) / x.dtype.type(math.pi))


def _to_radians(x: Term) -> Term:
    return x * float(x.dtype.type(math.pi) / x.dtype.type(180))


def _logical(name: str) -> Callable[[Term, Term], Term]:
    return lambda x, y: x.cast(BOOL).op(name, y.cast(BOOL))


_PRIMITIVE = """sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2
    sinh cosh tanh arcsinh arccosh arctanh cbrt hypot copysign nextafter rint"""
_maximum, _minimum = _extremum("max", "or"), _extremum("min", "and")

FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    **{getattr(np, name): _op(name) for name in _PRIMITIVE.split()},
    np.add: _op_or_logic("add", "or"),
    np.subtract: _op("sub"),
    np.multiply: _op_or_logic("mul", "and"),
    np.divide: _op("div"),
    np.floor_divide: lambda x, y: floor_divmod(x, y)[0],
    np.remainder: lambda x, y: floor_divmod(x, y)[1],
    np.divmod: floor_divmod,
    np.fmod: _fmod,
    np.power: power,
    np.float_power: power,
    np.square: lambda x: x * x,
    np.reciprocal: _reciprocal,
    np.negative: _op("neg"),
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.absolute: abs,
    np.fabs: abs,
    np.sign: _sign,
    np.signbit: sign_bit,
    np.heaviside: _heaviside,
    np.floor: _rounding("floor"),
    np.ceil: _rounding("ceil"),
    np.trunc: _rounding("trunc"),
    np.modf: _modf,
    np.frexp: frexp,
    np.ldexp: ldexp,
    np.spacing: _spacing,
    np.maximum: _maximum,
    np.minimum: _minimum,
    np.fmax: _nan_skipping(_maximum),
    np.fmin: _nan_skipping(_minimum),
    np.logaddexp: _log_of_sum("exp", 1),
    np.logaddexp2: _log_of_sum("exp2", math.log(2)),
    np.degrees: _to_degrees,
    np.rad2deg: _to_degrees,
    np.radians: _to_radians,
    np.deg2rad: _to_radians,
    np.gcd: gcd,
    np.lcm: lcm,
    np.bitwise_and: _op("and"),
    np.bitwise_or: _op("or"),
    np.bitwise_xor: _op("xor"),
    np.invert: _op("not"),
    np.left_shift: left_shift,
    np.right_shift: right_shift,
    np.bitwise_count: lambda x: abs(x).cast(_same_width("u", x)).op("popcount").cast(np.dtype("B")),
    np.logical_and: _logical("and"),
    np.logical_or: _logical("or"),
    np.logical_xor: _logical("xor"),
    np.logical_not: lambda x: ~x.cast(BOOL),
    np.equal: _comparison("eq"),
    np.not_equal: _comparison("ne"),
    np.less: _comparison("lt"),
    np.less_equal: _comparison("le"),
    np.greater: _comparison("lt", swapped=True),
    np.greater_equal: _comparison("le", swapped=True),
    np.isnan: is_nan,
    np.isinf: is_inf,
    np.isfinite: is_finite,
}
