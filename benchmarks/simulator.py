"""The simulator's speed, with all checks on: python benchmarks/simulator.py"""

import argparse
import time

import numpy as np

from arrkernel.cuda.nvrtc import compile_ptx
from arrkernel.sim import Simulator

THREADS = 256
HEADER = """extern "C" __global__ void k(float* x, float* y, int n) {
    __shared__ float4 tile[256];
    int t = threadIdx.x, i = blockIdx.x * 256 + t;
"""
# For each kernel: the elements that a thread takes, and its body.
KERNELS = {
    "scalar map": (1, "y[i] = 2 * x[i] + 1;"),
    "16-byte map": (4, "float4 v = ((float4*)x)[i]; v.x += v.w; ((float4*)y)[i] = v;"),
    "exp, log and sin": (1, "y[i] = expf(x[i]) + logf(x[i]) * sinf(x[i]);"),
    "stencil": (1, "if (i > 0 && i < n - 1) y[i] = x[i - 1] + x[i] + x[i + 1];"),
    "shuffle reduction": (
        1,
        """float v = x[i];
        for (int step = 16; step; step /= 2) v += __shfl_down_sync(~0u, v, step);
        if (t % 32 == 0) atomicAdd(y, v);""",
    ),
    "scan in shared memory": (
        4,
        """float *sums = (float*)tile, v = x[i];
        for (int step = 1; step < 256; step *= 2) {
            sums[t] = v;
            __syncthreads();
            if (t >= step) v += sums[t - step];
            __syncthreads();
        }
        y[i] = v;""",
    ),
    "histogram": (1, "atomicAdd(y + (int)(x[i] * 1000), 1.0f);"),
    "all pairs": (
        1024,
        """float4 own = ((float4*)x)[i];
        float pull = 0;
        for (int start = 0; start < n / 1024; start += 256) {
            tile[t] = ((float4*)x)[start + t];
            __syncthreads();
            for (int j = 0; j < 256; j++) {
                float4 other = tile[j];
                float a = other.x - own.x, b = other.y - own.y, c = other.z - own.z;
                pull += other.w / sqrtf(a * a + b * b + c * c + 0.1f);
            }
            __syncthreads();
        }
        y[i] = pull;""",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=2**22)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    simulator, count = Simulator(), options.elements
    x, y = simulator.allocate(4 * count), simulator.allocate(4 * count)
    simulator.upload(x.address, np.random.default_rng(0).random(count, np.float32))
    print(f"{'kernel':24}{'load, ms':>10}{'run, ms':>10}{'million thread-instructions/s':>32}")
    for name, (share, body) in KERNELS.items():
        ptx = compile_ptx(f"{HEADER}{body}}}")
        grid, arguments = (count // share // THREADS, 1, 1), [x.address, y.address, count]
        loads, runs = [], []
        for repeat in range(options.repeats):
            start = time.process_time()
            kernel = simulator.load_ptx(ptx + " " * repeat, "k")
            loaded = time.process_time()
            completion = kernel.launch(grid, (THREADS, 1, 1), 0, arguments)
            loads.append(loaded - start)
            runs.append(time.process_time() - loaded)
        rate = completion.counters.instructions / min(runs) / 1e6
        print(f"{name:24}{1e3 * min(loads):10.1f}{1e3 * min(runs):10.0f}{rate:32,.0f}")


if __name__ == "__main__":
    main()
