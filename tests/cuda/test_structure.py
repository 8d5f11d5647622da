"""Small programs, and the kernels that they must become."""

import re

import numpy as np
import pytest

import arrkernel as ark
from arrkernel.cuda import nvrtc
from arrkernel.cuda.kernels.groups import Group
from arrkernel.cuda.kernels.pairs import Tiling
from arrkernel.cuda.kernels.versions import Version
from tests.cuda.harness import TINY, code, floats, kinds, run, whole

N = 2**20


def scaled(x):
    return np.sqrt(x * x + 1)


def moments(x):
    return x.min(), x.max(), (x * x).sum()


def drawdown(x):
    path = np.cumsum(x, axis=-1)
    return (np.maximum.accumulate(path, axis=-1) - path).max(axis=-1)


def positive(x):
    return x[x > 0]


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def row_maxima(x):
    return x.max(axis=1)


def column_maxima(x):
    return x.max(axis=0)


def transposed(x):
    return np.ascontiguousarray(x.T)


def centred(x, centre):
    return x - centre


def rotated(z):
    return z * (0.6 + 0.8j)


def min_plus(a, b):
    return (a[:, :, None] + b[None, :, :]).min(axis=1)


ONE_PASS = [
    (scaled, [(N + 3,)], "map"),
    (moments, [(N,)], "reduce"),
    (drawdown, [(N,)], "scan"),
    (positive, [(N,)], "scan"),
    (softmax, [(N // 10, 10)], "short rows"),
    (softmax, [(4000, 256)], "warp rows"),
    (drawdown, [(4000, 256)], "warp rows"),
    (softmax, [(150, 8192)], "block rows"),
    (row_maxima, [(9, N // 8)], "split rows"),
    (column_maxima, [(256, 4096)], "columns"),
    (column_maxima, [(N // 8, 24)], "split columns"),
    (transposed, [(1024, 1024)], "map"),
    (centred, [(N // 8, 24), (24,)], "map"),
]


def assert_no_spills(launch):
    for architecture in (75, 90):
        (report,) = nvrtc.resources(launch.source, architecture).values()
        assert (report.spill_stores, report.stack) == (0, 0)


@pytest.mark.parametrize(
    ("function", "shapes", "kind"), ONE_PASS, ids=[f"{f.__name__}-{k}" for f, _, k in ONE_PASS]
)
def test_one_kernel_reads_its_input_once(function, shapes, kind):
    arguments = [floats(*shape) for shape in shapes]
    (launch,) = run(
        function, *arguments, reference=lambda *a: function(*(x.astype(float) for x in a))
    )
    floor = sum(x.nbytes for x in arguments) + 4 * np.size(function(*arguments))
    counters = launch.counters
    assert kinds([launch]) == [kind]
    assert counters.bytes_read + counters.bytes_written < 1.1 * floor
    assert 32 * counters.sectors < 1.25 * floor
    assert counters.bank_conflicts == 0
    assert launch.grid[0] >= 128
    assert_no_spills(launch)


def test_all_pairs_work_shares_its_loads():
    (launch,) = run(min_plus, floats(400, 60), floats(60, 400))
    assert kinds([launch]) == ["tiles"]
    assert launch.counters.bytes_read < 8 * 400 * 400 * 60 / 20
    assert_no_spills(launch)


def test_a_long_product_of_few_points_is_cut_into_pieces():
    def covariance(x):
        return x.T @ x / len(x)

    first, _ = run(covariance, floats(9001, 48))
    assert kinds([first]) == ["tiles"] and first.grid[0] > 64


def test_complex_numbers_move_sixteen_bytes_at_a_time():
    (launch,) = run(rotated, floats(N // 4).view(np.complex64))
    assert "load<4>" in code(launch) and "store<4>" in code(launch)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64])
def test_a_misaligned_view_is_not_read_in_vectors(dtype):
    def neighbours(x):
        return x[1:] + x[:-1], x[3:].max()

    run(neighbours, whole(99, 20011).astype(dtype))


def test_a_row_in_registers_needs_no_shared_memory_and_no_barrier(force):
    force(Version(Group(32)))
    (launch,) = run(softmax, floats(50, 300))
    assert (launch.shared, launch.counters.barriers) == (0, 0)
    assert "sync()" not in code(launch)


def test_a_block_meets_once_for_each_reduction(force):
    force(Version(Group(256)))
    (launch,) = run(softmax, floats(10, 3000))
    assert launch.counters.barriers == 2 * 10


def mirrored_thrice(x):
    for _ in (1, 2, 3):
        x = np.cumsum(x, axis=1)[:, ::-1]
    return np.cumsum(x, axis=1)


def test_dead_arrays_give_up_their_shared_memory(force):
    force(Version(Group(256)))
    (launch,) = run(mirrored_thrice, whole(9, 10, 2000))
    assert 8 * 2000 < launch.shared < 2.1 * 8 * 2000


def test_arrays_too_large_for_shared_memory_spill_in_the_same_kernel(simulate, force):
    simulate(TINY)
    force(Version(Group(256)))
    (launch,) = run(mirrored_thrice, whole(9, 9, 5000))
    assert "_scratch" in code(launch) and 0 < launch.shared <= TINY.shared_per_block


def diffuse(row):
    for _ in range(40):
        row = (np.roll(row, 1) + np.roll(row, -1)) / 2
    return row


@pytest.mark.parametrize("size", [4, 32, 128])
def test_a_carried_array_takes_turns_between_two_buffers(force, size):
    def diffuse_rows(x):
        return ark.map(diffuse, x)

    force(Version(Group(size)))
    (launch,) = run(diffuse_rows, floats(40, 200), reference=lambda x: np.array([*map(diffuse, x)]))
    assert launch.shared // (4 * 200 * launch.block[0] // size) == 2
    assert code(launch).count("sync()") <= 3


def test_a_loop_of_small_steps_is_one_block():
    assert kinds(run(diffuse, floats(500))) == ["one block"]


@pytest.mark.parametrize("version", [Version(Group(16)), Version(Group(8, 8))], ids=str)
def test_a_serial_loop_in_a_row_runs_in_one_thread(force, version):
    def smoothed(x):
        h = x.copy()
        for t in range(1, x.shape[0]):
            h[t] += 0.5 * h[t - 1]
        return h

    force(version)
    run(smoothed, floats(70, 5001))


def test_a_row_that_a_loop_walks_along_goes_through_shared_memory():
    def smoothed(x):
        h = x.copy()
        for t in range(1, x.shape[1]):
            h[:, t] += 0.5 * h[:, t - 1]
        return h

    x = floats(8192, 128)
    (launch,) = run(smoothed, x)
    assert 32 * launch.counters.sectors < 1.1 * 2 * x.nbytes


def test_rows_of_rows_get_groups_within_a_group(force):
    def planes(x):
        return ark.map(lambda plane: np.cumsum(plane.max(axis=1)) - plane.sum(), x)

    force(Version(Group(256)))
    x = whole(99, 9, 40, 64)
    (launch,) = run(planes, x, reference=lambda x: x.max(2).cumsum(1) - x.sum((1, 2))[:, None])
    assert len(set(re.findall(r"Group<\d+>", code(launch)))) == 2


def test_a_scan_across_rows_leaves_the_rows_coalesced():
    def running_totals(x):
        return np.cumsum(x.sum(axis=1))

    x = whole(99, 5000, 256)
    assert 32 * sum(launch.counters.sectors for launch in run(running_totals, x)) < 1.1 * x.nbytes


def test_a_long_float32_sum_is_as_good_as_a_pairwise_one(simulate):
    simulate(TINY)
    x = np.full(2**21, 0.1, np.float32)
    total = ark.jit(lambda x: x.sum(), target="sim", strict=True)(x)
    assert abs(total / x.sum(dtype=float) - 1) < 2e-6


def test_a_long_float32_sum_in_tiles_is_accurate_too(force):
    force(Version(Group(1), tiling=Tiling(1, 1, 1, 256, 4)))
    x, y = np.zeros(64, np.float32), np.full(60000, 0.1, np.float32)
    totals = ark.jit(lambda x, y: np.abs(x[:, None] - y).sum(axis=1), "sim", strict=True)(x, y)
    assert abs(totals[0] / y.sum(dtype=float) - 1) < 5e-6


def test_only_a_matrix_product_fuses_its_multiplications():
    def both(a, x):
        return a @ x, x * x + x

    some = run(both, floats(300, 5000), floats(5000))
    assert sum(code(launch).count("fmaf(") for launch in some) == 1
