"""Peak memory stays near NumPy's, and nothing is lost for it."""

import subprocess
import sys

import numpy as np
import pytest

import arrkernel as ark
from arrkernel.runtime import variants
from arrkernel.runtime.testing import run_cell

PEAK = """
import re, sys
import numpy as np
from arrkernel.cpu import memory
from arrkernel.runtime.testing import run_cell

def peak_gain(run, code):
    names = {"np": np, **{name: np.linspace(0, 1, 5_000_000) for name in "abcd"}}
    run(code, names)
    memory.release()
    open("/proc/self/clear_refs", "w").write("5")
    peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    before = peak()
    run(code, names)
    return (peak() - before) / 1024

for code in sys.argv[1:]:
    print(peak_gain(lambda *given: run_cell(*given, target="cpu"), code) - peak_gain(exec, code))
"""
CELLS = [
    "a = a * 2\nb = b * 2\nc = c * 2\nd = d * 2",
    "p = a * 2\nq = a * 3\nr = a * 4\ns = a * 5",
    "rare = a[b > 0.99]",
    "rows, columns = np.nonzero(a.reshape(1000, -1) > 0.6)",
]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_is_not_above_numpys():
    command = [sys.executable, "-c", PEAK, *CELLS]
    excess = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert len(excess) == len(CELLS)
    assert max(map(float, excess)) < 10, excess  # In MiB. An array has 38.


def test_rebinding_one_name_again_and_again_is_still_one_launch():
    names = {"x": np.ones(2_000_000)}
    run_cell("x = x * 2\nx = x + 1\ntotal = x.sum()", names, target="cpu")
    assert (names["total"], len(ark.last_run().launches)) == (6_000_000, 1)


def test_results_that_were_let_go_survive_an_interrupt(monkeypatch):
    names, code = {"x": np.ones(1_000_000)}, "p = x * 2\nq = x * 3"
    run_cell(code, names, target="cpu")

    def interrupt(*arguments):
        assert names["p"] is None
        raise KeyboardInterrupt

    monkeypatch.setattr(variants, "_record_call", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_cell(code, names, target="cpu")
    assert (names["p"][0], names["q"][0]) == (2, 3)


@pytest.mark.parametrize(("size", "error"), [(-1, ValueError), (2**45, MemoryError)])
def test_old_results_stay_if_the_cell_may_fail(size, error):
    names = {"np": np, "x": np.ones(1_000_000), "n": 1_000_000}
    code = "p = x * 2\nq = np.arange(n) * np.ones(n)\nr = x * 3"
    run_cell(code, names, target="cpu")
    names["n"] = size
    with pytest.raises(error):
        run_cell(code, names, target="cpu")
    assert (names["q"][1], names["r"][0]) == (1, 3)


def test_a_large_selection_takes_only_the_room_that_it_needs(target):
    flags = np.zeros((1000, 600), bool)
    flags[::7, ::11] = True
    found = ark.jit(lambda flags: np.nonzero(flags)[1], target, strict=True)(flags)
    assert np.array_equal(found, np.nonzero(flags)[1])
    assert "[600000]" not in ark.last_run().stages["front end"]
