"""Look for anything that is slower than NumPy on the CPU: python -m benchmarks.breadth

Runs each workload at every size, in both precisions, contiguous and strided, through `ark.jit` and
through the magic. A figure is NumPy's time over ours, each the least of several calls; the magic is
set against the same cell without it. A wrong result stops the run.
"""

import argparse
import itertools
import statistics
import time
import warnings
from functools import cache, partial

import numpy as np
from IPython.core.interactiveshell import InteractiveShell

from benchmarks import as_tuple, is_right, load
from benchmarks.contenders import CONTENDERS

SETTINGS = {
    "way": ["jit", "magic"],
    "bits": [32, 64],
    "layout": ["contiguous", "strided"],
    "n": [1000, 2**15, 2**20, 2**24],
}


def least_time(call, budget=0.05):
    call()
    times = []
    while len(times) < 2 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def adapted(x, bits, layout):
    """The input in that precision; if strided, as every other element of each row."""
    if x.dtype.kind in "fc":
        x = x.astype(f"float{bits}" if x.dtype.kind == "f" else f"complex{2 * bits}")
    return np.repeat(x, 2, axis=-1)[..., ::2] if layout == "strided" else x


@cache
def shell():
    notebook = InteractiveShell.instance()
    notebook.run_line_magic("load_ext", "arrkernel")
    return notebook


def in_cell(header, function, *inputs):
    shell().push({"function": function, "inputs": inputs})
    shell().run_cell(header + "result = function(*inputs)").raise_error()
    return shell().user_ns.pop("result")


def speed_up(suite, name, way, bits, layout, n):
    plain = getattr(load(suite), name)
    made = load(suite).INPUTS[name](np.random.default_rng(0), n)
    inputs = [adapted(x, bits, layout) for x in made]
    theirs, ours = plain, CONTENDERS["arrkernel"](suite, gpu=False).find(name)
    if way == "magic":
        theirs = partial(in_cell, "", plain)
        ours = partial(in_cell, "%%arrgpu --target cpu --strict --quiet\n", ours.__wrapped__)
    # Rounding may tip a comparison or grow in a loop, so float32 is checked against itself too.
    results = as_tuple(ours(*inputs))
    if not is_right(results, plain, inputs) and not is_right(results, partial(plain, *inputs), []):
        raise SystemExit(f"{name} is wrong: {way}, {bits} bits, {layout}, n = {n}")
    return least_time(partial(theirs, *inputs)) / least_time(partial(ours, *inputs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", default=["idioms", "arrays", "loops"])
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    for setting, values in SETTINGS.items():
        choices = None if setting == "n" else values
        kind = type(values[0])
        parser.add_argument(f"--{setting}", nargs="+", default=values, type=kind, choices=choices)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    columns = list(itertools.product(*(getattr(options, setting) for setting in SETTINGS)))
    for titles in zip(*columns):
        print(" " * 20, *(f"{str(title)[:8]:>8}" for title in titles))
    figures = {}
    for suite in options.suites:
        for name in load(suite).INPUTS:
            if not options.only or name in options.only:
                row = {(name, *column): speed_up(suite, name, *column) for column in columns}
                print(f"{name:20}", *(f"{ratio:8.2f}" for ratio in row.values()), flush=True)
                figures |= row
    behind = sorted((ratio, case) for case, ratio in figures.items() if ratio < 1)
    print(f"Geometric mean {statistics.geometric_mean(figures.values()):.2f}x.", end=" ")
    print(f"Behind NumPy in {len(behind)} of {len(figures)}.")
    for ratio, case in behind[:10]:
        print(f"{ratio:.2f}", *case)


if __name__ == "__main__":
    main()
