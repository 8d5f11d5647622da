"""The small arrays and numbers that the snippets use, and how results are compared."""

import ast
import cmath
import math

import numpy as np


def namespace(ark):
    """Fresh inputs. No two sizes are alike, so that a mix-up of axes shows."""
    rng = np.random.default_rng(0)
    holes = rng.standard_normal((4, 5))
    holes[0, 1] = holes[2, :] = np.nan
    return {
        "np": np,
        "math": math,
        "cmath": cmath,
        "ark": ark,
        "x": rng.standard_normal(7),
        "y": rng.standard_normal(7),
        "w": rng.random(4) + 0.5,
        "f": rng.standard_normal(7).astype(np.float32),
        "k": np.array([3, -1, 4, 1, -5, 9, 2]),
        "u": np.array([200, 1, 0, 255, 17, 3, 128], np.uint8),
        "p": np.array([True, False, True, True, False, False, True]),
        "idx": np.array([2, 0, 3, 3, 1, 0, 2], np.int32),
        "up": np.array([-1.0, 0.0, 0.0, 0.5, 2.0]),
        "off": np.array([0, 2, 2, 6, 7]),
        "m": rng.standard_normal((4, 5)),
        "n": rng.integers(-9, 9, (5, 4)),
        "sq": rng.standard_normal((4, 4)),
        "fm": np.asfortranarray(rng.standard_normal((4, 5))),
        "v3": rng.standard_normal((4, 3)),
        "t": rng.integers(-9, 9, (2, 4, 5)).astype(np.int16),
        "tall": 1e6 + rng.standard_normal((40, 2)),
        "holes": holes,
        "z": rng.standard_normal(7) + 1j * rng.standard_normal(7),
        "zm": (rng.standard_normal((4, 5)) + 1j * rng.standard_normal((4, 5))).astype("c8"),
        "none": np.zeros((0, 3)),
        "cell": np.array(2.5, np.float32),
        "i": 2,
        "j": -3,
        "zero": 0,
        "big": 2**62,
        "s": 1.5,
        "r": -0.25,
        "c": 1 - 2j,
        "yes": True,
    }


def as_cell(snippet):
    """A snippet's last expression, if it ends in one, is bound to `result`."""
    *first, last = ast.parse(snippet).body
    text = [ast.unparse(statement) for statement in (*first, last)]
    text[-1] = "result = " * isinstance(last, ast.Expr) + text[-1]
    return "\n".join(text)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, (tuple, list)):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair)
    elif isinstance(want, (np.ndarray, np.generic, float, complex)):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert got.flags.writeable == want.flags.writeable
        if want.dtype.kind in "fc":
            tolerance = 64 * np.finfo(want.dtype).eps
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)
    else:
        assert got == want
