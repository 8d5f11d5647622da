"""What each gradient costs beside its function: python -m benchmarks.gradient_cost"""

import argparse
from functools import partial

import numpy as np

import arrkernel as ark
from benchmarks import objectives
from benchmarks.compare import timings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2**24, help="about how many elements")
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    print(f"{'ms':20} {'function':>10} {'gradient':>10} {'ratio':>10}")
    for name, argnums in objectives.ARGNUMS.items():
        function = getattr(objectives, name)
        inputs = objectives.INPUTS[name](np.random.default_rng(0), options.n)
        plain, derived = (
            timings(partial(ark.jit(each, options.target, strict=True), *inputs))[1]
            for each in (function, ark.value_and_grad(function, argnums))
        )
        print(f"{name:20} {plain * 1e3:10.3f} {derived * 1e3:10.3f} {derived / plain:10.2f}")


if __name__ == "__main__":
    main()
