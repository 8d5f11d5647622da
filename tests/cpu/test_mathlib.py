import ctypes
import math
import re
from functools import cache

import mpmath
import numpy as np
import pytest
import scipy.special

from arrkernel.cpu import engine, machine, mathlib
from arrkernel.cpu.mathlib import derive, vectors

HOST = machine.host()
RUNNABLE = {
    name: other
    for name, other in machine.EXAMPLES.items()
    if HOST.can_run(other) and other.vector_bytes < HOST.vector_bytes
} | {"host": HOST}
DTYPES = [np.float32, np.float64]
EXACT = {"fmod", "nextafter"}
BOUND = 3.5  # In ulp from the true value; the promise is 4.
PRECISE = {"erf": mpmath.erf, "erfc": lambda x: mpmath.erfc(min(max(x, -30), 30))}
FROM_LIBM = {"gamma": math.gamma, "lgamma": math.lgamma}
OURS = [name for name in mathlib.FUNCTIONS if name not in FROM_LIBM]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def loop(name, dtype, lanes, target):
    symbol, text = mathlib.define(name, dtype, lanes, target)
    scalar = "float" if dtype == np.float32 else "double"
    kind = scalar if lanes == 1 else f"<{lanes} x {scalar}>"
    operands = f"{kind} %x, {kind} %y" if name in mathlib.BINARY else f"{kind} %x"
    return f"""{text}
define void @loop(ptr %xs, ptr %ys, ptr %results, i64 %count) {{
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %x.at = getelementptr {scalar}, ptr %xs, i64 %i
  %y.at = getelementptr {scalar}, ptr %ys, i64 %i
  %result.at = getelementptr {scalar}, ptr %results, i64 %i
  %x = load {kind}, ptr %x.at, align 4
  %y = load {kind}, ptr %y.at, align 4
  %result = call {kind} @{symbol}({operands})
  store {kind} %result, ptr %result.at, align 4
  %next = add i64 %i, {lanes}
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""


@cache
def compiled(name, dtype, target=HOST, lanes=None):
    lanes = lanes or target.vector_bytes // np.dtype(dtype).itemsize
    library = engine.load(loop(name, dtype, lanes, target), ["loop"], machine=target)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)

    def function(*arguments):
        arguments = np.broadcast_arrays(*(np.asarray(each, dtype) for each in arguments))
        padded = [np.append(each, np.ones(lanes, dtype)) for each in arguments]
        out, size = np.empty_like(padded[0]), arguments[0].size
        addresses = [each.ctypes.data for each in (padded[0], padded[-1], out)]
        signature(library["loop"])(*addresses, size)
        return out[:size].reshape(arguments[0].shape)

    return function


def special_values(dtype):
    info = np.finfo(dtype)
    edges = [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.5, 1, 2, 3, np.pi / 2]
    edges += [np.pi, info.max, np.sqrt(info.max), 1 / info.eps, 2 / info.eps, np.inf, np.nan]
    edges += [np.log(info.max), np.log(info.max) + np.log(2), np.log(info.smallest_subnormal)]
    edges += [info.maxexp, info.minexp - info.nmant, 2.0**20, 2.0**38, 2.0**100]
    edges = np.array(edges, dtype)
    near = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0)])
    return np.concatenate([near, -near])


def samples(dtype, count, rng):
    """Every exponent, the everyday ranges, and the neighbourhoods where cancellation threatens."""
    any_bits = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    groups = [any_bits[~np.isnan(any_bits)]]
    groups += [rng.uniform(-span, span, count) for span in (1, 3, 12, 110, 760)]
    groups += [
        2 ** rng.uniform(-40, 40, count),
        np.pi / 2 * np.rint(2 ** rng.uniform(0, 40, count)),
    ]
    groups += [1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-50, 0, count)]
    return np.concatenate(groups).astype(dtype)


def arguments_for(name, dtype, count, seed=0):
    rng, edges = np.random.default_rng(seed), special_values(dtype)
    x = samples(dtype, count, rng)
    if name not in mathlib.BINARY:
        return [np.concatenate([edges, x])]
    pairs = [np.meshgrid(edges, edges), (x, rng.permutation(x)), (x, np.roll(x, 1))]
    if name == "pow":
        reach = 1.1 * np.finfo(dtype).maxexp
        pairs += [(abs(x), rng.uniform(-reach, reach, x.size) / np.log2(abs(x)))]
        pairs += [(x, rng.integers(-9, 10, x.size))]
    if name == "fmod":
        pairs += [(x * np.rint(2 ** rng.uniform(0, 55, x.size)), x)]
    return [np.concatenate([np.ravel(each) for each in side]).astype(dtype) for side in zip(*pairs)]


def reference(name, *arguments):
    """The true values, in a wider type. Where long double is no wider, libm's values."""
    function = getattr(scipy.special if name in PRECISE else np, name)
    if name in EXACT:
        return function(*arguments)
    if arguments[0].dtype == np.float32:
        return function(*(each.astype(np.float64) for each in arguments))
    if name not in PRECISE:
        return function(*(each.astype(np.longdouble) for each in arguments))
    with mpmath.workdps(25):
        values = [np.longdouble(str(PRECISE[name](float(x)))) for x in arguments[0]]
    return np.where(arguments[0] == 0, function(arguments[0]), values)


def ulp_errors(got, true):
    """Infinite where a NaN or a sign differs. An infinity counts as the float after the largest."""
    info = np.finfo(got.dtype)
    top = true.dtype.type(info.max)
    spacing = np.spacing(np.minimum(abs(true), top * 0.75).astype(got.dtype)).astype(true.dtype)
    beyond = top + np.spacing(info.max * got.dtype.type(0.75))
    errors = abs(np.clip(got, -beyond, beyond) - np.clip(true, -beyond, beyond)) / spacing
    errors[got == true] = 0
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(true))] = np.inf
    errors[((true == 0) | np.isinf(true)) & (got != true)] = np.inf
    errors[np.isnan(got) & np.isnan(true)] = 0
    return errors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OURS)
def test_accuracy_over_the_whole_range(name, dtype):
    arguments = arguments_for(name, dtype, 200 if name in PRECISE and dtype == np.float64 else 3000)
    true = reference(name, *arguments)
    for label, target in RUNNABLE.items():
        errors = ulp_errors(compiled(name, dtype, target)(*arguments), true)
        worst = errors.argmax()
        allowed = 0 if name in EXACT else BOUND
        assert errors[worst] <= allowed, (label, [each[worst] for each in arguments])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FROM_LIBM)
def test_the_gamma_functions(name, dtype):
    x = np.linspace(2.5, 30, 99, dtype=dtype)
    expected = [FROM_LIBM[name](each) for each in x]
    np.testing.assert_allclose(compiled(name, dtype)(x), expected, 16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", mathlib.FUNCTIONS)
def test_results_do_not_depend_on_the_lane_count(name, dtype):
    arguments = arguments_for(name, dtype, 100)
    expected = compiled(name, dtype)(*arguments)
    for lanes in [1, 2, 3, 4, 8, 16, 20, 64, 128] if name in ("exp", "log", "sin", "pow") else [1]:
        np.testing.assert_array_equal(compiled(name, dtype, HOST, lanes)(*arguments), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
def test_exact_results_are_exact(target, dtype):
    def check(name, expected, *arguments):
        got = compiled(name, dtype, target)(*arguments)
        np.testing.assert_array_equal(got, np.asarray(expected, dtype), name)

    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", np.ldexp(1.0, twos), twos)
    check("pow", np.ldexp(1.0, twos), 2, twos)
    check("log2", twos, np.ldexp(1.0, twos))
    tens = range(int(np.log10(info.smallest_normal)), int(np.log10(info.max)) + 1)
    check("log10", tens, [float(f"1e{k}") for k in tens])
    largest = 2 ** (info.nmant + 1)
    powers = [(b**k, b, k) for b in range(-300, 300) for k in range(34) if abs(b**k) < largest]
    check("pow", *zip(*powers))
    x = np.random.default_rng(0).uniform(0, 100, 10_000).astype(dtype)
    check("pow", x, x, 1)
    whole = np.arange(256.0)
    check("pow", whole, whole**2, 0.5)
    check("hypot", 5 * whole, 3 * whole, 4 * whole)
    if target.has_fma:
        check("cbrt", whole, whole**3)
    for name in ["exp", "cos", "cosh", "erfc"]:
        check(name, [1], [0])
    check("sin", [1, -1], [np.pi / 2, -np.pi / 2])
    check("tanh", [1, -1], [30, -np.inf])
    check("erf", [1, -1], [7, -np.inf])
    check("arccos", [0, np.pi / 2, np.pi], [1, 0, -1])
    check("arcsin", [np.pi / 2], [1])
    check("arctan", [np.pi / 4, np.pi / 2], [1, np.inf])
    check("arctan2", [np.pi / 4, np.pi / 2, np.pi], [1, 1, 0], [1, 0, -1])


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon", "apple"])
def test_fast_paths_stay_vectorised_on_other_machines(name):
    target = machine.EXAMPLES[name]
    loops = [
        loop(function, dtype, target.vector_bytes // np.dtype(dtype).itemsize, target).replace(
            "@loop", f"@loop_{function}_{dtype.__name__}"
        )
        for function in mathlib.FUNCTIONS
        for dtype in DTYPES
    ]
    code = engine.assembly(engine.join(*loops), machine=target)
    scalar_fma = r"\bvfn?m(add|sub)\d+s[sd]\b" if target.is_x86 else r"\bfn?m(add|sub)\b"
    assert ("vfmadd" if target.is_x86 else "fmla") in code
    assert not re.search(scalar_fma, code)


def test_the_stored_coefficients_are_the_derived_ones():
    stored = vectors._coefficients()
    for name, values in derive.derive(32, report=len).items():
        assert stored[f"{name}.32"] == values
