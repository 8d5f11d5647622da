"""Strategies that only long or special work gets, at their real thresholds, against NumPy."""

import types

import numpy as np
import pytest

import arrkernel as ark
from arrkernel.cpu import executable
from arrkernel.cpu.machine import EXAMPLES, host
from arrkernel.cpu.tuning import Tuning
from benchmarks import breadth, idioms, is_right

RNG = np.random.default_rng(0)


def compiled(function):
    """A copy that has met no other sizes, nor another tuning."""
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__)
    return ark.jit(fresh, target="cpu", strict=True)


def agrees(function, *arguments):
    np.testing.assert_array_equal(compiled(function)(*arguments), function(*arguments), strict=True)


def source():
    return ark.last_run().launches[0].source


def whole(*shape, dtype=np.float32):
    """Sums of these are exact in any order."""
    return RNG.integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def avx2(monkeypatch):
    if not host().can_run(EXAMPLES["avx2"]):
        pytest.skip("this machine lacks those instructions")
    tuning = Tuning(EXAMPLES["avx2"], threads=3, stream_bytes=1 << 16, stripe_bytes=1 << 12)
    monkeypatch.setattr(executable, "Tuning", lambda: tuning)


@pytest.mark.parametrize(("number", "name"), list(enumerate(idioms.IDIOMS)))
def test_an_idiom(number, name):
    layout, bits = breadth.SETTINGS["layout"][number % 2], (32, 64)[number // 2 % 2]
    inputs = [breadth.adapted(x, bits, layout) for x in idioms.INPUTS[name](RNG, 30_011)]
    function = idioms.IDIOMS[name]
    assert is_right([compiled(function)(*inputs)], lambda: function(*inputs), [])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u2", "i8", "?"])
@pytest.mark.parametrize("size", [70, 200_003])
def test_the_first_best_is_found(dtype, size):
    find = compiled(lambda x: (x.argmin(), x.argmax()))
    kind = np.dtype(dtype).kind
    ends = {"f": (-np.inf, np.inf, np.nan), "b": (False, True)}.get(kind)
    ends = ends or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    cases = [np.full(size, end, dtype) for end in ends] + [np.arange(size).astype(dtype)]
    for end in ends:
        for places in ([size - 1], [size // 2 + 9, size // 2 + 2, size - 3]):
            cases.append(RNG.integers(0, 2, size).astype(dtype))
            cases[-1][places] = end
    for x in cases:
        assert find(x) == (x.argmin(), x.argmax())


@pytest.mark.parametrize("size", [64 * 512, 100_037])
def test_a_long_fold_keeps_its_order(size):
    def horner(a, b):
        return ark.reduce(lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), (a, b))[1]

    a, b = (RNG.integers(0, 2**32, size, np.uint32) | 1 for _ in range(2))
    later = np.append(np.cumprod(a[:0:-1], dtype=np.uint32)[::-1], np.uint32(1))
    assert compiled(horner)(a, b) == (b * later).sum(dtype=np.uint32)
    assert f"lanes along {size // 64}" in ark.last_run().launches[0].version


@pytest.mark.parametrize("rows", [1024, 5003])
def test_a_product_of_tall_matrices(rows):
    agrees(lambda x, y: np.maximum(x.T @ y, 0), whole(rows, 21), whole(rows, 37))
    agrees(lambda x: abs(x[:, :, None] - x[:, None, :]).max(axis=0), whole(rows, 19))


def test_picked_rows_are_fetched_ahead(avx2):
    picks = RNG.integers(0, 500, 3001)
    agrees(lambda table, picks: (table[picks] ** 2).sum(axis=1), whole(500, 40), picks)
    assert "llvm.prefetch" in source()


def test_rows_of_every_length(avx2):
    def row_totals(offsets, values):
        totals = np.zeros(len(offsets) - 1, values.dtype)
        for i in range(len(totals)):
            totals[i] = values[offsets[i] : offsets[i + 1]].sum()
        return totals

    def product(offsets, columns, values):
        return np.add.reduceat(values * values[columns], offsets[:-1])

    for lengths in (np.arange(1, 70).repeat(30), np.append(np.full(9000, 3), np.arange(1, 70))):
        offsets = np.append(0, RNG.permutation(lengths).cumsum())
        values = whole(offsets[-1])
        agrees(row_totals, offsets, values)
        agrees(product, offsets, RNG.permutation(len(values)), values)


@pytest.mark.parametrize("dtype", ["i1", "f4", "f8", "c16"])
def test_a_filter_of_any_density(avx2, dtype):
    select, x = compiled(lambda x, keep: x[keep]), np.arange(100_003).astype(dtype)
    for density in (0, 0.001, 0.5, 1):
        keep = RNG.random(len(x)) < density
        np.testing.assert_array_equal(select(x, keep), x[keep])


def test_a_filters_math_comes_after_the_packing():
    x, keep = whole(50_001) + 4, RNG.random(50_001) < 0.3
    agrees(lambda x, keep, n: (x[keep] + 1) ** n - 1, x, keep, 3.0)
    assert ark.last_run().launches[0].version.count("lanes along") == 2
    agrees(lambda x, keep: x[keep] ** x[keep] + x[keep], x, keep)
    agrees(lambda x, keep: np.exp2(x[keep]), x, keep & False)


@pytest.mark.parametrize("width", [3, 6, 10, 24])
def test_short_rows_are_streamed(avx2, width):
    x = whole(20_001, width)
    agrees(lambda x, shift: x + shift, x, x[0])
    agrees(lambda x: x - x.max(axis=1, keepdims=True), x)
    assert "nontemporal" in source()


def test_a_guarded_load_stays_guarded(avx2):
    def shifted(x, on, by):
        y = np.zeros(len(x), x.dtype)
        for i in range(len(x)):
            if on[i]:
                y[i] = x[i + by] + x[i]
        return y

    agrees(shifted, whole(5000), np.zeros(5000, bool), 2**40)
    agrees(shifted, whole(5000), np.arange(5000) < 4000, 1000)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_long_integers_divide_and_convert_exactly(avx2, dtype):
    edges = [2**k + d for k in (2, 31, 32, 49, 50, 51, 52, 53, 54, 62, 63) for d in (-1, 0, 1)]
    values = np.array([sign * edge % 2**64 for edge in edges for sign in (1, -1)], "u8").view(dtype)
    x, y = values.repeat(8 * len(values)), np.tile(values.repeat(8), len(values))
    agrees(lambda x, y: np.stack([x // y, x % y, x // 7, x % 1000]), x, y)
    agrees(lambda x: x.astype(np.float64), x)
