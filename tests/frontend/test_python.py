"""Functions, objects and containers, and the objects that a region leaves behind."""

import importlib
import sys

import numpy as np
import pytest

from arrkernel import ir
from arrkernel.frontend.interface import RETURNED, UNBOUND, Unsupported
from arrkernel.frontend.specialise import specialise_region
from tests.frontend.harness import (
    Compiled,
    check_call,
    check_cell,
    compile_cell,
    compile_function,
    namespace_of,
    region_of,
    statements,
)

SETUP = """
import collections, dataclasses, enum, functools, itertools, typing
x = rng.standard_normal(6)
m = rng.standard_normal((3, 4))
calls = 0
Point = collections.namedtuple("Point", "x y", defaults=[7])
class Span(typing.NamedTuple):
    low: float
    high: float
    def width(self): return self.high - self.low
@dataclasses.dataclass(frozen=True, slots=True)
class Model:
    weight: float
    def __call__(self, v): return v * self.weight
class Walker:
    pace = 2
    def __init__(self): self.at, self.steps = np.zeros(6), 0
    @property
    def distance(self): return abs(self.at).sum()
    @classmethod
    def stride(cls): return cls.pace * 2
    def move(self, by):
        self.at += by * self.stride()
        self.steps += 1
        self.last = by
class Runner(Walker):
    def move(self, by): super().move(by * 2)
model, walker, runner, span = Model(1.5), Walker(), Runner(), Span(1.0, 4.0)
weights, options = [0.5, 0.25, x], {"a": 1, "b": 2.5}
def spread(a, /, b=2, *rest, c, d=4, **more):
    return a + b + sum(rest) + c * d + sum(more.values())
def counted(v):
    global calls
    calls += 1
    return v
def accumulator():
    total = 0
    def add(v):
        nonlocal total
        total += v
        return total
    return add
def twice(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs): return f(f(*args, **kwargs))
    return wrapper
@twice
def halve(v): return v / 2
def factorial(n): return 1 if n < 2 else n * factorial(n - 1)
def late():
    fs = [lambda v: v + i for i in range(3)]
    bound = [lambda v, i=i: v + i for i in range(3)]
    return fs[0](0), bound[0](0)
Edge = enum.Enum("Edge", "WRAP HOLD")
def configured(v, speed, edge):
    from math import pi
    import numpy.linalg as la
    with np.errstate(divide="ignore"):
        v = v / la.norm(v) if speed.lower() in {"fast", "faster"} else v * pi
    return np.roll(v, 1) if edge is Edge.WRAP else v * edge.value
samples = [0.5 * k for k in range(400)]
running = accumulator()
stepped = np.vectorize(lambda v: v if v > 0 else -2 * v)
first, second = (lambda v: v + 1), (lambda v: lambda w: v * w)
"""

CELLS = {
    "arguments": "a = spread(x, c=1)\nb = spread(*x[:4], c=2, e=x)\nc = spread(1, c=0, **options)",
    "global-written": "for i in range(20): x += counted(i)",
    "closure-made-here": "a = (lambda add: (add(1), add(x[0]), add(x)))(accumulator())",
    "closure-made-earlier": "a = running(x[0])\nb = running(2)",
    "decorated": "y = halve(x)",
    "recursion-on-constants": "y = x * factorial(6)",
    "late-binding": "a, b = late()",
    "lambdas-on-one-line": "y = second(first(x))(2)",
    "partial": "y = functools.partial(spread, x, c=2)(3)",
    "named-tuples": "p = Point(x)\nq = Point(y=p.x * 2, x=p.y)\nw = span.width() + q[1]",
    "callable-object": "y = model(x)",
    "methods": "for v in m[0]: walker.move(v)\nd = walker.distance",
    "super": "runner.move(x)",
    "live-list": "y = weights[0] + weights[-1] * len(weights) + np.dot(weights[:2], x[:2])",
    "live-list-stores": "for i in range(30): weights[2] = weights[2] * weights[0]",
    "live-dict": "options['c'] = x * options.get('b', 0) + options.get('z', 1)",
    "dict-of-results": "d = {name: x * v for name, v in options.items()}\ne = d",
    "unpacking": "a, *b, (c, d) = 1, *x[:2], m[0, :2]\ne = f = [a]\ne += [c]",
    "types": "a = isinstance(x, np.ndarray), isinstance(x[0], (int, float)), type(calls) is int",
    "attributes": "a = hasattr(x, 'shape'), hasattr(calls, 'shape'), hasattr(walker, 'nothing')",
    "constants": "a = np.finfo(x.dtype).eps * math.pi, x.dtype.kind, np.newaxis, m.shape[::-1]",
    "product": "for i, j in itertools.product(range(3), range(1, 4)): m[i, j] += i * j",
    "slices-and-ranges": "s = slice(calls, None, 2)\nr = range(calls, 5)\ny = x[s]",
    "complex": "z = (m + 1j).T[::2]\nre = z.real\nw = z[0, 1] * 2\nv = complex(w)",
    "long-list": "y = np.array(samples).sum() + (x[:, None] * samples)[:, -1] + np.mean(samples)",
    "lists-rebuilt": "p = [x, m]\nfor _ in range(30): p = [v * 0.5 for v in p]",
    "dicts-rebuilt": "s = {'v': x, 'n': 0}\nfor _ in range(30): s = dict(v=-s['v'], n=s['n'] + 1)",
    "list-methods": "s = list(m.shape)\ns.insert(0, s.pop())\ns.reverse()\nk = s.index(4)",
    "options": "y = configured(x, 'FAST', Edge.WRAP) + configured(x, 'slow', Edge.HOLD)",
    "iterators": """
        for at, v in np.ndenumerate(m): m[at] = v * at[0]
        for k in itertools.count(1, 2):
            if k > x[0] + 9: break
        a, b = map(np.add, (x, m), (1, 2))
        y = functools.reduce(lambda total, c: total * x + c, (1, 2, 3), 0)
    """,
    "vectorized": "y = stepped(m) + np.vectorize(lambda v, w: max(v, w))(m, 0.5)",
    "flat": "for v in m.flat: x += v",
}


@pytest.mark.parametrize("name", CELLS)
def test_cell_matches_python_and_again(name):
    check_cell(SETUP, CELLS[name], "", "")


def test_views_have_numpys_base_and_flags():
    source = "y = x * 2\na, b, c = y[1:], x[::2], part[1:]\nd = np.broadcast_to(x, (2, 8))"
    namespace = namespace_of("x = np.arange(8.0)\npart = x[::-2]")
    compile_cell(source)(namespace)
    x, y = namespace["x"], namespace["y"]
    assert np.shares_memory(namespace["a"], y)
    assert namespace["b"].base is x and namespace["c"].base is x
    assert not namespace["d"].flags.writeable and x.flags.writeable


def test_memory_maps_are_inputs(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=(5,))
    again = np.memmap(tmp_path / "data", np.float32, "r+", shape=(5,))

    def update(out, other):
        out += other[::-1] + 2
        return out

    compiled = compile_function(update)
    assert compiled(mapped, again) is mapped
    assert again.tolist() == [2] * 5 and compiled.programs[0].overlaps


def test_only_wanted_names_are_bound():
    namespace = namespace_of(SETUP + "t = 'old'")
    source = "def f(v): return counted(v) * 2\nt = f(x)\ny = t + 1"
    compile_cell(source, wanted=frozenset(["y"]))(namespace)
    assert (namespace["t"], namespace["calls"], "f" in namespace) == ("old", 1, False)
    np.testing.assert_array_equal(namespace["y"], namespace["x"] * 2 + 1)


def test_locals_and_returns():
    source = "if a > 0:\n  b = a * g\n  return b\ndel a"
    region = region_of(source, locals=("a", "b", RETURNED))
    run = Compiled(lambda ns, *rest: specialise_region(region, ns, rest[:-1], rest[-1]))
    assert run({"g": 3}, 2, UNBOUND, UNBOUND) == (2, 6, 6)
    assert run({"g": 3}, -2, "kept", UNBOUND) == (UNBOUND, "kept", UNBOUND)


def test_names_and_lines_reach_the_ir():
    namespace = namespace_of("def f(v):\n  inner = v * 2\n  return inner + 1\nx = np.ones(3)")
    cell = compile_cell("a = 1\nouter = f(x)")
    cell(namespace)
    allocs = statements(cell.programs[0], ir.Alloc)
    assert [(s.array.name, s.span.line, s.span.caller.line) for s in allocs] == [
        ("inner", 2, 2),
        ("outer", 3, 2),
    ]
    assert all(s.span for s in ir.walk(cell.programs[0]))


def test_source_must_be_the_code_that_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "edited_helpers.py"
    path.write_text("import numpy as np\ndef f(v):\n    return np.add(v, 1)\n")
    module = importlib.import_module("edited_helpers")
    try:
        path.write_text("import numpy as np\ndef f(v):\n    return np.add(v, 200)\n")
        with pytest.raises(Unsupported, match="reload"):
            compile_function(module.f)(1.0)
        check_call(importlib.reload(module).f, (1.0,))
    finally:
        del sys.modules["edited_helpers"]


def test_a_function_without_source():
    with pytest.raises(Unsupported, match="no source"):
        compile_function(eval("lambda v: v"))(1.0)


def test_stores_see_the_old_values_of_locals():
    region = region_of("a, b, c = b, a * 2, a", locals=("a", "b"))
    run = Compiled(lambda ns, *rest: specialise_region(region, ns, rest[:-1], rest[-1]))
    namespace = {}
    assert run(namespace, 3, "other") == ("other", 6)
    assert namespace == {"c": 3}


def test_a_small_selection_does_not_keep_room_for_every_element():
    selected = compile_function(lambda x: x[x < 3])(np.arange(500))
    assert selected.tolist() == [0, 1, 2]
    assert selected.base.nbytes == selected.nbytes


def test_match_compiles_for_values_and_tuples():
    def classify(codes):
        total = 0
        for k, code in enumerate(codes):
            match code % 3, k > 4:
                case 0, _:
                    continue
                case (1 | 2) as rest, True if rest < code:
                    total += rest
                case 1, False:
                    total *= 2
                case _, _, _:
                    return None
                case other, _ if code == 2:
                    return total, other
        return total, 0

    check_call(classify, (np.arange(4, 30),), (np.arange(30)[::-1],))
