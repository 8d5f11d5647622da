"""Ordinary CUDA C++ with known answers."""

import numpy as np
import pytest
import scipy.special

from arrkernel.sim import Simulator
from tests.sim.harness import KERNEL, ints, launch

MATH = {
    **{
        name: getattr(np, name)
        for name in ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt"]
    },
    **{
        name: getattr(np, name)
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc", "rint"]
    },
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    **{name: getattr(scipy.special, name) for name in ["erf", "erfinv", "exp10"]},
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY_MATH = {
    "pow": np.power,
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "fmod": np.fmod,
    "fmin": np.fmin,
    "copysign": np.copysign,
}


@pytest.mark.parametrize("kind, dtype", [("float", np.float32), ("double", np.float64)])
def test_the_math_library(kind, dtype):
    generator = np.random.default_rng(0)
    x = generator.normal(size=256) * 10.0 ** generator.integers(-3, 3, 256)
    x[:8] = 0, 1, -1, np.inf, np.nan, 1e30, -3e7, 1e-30
    x, y = x.astype(dtype), generator.normal(size=256).astype(dtype)
    calls = [f"{name}(x[i])" for name in MATH] + [f"{name}(x[i], y[i])" for name in BINARY_MATH]
    body = "".join(f"out[{256 * n} + i] = {call};" for n, call in enumerate(calls))
    out = np.zeros((len(calls), 256), dtype)
    source = f"KERNEL({kind}* x, {kind}* y, {kind}* out) {{ int i = threadIdx.x; {body} }}"
    launch(source, x, y, out, block=256)
    with np.errstate(all="ignore"):
        wide = x.astype(float), y.astype(float)
        wanted = [f(wide[0]) for f in MATH.values()] + [f(*wide) for f in BINARY_MATH.values()]
        for call, got, want in zip(calls, out, np.array(wanted).astype(dtype)):
            limits = np.finfo(dtype)
            np.testing.assert_allclose(got, want, 6 * limits.eps, limits.tiny, err_msg=call)


def test_special_functions_and_fast_intrinsics():
    x, out = np.linspace(0.3, 3, 32, dtype="f4"), np.zeros((10, 32), "f4")
    calls = (
        "tgammaf(v) lgamma(4.+v) erfcf(v) j0f(v/2) normcdff(v) __expf(v) __sinf(v/2) __log2f(4+v)"
    )
    calls = [*calls.split(), "__fdividef(1, v)", "__powf(v, 1.5f)"]
    body = "".join(f"out[{32 * n} + threadIdx.x] = {call};" for n, call in enumerate(calls))
    launch(f"KERNEL(float* x, float* out) {{ float v = x[threadIdx.x]; {body} }}", x, out)
    special = scipy.special
    want = [special.gamma(x), special.gammaln(4 + x), special.erfc(x), special.j0(x / 2)]
    want += [special.ndtr(x), np.exp(x), np.sin(x / 2), np.log2(4 + x), 1 / x, x**1.5]
    np.testing.assert_allclose(out, want, 3e-6)


def test_three_dimensional_grids_and_blocks():
    out = ints((2, 3, 4, 3, 5, 7, 6))
    source = """KERNEL(uint3* out) {
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        out[2 * (block * 105 + thread)] = blockIdx;
        out[2 * (block * 105 + thread) + 1] = threadIdx;
    }"""
    launch(source, out, grid=(4, 3, 2), block=(7, 5, 3))
    assert (out[..., [2, 1, 0, 5, 4, 3]] == np.moveaxis(np.indices(out.shape[:-1]), 0, -1)).all()


def test_narrow_and_vector_accesses_with_cache_hints():
    small, out = np.arange(-64, 64, dtype="i1"), np.zeros((32, 2), "i8")
    source = """KERNEL(const char4* __restrict__ small, longlong2* out) {
        char4 c = small[threadIdx.x];
        short s = __ldcs((const short*)small + threadIdx.x);
        unsigned char u = __ldcg((const unsigned char*)small + threadIdx.x);
        __stwt(out + threadIdx.x, make_longlong2(c.x * c.w, s + u));
    }"""
    launch(source, small, out)
    assert (out[:, 0] == small[::4].astype(int) * small[3::4]).all()
    assert (out[:, 1] == small.view("i2")[:32].astype(int) + small.view("u1")[:32]).all()


def test_parameters_of_every_width_and_a_struct():
    out, pair = np.zeros(8), np.array([1.5, 2.5, 3.5]).tobytes()
    source = """struct Three { double at[3]; };
    KERNEL(bool a, signed char b, double* out, short c, Three t, float d, unsigned long long e,
           const __grid_constant__ Three u, int i) {
        out[0] = a; out[1] = b; out[2] = c; out[3] = t.at[i]; out[4] = d; out[5] = e;
        out[6] = u.at[i - 1];
    }"""
    launch(source, True, -5, out, -300, pair, 0.25, 2**63, pair, 2, block=1)
    assert out.tolist() == [1, -5, -300, 3.5, 0.25, 2.0**63, 2.5, 0]


def test_one_generic_pointer_reaches_every_space():
    out = ints(32)
    source = """__device__ int table[32] = {7};
    __constant__ int constants[2] = {40, 41};
    __device__ __noinline__ int fetch(const int* p) { return *p + 1000 * __isShared(p); }
    KERNEL(int* out) {
        __shared__ int tile[32];
        int i = threadIdx.x, own[4] = {i, 2 * i, 3 * i, 4 * i};
        tile[i] = -i;
        const int* choices[4] = {tile + i, own + i % 3, table + i / 16, constants + 1};
        out[i] = fetch(choices[i % 4]);
    }"""
    launch(source, out)
    assert out.tolist() == [[1000 - i, (i % 3 + 1) * i, 7 * (i < 16), 41][i % 4] for i in range(32)]


def test_recursion_function_pointers_and_virtual_calls():
    out = ints((3, 32))
    source = """struct Pair { long long a; char b; };
    __device__ __noinline__ int fibonacci(int n) {
        return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    }
    __device__ __noinline__ int twice(int n) { return 2 * n; }
    __device__ __noinline__ Pair swap(Pair p) { return {p.b, (char)p.a}; }
    __device__ int (*functions[2])(int) = {fibonacci, twice};
    struct Base { __device__ virtual int get() { return 1; } };
    struct Derived : Base { __device__ int get() override { return 2; } };
    __device__ __noinline__ int ask(Base* base) { return base->get(); }
    KERNEL(int* out) {
        int i = threadIdx.x;
        Base base; Derived derived;
        out[i] = functions[i % 2](i / 2);
        out[32 + i] = swap({i, 9}).b + swap({i, 9}).a;
        out[64 + i] = ask(i % 3 ? &base : &derived);
    }"""
    launch(source, out)
    assert out[0, ::2].tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610]
    assert out[0, 1::2].tolist() == list(range(0, 32, 2))
    assert out[1].tolist() == list(range(9, 41))
    assert out[2].tolist() == [1 if i % 3 else 2 for i in range(32)]


def test_loops_with_continue_break_and_goto():
    def reference(i):
        total = 0
        for a in range(i):
            if a % 3 == 1:
                continue
            for b in range(a):
                if total > 40 * i:
                    return -total
                if b == i // 4:
                    break
                total += [a, 2 * b, 5, a ^ b, 1][(a + b) % 5]
        return total

    out = ints(70)
    source = """KERNEL(int* out) {
        int i = threadIdx.x, total = 0;
        for (int a = 0; a < i; a++) {
            if (a % 3 == 1) continue;
            for (int b = 0; b < a; b++) {
                if (total > 40 * i) { total = -total; goto done; }
                if (b == i / 4) break;
                switch ((a + b) % 5) {
                    case 0: total += a; break;
                    case 1: total += 2 * b; break;
                    case 2: total += 4;
                    default: total += 1; break;
                    case 3: total += a ^ b;
                }
            }
        }
        done: out[i] = total;
    }"""
    launch(source, out, block=70)
    assert out.tolist() == [reference(i) for i in range(70)]


def test_a_jump_table():
    out = ints(32)
    source = r"""KERNEL(int* out) {
        asm("{ table: .branchtargets zero, one, two; brx.idx %1, table;\n"
            "zero: mov.b32 %0, 10; bra end; one: mov.b32 %0, 20; bra end;"
            "two: mov.b32 %0, 30; end: }"
            : "=r"(out[threadIdx.x]) : "r"(threadIdx.x % 3));
    }"""
    assert launch(source, out).counters.divergent_branches == 1
    assert out.tolist() == [10 + 10 * (i % 3) for i in range(32)]


def test_wide_integers():
    a, out = np.arange(32, dtype="u8") * 0x0765432107654321 + 5, np.zeros(32, "u8")
    launch(
        """KERNEL(unsigned long long* a, unsigned long long* out) {
            unsigned long long v = a[threadIdx.x];
            out[threadIdx.x] = __umul64hi(v, v) % 1000003 + v / 7 + __ffsll(v);
        }""",
        a,
        out,
    )
    assert out.tolist() == [
        (v * v >> 64) % 1000003 + v // 7 + (v & -v).bit_length() for v in a.tolist()
    ]


@pytest.mark.parametrize("space", ["global", "shared"])
def test_atomics(space):
    cells, wide, real = ints(10), np.zeros(2, "u8"), np.zeros(2)
    cells[[2, 4]] = 1000, -1
    source = f"""KERNEL(int* cells, unsigned long long* wide, double* real) {{
        __shared__ int own[10];
        int i = threadIdx.x, *at = {"own" if space == "shared" else "cells"};
        if (i < 10) own[i] = cells[i];
        __syncthreads();
        atomicAdd(at, i); atomicSub(at + 1, 2); atomicMin(at + 2, 50 - i); atomicMax(at + 3, i);
        atomicAnd(at + 4, ~(1 << i % 8)); atomicOr(at + 5, 1 << i % 8);
        atomicInc((unsigned*)at + 6, 6); atomicDec((unsigned*)at + 7, 6);
        atomicAdd((float*)at + 8, 0.5f);
        for (int old = 0, seen; (seen = atomicCAS(at + 9, old, old + 3)) != old;) old = seen;
        atomicAdd(wide, 1ull << 40); atomicXor(wide + 1, i + 1ull); atomicAdd(real, 0.25);
        __syncthreads();
        if (i < 10) cells[i] = at[i];
    }}"""
    counters = launch(source, cells, wide, real, block=100).counters
    fifty = int(np.float32(50).view("i4"))
    assert cells.tolist() == [4950, -200, -49, 99, -256, 255, 100 % 7, -100 % 7, fifty, 300]
    assert wide.tolist() == [100 << 40, 100] and real[0] == 25
    assert counters.atomics > 1300


def test_printf(capsys):
    source = r"""KERNEL() {
        printf("%d|%5u|%-3x|%lld|%c|%s|%.2f|%e|%*d|%hhd|100%%\n", -(int)threadIdx.x, 7u, 255,
               -1ll << 40, 'z', "text", 1.005f * 2, 1e10, 3, 4, 257);
    }"""
    completion = launch(source, block=2)
    rest = "|    7|ff |-1099511627776|z|text|2.01|1.000000e+10|  4|1|100%\n"
    assert capsys.readouterr().out == completion.output == f"0{rest}-1{rest}"


def test_kernels_of_one_source_share_its_variables():
    source = f"""__device__ int total = 5;
    {KERNEL}() {{ atomicAdd(&total, 1); }}
    {KERNEL}_read(int* out) {{ *out = total; }}"""
    simulator, out = Simulator(), ints(1)
    add, read = simulator.load(source, "k"), simulator.load(source, "k_read")
    result = simulator.allocate(4)
    add.launch((2, 1, 1), (10, 1, 1), 0, [])
    read.launch((1, 1, 1), (1, 1, 1), 0, [result.address])
    simulator.download(result.address, out)
    assert out[0] == 25
    simulator.load(source, "k_read").launch((1, 1, 1), (1, 1, 1), 0, [result.address])
    simulator.download(result.address, out)
    assert out[0] == 5


def test_the_device_heap():
    out = ints(64)
    source = """KERNEL(int* out, int n) {
        int i = threadIdx.x, *own = new int[i + 1];
        for (int j = 0; j <= i; j++) own[j] = j;
        out[i] = own[i / 2] + 1000 * !malloc(n);
        delete[] own;
    }"""
    launch(source, out, 2**24, block=64)
    assert (out == np.arange(64) // 2 + 1000).all()


def test_cache_policies():
    x = np.arange(32, dtype="i4")
    source = r"""KERNEL(int* x) {
        long long policy; int v;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.b32 %0, [%1], %2;"
            : "=r"(v) : "l"(x + threadIdx.x), "l"(policy));
        x[threadIdx.x] = -v;
    }"""
    launch(source, x)
    assert (x == -np.arange(32)).all()


def test_shuffles():
    out = ints((6, 32))
    source = """KERNEL(int* out) {
        int i = threadIdx.x, v = 100 + i;
        out[i] = __shfl_up_sync(~0u, v, 3, 8);
        out[32 + i] = __shfl_down_sync(~0u, v, 5);
        out[64 + i] = __shfl_xor_sync(~0u, v, 6);
        out[96 + i] = __shfl_sync(~0u, (double)v, 21, 16);
        out[128 + i] = __shfl_xor_sync(i < 16 ? 0xffff : 0xffff0000, v, 15);
        if (i % 2) asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;" : "=r"(v) : "r"(-v));
        else asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 0x1f, -1;" : "=r"(v) : "r"(v));
        out[160 + i] = v;
    }"""
    launch(source, out)
    i = np.arange(32)
    sources = [np.where(i % 8 < 3, i, i - 3), np.where(i < 27, i + 5, i), i ^ 6, i // 16 * 16 + 5]
    assert (out[:5] == 100 + np.array([*sources, i ^ 15])).all()
    assert (out[5] == np.where(i % 2, 1, -1) * (100 + (i ^ 1))).all()


def test_votes_matches_and_reductions():
    out = np.zeros((9, 20), "u4")
    source = """KERNEL(unsigned* out) {
        unsigned i = threadIdx.x; int same;
        out[i] = __ballot_sync(~0u, i % 2);
        out[20 + i] = __all_sync(~0u, i < 20) + 2 * __any_sync(~0u, i > 19)
            + 4 * __uni_sync(~0u, i > 50);
        out[40 + i] = __match_any_sync(~0u, (unsigned long long)(i / 4) << 40);
        out[60 + i] = __match_all_sync(0xfffff, 3, &same) + same;
        out[80 + i] = __reduce_add_sync(~0u, i);
        out[100 + i] = -__reduce_min_sync(~0u, 5 - (int)i);
        if (i % 5 == 0) out[120 + i] = __activemask();
        out[140 + i] = __activemask();
        unsigned below; asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below)); out[160 + i] = below;
    }"""
    launch(source, out, block=20)
    for i, column in enumerate(out.T.tolist()):
        fifths = 0 if i % 5 else 0x8421
        assert column == [0xAAAAA, 5, 15 << i // 4 * 4, 2**20, 190, 14, fifths, 0xFFFFF, 2**i - 1]


def test_barriers_that_vote():
    out = ints((100, 4))
    source = """KERNEL(int4* out) {
        int i = threadIdx.x;
        out[i] = {__syncthreads_count(i % 3), __syncthreads_or(i == 77), __syncthreads_and(i < 99),
                  __syncthreads_and(i < 100)};
    }"""
    assert launch(source, out, block=100).counters.barriers == 4
    assert (out == [66, 1, 0, 1]).all()


def test_dynamic_shared_memory_up_to_the_limit():
    count = 232448 // 4 - 4
    out = ints(count)
    source = """KERNEL(int* out, int n) {
        __shared__ int first;
        extern __shared__ int cells[];
        if (threadIdx.x == 0) first = n;
        for (int i = threadIdx.x; i < n; i += blockDim.x) cells[i] = i;
        __syncthreads();
        for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = cells[first - 1 - i];
    }"""
    launch(source, out, count, block=1024, shared=4 * count)
    assert (out == np.arange(count)[::-1]).all()
