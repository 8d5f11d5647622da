"""`torch.func.grad` of each objective, with PyTorch's library kernels where it has them."""

import torch
import torch.nn.functional as F

from benchmarks.objectives import ARGNUMS


def _gaussian_mixture(logits, means, log_scales, x):
    z = (x[:, None, :] - means) * (-log_scales).exp()
    joint = logits - log_scales.sum(1) - 0.5 * (z * z).sum(2)
    return logits.logsumexp(0) - joint.logsumexp(1).mean()


def _k_means(centres, x):
    return ((x[:, None, :] - centres) ** 2).sum(2).min(1).values.mean()


def _recurrent_net(w_in, w_hidden, bias, x, target):
    h = torch.zeros_like(target)
    for row in x:
        h = torch.tanh(row @ w_in + h @ w_hidden + bias)
    return F.mse_loss(h, target)


def _reaction_diffusion(u, target):
    for _ in range(64):
        inner = u[1:-1, 1:-1]
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner
        u = u + F.pad(0.2 * laplacian + 0.05 * inner * (1 - inner * inner), (1, 1, 1, 1))
    return ((u - target) ** 2).sum()


def _sparse_gather(users, items, user, item, rating):
    return F.mse_loss((users.index_select(0, user) * items.index_select(0, item)).sum(1), rating)


globals().update(
    {name: torch.func.grad(globals()[f"_{name}"], each) for name, each in ARGNUMS.items()}
)
