"""Exponentials and hyperbolic functions.

With x = n ln 2 + r for a small r, exp(x) is 2**n times a polynomial in r. On AVX-512, n counts in
sixteenths, whose powers of two come from a table, and the polynomial is half as long.
"""

import math

from arrkernel.cpu.mathlib import avx512, libm
from arrkernel.cpu.mathlib.vectors import Vector, fma, ordered_sum, polynomial, rounder, where

EXP_STEPS = 16
LOG2_E = 1 / math.log(2)


def exp(x: Vector) -> Vector:
    return exp_of_bounded(clamp_exponent(x))


def exp_of_bounded(x: Vector) -> Vector:
    """exp(x), for an x that `clamp_exponent` would leave as it is."""
    shifted = fma(x, LOG2_E, _step_rounder(x))
    n = shifted - _step_rounder(x)
    return _scaled_exp(_remainder(x, n), n, shifted)


def exp_of_sum(x: Vector, low: Vector) -> Vector:
    """exp(x + low) with little more than one rounding, for a bounded x and a tiny `low`."""
    shifted = fma(x, LOG2_E, _step_rounder(x))
    n = shifted - _step_rounder(x)
    ln2, ln2_low = x.constants("ln2")
    r_high, r_low = fma(n, -ln2, x), fma(n, -ln2_low, low)
    r = r_high + r_low
    if not x.machine.has_avx512:
        head, head_low = ordered_sum(x.like(1), r_high)
        return scale(head + fma(polynomial(r, "exp"), r * r, head_low + r_low), n)
    power, power_low = (avx512.look_up(name, shifted) for name in ("exp_table", "exp_table_low"))
    growth = fma(fma(polynomial(r, "exp_step"), r, 1), power * r, power_low)
    return avx512.scale(power + growth, n)


def exp2(x: Vector) -> Vector:
    x = x.at_least(x.pick(-151, -1076)).at_most(x.pick(129, 1025))
    shifted = x + _step_rounder(x)
    n = shifted - _step_rounder(x)
    return _scaled_exp((x - n) * math.log(2), n, shifted)


def expm1(x: Vector) -> Vector:
    # Halved on the way, since 2**n may overflow where the result does not.
    bounded = x.at_least(-40).at_most(x.pick(89, 710))
    return where(abs(x) < 2.0**-60, x, 2 * _expm1_of_bounded(bounded, halved=True))


def tanh(x: Vector) -> Vector:
    size = abs(x).at_most(x.pick(10, 20))
    grown = _expm1_of_bounded(size + size)
    return (grown / (grown + 2)).with_sign_of(x)


def sinh(x: Vector) -> Vector:
    grown = _expm1_of_bounded(abs(x))
    fast = (0.5 * (grown + grown / (grown + 1))).with_sign_of(x)
    return libm.patch(abs(x) > x.pick(88, 709), fast, "sinh", x)


def cosh(x: Vector) -> Vector:
    grown = exp_of_bounded(abs(x))
    return libm.patch(abs(x) > x.pick(88, 709), fma(grown, 0.5, 0.5 / grown), "cosh", x)


def clamp_exponent(x: Vector) -> Vector:
    """x, limited to where exp has just become 0 or infinite."""
    return x.at_least(x.pick(-105, -746)).at_most(x.pick(89, 710))


def scale(x: Vector, n: Vector) -> Vector:
    """x * 2**n for a whole n of up to twice the exponents' range, and an x near 1."""
    if x.machine.has_avx512:
        return avx512.scale(x, n)
    # In two factors, so that the hardware overflows and underflows as it should.
    shift, bias = x.limits.nmant, x.limits.maxexp - 1
    both = (n + (rounder(x) + 2 * bias)).as_bits()
    first = (both >> 1) << shift
    return x * first.as_float() * ((both << shift) - first).as_float()


def _step_rounder(x: Vector) -> float:
    return rounder(x, 1 / EXP_STEPS if x.machine.has_avx512 else 1)


def _remainder(x: Vector, n: Vector) -> Vector:
    high, low = x.constants("ln2")
    return fma(n, -low, fma(n, -high, x))


def _scaled_exp(r: Vector, n: Vector, shifted: Vector) -> Vector:
    """exp(r) * 2**n."""
    if not r.machine.has_avx512:
        return scale(fma(fma(polynomial(r, "exp"), r, 1), r, 1), n)
    power = avx512.look_up("exp_table", shifted)
    return avx512.scale(fma(fma(polynomial(r, "exp_step"), r, 1), power * r, power), n)


def _expm1_of_bounded(x: Vector, halved: bool = False) -> Vector:
    biased_rounder = rounder(x) + x.limits.maxexp - 1 - halved
    shifted = fma(x, LOG2_E, biased_rounder)
    r = _remainder(x, shifted - biased_rounder)
    power = (shifted.as_bits() << x.limits.nmant).as_float()
    return fma(fma(polynomial(r, "expm1"), r * r, r), power, power - (0.5 if halved else 1))
