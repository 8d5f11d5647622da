"""One-line NumPy idioms, each of which NumPy itself does in one or two tuned calls.

Fusion has little to win here, so these show the quality of the loops. An argument's name says what
it is: see `ARGUMENTS`.
"""

import inspect

import numpy as np


def uniform(rng, *shape):
    return rng.random(shape, dtype=np.float32) + 0.5


def side(n, power=2):
    return max(round(n ** (1 / power)), 2)


ARGUMENTS = {
    "x": uniform,
    "y": uniform,
    "z": lambda r, n: uniform(r, n // 2) + 1j * uniform(r, n // 2),
    "w": lambda r, n: uniform(r, n // 2) + 1j * uniform(r, n // 2),
    "a": lambda r, n: uniform(r, side(n), side(n)),
    "b": lambda r, n: uniform(r, side(n), side(n)),
    "v": lambda r, n: uniform(r, side(n)),
    "factor": lambda r, n: uniform(r, side(8 * n, 3), side(8 * n, 3)),
    "cube": lambda r, n: uniform(r, *[side(n, 3)] * 3),
    "points": lambda r, n: uniform(r, n // 3, 3),
    "table": lambda r, n: uniform(r, max(n // 37, 1), 37),
    "batch": lambda r, n: uniform(r, max(n // 36, 1), 6, 6),
    "image": lambda r, n: r.integers(0, 256, (side(n // 3), side(n // 3), 3), np.uint8),
    "bytes_": lambda r, n: r.integers(0, 256, n, np.uint8),
    "k": lambda r, n: r.integers(0, 1000, n),
    "order": lambda r, n: r.permutation(n),
    "few": lambda r, n: r.random(n) < 0.02,
}

IDIOMS = {
    "add": lambda x, y: x + y,
    "divide": lambda x, y: x / y,
    "compare": lambda x, y: x < y,
    "where": lambda x, y: np.where(x < y, x, 0),
    "clip": lambda x: np.clip(x, 0.7, 1.2),
    "maximum": lambda x, y: np.maximum(x, y),
    "rounded": lambda x: np.round(x, 2),
    "modulo": lambda x, y: x % y,
    "to_integer": lambda x: x.astype(np.int64),
    "exp": lambda x: np.exp(x),
    "log": lambda x: np.log(x),
    "sin": lambda x: np.sin(x),
    "tanh": lambda x: np.tanh(x),
    "cbrt": lambda x: np.cbrt(x),
    "power": lambda x, y: x**y,
    "arctan2": lambda x, y: np.arctan2(x, y),
    "masked_power": lambda x, few: x[few] ** 1.7,
    "complex_product": lambda z, w: z * w,
    "complex_quotient": lambda z, w: z / w,
    "complex_size": lambda z: np.abs(z),
    "complex_exp": lambda z: np.exp(z),
    "integer_quotient": lambda k: k // 7,
    "integer_hash": lambda k: (k * 2654435761 >> 7) % 1021,
    "integer_to_float": lambda k: k * 0.5,
    "brighten": lambda bytes_: np.minimum(bytes_, 205) + 50,
    "grey": lambda image: image.mean(axis=2),
    "total": lambda x: x.sum(),
    "largest": lambda x: x.max(),
    "argmax": lambda x: x.argmax(),
    "integer_argmin": lambda k: k.argmin(),
    "deviation": lambda x: x.std(),
    "dot": lambda x, y: x @ y,
    "count": lambda x: np.count_nonzero(x > 1),
    "every": lambda x: (x > 0).all(),
    "byte_total": lambda bytes_: bytes_.sum(),
    "row_totals": lambda a: a.sum(axis=1),
    "column_totals": lambda a: a.sum(axis=0),
    "row_argmax": lambda table: table.argmax(axis=1),
    "column_argmax": lambda a: a.argmax(axis=0),
    "column_means": lambda table: table.mean(axis=0),
    "middle_axis": lambda cube: cube.max(axis=1),
    "lengths": lambda points: np.sqrt((points * points).sum(axis=1)),
    "centre": lambda points: points - points.mean(axis=0),
    "cumsum": lambda x: np.cumsum(x),
    "running_maximum": lambda x: np.maximum.accumulate(x),
    "row_cumsum": lambda table: np.cumsum(table, axis=1),
    "column_cumsum": lambda a: np.cumsum(a, axis=0),
    "difference": lambda x: np.diff(x),
    "reverse": lambda x: x[::-1].copy(),
    "roll": lambda a: np.roll(a, 1, axis=1),
    "pad": lambda a: np.pad(a, 1),
    "join": lambda x, y: np.concatenate([x, y]),
    "stack": lambda x, y: np.stack([x, y], axis=1),
    "transpose": lambda a: a.T.copy(),
    "add_transposed": lambda a, b: a + b.T,
    "outer": lambda v: np.outer(v, v),
    "matrix_vector": lambda a, v: a @ v,
    "vector_matrix": lambda a, v: v @ a,
    "matrix_matrix": lambda factor: factor @ factor,
    "gram": lambda table: table.T @ table,
    "small_products": lambda batch: batch @ batch,
    "dense_filter": lambda x: x[x > 1],
    "sparse_filter": lambda x, few: x[few],
    "positions": lambda few: np.flatnonzero(few),
    "look_up": lambda x, k: x[k % len(x)],
    "permute": lambda x, order: x[order],
    "bincount": lambda k: np.bincount(k),
    "histogram": lambda x: np.histogram(x, 50, (0.5, 1.5))[0],
}


def _maker(function):
    names = list(inspect.signature(function).parameters)
    return lambda rng, n: tuple(ARGUMENTS[name](rng, n) for name in names)


globals().update(IDIOMS)
INPUTS = {name: _maker(function) for name, function in IDIOMS.items()}
