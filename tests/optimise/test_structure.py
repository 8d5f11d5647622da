"""Tiny programs, each with the kernels that it should become, and NumPy's answer.

A structure spells the nest of sweeps and loops: `S` is a sweep and `L` a loop, with what they hold
in brackets, and `a` is an allocation. So `a S[S S]` is one kernel with two passes over each row.
"""

import copy

import numpy as np
import pytest

import arrkernel as ark
from arrkernel import ir
from arrkernel.optimise import optimise
from arrkernel.runtime.testing import program_of
from tests.cases.runner import assert_same

rng = np.random.default_rng(0)
VECTOR, MATRIX = rng.integers(1, 9, 40), rng.integers(1, 9, (20, 30))
REALS = rng.random((20, 30))
EXAMPLES = []


def becomes(structure, *arguments, refusal=None, threads=None):
    def register(function):
        case = (function, arguments, structure, refusal, threads)
        EXAMPLES.append(pytest.param(*case, id=function.__name__))
        return function

    return register


def structure_of(block):
    parts = []
    for s in block.body:
        inner = " ".join(filter(None, map(structure_of, s.blocks)))
        letter = {ir.Sweep: "S", ir.Loop: "L", ir.Alloc: "a"}.get(type(s), "")
        parts.append(f"{letter}[{inner}]" if letter and inner else letter or inner)
    return " ".join(filter(None, parts))


@becomes("a S", MATRIX, VECTOR)
def maps_through_views(m, v):
    return (m * 2).T[::-1, 1:] + (v + 1)[:19] - (m + 3).reshape(30, 20)[:, :19]


@becomes("S", VECTOR)
def sibling_reductions(x):
    return x.min(), (x * x).sum(), x.argmax()


@becomes("a S", REALS)
def a_result_that_is_also_reduced(x):
    e = np.exp(x)
    return e, e.sum()


@becomes("a S[S a S S]", REALS)
def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


@becomes("a S[S]", MATRIX)
def chained_scans(x):
    path = np.cumsum(x, axis=1)
    return (np.maximum.accumulate(path, axis=1) - path).max(axis=1)


@becomes("a a S[S]", REALS)
def mean_and_variance(x):
    return x.mean(axis=0), x.var(axis=0)


@becomes("a S", VECTOR)
def filter_in_one_pass(x):
    return (x + 1)[x * x > 9]


@becomes("a S[S]", REALS[:, :3].copy())
def coordinates_become_scalars(p):
    apart = p[None] - p[:, None]
    return (apart / np.exp((apart * apart).sum(axis=2))[:, :, None]).sum(axis=1)


@becomes("a S", REALS[:3])
def three_channels_become_scalars(x):
    e = np.exp(x - x.max(axis=0))
    return e / e.sum(axis=0)


@becomes("S a S", VECTOR, refusal="needs the finished reduction")
def a_map_after_a_whole_reduction(x):
    return x - x.max()


@becomes("S a S", REALS[0], refusal="needs the finished reduction")
def a_map_after_arithmetic_on_a_sum(x):
    weight = x * x
    return weight / (weight.sum() + 1)


@becomes("a S a S", REALS[0], refusal="different index spaces")
def a_dear_producer_is_not_repeated(x):
    e = np.exp(x)
    return e[2:] + e[1:-1] + e[:-2]


@becomes("S", VECTOR)
def an_update_in_place(x):
    x *= 2
    x += x * x


@becomes("a S S", VECTOR, refusal="at a different index")
def a_shifted_update_needs_its_temporary(x):
    x[1:] += x[:-1]


@becomes("S", MATRIX)
def rows_that_cannot_overlap(m):
    m[1:] -= m[0]


@becomes("a S a S", VECTOR, refusal="at a different index")
def never_across_a_store(x):
    doubled = x[::-1] * 2
    x[:] = 0
    return doubled + x


@becomes("a S a S", VECTOR, VECTOR)
def an_unused_gather_keeps_its_check(x, keys):
    return x[keys][:10] + 1


@becomes("a S[S S]", REALS)
def rows_share_a_kernel(x):
    return x / x.sum(axis=1, keepdims=True)


@becomes(
    "a a S[S] S", rng.random((2, 40000))[:, ::-1][:, :33000].repeat(3, 0), refusal="too few rows"
)
def huge_rows_do_not(x):
    return x / x.sum(axis=1, keepdims=True)


@becomes("a S", VECTOR)
def an_independent_loop(x):
    y = np.zeros(len(x), np.int64)
    for i in range(len(x)):
        y[i] = x[i] * i
    return y


@becomes("L", VECTOR)
def a_recurrence_stays_a_loop(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


@becomes("S", VECTOR)
def even_elements_from_odd_ones(x):
    for i in range(0, len(x) - 1, 2):
        x[i] = x[i + 1]


@becomes("L", VECTOR)
def a_record_of_a_running_total(x):
    total, best, total_then = x[0], x[0], x[0]
    for i in range(len(x)):
        total += x[i]
        if x[i] > best:
            best, total_then = x[i], total
    return total_then


@becomes("S[S]", REALS)
def scalar_reductions(x):
    total, best, count = 0.0, -1.0, 0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total += x[i, j]
            best = max(best, x[i, j])
            if x[i, j] > 0.5:
                count += 1
    return float(total), float(best), count


@becomes("S[S]", np.where(REALS > 0.9, np.nan, REALS.round(1)))
def the_first_record(x):
    best, row, column = -1, -1, -1
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if x[i, j] > best:
                best, row, column = x[i, j], i, j
    return best, row, column


@becomes("S", VECTOR)
def the_first_low_integer(x):
    low, where = x[0], 0
    for i in range(len(x)):
        if x[i] < low:
            low, where = x[i], i
    return low, where


@becomes("S[L]", REALS)
def what_the_last_point_left(x):
    z = 0.0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            z = x[i, j] + 1 / (i + 1)
            while z < 9:
                z = z * z + 0.5
            x[i, j] = z
    return z


@becomes("S", VECTOR)
def the_last_match(x):
    found = -1
    for i in range(len(x)):
        if x[i] == 3:
            found = i
    return found


@becomes("a S", VECTOR)
def a_histogram_by_hand(keys):
    counts = np.zeros(9, np.int64)
    for i in range(len(keys)):
        counts[keys[i]] += 1
    return counts


@becomes("a S[S]", MATRIX)
def a_product_by_hand(a):
    c = np.zeros((20, 20), np.int64)
    for i in range(20):
        for j in range(20):
            for k in range(30):
                c[i, j] += a[i, k] * a[j, k]
    return c


@becomes("L[S[S]]", REALS[:, :20] + 20 * np.eye(20))
def elimination(a):
    for k in range(len(a) - 1):
        for i in range(k + 1, len(a)):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= factor * a[k, j]


@becomes("a S L[S] S", REALS)
def a_stencil_swaps_buffers(u):
    for _ in range(5):
        u[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:]


@becomes("a a S L[S]", REALS, REALS + 1)
def coupled_stencils_share_a_kernel(u, v):
    for _ in range(4):
        both = u[1:-1] * v[1:-1]
        u[1:-1] += u[2:] + u[:-2] - both
        v[1:-1] += v[2:] + v[:-2] + both


@becomes("a S[S]", rng.integers(1, 9, (40, 60)), threads=2)
def a_roll_has_its_borders_split_off(m):
    around = np.roll(m, 1, axis=1) + np.roll(m, -1, axis=1)
    return around, around.sum()


@becomes("a S[L]", REALS)
def an_ensemble_runs_its_own_loops(x):
    for _ in range(9):
        x = 3.5 * x * (1 - x)
    return x


@becomes("S[L]", rng.integers(1, 9, (6, 40)))
def columns_on_a_gpu(m):
    for t in range(1, len(m)):
        m[t] += m[t - 1]


@becomes("L[S]", rng.integers(1, 9, (6, 40)), threads=2)
def rows_on_a_cpu(m):
    for t in range(1, len(m)):
        m[t] += m[t - 1]


@pytest.mark.parametrize(("function", "arguments", "structure", "refusal", "threads"), EXAMPLES)
def test_structure(function, arguments, structure, refusal, threads):
    program, _ = program_of(function, *copy.deepcopy(arguments))
    result = optimise(program, verify=True, threads=threads)
    assert structure_of(result.program.body) == structure, ir.show(result.program)
    if refusal:
        assert any(refusal in d.reason and not d.fused for d in result.decisions), result.decisions


@pytest.mark.parametrize(("function", "arguments", "structure", "refusal", "threads"), EXAMPLES)
def test_meaning(function, arguments, structure, refusal, threads, target):
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    got = ark.jit(function, target=target, strict=True)(*ours)
    assert_same((got, ours), (function(*theirs), theirs))


def test_without_fusion_each_operation_is_a_kernel():
    program, _ = program_of(softmax, REALS)
    assert structure_of(optimise(program, fuse=False).program.body).count("a") == 5


def test_a_chain_of_reuses_stays_linear():
    def chain(x):
        for _ in (0,) * 60:
            x = x * x + x
        return x

    program = optimise(program_of(chain, REALS)[0]).program
    assert structure_of(program.body) == "a S"
    assert sum(isinstance(s, ir.Op) for s in ir.walk(program)) == 120


def test_bounds_checks_leave_the_loop_so_no_snapshot_is_needed():
    def prefix(x, n):
        for i in range(1, n):
            x[i] += x[i - 1]

    program, _ = program_of(prefix, VECTOR.copy(), 30)
    assert ir.params_at_risk(program)
    assert not ir.params_at_risk(optimise(program).program)
