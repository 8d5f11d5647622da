import pickle

import numpy as np
import pytest

import arrkernel as ark
from arrkernel.runtime.handwritten import kernel_names

SOURCE = """
extern "C" __global__ void axpy(float* y, const float* __restrict__ x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
struct Pair { int first; double second; };
__global__ void widths(double* out, signed char c, bool b, unsigned long long u, Pair p, int* no) {
    out[0] = c; out[1] = b; out[2] = u; out[3] = p.first + p.second; out[4] = no == nullptr;
}
namespace demo { __global__ void reverse(int* x, int n) {
    extern __shared__ int staged[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = staged[n - 1 - i];
} }
template <class T> __global__ void number(T* x) {
    x[(blockIdx.y * gridDim.x + blockIdx.x) * blockDim.y + threadIdx.y] = blockIdx.y;
}
"""


@pytest.fixture
def axpy(device_target):
    return ark.cuda_kernel(SOURCE, "axpy", device_target)


def test_the_kernels_of_a_source(device_target):
    assert sorted(kernel_names(SOURCE)) == ["axpy", "demo::reverse", "widths"]
    with pytest.raises(ark.CompileError, match=r"no __global__ function 'nothing'.*axpy"):
        ark.cuda_kernel(SOURCE, "nothing", device_target)
    with pytest.raises(ark.TargetError, match="cannot run on the cpu"):
        ark.cuda_kernel(SOURCE, "axpy", "cpu")


def test_host_arrays_are_written_in_place_and_reported(axpy, device_target):
    x, y = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
    pickle.loads(pickle.dumps(axpy))(y, x, 2, 100, grid=2, block=64)
    assert np.array_equal(y, 2 * x + 1)
    (launch,) = ark.last_run().launches
    assert (launch.name, launch.target, launch.grid) == ("axpy", device_target, (2, 1, 1))
    assert launch.seconds > 0
    assert [copy.to_device for copy in ark.last_run().copies] == [True, True, False]


def test_device_arrays_are_not_copied(axpy, device_target):
    x = ark.to_device(np.arange(8, dtype=np.float32), device_target)
    axpy(x[4:], x[:4], 1.0, 4, grid=1, block=4)
    assert ark.last_run().copies == []
    assert np.asarray(x).tolist() == [0, 1, 2, 3, 4, 6, 8, 10]


def test_scalars_of_every_width(device_target):
    out, pair = np.zeros(5), np.array((1, 0.5), np.dtype("i4,f8", align=True))
    kernel = ark.cuda_kernel(SOURCE, "widths", device_target)
    kernel(out, -3, True, 2**63, pair, None, grid=1, block=1)
    assert out.tolist() == [-3, 1, 2.0**63, 1.5, 1]


def test_shared_memory_past_48_kilobytes_is_opted_into(device_target):
    x = np.arange(15_000, dtype=np.int32)
    kernel = ark.cuda_kernel(SOURCE, "demo::reverse", device_target)
    kernel(x, len(x), grid=1, block=256, shared=x.nbytes)
    assert np.array_equal(x, np.arange(15_000)[::-1])


def test_a_template_on_a_grid_of_two_dimensions(device_target):
    x = np.zeros((3, 2, 4), np.int16)
    ark.cuda_kernel(SOURCE, "number<short>", device_target)(x, grid=(2, 3), block=(1, 4))
    assert (x == np.arange(3)[:, None, None]).all()


def test_kernels_of_one_source_share_its_variables(device_target):
    source = """__device__ int total = 5;
    __global__ void add(int n) { total += n; }
    __global__ void get(int* out) { *out = total; }"""
    out = np.zeros(1, np.int32)
    for _ in range(2):
        add, get = (ark.cuda_kernel(source, name, device_target) for name in ("add", "get"))
        add(2, grid=1, block=1)
        get(out, grid=1, block=1)
        assert out[0] == 7


FOUR = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("rest", "launch", "error", "text"),
    [
        ((FOUR, 1.0), {}, TypeError, "takes 4 arguments"),
        ((np.ones(4), 1.0, 4), {}, TypeError, "2 of axpy must be an array of float32, not an"),
        (([1.0], 1.0, 4), {}, TypeError, "not list"),
        ((FOUR[::2], 1.0, 2), {}, ValueError, "not contiguous"),
        ((FOUR, FOUR, 4), {}, TypeError, "argument 3 of axpy must be a number"),
        ((FOUR, 1.0, 4.0), {}, TypeError, r"a number \(int32\), not float"),
        ((FOUR, 1.0, 2**31), {}, OverflowError, "does not fit int32"),
        ((FOUR, 1.0, 4), {"grid": 0}, ValueError, "grid has one to three sizes"),
        ((FOUR, 1.0, 4), {"grid": 1.5}, TypeError, "grid is an integer"),
        ((FOUR, 1.0, 4), {"block": (64, 32)}, ValueError, "at most 1024 threads"),
        ((FOUR, 1.0, 4), {"shared": 2**20}, ValueError, "shared is from 0"),
    ],
)
def test_bad_calls_are_refused_before_the_launch(axpy, rest, launch, error, text):
    y = np.zeros(4, np.float32)
    with pytest.raises(error, match=text):
        axpy(y, *rest, **{"grid": 1, "block": 4, **launch})
    assert not y.any()


def test_a_read_only_array_needs_a_const_parameter(axpy):
    frozen = np.frombuffer(FOUR.tobytes(), np.float32)
    y = np.zeros(4, np.float32)
    axpy(y, frozen, 1.0, 4, grid=1, block=4)
    assert y.all()
    with pytest.raises(ValueError, match="read-only"):
        axpy(frozen, y, 1.0, 4, grid=1, block=4)


@pytest.mark.parametrize("device_target", ["sim"], indirect=True)
def test_a_fault_leaves_host_arrays_as_they_were(axpy):
    y = np.zeros(4, np.float32)
    with pytest.raises(ark.KernelFault):
        axpy(y, FOUR, 1.0, 5, grid=1, block=5)
    assert not y.any()
