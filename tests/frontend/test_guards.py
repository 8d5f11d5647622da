"""A specialisation is reused exactly as long as what it assumed holds, and keeps nothing alive."""

import gc
import weakref

import numpy as np
import pytest

from arrkernel.frontend.interface import MISS, History, Unsupported
from arrkernel.frontend.specialise import specialise_call, specialise_region
from tests.frontend.harness import (
    check_call,
    check_cell,
    compile_cell,
    compile_function,
    execute,
    namespace_of,
    region_of,
)

HELPERS = """
from types import SimpleNamespace
x = np.arange(6.0)
gain, options = 2, {"shift": 1.5}
box = SimpleNamespace(scale=3.0)
def make(offset):
    def inner(v, power=2, *, bias=0):
        return abs(v) ** power * gain + offset + bias + options["shift"] * box.scale
    return inner
f = make(1)
"""


@pytest.mark.parametrize(
    ("change", "recompiles"),
    [
        ("gain = -70000", False),
        ("x = x + 1", False),
        ("x.flags.writeable = False", False),
        ("f = make(5)", False),
        ("f.__defaults__ = (3,)", False),
        ("f.__kwdefaults__['bias'] = 7", False),
        ("f.__closure__[0].cell_contents = 9", False),
        ("options = {'other': 0, 'shift': -1.0}", False),
        ("box.scale = 0.5", False),
        ("unrelated = 1", False),
        ("gain = 2.0", True),
        ("gain = 2**40", True),
        ("gain = np.int64(2)", True),
        ("gain = x[::-1]", True),
        ("x = x.astype(np.int64)", True),
        ("x = x.reshape(2, 3)", True),
        ("x = np.arange(12.0)[::2]", True),
        ("abs = np.sin", True),
        ("f = lambda v: v", True),
        ("f.__code__ = (lambda offset: lambda v, p=1: v * offset)(0).__code__", True),
        ("f = make(x)", True),
    ],
)
def test_change_is_seen(change, recompiles):
    cell = check_cell(HELPERS, "y = f(x)", change)
    assert len(cell.programs) == 1 + recompiles


def test_a_thousand_sizes_compile_a_handful_of_times():
    compiled = compile_function(lambda x, y: (x[:1] + y[:1], len(x)))
    for size in range(1, 1001):
        assert compiled(np.ones(size), np.ones(size))[1] == size
    assert len(compiled.programs) <= 4
    (size,) = compiled.programs[-1].params[1].shape
    assert compiled.programs[-1].params[2].shape == (size,)


def test_sizes_that_were_equal_may_part():
    sizes = (3, 3), (4, 4), (5, 6), (7, 7), (1, 7), (0, 2), (9, 8)
    check_call(lambda x, y: np.outer(x, y), *[(np.arange(a), np.arange(b)) for a, b in sizes])


def test_changing_strides():
    base = np.arange(4000.0)
    views = [base[: 600 * k].reshape(30, -1)[::-2, 1 : 3 * k : k] for k in range(2, 7)]
    compiled = compile_function(lambda v: v.T * 2)
    for view in views:
        np.testing.assert_array_equal(compiled(view), view.T * 2)
    assert len(compiled.programs) < len(views)


def test_layouts_of_one_shape():
    cube = np.arange(27.0).reshape(3, 3, 3)
    compiled = compile_function(lambda v: v.ravel())
    for view in (
        cube,
        cube.T,
        cube.transpose(1, 0, 2),
        cube[::-1],
        np.broadcast_to(1.0, (3, 3, 3)),
    ):
        flat = compiled(view)
        np.testing.assert_array_equal(flat, view.ravel())
        assert np.shares_memory(flat, view) == np.shares_memory(view.ravel(), view)


@pytest.mark.parametrize("count", [2, 9])
def test_overlap_is_declared_and_guarded(count):
    def add(first, *others):
        for other in others:
            first += other
            other[0] = 1

    compiled = compile_function(add)
    pool = np.zeros(100)
    apart = [pool[10 * k : 10 * k + 5] for k in range(count)]
    compiled(*apart)
    compiled(*[np.zeros(5) for _ in apart])
    assert [program.overlaps for program in compiled.programs] == [frozenset()]
    compiled(*apart[:-1], pool[2:7])
    assert len(compiled.programs[-1].overlaps) == 1
    compiled(*apart)
    assert len(compiled.programs) == 2


def test_objects_that_become_one():
    setup = "class Box: pass\na, b = Box(), Box()\na.v, b.v = 1, 2"
    check_cell(setup, "a.v += 10\nb.v *= 2", "b = a", "b = Box(); b.v = 5")


def test_identity_of_inputs_is_guarded():
    check_cell("x, y = np.ones(2), np.ones(2)", "same = x is y", "y = x", "y = x[:]")


def test_an_axis_is_a_constant_and_a_size_is_not():
    source = "y = m.sum(axis=axis)\nz = np.zeros(n)"
    cell = check_cell("m, axis, n = np.eye(3, 4), 0, 40", source, "n = 50", "axis = 1", "n = 9")
    assert len(cell.programs) == 2


def test_a_switch_that_hides_python_is_a_guard():
    def solve(x, verbose=False):
        if verbose:
            print(x)
        return x + 1

    compiled = check_call(solve, (np.ones(2), False))
    with pytest.raises(Unsupported, match="print"):
        compiled(np.ones(2), True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("x = np.zeros(33, np.uint8)[1:].view(float)", "aligned"),
        ("x = x.astype('>f8')", "dtype"),
        ("x = np.ma.array(x)", "MaskedArray"),
        ("x.flags.writeable = False", "read-only"),
        ("x = np.lib.stride_tricks.as_strided(x, (4,), (0,))", "share memory"),
    ],
)
def test_arrays_that_cannot_be_updated(change, reason):
    namespace, cell = namespace_of("x = np.ones(4)"), compile_cell("x += 1")
    cell(namespace)
    with pytest.raises(Unsupported, match=reason) as caught:
        cell(execute(change, namespace))
    assert caught.value.applies(namespace)
    assert not caught.value.applies(namespace_of("x = np.ones(4)"))


def test_nothing_is_kept_alive():
    namespace = namespace_of(
        "x = np.ones(3)\nbox = {'w': np.ones(3)}\nf = lambda v, d=x + 1: v + d"
    )
    arrays = [namespace["x"], namespace["box"]["w"], namespace["f"].__defaults__[0]]
    watched = [*map(weakref.ref, arrays)]
    history = History()
    gc.disable()
    try:
        made = specialise_region(region_of("y = f(x) * box['w']"), namespace, (), history)
        entry = made.link(lambda *arguments: (None,))
        assert entry(namespace) == ()
        namespace.clear()
        arrays.clear()
        assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()


def test_other_arguments_miss():
    function = lambda x, y=1: x + y
    entry = specialise_call(function, (1.0,), {}, History()).link(lambda x, y: (x + y,))
    assert entry(function, (2.0,), {}) == 3.0
    assert entry(function, (2.0, 1), {}) is MISS
    assert entry(function, (2.0,), {"y": 1}) is MISS
    assert entry(np.sin, (2.0,), {}) is MISS
