"""Every version, at sizes around the ends of warps, blocks and tiles, with an operator whose order
shows. A function's first sizes are constants, and later ones are run-time arguments."""

from itertools import pairwise

import numpy as np
import pytest

import arrkernel as ark
from arrkernel.cuda.kernels.groups import THREAD, Group
from arrkernel.cuda.kernels.pairs import Tiling
from arrkernel.cuda.kernels.versions import Version
from tests.cuda.harness import (
    H100,
    TINY,
    affine_maps,
    assert_same,
    compiled,
    compose,
    composed,
    floats,
    kinds,
    last,
    launches,
    run,
    whole,
)

ROWS = [THREAD, Group(2), Group(8), Group(32), Group(64), Group(256), Group(1024)]
COLUMNS = [Group(4, 2), Group(2, 16), Group(32, 4), Group(16, 8), Group(8, 32)]
SPLITS = [Group(256), Group(128, 4), Group(16, 32)]


def reduce_last(scale, shift):
    return ark.reduce(compose, (scale, shift))


def scan_last(scale, shift):
    return ark.scan(compose, (scale, shift))


def reduce_first(scale, shift):
    return ark.reduce(compose, (scale, shift), axis=0)


def scan_first(scale, shift):
    return ark.scan(compose, (scale, shift), axis=0)


def check_shapes(simulator, reduce, scan, shapes, axis):
    reduce, scan = compiled(reduce), compiled(scan)
    seen = set()
    for seed, shape in enumerate(shapes):
        simulator.seed = seed
        maps = affine_maps(*shape)
        expected = composed(*maps, axis)
        assert_same(scan(*maps), expected)
        seen.update(kinds(launches()))
        assert_same(reduce(*maps), last(expected, axis))
        seen.update(kinds(launches()))
    return seen


@pytest.mark.parametrize("limits", [H100, TINY], ids=["h100", "tiny"])
def test_one_long_axis(simulate, limits):
    sizes = [70001, 8191, 8192, 8193, 4097, 4096, 1025, 33, 32, 31, 2]
    seen = check_shapes(simulate(limits), reduce_last, scan_last, [(n,) for n in sizes], -1)
    assert seen >= {"scan", "reduce", "one block"}


def test_look_back_past_a_warp_of_tiles(simulate):
    simulator = simulate()
    simulator.resident_blocks = 48
    check_shapes(simulator, reduce_last, scan_last, [(150_000,)] * 3, -1)


@pytest.mark.parametrize("group", ROWS, ids=str)
def test_rows(simulate, force, group):
    force(Version(group))
    size = max(group.size, 8)
    lengths = [4 * size, 4 * size - 1, 4 * size + 1, size + 1, 33 * size + 4]
    shapes = [(max(9000 // length, 2) + 1, length) for length in lengths]
    check_shapes(simulate(TINY), reduce_last, scan_last, shapes, -1)


@pytest.mark.parametrize("group", COLUMNS, ids=str)
def test_columns(simulate, force, group):
    force(Version(group))
    size, stride = group.size, group.stride
    shapes = [
        (4 * size + 1, 70 * stride - 1),
        (33 * size + 70, 3 * stride + 1),
        (8 * size, 64 * stride),
    ]
    assert "columns" in check_shapes(simulate(TINY), reduce_first, scan_first, shapes, 0)


@pytest.mark.parametrize("group", SPLITS, ids=str)
def test_several_blocks_a_row(simulate, force, group):
    force(Version(group, is_split=True))
    lengths = [40 * group.size + 1, 64 * group.size, 16 * group.size - 1]
    if group.stride == 1:
        seen = check_shapes(simulate(), reduce_last, scan_last, [(9, n) for n in lengths], -1)
    else:
        shapes = [(n, 2 * group.stride + 1) for n in lengths]
        seen = check_shapes(simulate(), reduce_first, scan_first, shapes, 0)
    assert seen & {"split rows", "split columns"}


@pytest.mark.parametrize("length", [2, 3, 4, 6, 10, 16, 24, 32])
def test_short_rows(request, length):
    if length > 4:  # The optimiser unrolls shorter rows, which leaves nothing to choose.
        request.getfixturevalue("force")(Version(THREAD))
    (launch,) = run(scan_last, *affine_maps(4099, length), reference=composed)
    assert launch.counters.bank_conflicts == 0
    assert 32 * launch.counters.sectors < 1.01 * 16 * 4099 * length


@pytest.mark.parametrize(
    "version",
    [Version(Group(8)), Version(Group(128)), Version(Group(256), is_split=True)],
    ids=str,
)
def test_a_fold_of_rows_keeps_their_order(simulate, force, version):
    def both_axes(scale, shift):
        return ark.reduce(compose, ark.reduce(compose, (scale, shift)))

    simulate(TINY)
    force(version)
    run(
        both_axes,
        *affine_maps(301, 259),
        reference=lambda a, b: last(composed(a.ravel(), b.ravel())),
    )


@pytest.mark.parametrize("version", [Version(group) for group in ROWS[2:] + COLUMNS[2:]], ids=str)
def test_rows_of_several_phases(force, version):
    def normalise(x):
        e = np.exp(x - x.max(axis=1, keepdims=True))
        return np.cumsum(e, axis=1)[:, ::-1] / e.sum(axis=1, keepdims=True)

    force(version)
    run(normalise, floats(61, 203) if version.group.stride == 1 else floats(61, 203).T)


TILINGS = [(8, 8, 16, 8), (4, 4, 16, 16), (1, 1, 16, 32), (8, 4, 4, 8), (2, 4, 64, 8)]


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_tiles_of_pairs(force, tiling):
    def product(a, b, bias):
        return np.maximum(a @ b + bias, 0)

    force(Version(THREAD, tiling=Tiling(*tiling, unrolling=2)))
    function = compiled(product)
    for n, k, m in [(129, 33, 133), (128, 32, 128), (70, 97, 131)]:
        arguments = floats(n, k), floats(k, m), floats(m)
        assert_same(function(*arguments), product(*arguments))
        assert kinds(launches()) == ["tiles"]
        counters = launches()[0].counters
        assert counters.bank_conflicts <= 0.06 * counters.shared_accesses


@pytest.mark.parametrize("pieces", [1, 3])
def test_tiles_keep_order_and_batches(force, pieces):
    def chain(a, b):
        return ark.reduce(
            compose, (a[:, :, None, :] * b[:, None, :, :], a[:, :, None, :] + b[:, None, :, :])
        )

    def reference(a, b):
        a, b = a[:, :, None, :], b[:, None, :, :]
        return last(composed(a * b, a + b))

    force(Version(THREAD, tiling=Tiling(2, 2, 16, 32, 1), pieces=pieces))
    run(chain, affine_maps(2, 37, 70)[0], affine_maps(2, 33, 70)[0], reference=reference)


@pytest.mark.parametrize("tiling", [(4, 1, 1, 64), (2, 1, 8, 256), (1, 1, 32, 256)], ids=str)
def test_tiles_of_bodies(force, tiling):
    def potential(position, mass):
        offset = position[None, :, :] - position[:, None, :]
        each = (mass / np.sqrt((offset * offset).sum(axis=2) + 1)).sum(axis=1)
        return each, each.max()

    force(Version(THREAD, tiling=Tiling(*tiling, unrolling=2)))
    assert kinds(run(potential, floats(291, 3), floats(291))) == ["tiles"]


RAGGED = {
    "even": [7] * 900,
    "one giant": [0, 0, 3, 9000, 0, 1],
    "mostly empty": [0] * 5000 + [2049] + [0] * 300 + [2047, 1, 2048],
    "skewed": list(whole(40, 500) ** 3 // 500),
    "nothing": [0] * 5000,
}


@pytest.mark.parametrize("lengths", RAGGED.values(), ids=RAGGED)
def test_ragged_rows(lengths):
    def segments(offsets, scale, shift):
        totals = ark.segmented_reduce(compose, (1, 0), offsets, (scale, shift))
        return *totals, *ark.segmented_scan(compose, offsets, (scale, shift))

    def reference(offsets, scale, shift):
        rows = [composed(scale[a:b], shift[a:b]) for a, b in pairwise(offsets)]
        totals = [last(row) if len(row[0]) else (1, 0) for row in rows]
        return *np.array(totals, np.uint32).T, *map(np.concatenate, zip(*rows))

    offsets = np.concatenate([[0], np.cumsum(lengths)])
    run(segments, offsets, *affine_maps(offsets[-1]), reference=reference)


def saturating(a, b):
    return min(a + b, 100)


def larger_first(a, b):
    return a if a[0] > b[0] or (a[0] == b[0] and a[1] < b[1]) else b


@pytest.mark.parametrize("spread", ["uniform", "one bin"])
@pytest.mark.parametrize(
    ("bins", "kind", "passes"),
    [
        (5, "histogram", 1),
        (3000, "histogram", 1),
        (20000, "histogram", 2),
        (200000, "global histogram", 1),
    ],
)
def test_histograms(simulate, bins, kind, passes, spread):
    def count(keys, x):
        return np.bincount(keys, minlength=bins)

    simulate(TINY)
    keys = whole(bins, 90001) if spread == "uniform" else np.full(90001, bins - 1)
    launch = run(count, keys, keys)[-1]
    assert (kinds([launch]), launch.grid[1]) == ([kind], passes)
    if spread == "one bin" and kind == "global histogram":
        assert launch.counters.atomics < 100


@pytest.mark.parametrize("bins", [7, 30001])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float32, np.int64])
def test_histograms_by_compare_and_swap(bins, dtype):
    def capped(keys, x):
        return ark.hist(saturating, 0, bins, keys, x)

    def reference(keys, x):
        return np.minimum(np.bincount(keys, x, bins), 100).astype(dtype)

    keys = whole(7, 9001) ** 2 % bins
    x = (whole(30, 9001) == 0).astype(dtype)
    assert "compare_and_swap" in run(capped, keys, x, reference=reference)[-1].source


@pytest.mark.parametrize("bins", [7, 30001])
@pytest.mark.parametrize("seed", [0, 1])
def test_histograms_under_locks(simulate, bins, seed):
    def best(keys, x):
        return ark.hist(larger_first, (-1, -1), bins, keys, (x, np.arange(len(x))))

    def reference(keys, x):
        top, where = np.full((2, bins), -1)
        order = np.lexsort((-np.arange(len(x)), x))
        top[keys[order]], where[keys[order]] = x[order], order
        return top, where

    simulate(seed=seed)
    assert "with_lock" in run(best, whole(7, 5003), whole(50, 5003), reference=reference)[-1].source


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_last_write_of_a_scatter_wins(simulate, seed):
    def scatter(places, x, grid):
        flat = np.zeros(50)
        flat[places] = x
        grid[places % 7, places % 5] = x
        return flat, grid

    simulate(seed=seed)
    run(scatter, whole(50, 9001), floats(9001), np.zeros((7, 6), np.float32))


def test_a_few_writes_into_a_large_array_clear_nothing():
    def scatter(target, places, x):
        target[places] = x
        return target

    some = run(scatter, np.zeros(400_000, np.float32), whole(99, 5000) * 4000, floats(5000))
    assert sum(launch.counters.bytes_written for launch in some) < 100_000


def test_a_scatter_inside_a_group():
    def scatter_row(places, x):
        moved = np.zeros(9)
        moved[places] = x
        return moved

    def scatter(places, x):
        return ark.map(scatter_row, places, x)

    run(
        scatter,
        whole(9, 40, 300),
        floats(40, 300),
        reference=lambda p, x: np.array([*map(scatter_row, p, x)]),
    )
