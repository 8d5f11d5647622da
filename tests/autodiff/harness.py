"""Ways to run a derivative, and finite differences to compare it with."""

import types

import numpy as np

import arrkernel as ark
from arrkernel import ir
from arrkernel.frontend.interface import History
from arrkernel.frontend.specialise import specialise_call
from arrkernel.library import combinators
from arrkernel.optimise import optimise
from arrkernel.runtime.testing import program_of


def unoptimised(function):
    """A function that runs the differentiated IR as it is, on the interpreter."""

    def call(*args):
        history = History()
        while True:
            found = specialise_call(function, args, {}, history)
            ir.check_program(found.program)
            entry = found.link(lambda *xs, program=found.program: ir.interpret(program, *xs))
            try:
                return entry(function, args, {})
            except ir.CheckFailed as failure:
                if failure.check.guess is None:
                    raise
                history.wrong_guesses.add(failure.check.guess)

    return call


def optimised_ir(function, *args):
    return optimise(program_of(function, *args)[0], threads=2).program


def statements(program, kind):
    return [s for s in ir.walk(program) if isinstance(s, kind)]


def plain(function):
    """The function with the combinators in plain Python, and working on copies."""
    scope = function.__globals__ | {"ark": combinators}
    copy = types.FunctionType(function.__code__, scope, closure=function.__closure__)

    def call(*args):
        with np.errstate(all="ignore"):
            return copy(*(np.array(x)[()] for x in args))

    return call


def difference(function, xs, directions, step=1e-6):
    ahead, behind = ([x + h * d for x, d in zip(xs, directions)] for h in (step, -step))
    return (function(*ahead) - function(*behind)) / (2 * step)


def along(gradients, directions):
    total = 0.0
    for gradient, direction in zip(gradients, directions):
        total += np.sum(gradient * direction)
    return total


def both_modes(f, argnums, xs, directions):
    value, gradients = ark.value_and_grad(f, argnums)(*xs)
    return (value, along(gradients, directions)), ark.jvp(f, xs, directions)


def assert_both_modes_right(run, f, xs, directions):
    before = [np.copy(x) for x in xs]
    reverse, forward = run(both_modes)(f, tuple(range(len(xs))), tuple(xs), tuple(directions))
    np.testing.assert_allclose(reverse, forward, rtol=1e-9, atol=1e-11)
    wanted = plain(f)(*xs), difference(plain(f), xs, directions)
    np.testing.assert_allclose(reverse, wanted, rtol=1e-5, atol=1e-7)
    np.testing.assert_equal(list(xs), before)
