"""The public functions: JAX's conventions, composition, and bad input."""

import collections
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import arrkernel as ark
from arrkernel.runtime.testing import run_cell

X = np.array([0.5, -1.0, 2.0])
Layer = collections.namedtuple("Layer", "w b")


def cubes(x, scale=1.0):
    return scale * (x**3).sum()


def test_argnums_and_keywords():
    assert_allclose(ark.grad(cubes)(X, scale=2), 6 * X**2)
    assert ark.grad(cubes, argnums=-1)(X, 2.0) == (X**3).sum()
    value, (by_scale, by_x) = ark.value_and_grad(cubes, argnums=(1, 0))(X, 2.0)
    assert (value, by_scale, by_x.tolist()) == (cubes(X, 2), cubes(X), [1.5, 6, 24])


@pytest.mark.parametrize(
    "x", [2.0, np.float32(2), np.array(2.0), np.full((2, 0), 2.0), np.full((2, 6), 2, "f4").T[::-2]]
)
def test_a_gradient_has_the_type_of_its_argument(x):
    gradient = ark.grad(lambda x: np.sum(x * x * np.float64(1)))(x)
    assert (gradient.dtype, gradient.shape) == (np.asarray(x).dtype, np.shape(x))
    assert isinstance(gradient, np.ndarray) == isinstance(x, np.ndarray)
    assert_allclose(gradient, 2 * x)


def test_nested_containers():
    def loss(p):
        return sum([(layer.w * layer.b).sum() for layer in p["layers"]]) * p["gain"]

    found = ark.grad(loss)({"layers": [Layer(X, 2.0), Layer(2 * X, 1.0)], "gain": 3.0, "no": None})
    wanted = {"layers": [Layer(6 + 0 * X, 4.5), Layer(3 + 0 * X, 9.0)], "gain": 6.0, "no": None}
    np.testing.assert_equal(found, wanted)
    assert type(found["layers"][0]) is Layer


def test_aux():
    f = lambda x: (cubes(x), {"signs": x > 0, "count": 3})
    (value, aux), gradient = ark.value_and_grad(f, has_aux=True)(X)
    np.testing.assert_equal((value, aux, gradient), (cubes(X), f(X)[1], 3 * X**2))
    np.testing.assert_equal(ark.grad(f, has_aux=True)(X), (gradient, aux))
    np.testing.assert_equal(ark.jvp(f, (X,), (X,), has_aux=True), (value, 3 * value, aux))
    np.testing.assert_equal(ark.vjp(f, X, has_aux=True)[2], aux)


def test_only_the_argument_varies_though_the_function_also_reaches_it():
    assert_allclose(ark.grad(lambda x: (x * X).sum())(X), X)
    assert_allclose(ark.grad(lambda a, b: (a * b * b).sum())(X, X), X * X)
    assert ark.grad(lambda x: x * ark.grad(lambda y: x + y)(x))(1.0) == 1


def test_writes_to_the_argument_stay_inside_and_others_happen_once():
    x, scratch = X.copy(), np.ones(3)

    def f(x, scratch):
        x *= x
        scratch *= x
        return (scratch * scratch).sum()

    assert_allclose(ark.grad(f)(x, scratch), 4 * X**3)
    np.testing.assert_equal((x, scratch), (X, X * X))


def test_arguments_that_overlap_and_are_written():
    def f(x, scratch, tail):
        scratch[:] = x * x
        return tail.sum()

    scratch = np.zeros(3)
    with pytest.raises(ark.CompileError, match="share memory"):
        ark.grad(f)(X, scratch, scratch[1:])


def test_jvp_of_several_results():
    values, tangents = ark.jvp(lambda x, a: (x * a, [np.sin(a)]), (X, 2.0), (np.ones(3), 0.5))
    assert_allclose(tangents[0], 2 + X / 2)
    assert (values[1], tangents[1]) == ([np.sin(2.0)], [pytest.approx(np.cos(2.0) / 2)])


def test_a_pullback_outlives_what_it_read():
    x, matrix = X.copy(), np.arange(6.0).reshape(2, 3)
    wanted = 2 * X * matrix
    value, pullback = ark.vjp(lambda x: matrix @ (x * x), x)
    assert_allclose(value, matrix @ (X * X))
    x[:] = matrix[:] = 0
    assert_allclose([pullback(unit)[0] for unit in np.eye(2)], wanted)


def test_pullbacks_of_changing_sizes():
    f = lambda x, a: (x[1:] * a, x.sum())
    pullbacks = {n: ark.vjp(f, np.ones(n), 2.0)[1] for n in (3, 4, 5)}
    for n, pullback in pullbacks.items():
        by_x, by_a = pullback((np.ones(n - 1), 1.0))
        assert (by_x.tolist(), by_a) == ([1] + [3] * (n - 1), n - 1)


COMPOSED = {
    "per_example": ("y = ark.map(lambda row: ark.grad(loss)(w, row), data)", "slopes"),
    "per_example_of_a_row": (
        "y = ark.map(ark.grad(lambda row: loss(w, row)), data)",
        "np.outer(pull, w)",
    ),
    "hessian": (
        "y = ark.map(lambda v: ark.jvp(ark.grad(loss), (w, data), (v, 0 * data))[1], np.eye(3))",
        "hessian",
    ),
    "jacobian": (
        "_, back = ark.vjp(lambda w: np.sin(data @ w), w)\n"
        "y = ark.map(lambda v: back(v)[0], np.eye(5))",
        "slopes",
    ),
    "named": (
        "g = ark.grad(loss)\ny = g(w, data) + g(w, data[:2])",
        "slopes.sum(0) + slopes[:2].sum(0)",
    ),
    "descent": (
        "y = w.copy()\nfor _ in range(9):\n    y -= 0.1 * ark.grad(loss)(y, data)",
        "descended",
    ),
    "third": (
        "y = ark.grad(ark.grad(ark.grad(lambda a: loss(w * a, data))))(1.0)",
        "-(pull * (data @ w) ** 3).sum()",
    ),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_composition_in_a_cell(name, target):
    data = np.random.default_rng(0).standard_normal((5, 3))
    pull, descended = np.cos(data @ X), X.copy()
    for _ in range(9):
        descended -= 0.1 * np.cos(data @ descended) @ data
    scope = {"np": np, "ark": ark, "data": data, "w": X, "pull": pull, "descended": descended}
    scope |= {"slopes": pull[:, None] * data, "hessian": -data.T * np.sin(data @ X) @ data}
    scope["loss"] = lambda w, x: np.sin(x @ w).sum()
    source, wanted = COMPOSED[name]
    run_cell(source, scope, target=target, strict=True)
    assert_allclose(scope["y"], eval(wanted, scope))


def test_the_report_shows_adjoints_by_name():
    def loss(weights):
        hidden = np.tanh(weights)
        return (hidden * hidden).sum()

    ark.grad(loss)(X)
    assert {"d_weights", "d_hidden"} <= set(
        re.findall(r"\w+", ark.last_run().stages["differentiate"])
    )


def opaque(x):
    return np.linalg.eigvalsh(np.outer(x, x))[-1]


BAD = [
    ("ark.grad(np.sin)(x)", r"one float, not an array of shape \(3,\)"),
    ("ark.grad(lambda x: (x.sum(), 1))(x)", "not a tuple; .* has_aux=True"),
    ("ark.grad(lambda x: None)(x)", "not None"),
    ("ark.grad(lambda x: (x > 0).sum())(x)", "a real float, not int64"),
    ("ark.grad(lambda x: (x * 1j).sum())(x)", "a real float, not complex128"),
    ("ark.grad(f)(np.arange(3))", "argument 0 has dtype int64.*convert it to float"),
    ("ark.grad(f, 1)(x, 2)", "argument 1 has dtype int64"),
    ("ark.grad(f)(x * 1j)", "complex128.*real and imaginary parts"),
    ("ark.grad(f)('x')", "argument 0 is or holds a str"),
    ("ark.grad(f, 1)(x)", "argnums=1, but .* 1 positional argument"),
    ("ark.grad(f, (0, 0))(x)", "names an argument twice"),
    ("ark.grad(f, 'x')(x)", "argnums must be an integer or a tuple of them, not 'x'"),
    ("ark.grad(f, has_aux=True)(x)", r"must return a pair \(value, aux\)"),
    ("ark.jvp(f, x, x)", r"jvp\(f, \(x,\), \(dx,\)\)"),
    ("ark.jvp(f, (x,), (x[1:],))", r"shape of the value that it belongs to, \(3,\), not \(2,\)"),
    ("ark.jvp(f, (x, 1.0), (x,))", "2 arrays or numbers need a tangent, but 1 came"),
    ("ark.vjp(np.sin, x)[1](1.0)", r"a cotangent must have the shape"),
]


@pytest.mark.parametrize(("code", "message"), BAD)
def test_bad_input(code, message):
    scope = {"np": np, "ark": ark, "f": cubes, "x": X}
    with pytest.raises(TypeError, match=message) as caught:
        run_cell(f"before = 1\ny = {code}", scope)
    assert isinstance(caught.value, ark.CompileError)
    assert (scope["before"], "y" in scope) == (1, False)
    assert 2 in [entry.lineno + 1 for entry in caught.traceback if "cell" in str(entry.path)]


@pytest.mark.parametrize("call", [ark.grad(opaque), ark.jit(ark.grad(opaque))])
def test_an_opaque_call_is_named_with_its_line(call):
    with pytest.raises(ark.CompileError, match=r"(?s)eigvalsh.*line \d+: return np.linalg"):
        call(X)


def test_a_failed_check_raises_what_the_function_would(target):
    gradient = ark.jit(ark.grad(lambda x, keys: x[keys].sum()), target)
    assert gradient(X, np.array([0, -1])).tolist() == [1, 0, 1]
    with pytest.raises(IndexError, match="index 7 is out of bounds for axis 0 with size 3"):
        gradient(X, np.array([0, 7]))


def test_a_failed_check_that_python_would_pass_is_an_error_too():
    def f(x, n):
        for _ in range(n):
            n *= n
        return x * (n % 7)

    with pytest.raises(ark.CompileError, match="cannot differentiate"):
        ark.grad(f)(1.0, 9)
