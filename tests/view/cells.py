DATA = "x = rng.random((300, 1000), dtype=np.float32); v = rng.integers(0, 5, 200, dtype=np.int32)"
SOFTMAX = """\
e = np.exp(x - x.max(axis=1, keepdims=True))
y = e / e.sum(axis=1, keepdims=True)"""
MIXED = """\
peaks = []
for day in range(3):
    level = x * np.random.random(x.shape)
    peaks.append(level.max())
top = np.sort(level[0])
print("done")"""
KERNELS = """\
%%arrgpu --cuda --target sim
__global__ void transpose(const float* a, float* b) {
  __shared__ float tile[32][32];
  tile[threadIdx.y][threadIdx.x] = a[threadIdx.y * 32 + threadIdx.x];
  __syncthreads();
  b[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
__global__ void scan(int* v, int stride) {
  __shared__ int s[32];
  int t = threadIdx.x;
  s[t] = v[t * stride];
  for (int d = 1; d < 32; d *= 2) {
    __syncthreads();
    int left = t >= d ? s[t - d] : 0;
    __syncthreads();
    if (t >= d) s[t] += left;
  }
  v[t * stride] = s[t];
}"""
SCAN = "ones = np.ones(128, np.int32)\nscan(ones, 4, grid=1, block=32)"
TABS = ("Source", "Stages", "Fusion", "Kernels", "Timing", "Inside a block")
