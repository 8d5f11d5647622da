"""The programs as a Numba user would write them: explicit loops, no temporaries, and threads
where a loop's trips are independent and long enough to share."""

import numpy as np
from numba import njit, prange

serial = njit(fastmath=True, error_model="numpy")
threaded = njit(parallel=True, fastmath=True, error_model="numpy")


@serial
def dot(a, b):
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@serial
def subtract_multiple(row, factor, other):
    for j in range(len(row)):
        row[j] -= factor * other[j]


@threaded
def lu(matrix):
    a = matrix.copy()
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        pivot = k
        for i in range(k + 1, n):
            if abs(a[i, k]) > abs(a[pivot, k]):
                pivot = i
        for j in range(n):
            a[k, j], a[pivot, j] = a[pivot, j], a[k, j]
        order[k], order[pivot] = order[pivot], order[k]
        for i in prange(k + 1, n):
            a[i, k] /= a[k, k]
            subtract_multiple(a[i, k + 1 :], a[i, k], a[k, k + 1 :])
    return a, order


@serial
def cholesky(a):
    lower = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i):
            lower[i, j] = (a[i, j] - dot(lower[i, :j], lower[j, :j])) / lower[j, j]
        lower[i, i] = np.sqrt(a[i, i] - dot(lower[i, :i], lower[i, :i]))
    return lower


@serial
def gram_schmidt(matrix):
    q = matrix.copy()
    n = q.shape[1]
    r = np.zeros((n, n))
    for k in range(n):
        r[k, k] = np.sqrt(dot(q[:, k], q[:, k]))
        q[:, k] /= r[k, k]
        for j in range(k + 1, n):
            r[k, j] = dot(q[:, k], q[:, j])
            subtract_multiple(q[:, j], r[k, j], q[:, k])
    return q, r


@serial
def forward_substitution(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - dot(lower[i, :i], x[:i])) / lower[i, i]
    return x


@serial
def tridiagonal(below, diagonal, above, b):
    n, systems = b.shape
    factor, x = np.empty_like(b), np.empty_like(b)
    factor[0] = above[0] / diagonal[0]
    x[0] = b[0] / diagonal[0]
    for i in range(1, n):
        for j in range(systems):
            pivot = diagonal[i, j] - below[i, j] * factor[i - 1, j]
            factor[i, j] = above[i, j] / pivot
            x[i, j] = (b[i, j] - below[i, j] * x[i - 1, j]) / pivot
    for i in range(n - 2, -1, -1):
        for j in range(systems):
            x[i, j] -= factor[i, j] * x[i + 1, j]
    return x


@threaded
def jacobi(source):
    u, new = np.zeros_like(source), np.zeros_like(source)
    rows, columns = u.shape
    change, sweeps = 1.0, 0
    while change > 1e-6 and sweeps < 100:
        change = 0.0
        for i in prange(rows - 2):
            for j in range(columns - 2):
                around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
                value = 0.25 * (around + source[i + 1, j + 1])
                change = max(change, abs(value - u[i + 1, j + 1]))
                new[i + 1, j + 1] = value
        u, new = new, u
        sweeps += 1
    return u


@serial
def gauss_seidel(source):
    u = np.zeros_like(source)
    rows, columns = u.shape
    for _ in range(10):
        for i in range(rows - 2):
            for j in range(columns - 2):
                around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j + 2] + u[i + 1, j]
                u[i + 1, j + 1] = 0.25 * (around + source[i + 1, j + 1])
    return u


@threaded
def conjugate_gradient(offsets, columns, values, b):
    x, image = np.zeros_like(b), np.empty_like(b)
    residual, direction = b.copy(), b.copy()
    size = dot(b, b)
    for _ in range(25):
        curvature = 0.0
        for i in prange(len(b)):
            total = 0.0
            for k in range(offsets[i], offsets[i + 1]):
                total += values[k] * direction[columns[k]]
            image[i] = total
            curvature += direction[i] * total
        step, new_size = size / curvature, 0.0
        for i in prange(len(b)):
            x[i] += step * direction[i]
            residual[i] -= step * image[i]
            new_size += residual[i] ** 2
        for i in prange(len(b)):
            direction[i] = residual[i] + (new_size / size) * direction[i]
        size = new_size
    return x


@threaded
def floyd_warshall(lengths):
    d = lengths.copy()
    n = len(d)
    for k in range(n):
        onward = d[k].copy()
        for i in prange(n):
            first_leg = d[i, k]
            for j in range(n):
                d[i, j] = min(d[i, j], first_leg + onward[j])
    return d


@serial
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(len(a)):
        for j in range(len(b)):
            replaced = table[i, j] + (a[i] != b[j])
            table[i + 1, j + 1] = min(table[i, j + 1] + 1, table[i + 1, j] + 1, replaced)
    return table


@serial
def knapsack(weights, values):
    capacity = weights.sum() // 2
    best, new = np.zeros(capacity + 1, values.dtype), np.zeros(capacity + 1, values.dtype)
    for i in range(len(weights)):
        w, value = weights[i], values[i]
        new[:w] = best[:w]
        without, improved = best[w:], new[w:]
        for room in range(len(without)):
            improved[room] = max(without[room], best[room] + value)
        best, new = new, best
    return best


@serial
def viterbi(transition, emission, observed):
    steps, states = len(observed), len(transition)
    came_from = np.zeros((steps, states), dtype=np.int64)
    score, best = emission[:, observed[0]].copy(), np.empty(states)
    for t in range(1, steps):
        for j in range(states):
            best[j] = score[0] + transition[0, j]
        for i in range(1, states):
            for j in range(states):
                candidate = score[i] + transition[i, j]
                if candidate > best[j]:
                    best[j], came_from[t, j] = candidate, i
        for j in range(states):
            score[j] = best[j] + emission[j, observed[t]]
    path = np.zeros(steps, dtype=np.int64)
    path[-1] = score.argmax()
    for t in range(steps - 1, 0, -1):
        path[t - 1] = came_from[t, path[t]]
    return path


@threaded
def wave(start):
    before, now = start.copy(), start.copy()
    rows, columns = start.shape
    for _ in range(100):
        for i in prange(rows - 2):
            for j in range(columns - 2):
                around = now[i, j + 1] + now[i + 2, j + 1] + now[i + 1, j] + now[i + 1, j + 2]
                centre = now[i + 1, j + 1]
                pull = 0.2 * (around - 4 * centre)
                before[i + 1, j + 1] = 2 * centre - before[i + 1, j + 1] + pull
        before, now = now, before
    return now


@serial
def slope(angle, speed):
    return speed, -np.sin(angle) - 0.1 * speed


@threaded
def pendulums(angles, speeds):
    angles, speeds, dt = angles.copy(), speeds.copy(), 0.02
    for _ in range(100):
        for i in prange(len(angles)):
            angle, speed = angles[i], speeds[i]
            a1, s1 = slope(angle, speed)
            a2, s2 = slope(angle + dt / 2 * a1, speed + dt / 2 * s1)
            a3, s3 = slope(angle + dt / 2 * a2, speed + dt / 2 * s2)
            a4, s4 = slope(angle + dt * a3, speed + dt * s3)
            angles[i] = angle + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
            speeds[i] = speed + dt / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
    return angles, speeds


@threaded
def leapfrog(position, mass):
    position, velocity = position.copy(), np.zeros_like(position)
    for _ in range(10):
        for i in prange(len(mass)):
            ax = ay = az = 0.0
            for j in range(len(mass)):
                dx = position[j, 0] - position[i, 0]
                dy = position[j, 1] - position[i, 1]
                dz = position[j, 2] - position[i, 2]
                squared = dx * dx + dy * dy + dz * dz + 0.1
                pull = mass[j] / (squared * np.sqrt(squared))
                ax += dx * pull
                ay += dy * pull
                az += dz * pull
            velocity[i, 0] += 0.01 * ax
            velocity[i, 1] += 0.01 * ay
            velocity[i, 2] += 0.01 * az
        position += 0.01 * velocity
    return position, velocity


@njit(parallel=True)  # Fast math would change the counts at the set's edge.
def mandelbrot(xs, ys):
    escape = np.zeros((len(ys), len(xs)), dtype=np.int32)
    for i in prange(len(ys)):
        for j in range(len(xs)):
            x, y, count = 0.0, 0.0, 0
            while count < 200 and x * x + y * y <= 4:
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                count += 1
            escape[i, j] = count
    return escape
