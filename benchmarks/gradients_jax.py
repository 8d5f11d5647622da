"""`jax.grad` of each objective. Loops become `lax.scan`, and the store a padded sum."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.contenders import with_numpy_replaced
from benchmarks.objectives import ARGNUMS


def _recurrent_net(w_in, w_hidden, bias, x, target):
    step = lambda h, row: (jnp.tanh(row @ w_in + h @ w_hidden + bias), None)
    return ((lax.scan(step, jnp.zeros_like(target), x)[0] - target) ** 2).mean()


def _reaction_diffusion(start, target):
    def step(u, _):
        inner = u[1:-1, 1:-1]
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner
        return u + jnp.pad(0.2 * laplacian + 0.05 * inner * (1 - inner * inner), 1), None

    return ((lax.scan(step, start, length=64)[0] - target) ** 2).sum()


_OBJECTIVES = with_numpy_replaced("objectives", jnp) | {
    "recurrent_net": _recurrent_net,
    "reaction_diffusion": _reaction_diffusion,
}
globals().update({name: jax.grad(_OBJECTIVES[name], each) for name, each in ARGNUMS.items()})
