"""What a gradient costs, read off its IR: passes, accumulations, tapes and checkpoints."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import arrkernel as ark
from arrkernel import ir
from arrkernel.autodiff import checkpoints
from arrkernel.runtime.testing import program_of
from benchmarks import gradients, is_right, objectives
from tests.autodiff.harness import optimised_ir, statements, unoptimised
from tests.autodiff.programs import CASES, arguments

X = np.linspace(0.1, 0.9, 1000)


def tapes(f, *args):
    allocs = statements(optimised_ir(ark.grad(f), *args), ir.Alloc)
    return [s.array for s in allocs if "tape" in s.array.name]


def executions(block):
    """How many statements run, where every count is a constant."""
    count = len(block.body)
    for s in block.body:
        trips = s.extents if isinstance(s, ir.Sweep) else [getattr(s, "trips", ir.ONE)]
        count += ir.product(trips).value * sum(map(executions, s.blocks))
    return count


@pytest.mark.parametrize("name", objectives.INPUTS)
def test_the_benchmarks_match_gradients_derived_by_hand(name, target):
    inputs = objectives.INPUTS[name](np.random.default_rng(0), 2**16)
    gradient = ark.grad(getattr(objectives, name), objectives.ARGNUMS[name])
    found = ark.jit(gradient, target, strict=True)(*inputs)
    assert is_right(found, getattr(gradients, name), inputs)


def test_cross_entropy_is_one_pass():
    def loss(logits, target):
        shifted = logits - logits.max(axis=1, keepdims=True)
        return -(target * (shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))).sum()

    program = optimised_ir(ark.grad(loss), np.zeros((4096, 100)), np.ones((4096, 100)))
    assert [type(s) for s in program.body.body] == [ir.Alloc, ir.Sweep]


@pytest.mark.parametrize(
    "name",
    """broadcasting slices reshapes diagonals joining repeating convolutions windows differences
    reductions scans contractions map_with_free_arrays nested_maps stencil_in_two_dimensions
    periodic_and_clamped recurrent_net""".split(),  # noqa: SIM905
)
def test_only_indices_from_data_accumulate(name):
    f, xs = CASES[name][0], arguments(name)
    program = program_of(ark.grad(f, tuple(range(len(xs)))), *xs)[0]
    assert not statements(program, ir.Accumulate)


def test_reading_elements_in_a_loop_costs_their_number():
    def f(x):
        y, state = x.copy(), 0.0
        for i in range(1, len(x)):
            state = np.tanh(state + x[i] * y[i - 1])
            y[i - 1] *= state
        return y.sum()

    small, large = (executions(optimised_ir(ark.grad(f), x).body) for x in (X[:100], X))
    assert large < 11 * small


def stepped(u, steps, power):
    u = u.copy()
    for _ in range(steps):
        u[1:-1] += 1e-5 * (u[2:] + u[:-2] - 2 * u[1:-1] ** power)
    return (u * u).sum()


def test_a_tape_has_only_what_is_needed():
    def trajectory(x):
        path = np.empty((50, len(x)))
        path[0] = x
        for t in range(49):
            path[t + 1] = np.sin(path[t])
        return path.sum()

    def linear(u):
        for _ in range(50):
            u[1:-1] = (u[2:] + u[:-2]) / 2
        return (u * u).sum()

    assert not tapes(linear, X) and not tapes(trajectory, X)
    for name in ("warping", "map_with_a_while"):
        assert not tapes(CASES[name][0], *arguments(name))
    assert [tape.shape for tape in tapes(lambda u: stepped(u, 50, 2), X)] == [(51, 1000)]


def test_a_long_loop_on_a_large_array_keeps_checkpoints():
    found = tapes(lambda u: stepped(u, 100_000, 2), np.zeros(2**18))
    assert len(found) > 1
    assert all(8 * tape.size.estimate() <= checkpoints.TAPE_BYTES for tape in found)


@pytest.mark.parametrize("name", ["stencil", "swapped_buffers", "while_and_branch", "cholesky"])
@pytest.mark.parametrize("limit", [1, 150])
def test_checkpoints_change_nothing(name, limit, monkeypatch):
    f, xs = CASES[name][0], arguments(name)
    wanted = unoptimised(ark.value_and_grad(f))(*xs)
    monkeypatch.setattr(checkpoints, "TAPE_BYTES", limit)
    np.testing.assert_equal(unoptimised(ark.value_and_grad(f))(*xs), wanted)


def test_a_tape_that_outgrows_its_guess_is_split(monkeypatch):
    monkeypatch.setattr(checkpoints, "TAPE_BYTES", 2**20)

    def f(u, steps):
        return stepped(u, steps, 2)

    for steps in (0, 3, 1001, 30_000):
        wanted = ark.jvp(lambda u, steps=steps: f(u, steps), (X,), (X,))[1]
        assert_allclose(ark.grad(f)(X, steps) @ X, wanted)
    assert ark.last_run().stages["differentiate"].count("_tape") > 4
