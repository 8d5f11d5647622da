"""Branches, loops and jumps give Python's values and types, and stay branches and loops."""

import numpy as np
import pytest

from arrkernel import ir
from tests.frontend.harness import check_call, check_cell, compile_cell, namespace_of, statements

DATA = """
x = rng.standard_normal(9)
f = x.astype(np.float32)
k = rng.integers(-5, 9, 9)
m = rng.standard_normal((4, 5))
n = 3
"""
TRIP_COUNTS = "n = 0", "n = 1", "n = 5"

CELLS = {
    "counter-after": "i = -1\nfor i in range(2, 2 + 3 * n, 3): pass",
    "counter-unbound": "for i in range(n): t = x[i]",
    "counter-at-break": "for i in range(n):\n  if k[i] > 3: break",
    "counter-assigned": "for i in range(n):\n  i += 10\n  x[0] = i",
    "inner-counter": "for i in range(n):\n  for j in range(i): t = i * j",
    "bound-changes-in-body": "c = n\nfor i in range(c): c += 2",
    "int-to-float32": "s = 0\nfor i in range(n): s += f[i]",
    "float-to-float32": "s = 0.1\nfor i in range(n): s = s * f[i] + s",
    "conditional-total": "s = 0\nfor i in range(n):\n  if f[i] > 0.3: s += f[i]",
    "payoff-total": "s = 0\nfor i in range(n): s += max(f[i], 0) * 2 - min(k[i], 0.5)",
    "view-or-itself": "y = x[:] if n else x\nw = m\nfor i in range(n): w = w.T",
    "int-to-numpy-int": "s = 1\nfor i in range(n): s = s * 2 + k[i]",
    "int-to-complex": "z = 0\nfor i in range(n): z = z * z + (0.1 + 0.2j)",
    "bool-to-int": "s = False\nfor i in range(n): s = s + True",
    "type-travels": "a = b = c = 0\nfor i in range(n): a, b, c = b, c, f[i]",
    "type-alternates": "a, b = 1, 2.5\nfor i in range(n): a, b = b, a",
    "uncertain-type-meets-array": "s = 0\nfor i in range(n): s += x[i]\ny = f * s\nz = k + s",
    "scalar-to-array": "s = 0\nfor i in range(n): s = s + m[i % 4]\nt = s * 2",
    "none-first": "p = None\nfor i in range(n):\n  if p is not None: x[i] += p\n  p = x[i]",
    "bound-on-first-trip": "for i in range(n):\n  if i: x[i] += p\n  p = x[i]",
    "last-match": "for i in range(n):\n  if k[i] > 0: at, row = i, m[i % 4]",
    "last-array": "for i in range(n):\n  if k[i] > 0: y = x[:i] * 2",
    "last-view-of-temporary": "for i in range(n): y = (m * i)[1:, ::2].T",
    "dtype-alternates": "a, b = k, f\nfor i in range(n): a, b = b + 1, a * 2",
    "rotated": "a, b, c = x, x * 2, x * 3\nfor i in range(n):\n  a += b\n  a, b, c = b, c, a",
    "renamed-result": "v = x\nfor i in range(n):\n  w = v + 1\n  v = w",
    "previous-and-new": "v = x\nfor i in range(n):\n  old = v\n  v = v + 1",
    "sliding-view": "w = x\nfor i in range(n):\n  w = w[1:]\n  w[0] = i",
    "growing-array": "y = x[:1]\nfor i in range(n): y = np.concatenate([y, y[-2:] + 1])",
    "transposed-each-trip": "a = m\nfor i in range(n): a = a.T * 2",
    "strided-start": "a = m[:, ::2]\nfor i in range(n): a = a * 2",
    "rank-drops": "a = m\nfor i in range(min(n, 2)): a = a.sum(axis=0)",
    "tuple-carried": "p = (0, x)\nfor i in range(n): p = (p[0] + i, p[1] * 2)",
    "string-state": "s = 'up'\nfor i in range(n):\n  s = 'down' if s == 'up' else 'up'",
    "function-chosen": "for i in range(n):\n  g = np.sin if k[i] > 0 else np.cos\n  x[i] = g(x[i])",
    "deleted-each-trip": "t = 1\nfor i in range(n):\n  t = x * i\n  x += t\n  del t",
    "deleted-in-branch": "t = 1\nif n: del t",
    "while-else": "i = 0\nwhile i < n:\n  if k[i] == -5: break\n  i += 1\nelse: i = -1",
    "while-true": "i = 0\nwhile True:\n  i += 2\n  if i < 3: continue\n  if i > n: break",
    "while-walrus": "i = n\nwhile (j := i - 1) > 0: i = j",
    "else-breaks-outer": """
        for i in range(n):
            for j in range(i):
                if k[j] > 0: break
            else:
                if i > 0: break
                continue
            x[i] = j
        else:
            done = True
    """,
    "unrolled-with-jumps": """
        for v in (1, 2.5, f[0], 4):
            if n == v: continue
            if n < v: break
            x += v
        else:
            x[0] = 0
    """,
    "zip-stops-early": "for a, (b, c) in zip(range(n), enumerate(reversed(x), 4)): x[a] = b * c",
    "iteration-sees-writes": "for i, v in enumerate(x[:n]): x[i + 1] += v",
    "rows": "for row in m[:n]: row -= row.mean()",
    "grid": "for i, j in np.ndindex(min(n, 4), 5): m[i, j] = i - j",
    "axis-from-counter": "a = m\nfor axis in range(2): a = a.cumsum(axis=axis) + n",
    "short-circuit-values": "a = n and x[0]\nb = n or None\nc = n > 1 and k[0] < 0 or n - 1",
    "chained-comparison": "a = 0 < n < k[n] <= 7",
    "branch-ranks": "y = m if n else x\nz = y.sum() + y.ndim",
    "branch-sizes": "y = x[:3] * 2 if n > 1 else x + 1\nz = y[::-1] * len(y)",
    "branch-identity": "y = x if n else x.copy()\ny += 1",
    "branch-tuples": "a, b = (x, 1) if n else (2.0, m)",
    "large-carried-int": "h = 1\nfor i in range(n * 4): h = h * 8 + 1",
    "generator-sum": "s = sum(x[i] * j for i in range(n) if k[i] > 0 for j in range(i))",
    "generator-extremes": "a = max(x[i] for i in range(n + 1))\nb = min(i - 2 for i in k[: n + 1])",
    "generator-tests": "a = any(k[i] > 3 for i in range(n))\nb = all(v < 1 for v in x[:n])",
    "array-of-comprehension": "y = np.array([x[i : i + 2].sum() for i in range(n + 1)])",
    "rows-of-comprehension": "y = np.array([row * row.max() for row in m[: n + 1]])",
    "lists-of-arrays": """
        parts = [x * 1, x * 2]
        named = {"total": 0, "v": x}
        for i in range(n):
            for j in range(2):
                parts[j] = parts[j] + parts[1 - j]
            named["total"] += x[i]
    """,
}


@pytest.mark.parametrize("name", CELLS)
def test_cell_matches_python_for_each_trip_count(name):
    check_cell(DATA, CELLS[name], *TRIP_COUNTS)
    check_cell(DATA + "n = 0", CELLS[name], "n = 4")


def test_returns_of_different_types():
    def soft(v):
        if v > 1:
            return v - 1
        if v < -1:
            return None
        return 0.0

    compiled = check_call(soft, *[(np.float64(v),) for v in (3, -3, 0.5)])
    assert len(compiled.programs) == 1


def test_return_from_nested_loops_and_else():
    def find(m, limit):
        for i, row in enumerate(m):
            for j in range(len(row)):
                if row[j] > limit:
                    return i, row[j:]
                if row[j] < -limit:
                    break
            else:
                m[i] = 0
        limit *= 2

    m = np.random.default_rng(1).standard_normal((6, 4))
    check_call(find, *[(m.copy(), limit) for limit in (0.5, 1.0, 9.0)])


def test_endless_loop_that_returns_has_one_type():
    def root(a):
        x = a
        while True:
            better = 0.5 * (x + a / x)
            if np.abs(better - x).max() < 1e-9:
                return better
            x = better

    (program,) = check_call(lambda a: root(a) + 1, (np.arange(1.0, 5),)).programs
    assert not statements(program, ir.Check)


def test_a_path_that_raises_is_a_check():
    def checked(x, i):
        if x[i] < 0:
            raise ValueError("negative")
        assert x[i] < 10, "too large"
        return x[i] + np.ones(2) + (np.ones(3) if x[i] == 5 else 0)

    compiled = check_call(checked, (np.array([1.0]), 0))
    for bad in (-1.0, 11.0, 5.0):
        with pytest.raises(ir.CheckFailed):
            compiled(np.array([bad]), 0)


def test_a_python_int_never_wraps():
    cell = compile_cell("for i in range(n): h = h * 1000")
    with pytest.raises(ir.CheckFailed):
        cell(namespace_of("h, n = 1, 7"))


def test_plain_loops_carry_only_their_sums():
    source = "s, count = 0, 0\nfor i in range(9):\n  for j in range(9):\n    if k[j]: count += 1"
    source += "\n    s += f[j]"
    (program,) = check_cell(DATA, source).programs
    assert not statements(program, ir.Check)
    for loop in statements(program, ir.Loop):
        assert loop.condition is None
        assert sorted(str(v.dtype) for v in loop.carried if v.dtype != ir.BOOL) == [
            "float32",
            "int64",
        ]
    assert "select" not in [s.op for s in statements(program, ir.Op) if s.result.dtype.kind == "f"]


def test_an_array_that_is_only_updated_is_not_carried():
    (program,) = check_cell(DATA, "for _ in range(50):\n  x += 1\n  m[0] = x[:5]").programs
    (loop,) = statements(program, ir.Loop)
    assert loop.carried == ()


def test_inputs_with_one_layout_stay_different_objects():
    setup = "a = np.ones(3)\nb = a[:]\nfirst, second, n = a, b, 3"
    check_cell(setup, "for i in range(n):\n  a, b = b, a\n  if a[0] > 1: break", "n = 2")
