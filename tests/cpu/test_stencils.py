"""Stencils run by stripes, and tables run as wavefronts, give exactly what plain loops give."""

import numpy as np
import pytest

from arrkernel import ir
from arrkernel.cpu import compile_program
from arrkernel.cpu.planner import Planner
from arrkernel.cpu.reshaping import Reshaper
from arrkernel.cpu.tuning import Tuning
from tests.cpu.kernels import UINT32

ROWS = ir.Var("rows", ir.INT64, (5, 1000), 200)
TRIPS = ir.Var("trips", ir.INT64, (0, 100), 20)
TUNING = Tuning(threads=3, thread_cycles=4, hot_cycles=0, stripe_bytes=1200)


def update(b, target, sources, shifts, time):
    """Unequal weights, which wrap, so that reading any row at the wrong time shows."""
    low, high = min(0, *shifts), max(0, *shifts)
    with b.sweep([ROWS - (high - low), 3]) as s:
        i, j = s.indices
        value = ir.Term(b, b.cast(time, UINT32))
        for source, shift in zip(sources, shifts):
            value = value * 31 + b.load(source, [i - low + shift, j])
        b.store(target, [i - low, j], value.atom)


def swapped(b, u, v, w):
    def step(t, now, following):
        update(b, following, [now, now, w], [-1, 1, 0], t)
        return following, now

    return b.loop(TRIPS, [u, v], step)


def rotated(b, u, v, w):
    def step(t, before, now, following):
        update(b, following, [now, now, before], [-2, 1, -1], t)
        return now, following, before

    return b.loop(TRIPS, [u, v, w], step)


def staggered(b, u, v, w):
    def step(t):
        update(b, u, [u, v, v], [0, 0, 1], t)
        update(b, v, [v, u, u], [0, -1, 0], t)

    return b.loop(TRIPS, [], step)


def with_a_fixed_row(b, u, v, w):
    def step(t):
        update(b, u, [v, v], [0, 1], t)
        with b.sweep([ROWS, 3]) as s:
            b.store(v, s.indices, b.load(u, [2, s.indices[1]]))

    return b.loop(TRIPS, [], step)


@pytest.mark.parametrize("build", [swapped, rotated, staggered, with_a_fixed_row])
def test_stripes_agree_with_the_plain_loop(build):
    b, arrays = ir.Builder(), [ir.Array(name, UINT32, [ROWS, 3]) for name in "uvw"]
    results = build(b, *arrays)
    program = ir.Program("stencil", (ROWS, TRIPS, *arrays), b.finish(results))
    is_tiled = bool(Reshaper(Planner(program, TUNING)).loop(program.body.body[-1], 1, True))
    assert is_tiled == (build is not with_a_fixed_row)
    tiled = compile_program(program, TUNING).run
    plain = compile_program(program, Tuning(threads=1, lanes="none", hot_cycles=2**60)).run
    for rows in (5, 32, 33, 50, 67, 200):
        for trips in (0, 1, 5, 6, 16, 17, 49):
            start = np.random.default_rng(0).integers(0, 2**32, (3, rows, 3), np.uint32)
            got, want = start.copy(), start.copy()
            np.testing.assert_equal(tiled(rows, trips, *got), plain(rows, trips, *want))
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("neighbours", "is_skewed"),
    [
        ([(-1, 0), (-1, -1)], True),
        ([(-1, 1), (1, -1), (0, 1), (-2, 1)], True),
        ([(-1, 9)], False),
    ],
)
def test_wavefronts_agree_with_the_plain_loop(neighbours, is_skewed):
    columns = ir.Var("columns", ir.INT64, (8, 1000), 100)
    b, table = ir.Builder(), ir.Array("table", UINT32, [TRIPS + 3, columns + 10])

    def row(i):
        def cell(j, left):
            value = ir.Term(b, left)
            for down, across in neighbours:
                value = value * 31 + b.load(table, [i + 2 + down, j + 1 + across])
            b.store(table, [i + 2, j + 1], value.atom)
            return [value.atom]

        b.loop(columns, [b.load(table, [i + 1, 1])], cell)

    b.loop(TRIPS, [], row)
    program = ir.Program("table", (TRIPS, columns, table), b.finish())
    assert (
        bool(Reshaper(Planner(program, TUNING)).loop(program.body.body[-1], 1, True)) == is_skewed
    )
    run = compile_program(program, TUNING).run
    for sizes in [(0, 8), (1, 8), (3, 8), (5, 9), (7, 40)]:
        got = np.random.default_rng(0).integers(0, 2**32, np.add(sizes, (3, 10)), np.uint32)
        want = got.copy()
        run(*sizes, got)
        ir.interpret(program, *sizes, want)
        np.testing.assert_array_equal(got, want)
