"""Polynomials, proofs and the builder's identities, against plain arithmetic."""

import itertools
import random

import numpy as np
import pytest

from arrkernel import ir
from arrkernel.ir.ops import evaluate


def test_polynomials_have_one_normal_form():
    i, n = ir.Var("i"), ir.Var("n")
    assert (i + 1) - 1 is i
    assert (i + n) * (i - n) == i * i - n * n
    assert n - n == 0
    assert (n * i + 3 * i + n).coefficient(i) == n + 3
    assert (n * i + 1).substitute({i: n - 1}) == n * n - n + 1


def test_constants_tell_zeros_and_dtypes_apart():
    assert ir.Const(0.0, ir.FLOAT64) != ir.Const(-0.0, ir.FLOAT64)
    assert ir.Const(np.nan, ir.FLOAT32) == ir.Const(np.nan, ir.FLOAT32)
    assert ir.Const(1, ir.INT32) != ir.Const(1)


def test_triangular_bounds_are_proved_and_then_forgotten():
    b, n = ir.Builder(), ir.Var("n", interval=(0, 10**6))
    with b.sweep([n]) as rows, b.sweep(rows.indices) as columns:
        (i,), (j,) = rows.indices, columns.indices
        assert b.op("lt", j + 1, n) == ir.TRUE
        assert b.op("lt", i * n + j, n * n) == ir.TRUE
        assert b.op("lt", j + 3, n) != ir.TRUE
    assert b.op("lt", 0, n) != ir.TRUE


def test_unflattening_cancels_in_the_address():
    b, x = ir.Builder(), ir.Array("x", ir.FLOAT32, [7, 5])
    with b.sweep([35]) as sweep:
        assert x.offset(b.divmod(sweep.indices[0], ir.Const(5))) is sweep.indices[0]


INTEGER_OPS = "add sub mul min max and or xor lt le eq ne neg not select quot rem cast".split()  # noqa: SIM905
FLOAT_OPS = "add sub mul div min max lt le eq ne neg select cast".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype", ["i8", "i4", "u1", "f4"])
@pytest.mark.parametrize("seed", range(60))
def test_identities_and_intervals_keep_every_value(seed, dtype):
    """A random formula, built with simplification, against the same ops evaluated one by one."""
    choose, dtype = random.Random(seed), np.dtype(dtype)
    is_float = dtype.kind == "f"
    samples = [0.0, -0.0, 3.0, np.inf, np.nan] if is_float else [0, 1, 2, 5, 9]
    params = [ir.Var(name, dtype, None if is_float else (0, 9)) for name in "xy"]
    grid = np.array(list(itertools.product(samples, repeat=2)), dtype).T
    pool = list(zip(params, grid))
    pool += [(ir.Const(c, dtype), np.full(grid.shape[1], c, dtype)) for c in (0, 1, 2, 4, 100)]
    b, conditions = ir.Builder(), [(ir.TRUE, np.ones(grid.shape[1], bool))]
    for _ in range(25):
        op = choose.choice(FLOAT_OPS if is_float else INTEGER_OPS)
        operands = choose.choices(pool, k=1 if op in ("neg", "not", "cast") else 2)
        if op == "select":
            operands.insert(0, choose.choice(conditions))
        if op in ("quot", "rem") and (operands[1][1] <= 0).any():
            continue
        atoms, columns = zip(*operands)
        with np.errstate(all="ignore"):
            if op == "cast":
                between = np.dtype("f8" if is_float else choose.choice(["i1", "u2", "i8"]))
                atom = b.cast(b.cast(atoms[0], between), dtype)
                values = columns[0].astype(between).astype(dtype)
            else:
                atom = b.op(op, *atoms)
                values = np.array([evaluate(op, dtype, list(row)) for row in zip(*columns)])
        if values.dtype.kind in "iu":
            assert atom.interval[0] <= values.min() <= values.max() <= atom.interval[1]
        (conditions if values.dtype == bool else pool).append((atom, values))
    atoms, columns = zip(*pool, *conditions)
    program = ir.Program("f", tuple(params), b.finish(atoms))
    ir.check_program(program)
    for case, arguments in enumerate(grid.T):
        np.testing.assert_array_equal(ir.interpret(program, *arguments), [c[case] for c in columns])
