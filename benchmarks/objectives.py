"""Five functions to differentiate, by the arguments that `ARGNUMS` names.

`INPUTS[name](rng, n)` makes arguments for a run of roughly n to 10 n operations.
"""

import numpy as np


def gaussian_mixture(logits, means, log_scales, x):
    """The negative log-likelihood of points under a mixture with diagonal covariances."""
    z = (x[:, None, :] - means) * np.exp(-log_scales)
    joint = logits - log_scales.sum(axis=1) - 0.5 * (z * z).sum(axis=2)
    peak = joint.max(axis=1)
    likelihood = np.log(np.exp(joint - peak[:, None]).sum(axis=1)) + peak
    return np.log(np.exp(logits).sum()) - likelihood.mean()


def k_means(centres, x):
    return ((x[:, None, :] - centres) ** 2).sum(axis=2).min(axis=1).mean()


def recurrent_net(w_in, w_hidden, bias, x, target):
    h = np.zeros_like(target)
    for t in range(len(x)):
        h = np.tanh(x[t] @ w_in + h @ w_hidden + bias)
    return ((h - target) ** 2).mean()


def reaction_diffusion(start, target):
    """The misfit after 64 explicit steps of the Allen-Cahn equation."""
    u = start.copy()
    for _ in range(64):
        inner = u[1:-1, 1:-1]
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner
        u[1:-1, 1:-1] += 0.2 * laplacian + 0.05 * inner * (1 - inner * inner)
    return ((u - target) ** 2).sum()


def sparse_gather(users, items, user, item, rating):
    """Matrix factorisation: each rating gathers one row of each table."""
    return (((users[user] * items[item]).sum(axis=1) - rating) ** 2).mean()


def normal(rng, *shape, scale=1.0):
    return scale * rng.standard_normal(shape, dtype=np.float32)


def _grid(rng, n):
    side = max(int((n // 256) ** 0.5), 4)
    return normal(rng, side, side, scale=0.3), normal(rng, side, side)


def _ratings(rng, n):
    count, rows = n // 32, max(n // 1024, 2)
    tables = normal(rng, rows, 16), normal(rng, rows, 16)
    return *tables, *rng.integers(0, rows, (2, count), dtype=np.int32), normal(rng, count)


INPUTS = {
    "gaussian_mixture": lambda r, n: (
        normal(r, 16),
        normal(r, 16, 16),
        normal(r, 16, 16, scale=0.1),
        normal(r, max(n // 256, 1), 16),
    ),
    "k_means": lambda r, n: (normal(r, 32, 16), normal(r, max(n // 512, 1), 16)),
    "recurrent_net": lambda r, n: (
        normal(r, 32, 64, scale=0.1),
        normal(r, 64, 64, scale=0.1),
        normal(r, 64, scale=0.1),
        normal(r, max(n // 2**16, 3), 32, 32),
        normal(r, 32, 64),
    ),
    "reaction_diffusion": _grid,
    "sparse_gather": _ratings,
}

ARGNUMS = {
    "gaussian_mixture": (0, 1, 2),
    "k_means": (0,),
    "recurrent_net": (0, 1, 2),
    "reaction_diffusion": (0,),
    "sparse_gather": (0, 1),
}
