"""Counts that can be worked out by hand."""

import numpy as np
import pytest

from tests.sim.harness import ints, launch, line_of


@pytest.mark.parametrize(
    "index, sectors",
    [
        ("i", 4),
        ("i + 1", 5),
        ("2 * i", 8),
        ("8 * i", 32),
        ("0", 1),
        ("31 - i", 4),
        ("i * 9 % 32", 4),
    ],
)
def test_sectors_of_a_load(index, sectors):
    source = f"KERNEL(int* x, int* y) {{ int i = threadIdx.x; y[i] = x[{index}]; }}"
    counters = launch(source, ints(256), ints(32)).counters
    assert (counters.bytes_read, counters.bytes_written) == (128, 128)
    assert counters.sectors == sectors + 4


def test_only_lanes_that_run_are_counted():
    source = """KERNEL(float4* x, float4* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = x[i];
    }"""
    counters = launch(source, ints(4004), ints(4004), 1001, grid=9, block=128).counters
    assert (counters.bytes_read, counters.bytes_written) == (16016, 16016)
    assert (counters.sectors, counters.divergent_branches) == (2 * 501, 1)


@pytest.mark.parametrize(
    "kind, index, conflicts",
    [
        ("float", "i", 0),
        ("float", "7", 0),
        ("float", "2 * i", 1),
        ("float", "32 * i", 31),
        ("float", "33 * i", 0),
        ("float", "i / 8 * 32", 3),
        ("char", "i", 0),
        ("char", "128 * (i % 2)", 1),
        ("double", "i", 0),
        ("double", "2 * i", 2),
        ("float4", "i", 0),
        ("float4", "2 * i", 4),
    ],
)
def test_bank_conflicts(kind, index, conflicts):
    source = f"""KERNEL({kind}* x) {{
        __shared__ {kind} tile[1056];
        int i = threadIdx.x;
        for (int j = i; j < 1056; j += 32) tile[j] = x[j];
        __syncthreads();
        x[i] = tile[{index}];
    }}"""
    counters = launch(source, ints(4 * 1056)).counters
    assert (counters.bank_conflicts, counters.shared_accesses) == (conflicts, 34)


def test_atomics_and_polls_are_counted_apart():
    source = """KERNEL(int* total, volatile int* flag) { atomicAdd(total, *flag); }"""
    counters = launch(source, ints(1), ints(1), grid=3, block=50).counters
    assert (counters.atomics, counters.polls) == (150, 150)
    assert counters.bytes_read == counters.bytes_written == counters.sectors == 0


def test_constant_and_local_memory_are_not_global_traffic():
    source = """__constant__ int table[32] = {1, 2, 3};
    KERNEL(int* out) {
        int own[32];
        for (int j = 0; j < 32; j++) own[j] = table[j];
        out[threadIdx.x] = own[threadIdx.x];
    }"""
    out = ints(32)
    counters = launch(source, out).counters
    assert out[:4].tolist() == [1, 2, 3, 0]
    assert (counters.bytes_read, counters.bytes_written, counters.sectors) == (0, 128, 4)


def test_counters_by_line():
    source = """__device__ float fetch(const float* x, int i) {
        return x[8 * i];
    }
    KERNEL(const float* x, float* y) {
        __shared__ float tile[64];
        tile[threadIdx.x] = fetch(x, threadIdx.x);
        for (int step = 32; step; step /= 2) {
            __syncthreads();
            if (threadIdx.x < step) tile[threadIdx.x] += tile[threadIdx.x + step];
        }
        if (threadIdx.x == 0) y[blockIdx.x] = tile[0];
    }"""
    y = np.zeros(3, "f4")
    completion = launch(source, np.ones(512, "f4"), y, grid=3, block=64)
    lines = completion.line_counters
    assert y.tolist() == [64] * 3
    assert lines[line_of(source, "x[8 * i]")].sectors == 3 * 64
    assert lines[line_of(source, "__syncthreads")].barriers == 3 * 6
    assert lines[line_of(source, "< step")].divergent_branches == 3 * 5
    assert lines[line_of(source, "y[blockIdx")].bytes_written == 3 * 4
    assert sum(each.instructions for each in lines.values()) == completion.counters.instructions


def test_lanes_meet_again_after_branches_loops_and_calls():
    source = """__device__ __noinline__ int slow(int n) {
        int s = 0;
        while (n--) s += s / 2 + n;
        return s;
    }
    KERNEL(int* x, int* masks) {
        int i = threadIdx.x, v = 0;
        #pragma unroll 1
        for (int trip = 0; trip < 4; trip++) {
            masks[32 * trip + i] = __activemask();
            if (__builtin_expect((i + trip) % 5 == 0, 0)) { v += slow(i); continue; }
            for (int j = 0; j < i; j++) v += x[j];
        }
        masks[128 + i] = __activemask() | v;
    }"""
    masks = ints(160)
    launch(source, ints(32), masks)
    assert (masks == -1).all()


def test_thread_instructions():
    source = """KERNEL(int* x) { asm volatile("{ .reg .b32 a; REPEAT }"); }"""
    few, more = (
        launch(source.replace("REPEAT", "mov.b32 a, 1; " * n), ints(1), grid=2, block=40)
        for n in (1, 11)
    )
    assert (few.counters.instructions, more.counters.instructions) == (2 * 80, 12 * 80)
