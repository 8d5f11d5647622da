"""Interrupts, forks, exits, restarts, other processes, and failures of the compiler itself."""

import gc
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ipywidgets
import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import arrkernel as ark
from arrkernel.runtime import pipeline, regions
from arrkernel.runtime.testing import run_cell


def run_script(tmp_path, text, **environment):
    script = tmp_path / "script.py"
    script.write_text("import numpy as np\nimport arrkernel as ark\n" + text)
    command = [sys.executable, script]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel(kernel_name="python3")

    def run(self, code):
        """What it printed."""
        messages = []
        reply = self.client.execute_interactive(code, timeout=120, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(each["content"]["text"] for each in messages if each["msg_type"] == "stream")

    def interrupt(self, code):
        """Start code that never ends, and interrupt it a moment after it has printed."""
        self.client.execute(code, stop_on_error=False)
        while self.client.get_iopub_msg(timeout=120)["msg_type"] != "stream":
            pass
        time.sleep(0.5)
        self.manager.interrupt_kernel()
        return self.client.get_shell_msg(timeout=30)["content"]


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    kernel.run("%load_ext arrkernel\nimport numpy as np\nimport arrkernel as ark")
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


ENDLESS = {
    "scalar loop": "k = 1\nwhile k != stop:\n    k = (k * 5 + 1) % 1024",
    "array loop": "y = x\nwhile y.max() != stop and stop < 0:\n    y = np.cos(y)",
    "loop in a map": "y = ark.map(settle, x)",
}


@pytest.mark.parametrize("loop", ENDLESS.values(), ids=ENDLESS)
def test_an_interrupt_stops_an_endless_loop_with_no_replay(kernel, target, loop):
    cell = f"%%arrgpu --quiet --strict --target {target}\nprint('started', flush=True)\n{loop}"
    kernel.run(
        "x = np.ones(300)\nstop = 6\n"
        "def settle(v):\n    while stop < 0 and v < 5:\n        v = np.cos(v)\n    return v"
    )
    kernel.run(cell)
    kernel.run("stop = -6\nk = y = 'as before'")
    assert kernel.interrupt(cell)["ename"] == "KeyboardInterrupt"
    assert kernel.run("print(k, y, ark.last_run().replays)") == "as before as before []\n"
    assert kernel.run(f"%%arrgpu --quiet --target {target}\nprint((x * 2).sum())") == "600.0\n"


def test_a_notebooks_function_runs_on_a_dask_cluster(kernel):
    kernel.run("def cube(v):\n    return v ** 3")
    kernel.run("@ark.jit(target='cpu', strict=True)\ndef block(v):\n    return np.sqrt(cube(v))")
    code = """
import dask.array, distributed
options = dict(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
    x = np.arange(10_000.0)
    y = dask.array.from_array(x, chunks=3000).map_blocks(block, dtype=float).compute()
    launches = client.run(lambda: len(__import__("arrkernel").last_run().launches))
"""
    kernel.run(code)
    assert kernel.run("print(np.allclose(y, x ** 1.5), *launches.values())") == "True 1\n"


def test_a_restarted_process_does_not_compile_again(tmp_path, target):
    text = f"ark.jit(lambda x: np.exp(x).sum(), {target!r})(np.ones(99))\n"
    text += "print(ark.last_run().compiled)"
    cache = str(tmp_path / "cache")
    outputs = [run_script(tmp_path, text, ARRKERNEL_CACHE=cache) for _ in range(2)]
    assert outputs == ["True\n", "False\n"]


FORK_AND_EXIT = """
import atexit, os, threading, warnings
from arrkernel.runtime.variants import compiling
warnings.simplefilter("ignore", DeprecationWarning)
total = ark.jit(lambda x: (x * 2).sum(), "cpu", strict=True)
x = np.ones(2_000_000)
atexit.register(lambda: print("exit", total(x.astype(np.int32))))
total(x)
holder = threading.Thread(target=compiling.__enter__)
holder.start()
holder.join()
if os.fork() == 0:
    print("child", total(x), total(x.astype(np.uint8)), flush=True)
    os._exit(0)
os.wait()
compiling.after_fork()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_calls_after_a_fork_and_at_exit(tmp_path):
    assert run_script(tmp_path, FORK_AND_EXIT) == "child 4000000.0 4000000\nexit 4000000\n"


def test_one_cell_can_run_in_several_threads_at_once():
    code = "y = x * 2 + len(str(meet())) + x\ntotal = y.sum()"
    barrier = threading.Barrier(4, timeout=60)
    spaces = [{"x": np.full(100, k), "meet": barrier.wait} for k in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda names: run_cell(code, names, target="cpu"), spaces))
    assert [names["total"] for names in spaces] == [100, 400, 700, 1000]


def broken(*arguments, **keywords):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize("place", [(pipeline, "optimise"), (regions, "specialise_region")])
def test_a_compiler_bug_leaves_the_cell_to_python(notebook, monkeypatch, capsys, place):
    monkeypatch.setattr(*place, broken)
    code = f"x = np.arange(5.0)\n{place[1]} = x * 2\n"
    with pytest.raises(ark.CompileError, match="a bug in arrkernel") as caught:
        notebook.cell(code)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    monkeypatch.delenv("ARRKERNEL_VERIFY")
    with pytest.raises(ark.CompileError, match="a bug in arrkernel"):
        notebook.cell(code, "--strict")
    for _ in range(2):
        notebook.shown(code)
        assert notebook[place[1]].tolist() == [0, 2, 4, 6, 8]
        notice = capsys.readouterr().err
        assert "ZeroDivisionError: planted" in notice
        assert "Please report" in notice


def test_a_compiler_bug_in_a_call_is_a_warning(monkeypatch):
    monkeypatch.setattr(pipeline, "optimise", broken)
    monkeypatch.delenv("ARRKERNEL_VERIFY")
    with pytest.warns(RuntimeWarning, match="Please report"):
        assert ark.jit(lambda x: x.sum(), "cpu")(np.ones(3)) == 3


def test_running_out_of_memory_loses_nothing(notebook, target):
    notebook.python("x = np.ones(100)\nn = 2**45\ny = 'as before'")
    with pytest.raises(MemoryError, match=r"\d"):
        notebook.cell("a = x * 2\ny = np.arange(n) * 2.0", f"--target {target}")
    assert (notebook["x"][0], notebook["y"]) == (1, "as before")
    assert target != "cpu" or notebook["a"][0] == 2


def growth(action, warm_up, count):
    """Bytes that Python's allocator gains over `count` more calls."""
    tracemalloc.start()
    try:
        sizes = []
        for numbers in (range(warm_up), range(warm_up, warm_up + count)):
            for number in numbers:
                action(number)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes[1] - sizes[0]
    finally:
        tracemalloc.stop()


def test_memory_is_flat_over_runs(notebook):
    notebook.python("x = np.ones(1000)")
    code = "y = np.sort(x * 2) + 1\nfor i in range(2):\n    str(i)"
    notebook.cell(code)
    assert growth(lambda _: notebook.cell(code), 50, 2000) < 50_000


def test_old_garbage_is_still_collected():
    names = {"x": np.ones(2)}
    collections = lambda: sum(generation["collections"] for generation in gc.get_stats()[1:])
    before = collections()
    for number in range(100):
        run_cell(f"y = (x * {number} + x).sum()", names, target="interpreter")
    assert collections() > before


def test_memory_is_flat_over_cells():
    names = {"x": np.ones(1000), "np": np}
    cell = lambda number: run_cell(f"y = x * 2  # {number}", names, target="interpreter")
    names["x"] = np.ones(2)
    assert growth(cell, 80, 150) < 150 * 1000  # Python's line cache keeps each cell's text.


def test_calls_from_a_widgets_callback(notebook):
    notebook.python("x = np.arange(100.0)\ntotals = []\nscaled = ark.jit(lambda x, k: x * k)")
    slider = ipywidgets.IntSlider()

    def update(change):
        notebook.names["k"] = change.new
        notebook.cell("totals.append(scaled(x, k).sum())")

    slider.observe(update, "value")
    notebook.names["slider"] = slider
    notebook.cell("y = x * 2\nfor step in (1, 2):\n    slider.value = step\nz = y + totals[-1]")
    slider.close()
    assert (notebook["totals"], notebook["z"][1]) == ([4950, 9900], 9902)
