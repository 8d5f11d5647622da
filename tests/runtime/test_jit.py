"""Jitted functions and the combinators, outside any cell."""

import concurrent.futures
import functools
import inspect
import pickle
import traceback

import numpy as np
import pytest

import arrkernel as ark
from arrkernel import ir
from arrkernel.runtime.testing import interpreted, program_of

X = np.linspace(0, 1, 500)


@ark.jit(target="cpu")
def scaled(x, gain: float = 2.0, *, offset=0.0):
    """Scale and shift."""
    return x * gain + offset


def plain(x):
    return np.sqrt(x).sum()


class Model:
    def __init__(self, weight):
        self.weight = weight

    @ark.jit
    def predict(self, x):
        return x * self.weight

    @ark.jit
    @classmethod
    def halved(cls, x):
        return x / 2


def test_a_call_and_its_report(target):
    function = ark.jit(plain, target, strict=True)
    for _ in range(3):
        assert function(X) == pytest.approx(plain(X))
        report = ark.last_run()
        assert [launch.target for launch in report.launches] == [report.target] == [target]
        assert "sqrt" in report.stages["front end"]
    assert (report.compiled, report.fallbacks) == (False, [])


def test_it_looks_like_its_function():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scale and shift.")
    assert str(inspect.signature(scaled)) == "(x, gain: float = 2.0, *, offset=0.0)"
    np.testing.assert_array_equal(scaled(offset=1, x=X), X * 2 + 1)
    with pytest.raises(TypeError, match=r"scaled\(\) missing 1 required positional argument: 'x'"):
        scaled()


def test_methods():
    for weight in (2.0, 3.0):
        np.testing.assert_array_equal(Model(weight).predict(X), X * weight)
        assert ark.last_run().launches
    np.testing.assert_array_equal(Model.halved(X), X / 2)
    assert list(inspect.signature(Model(1).predict).parameters) == ["x"]


def test_other_callables():
    assert ark.jit(np.sum, "cpu", strict=True)(X) == pytest.approx(250)
    assert ark.jit(functools.partial(plain, X), "cpu")() == pytest.approx(plain(X))
    assert ark.jit(lambda x: scaled(x).max(), "cpu", strict=True)(X) == 2
    assert len(ark.last_run().launches) == 1


def test_bad_arguments_of_jit():
    with pytest.raises(ark.TargetError, match="unknown target 'gpu'"):
        ark.jit(plain, target="gpu")
    with pytest.raises(TypeError, match=r"did you mean jit\(target='cpu'\)"):
        ark.jit("cpu")


def test_pickling():
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    copy = pickle.loads(pickle.dumps(ark.jit(plain, "cpu", strict=True)))
    assert copy(X) == pytest.approx(plain(X))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(Model(3).predict))(X), X * 3)


def test_a_closure_pickles_with_its_source_and_compiles_once():
    gain = 3.0

    @ark.jit(target="cpu", strict=True)
    def power(x, n):
        return x if n is None else power(x, None) * gain

    pickled = pickle.dumps(power)
    for _ in range(2):
        np.testing.assert_array_equal(pickle.loads(pickled)(X, 1), X * 3)
    assert ark.last_run().compile_seconds == 0


def test_a_function_that_is_partly_python(capsys):
    def report(x):
        y = np.sort(x * -2)
        print(y.min())
        return y + 1

    np.testing.assert_array_equal(ark.jit(report, "cpu")(X), np.sort(X * -2) + 1)
    assert capsys.readouterr().out == "-2.0\n"
    assert [each.line for each in ark.last_run().fallbacks] == [report.__code__.co_firstlineno + 1]
    assert len(ark.last_run().launches) == 3
    with pytest.raises(ark.CompileError, match=r"y = np.sort\(x \* -2\)"):
        ark.jit(report, "cpu", strict=True)(X)


def test_a_failure_of_cached_code_is_replayed(target):
    @ark.jit(target=target, strict=True)
    def bump_and_pick(x, keys):
        x += 1
        return x[keys]

    x = np.zeros(10)
    for _ in range(2):
        bump_and_pick(x, np.array([1, 2]))
    with pytest.raises(IndexError) as caught:
        bump_and_pick(x, np.array([1, 20]))
    assert x.tolist() == [3] * 10
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert [frame.line for frame in frames[1:]] == ["return x[keys]"]


def test_a_generator_runs_as_python():
    def doubles(x):
        yield x * 2

    np.testing.assert_array_equal(next(ark.jit(doubles, "cpu")(X)), X * 2)
    assert len(ark.last_run().fallbacks) == 1


def test_errstate_raise_is_honoured_by_cached_code():
    function = ark.jit(lambda x: 1 / x, "cpu")
    for _ in range(2):
        assert np.isinf(function(X)[0])
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        function(X)


def test_a_fresh_lambda_finds_its_code(target, monkeypatch):
    monkeypatch.setenv("ARRKERNEL_TARGET", target)
    for gain in (1.0, 2.0, 3.0):
        y = ark.map(lambda v: v * gain if v > 0.5 else 0.0, X)  # noqa: B023
        np.testing.assert_array_equal(y, np.where(X > 0.5, X * gain, 0))
        assert [launch.target for launch in ark.last_run().launches] == [target]
        assert gain == 1 or ark.last_run().compile_seconds == 0


def test_a_combinator_that_cannot_compile_runs_as_python():
    rows = X.reshape(5, -1)
    np.testing.assert_array_equal(ark.map(lambda row: np.median(row), rows), np.median(rows, 1))
    assert "median" in ark.last_run().fallbacks[0].reason


def test_memmap_inputs_compile(tmp_path):
    stored = np.memmap(tmp_path / "x", np.float64, "w+", shape=X.shape)
    stored[:] = X
    assert ark.jit(plain, "cpu", strict=True)(stored) == pytest.approx(plain(X))


def test_threads_share_a_function(target):
    def noisy(x, log):
        y = x * 2
        log.append(str(len(y)))
        return (y + 1).sum()

    whole, partly = ark.jit(lambda x: (x * 2 + 1).sum(), target), ark.jit(noisy, target)

    def work(size):
        x = np.ones(size, np.float32 if size % 2 else np.int64)
        return [whole(x), partly(x, [])] == [3 * size] * 2

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(100, 160)))


def test_the_ways_in_for_tests():
    program, arguments = program_of(plain, X)
    assert ir.interpret(program, *arguments) == pytest.approx((plain(X),))
    assert interpreted(plain)(X) == pytest.approx(plain(X))
    assert ark.last_run().launches[0].target == "interpreter"


def test_annotations_are_the_functions_own():
    def scale(x: np.ndarray, by: float = 2) -> np.ndarray:
        return x * by

    assert ark.jit(scale).__annotations__ == scale.__annotations__
