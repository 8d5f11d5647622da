"""NumPy's ufuncs on one complex element. Branch cuts follow the sign of zero, and special values
follow C99's annex G, as NumPy's do. The inverse functions use Kahan's products of square roots."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from arrkernel.ir import BOOL, Term
from arrkernel.library.elements import Complex, cast, is_finite, is_inf, is_nan, known, select
from arrkernel.library.real_formulas import FORMULAS as REAL

INF, NAN = math.inf, math.nan
Formula = Callable[[Complex], Complex]


def _limits(z: Complex) -> Any:
    return np.finfo(z.real.dtype)


def _largest_part(z: Complex) -> Term:
    return abs(z.real).op("max", abs(z.imag))


def _times(factor: Term, value: Term) -> Term:
    """A product in which an exact zero factor wins over infinity and NaN."""
    return factor.eq(0).select(factor * factor.like(1).op("copysign", value), factor * value)


def _overflow_threshold(z: Complex) -> float:
    return math.floor(math.log(_limits(z).max))


def sqrt(z: Complex) -> Complex:
    size = _largest_part(z)
    is_huge, is_tiny = size > float(_limits(z).max / 4), size < float(_limits(z).tiny * 4)
    scale = is_huge.select(size.like(0.25), is_tiny.select(size.like(2.0**60), 1))
    unscale = is_huge.select(size.like(2), is_tiny.select(size.like(2.0**-30), 1))
    large = ((abs(z.real * scale) + abs(z * scale)) * 0.5).op("sqrt") * unscale
    large = is_inf(z).select(INF, large)
    small = is_inf(z.imag).select(INF, large.eq(0).select(0, abs(z.imag) / (2 * large)))
    is_left = z.real < 0
    return Complex(
        is_left.select(small, large), is_left.select(large, small).op("copysign", z.imag)
    )


def exp(z: Complex) -> Complex:
    """Near overflow the magnitude is applied in two halves, as a small cosine may save it."""
    is_huge = z.real > _overflow_threshold(z)
    first = is_huge.select(z.real * 0.5, z.real).op("exp")
    second = is_huge.select(first, 1)
    real = z.imag.op("cos") * first * second
    imag = z.imag.eq(0).select(z.imag, z.imag.op("sin") * first * second)
    has_no_angle = is_inf(z.real) & ~is_finite(z.imag)
    return select(has_no_angle, Complex(first, first * 0), Complex(real, imag))


def _log_of_size(z: Complex) -> Term:
    """Near the unit circle, from `x*x + y*y - 1` with the products' rounding errors put back."""
    large, small = _largest_part(z), abs(z.real).op("min", abs(z.imag))
    square, other = large * large, small * small
    errors = large.op("fma", large, -square) + small.op("fma", small, -other)
    total = square + other
    excess = (total - 1) + ((other - (total - square)) + errors)
    is_huge, is_tiny = large > float(_limits(z).max / 2), large < float(_limits(z).tiny)
    scale = is_huge.select(large.like(0.5), is_tiny.select(large.like(2.0**60), 1))
    shift = is_huge.select(large.like(1), is_tiny.select(large.like(-60), 0)) * math.log(2)
    far = abs(z * scale).op("log") + shift
    return ((total > 0.5) & (total < 3)).select(excess.op("log1p") * 0.5, far)


def log(z: Complex) -> Complex:
    return Complex(_log_of_size(z), z.imag.op("arctan2", z.real))


def _log1p(z: Complex) -> Complex:
    return Complex(abs(z + 1).op("log"), z.imag.op("arctan2", z.real + 1))


def _expm1(z: Complex) -> Complex:
    half = (z.imag * 0.5).op("sin")
    real = z.real.op("expm1") * z.imag.op("cos") - 2 * half * half
    return Complex(real, z.real.op("exp") * z.imag.op("sin"))


def _hyperbolic(z: Complex, by_cosine: str, by_sine: str) -> Complex:
    is_huge = abs(z.real) > _overflow_threshold(z)
    reduced = is_huge.select(z.real * 0.5, z.real)
    rest = is_huge.select(abs(reduced).op("exp"), 1)
    first, second = reduced.op(by_cosine), reduced.op(by_sine)
    cosine, sine = z.imag.op("cos"), z.imag.op("sin")
    real = (is_inf(z.real) & is_nan(cosine)).select(INF, _times(first, cosine) * rest)
    imag = sine.eq(0).select(_times(sine, second), _times(second, sine) * rest)
    return Complex(real, imag)


def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, "sinh", "cosh")


def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, "cosh", "sinh")


def tanh(z: Complex) -> Complex:
    sine, cosine = z.imag.op("sin"), z.imag.op("cos")
    growth = z.real.op("sinh")
    near = Complex(growth * z.real.op("cosh"), sine * cosine) / (growth * growth + cosine * cosine)
    tail = is_inf(z.real).select(0, 4 * sine * cosine * (-2 * abs(z.real)).op("exp"))
    far = Complex(sine.like(1).op("copysign", z.real), tail)
    value = select(is_inf(z.real) | (abs(z.real) > 22) & is_finite(z.imag), far, near)
    return Complex(z.real.eq(0).select(z.real, value.real), z.imag.eq(0).select(z.imag, value.imag))


def _far_logarithm(z: Complex) -> tuple[Term, Term]:
    """Whether `z` is so large that the inverse functions are `log(2 * z)`, and its real part."""
    is_far = is_inf(z) | (_largest_part(z) > 1 / float(_limits(z).eps))
    return is_far, _log_of_size(z) + math.log(2)


def _roots_around(z: Complex) -> tuple[Complex, Complex]:
    return sqrt(Complex(1 - z.real, -z.imag)), sqrt(z + 1)


def arcsin(z: Complex) -> Complex:
    (below, above), (is_far, size) = _roots_around(z), _far_logarithm(z)
    run = is_far.select(abs(z.imag), below.real * above.real - below.imag * above.imag)
    rise = (below.real * above.imag - below.imag * above.real).op("arcsinh")
    real = z.real.eq(0).select(z.real, z.real.op("arctan2", run))
    return Complex(real, is_far.select(size, rise).op("copysign", z.imag))


def arccos(z: Complex) -> Complex:
    (below, above), (is_far, _) = _roots_around(z), _far_logarithm(z)
    real = is_far.select(
        abs(z.imag).op("arctan2", z.real), 2 * below.real.op("arctan2", above.real)
    )
    return Complex(z.real.eq(0).select(math.pi / 2, real), -arcsin(z).imag)


def _arccosh(z: Complex) -> Complex:
    turned = arccos(z)
    return Complex(abs(turned.imag), turned.real.op("copysign", z.imag))


def arctanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap = (1 - x).op("hypot", y)
    beside_pole = ((1 + x).op("hypot", y).op("log") - gap.op("log")) * 0.5
    real = (gap < 1e-8).select(beside_pole, (4 * x / gap / gap).op("log1p") * 0.25)
    imag = (2 * y).op("arctan2", (1 - x) * (1 + x) - y * y) * 0.5
    is_far, _ = _far_logarithm(z)
    real = is_far.select(is_inf(z).select(0, x / abs(z) / abs(z)), x.eq(0).select(x, real))
    imag = (is_far & ~is_nan(y)).select(y.like(math.pi / 2).op("copysign", y), imag)
    return Complex(real.op("copysign", z.real), imag)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _turned(formula: Formula) -> Formula:
    """`-i * f(i * z)`, which turns hyperbolic functions into circular ones and back."""
    return lambda z: -_times_i(formula(_times_i(z)))


@cache
def _numpy_fuses_products() -> bool:
    """Its vector loops do, on CPUs that can. The scalar operators never do."""
    z = np.full(64, 0.1 + 0.3j)
    return bool((z * z.conj()).imag.any())


def _multiply(z: Complex, w: Complex) -> Complex:
    """With NumPy's very roundings, so that what cancels or overflows does so alike."""
    if not _numpy_fuses_products():
        return z * w
    real = z.real.op("fma", w.real, -(z.imag * w.imag))
    return Complex(real, z.real.op("fma", w.imag, z.imag * w.real))


def _product_as_in_c(z: Complex, w: Complex) -> Complex:
    """C recovers an infinity where the plain product has two NaN parts."""
    plain = z * w
    terms = [x * y for x in (z.real, z.imag) for y in (w.real, w.imag)]
    has_infinity = is_inf(z) | is_inf(w) | reduce(operator.or_, map(is_inf, terms))

    def direction(x: Complex) -> Complex:
        size = lambda part: is_inf(x).select(is_inf(part).cast(part.dtype), abs(part))
        unit = lambda part: is_nan(part).select(0, size(part)).op("copysign", part)
        return Complex(unit(x.real), unit(x.imag))

    is_lost = is_nan(plain.real) & is_nan(plain.imag) & has_infinity
    return select(is_lost, direction(z) * direction(w) * INF, plain)


def power(z: Complex, w: Complex) -> Complex:
    """Whole exponents below 100 multiply, as in NumPy and Python."""
    exponent = known(w)
    if exponent is not None and exponent.imag == 0 and exponent.real in range(-99, 100):
        value = _whole_power(z, w.real)
    else:
        is_whole = w.imag.eq(0) & w.real.eq(w.real.op("trunc")) & (abs(w.real) < 100)
        parts = z.b.branch(
            is_whole.atom,
            lambda: _pair(_whole_power(z, w.real)),
            lambda: _pair(exp(_product_as_in_c(w, log(z)))),
        )
        value = Complex(*map(z.real.like, parts))
    of_zero = select(w.real > 0, z.like(0), z.like(complex(NAN, NAN)))
    return select(w.eq(w.like(0)), z.like(1), select(z.eq(z.like(0)), of_zero, value))


def _pair(z: Complex) -> list[Any]:
    return [z.real.atom, z.imag.atom]


def _whole_power(z: Complex, exponent: Term) -> Complex:
    """NumPy's steps. Its product starts from 1, which matters where a part is not finite."""
    times, value = abs(exponent).cast(np.dtype(np.int32)), z.like(1)
    square = base = z
    for bit in range(7):
        value = select((times & 2**bit).ne(0), value * base, value)
        base = base * base
        square = square if bit else base
    for small, product in enumerate((z, square, z * square), 1):
        value = select(exponent.eq(small), product, value)
    return select(exponent < 0, z.like(1) / value, value)


def _reciprocal(z: Complex) -> Complex:
    is_wide = abs(z.imag) <= abs(z.real)
    large, small = is_wide.select(z.real, z.imag), is_wide.select(z.imag, z.real)
    ratio = small / large
    scaled = Complex(is_wide.select(1, ratio), -is_wide.select(ratio, 1))
    with np.errstate(all="ignore"):
        of_zero = z.like(complex(np.reciprocal(0j)))
    return select(large.eq(0) & small.eq(0), of_zero, scaled / (large + small * ratio))


def _sign(z: Complex) -> Complex:
    along = lambda part: is_inf(part).select(part.like(1).op("copysign", part), 0)
    at_infinity = select(
        is_inf(z.real) & is_inf(z.imag),
        z.like(complex(NAN, NAN)),
        Complex(along(z.real), along(z.imag)),
    )
    return select(is_inf(z), at_infinity, select(abs(z).eq(0), z.like(0), z / abs(z)))


def _on_truths(ufunc: np.ufunc) -> Callable[..., Term]:
    return lambda *operands: REAL[ufunc](*(cast(z, BOOL) for z in operands))


_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_SHARED = (np.positive, np.absolute, np.isnan, np.isinf, np.isfinite)

FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    **{ufunc: _on_truths(ufunc) for ufunc in _LOGICAL},
    **{ufunc: REAL[ufunc] for ufunc in _SHARED},
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: _multiply,
    np.square: lambda z: _multiply(z, z),
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.conjugate: Complex.conjugate,
    np.reciprocal: _reciprocal,
    np.power: power,
    np.float_power: power,
    np.sign: _sign,
    np.rint: lambda z: Complex(z.real.op("rint"), z.imag.op("rint")),
    np.sqrt: sqrt,
    np.exp: exp,
    np.exp2: lambda z: exp(z * math.log(2)),
    np.expm1: _expm1,
    np.log: log,
    np.log2: lambda z: log(z) * (1 / math.log(2)),
    np.log10: lambda z: log(z) * (1 / math.log(10)),
    np.log1p: _log1p,
    np.sinh: sinh,
    np.cosh: cosh,
    np.tanh: tanh,
    np.sin: _turned(sinh),
    np.cos: lambda z: cosh(_times_i(z)),
    np.tan: _turned(tanh),
    np.arcsin: arcsin,
    np.arccos: arccos,
    np.arctan: _turned(arctanh),
    np.arcsinh: _turned(arcsin),
    np.arccosh: _arccosh,
    np.arctanh: arctanh,
    np.equal: Complex.eq,
    np.not_equal: Complex.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.maximum: lambda z, w: select(is_nan(z) | (z >= w), z, w),
    np.minimum: lambda z, w: select(is_nan(z) | (z <= w), z, w),
    np.fmax: lambda z, w: select(is_nan(w) | (z >= w), z, w),
    np.fmin: lambda z, w: select(is_nan(w) | (z <= w), z, w),
}
