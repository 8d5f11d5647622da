"""What the library promises the optimiser, and what it refuses."""

import numpy as np
import pytest

import arrkernel as ark
from arrkernel import ir
from arrkernel.optimise import optimise
from arrkernel.runtime.testing import program_of
from tests.frontend.harness import check_cell, execute, statements

ARRAYS = "x, y = rng.standard_normal((2, 40, 50)); x, y = x.copy(), y.copy()"


def optimised(body):
    text = "def f(x, y):\n" + "\n".join(f"    {line}" for line in body.split("; "))
    variables = execute(f"{ARRAYS}\n{text}", {"np": np, "rng": np.random.default_rng(0)})
    program, _ = program_of(variables["f"], variables["x"], variables["y"])
    return optimise(program).program


def passes(program):
    return sum(isinstance(statement, ir.Sweep) for statement in program.body.body)


@pytest.mark.parametrize(
    "body",
    [
        "m = x > 0; x[m] = np.sqrt(x[m]) + y[m]",
        "x[y > 0] += 1",
        "y[x > 0] = np.log(x[x > 0])",
        "y[abs(x) > 1] = x[abs(x) > 1].astype(int)",
        "return x[y > 0].mean()",
        "m = y > 0; return (x[m] * y[m]).max()",
        "return np.bincount((abs(x[y > 0])).astype(int), minlength=9)",
    ],
)
def test_masks_need_no_compaction(body):
    program = optimised(body)
    assert not statements(program, ir.Scan)
    assert passes(program) == 1


def test_a_selection_forgets_its_source_in_a_loop():
    cell = """
        kept = x[x > 0]
        totals = np.zeros(3)
        for k in range(3):
            totals[k] = kept.sum()
            kept *= 2
            x += 1
    """
    check_cell("x = rng.standard_normal(9)", cell)


def test_mean_and_variance_share_a_pass():
    assert passes(optimised("return x.mean(), x.var()")) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("outlier", [None, 0, 25000, -1])
def test_variance_in_one_pass_is_accurate(dtype, outlier):
    x = (1e4 + np.random.default_rng(0).standard_normal(50000)).astype(dtype)
    if outlier is not None:
        x[outlier] = 3e7
    exact = x.astype(np.longdouble).var()
    got = ark.jit(lambda x: x.var(), "cpu", strict=True)(x)
    assert abs(got - exact) <= 16 * np.finfo(dtype).eps * exact


def test_slices_of_run_time_bounds_have_polynomial_lengths():
    cell = check_cell("u = rng.random(9); n = 9", "d = u[2:n] - u[: n - 2]", "n = 7")
    (program,) = cell.programs
    assert not [op for op in statements(program, ir.Op) if op.op in ("min", "max", "select")]


@pytest.mark.parametrize(
    ("cell", "change"),
    [
        ("c = np.bincount(k, minlength=4)", "k = k * 3"),
        ("s = np.add.reduceat(x, k)", "k = np.array([0, 2, 2])"),
        ("s = np.add.reduceat(x, k)", "k = np.array([3, 1, 2])"),
        ("s = x[k[0] : k[2]] * 2", "k = np.array([-9, 0, 9])"),
        ("s = x[k[1]] + x[k[2]]", "k = np.array([0, -1, 2])"),
        ("s = x[: k[2]] + x[: k[1] + 1]", "k = np.array([0, 0, 3])"),
    ],
)
def test_wrong_guesses_are_compiled_again(cell, change):
    compiled = check_cell("x = rng.random(5); k = np.arange(3)", cell, change)
    assert len(compiled.programs) > 1


def test_ragged_rows_make_the_segment_promise():
    x, offsets = np.arange(9.0), np.array([0, 4, 9])
    for function in (
        lambda x, offsets: np.add.reduceat(x, offsets[:-1]),
        lambda x, offsets: ark.segmented_reduce(max, 0, offsets, x),
        lambda x, offsets: ark.segmented_scan(np.add, offsets, x),
    ):
        program, _ = program_of(function, x, offsets)
        assert any(sweep.segment for sweep in statements(program, ir.Sweep))


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("np.sum(x, colour=1)", "unexpected keyword argument 'colour'"),
        ("np.pad(x, 1, 'median')", "mode='median' does not compile; these do: 'constant'"),
        ("np.sqrt(x.astype('u1'))", "float16 does not compile; convert to float32"),
        ("x.view('i8')", "use astype"),
        ("x.sum(axis=int(x[0] > 9))", "an axis must not depend on the data"),
        ("np.linalg.norm(np.outer(x, x), 2)", "needs singular values"),
        ("np.sort(x)", "sort"),
    ],
)
def test_refusals_say_why(expression, reason):
    function = execute(f"def f(x):\n    return {expression}", {"np": np})["f"]
    with pytest.raises(ark.CompileError, match=reason):
        program_of(function, np.ones(3))
