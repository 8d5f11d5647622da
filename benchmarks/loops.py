"""Loop-heavy scientific programs, as a scientist would write them in NumPy.

Some loop over slices and some over elements. None changes its arguments.
`INPUTS[name](rng, n)` makes arguments for a run of roughly n to 10 n operations over slices, or
n / 16 over elements, which plain Python still finishes in a second or so.
"""

import numpy as np

# Factorisations


def lu(matrix):
    a = matrix.copy()
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            row = a[k].copy()
            a[k] = a[pivot]
            a[pivot] = row
            order[k], order[pivot] = order[pivot], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a, order


def cholesky(a):
    lower = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
        lower[i, i] = np.sqrt(a[i, i] - np.sum(lower[i, :i] ** 2))
    return lower


def gram_schmidt(matrix):
    q = matrix.copy()
    n = q.shape[1]
    r = np.zeros((n, n))
    for k in range(n):
        r[k, k] = np.sqrt(np.sum(q[:, k] ** 2))
        q[:, k] /= r[k, k]
        for j in range(k + 1, n):
            r[k, j] = np.dot(q[:, k], q[:, j])
            q[:, j] -= r[k, j] * q[:, k]
    return q, r


# Solvers


def forward_substitution(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def tridiagonal(below, diagonal, above, b):
    """The Thomas algorithm, for one system in each column."""
    n = len(b)
    factor, x = np.empty_like(b), np.empty_like(b)
    factor[0] = above[0] / diagonal[0]
    x[0] = b[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - below[i] * factor[i - 1]
        factor[i] = above[i] / pivot
        x[i] = (b[i] - below[i] * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= factor[i] * x[i + 1]
    return x


def jacobi(source):
    u = np.zeros_like(source)
    change, sweeps = 1.0, 0
    while change > 1e-6 and sweeps < 100:
        new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + source[1:-1, 1:-1])
        change = np.abs(new - u[1:-1, 1:-1]).max()
        u[1:-1, 1:-1] = new
        sweeps += 1
    return u


def gauss_seidel(source):
    u = np.zeros_like(source)
    rows, columns = u.shape
    for _ in range(10):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j + 1] + u[i, j - 1]
                u[i, j] = 0.25 * (around + source[i, j])
    return u


def conjugate_gradient(offsets, columns, values, b):
    """The matrix is in CSR form, with no empty row."""
    x = np.zeros_like(b)
    residual, direction = b.copy(), b.copy()
    size = residual @ residual
    for _ in range(25):
        image = np.add.reduceat(values * direction[columns], offsets[:-1])
        step = size / (direction @ image)
        x += step * direction
        residual -= step * image
        former, size = size, residual @ residual
        direction = residual + (size / former) * direction
    return x


# Dynamic programming


def floyd_warshall(lengths):
    d = lengths.copy()
    for k in range(len(d)):
        d = np.minimum(d, d[:, k, None] + d[None, k, :])
    return d


def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    table[:, 0] = np.arange(len(a) + 1)
    table[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table


def knapsack(weights, values):
    capacity = weights.sum() // 2
    best = np.zeros(capacity + 1, dtype=values.dtype)
    for i in range(len(weights)):
        w = weights[i]
        best[w:] = np.maximum(best[w:], best[:-w] + values[i])
    return best


def viterbi(transition, emission, observed):
    """The likeliest path of a hidden Markov model, from log-probabilities."""
    steps, states = len(observed), len(transition)
    came_from = np.zeros((steps, states), dtype=np.int64)
    score = emission[:, observed[0]].copy()
    for t in range(1, steps):
        candidates = score[:, None] + transition
        came_from[t] = candidates.argmax(axis=0)
        score = candidates.max(axis=0) + emission[:, observed[t]]
    path = np.zeros(steps, dtype=np.int64)
    path[-1] = score.argmax()
    for t in range(steps - 1, 0, -1):
        path[t - 1] = came_from[t, path[t]]
    return path


# Time stepping


def wave(start):
    before, now = start.copy(), start.copy()
    for _ in range(100):
        around = now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:]
        centre = now[1:-1, 1:-1]
        before[1:-1, 1:-1] = 2 * centre - before[1:-1, 1:-1] + 0.2 * (around - 4 * centre)
        before, now = now, before
    return now


def pendulums(angle, speed):
    """An ensemble of damped pendulums, by the classical Runge-Kutta method."""

    def slope(angle, speed):
        return speed, -np.sin(angle) - 0.1 * speed

    dt = 0.02
    for _ in range(100):
        a1, s1 = slope(angle, speed)
        a2, s2 = slope(angle + dt / 2 * a1, speed + dt / 2 * s1)
        a3, s3 = slope(angle + dt / 2 * a2, speed + dt / 2 * s2)
        a4, s4 = slope(angle + dt * a3, speed + dt * s3)
        angle = angle + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
        speed = speed + dt / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
    return angle, speed


def leapfrog(position, mass):
    position, velocity = position.copy(), np.zeros_like(position)
    for _ in range(10):
        for i in range(len(mass)):
            apart = position - position[i]
            squared = (apart**2).sum(axis=1) + 0.1
            pull = mass / (squared * np.sqrt(squared))
            velocity[i] += 0.01 * (apart * pull[:, None]).sum(axis=0)
        position += 0.01 * velocity
    return position, velocity


def mandelbrot(xs, ys):
    escape = np.zeros((len(ys), len(xs)), dtype=np.int32)
    for i in range(len(ys)):
        for j in range(len(xs)):
            x, y, count = 0.0, 0.0, 0
            while count < 200 and x * x + y * y <= 4:
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                count += 1
            escape[i, j] = count
    return escape


def side(n, power):
    return max(round(n ** (1 / power)), 4)


def square(rng, size):
    return rng.standard_normal((size, size))


def dominant(rng, size):
    """A symmetric matrix with a heavy diagonal: positive definite and well conditioned."""
    noise = rng.random((size, size))
    return noise + noise.T + 2 * size * np.eye(size)


def grid_laplacian(rng, size):
    """The five-point matrix of a square grid in CSR form, and a right-hand side."""
    i, j = np.divmod(np.arange(size * size), size)
    i, j = i[:, None] + [-1, 0, 0, 0, 1], j[:, None] + [0, -1, 0, 1, 0]
    inside = (i >= 0) & (i < size) & (j >= 0) & (j < size)
    offsets = np.concatenate([[0], np.cumsum(inside.sum(axis=1))])
    values = np.broadcast_to([-1.0, -1.0, 4.0, -1.0, -1.0], inside.shape)[inside]
    return offsets, (i * size + j)[inside].astype(np.int32), values, rng.standard_normal(size**2)


def tridiagonal_systems(rng, size):
    below, diagonal, above, b = (rng.random((size, size)) for _ in range(4))
    return below, diagonal + 3, above, b


def markov_model(rng, steps, states=48, symbols=20):
    transition = np.log(rng.dirichlet(np.ones(states), states))
    emission = np.log(rng.dirichlet(np.ones(symbols), states))
    return transition, emission, rng.integers(0, symbols, steps)


def plane(rng, size):
    shift = 0.01 * rng.random()
    return np.linspace(-2, 0.6, size) + shift, np.linspace(-1.2, 1.2, size) + shift


INPUTS = {
    "lu": lambda r, n: (square(r, side(8 * n, 3)),),
    "cholesky": lambda r, n: (dominant(r, side(8 * n, 3)),),
    "gram_schmidt": lambda r, n: (r.standard_normal((side(8 * n, 3), side(0.9 * n, 3))),),
    "forward_substitution": lambda r, n: (
        np.tril(dominant(r, side(n // 4, 2))),
        r.standard_normal(side(n // 4, 2)),
    ),
    "tridiagonal": lambda r, n: tridiagonal_systems(r, side(n // 16, 2)),
    "jacobi": lambda r, n: (square(r, side(n // 64, 2)),),
    "gauss_seidel": lambda r, n: (square(r, side(n // 160, 2)),),
    "conjugate_gradient": lambda r, n: grid_laplacian(r, side(n // 64, 2)),
    "floyd_warshall": lambda r, n: (1 + 99 * r.random((side(8 * n, 3),) * 2),),
    "edit_distance": lambda r, n: tuple(r.integers(0, 4, side(n // 16, 2)) for _ in range(2)),
    "knapsack": lambda r, n: tuple(r.integers(1, 100, side(n // 8, 2)) for _ in range(2)),
    "viterbi": lambda r, n: markov_model(r, max(n // 1024, 4)),
    "wave": lambda r, n: (square(r, side(n // 64, 2)),),
    "pendulums": lambda r, n: tuple(r.uniform(-1.5, 1.5, max(n // 1024, 4)) for _ in range(2)),
    "leapfrog": lambda r, n: (r.standard_normal((side(n // 16, 2), 3)), r.random(side(n // 16, 2))),
    "mandelbrot": lambda r, n: plane(r, side(n // 512, 2)),
}
