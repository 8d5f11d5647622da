"""Functions to differentiate, one for each rule or way of writing. `case` takes shapes."""

import math

import numpy as np

import arrkernel as ark

CASES = {}

rng = np.random.default_rng(0)
KEYS = np.array([2, 0, 2, 3, -1, 0, 2])
BINS = np.array([1, 7, 0, 1, -2, 3, 1])
OFFSETS = np.array([0, 3, 3, 4, 7])
DATA = rng.standard_normal((5, 6))
WIDE = rng.standard_normal((3, 20))
MASK = DATA[0] > 0


def case(*shapes):
    def register(function):
        CASES[function.__name__] = function, shapes
        return function

    return register


def arguments(name, seed=0):
    random = np.random.default_rng(seed)
    return [random.uniform(0.3, 1.3, shape)[()] for shape in CASES[name][1]]


def weighed(x):
    """One number, to which every element matters differently."""
    flat = np.ravel(x)
    return (np.sin(flat) * np.cos(np.arange(flat.size) + 1.0)).sum()


# Scalars, broadcasting and views


@case((), ())
def scalars(a, b):
    return math.sin(a * b) / (1 + a**2) + max(a, b) - abs(a - b) ** 3


@case((5, 6), (6,), (5, 1), ())
def broadcasting(x, row, column, scale):
    return weighed(x * row / column + scale * row)


@case((5, 6))
def slices(x):
    return weighed(x[1:, ::2] * x[:-1, 1::2]) + weighed(x[::-1, 2] * x.T[0]) + weighed(x[2, 4:0:-3])


@case((12,), (4, 6))
def reshapes(flat, x):
    product = flat[:6].reshape(2, 3) @ flat[6:].reshape(3, 2)
    return weighed(product) + weighed(x.reshape(3, 8)[1:]) + weighed(x[:, 1:4].reshape(6, 2))


@case((4, 4))
def diagonals(x):
    return np.trace(x @ x) + weighed(np.diag(x)) + weighed(np.triu(x)) + weighed(np.diag(x[0]))


@case((6,), (3,))
def joining(x, y):
    joined = np.concatenate([x, y * y, x[:2]])
    return weighed(np.roll(joined, 3)) + weighed(np.pad(x, 2)) + weighed(np.stack([y, x[3:] * y]))


@case((3,))
def repeating(x):
    return weighed(np.tile(x, 3)) + weighed(np.repeat(x, 2)) + weighed(np.pad(x, 2, mode="edge"))


@case((), ())
def literals(a, b):
    return weighed(np.array([[a, a * b], [1.0, b]])) + weighed(np.full(3, a) * np.linspace(a, b, 3))


@case((9,), (3,))
def convolutions(x, kernel):
    return weighed(np.convolve(x, kernel)) + weighed(np.correlate(x, kernel, "valid"))


@case((5, 6))
def windows(x):
    return weighed(np.lib.stride_tricks.sliding_window_view(x, (2, 3)).prod(axis=(2, 3)))


@case((7,))
def differences(x):
    return weighed(np.diff(x * x)) + weighed(np.gradient(x)) + np.trapezoid(x * x, x)


@case((4,), (4,))
def complex_inside(real, imaginary):
    z = real + 1j * imaginary
    return weighed(np.abs(np.exp(z) * z.conj() / (z + 1))) + (z * z).sum().imag


@case((6,))
def mixed_precision(x):
    return weighed(x * np.arange(6, dtype=np.float32) + np.floor(x * 3) + (x > 1))


# Gather and scatter


@case((7,))
def single_elements(x):
    return x[3] * x[-1] + np.sin(x[3]) + x[np.argmax(x)] ** 2


@case((4, 3))
def gather(table):
    return weighed(table[KEYS]) + weighed(table[KEYS, KEYS % 3] ** 2)


@case((5, 6))
def gather_in_rows(x):
    return weighed(np.take_along_axis(x, np.argmax(DATA, axis=1)[:, None], axis=1))


@case((5,), (7,))
def scatter(x, values):
    y = x * x
    y[KEYS] = values * values
    y[KEYS] += values
    return weighed(y)


@case((5,), (7,))
def add_at(x, values):
    y = np.sin(x)
    np.add.at(y, KEYS, values * values)
    np.multiply.at(y, KEYS, values)
    np.maximum.at(y, KEYS, values)
    return weighed(y)


@case((6,))
def masks(x):
    y = x * x
    y[MASK] = 2 * x[MASK]
    y[x > 1] *= x[0]
    return weighed(y) + weighed(x[x > 0.6]) + np.exp(x[MASK]).mean()


@case((6,))
def guarded_by_where(x):
    z = x - 0.8
    return np.where(z > 0, np.sqrt(z) * np.log(z), z * z).sum() + weighed(np.clip(x, 0.5, 1.0))


@case((5,), (4,))
def interpolation(x, heights):
    return weighed(np.interp(x, np.linspace(0.2, 1.4, 4), heights)) + np.polyval(heights, x).sum()


# Reductions, scans and histograms


@case((5, 6))
def reductions(x):
    return weighed(x.sum(0) * x.max(0)) + weighed(x.min(1) * x.prod(1)) + x.max() * x.mean()


@case((5, 6))
def statistics(x):
    return x.std() + weighed(x.var(axis=0)) + np.linalg.norm(x) + np.average(x[0], weights=x[1])


@case((3, 4))
def other_reductions(x):
    return weighed(np.logaddexp.reduce(x, axis=1)) + np.nanmax(x) + np.subtract.reduce(x[0])


@case((4, 5))
def scans(x):
    running = np.cumsum(x, axis=1) * np.cumprod(x, axis=0)
    return weighed(running) + weighed(np.maximum.accumulate(x, axis=1)) + weighed(np.cumsum(x))


@case((2, 6), (2, 6))
def linear_recurrence(decay, x):
    return weighed(ark.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (decay, x))[1])


@case((6,), ())
def operator_with_a_parameter(x, c):
    def add_speeds(p, q):
        return (p + q) / (1 + c * p * q)

    return ark.reduce(add_speeds, x / 4, initial=c / 3) + weighed(ark.scan(add_speeds, x / 4))


@case((4,), (4,), (4,), (4,))
def matrix_chain(a, b, c, d):
    def product(p, q):
        return (
            p[0] * q[0] + p[1] * q[2],
            p[0] * q[1] + p[1] * q[3],
            p[2] * q[0] + p[3] * q[2],
            p[2] * q[1] + p[3] * q[3],
        )

    total = ark.reduce(product, (a, b, c, d))
    return total[1] * total[2]


@case((7,))
def histograms(x):
    sums = np.bincount(KEYS % 4, weights=x * x, minlength=5)
    largest = ark.hist(lambda p, q: np.maximum(p, q), 0.0, 5, BINS, x)
    total = ark.hist(lambda p, q: p + q, 0.0, 5, BINS, x)
    return weighed(sums * largest + total) + weighed(np.histogram(DATA[0], 3, weights=x[:6])[0])


@case((7,))
def histogram_with_own_operator(x):
    largest = ark.hist(lambda p, q: max(p, q), 0.0, 5, BINS, x)
    return weighed(ark.hist(lambda p, q: p + q + p * q, 0.0, 5, BINS, x) + largest)


@case((7,), (4,))
def ragged(values, x):
    rows = ark.segmented_reduce(lambda p, q: p + q, 0.0, OFFSETS, values * x[KEYS])
    products = ark.segmented_reduce(lambda p, q: p * q, 1.0, OFFSETS, values)
    largest = np.maximum.reduceat(values, np.array([0, 3, 4]))
    return weighed(rows * products) + weighed(largest)


@case((7,))
def ragged_scans(x):
    sums = ark.segmented_scan(lambda p, q: p + q, OFFSETS, x)
    return weighed(sums * ark.segmented_scan(lambda p, q: p + q + p * q, OFFSETS, x))


# Products and maps


@case((3, 4), (4, 5), (5,))
def matrix_products(a, b, v):
    return weighed(np.tanh(a @ b) @ v) + v @ v + weighed(np.outer(v, a[0]))


@case((2, 3, 4), (4, 3))
def contractions(x, w):
    return weighed(x @ w) + weighed(np.einsum("bij,ji,bik->k", x, w, x))


@case((4, 6), (6, 3), ())
def map_with_free_arrays(x, w, scale):
    def row_loss(row):
        h = np.tanh(row @ w * scale)
        return (h / h.max()).sum() * row[0]

    return weighed(ark.map(row_loss, x))


@case((3, 4), (4,))
def nested_maps(x, w):
    return weighed(ark.map(lambda row: ark.map(lambda a, b: a * b * row.sum(), row, w), x))


@case((3, 5), (2,))
def map_with_a_loop(x, w):
    def filtered(row):
        out = np.empty_like(row)
        state = w[1]
        for t in range(len(row)):
            state = np.tanh(state * w[0] + row[t]) if row[t] > 0.7 else state * row[t]
            out[t] = state
        return out

    return weighed(ark.map(filtered, x))


@case((4,))
def map_with_a_while(x):
    def root(a):
        guess = a
        while abs(guess * guess - a) > 1e-13:
            guess = (guess + a / guess) / 2
        return guess

    return weighed(ark.map(root, x))


@case((5, 4))
def map_that_scatters(x):
    def shuffled(row):
        y = np.zeros(4)
        y[KEYS[:4]] = row * row
        return y + np.bincount(KEYS[:4], row, 4) * row[KEYS[:4]]

    return weighed(ark.map(shuffled, x))


# Branches, loops and stores


@case((5,))
def branches(x):
    y = x.copy()
    if x[0] > x[1]:
        y[1:] *= y[:-1]
        z = np.sin(y)
    else:
        y[0] = y.sum()
        z = y * y
    if x[2] > 0.8:
        return weighed(z * y)
    return weighed(z)


@case((6,))
def loop_over_elements(x):
    total, product = 0, 1.0
    for i in range(len(x)):
        total += x[i] * x[i - 1]
        product *= x[i] + total
    return total * np.log(product)


@case((8,), ())
def recurrence_in_place(x, a):
    y = x.copy()
    for i in range(2, len(y)):
        y[i] = np.sin(y[i - 1] * a) * y[i] + y[i - 2]
    return weighed(y)


@case((8,), ())
def stencil(start, rate):
    u = start.copy()
    for _ in range(4):
        u[1:-1] += rate / 4 * (u[2:] - 2 * u[1:-1] + u[:-2]) * u[1:-1]
        u[0] = u[1]
    return weighed(u)


@case((5, 6))
def stencil_in_two_dimensions(u):
    for _ in range(3):
        u[1:-1, 1:-1] = (u[2:, 1:-1] * u[:-2, 1:-1] + u[1:-1, 2:] * u[1:-1, :-2]) / 2
        u[0, :] = u[1, :]
    return weighed(u)


@case((7,), (7,))
def swapped_buffers(start, speed):
    old, now, new = start.copy(), start.copy(), np.zeros(7)
    for _ in range(5):
        new[1:-1] = 2 * now[1:-1] - old[1:-1] + speed[1:-1] * (now[2:] - now[:-2]) ** 2 / 9
        old, now, new = now, new, old
    return weighed(now)


@case((20, 20), (3,))
def recurrent_net(w, gain):
    h, loss = np.zeros(20), 0.0
    for t in range(3):
        h = np.tanh(h @ w / 20 + WIDE[t] * gain[t])
        loss += (h * h).sum()
    return loss


@case((3,), ())
def stored_trajectory(start, step):
    path = np.empty((6, 3))
    path[0] = start
    for t in range(5):
        path[t + 1] = path[t] + step * np.cos(path[t] * path[t, ::-1])
    return weighed(path)


@case((6,), (3, 4))
def periodic_and_clamped(u, m):
    for shift in range(3):
        u = u + np.roll(u, shift) * np.roll(u, -1) / 9 + np.pad(u, 2, mode="reflect")[4:] / 9
    return weighed(u) + weighed(np.roll(m * m, (1, -1), (0, 1))) + weighed(np.pad(m, 1, "edge"))


@case((4, 4), (4,))
def substitution(a, b):
    x = np.zeros(4)
    for i in range(3, -1, -1):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
        b[i] = x[i] ** 2
    return weighed(x * b)


@case((6,))
def while_and_branch(x):
    while x.sum() > 1:
        x = x * 0.6 if x[0] > 0.5 else np.sin(x) * 0.7
    return weighed(x)


@case((6,))
def breaks_and_continues(x):
    y, total = np.zeros(6), 0.0
    count = 0
    for i in range(6):
        if x[i] < 0.5:
            continue
        if total > 1.5:
            break
        y[count] = x[i] * (1 + y[count - 1])
        count += 1
        total += x[i] ** 2
    return weighed(y) * total


@case((4, 4))
def elimination(matrix):
    a = matrix + np.eye(4)[::-1] * 2
    for k in range(3):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            row = a[k].copy()
            a[k] = a[pivot]
            a[pivot] = row
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return weighed(a)


@case((4, 4))
def cholesky(root):
    a = root @ root.T + np.eye(4)
    lower = np.zeros_like(a)
    for i in range(4):
        for j in range(i):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
        lower[i, i] = np.sqrt(a[i, i] - np.sum(lower[i, :i] ** 2))
    return weighed(lower)


@case((4,), (5,))
def warping(a, b):
    cost = np.full((5, 6), 9.0)
    cost[0, 0] = 0
    for i in range(1, 5):
        for j in range(1, 6):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + best
    return cost[-1, -1]


@case((16,))
def shrinking(x):
    while len(x) > 1:
        x = x[::2] * np.sin(x[1::2]) + 0.5
    return x[0]


@case((7,))
def carried_view(x):
    rest, total = x, 0.0
    for _ in range(3):
        total += weighed(rest)
        rest = rest[2:]
    return total


@case((4, 3))
def previous_row(x):
    table = x.copy()
    previous = table[0]
    for i in range(1, 4):
        row = table[i]
        row *= np.sin(previous)
        previous = row
    return weighed(table)


@case((4,), (4,))
def writing_through_a_choice(x, y):
    a, b = x * x, y * x
    larger = a if a.sum() > b.sum() else b
    larger[1:] *= larger[:-1]
    return weighed(a) + 2 * weighed(b)


@case((5,))
def swapped_and_read_by_the_old_name(x):
    first = u = x * x
    v = np.ones(5)
    for _ in range(3):
        v[1:] = np.sin(u[:-1]) * first[1:]
        u, v = v, u
    return weighed(first) + weighed(u * v)


@case((3, 4))
def writing_through_a_row_of_an_older_array(x):
    row = x[0] * 2
    for t in range(3):
        older, x = x, np.sin(x * row)
        row = older[t] if t % 2 else x[t]
        row *= x[0]
    return weighed(x) + weighed(older)


@case((5,), (7,))
def scatter_in_a_loop(x, values):
    y = x.copy()
    for t in range(3):
        y[KEYS] = values * y[t]
        np.minimum.at(y, KEYS[:3], values[:3] * values[t])
        y[KEYS[t]] *= y.sum() / 4
    return weighed(y)


@case((3,))
def loop_that_never_runs(x):
    y = x * x
    for i in range(int(x[0] > 9)):
        y[i + 1 :] = np.sin(y[: 2 - i])
    return weighed(y)
