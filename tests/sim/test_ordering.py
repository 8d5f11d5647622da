"""Patterns of synchronisation pass on every schedule, and fail on all if a piece is missing."""

import numpy as np
import pytest

from arrkernel.errors import KernelFault
from tests.sim.harness import ints, launch, line_of

SEEDS = range(4)


def races(source, *arguments, **options):
    for seed in SEEDS:
        copies = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
        with pytest.raises(KernelFault) as caught:
            launch(source, *copies, seed=seed, **options)
        assert caught.value.kind == "race"
    return caught.value


REVERSE = """KERNEL(int* x) {
    __shared__ int tile[64];
    int i = threadIdx.x;
    tile[i] = x[i];
    FIRST;
    int v = tile[i ^ FLIP];
    SECOND;
    tile[i] = v + 1;
    __syncthreads();
    x[i] = tile[63 - i];
}"""


def reverse(first, second, flip):
    return REVERSE.replace("FIRST", first).replace("SECOND", second).replace("FLIP", str(flip))


@pytest.mark.parametrize(
    "first, second, flip",
    [
        ("__syncthreads()", "__syncthreads()", 63),
        ("__syncwarp()", "__syncwarp()", 31),
        ("__syncwarp(255 << (i & 24))", "__syncwarp(255 << (i & 24))", 7),
        ("__syncwarp()", "v = __shfl_sync(~0u, v, i)", 31),
    ],
)
def test_exchange_through_shared_memory(first, second, flip):
    for seed in SEEDS:
        x = np.arange(64, dtype="i4")
        launch(reverse(first, second, flip), x, block=64, seed=seed)
        assert (x == (np.arange(64)[::-1] ^ flip) + 1).all()


@pytest.mark.parametrize(
    "first, second, flip",
    [
        ("", "__syncthreads()", 63),
        ("if (i > 31) __nanosleep(9)", "__syncthreads()", 32),
        ("__syncthreads()", "", 63),
        ("", "__syncwarp()", 1),
        ("__syncwarp()", "", 1),
        ("__syncwarp()", "__syncthreads()", 32),
        ("__syncwarp(255 << (i & 24))", "__syncthreads()", 8),
        ("__threadfence()", "__syncthreads()", 63),
        ("__any_sync(~0u, i)", "__syncthreads()", 1),
    ],
)
def test_a_missing_or_too_narrow_barrier(first, second, flip):
    races(reverse(first, second, flip), ints(64), block=64)


def test_a_race_names_both_threads_both_lines_and_the_address():
    source = """KERNEL(int* out) {
        __shared__ int tile[64];
        tile[threadIdx.x] = 1;
        __syncthreads();
        if (threadIdx.x == 3) tile[9] = 2;
        if (threadIdx.x == 40) *out = tile[9];
    }"""
    fault = races(source, ints(1), block=64)
    assert {(party.thread[0], party.line) for party in fault.threads} == {(3, 5), (40, 6)}
    assert sorted(fault.lines) == [5, 6] and fault.address == 36
    for part in (
        "race in kernel `k`: shared memory at 0x24, offset 36 of `tile` (256 bytes)",
        "thread 3 of block 0 writes 4 bytes\n    line 5: if (threadIdx.x == 3) tile[9] = 2;",
        "thread 40 of block 0 reads 4 bytes\n    line 6: if (threadIdx.x == 40) *out = tile[9];",
    ):
        assert part in str(fault)


@pytest.mark.parametrize(
    "body, grid",
    [
        ("x[0] = i", 1),
        ("x[0] += 1", 1),
        ("x[i] = x[i + 1]", 1),
        ("if (threadIdx.x == 0) x[0] = i", 50),
        ("int v = x[64 * (blockIdx.x ^ 1)]; __syncthreads(); x[i] = v", 2),
        ("if (i == 0) x[0] = 0; atomicAdd(x, 1)", 1),
        ("atomicAdd(x, 1); x[i + 1] = x[0]", 1),
        ("atomicAdd_block(x, 1)", 2),
        ("if (i == 0) x[0] = 1; if (i == 33) ((char*)x)[3] = 2", 1),
        ("if (i == 0) *(int4*)x = {}; if (i == 33) x[9] = ((short*)x)[7]", 1),
        ("int v = x[0]; __syncwarp(); if (i == 63) x[0] = 1; x[i + 1] = v", 1),
    ],
)
def test_races_in_global_memory(body, grid):
    source = f"KERNEL(int* x) {{ int i = blockIdx.x * 64 + threadIdx.x; {body}; }}"
    races(source, ints(129), grid=grid, block=64)


@pytest.mark.parametrize(
    "body",
    [
        "((char*)x)[i] = 1",
        "x[i] = 0; ((char*)x)[4 * i + 1] = 1; x[i] += 1",
        "x[i + 1] = x[0]",
        "x[i] = 1; __syncthreads(); int v = x[i ^ 63]; __syncthreads(); x[i] = v",
        "*(volatile int*)x = i; atomicAdd(x, 1)",
        "atomicAdd_block(x + blockIdx.x, 1)",
    ],
)
def test_no_race_in_global_memory(body):
    source = f"KERNEL(int* x) {{ int i = blockIdx.x * 64 + threadIdx.x; {body}; }}"
    for seed in SEEDS:
        x = ints(385)
        x[0] = 1
        launch(source, x, grid=6, block=64, seed=seed)
        assert x.any()


HEADER = r"""
__device__ void release(int* p, int v) {
    asm volatile("st.release.gpu.b32 [%0], %1;" :: "l"(p), "r"(v) : "memory");
}
__device__ int acquire(int* p) {
    int v;
    asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(v) : "l"(p) : "memory");
    return v;
}
__device__ void set(int* p, int v) { *(volatile int*)p = v; }
__device__ int get(int* p) { return *(volatile int*)p; }
"""


def message(send, receive):
    return (
        HEADER
        + f"""KERNEL(int* data, int* flag) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i == 0) {{ data[0] = 42; {send}; }}
        if (i == 1) {{ {receive}; data[1] = data[0]; }}
    }}"""
    )


@pytest.mark.parametrize("grid, block", [(2, 1), (1, 2)])
@pytest.mark.parametrize(
    "send, receive",
    [
        ("release(flag, 1)", "while (!acquire(flag)) __nanosleep(20)"),
        ("__threadfence(); set(flag, 1)", "while (!get(flag)); __threadfence()"),
        ("__threadfence(); atomicExch(flag, 1)", "while (!acquire(flag))"),
        ("release(flag, 1); atomicAdd(flag, 1)", "while (atomicOr(flag, 0) < 2); __threadfence()"),
    ],
)
def test_message_passing(send, receive, grid, block):
    for seed in SEEDS:
        data = ints(2)
        launch(message(send, receive), data, ints(1), grid=grid, block=block, seed=seed)
        assert data[1] == 42


@pytest.mark.parametrize(
    "send, receive",
    [
        ("set(flag, 1)", "while (!acquire(flag))"),
        ("atomicExch(flag, 1); __threadfence()", "while (!acquire(flag))"),
        ("release(flag, 1)", "while (!get(flag))"),
        ("__threadfence_block(); set(flag, 1)", "while (!acquire(flag))"),
        ("release(flag, 1)", "while (!get(flag)); __threadfence_block()"),
        ("__threadfence(); data[0] = 43; set(flag, 1)", "while (!acquire(flag))"),
    ],
)
def test_message_passing_with_a_fence_missing(send, receive):
    races(message(send, receive), ints(2), ints(1), grid=2, block=1)


def test_a_block_fence_suffices_inside_a_block():
    data = ints(2)
    fence = "__threadfence_block()"
    launch(
        message(f"{fence}; set(flag, 1)", f"while (!get(flag)); {fence}"), data, ints(1), block=2
    )
    assert data[1] == 42


LAST_BLOCK = """KERNEL(int* partial, unsigned* count, int* total) {
    __shared__ bool is_last;
    partial[blockIdx.x * blockDim.x + threadIdx.x] = blockIdx.x;
    BEFORE;
    if (threadIdx.x == 0) {
        RELEASE;
        is_last = atomicInc(count, gridDim.x - 1) == gridDim.x - 1;
    }
    __syncthreads();
    if (!is_last) return;
    ACQUIRE;
    int sum = 0;
    for (int i = threadIdx.x; i < gridDim.x * blockDim.x; i += blockDim.x) sum += partial[i];
    atomicAdd(total, sum);
    __syncthreads();
    partial[threadIdx.x] = 0;
}"""


def last_block(before, release, acquire):
    return (
        LAST_BLOCK.replace("BEFORE", before).replace("RELEASE", release).replace("ACQUIRE", acquire)
    )


@pytest.mark.parametrize(
    "fences",
    [
        ("__syncthreads()", "__threadfence()", "__threadfence()"),
        ("__syncthreads()", "__threadfence()", ""),
        ("__threadfence(); __syncthreads()", "__threadfence()", ""),
        ("__threadfence(); __syncthreads()", "", "__threadfence()"),
    ],
)
def test_the_last_block_finishes(fences):
    for seed, grid in enumerate([1, 5, 2000]):
        count, total = ints(1), ints(1)
        launch(last_block(*fences), ints(64 * grid), count, total, grid=grid, block=64, seed=seed)
        assert (count[0], total[0]) == (0, 64 * sum(range(grid)))


@pytest.mark.parametrize(
    "fences",
    [("__syncthreads()", "", "__threadfence()"), ("", "__threadfence()", "__threadfence()")],
)
def test_the_last_block_with_a_piece_missing(fences):
    races(last_block(*fences), ints(64 * 9), ints(1), ints(1), grid=9, block=64)


LOOK_BACK = (
    HEADER
    + """KERNEL(int* x, int* ticket, int* flags, int* sums, int* prefixes) {
    __shared__ int tile, before, warp_sums[2];
    if (threadIdx.x == 0) tile = TICKET;
    __syncthreads();
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, v = x[64 * tile + threadIdx.x];
    for (int step = 1; step < 32; step *= 2) {
        int lower = __shfl_up_sync(~0u, v, step);
        if (lane >= step) v += lower;
    }
    if (lane == 31) warp_sums[warp] = v;
    __syncthreads();
    if (warp == 0) {
        int sum = warp_sums[0] + warp_sums[1], prefix = 0;
        if (lane == 0) { sums[tile] = sum; PUBLISH(flags + tile, 1); }
        for (int other = tile - 1 - lane;; other -= 32) {
            int flag = 2;
            if (other >= 0) while (!(flag = acquire(flags + other)));
            int value = other < 0 ? 0 : flag == 2 ? prefixes[other] : sums[other];
            unsigned done = __ballot_sync(~0u, flag == 2);
            prefix += __reduce_add_sync(~0u, !done || lane < __ffs(done) ? value : 0);
            if (done) break;
        }
        if (lane == 0) { before = prefix; prefixes[tile] = prefix + sum; PUBLISH(flags + tile, 2); }
    }
    __syncthreads();
    x[64 * tile + threadIdx.x] = before + v + (warp ? warp_sums[0] : 0);
}"""
)


def look_back(ticket="atomicAdd(ticket, 1)", publish="release", tiles=300):
    source = LOOK_BACK.replace("TICKET", ticket).replace("PUBLISH", publish)
    x = np.random.default_rng(0).integers(0, 100, 64 * tiles, "i4")
    return source, x, ints(1), ints(tiles), ints(tiles), ints(tiles)


@pytest.mark.parametrize("resident", [1, 4, 100])
def test_decoupled_look_back(resident):
    for seed in SEEDS:
        source, x, *state = look_back()
        want = x.cumsum()
        launch(source, x, *state, grid=300, block=64, seed=seed, resident_blocks=resident)
        assert (x == want).all()


def test_look_back_without_release():
    source, *arguments = look_back(publish="set")
    assert line_of(source, "int value") in races(source, *arguments, grid=300, block=64).lines


def test_look_back_without_tickets_deadlocks():
    source, *arguments = look_back(ticket="blockIdx.x")
    with pytest.raises(KernelFault, match="blocks cannot start") as caught:
        launch(source, *arguments, grid=300, block=64)
    assert caught.value.kind == "deadlock" and "while (!(flag" in str(caught.value)


LOCK = """KERNEL(int* locks, int* counts, int bins) {
    int bin = (blockIdx.x * blockDim.x + threadIdx.x) % bins;
    while (atomicCAS(locks + bin, 0, 1));
    ACQUIRE;
    counts[bin] += 1;
    RELEASE;
    atomicExch(locks + bin, 0);
}"""


@pytest.mark.parametrize("bins", [1, 5, 640])
def test_spin_locks_between_lanes_of_one_warp(bins):
    source = LOCK.replace("ACQUIRE", "__threadfence()").replace("RELEASE", "__threadfence()")
    for seed in SEEDS:
        counts = ints(bins)
        launch(source, ints(bins), counts, bins, grid=20, block=64, seed=seed)
        assert (counts == 1280 // bins).all()


@pytest.mark.parametrize("acquire, release", [("", "__threadfence()"), ("__threadfence()", "")])
def test_a_spin_lock_without_a_fence(acquire, release):
    source = LOCK.replace("ACQUIRE", acquire).replace("RELEASE", release)
    races(source, ints(1), ints(1), 1, grid=2, block=1)


def test_order_is_transitive_through_other_blocks():
    source = (
        HEADER
        + """KERNEL(int* data, int* flags) {
        int b = blockIdx.x;
        if (b == 0) data[threadIdx.x] = 7;
        if (b > 0 && threadIdx.x == 40) while (!acquire(flags + b - 1));
        __syncthreads();
        if (threadIdx.x == 9) release(flags + b, 1);
        if (b == 3) data[63 - threadIdx.x] += 1;
    }"""
    )
    for seed in SEEDS:
        data = ints(64)
        launch(source, data, ints(4), grid=4, block=64, seed=seed)
        assert (data == 8).all()


def test_a_shuffle_passes_a_flag_on_to_lanes_that_fence():
    source = """KERNEL(int* partial, int* count, int* total) {
        int lane = threadIdx.x, arrived;
        partial[32 * blockIdx.x + lane] = 1;
        __threadfence();
        __syncwarp();
        if (lane == 0) arrived = atomicAdd(count, 1);
        if (__shfl_sync(~0u, arrived, 0) < gridDim.x - 1) return;
        __threadfence(); // acquire
        for (int i = lane; i < 32 * gridDim.x; i += 32) atomicAdd(total, partial[i]);
    }"""
    total = ints(1)
    launch(source, ints(320), ints(1), total, grid=10)
    assert total[0] == 320
    races(source.replace("__threadfence(); //", "//"), ints(320), ints(1), total, grid=10)


def test_named_barriers_order_only_their_threads():
    source = """KERNEL(int* out) {
        __shared__ int tile[32];
        int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        if (warp == 0) { tile[lane] = lane; asm volatile("bar.arrive 1, 64;" ::: "memory"); }
        if (warp == 1) asm volatile("bar.sync 1, 64;" ::: "memory");
        if (warp == 1) out[lane] = tile[31 - lane];
        if (warp == 2) tile[lane] = 0;
    }"""
    out = ints(32)
    launch(source, out, block=64)
    assert out.tolist() == list(range(31, -1, -1))
    races(source, out, block=96)


def test_schedules_depend_on_the_seed_alone():
    def order(seed):
        out = ints(65)
        source = """KERNEL(int* out) {
            if (threadIdx.x % 32 == 0) out[1 + atomicAdd(out, 1)] = blockIdx.x * 128 + threadIdx.x;
        }"""
        launch(source, out, grid=16, block=128, seed=seed)
        return tuple(out[1:])

    assert order(1) == order(1)
    assert len({order(seed) for seed in SEEDS}) == len(SEEDS)
    assert sorted(order(1)) == list(range(0, 2048, 32)) != list(order(1))
