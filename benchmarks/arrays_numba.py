"""The workloads as a Numba expert would write them: explicit loops, threads, fastmath."""

import numpy as np
from numba import get_num_threads, njit, prange

fast = njit(parallel=True, fastmath=True, error_model="numpy")
f32 = np.float32


@fast
def option_price(spot, strike, years):
    out = np.empty_like(spot)
    for i in prange(len(spot)):
        vol = f32(0.3) * np.sqrt(years[i])
        d = (np.log(spot[i] / strike[i]) + f32(0.065) * years[i]) / vol
        owed = (
            strike[i] * np.exp(f32(-0.02) * years[i]) / (f32(1) + np.exp(f32(-1.702) * (d - vol)))
        )
        out[i] = spot[i] / (f32(1) + np.exp(f32(-1.702) * d)) - owed
    return out


@fast
def moments(x):
    low, high, first, second = x[0], x[0], 0.0, 0.0
    for i in prange(len(x)):
        low = min(low, x[i])
        high = max(high, x[i])
        first += abs(x[i])
        second += x[i] * x[i]
    return low, high, first, second


@fast
def softmax(x):
    out = np.empty_like(x)
    for i in prange(len(x)):
        top, total = x[i, 0], f32(0)
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


softmax_short = softmax


@fast
def layer_norm(x, gain, bias):
    out, width = np.empty_like(x), x.shape[1]
    for i in prange(len(x)):
        mean, square = f32(0), f32(0)
        for j in range(width):
            mean += x[i, j]
        centre = mean / f32(width)
        for j in range(width):
            square += (x[i, j] - centre) * (x[i, j] - centre)
        spread = np.sqrt(square / f32(width) + f32(1e-5))
        for j in range(width):
            out[i, j] = (x[i, j] - centre) / spread * gain[j] + bias[j]
    return out


@fast
def standardise(x):
    (rows, width), parts = x.shape, get_num_threads()
    sums = np.zeros((parts, 2, width + 16))
    for p in prange(parts):
        for i in range(p * rows // parts, (p + 1) * rows // parts):
            for j in range(width):
                sums[p, 0, j] += x[i, j]
                sums[p, 1, j] += x[i, j] * x[i, j]
    raw = sums.sum(axis=0) / rows
    mean, spread = raw[0].astype(f32), np.sqrt(raw[1] - raw[0] ** 2).astype(f32)
    out = np.empty_like(x)
    for i in prange(rows):
        for j in range(width):
            out[i, j] = (x[i, j] - mean[j]) / spread[j]
    return out


@njit(fastmath=True)
def running_total(x):
    out, total = np.empty_like(x), 0.0
    for i in range(len(x)):
        total += x[i] * x[i]
        out[i] = np.sqrt(total)
    return out


@fast
def drawdown(returns):
    out = np.empty(len(returns), f32)
    for i in prange(len(returns)):
        level, peak, worst = f32(0), returns[i, 0], f32(0)
        for t in range(returns.shape[1]):
            level += returns[i, t]
            peak = max(peak, level)
            worst = max(worst, peak - level)
        out[i] = worst
    return out


@fast
def recurrence(decay, x):
    out = np.empty_like(x)
    for i in prange(len(x)):
        h = f32(0)
        for t in range(x.shape[1]):
            h = decay[i, t] * h + x[i, t]
            out[i, t] = h
    return out


@njit
def max_subarray(x):
    best = run = 0
    for value in x:
        run = max(run + value, 0)
        best = max(best, run)
    return best


@fast
def binned_mean(position, value):
    n, parts = len(position), get_num_threads()
    sums, counts = np.zeros((parts, 256)), np.zeros((parts, 256), np.int64)
    for p in prange(parts):
        for i in range(p * n // parts, (p + 1) * n // parts):
            b = np.uint32(position[i] * f32(256))
            sums[p, b] += value[i]
            counts[p, b] += 1
    return sums.sum(axis=0) / counts.sum(axis=0)


@fast
def row_entropy(symbols):
    out = np.empty(len(symbols))
    for i in prange(len(symbols)):
        counts = np.zeros(64, np.int32)
        for symbol in symbols[i]:
            counts[symbol] += 1
        total = 0.0
        for count in counts:
            p = count / symbols.shape[1]
            total -= p * np.log(p + 1e-12)
        out[i] = total
    return out


@njit(fastmath=True)
def compact(x, y):
    out, kept = np.empty_like(x), 0
    for i in range(len(x)):
        out[kept] = x[i] + y[i]
        kept += x[i] * x[i] + y[i] * y[i] < f32(0.5)
    return out[:kept]


@fast
def sparse_matvec(offsets, columns, values, x):
    out = np.empty(len(offsets) - 1, f32)
    for i in prange(len(out)):
        total = f32(0)
        for k in range(offsets[i], offsets[i + 1]):
            total += values[k] * x[columns[k]]
        out[i] = total
    return out


@fast
def nearest_centre(points, centres):
    out = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        best, nearest = f32(3e38), 0
        for c in range(len(centres)):
            distance = f32(0)
            for k in range(points.shape[1]):
                gap = points[i, k] - centres[c, k]
                distance += gap * gap
            if distance < best:
                best, nearest = distance, c
        out[i] = nearest
    return out


@fast
def gravity(position, mass):
    out = np.empty_like(position)
    for i in prange(len(mass)):
        ax = ay = az = f32(0)
        for j in range(len(mass)):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            r2 = dx * dx + dy * dy + dz * dz + f32(0.01)
            pull = mass[j] / (r2 * np.sqrt(r2))
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az
    return out


@fast
def min_plus(a, b):
    out = np.full((len(a), b.shape[1]), f32(3e38))
    for i in prange(len(a)):
        for k in range(len(b)):
            for j in range(b.shape[1]):
                out[i, j] = min(out[i, j], a[i, k] + b[k, j])
    return out


@fast
def heat(start):
    u, v = start.copy(), start.copy()
    for _ in range(20):
        for i in prange(1, len(u) - 1):
            for j in range(u.shape[1] - 2):
                v[i, j + 1] = f32(0.25) * (
                    u[i + 1, j + 1] + u[i - 1, j + 1] + u[i, j + 2] + u[i, j]
                )
        u, v = v, u
    return u
