"""Every ufunc on every dtype, at the values where formulas go wrong, against NumPy."""

import itertools
import operator

import numpy as np
import pytest

import arrkernel as ark
from arrkernel import ir
from arrkernel.library import DTYPES
from arrkernel.library.ufuncs import UFUNCS
from tests.frontend.harness import compile_function, execute

pytestmark = pytest.mark.filterwarnings("ignore")

# These agree with NumPy to the bit. The others are within 4 ulp.
EXACT = {np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.square, np.reciprocal}
EXACT |= {np.floor_divide, np.remainder, np.divmod, np.fmod, np.ldexp, np.frexp, np.modf}
EITHER_ZERO = {np.maximum, np.minimum, np.fmax, np.fmin}
CANCELLING = {np.logaddexp, np.logaddexp2, np.expm1}


def awkward(dtype, few=False):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([True, False])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        numbers = {low, -7, -1, 0, 1, 2, 6, 8 * dtype.itemsize - 1, 8 * dtype.itemsize, high}
        return np.array(sorted(k for k in numbers if k >= low), dtype)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, 0.1, 1, 2.5, np.inf]
        sizes += [] if few else [limits.smallest_subnormal, 1e-10, 3, 89, 710, limits.max]
        return np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    parts = [0, -0.0, 1, -2, 0.3] if few else [0, -0.0, 1, -1, 0.3, -2, 30, 1e-20, np.inf, np.nan]
    return np.array([complex(x, y) for x in parts for y in parts], dtype)


def combinations(*vectors):
    return [grid.flatten() for grid in np.meshgrid(*vectors, indexing="ij")]


def assert_agrees(ufunc, got, want):
    assert got.dtype == want.dtype
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    is_finite = np.isfinite(want)
    size = np.maximum(abs(want[is_finite]), ufunc in CANCELLING)
    ulps = 0 if ufunc in EXACT and want.dtype.kind == "f" else 4
    ulps *= 4 if want.dtype.kind == "c" and ufunc in (np.power, np.float_power) else 1
    assert np.all(abs(got[is_finite] - want[is_finite]) <= ulps * np.spacing(size / 2) * 2), ufunc
    if want.dtype.kind == "c":  # C leaves some signs of special values open.
        for part in (np.real, np.imag):
            np.testing.assert_allclose(
                abs(part(got[~is_finite])), abs(part(want[~is_finite])), 1e-6
            )
        return
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    if ufunc not in EITHER_ZERO:
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def operands_for(ufunc, dtype):
    """None if NumPy has no loop, or one in float16."""
    vectors = [awkward(dtype, few=ufunc.nin == 2 and dtype.kind == "c")] * ufunc.nin
    if ufunc is np.ldexp:
        vectors[1] = np.array([-5000, -1074, -150, -1, 0, 3, 1024, 5000], np.int32)
    if ufunc is np.power and dtype.kind == "i":
        vectors[1] = vectors[1][vectors[1] >= 0]
    try:
        types = ufunc.resolve_dtypes((*[x.dtype for x in vectors], *[None] * ufunc.nout))
    except TypeError:
        return None
    return None if np.float16 in types else tuple(combinations(*vectors))


def assert_results_agree(ufunc, got, operands):
    want = ufunc(*operands)
    for pair in zip(got, want) if ufunc.nout > 1 else [(got, want)]:
        assert_agrees(ufunc, *pair)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufunc(ufunc):
    loops = [*filter(None, (operands_for(ufunc, dtype) for dtype in sorted(DTYPES, key=str)))]
    assert loops
    for operands in loops:
        assert_results_agree(ufunc, compile_function(ufunc)(*operands), operands)


@pytest.mark.parametrize("dtype", ["i1", "u8", "f4", "c16"])
def test_formulas_hold_on_each_target(dtype, target):
    """The back ends leave undefined what the interpreter defines, such as wide shifts."""
    calls = [(ufunc, operands_for(ufunc, np.dtype(dtype))) for ufunc in UFUNCS]
    calls = [(f, xs) for f, xs in calls if xs and f(*xs)[0].dtype.kind in dtype + "b"]
    results = ark.jit(lambda calls: [f(*xs) for f, xs in calls], target, strict=True)(calls)
    for (ufunc, operands), got in zip(calls, results, strict=True):
        assert_results_agree(ufunc, got, operands)


def test_every_numeric_ufunc_is_there():
    everything = {value for value in vars(np).values() if isinstance(value, np.ufunc)}
    assert {ufunc for ufunc in everything if not ufunc.signature} - set(UFUNCS) == {np.isnat}


@pytest.mark.parametrize("ufunc", [np.add, np.less, np.floor_divide], ids=lambda u: u.__name__)
def test_mixed_dtypes(ufunc):
    compiled = compile_function(ufunc)
    for left, right in itertools.permutations(sorted(ir.DTYPES, key=str), 2):
        operands = combinations(awkward(left, True)[::3], awkward(right, True)[::-3])
        assert_agrees(ufunc, compiled(*operands), ufunc(*operands))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.5, -1.5, 2.0, 0.3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_power_shortcuts(dtype, exponent):
    x = awkward(dtype)
    literal = compile_function(eval_lambda(f"lambda x: x ** {exponent}"))
    for got in (literal(x), compile_function(operator.pow)(x, exponent)):
        assert_agrees(np.square if exponent in (2, -1, 0.5) else np.power, got, x**exponent)


def eval_lambda(source):
    return execute(f"f = {source}", {})["f"]


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("i8", [np.nan, np.inf, -1e30, -2.9], [-(2**63)] * 3 + [-2]),
        ("i4", [np.nan, 2.0**31, -1e30, 2.0**31 - 1], [-(2**31)] * 3 + [2**31 - 1]),
        ("u1", [np.nan, 1e30, 300.7, -1.0], [0, 0, 44, 255]),
        ("u4", [np.nan, -1.0, 2.0**32 + 5], [0, 2**32 - 1, 5]),
        ("u8", [np.nan, -1.0, 2.0**63 + 2048, np.inf], [2**63, 2**64 - 1, 2**63 + 2048, 0]),
    ],
)
def test_floats_that_do_not_fit_cast_as_documented(dtype, values, expected, target):
    cast = ark.jit(lambda x: x.astype(dtype), target, strict=True)
    assert cast(np.array(values)).tolist() == expected
