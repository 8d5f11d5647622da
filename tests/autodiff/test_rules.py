"""Every rule, in both modes, against finite differences."""

import math
from functools import partial

import numpy as np
import pytest

import arrkernel as ark
from arrkernel import ir
from arrkernel.autodiff.transforms import pull_back, push_forward
from tests.autodiff.harness import (
    along,
    assert_both_modes_right,
    difference,
    plain,
    unoptimised,
)
from tests.autodiff.programs import CASES, arguments, weighed

ON_TARGETS = """broadcasting convolutions scatter masks reductions linear_recurrence histograms
    ragged_scans map_with_free_arrays map_with_a_loop map_with_a_while stencil recurrent_net
    while_and_branch elimination""".split()  # noqa: SIM905
SECOND_ORDER = """scalars slices convolutions gather guarded_by_where reductions scans ragged
    operator_with_a_parameter matrix_products map_with_free_arrays map_with_a_while branches
    recurrence_in_place stencil while_and_branch cholesky shrinking""".split()  # noqa: SIM905


def point_and_direction(name, seed):
    return arguments(name, seed), [x - 0.8 for x in arguments(name, seed + 10)]


@pytest.mark.parametrize("name", CASES)
def test_the_differentiated_ir(name):
    for seed in (0, 1):
        assert_both_modes_right(unoptimised, CASES[name][0], *point_and_direction(name, seed))


@pytest.mark.parametrize("name", ON_TARGETS)
def test_on_every_target(name, target):
    run = partial(ark.jit, target=target, strict=True)
    assert_both_modes_right(run, CASES[name][0], *point_and_direction(name, 2))


def curvatures(f, argnums, xs, directions):
    gradient = ark.grad(f, argnums)
    return (
        ark.jvp(gradient, xs, directions)[1],
        ark.grad(lambda *xs: along(gradient(*xs), directions), argnums)(*xs),
        ark.grad(lambda *xs: ark.jvp(f, xs, directions)[1], argnums)(*xs),
    )


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_second_derivatives(name):
    f, (xs, directions) = CASES[name][0], point_and_direction(name, 0)
    others = point_and_direction(name, 1)[1]
    wanted = difference(lambda *xs: difference(plain(f), xs, others, 1e-4), xs, directions, 1e-4)
    for found in unoptimised(curvatures)(f, tuple(range(len(xs))), (*xs,), (*directions,)):
        assert along(found, others) == pytest.approx(wanted, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("op", [op for op, record in ir.OPS.items() if record.slopes])
@pytest.mark.parametrize("point", [(0.3, 0.7, 1.9), (-0.6, -2.0, 0.4), (2.3, 0.9, -1.0)])
def test_scalar_ops(op, point):
    arity = ir.OPS[op].slopes.__code__.co_argcount - 1
    xs, b = [ir.Var(f"x{k}", ir.FLOAT64) for k in range(arity)], ir.Builder()
    block = b.block(lambda: [b.op(op, *xs, dtype=ir.FLOAT64)])
    run = lambda body, *at: ir.interpret(ir.Program("f", tuple(xs), body), *at)
    one, at = ir.Const(1, ir.FLOAT64), point[:arity]
    gradient = run(pull_back(b, block, xs, [one]), *at)[1:]
    for x, unit, found in zip(xs, np.eye(arity), gradient, strict=True):
        wanted = difference(lambda *at: run(block, *at)[0], at, unit)
        if math.isfinite(wanted):
            assert found == pytest.approx(wanted, rel=1e-6, abs=1e-8)
            assert run(push_forward(b, block, {x: one}), *at)[1] == pytest.approx(found)


REAL_UFUNCS = [
    ufunc
    for ufunc in dict.fromkeys(each for each in vars(np).values() if isinstance(each, np.ufunc))
    if ufunc.signature is None
    and "d" * ufunc.nin + "->d" in ufunc.types
    and ufunc is not np.spacing
]


@pytest.mark.parametrize("ufunc", REAL_UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs(ufunc):
    xs = [np.array([0.31, 0.72]) + (ufunc is np.arccosh), np.array([0.57, 0.23])][: ufunc.nin]
    directions = [np.array([1.0, -0.5]), np.array([0.3, 2.0])][: ufunc.nin]
    assert_both_modes_right(unoptimised, lambda *xs: weighed(ufunc(*xs)), xs, directions)


@pytest.mark.parametrize(
    ("f", "x", "wanted"),
    [
        (lambda x: x.max(), [1, 3, 3, 3], [0, 1 / 3, 1 / 3, 1 / 3]),
        (lambda x: x.reshape(2, 2).min(axis=0).sum(), [1, 2, 1, 3], [0.5, 1, 0.5, 0]),
        (lambda x: np.maximum(x, 0).sum(), [-1, 0, 2], [0, 0.5, 1]),
        (lambda x: x.prod(), [2, 0, 3], [0, 6, 0]),
        (lambda x: x.prod(), [2, 0, 0], [0, 0, 0]),
        (lambda x: np.cumprod(x).sum(), [2, 0, 3], [1, 8, 0]),
        (lambda x: np.where(x > 0, np.sqrt(x), x).sum(), [-1, 0, 4], [1, 1, 0.25]),
        (lambda x: np.log(x)[1:].sum(), [0, 2], [0, 0.5]),
        (lambda x: np.nansum(x * x), [np.nan, 2], [0, 4]),
        (lambda x: (x**2 + x**0 + abs(x)).sum(), [0, -1], [0, -3]),
        (lambda x: ark.hist(max, 0.0, 2, np.array([0, 0, 5]), x)[0], [2, 1, 9], [1, 0, 0]),
        (lambda x: ark.hist(np.maximum, 0.0, 1, np.zeros(2, int), x)[0], [2, 2], [0.5, 0.5]),
    ],
)  # fmt: skip
def test_ties_and_zeros(f, x, wanted):
    x = np.array(x, float)
    np.testing.assert_allclose(ark.grad(f)(x), wanted)
    np.testing.assert_allclose([ark.jvp(f, (x,), (unit,))[1] for unit in np.eye(len(x))], wanted)


def test_a_zero_gradient_still_has_a_derivative():
    x = np.array([1.0, 2.0])
    residuals = lambda x: ((x * x - np.array([1.0, 4.0])) ** 2).sum()
    gradient, curvature = ark.jvp(ark.grad(residuals), (x,), (np.ones(2),))
    np.testing.assert_equal((gradient, curvature), ([0, 0], [8, 32]))


def test_masked_nans_in_a_large_product(target):
    rng = np.random.default_rng(0)
    data, w = rng.standard_normal((200, 16)), rng.standard_normal((16, 8))
    is_known = rng.random(200) < 0.9
    loss = lambda w, data: np.where(is_known[:, None], data @ w, 0).sum()
    gradient = ark.jit(ark.grad(loss), target, strict=True)
    wanted = np.broadcast_to(data[is_known].sum(axis=0)[:, None], w.shape)
    np.testing.assert_allclose(gradient(w, data), wanted)
    data[~is_known] = np.nan
    np.testing.assert_allclose(gradient(w, data), wanted)
    data[is_known.argmax(), 3] = np.nan
    assert np.isnan(gradient(w, data)).any(axis=1).tolist() == [k == 3 for k in range(16)]
