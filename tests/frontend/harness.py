"""Runs code through the partial evaluator and the IR's interpreter, and beside that in Python."""

import ast
import copy
import enum
import functools
import itertools
import linecache
import math
import textwrap
import types

import numpy as np

from arrkernel import ir
from arrkernel.frontend.interface import MISS, History, Region
from arrkernel.frontend.specialise import specialise_call, specialise_region

_serials = itertools.count()


def register(source):
    """Give text a file name, as a notebook does."""
    file = f"<test {next(_serials)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    return file


def execute(source, namespace):
    source = textwrap.dedent(source)
    with np.errstate(all="ignore"):
        exec(compile(source, register(source), "exec"), namespace)
    return namespace


def namespace_of(setup=""):
    start = {"__name__": "__main__", "np": np, "math": math, "rng": np.random.default_rng(0)}
    return execute(setup, start)


class Compiled:
    """The least that a runtime does: try each entry, else specialise, and learn from guesses."""

    def __init__(self, specialise):
        self.specialise = specialise
        self.history = History()
        self.entries = []
        self.programs = []

    def __call__(self, *arguments):
        for entry in self.entries[::-1]:
            if (result := self._attempt(entry, arguments)) is not MISS:
                return result
        while True:
            made = self.specialise(*arguments, self.history)
            ir.check_program(made.program)
            self.programs.append(made.program)
            self.entries.append(made.link(functools.partial(_run, made.program)))
            guesses = len(self.history.wrong_guesses)
            if (result := self._attempt(self.entries[-1], arguments)) is not MISS:
                return result
            assert len(self.history.wrong_guesses) > guesses, f"guards fail at once\n{made.source}"

    def _attempt(self, entry, arguments):
        try:
            return entry(*arguments)
        except ir.CheckFailed as failure:
            if failure.check.guess is None:
                raise
            self.history.wrong_guesses.add(failure.check.guess)
            self.entries.remove(entry)
            return MISS


def _run(program, *arguments):
    arrays = [x for x in arguments if isinstance(x, np.ndarray) and x.flags.writeable]
    saved = [x.copy() for x in arrays]
    try:
        return ir.interpret(program, *arguments)
    except ir.CheckFailed:
        for array, old in zip(arrays, saved):
            array[...] = old
        raise


def region_of(source, **options):
    source = textwrap.dedent(source)
    return Region(ast.parse(source).body, register(source), source.splitlines(), **options)


def compile_cell(source, **options):
    region = region_of(source, **options)
    return Compiled(lambda namespace, history: specialise_region(region, namespace, (), history))


def compile_function(function):
    compiled = Compiled(specialise_call)

    def call(*args, **kwargs):
        return compiled(function, args, kwargs)

    call.programs = compiled.programs
    return call


def assert_alike(got, want, where="the result"):
    assert repr(type(got)) == repr(type(want)) or callable(want), (
        f"{where}: {type(got)}, not {type(want)}"
    )
    if isinstance(want, (tuple, list)):
        assert len(got) == len(want), where
        for number, pair in enumerate(zip(got, want)):
            assert_alike(*pair, f"{where}[{number}]")
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want.keys() - {"__builtins__"}:
            assert_alike(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, (np.ndarray, np.generic, float, complex)):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        if want.dtype.kind in "fc":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            slack = scale * (1e-4 if want.real.dtype.itemsize == 4 else 1e-9)
            np.testing.assert_allclose(got, want, rtol=0, atol=slack, err_msg=where)
        else:
            np.testing.assert_array_equal(got, want, err_msg=where)
    elif isinstance(want, (int, str, range, slice, type(None), np.dtype)):
        assert got == want, f"{where}: {got!r}, not {want!r}"
    elif not callable(want) and not isinstance(want, (types.ModuleType, enum.Enum)):
        assert_alike(getattr(got, "__dict__", None), getattr(want, "__dict__", None), where)


def _relations(namespace):
    """Which arrays are one object, and which share memory."""
    arrays = {name: x for name, x in namespace.items() if isinstance(x, np.ndarray) and x.size}
    return {
        (first, second): (x is y, np.shares_memory(x, y))
        for (first, x), (second, y) in itertools.combinations(sorted(arrays.items()), 2)
    }


def check_cell(setup, source, *changes):
    """The cell compiles whole and does what Python does; and again after each change."""
    ours, theirs = namespace_of(setup), namespace_of(setup)
    cell = compile_cell(source)
    for change in ("", *changes):
        execute(change, ours)
        execute(change, theirs)
        execute(source, theirs)
        assert cell(ours) == ()
        assert_alike(ours, theirs, "globals")
        assert _relations(ours) == _relations(theirs)
    return cell


def check_call(function, *calls):
    """Each tuple of arguments gives Python's result, and Python's effects on the arguments."""
    compiled = compile_function(function)
    for args in calls:
        theirs = copy.deepcopy(args)
        assert_alike(compiled(*args), function(*theirs))
        assert_alike(args, theirs, "arguments")
    return compiled


def statements(program, kind):
    return [statement for statement in ir.walk(program) if isinstance(statement, kind)]
