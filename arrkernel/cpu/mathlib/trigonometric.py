"""Circular functions and their inverses."""

import math

from arrkernel.cpu.mathlib import libm
from arrkernel.cpu.mathlib.vectors import Vector, fma, polynomial, rounder, where


def sin(x: Vector) -> Vector:
    quadrant, r = _reduce(x)
    size = where(_is_odd(quadrant), _small_cos(r), _odd_series(r, "sin"))
    return libm.patch(_is_huge(x), _negate_by(size, _second_bit(quadrant) ^ x.as_bits()), "sin", x)


def cos(x: Vector) -> Vector:
    quadrant, r = _reduce(x)
    size = where(_is_odd(quadrant), _odd_series(r, "sin"), _small_cos(r))
    return libm.patch(_is_huge(x), _negate_by(size, _second_bit(quadrant + 1)), "cos", x)


def tan(x: Vector) -> Vector:
    quadrant, r = _reduce(x)
    tangent = _odd_series(r, "tan")
    fast = _negate_by(where(_is_odd(quadrant), -1 / tangent, tangent), x.as_bits())
    return libm.patch(_is_huge(x), fast, "tan", x)


def arcsin(x: Vector) -> Vector:
    steep, angle = _arcsin_or_half_arccos(x)
    return where(steep, _from_right_angles(1, angle + angle), angle).with_sign_of(x)


def arccos(x: Vector) -> Vector:
    steep, angle = _arcsin_or_half_arccos(x)
    doubled = angle + angle
    near_ends = where(x < 0, _from_right_angles(2, doubled), doubled)
    return where(steep, near_ends, _from_right_angles(1, angle.with_sign_of(x)))


def arctan(x: Vector) -> Vector:
    size = abs(x)
    steep = size > 1
    angle = _odd_series(where(steep, 1 / size, size), "arctan")
    return where(steep, _from_right_angles(1, angle), angle).with_sign_of(x)


def arctan2(y: Vector, x: Vector) -> Vector:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    # Equal sides may be two zeros or two infinities, whose quotient is no use.
    slope = where(rise.equals(run), where(rise.equals(0), 0, x.like(1)), slope)
    angle = _odd_series(slope, "arctan")
    leftward = x.as_bits() >= 2 ** (x.width - 1)
    level = where(leftward, _from_right_angles(2, angle), angle)
    return where(steep, _from_right_angles(1, angle.with_sign_of(x)), level).with_sign_of(y)


def _reduce(x: Vector) -> tuple[Vector, Vector]:
    """For |x| = n π/2 + r: an integer that ends in n's bits, and r."""
    r = abs(x)
    shifted = fma(r, 2 / math.pi, rounder(x))
    n = shifted - rounder(x)
    for part in x.constants("half_pi"):
        r = fma(n, -part, r)
    return shifted.as_bits(), r


def _small_cos(r: Vector) -> Vector:
    square = r * r
    return fma(polynomial(square, "cos"), square, 1)


def _is_huge(x: Vector) -> Vector:
    """Whether three floats of π/2 are too few."""
    return abs(x) > x.pick(2.0**20, 2.0**38)


def _is_odd(quadrant: Vector) -> Vector:
    return (quadrant & 1) > 0


def _second_bit(quadrant: Vector) -> Vector:
    return quadrant << (quadrant.width - 2)


def _negate_by(x: Vector, top_bit: Vector) -> Vector:
    return (x.as_bits() ^ (top_bit & 2 ** (x.width - 1))).as_float()


def _odd_series(x: Vector, name: str, square: Vector | None = None) -> Vector:
    square = square or x * x
    return fma(polynomial(square, name), square * x, x)


def _from_right_angles(count: int, angle: Vector) -> Vector:
    """count * π/2 - angle."""
    high, low, _ = angle.constants("half_pi")
    return count * high - (angle - count * low)


def _arcsin_or_half_arccos(x: Vector) -> tuple[Vector, Vector]:
    """Whether |x| > 1/2; and if so arccos(|x|) / 2, else arcsin(|x|)."""
    size = abs(x)
    steep = size > 0.5
    square = where(steep, fma(size, -0.5, 0.5), x * x)
    return steep, _odd_series(where(steep, square.sqrt(), size), "arcsin", square)
