"""Powers, roots and remainders. A result that a float holds exactly, like 10**3, is exact."""

import math

from arrkernel.cpu.mathlib import libm
from arrkernel.cpu.mathlib.exponential import clamp_exponent, exp_of_sum, scale
from arrkernel.cpu.mathlib.logarithm import is_positive_normal, long_log, split
from arrkernel.cpu.mathlib.vectors import Vector, fma, horner, polynomial, rarely, rounder, where


def power(x: Vector, y: Vector) -> Vector:
    widen = x.width == 32 and not x.machine.has_avx512
    size = (_widened_power if widen else _long_power)(abs(x), y)
    tame_exponent = abs(y) < 2.0**100

    def careful() -> Vector:
        # Negative and zero bases are too common to be left to libm.
        whole = y.intrinsic("trunc").equals(y)
        odd = whole & ~(0.5 * y).intrinsic("trunc").equals(0.5 * y)
        zero = x.equals(0)
        result = where(zero, where(y > 0, 0, where(y < 0, math.inf, x.like(1))), size)
        result = where(odd, result.with_sign_of(x), where((x < 0) & ~whole, math.nan, result))
        hard = ~((is_positive_normal(abs(x)) | zero) & tame_exponent)
        return libm.patch(hard, result, "pow", x, y)

    return rarely(~(is_positive_normal(x) & tame_exponent), size, careful)


def cbrt(x: Vector) -> Vector:
    m, e = split(abs(x))
    n = fma(e, 1 / 3, rounder(x)) - rounder(x)
    cube = scale(m, fma(n, -3, e))
    root = polynomial(cube, "cbrt")
    # With root³ = cube (1 - d), the true root is root (1 - d)**(-1/3): a short series in d.
    square = root * root
    d = fma(fma(root, -root, square), root, fma(square, -root, cube)) * (1 / cube)
    series = [1 / 3, 2 / 9] if x.width == 32 else [1 / 3, 2 / 9, 14 / 81, 35 / 243]
    root = fma(horner(d, series), d * root, root)
    fast = where(abs(x) > 0, scale(root, n).with_sign_of(x), x)
    return libm.patch(~is_positive_normal(abs(x)) & (abs(x) > 0), fast, "cbrt", x)


def hypot(x: Vector, y: Vector) -> Vector:
    square = fma(x, x, y * y)
    smallest = float(x.limits.smallest_normal / x.limits.eps)
    easy = (square < math.inf) & ((square > smallest) | (abs(x) + abs(y)).equals(0))
    return libm.patch(~easy, square.sqrt(), "hypot", x, y)


def fmod(x: Vector, y: Vector) -> Vector:
    # While floats can count that high, the rounded quotient is right or one too large, and the
    # fused remainder is exact either way.
    dividend, divisor = abs(x), abs(y)
    quotient = dividend / divisor
    rest = fma(quotient.intrinsic("trunc"), -divisor, dividend)
    fast = where(rest < 0, rest + divisor, rest).with_sign_of(x)
    easy = (quotient < 2.0 ** (x.limits.nmant + 1)) & (divisor < math.inf)
    return libm.patch(~easy, fast, "fmod", x, y)


def nextafter(x: Vector, y: Vector) -> Vector:
    bits = x.as_bits()
    stepped = where((x < y) ^ (x < 0), bits + 1, bits - 1).as_float()
    moved = where(x.equals(0), x.like(float(x.limits.smallest_subnormal)).with_sign_of(y), stepped)
    return where((x < y) | (x > y), moved, where(x.equals(y), y, x + y))


def _widened_power(x: Vector, y: Vector) -> Vector:
    """2**(y log2 x) in float64, with polynomials only as long as a float32 result needs."""
    m, e = (part.convert("fpext", "double") for part in split(x))
    s = (m - 1) / (m + 1)
    exponent = fma(polynomial(s * s, "short_log2"), s, e) * y.convert("fpext", "double")
    exponent = exponent.at_least(-200).at_most(200)
    shifted = exponent + rounder(exponent)
    r = exponent - (shifted - rounder(exponent))
    unscaled = fma(polynomial(r, "short_exp2"), r, 1)
    return (unscaled.as_bits() + (shifted.as_bits() << 52)).as_float().convert("fptrunc", "float")


def _long_power(x: Vector, y: Vector) -> Vector:
    """exp(y log x). A name with `_low` holds what rounding took from the name without."""
    log, log_low = long_log(x)
    product = y * log
    product_low = fma(y, log_low, fma(y, log, -product))
    exponent = clamp_exponent(product)
    return exp_of_sum(exponent, where(exponent.equals(product), product_low, 0))
