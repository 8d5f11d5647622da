"""A failure names its culprit and costs little, and so does code near the limits."""

import ast

import pytest

from arrkernel import ir
from arrkernel.frontend import limits, statements
from arrkernel.frontend.interface import History, Unsupported
from arrkernel.frontend.specialise import specialise_region
from tests.frontend.harness import check_cell, namespace_of, region_of

SETUP = """
x, seen, n = np.ones(4), [], 3
def noisy(v):
    w = v + 1
    print(w)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
def numbers():
    yield 1
"""


def specialise(source):
    return specialise_region(region_of(source), namespace_of(SETUP), (), History())


def failure_of(source):
    with pytest.raises(Unsupported) as caught:
        specialise(source)
    return caught.value


def spelt(path):
    return [ast.unparse(node).splitlines()[0] for node in path]


@pytest.fixture
def executed(monkeypatch):
    """The simple statements and loops that the evaluator has gone through."""
    log, execute = [], statements._execute
    monkeypatch.setattr(statements, "_execute", lambda ev, s: (log.append(s), execute(ev, s)))
    return log


def test_the_path_leads_to_the_culprit():
    failure = failure_of("a = x * 2\nfor i in range(99):\n  if x[0]:\n    b = a + np.sort(a)")
    assert spelt(failure.path) == [
        "for i in range(99):",
        "if x[0]:",
        "b = a + np.sort(a)",
        "a + np.sort(a)",
        "np.sort(a)",
    ]
    assert (failure.span.line, failure.reason.split(";")[0]) == (4, "np.sort() does not compile")
    assert not failure.raises


def test_the_path_stops_at_a_call():
    failure = failure_of("y = noisy(x)")
    assert spelt(failure.path) == ["y = noisy(x)", "noisy(x)"]
    assert failure.function.__name__ == "noisy"
    assert spelt(failure.inner.path) == ["print(w)", "print(w)"]
    assert (failure.span.text, failure.span.caller.line) == ("    print(w)", 1)


@pytest.mark.parametrize(
    "source", ["y = missing", "x + np.ones(3)", "x[4]", "noisy()", "a, b = 1,", "raise KeyError"]
)
def test_what_python_would_raise_is_marked(source):
    assert failure_of(source).raises


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("seen.append(x)", "changing seen, a list"),
        ("a = []\nfor i in range(n): a.append(x)", "length of a list"),
        ("y = list(numbers())", "generator"),
        ("y = fib(x[0])", "write recursion as a loop"),
        ("y = fib(n + 20)", "write recursion as a loop"),
        ("t = (0,) * 50\nfor a in t:\n  for b in t: pass", "unroll to over"),
        ("np.stack([x if v else 0 for v in np.tile(x, 2)])", "combinations of types"),
        ("y = rng.random(3)", "draw one array first"),
        ("y = np.random.rand(3)", "np.random.rand() does not compile; random"),
        ("f = [lambda: 1]", "function"),
        ("z = zip(x, x)\nfor p in z: pass\nfor p in z: pass", "used twice"),
        ("y = [i for i in range(10**9)]", f"over {limits.UNROLLED_TRIPS} items"),
        ("t = ()\nfor i in range(n): t = t + (i,)", "different types"),
        ("y = " + " + ".join(["x"] * 700), "nests too deeply"),
        ("".join(f"{' ' * k}if x[0] > {k}:\n" for k in range(60)) + " " * 60 + "x += 1", "nest"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals_say_why(source, reason):
    failure = failure_of(source)
    assert reason in failure.reason and failure.path and not failure.raises


def test_inlining_has_a_budget(monkeypatch):
    monkeypatch.setattr(limits, "STATEMENTS", 100)
    assert "over 100 statements" in failure_of("y = fib(22)").reason


def test_a_failure_looks_no_further(executed):
    failure_of("y = x\nprint(y)\n" + "y = y + 1\n" * 500)
    assert len(executed) == 2


def test_long_cells_give_programs_in_proportion():
    size = lambda count: len([*ir.walk(specialise("x = x * x + x\n" * count).program)])
    assert size(600) == 10 * size(60)


@pytest.mark.parametrize(
    ("start", "step"),
    [("0", "x[0]"), ("x", "1"), ("0", "x")],
    ids=["type changes", "array is rebound", "number becomes array"],
)
def test_nested_loops_are_not_evaluated_exponentially(executed, start, step):
    depth, source = 12, f"s = {start}\n"
    for k in range(depth):
        source += f"{' ' * k}for i{k} in range(n):\n"
        source += f"{' ' * k} t{k} = 0\n"
    source += f"{' ' * depth}s = s + {step}\n"
    source += "".join(f"{' ' * k} t{k - 1} += x[0]\n" for k in reversed(range(1, depth)))
    specialise(source)
    assert len(executed) < 2 * depth**3


def test_many_branches_in_a_row():
    check_cell(SETUP, "s = 0\n" + "if x[0] > s: s += 0.004\nelse: s -= x[1]\n" * 300)
