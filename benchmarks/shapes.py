"""Sweep the shapes of a fixed amount of work, in the simulator: python -m benchmarks.shapes

Prints the tables of docs/kernels.md. Each cell has the version of the busiest kernel, the number of
launches if there are several, the 32-byte sectors that warps touch over the floor (inputs read once
and results written once), and the threads that the busiest kernel has for each multiprocessor.
"""

import argparse
import types

import numpy as np

import arrkernel as ark
from arrkernel.cuda.device import Limits

LENGTHS = (1, 2, 3, 10, 32, 33, 100, 1000, 4096, 30000, 2**18, 2**20)
BINS = (1, 16, 256, 4096, 40000, 150000, 10**6, 10**7)


def total(x, axis):
    return x.sum(axis=axis)


def running_total(x, axis):
    return np.cumsum(x, axis=axis)


def softmax(x, axis):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def ragged_total(offsets, x):
    return ark.segmented_reduce(np.add, 0, offsets, x)


def ragged_running_total(offsets, x):
    return ark.segmented_scan(np.add, offsets, x)


def count(keys, bins):
    return np.bincount(keys, minlength=bins)


def cell(function, *arguments, expected=None, with_atomics=False):
    """A copy of the function has seen no other sizes, so it is compiled for these."""
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__)
    result = np.asarray(ark.jit(fresh, target="sim", strict=True)(*arguments))
    launches = [launch for launch in ark.last_run().launches if launch.target == "sim"]
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    if expected is None:
        expected = function(
            *(a.astype(float) if np.ndim(a) and a.dtype.kind == "f" else a for a in arguments)
        )
    np.testing.assert_allclose(result, expected, atol=2e-4 * np.abs(expected).max())
    floor = result.nbytes + sum(array.nbytes for array in arrays)
    touched = 32 * sum(launch.counters.sectors for launch in launches) / floor
    busiest = max(launches, key=lambda launch: launch.counters.instructions)
    threads = np.prod(busiest.grid) * np.prod(busiest.block) // Limits().multiprocessors
    parts = [busiest.version.partition(":")[0] + f" ({len(launches)})" * (len(launches) > 1)]
    parts += [f"{touched:.2f}", str(threads)]
    if with_atomics:
        parts.append(f"{sum(launch.counters.atomics for launch in launches) / arrays[0].size:.2f}")
    return ", ".join(parts)


def table(titles, rows):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def dense_rows(rng, n, axis):
    for length in (*(length for length in LENGTHS if length < n), n):
        shape = (n // length, length) if axis else (length, n // length)
        x = rng.standard_normal(shape, np.float32)
        cells = (cell(function, x, axis) for function in (total, running_total, softmax))
        yield f"{shape[0]} × {shape[1]}", *cells


def ragged_rows(rng, n):
    skewed = (rng.pareto(1.3, n // 32) * 5 + 1).astype(np.int64)
    kinds = {
        "all of 4": np.full(n // 4, 4),
        "all of 32": np.full(n // 32, 32),
        "all of 4096": np.full(n // 4096, 4096),
        "power law": skewed[: np.searchsorted(np.cumsum(skewed), n)],
        "one giant, 1000 of 1": np.array([1] * 500 + [n - 1000] + [1] * 500),
    }
    for name, lengths in kinds.items():
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        x = rng.standard_normal(offsets[-1], np.float32)
        sums = np.concatenate([[0], np.cumsum(x, dtype=float)])
        running = sums[1:] - np.repeat(sums[offsets[:-1]], lengths)
        yield (
            name,
            cell(ragged_total, offsets, x, expected=np.diff(sums[offsets])),
            cell(ragged_running_total, offsets, x, expected=running),
        )


def histogram_rows(rng, n):
    for bins in BINS:
        spreads = rng.integers(0, bins, n, np.int32), np.full(n, bins - 1, np.int32)
        yield bins, *(cell(count, keys, bins, with_atomics=True) for keys in spreads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2**22, help="how many elements")
    parser.add_argument("--only", nargs="+", choices=["rows", "columns", "ragged", "histograms"])
    options = parser.parse_args()
    rng, n = np.random.default_rng(0), options.n
    tables = {
        "rows": (["Along rows", "sum", "cumsum", "softmax"], dense_rows(rng, n, 1)),
        "columns": (["Down columns", "sum", "cumsum", "softmax"], dense_rows(rng, n, 0)),
        "ragged": (["Row lengths", "segmented_reduce", "segmented_scan"], ragged_rows(rng, n)),
        "histograms": (["Bins", "uniform keys", "all in one bin"], histogram_rows(rng, n)),
    }
    for name in options.only or tables:
        table(*tables[name])


if __name__ == "__main__":
    main()
