"""The combinators as users call them: their errors, and functions that write."""

import numpy as np
import pytest

import arrkernel as ark

X = np.arange(6.0)
KEYS = np.array([0, 1, 0, 2, 1, 0])


def add(left, right):
    return left + right


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ark.map(add, X, X[1:]), ValueError, r"one length, but got lengths \[5, 6\]"),
        (lambda: ark.map(lambda k: X[:k], KEYS), ValueError, "rows of differing shapes"),
        (lambda: ark.map(lambda v: None, X), TypeError, "returned None"),
        (lambda: ark.map(lambda v: (v, v) if v else v, X), ValueError, "same number of values"),
        (lambda: ark.reduce(add, X[:0]), ValueError, "needs an `initial` value"),
        (lambda: ark.reduce(add, (X, X[1:])), ValueError, "arrays of one shape"),
        (lambda: ark.reduce(add, X, axis=1), np.exceptions.AxisError, "out of bounds"),
        (lambda: ark.reduce(add, (X, X)), TypeError, "result of reduce must be a tuple of 2"),
        (lambda: ark.reduce(add, X, initial=(0, 0)), TypeError, "`initial` of reduce must be one"),
        (lambda: ark.scan(lambda a, b: (a, b), X), TypeError, "result of scan must be one value"),
        (lambda: ark.scan(lambda a, b: X * a, X), TypeError, "result of scan must be one value"),
        (lambda: ark.hist(add, 0, -1, KEYS, X), ValueError, "negative number of bins"),
        (lambda: ark.hist(add, 0, 3, KEYS[1:], X), ValueError, "5 keys for 6 elements"),
        (lambda: ark.hist(add, 0, 3, X, X), TypeError, "keys must be a vector of integers"),
        (lambda: ark.segmented_reduce(add, 0, KEYS, X), ValueError, "must be sorted"),
        (lambda: ark.segmented_scan(add, np.array([0, 7]), X), ValueError, "out of range"),
        (lambda: ark.segmented_scan(add, np.array([-1, 6]), X), ValueError, "out of range"),
    ],
)
def test_bad_input(call, error, message, target):
    for function in (call, ark.jit(call, target)):
        with pytest.raises(error, match=message):
            function()


def test_a_function_that_writes_outside_itself_runs_in_order(target):
    def running(x, total):
        def step(value):
            total[0] = total[0] * 2 + value
            return total[0]

        return ark.map(step, x)

    total = np.zeros(1)
    assert ark.jit(running, target, strict=True)(X, total).tolist() == [0, 1, 4, 11, 26, 57]
    assert total[0] == 57


def test_a_function_may_update_its_own_row(target):
    def centre(row):
        row -= row.mean()
        return row

    m = np.arange(6.0).reshape(2, 3)
    result = ark.jit(lambda m: ark.map(centre, m), target, strict=True)(m)
    assert result.tolist() == m.tolist() == [[-1, 0, 1]] * 2


def test_rows_that_share_a_buffer_are_left_to_python():
    scratch = np.zeros(2)

    def fill(value):
        scratch[:] = value
        return scratch

    assert ark.map(fill, X).tolist() == [[5, 5]] * 6
    assert "returns a view; copy it" in ark.last_run().fallbacks[0].reason
