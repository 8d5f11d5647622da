"""Runs a generated cell in NumPy and on a target, and compares what each leaves.

`python -m tests.fuzz.differential TARGET COUNT [SEED]` is the long campaign.
"""

import itertools
import os
import sys
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings

import arrkernel as ark
from arrkernel.cpu import executable
from arrkernel.cpu.tuning import Tuning
from arrkernel.runtime import pipeline
from arrkernel.runtime.testing import run_cell
from tests.cases.runner import PLAIN_ARK, assert_same
from tests.fuzz.cells import cells

# So that small arrays get the threads, tiles and streaming stores of large ones.
EAGER = partial(
    Tuning, threads=3, hot_cycles=0, thread_cycles=400, task_cycles=4000, tile_points=320,
    stream_bytes=4096, stripe_bytes=4096,
)  # fmt: skip


def outcome(cell, run):
    names, raised = cell.namespace(), None
    try:
        with warnings.catch_warnings(action="ignore"):
            run(cell.code, names)
    except Exception as error:
        raised = error
    return {k: v for k, v in names.items() if k not in ("np", "ark") and k[:2] != "__"}, raised


def compare(cell, target, what=""):
    """Fail on any difference. The result is whether the cell raises."""
    with mock.patch.dict(vars(ark), vars(PLAIN_ARK)):
        want, expected = outcome(cell, exec)
    with mock.patch.object(executable, "Tuning", EAGER if cell.is_eager else Tuning):
        got, raised = outcome(cell, lambda code, names: run_cell(code, names, target=target))
    if type(raised) is not type(expected):
        raise AssertionError(f"{what} raised {raised!r}, not {expected!r}") from raised
    assert got.keys() == want.keys(), what
    for name, value in want.items():
        tolerance = None if name.startswith("near") else 0
        assert_same(got[name], value, tolerance, f"{what} {name}")
    arrays = [name for name, value in want.items() if isinstance(value, np.ndarray)]
    for pair in itertools.combinations(arrays, 2):
        relations = [
            (a is b, np.shares_memory(a, b))
            for a, b in ([each[n] for n in pair] for each in (got, want))
        ]
        assert relations[0] == relations[1], f"{what} {pair} are related in another way"
    return expected is not None


def compare_after_each_pass(cell):
    """On the interpreter, with the pipeline cut short, so that a fault names its pass."""
    whole = pipeline.optimised
    for count in itertools.count(1):
        cut = []

        def shortened(*arguments, count=count, cut=cut):
            result = whole(*arguments)
            cut.extend(list(result.stages)[count:])
            result.stages = dict(list(result.stages.items())[:count])
            return result

        with mock.patch.object(pipeline, "optimised", shortened):
            raises = compare(cell, "interpreter", f"after {count} stages:")
        if not cut:
            return raises


def campaign(check, count, number=0, shrink=True):
    """Run `check` on `count` cells, and return how many there were and how many compiled whole."""
    tally = Counter()
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]

    @seed(number)
    @settings(
        max_examples=count, deadline=None, database=None, phases=phases,
        suppress_health_check=list(HealthCheck), report_multiple_bugs=False,
    )  # fmt: skip
    @given(cells())
    def run(cell):
        raises = check(cell)  # Only Python can give the exception, so that is no miss.
        tally.update(cells=1, compiled_whole=raises or not ark.last_run().fallbacks)

    run()
    return tally


if __name__ == "__main__":
    os.environ["ARRKERNEL_VERIFY"] = "1"
    chosen, *numbers = sys.argv[1:]
    check = compare_after_each_pass if chosen == "passes" else lambda cell: compare(cell, chosen)
    print(dict(campaign(check, *map(int, numbers))))
