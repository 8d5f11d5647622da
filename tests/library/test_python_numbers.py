"""Python's numbers: the exact result, or else a failed check so that Python can take over."""

import itertools
import math
import operator

import pytest

from arrkernel import ir
from arrkernel.frontend.interface import Unsupported
from tests.frontend.harness import compile_function

INTS = [0, 1, -1, 2, -7, 63, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.1, -2.5, 3.0, 2.0**53, 2.0**63, 1e308, math.inf, math.nan]
NUMBERS = [True, *INTS, *FLOATS]
BINARY = "add sub mul truediv floordiv mod pow lshift rshift and_ xor lt ge eq ne"


def is_modest(value):
    return isinstance(value, (int, float)) and abs(value) < 2**31


def assert_like_python(function, compiled, *arguments):
    try:
        want = function(*arguments)
    except (ArithmeticError, ValueError, TypeError):
        with pytest.raises((ir.CheckFailed, Unsupported)):
            compiled(*arguments)
        return
    try:
        got = compiled(*arguments)
    except ir.CheckFailed:
        assert not all(map(is_modest, (want, *arguments))), f"{arguments} need no replay"
        return
    assert type(got) is type(want), arguments
    is_inexact = function is operator.pow or getattr(function, "__module__", "") == "math"
    assert repr(got) == repr(want) or (is_inexact and math.isclose(got, want)), arguments


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_operators(name):
    function = getattr(operator, name)
    compiled = compile_function(function)
    for left, right in itertools.product(NUMBERS, repeat=2):
        if name not in ("pow", "lshift") or not isinstance(right, int) or right < 100:
            assert_like_python(function, compiled, left, right)


@pytest.mark.parametrize("function", [min, max, divmod, math.fmod, math.pow, math.atan2])
def test_binary_functions(function):
    compiled = compile_function(function)
    for pair in itertools.product([0, -7, 2, *FLOATS], repeat=2):
        assert_like_python(function, compiled, *pair)


@pytest.mark.parametrize(
    "function",
    [
        *(operator.neg, operator.invert, operator.not_, abs, int, float, round),
        *(math.floor, math.ceil, math.sqrt, math.exp, math.log, math.log1p, math.sin, math.acos),
        *(math.acosh, math.atanh, math.cosh, math.gamma, math.lgamma, math.isqrt),
    ],
)
def test_unary_functions(function):
    compiled = compile_function(function)
    for value in NUMBERS:
        assert_like_python(function, compiled, value)


def test_round_settles_ties_by_the_exact_value():
    compiled = compile_function(lambda x: round(x, 2))
    for thousandths in range(-995, 3000, 10):
        assert compiled(thousandths / 1000) == round(thousandths / 1000, 2)
