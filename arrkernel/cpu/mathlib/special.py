"""The error functions."""

from arrkernel.cpu.mathlib.exponential import exp_of_bounded
from arrkernel.cpu.mathlib.vectors import Vector, fma, polynomial, where

# By the width of the floats.
ERF_IS_ONE = {32: 4, 64: 6}
ERFC_IS_ZERO = {32: 10.125, 64: 27.25}
ERFC_PIVOT = 3


def erf(x: Vector) -> Vector:
    size = abs(x).at_most(ERF_IS_ONE[x.width])
    small = fma(polynomial(size * size, "erf_small"), size, size)
    large = 1 - exp_of_bounded(polynomial(size - 1, "erf_large"))
    return where(size < 1, small, large).with_sign_of(x)


def erfc(x: Vector) -> Vector:
    """erfc(x) exp(x²) (1 + 2x) stays near 1, and is smooth in t = (x - pivot) / (x + pivot)."""
    size = abs(x).at_most(ERFC_IS_ZERO[x.width])
    inverse = 1 / (size + ERFC_PIVOT)
    t = fma(inverse, -2 * ERFC_PIVOT, 1)
    t = fma(fma(t, -size, fma(t + 1, -ERFC_PIVOT, size)), inverse, t)

    # Each rounding would cost up to an ulp, so the quotient and the square carry their errors on.
    excess = polynomial(t, "erfc")
    inverse = 1 / fma(size, 2, 1)
    quotient = fma(excess, inverse, inverse)
    residual = fma(quotient, -2 * size, 1) + (excess - quotient)
    square = size * size
    correction = fma(fma(size, -size, square), quotient, residual * inverse)
    gaussian = exp_of_bounded(-square)
    upper = fma(quotient, gaussian, correction * gaussian)
    return where(x < 0, 2 - upper, upper)
