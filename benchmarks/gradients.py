"""The gradients of `objectives`, derived by hand, against which every contender is checked."""

import numpy as np

from benchmarks.objectives import INPUTS as INPUTS


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def gaussian_mixture(logits, means, log_scales, x):
    precision = np.exp(-log_scales)
    z = (x[:, None, :] - means) * precision
    share = softmax(logits - log_scales.sum(axis=1) - 0.5 * (z * z).sum(axis=2)) / len(x)
    pull = share[:, :, None] * z
    by_scale = share.sum(axis=0)[:, None] - (pull * z).sum(axis=0)
    return softmax(logits) - share.sum(axis=0), -pull.sum(axis=0) * precision, by_scale


def k_means(centres, x):
    nearest = ((x[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
    gradient = np.zeros_like(centres)
    np.add.at(gradient, nearest, 2 * (centres[nearest] - x) / len(x))
    return (gradient,)


def recurrent_net(w_in, w_hidden, bias, x, target):
    states = [np.zeros_like(target)]
    for step in x:
        states.append(np.tanh(step @ w_in + states[-1] @ w_hidden + bias))
    d_in, d_hidden, d_bias = map(np.zeros_like, (w_in, w_hidden, bias))
    d_h = 2 * (states[-1] - target) / target.size
    for t in reversed(range(len(x))):
        d_sum = d_h * (1 - states[t + 1] ** 2)
        d_in += x[t].T @ d_sum
        d_hidden += states[t].T @ d_sum
        d_bias += d_sum.sum(axis=0)
        d_h = d_sum @ w_hidden.T
    return d_in, d_hidden, d_bias


def reaction_diffusion(start, target):
    u, inners = start.copy(), []
    for _ in range(64):
        inners.append(inner := u[1:-1, 1:-1].copy())
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner
        u[1:-1, 1:-1] += 0.2 * laplacian + 0.05 * inner * (1 - inner * inner)
    d_u = 2 * (u - target)
    for inner in reversed(inners):
        flow = 0.2 * d_u[1:-1, 1:-1]
        d_u[1:-1, 1:-1] *= 0.25 - 0.15 * inner * inner
        d_u[2:, 1:-1] += flow
        d_u[:-2, 1:-1] += flow
        d_u[1:-1, 2:] += flow
        d_u[1:-1, :-2] += flow
    return (d_u,)


def sparse_gather(users, items, user, item, rating):
    left, right = users[user], items[item]
    error = 2 * ((left * right).sum(axis=1) - rating)[:, None] / len(rating)
    d_users, d_items = np.zeros_like(users), np.zeros_like(items)
    np.add.at(d_users, user, error * right)
    np.add.at(d_items, item, error * left)
    return d_users, d_items
