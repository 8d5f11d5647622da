"""The printer, the checker, the interpreter and the alias analysis, on programs built by hand."""

from dataclasses import replace

import numpy as np
import pytest

from arrkernel import ir


def running_maximum_of_sums():
    b, x = ir.Builder(), ir.Array("x", ir.FLOAT32, [2, 3])
    y = b.alloc(ir.FLOAT32, [2], name="y")
    with b.sweep([2]) as rows:
        with b.sweep([3]) as columns:
            element = ir.Term(b, b.load(x, rows.indices + columns.indices))
            sums = b.scan(ir.primitive("add", ir.FLOAT32), [(element * 2).atom])
            (top,) = columns.fold(ir.primitive("max", ir.FLOAT32), sums)
        b.store(y, rows.indices, top)
    return ir.Program("peak", (x,), b.finish([y]))


def test_the_printer_writes_single_uses_into_place():
    assert ir.show(running_maximum_of_sums()).splitlines() == [
        "def peak(x: f32[2, 3]):",
        "    y = alloc f32[2]",
        "    sweep i < 2:",
        "        sweep j < 3:",
        "            t_1 = scan add(x[i, j] * 2.0)",
        "            t_2 = fold max(t_1)",
        "        y[i] = t_2",
        "    return y",
    ]


def test_the_interpreter_restarts_a_scan_for_each_row():
    x = np.array([[1, 2, -9], [-1, 4, 1]], np.float32)
    (y,) = ir.interpret(running_maximum_of_sums(), x)
    assert y.tolist() == [6, 8]


def test_an_operator_without_a_neutral_gains_a_flag():
    b, x = ir.Builder(), ir.Array("x", ir.INT64, [3])
    first = b.operator([ir.INT64], lambda left, right: left, None)
    with b.sweep([3]) as sweep:
        results = sweep.fold(first, [b.load(x, sweep.indices), ir.TRUE])
    assert ir.interpret(ir.Program("f", (x,), b.finish(results)), np.array([7, 8, 9])) == (7, True)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda body: body[::-1], "not in scope"),
        (lambda body: body + body, "bound twice"),
        (lambda body: (body[0], ir.Store(body[0].array, (ir.ZERO,), ir.ONE)), "does not hold"),
        (lambda body: (body[0], ir.Store(body[0].array, (), ir.ONE)), "another rank"),
    ],
)
def test_the_checker_names_the_fault(spoil, fault):
    program = running_maximum_of_sums()
    ir.check_program(program)
    with pytest.raises(ir.MalformedIR, match=fault):
        ir.check_program(replace(program, body=ir.Block(spoil(program.body.body))))


def test_swapped_buffers_differ_but_a_duplicated_one_does_not():
    u, v = (ir.Array(name, ir.FLOAT64, [4]) for name in "uv")
    for step, overlap in [(lambda _, a, c: (c, a), False), (lambda _, a, c: (a, a), True)]:
        b = ir.Builder()
        b.loop(5, [u, v], step)
        program = ir.Program("f", (u, v), b.finish())
        carried = program.body.body[0].carried
        assert ir.Aliases(program).overlap(*carried) == overlap
        assert ir.Aliases(program).overlap(carried[1], u)


def test_only_writes_before_a_check_need_a_snapshot():
    b, ok = ir.Builder(), ir.Var("ok", ir.BOOL)
    early, late = (ir.Array(name, ir.INT64, [1]) for name in ("early", "late"))
    b.store(early, [0], ir.ONE)
    b.check(ok, "must hold")
    b.store(late, [0], ir.ONE)
    program = ir.Program("f", (ok, early, late), b.finish())
    assert ir.written_params(program) == {early, late}
    assert ir.params_at_risk(program) == {early}
    with pytest.raises(ir.CheckFailed, match="must hold"):
        ir.interpret(program, False, np.zeros(1, int), np.zeros(1, int))
