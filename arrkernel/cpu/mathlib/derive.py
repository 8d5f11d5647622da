"""Derives the polynomials and tables in `coefficients.json`. It needs mpmath.

    python -m arrkernel.cpu.mathlib.derive

Each fit minimises the largest weighted error, by Lawson's reweighted least squares. Coefficients
are then rounded one at a time, lowest first, and the rest refitted to absorb that rounding.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp

from arrkernel.cpu.mathlib.exponential import EXP_STEPS
from arrkernel.cpu.mathlib.logarithm import LOG_STEPS
from arrkernel.cpu.mathlib.special import ERF_IS_ONE, ERFC_IS_ZERO, ERFC_PIVOT

Real = Any
PRECISION = {32: 24, 64: 53}
SHORT_PRECISION = {32: 12, 64: 38}  # Leaves room for a factor of any exponent, in sixteenths.
NODES = 120
REWEIGHTINGS = 20


@dataclass(frozen=True)
class Fit:
    """`function` on an interval. `weight` turns its error into the result's relative error."""

    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[float, float]
    terms: int


def fits(bits: int) -> dict[str, Fit]:
    def terms(single: int, double: int) -> int:
        return single if bits == 32 else double

    def odd(function: Callable[[Real], Real], bound: float, count: int) -> Fit:
        """P in f(x) = x + x³ P(x²)."""
        return Fit(
            lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
            (0, bound**2),
            count,
        )

    def exp_tail(r: Real) -> Real:
        return (mp.expm1(r) - r) / r**2

    def log_tail(r: Real) -> Real:
        return (mp.log1p(r) - r) / r**2

    def erf_small(z: Real) -> Real:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    def erfc_scaled(t: Real) -> Real:
        x = ERFC_PIVOT * (1 + t) / (1 - t)
        return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)

    half_ln2 = 0.3467
    exp_step = half_ln2 / EXP_STEPS
    log_step = 0.5 / (0.75 * LOG_STEPS)
    eighth_turn = 0.84 if bits == 32 else 0.7856  # The quotient by π/2 is itself rounded.
    erfc_end = ERFC_IS_ZERO[bits]
    found = {
        "exp": Fit(exp_tail, lambda r: r**2 / mp.exp(r), (-half_ln2, half_ln2), terms(5, 10)),
        "exp_step": Fit(exp_tail, lambda r: r**2, (-exp_step, exp_step), terms(2, 5)),
        "expm1": Fit(exp_tail, abs, (-half_ln2, half_ln2), terms(5, 10)),
        "log_step": Fit(log_tail, abs, (-log_step, log_step), terms(3, 8)),
        "log_beyond_square": Fit(
            lambda r: (log_tail(r) + 0.5) / r, lambda r: r**2, (-0.05, 0.05), terms(4, 10)
        ),
        "sin": odd(mp.sin, eighth_turn, terms(3, 6)),
        "cos": Fit(
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z, (0, eighth_turn**2), terms(4, 7)
        ),
        "tan": odd(mp.tan, eighth_turn, terms(7, 15)),
        "arctan": odd(mp.atan, 1, terms(8, 20)),
        "arcsin": odd(mp.asin, 0.5, terms(5, 12)),
        "cbrt": Fit(mp.cbrt, lambda w: 1 / mp.cbrt(w), (0.35, 3), 9),
        "erf_small": Fit(
            lambda z: erf_small(z) - 1, lambda z: 1 / erf_small(z), (0, 1), terms(7, 12)
        ),
        "erf_large": Fit(
            lambda t: mp.log(mp.erfc(t + 1)),
            lambda t: mp.erfc(t + 1),
            (0, ERF_IS_ONE[bits] - 1),
            terms(7, 17),
        ),
        "erfc": Fit(
            lambda t: erfc_scaled(t) - 1,
            lambda t: 1 / erfc_scaled(t),
            (-1, (erfc_end - ERFC_PIVOT) / (erfc_end + ERFC_PIVOT)),
            terms(11, 24),
        ),
    }
    if bits == 32:
        return found | {"log": Fit(log_tail, abs, (-0.293, 0.4143), 8)}
    largest_quotient = 0.1716  # Of (m - 1) / (m + 1), for a mantissa between √½ and √2.
    return found | {
        "arctanh": odd(mp.atanh, largest_quotient, 7),
        "arctanh_beyond_cube": Fit(
            lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
            lambda z: z**2,
            (0, largest_quotient**2),
            7,
        ),
        # These two serve float32 results.
        "short_log2": Fit(
            lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.ln2,
            lambda z: 1 / mp.mpf(3),
            (0, largest_quotient**2),
            5,
        ),
        "short_exp2": Fit(lambda r: mp.expm1(r * mp.ln2) / r, abs, (-0.5, 0.5), 6),
    }


def rounded(value: Real, bits: int) -> Real:
    with mp.workprec(PRECISION[bits]):
        return +value


def solve(fit: Fit, bits: int) -> tuple[list[Real], Real]:
    """The rounded coefficients, lowest power first, and their largest weighted error."""
    low, high = map(mp.mpf, fit.interval)
    nodes = [low + (high - low) * mp.sinpi((k + 0.5) / (2 * NODES)) ** 2 for k in range(NODES)]
    columns = [[fit.weight(x) * x**power for x in nodes] for power in range(fit.terms)]
    target = [fit.weight(x) * fit.function(x) for x in nodes]
    emphasis = [mp.mpf(1)] * NODES

    def complete(fixed: list[Real]) -> list[Real]:
        rest, free = errors(fixed), columns[len(fixed) :]
        stressed = [[e * value for e, value in zip(emphasis, column)] for column in free]
        normal = mp.matrix([[mp.fdot(row, column) for column in free] for row in stressed])
        return [*fixed, *mp.lu_solve(normal, [mp.fdot(row, rest) for row in stressed])]

    def errors(coefficients: list[Real]) -> list[Real]:
        return [want - mp.fdot(zip(coefficients, row)) for want, row in zip(target, zip(*columns))]

    for _ in range(REWEIGHTINGS):
        emphasis = [e * abs(error) for e, error in zip(emphasis, errors(complete([])))]
        total = sum(emphasis)
        emphasis = [e / total for e in emphasis]
    coefficients: list[Real] = []
    for power in range(fit.terms):
        coefficients.append(rounded(complete(coefficients)[power], bits))
    return coefficients, max(map(abs, errors(coefficients)))


def tables(bits: int) -> dict[str, list[Real]]:
    def exact_inverse(step: int) -> Real:
        """A float close to 1 / centre whose logarithm is nearly a float too."""
        inverse = rounded(mp.mpf(LOG_STEPS) / step, bits)
        near = (inverse + mp.ldexp(k, 1 - PRECISION[bits]) for k in range(-32, 33))
        return min(near, key=lambda x: abs(mp.log(x) - rounded(mp.log(x), bits)))

    def multiple(value: Real, binary_places: int) -> Real:
        return mp.ldexp(mp.nint(mp.ldexp(value, binary_places)), -binary_places)

    def short_inverse(step: int) -> Real:
        """The closest to 1 / centre for which mantissa * inverse - 1 is always a float."""
        ends = [min(max((step + side) / LOG_STEPS, 0.75), 1.5) for side in (-0.5, 0.5)]
        for places in range(7, 0, -1):
            inverse = multiple(mp.mpf(LOG_STEPS) / step, places)
            if max(abs(m * inverse - 1) for m in ends) < 2.0 ** ((ends[0] >= 1) - places):
                break
        return inverse

    steps = sorted(range(LOG_STEPS * 3 // 4, LOG_STEPS * 3 // 2 + 1), key=lambda step: step % 16)
    inverses = [exact_inverse(step) for step in steps]
    powers = [mp.power(2, mp.mpf(step) / EXP_STEPS) for step in range(EXP_STEPS)]
    short = [short_inverse(step) for step in steps]
    short_logs = [multiple(-mp.log(inverse), SHORT_PRECISION[bits]) for inverse in short]
    return {
        "exp_table": powers,
        "exp_table_low": [power - rounded(power, bits) for power in powers],
        "short_inverses": short,
        "long_log_table": short_logs,
        "long_log_table_low": [-mp.log(inverse) - log for inverse, log in zip(short, short_logs)],
        "log_inverses": inverses,
        "log_table": [-mp.log(inverse) for inverse in inverses],
    }


def parts(value: Real, bits: int, count: int, first_precision: int | None = None) -> list[Real]:
    """Floats that sum to `value`. A short first one, rounded down, has exact small multiples."""
    found = [mp.fadd(value, 0, prec=first_precision, rounding="d")] if first_precision else []
    while len(found) < count:
        found.append(rounded(value - sum(found), bits))
    return found


def derive(bits: int, report: Callable[[str], object]) -> dict[str, list[float]]:
    with mp.workdps(100):
        short = SHORT_PRECISION[bits]
        found = tables(bits) | {
            "ln2": parts(mp.ln2, bits, 2, short),
            "log10_2": parts(mp.log10(2), bits, 2, short),
            "half_pi": parts(mp.pi / 2, bits, 3),
            "third": parts(1 / mp.mpf(3), bits, 2),
        }
        for name, fit in fits(bits).items():
            found[name], error = solve(fit, bits)
            report(f"float{bits} {name}: within {float(error * 2 ** PRECISION[bits]):.3g} ulp")
        return {name: [float(rounded(x, bits)) for x in values] for name, values in found.items()}


if __name__ == "__main__":
    lines = [
        f'  "{name}.{bits}": {json.dumps(values)}'
        for bits in PRECISION
        for name, values in derive(bits, print).items()
    ]
    Path(__file__).with_name("coefficients.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
