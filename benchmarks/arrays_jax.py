"""The workloads that JAX writes differently. It runs the others with jax.numpy for NumPy."""

import jax
import jax.numpy as jnp
from jax import lax

NOT_JITTED = {"compact"}  # its result's size depends on the data


def drawdown(returns):
    path = jnp.cumsum(returns, axis=1)
    return (lax.cummax(path, axis=1) - path).max(axis=1)


def recurrence(decay, x):
    step = lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])
    return lax.associative_scan(step, (decay, x), axis=1)[1]


def max_subarray(x):
    total = jnp.cumsum(x)
    return (total - jnp.minimum(lax.cummin(total), 0)).max()


def binned_mean(position, value):
    bins = (position * 256).astype(jnp.int32)
    return jnp.bincount(bins, value.astype(jnp.float64), length=256) / jnp.bincount(
        bins, length=256
    )


def row_entropy(symbols):
    p = jax.vmap(lambda row: jnp.bincount(row, length=64))(symbols) / symbols.shape[1]
    return -(p * jnp.log(p + 1e-12)).sum(axis=1)


def sparse_matvec(offsets, columns, values, x):
    rows = len(offsets) - 1
    row = jnp.cumsum(jnp.zeros(len(values), jnp.int32).at[offsets[1:-1]].add(1))
    return jax.ops.segment_sum(values * x[columns], row, rows, indices_are_sorted=True)


def heat(start):
    def step(_, u):
        return u.at[1:-1, 1:-1].set(
            0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        )

    return lax.fori_loop(0, 20, step, start)


def grad_cross_entropy(logits, target):
    return jax.grad(lambda z: -(target * jax.nn.log_softmax(z, axis=1)).sum())(logits)


def grad_springs(x, left, right):
    return jax.grad(lambda x: jnp.log(jnp.cosh(x[left] - x[right])).sum())(x)
