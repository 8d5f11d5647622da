"""Planted faults other than races, and the lawful code that is most like them."""

import pickle

import numpy as np
import pytest

from arrkernel.errors import CompileError, KernelFault
from arrkernel.sim import Simulator
from tests.sim.harness import ints, launch


def kernel(body):
    return f"""KERNEL(int* x, int zero) {{
        __shared__ int a[64], b[64]; extern __shared__ int more[];
        int i = threadIdx.x;
        {body};
    }}"""


def fault_of(body, **options):
    with pytest.raises(KernelFault) as caught:
        launch(kernel(body), ints(64), 0, **{"block": 64, **options})
    return caught.value


FILL = "a[i] = b[i] = i; __syncthreads();"


@pytest.mark.parametrize(
    "body, kind, text",
    [
        ("x[i + 1] = 0", "bad address", "offset 256 of an allocation (256 bytes)"),
        ("x[i - 1] = 0", "bad address", "offset -4 of"),
        ("x[i] = x[1ll << 33]", "bad address", "offset 34,359,738,368 of"),
        ("((int*)(long long)zero)[i] = 0", "bad address", "a null pointer"),
        ("*(int*)(~0ull - 3 + zero) = 0", "bad address", "in no allocation"),
        ("if (!i) *(int4*)(x + 1 + zero) = {}", "bad address", "misaligned"),
        (f"{FILL} x[i] = a[i + 1] + b[i]", "bad address", "offset 256 of `a`"),
        (f"{FILL} x[i] = b[i - 1] + a[i]", "bad address", "offset -4 of `b`"),
        ("more[i] = 0", "bad address", "(0 bytes, set by the launch)"),
        ("int own[8] = {}; own[i] = i; x[i] = own[zero]", "bad address", "local memory"),
        ("if (i) a[i] = 1; __syncthreads(); x[i] = a[63 - i]", "unwritten shared memory", "of `a`"),
        ("atomicAdd(a, 1)", "unwritten shared memory", "atomically"),
        ("((char*)a)[4 * i + zero] = 1; x[i] = a[i]", "unwritten shared memory", "reads 4 bytes"),
        ("if (i < 16) __syncthreads(); x[i] = 1", "divergent barrier", "has gone past it"),
        ("if (i < 32) __syncthreads(); x[i] = 1", "divergent barrier", "has gone past it"),
        (
            "if (i % 2) { a[i] = 1; __syncthreads(); x[i] = 1; }"
            " else { __syncthreads(); b[i] = 1; }",
            "divergent barrier",
            "different barriers",
        ),
        (
            '_Pragma("unroll 1") for (int j = 0; j < i; j++) __syncthreads(); x[i] = 1',
            "divergent barrier",
            "only some threads",
        ),
        ("x[i] = __shfl_sync(0xffff, i, 0)", "bad mask", "0x0000ffff"),
        ("if (i % 2) i += __shfl_sync(~0u, zero, 1); x[i] = 1", "bad mask", "do not reach it"),
        ("if (i % 2) __syncwarp(); __syncthreads()", "deadlock", "never reach it"),
        ('asm volatile("bar.sync 1, %0;" :: "r"(48 + zero))', "bad barrier", "whole warps"),
        ("while (!*(volatile int*)x)", "deadlock", "spins"),
        ("int n = 0; while (!atomicOr(x, 0)) n++; x[1] = n", "deadlock", "spins"),
        ("while (atomicCAS(x, 0, 1)); __syncthreads(); atomicExch(x, 0)", "deadlock", "waits"),
        ("while (!__syncthreads_or(i == 0 && *(volatile int*)x))", "deadlock", "never comes"),
        ("x[i] = 1; __syncthreads(); a[i] = __ldg(x + 63 - i); b[i] = a[zero]", "race", "__ldg"),
        ("int* p = (int*)malloc(4); free(p + zero); x[i] = *p", "bad address", "been freed"),
        ("free(x)", "bad address", "`free` is given"),
        ("assert(i < 63)", "assertion", "`i < 63` failed"),
        ("if (i == 5) __trap()", "trap", "thread 5 of block 0"),
        ('printf("%s", (char*)8 + zero)', "bad address", "printf reads 0x8"),
        ("((void (*)())(16ll + zero))()", "bad address", "no function"),
    ],
)
def test_planted_fault(body, kind, text):
    fault = fault_of(body)
    assert fault.kind == kind and str(fault).startswith(f"{kind} in kernel `k`")
    assert text in str(fault)
    assert set(fault.lines) == {4} and f"line 4: {body[:40]}" in str(fault)


@pytest.mark.parametrize(
    "body",
    [
        "if (i >= 40) return; a[i] = 1; __syncthreads(); x[i] = a[39 - i]",
        "if (i >= 40) { x[i] = 1; return; } a[i] = 1; __syncthreads(); atomicAdd(x + i, a[39 - i])",
        "if (i >= 20) return; x[i] = __shfl_sync(~0u, 1, 0)",
        "if (blockIdx.x == zero) __syncthreads(); x[i] = 1",
        "int n = 0; while (n < 3000000 && !*(volatile int*)(x + 63)) n++; if (!i) x[0] = n > 0",
        "if (!i) { for (int j = 0; j < 3; j++) a[j + zero] = 1; } __syncthreads();"
        'int4 v; asm("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"'
        ': "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)'
        ': "l"(__cvta_generic_to_shared(a)) : "memory"); x[i] = v.x * v.y * v.z',
    ],
)
def test_lawful_code(body):
    x = ints(64)
    launch(kernel(body), x, 0, block=32 if "3000000" in body else 64)
    assert x[0] == 1


def test_waiting_for_a_slow_thread_is_no_deadlock():
    source = """KERNEL(volatile int* x, int trips) {
        if (threadIdx.x == 37) {
            unsigned v = 1;
            for (int j = 0; j < trips; j++) v = v * v + j;
            x[0] = v | 1;
        }
        else while (!x[0]);
    }"""
    x = ints(1)
    launch(source, x, 1_000_000, block=64)
    assert x[0] % 2 == 1


def test_shared_memory_is_unwritten_again_in_the_next_block():
    body = "if (atomicAdd(x, 0) < 64) a[i] = 1; __syncthreads(); atomicAdd(x, a[63 - i])"
    assert fault_of(body, grid=2, resident_blocks=1).kind == "unwritten shared memory"


def test_a_shuffle_from_a_lane_outside_the_mask_gives_garbage():
    x = ints(64)
    launch(kernel("if (i < 16) x[i] = __shfl_down_sync(0xffff, i, 8)"), x, 0)
    assert x[:8].tolist() == list(range(8, 16)) and np.isnan(x[8:16].view("f4")).all()


def test_endless_recursion_overflows_the_stack():
    source = """__device__ __noinline__ int down(int* x, int n) {
        return *x ? 1 : down(x, n + 1) / n;
    }
    KERNEL(int* x) { *x = down(x, 1); }"""
    with pytest.raises(KernelFault, match="outside the thread's stack"):
        launch(source, ints(1), block=1)


def test_a_fault_in_an_inlined_function_quotes_its_caller():
    source = """__device__ int fetch(int* p) {
        return p[100];
    }
    KERNEL(int* x) {
        x[threadIdx.x] = fetch(x);
    }"""
    with pytest.raises(KernelFault) as caught:
        launch(source, ints(8), block=(2, 2))
    assert "thread (0, 0, 0) of block 0 reads 4 bytes\n    line 2: return p[100];\n" in str(
        caught.value
    )
    assert "from line 5: x[threadIdx.x] = fetch(x);" in str(caught.value)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.kind, copy.threads, str(copy)) == (
        "bad address",
        caught.value.threads,
        str(caught.value),
    )


def test_use_after_free_and_the_next_launch():
    simulator, source = Simulator(), "KERNEL(int* x) { x[threadIdx.x] = 3; }"
    dangling = simulator.allocate(128).address
    kept = simulator.allocate(128)
    with pytest.raises(KernelFault, match="has been freed"):
        launch(source, dangling, simulator=simulator)
    assert launch(source, kept.address, simulator=simulator).counters.bytes_written == 128


@pytest.mark.parametrize(
    "options, text",
    [
        ({"block": 1025}, "a block must be"),
        ({"block": (32, 33)}, "1056 threads"),
        ({"block": (1, 1, 65)}, "a block must be"),
        ({"grid": 0}, "a grid must be"),
        ({"grid": (1, 65536)}, "a grid must be"),
        ({"shared": 232448 - 255}, "232,192 are left"),
        ({"shared": -4}, "dynamic shared"),
    ],
)
def test_launches_that_hardware_refuses(options, text):
    fault = fault_of("a[i] = 1; __syncthreads(); x[i] = a[zero]", **options)
    assert fault.kind == "launch" and text in str(fault)


def test_launch_bounds_registers_and_static_shared_memory():
    bounded = 'extern "C" __global__ void __launch_bounds__(64) k() {}'
    with pytest.raises(KernelFault, match="65 threads, and at most 64"):
        launch(bounded, block=65)
    with pytest.raises(KernelFault, match="takes 0 arguments, and got 1"):
        launch(bounded, 1)
    greedy = """KERNEL(volatile int* x) {
        int v[100];
        #pragma unroll
        for (int j = 0; j < 100; j++) v[j] = x[j];
        #pragma unroll
        for (int j = 0; j < 100; j++) x[j] = v[99 - j];
    }"""
    launch(greedy, ints(100), block=256)
    with pytest.raises(KernelFault, match="it can have 64"):
        launch(greedy, ints(100), block=1024)
    with pytest.raises(CompileError, match="static shared memory"):
        launch("KERNEL() { __shared__ volatile char big[49153]; big[threadIdx.x] = 1; }")
