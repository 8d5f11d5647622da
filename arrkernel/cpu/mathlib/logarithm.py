"""Logarithms and inverse hyperbolic functions.

With x = m * 2**e for an m near 1, log(x) is e ln 2 + log(m). On AVX-512 a table takes m closer to 1
still. Elsewhere float32 uses one polynomial, and float64 the series of arctanh((m - 1) / (m + 1)).
"""

import math
from collections.abc import Callable

import numpy as np

from arrkernel.cpu.mathlib import avx512, libm
from arrkernel.cpu.mathlib.vectors import (
    Vector,
    fma,
    ordered_sum,
    polynomial,
    rarely,
    rounder,
    where,
)

LOG_STEPS = 20  # The multiples of 1/20 from 0.75 to 1.5 are sixteen.


def log(x: Vector) -> Vector:
    return _logarithm(x, lambda e, log_m: fma(e, math.log(2), log_m))


def log2(x: Vector) -> Vector:
    return _logarithm(x, lambda e, log_m: fma(log_m, 1 / math.log(2), e))


def log10(x: Vector) -> Vector:
    # Nearly one rounding in all, so that powers of ten give whole numbers. The parts get one sign,
    # or an infinite e would give a NaN.
    high, low = x.constants("log10_2")
    assert low > 0
    return _logarithm(x, lambda e, log_m: fma(e, high, fma(log_m, math.log10(math.e), e * low)))


def log1p(x: Vector) -> Vector:
    total = x + 1
    lost = (x - (total - 1)) / total
    return (log(total) + where(lost.equals(lost), lost, 0)).with_sign_of(x)


def arcsinh(x: Vector) -> Vector:
    size = abs(x)
    beyond_one = fma(size, size / (1 + fma(x, x, 1).sqrt()), size)
    return libm.patch(size > _squarable(x), log1p(beyond_one).with_sign_of(x), "asinh", x)


def arccosh(x: Vector) -> Vector:
    excess = where(x < 1, math.nan, x - 1)
    fast = log1p(excess + fma(excess, excess, excess + excess).sqrt())
    return libm.patch(x > _squarable(x), fast, "acosh", x)


def arctanh(x: Vector) -> Vector:
    size = abs(x)
    return (0.5 * log1p((size + size) / (1 - size))).with_sign_of(x)


def long_log(x: Vector) -> tuple[Vector, Vector]:
    """log(x) as a float and a remainder, good to ten more bits, for a positive and normal x."""
    return _long_log_by_table(x) if x.machine.has_avx512 else _long_log_by_series(x)


def split(x: Vector) -> tuple[Vector, Vector]:
    """m between √½ and √2, and a whole e, with x = m * 2**e, for a positive and normal x."""
    shift, bias = x.limits.nmant, x.limits.maxexp - 1
    lowest = _bits_of(math.sqrt(0.5), x)
    moved = x.as_bits() + (_bits_of(1, x) - lowest)
    m = ((moved & (2**shift - 1)) + lowest).as_float()
    return m, ((moved >> shift) | _bits_of(2**shift, x)).as_float() - (2**shift + bias)


def is_positive_normal(x: Vector) -> Vector:
    smallest = _bits_of(float(x.limits.smallest_normal), x)
    return x.as_bits() - smallest < _bits_of(math.inf, x) - smallest


def _bits_of(value: float, like: Vector) -> int:
    return int(np.array(value, like.limits.dtype).view(f"int{like.width}"))


def _squarable(x: Vector) -> float:
    return 2.0 ** (x.limits.maxexp // 2 - 1)


def _logarithm(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    if x.machine.has_avx512:
        m = avx512.mantissa(x)
        step = fma(m, LOG_STEPS, rounder(x))
        r = fma(m, avx512.look_up("log_inverses", step), -1)
        log_m = fma(polynomial(r, "log_step"), r * r, r) + avx512.look_up("log_table", step)
        return combine(avx512.exponent(x) - avx512.exponent(m), log_m)

    def careful() -> Vector:
        # Zeros and NaNs are too common in data to be left to libm.
        subnormal = x < float(x.limits.smallest_normal)
        m, e = split(where(subnormal, x * 2.0**64, x))
        finite = combine(where(subnormal, e - 64, e), _log_of_mantissa(m))
        special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
        return where((x > 0) & (x < math.inf), finite, special)

    m, e = split(x)
    return rarely(~is_positive_normal(x), combine(e, _log_of_mantissa(m)), careful)


def _long_log_by_table(x: Vector) -> tuple[Vector, Vector]:
    """The inverses have so few bits that r is exact, and the logarithms so few that `base` is."""
    m = avx512.mantissa(x)
    e, step = avx512.exponent(x) - avx512.exponent(m), fma(m, LOG_STEPS, rounder(x))
    r = fma(m, avx512.look_up("short_inverses", step), -1)
    ln2, ln2_low = x.constants("ln2")
    base = fma(e, ln2, avx512.look_up("long_log_table", step))
    base_low = fma(e, ln2_low, avx512.look_up("long_log_table_low", step))

    minus_half = -0.5 * r
    head = fma(minus_half, r, r)
    head_low = fma(minus_half, r, r - head)
    total, total_low = ordered_sum(base, head)
    small = base_low + head_low + total_low
    return ordered_sum(total, fma(polynomial(r, "log_beyond_square"), r * r * r, small))


def _long_log_by_series(x: Vector) -> tuple[Vector, Vector]:
    """e ln 2 + 2 (s + s³/3 + ...) with s = (m - 1) / (m + 1)."""
    m, e = split(x)
    r, inverse = m - 1, 1 / (m + 1)
    s = r * inverse
    s_low = fma(s, -r, fma(s, -2, r)) * inverse

    third, third_low = x.constants("third")
    square = s * s
    cube = square * s
    cube_low = fma(fma(s, s, -square), s, fma(square, s, -cube))
    series = fma(polynomial(square, "arctanh_beyond_cube"), square, third_low)
    half = fma(cube, third, s)
    half_low = fma(cube, third, s - half) + fma(fma(square, square, square), s_low, s_low)
    half_low = fma(cube, series, fma(cube_low, third, half_low))

    ln2, ln2_low = x.constants("ln2")
    total, total_low = ordered_sum(e * ln2, half + half)
    return ordered_sum(total, fma(half_low, 2, fma(e, ln2_low, total_low)))


def _log_of_mantissa(m: Vector) -> Vector:
    r = m - 1
    if m.width == 32:
        return fma(polynomial(r, "log"), r * r, r)
    # 2s = r - rs, so the quotient's rounding touches only the smaller terms.
    s = r / (m + 1)
    square = s * s
    return fma(s, fma(square + square, polynomial(square, "arctanh"), -r), r)
