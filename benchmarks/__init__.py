"""Workloads, their peers' versions, and the programs that measure them.

A *suite* is a module with one plain NumPy function for each workload and `INPUTS`, which makes each
one's arguments. Where a contender writes a workload differently, that is in a module beside it:
`arrays_jax` for the suite `arrays`.
"""

import importlib
import importlib.util

import numpy as np


def load(suite, contender=None):
    """A suite, or a contender's versions of it; None if there are none."""
    name = f"{__name__}.{suite}" + (f"_{contender}" if contender else "")
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def is_right(results, function, inputs):
    """Whether results match those of `function` in float64, relative to each one's largest."""
    precise = [x.astype(float) if getattr(x, "dtype", None) == np.float32 else x for x in inputs]
    for got, wanted in zip(results, map(np.asarray, as_tuple(function(*precise))), strict=True):
        tolerance = 2e-4 * np.nanmax(abs(wanted), initial=0) if wanted.dtype.kind in "fc" else 0
        if np.shape(got) != wanted.shape:
            return False
        if not np.allclose(got, wanted, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True


def least_traffic(suite, name, inputs, results):
    """The bytes that a workload cannot avoid moving, if it has such a simple floor."""
    passes = getattr(suite, "PASSES", {}).get(name)
    return passes and passes * sum(x.nbytes for x in inputs) + sum(x.nbytes for x in results)
